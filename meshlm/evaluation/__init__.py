"""Evaluation of a split, and metrics of text."""

from meshlm.evaluation.evaluator import (
    Evaluator,
    Results,
    Tally,
    TextEvaluation,
    describe_metrics,
    perplexity,
)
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
    "Tally",
    "TextEvaluation",
    "describe_metrics",
    "perplexity",
]
