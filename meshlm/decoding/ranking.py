"""Chooses among several rewrites, by how surely each has the wanted attribute and how much it has kept."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from meshlm.decoding.options import Decoding
from meshlm.decoding.prompts import Line
from meshlm.decoding.writing import Output
from meshlm.errors import require_at_least, require_positive
from meshlm.parameters import EVALUATION

Rebuilding = Callable[[Sequence[tuple[Line, str, str]]], Sequence[float]]
"""From lines, each with a rewrite and its own attribute, to the log-probability of the way back."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking:
    """Ranks the rewrites of a beam search with a classifier, which `train` adds to the model folder.

    A rewrite scores its own log-probability, plus two others with these weights. Sampled rewrites are not
    ranked.

    Attributes:
        candidates: the width of the beam, unless `beam_size` is above 1.
        attribute_weight: for the classifier's log-probability of the wanted attribute.
        cycle_weight: for the model's log-probability of rebuilding the input from the rewrite, which is low
            for a rewrite that has lost content.
    """

    parameter_kind = EVALUATION
    candidates: int = 8
    attribute_weight: float = 4.0
    cycle_weight: float = 0.1

    def __post_init__(self) -> None:
        require_positive(candidates=self.candidates)
        require_at_least(0, attribute_weight=self.attribute_weight, cycle_weight=self.cycle_weight)


@dataclasses.dataclass(frozen=True)
class Ranker:
    """`classify` gives the log-probabilities [attributes, texts], for `attributes` in this order."""

    options: Ranking
    attributes: Sequence[str]
    classify: Callable[[Sequence[str]], np.ndarray]

    def search(self, decoding: Decoding) -> Decoding:
        """What finds the candidates."""
        width = decoding.beam_size if decoding.beam_size > 1 else self.options.candidates
        return dataclasses.replace(decoding, beam_size=width, n_best=width)

    def __call__(
        self, lines: Sequence[Line], found: Sequence[Sequence[Output]], rebuild: Rebuilding
    ) -> list[list[Output]]:
        """Each line's outputs, the best first. Those that hit the length cap come last."""
        owners, outputs = zip(*((i, x) for i, each in enumerate(found) for x in each), strict=True)
        wanted = np.array([line.condition.columns["attribute"] for line in lines])
        classified = self.classify([*(str(line.text) for line in lines), *(each.text for each in outputs)])
        scores = np.array([each.log_probability for each in outputs])
        scores += (
            self.options.attribute_weight
            * classified[wanted[list(owners)], len(lines) + np.arange(len(owners))]
        )
        if self.options.cycle_weight:
            # An input is taken to have the likeliest attribute but the wanted one.
            is_other = np.arange(len(self.attributes))[:, None] != wanted
            own = np.where(is_other, classified[:, : len(lines)], -np.inf).argmax(0)
            ways = [(lines[i], x.text, self.attributes[own[i]]) for i, x in zip(owners, outputs, strict=True)]
            scores += self.options.cycle_weight * np.array(rebuild(ways))
        ranked: list[list[Output]] = [[] for _ in lines]
        for i in np.lexsort((-scores, [each.capped for each in outputs])):
            ranked[owners[i]].append(outputs[i])
        return ranked
