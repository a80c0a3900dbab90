"""Reads what a comparison needs from a model folder, as plain data. No class is imported or built."""

import dataclasses
import json
import math
import re
from typing import Any, Literal

import numpy as np

from meshlm.config.plain_settings import PlainSetting, resolve
from meshlm.data.vocabularies.vocabulary import DESCRIPTION_FILE
from meshlm.errors import UserError
from meshlm.research.sweep.record import saved_settings
from meshlm.training import CheckpointStore
from meshlm.training.checkpoints import Record
from meshlm.training.folder import ModelFolder
from meshlm.training.saved_results import Saved

_NOT_METRICS = re.compile(
    r"(.+/)?(step|epoch|(unscored_)?tokens|(lost_)?bytes|examples|capped_outputs|stride)"
    r"|(.+/)?(truncated|baseline)_.*|.+/(documents|.+_stderr)"
)


@dataclasses.dataclass(kw_only=True, eq=False)
class SavedRun:
    """One model folder, at one checkpoint and on one split.

    Attributes:
        settings: those that the run read, defaults included. They are empty if it has not started.
        vocabulary, training_data: fingerprints, where they are known.
        can_evaluate: whether the checkpoint of that step is still there.
        tasks: the results of the harness's tasks at that checkpoint, by name.
        history: the changes with which the run was resumed, each with its step.
        minimized: those of its objective's own metrics that are better when lower.
        default_metric: the one that its objective goes by, in place of the loss.
        log: the lines of `metrics.jsonl`.
    """

    model_dir: str
    seed: int
    status: Literal["finished", "unfinished", "failed", "diverged"] = "unfinished"
    error: str | None = None
    settings: dict[str, PlainSetting] = dataclasses.field(default_factory=dict)
    step: int | None = None
    last_step: int | None = None
    can_evaluate: bool = False
    parameters: int | None = None
    vocabulary: str | None = None
    training_data: str | None = None
    evaluation: Saved = Saved({}, [], None, {})  # noqa: RUF009
    tasks: dict[str, Saved] = dataclasses.field(default_factory=dict)
    history: tuple[str, ...] = ()
    minimized: tuple[str, ...] = ()
    default_metric: str | None = None
    log: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def metrics(self) -> dict[str, float]:
        reported = (pair for each in (self.evaluation, *self.tasks.values()) for pair in each.metrics.items())
        return {name: x for name, x in reported if _is_number(x) and not _NOT_METRICS.fullmatch(name)}

    def evaluation_of(self, metric: str) -> Saved:
        """The results that a metric comes from."""
        return next((each for each in self.tasks.values() if metric in each.metrics), self.evaluation)

    def sign(self, metric: str) -> int:
        """1 if lower is better, and else -1."""
        is_lower = metric.endswith(("loss", "perplexity", "bits_per_byte"))
        return 1 if is_lower or {metric, metric.rpartition("/")[2]} & set(self.minimized) else -1

    def is_default(self, key: str) -> bool:
        """Whether no file or flag of the run's own has set this."""
        each = self.settings.get(key)
        if each is None or not re.fullmatch(r"default|gin/base\.gin:\d+", each.origin):
            return False
        return not each.value.startswith("%") or self.is_default(each.value[1:])

    def logged(self, split: str, name: str) -> dict[int, float]:
        """The finite values of one series of the log, by step."""
        return {x["step"]: x[name] for x in self.log if x["split"] == split and _is_number(x.get(name))}

    def spent(self) -> dict[int, tuple[float, float]]:
        """For each logged step, the target tokens and the seconds of training up to it."""
        durations, speeds = self.logged("train", "step_seconds"), self.logged("train", "tokens_per_second")
        spent, before = {0: (0.0, 0.0)}, 0
        for step in sorted(durations.keys() & speeds.keys()):
            (tokens, seconds), taken = spent[before], (step - before) * durations[step]
            spent[step], before = (tokens + taken * speeds[step], seconds + taken), step
        return spent

    def spent_until(self, step: Any) -> tuple[Any, Any]:
        """The tokens and the seconds up to a step, or to each of several."""
        spent = self.spent()
        tokens, seconds = (np.interp(step, list(spent), each) for each in zip(*spent.values(), strict=True))
        return tokens, seconds

    @property
    def tokens_per_second(self) -> float | None:
        tokens, seconds = list(self.spent().values())[-1]
        return tokens / seconds if seconds else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_run(folder: ModelFolder, *, split: str, checkpoint: str | None, tag: str | None) -> SavedRun:
    """With no `checkpoint`, it reads the run's usual one. `tag` is the name that `eval` gave to results."""
    try:
        return _read(folder, split, checkpoint or str(folder.usual_checkpoint()), tag)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"A file of {folder.path} is damaged ({error!r}). Restore it from a copy.") from None


def _read(folder: ModelFolder, split: str, checkpoint: str, tag: str | None) -> SavedRun:
    facts, store = folder.facts(), CheckpointStore(folder.path / "checkpoints")
    settings = saved_settings(folder, folder.path / "operative_config.gin")
    bindings = resolve({key: each.value for key, each in settings.items()})
    file = folder.path / "metrics.jsonl"
    # What follows the last line end is still being written.
    lines = map(json.loads, file.read_bytes().split(b"\n")[:-1] if file.exists() else ())
    log = [line | {"step": int(line["step"])} for line in lines]
    logged = {line["step"]: line for line in log if line["split"] == split}
    record = next(reversed(store.records().values()), None)
    finished = "finished_step" in facts or facts["training_data"] is None or _is_at_end(record, bindings)
    last = facts.get("finished_step", record.progress.step if record else None)
    if checkpoint == "latest":
        step = last if finished else max(logged, default=last)
    else:
        step = store.best_step() if checkpoint == "best" else int(checkpoint)

    saved, diverged = folder.results.read(f"{split}-{step}", tag), facts.get("diverged")
    tasks = {name: folder.results.of_task(name).read(f"step-{step}", tag) for name in folder.results.tasks()}
    return SavedRun(
        model_dir=str(folder.path),
        seed=int(bindings.get("Experiment.seed", 0)),
        status="diverged" if diverged else "finished" if finished else "unfinished",
        error=diverged and diverged["message"],
        settings=settings,
        step=step,
        last_step=last if finished else step,
        can_evaluate=step in store.steps(),
        parameters=sum(math.prod(x["shape"]) for x in record.arrays["weights"].values()) if record else None,
        vocabulary=json.loads((folder.path / "vocabulary" / DESCRIPTION_FILE).read_bytes())["fingerprint"],
        training_data=facts["training_data"],
        evaluation=saved or Saved({} if tag else logged.get(step, {}), [], None, {}),
        tasks={name: each for name, each in tasks.items() if each},
        history=tuple(f"step {x['step']}: {line}" for x in facts.get("history", ()) for line in x["changes"]),
        minimized=tuple(facts.get("minimized", ())),
        default_metric=facts.get("default_metric"),
        log=log,
    )


def _is_at_end(record: Record | None, bindings: dict[str, str]) -> bool:
    """For a folder that does not say whether it finished."""
    if record is None or record.progress.validation_due:
        return False
    steps, epochs = bindings.get("Timetable.train_steps"), bindings.get("Timetable.epochs")
    return steps == str(record.progress.step) or epochs == str(record.progress.epoch)
