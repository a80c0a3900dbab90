"""Evaluates a model of labelled sentences by its rewrites."""

import functools
from collections.abc import Sequence
from typing import Any

from meshlm.data import Example
from meshlm.decoding import Predictor
from meshlm.errors import UserError
from meshlm.evaluation.evaluator import Results
from meshlm.evaluation.metrics import Metric, Scores, score_outputs
from meshlm.evaluation.scorers import Judge, beside_baselines
from meshlm.layers import Weights


class TransferEvaluation:
    """Rewrites each sentence to another attribute. Where there are several others, sentences take turns.

    Args:
        metrics: further metrics, against the references.
        scorers: what identifies the judge's models.
    """

    def __init__(
        self,
        predictor: Predictor,
        examples: Sequence[Example],
        judge: Judge,
        metrics: Sequence[Metric] = (),
        scorers: object = None,
    ) -> None:
        self.predictor, self._judge, self._metrics, self._scorers = predictor, judge, metrics, scorers
        names = predictor.vocabularies.attributes
        ended = predictor.encoder.ended
        self._sources, self._own = (
            [ended(x.targets[0]) for x in examples],
            [str(x.attribute) for x in examples],
        )
        self._wanted = [
            names[(names.index(own) + 1 + number % (len(names) - 1)) % len(names)]
            for number, own in enumerate(self._own)
        ]
        references = [tuple(map(ended, x.references)) for x in examples]
        self._references = references if any(references) else None
        if self._references and len(names) > 2:
            raise UserError(
                "With three attributes or more it is unclear which one a reference has. Remove them."
            )
        if (self._references or metrics) and (bare := next((x for x in examples if not x.references), None)):
            raise UserError(
                f"Line {bare.line} of the evaluation data has no reference. Give one for every sentence, or "
                "remove them all, and Evaluation.metrics too."
            )

    @property
    def metric_names(self) -> list[str]:
        further = [name for metric in self._metrics for name in metric.names]
        return [*self._judge.names(references=bool(self._references)), *further]

    @property
    def default_metric(self) -> str | None:
        """Not the loss, which is that of rebuilding a sentence, and is lowest for a model that copies."""
        if self._judge.classifier is None:
            return None
        return "geomean_bleu" if self._references else "geomean_self_bleu"

    def settings(self, metric: str) -> object:
        owners, ranker = [each for each in self._metrics if metric in each.names], self.predictor.ranker
        return [self._scorers, self._references, owners, *([ranker.options] if ranker else [])]

    def __call__(self, weights: Weights) -> Results:
        with self.predictor.using(weights):
            decoded = self.predictor.stream(
                self._sources, target_attribute=self._wanted, scored=False, reported=True
            )
            found = [best[0] for best in decoded]
        outputs = [each.text for each in found]
        scores = self._scores(outputs)
        metrics = beside_baselines(scores, self._baselines) | {"capped_outputs": sum(x.capped for x in found)}
        columns: dict[str, Sequence[Any]] = {"input": self._sources, "attribute": self._own}
        columns |= {"target_attribute": self._wanted, "output": outputs, **scores.per_example}
        return Results(metrics, columns)

    @functools.cached_property
    def _baselines(self) -> dict[str, Scores]:
        return {
            name: self._scores(x) for name, x in self._judge.baselines(self._sources, self._wanted).items()
        }

    def _scores(self, outputs: Sequence[str]) -> Scores:
        scores = self._judge(self._sources, outputs, self._wanted, self._references)
        further = score_outputs(self._metrics, outputs, self._references or [])
        return Scores(scores.overall | further.overall, scores.per_example | further.per_example)
