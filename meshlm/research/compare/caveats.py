"""Whether runs can be compared, and the warnings for what is missing or unlike."""

import shlex
from collections.abc import Callable, Hashable, Iterator, Sequence

from meshlm.research.compare.groups import Group
from meshlm.research.compare.runs import SavedRun

_PER_TOKEN = ("loss", "perplexity", "accuracy")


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


def _other_overrides(runs: Sequence[SavedRun]) -> bool:
    return _vary(runs, lambda run: frozenset(run.overrides.items()))


def comparable(metric: str, runs: Sequence[SavedRun]) -> bool:
    """Whether the metric measures the same thing in all of these runs."""
    if metric in _PER_TOKEN and _vary(runs, lambda run: run.vocabulary):
        return False
    return not _other_data(runs) and not _other_overrides(runs) and not _vary(runs, _signature(metric))


def _signature(metric: str) -> Callable[[SavedRun], Hashable]:
    return lambda run: run.results.get(f"{metric}_signature")


def gaps(group: Group, split: str) -> Iterator[str]:
    """What is missing from one group."""
    for run in group.runs:
        name = f"{group.name}, seed {run.seed}"
        flags = f"--model_dir={shlex.quote(run.path)} --split={split} --checkpoint={run.step}"
        fix = f"Get them with `meshlm eval {flags}`." if run.can_evaluate else "It has no such checkpoint."
        if run.history:
            yield f"{name}, is not a straight run. It was resumed with changes at {'; '.join(run.history)}."
        if run.status in ("failed", "diverged"):
            yield f"{name}, {run.status} and is left out: {run.error}"
        elif run.status == "unfinished":
            use = f"is shown at step {run.step}" if run in group.counted and run.metrics else "is left out"
            yield f"{name}, is unfinished and {use}."
        elif not run.metrics:
            yield f"{name}, has no {split} results. {fix}"
        elif run.examples is None:
            yield f"{name}, has no results for each example. {fix}"
        elif lost := [x for each in group.counted for x in each.metrics if x not in run.metrics]:
            yield f"{name}, has no finite {', '.join(dict.fromkeys(lost))}, and is left out of that mean."


def mismatches(groups: Sequence[Group], baseline: Group, split: str) -> Iterator[str]:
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

    if measured and baseline not in measured:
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
        _other_overrides,
        "were evaluated with different gin flags, such as for decoding, and are not compared.",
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
