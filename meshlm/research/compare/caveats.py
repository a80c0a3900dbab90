"""Whether runs can be compared, and the warnings for what is missing or unlike."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from meshlm.research.compare.runs import SavedRun
from meshlm.research.compare.variants import Variant

_PER_TOKEN = ("loss", "perplexity", "accuracy")
_Runs = Sequence[SavedRun]


def comparable(metric: str, runs: _Runs) -> bool:
    """Whether the metric measures the same thing in all of these runs."""
    if (task := metric.rpartition("/")[0]) and any(task in run.tasks for run in runs):
        return not _other_task(runs, task)
    if metric.rpartition("/")[2] in _PER_TOKEN and _other_vocabulary(runs):
        return False
    return not (_other_data(runs) or _other_overrides(runs) or _other_signature(runs, metric))


def usual_loss(runs: _Runs) -> str:
    """The loss that compares these runs."""
    has_bits = any("bits_per_byte" in run.metrics for run in runs)
    return "bits_per_byte" if has_bits and _other_vocabulary(runs) else "loss"


def tuning_metric(runs: _Runs) -> str:
    """Their objective's own measure, if it has one. DPO's loss of likelihood is best with no training."""
    named = {run.default_metric for run in runs if run.evaluation.metrics}
    return (named.pop() if len(named) == 1 else None) or usual_loss(runs)


def find_warnings(variants: Sequence[Variant], baseline: Variant, split: str) -> list[str]:
    """What is missing from each variant, and why variants, or the seeds of one, are unlike the baseline."""
    warnings = [line for each in variants for line in _gaps(each, split)]
    measured = [each for each in variants if any(run.metrics for run in each.counted)]
    if measured and baseline not in measured:
        warnings.append(f"The baseline, {baseline.name}, has no results. Choose another with --baseline.")
    baselines = list(dict.fromkeys([baseline, *(each.baseline for each in variants if each.baseline)]))
    for ending, unlike in _MISMATCHES.items():
        # If a baseline's own seeds are unlike, all are unlike it.
        if any(unlike(each.counted) for each in baselines):
            warnings.append(f"The baseline's seeds {ending.format(split=split)}")
        elif names := [x.name for x in measured if unlike(x.counted + (x.baseline or x).counted)]:
            warnings.append(f"The baseline and {'; '.join(names)} {ending.format(split=split)}")
    if alone := [each.name for each in measured if not each.baseline and each.idea != baseline.idea]:
        warnings.append(
            f"{baseline.idea} was not run at the same values as {'; '.join(alone)}, so there is no "
            "difference. Add those runs, or compare each variant at its best value with --tune."
        )
    if len(measured) > 1 and (single := [each.name for each in measured if len(each.counted) == 1]):
        whom = "each variant" if len(single) == len(measured) else "; ".join(single)
        warnings.append(
            f"There is a single seed of {whom}. An interval then leaves out the noise of training, which is "
            "often the larger part, and gets no star."
        )
    measures = [pair for each in variants for pair in each.metrics.items()]
    if lacking := [name for name, x in measures if x.difference is not None and x.interval is None]:
        warnings.append(
            f"Some differences in {', '.join(dict.fromkeys(lacking))} have no interval, since the saved "
            "results for each example do not give them."
        )
    return warnings


def _gaps(variant: Variant, split: str) -> Iterator[str]:
    for run in variant.runs:
        name = f"{variant.name}, seed {run.seed}"
        flags = f"--model_dir={shlex.quote(run.model_dir)} --split={split} --checkpoint={run.step}"
        fix = f"Get them with `meshlm eval {flags}`." if run.can_evaluate else "It has no such checkpoint."
        if run.history:
            yield f"{name}, is not a straight run. It was resumed with changes at {'; '.join(run.history)}."
        if run.status in ("failed", "diverged"):
            yield f"{name}, {run.status} and is left out: {run.error}"
        elif run.status == "unfinished":
            use = f"is shown at step {run.step}" if run in variant.counted and run.metrics else "is left out"
            yield f"{name}, is unfinished and {use}."
        elif not run.metrics:
            yield f"{name}, has no {split} results. {fix}"
        elif run.evaluation.metrics and not run.evaluation.examples:
            yield f"{name}, has no results for each example. {fix}"
        elif lost := [x for each in variant.counted for x in each.metrics if x not in run.metrics]:
            yield f"{name}, has no finite {', '.join(dict.fromkeys(lost))}, and is left out of that mean."


def _vary(facts: Iterable[object]) -> bool:
    """Whether a fact differs among the runs of which it is known."""
    known = [each for each in facts if each is not None]
    return any(each != known[0] for each in known)


def _other_column(runs: _Runs, name: str) -> bool:
    tables = (run.evaluation.examples for run in runs)
    return _vary([row.get(name) for row in table] for table in tables if table and name in table[0])


def _other_vocabulary(runs: _Runs) -> bool:
    return _vary(run.vocabulary for run in runs)


def _other_data(runs: _Runs) -> bool:
    # Fingerprints and counts are of tokens, so they say nothing across vocabularies.
    alike = ([run for run in runs if run.vocabulary == each] for each in {run.vocabulary for run in runs})
    if _vary(frozenset(x for x in run.evaluation.metrics.items() if x[0].endswith("stride")) for run in runs):
        return True
    return any(_other_column(runs, name) for name in ("example", "input", "references", "bytes")) or any(
        _vary(run.evaluation.data for run in part)
        or _vary(run.evaluation.metrics.get("tokens") for run in part)
        or _other_column(part, "tokens")
        for part in alike
    )


def _other_overrides(runs: _Runs) -> bool:
    return _vary(run.evaluation.overrides for run in runs)


def _other_task(runs: _Runs, task: str) -> bool:
    return _vary((x.data, x.overrides) for run in runs if (x := run.tasks.get(task)))


def _other_signature(runs: _Runs, metric: str) -> bool:
    return _vary(run.evaluation.metrics.get(f"{metric}_signature") for run in runs)


_MISMATCHES: dict[str, Callable[[_Runs], bool]] = {
    "have different vocabularies, so their loss, perplexity and accuracy, which are per token, are not "
    "compared. Use bits_per_byte.": _other_vocabulary,
    "were evaluated on different {split} data, tokens or strides, and are not compared.": _other_data,
    "were evaluated with different gin flags, such as for decoding, and are not compared.": _other_overrides,
    "have different sacreBLEU signatures, so those scores are not compared.": (
        lambda runs: _other_signature(runs, "bleu") or _other_signature(runs, "chrf")
    ),
    "had different documents, prompts or gin flags in a task, whose scores are not compared.": (
        lambda runs: any(_other_task(runs, task) for task in {name for run in runs for name in run.tasks})
    ),
    "were trained on different data.": (
        lambda runs: not _other_vocabulary(runs) and _vary(run.training_data for run in runs)
    ),
    "were trained for different numbers of steps.": lambda runs: _vary(run.last_step for run in runs),
}
