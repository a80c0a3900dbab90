"""Starts a new model folder from a checkpoint of a run, with its optimizer state and place in the data."""

import dataclasses
import json
import logging
from typing import Any

from etils import epath

from meshlm.errors import UserError
from meshlm.run.opening import open_run
from meshlm.run.resuming import find_changes, history_in_force, refuse_imported
from meshlm.run.scorers import OWN_FOLDER
from meshlm.run.settings import Settings
from meshlm.run.training import recorded_facts, traced_step
from meshlm.training import Progress
from meshlm.training.folder import ModelFolder
from meshlm.training.stored_files import atomic_text_file

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fork:
    """The step that a fork goes on from, the one that it is to end at, and a line for each change."""

    step: int
    total_steps: int
    changes: list[str]


def fork(source: ModelFolder, new: ModelFolder, settings: Settings, checkpoint: str | None = None) -> Fork:
    """Leaves `new` for `train` to resume, under the source's settings with `settings` on top.

    Args:
        checkpoint: a step, "latest" or "best". By default it is the source's usual one.
    """
    refuse_imported(source)
    _check_new(new)
    run = open_run(settings, source, resuming=True)
    with run.config.active():
        number = run.store.kept_step(checkpoint or source.usual_checkpoint())
        experiment, dataset = run.experiment, run.dataset("train")
        experiment.problem.check_files()
        batches = dataset.training_batches(experiment.batch_size, experiment.seed)
        step = traced_step(run, dataset, experiment.timetable.total_steps(batches.count))
        if step.total_steps < number:
            raise UserError(
                f"The fork would end at step {step.total_steps}, before its checkpoint {number}. Steps count "
                "from the start of the run, so raise train_steps or epochs."
            )
        run.store.check_state(number, step.abstract_state._asdict())
        changes, other_batches = find_changes(run, dataset, step, number)
        progress = run.store.record(number).progress
        later = [entry for entry in history_in_force(source) if entry["step"] >= number]
        if other_batches or any(entry["new_epoch"] for entry in later):
            progress.begin_new_epoch()

        # The source's later changes are among the settings that the fork begins with.
        history = [x | {"step": min(x["step"], number)} for x in source.facts().get("history", [])]
        history.append({"step": number, "changes": changes, "forked_from": str(source.path.resolve())})
        facts = recorded_facts(experiment, experiment.make_callbacks(new.path, run.store), history)
        with new.locked():
            _check_new(new)
            run.vocabularies.save(new.path / "vocabulary")
            _copy_log(source, new, progress)
            _copy_tree(source.path / OWN_FOLDER, new.path / OWN_FOLDER)
            new.checkpoints(run.vocabularies).begin_with_copy(run.store, progress)
            run.save(new, training_data=dataset.fingerprint, **facts)  # Only now is it a model folder.
    for entry in (each for each in later if each["step"] > number):
        _logger.warning("The fork has the changes of step %d: %s", entry["step"], "; ".join(entry["changes"]))
    return Fork(number, step.total_steps, changes)


def _check_new(folder: ModelFolder) -> None:
    if folder.exists():
        raise UserError(
            f"{folder.path} is a model folder already. Go on with it by `meshlm train`, or give a new "
            "--output_dir."
        )
    folder.check_writable("--output_dir")
    if folder.has_checkpoints():
        raise UserError(f"{folder.path} has checkpoints. If a fork was cut short there, remove that folder.")


def _copy_tree(source: epath.Path, new: epath.Path) -> None:
    if source.is_dir():
        new.mkdir(exist_ok=True)
        for each in source.iterdir():
            _copy_tree(each, new / each.name)
    elif source.exists():
        source.copy(new, overwrite=True)


def _copy_log(source: ModelFolder, new: ModelFolder, progress: Progress) -> None:
    def is_earlier(entry: dict[str, Any]) -> bool:
        return entry["step"] <= (
            progress.step if entry["split"] == "train" else progress.validated_step or -1
        )

    with atomic_text_file(new.path / "metrics.jsonl") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in filter(is_earlier, source.log()))
