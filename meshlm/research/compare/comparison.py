"""Compares variants: their metrics over seeds, and their differences from a baseline."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from meshlm.errors import UserError, suggestion
from meshlm.research.compare.bootstrap import Bootstrap, Statistic, statistic_of
from meshlm.research.compare.caveats import comparable, gaps, mismatches
from meshlm.research.compare.groups import Group, choose_baseline, differing_settings, group_runs
from meshlm.research.compare.runs import SavedRun, Wanted, read_folders


@dataclasses.dataclass(frozen=True)
class Measure:
    """One metric of one variant.

    Attributes:
        std: the sample standard deviation over seeds, if there are two or more.
        difference: the mean less the baseline's, if the two can be compared.
        interval: for that difference, if the examples can be paired.
    """

    mean: float
    std: float | None
    values: list[float]
    difference: float | None = None
    interval: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One variant. `seeds` and `steps` are those of the runs that count, and `runs` has all of them."""

    name: str
    settings: dict[str, str | None]
    seeds: list[int]
    steps: list[int]
    parameters: int | None
    tokens_per_second: float | None
    metrics: dict[str, Measure]
    runs: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    split: str
    checkpoint: str | None
    baseline: str
    bootstrap: Bootstrap
    metrics: list[str]
    variants: list[Row]
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def compare(
    folders: Sequence[str],
    *,
    baseline: str | None = None,
    split: str = "validation",
    checkpoint: str | None = None,
    results: str | None = None,
    metrics: Sequence[str] = (),
    bootstrap: Bootstrap | None = None,
) -> tuple[Comparison, list[Group]]:
    """Returns the comparison of some sweeps and model folders, and the runs behind each of its variants."""
    bootstrap = bootstrap or Bootstrap()
    groups = group_runs(read_folders(folders, Wanted(split, checkpoint, results)))
    if not groups:
        raise UserError("These folders hold no runs.")
    first = choose_baseline(groups, baseline)
    known = list(dict.fromkeys(name for group in groups for run in group.counted for name in run.metrics))
    for name in metrics:
        if name not in known:
            hint = suggestion(name, known) or f" They have: {', '.join(known) or 'none'}."
            raise UserError(f"No run has a {split} metric {name!r}.{hint}")
    names = list(dict.fromkeys(metrics)) or known

    warnings = [line for group in groups for line in gaps(group, split)]
    warnings += mismatches(groups, first, split)
    rows = []
    for group, settings in zip(groups, differing_settings(groups), strict=True):
        measures = {name: each for name in names if (each := _measure(name, group, first, bootstrap))}
        rows.append(_row(group, settings, measures))
    lacking = [
        name
        for row in rows
        for name, each in row.metrics.items()
        if each.difference is not None and each.interval is None
    ]
    if lacking:
        warnings.append(
            f"Some differences in {', '.join(dict.fromkeys(lacking))} have no interval, since the saved "
            "results for each example do not give them."
        )
    comparison = Comparison(
        split=split,
        checkpoint=checkpoint,
        baseline=first.name,
        bootstrap=bootstrap,
        metrics=names,
        variants=rows,
        warnings=warnings,
    )
    return comparison, groups


def _row(group: Group, settings: dict[str, str | None], measures: dict[str, Measure]) -> Row:
    speeds = [speed for run in group.counted if (speed := run.tokens_per_second)]
    return Row(
        name=group.name,
        settings=settings,
        seeds=[run.seed for run in group.counted],
        steps=[run.step for run in group.counted if run.step is not None],
        parameters=next((run.parameters for run in group.runs if run.parameters), None),
        tokens_per_second=statistics.fmean(speeds) if speeds else None,
        metrics=measures,
        runs=[
            {"model_dir": x.path, "seed": x.seed, "status": x.status, "error": x.error} for x in group.runs
        ],
    )


def _measure(metric: str, group: Group, baseline: Group, bootstrap: Bootstrap) -> Measure | None:
    own, theirs = ([run for run in each.counted if metric in run.metrics] for each in (group, baseline))
    if not own:
        return None
    values = [run.metrics[metric] for run in own]
    measure = Measure(statistics.fmean(values), statistics.stdev(values) if len(own) > 1 else None, values)
    if group is baseline or not theirs or not comparable(metric, [*own, *theirs]):
        return measure
    difference = measure.mean - statistics.fmean(run.metrics[metric] for run in theirs)
    first, second = _statistics(metric, theirs), _statistics(metric, own)
    interval = bootstrap.interval(first, second) if first and second else None
    return dataclasses.replace(measure, difference=difference, interval=interval)


def _statistics(metric: str, runs: Sequence[SavedRun]) -> list[Statistic] | None:
    found = [
        each for run in runs if run.examples and (each := statistic_of(metric, run.results, run.examples))
    ]
    return found if len(found) == len(runs) else None
