"""Evaluation of a split, and metrics of text."""

from meshlm.evaluation.evaluator import Evaluator, Results
from meshlm.evaluation.metrics import Bleu, Chrf, ExactMatch, Metric, Rouge, Scores

__all__ = [
    "Bleu",
    "Chrf",
    "Evaluator",
    "ExactMatch",
    "Metric",
    "Results",
    "Rouge",
    "Scores",
]
