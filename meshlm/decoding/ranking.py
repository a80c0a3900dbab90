"""Chooses among several rewrites, by how likely each is and how surely it has the wanted attribute."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from meshlm.decoding.options import Decoding
from meshlm.decoding.writing import Output
from meshlm.errors import require_positive
from meshlm.parameters import EVALUATION

AttributeScores = Callable[[Sequence[str], Sequence[str]], Sequence[float]]
"""From texts and an attribute for each, to the log-probability that each has its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking:
    """Ranks the rewrites of a beam search with a classifier, which `train` adds to the model folder.

    A rewrite scores its log-probability, plus `weight` times the classifier's for the wanted attribute.
    Sampled rewrites are not ranked.

    Attributes:
        candidates: the width of the beam, unless `beam_size` is above 1.
        weight: higher values give the wanted attribute more often, and stray further from the input.
    """

    parameter_kind = EVALUATION
    candidates: int = 8
    weight: float = 6.0

    def __post_init__(self) -> None:
        require_positive(candidates=self.candidates, weight=self.weight)


@dataclasses.dataclass(frozen=True)
class Ranker:
    options: Ranking
    classifier: AttributeScores

    def search(self, decoding: Decoding) -> Decoding:
        """What finds the candidates."""
        width = decoding.beam_size if decoding.beam_size > 1 else self.options.candidates
        return dataclasses.replace(decoding, beam_size=width, n_best=width)

    def __call__(self, found: Sequence[Sequence[Output]], attributes: Sequence[str]) -> list[list[Output]]:
        """Each line's outputs, the best first. Those that hit the length cap come last."""
        wanted = [name for name, outputs in zip(attributes, found, strict=True) for _ in outputs]
        scores = iter(self.classifier([each.text for each in itertools.chain(*found)], wanted))
        keyed = (
            [(x.capped, -x.log_probability - self.options.weight * next(scores), x) for x in outputs]
            for outputs in found
        )
        return [[each[-1] for each in sorted(line)] for line in keyed]
