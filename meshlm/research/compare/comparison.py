"""Compares variants: their metrics over seeds, their differences from a baseline, and reasons for doubt."""

import dataclasses
import shlex
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from meshlm.errors import UserError, suggestion
from meshlm.research.compare.bootstrap import Bootstrap, Statistic, statistic_of
from meshlm.research.compare.groups import Group, choose_baseline, differing_settings, group_runs
from meshlm.research.compare.runs import SavedRun, read_folders

_PER_TOKEN = ("loss", "perplexity", "accuracy")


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
    checkpoint: str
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
    checkpoint: str = "latest",
    metrics: Sequence[str] = (),
    bootstrap: Bootstrap | None = None,
) -> tuple[Comparison, list[Group]]:
    """Returns the comparison of some sweeps and model folders, and the runs behind each of its variants."""
    bootstrap = bootstrap or Bootstrap()
    groups = group_runs(read_folders(folders, split, checkpoint))
    if not groups:
        raise UserError("These folders hold no runs.")
    first = choose_baseline(groups, baseline)
    known = list(dict.fromkeys(name for group in groups for run in group.counted for name in run.metrics))
    for name in metrics:
        if name not in known:
            hint = suggestion(name, known) or f" They have: {', '.join(known) or 'none'}."
            raise UserError(f"No run has a {split} metric {name!r}.{hint}")
    names = list(dict.fromkeys(metrics)) or known

    warnings = [line for group in groups for line in _gaps(group, split, checkpoint)]
    warnings += _mismatches(groups, first, split)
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
    if group is baseline or not theirs or not _comparable(metric, [*own, *theirs]):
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


def _vary(runs: Sequence[SavedRun], fact: Callable[[SavedRun], Hashable]) -> bool:
    """Whether a fact differs among the runs of which it is known."""
    return len({fact(run) for run in runs} - {None}) > 1


def _column(name: str) -> Callable[[SavedRun], Hashable]:
    def values(run: SavedRun) -> Hashable:
        return (
            repr([each.get(name) for each in run.examples])
            if run.examples and name in run.examples[0]
            else None
        )

    return values


def _other_data(runs: Sequence[SavedRun]) -> bool:
    if any(_vary(runs, _column(name)) for name in ("example", "input", "references")):
        return True
    # Fingerprints and counts are of tokens, so they say nothing across vocabularies.
    facts = [lambda run: run.evaluation_data, lambda run: run.results.get("tokens"), _column("tokens")]
    alike = ([run for run in runs if run.vocabulary == each] for each in {run.vocabulary for run in runs})
    return any(_vary(part, fact) for part in alike for fact in facts)


def _comparable(metric: str, runs: Sequence[SavedRun]) -> bool:
    if metric in _PER_TOKEN and _vary(runs, lambda run: run.vocabulary):
        return False
    return not _other_data(runs) and not _vary(runs, _signature(metric))


def _signature(metric: str) -> Callable[[SavedRun], Hashable]:
    return lambda run: run.results.get(f"{metric}_signature")


def _gaps(group: Group, split: str, checkpoint: str) -> Iterator[str]:
    """What is missing from one group."""
    for run in group.runs:
        name = f"{group.name}, seed {run.seed}"
        flags = f"--model_dir={shlex.quote(run.path)} --split={split} --checkpoint={checkpoint}"
        fix = f"Get them with `meshlm eval {flags}`." if run.can_evaluate else "It has no such checkpoint."
        counted = any(run is each for each in group.counted)
        if run.status == "failed":
            yield f"{name}, failed and is left out: {run.error}"
        elif run.status == "unfinished":
            use = f"is shown at step {run.step}" if counted and run.metrics else "is left out"
            yield f"{name}, is unfinished and {use}."
        elif not run.metrics:
            yield f"{name}, has no {split} results. {fix}"
        elif run.examples is None:
            yield f"{name}, has no results for each example. {fix}"
        elif lost := [x for each in group.counted for x in each.metrics if x not in run.metrics]:
            yield f"{name}, has no finite {', '.join(dict.fromkeys(lost))}, and is left out of that mean."


def _mismatches(groups: Sequence[Group], baseline: Group, split: str) -> Iterator[str]:
    """Why groups, or the seeds of one, are not like the baseline."""
    measured = [group for group in groups if any(run.metrics for run in group.counted)]

    def those(test: Callable[[Sequence[SavedRun]], bool], ending: str) -> Iterator[str]:
        # If the baseline's own seeds are unlike, all are unlike it.
        suspects = [baseline] if test(baseline.counted) else measured
        if names := [group.name for group in suspects if test([*group.counted, *baseline.counted])]:
            whom = (
                "The baseline's seeds" if suspects is not measured else f"The baseline and {'; '.join(names)}"
            )
            yield f"{whom} {ending}"

    if measured and not any(group is baseline for group in measured):
        yield f"The baseline, {baseline.name}, has no results. Choose another with --baseline."
    yield from those(
        lambda runs: _vary(runs, lambda run: run.vocabulary),
        "have different vocabularies, so their loss, perplexity and accuracy, which are per token, are not "
        "compared.",
    )
    yield from those(
        _other_data, f"were evaluated on different {split} data or tokens, and are not compared."
    )
    yield from those(
        lambda runs: any(_vary(runs, _signature(metric)) for metric in ("bleu", "chrf")),
        "have different sacreBLEU signatures, so those scores are not compared.",
    )
    yield from those(
        lambda runs: (
            not _vary(runs, lambda run: run.vocabulary) and _vary(runs, lambda run: run.training_data)
        ),
        "were trained on different data.",
    )
    yield from those(
        lambda runs: _vary(runs, lambda run: run.last_step), "were trained for different numbers of steps."
    )
    if len(measured) > 1 and (single := [group.name for group in measured if len(group.counted) == 1]):
        whom = "each variant" if len(single) == len(measured) else "; ".join(single)
        yield (
            f"There is a single seed of {whom}. An interval then leaves out the noise of training, which is "
            "often the larger part."
        )
