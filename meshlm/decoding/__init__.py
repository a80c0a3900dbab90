"""Sampling, beam search and scoring."""

from meshlm.decoding.options import Decoding
from meshlm.decoding.predictor import Predictor, Score, ScoredTokens
from meshlm.decoding.writing import Output

__all__ = ["Decoding", "Output", "Predictor", "Score", "ScoredTokens"]
