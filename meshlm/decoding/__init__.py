"""Sampling, beam search and scoring."""

from meshlm.decoding.options import Decoding
from meshlm.decoding.predictor import Output, Predictor, Score, ScoredTokens

__all__ = ["Decoding", "Output", "Predictor", "Score", "ScoredTokens"]
