"""Collects the figures of each round, and gives their medians and ranges as text and as JSON."""

import dataclasses
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Figures = Mapping[str, float]
"""One round's measurements, by unit."""


@dataclasses.dataclass
class Comparison:
    """Contenders that took turns. Every list has a value for each round."""

    title: str
    contenders: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    ratios: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def median(self, name: str, unit: str) -> float:
        return statistics.median(self.contenders[name][unit])

    def fastest(self, prefix: str, unit: str) -> str | None:
        """Of the contenders whose names begin with `prefix`, the one with the highest median rate."""
        names = [name for name in self.contenders if name.startswith(prefix)]
        return max(names, key=lambda name: self.median(name, unit), default=None)

    def ratio(self, label: str, name: str, other: str | None, unit: str) -> None:
        """Divides round by round, which cancels any drift. Does nothing if `other` did not run."""
        if other in self.contenders:
            pairs = zip(self.contenders[name][unit], self.contenders[other][unit], strict=True)
            self.derive(f"{label}, {name} / {other}", [a / b for a, b in pairs])

    def derive(self, label: str, values: Sequence[float]) -> None:
        self.ratios[label] = list(values)
        print(f"{label}: {_with_range(values)}")


class Report:
    """One workload's comparisons. Results go to standard output, and progress to standard error."""

    def __init__(self) -> None:
        self.comparisons: list[Comparison] = []

    def alternate(
        self, title: str, contenders: Mapping[str, Callable[[], Figures]], rounds: int
    ) -> Comparison:
        """Measures each contender once a round, which spreads any drift of the machine over all of them."""
        return self.collect(
            title, ((name, each()) for _ in range(rounds) for name, each in contenders.items())
        )

    def collect(self, title: str, measured: Iterable[tuple[str, Figures]]) -> Comparison:
        print(title)
        comparison = Comparison(title)
        for name, figures in measured:
            cells = (f"{_rounded(value)} {unit}" for unit, value in figures.items())
            print(f"  {name}: {', '.join(cells)}", file=sys.stderr)
            for unit, value in figures.items():
                comparison.contenders.setdefault(name, {}).setdefault(unit, []).append(value)
        width = max(map(len, comparison.contenders))
        for name, units in comparison.contenders.items():
            print(f"{name:<{width}}  {', '.join(_with_range(x, f' {unit}') for unit, x in units.items())}")
        self.comparisons.append(comparison)
        return comparison

    def json(self) -> list[dict[str, Any]]:
        return [
            {
                "title": each.title,
                "contenders": {name: _summaries(units) for name, units in each.contenders.items()},
                "ratios": _summaries(each.ratios),
            }
            for each in self.comparisons
        ]


def _summaries(figures: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    return {
        name: {"median": statistics.median(x), "min": min(x), "max": max(x), "rounds": x}
        for name, x in figures.items()
    }


def _with_range(values: Sequence[float], unit: str = "") -> str:
    spread = f" ({_rounded(min(values))} to {_rounded(max(values))})" if len(values) > 1 else ""
    return f"{_rounded(statistics.median(values))}{unit}{spread}"


def _rounded(value: float) -> str:
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 1 else f"{value:.3f}"
