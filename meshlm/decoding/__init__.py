"""Sampling, beam search, scoring and inspection."""

from meshlm.decoding.inspection import Inspection
from meshlm.decoding.options import Decoding
from meshlm.decoding.predictor import Predictor, Score, ScoredTokens
from meshlm.decoding.ranking import Ranking
from meshlm.decoding.writing import Output

__all__ = ["Decoding", "Inspection", "Output", "Predictor", "Ranking", "Score", "ScoredTokens"]
