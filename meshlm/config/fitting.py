"""Starts or resumes the training run in a model folder."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import numpy as np

from meshlm.config.agreement import check_data_agrees, check_settings_agree
from meshlm.config.assembly import Settings
from meshlm.config.changes import check_changes
from meshlm.config.evaluating import make_evaluator
from meshlm.config.run import Run
from meshlm.config.starting import load_teacher, starting_point
from meshlm.data import Dataset
from meshlm.errors import UserError
from meshlm.evaluation import Evaluator
from meshlm.mesh import bytes_per_device, hosts
from meshlm.training import Callback, Loop, TrainStep
from meshlm.training.callbacks.preemption import Preemption
from meshlm.training.folder import ModelFolder
from meshlm.training.graphs import dump_graphs

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a call of `train` did.

    Attributes:
        validation: the last validation's metrics, if there was one.
        preempted: whether SIGTERM ended it early.
    """

    start_step: int
    final_step: int
    parameters: int
    parameter_bytes_per_device: int
    optimizer_bytes_per_device: int
    validation: dict[str, float | str] | None
    preempted: bool = False


def train(
    folder: ModelFolder,
    settings: Settings,
    *,
    allow_config_change: bool = False,
    callbacks: Sequence[Callback] = (),
    dump_graph: str | None = None,
) -> Summary:
    """Trains to the end. Nothing is written or compiled until the settings, layout and data have passed.

    Args:
        dump_graph: a folder for the graphs of the model and of the step.
    """
    folder.check_writable()
    resuming = folder.has_checkpoints()
    # A folder without a checkpoint has nothing to continue, so new gin files simply replace its config.
    uses_saved = resuming or (folder.exists() and not settings.gin_files)
    run = Run(settings, folder if uses_saved else None, resuming=uses_saved)
    experiment = run.experiment
    with run.config.active():
        check_settings_agree(run, folder, dump_graph=dump_graph)
        _check_before_tokenizing(run)
        dataset = run.dataset("train")
        other_batches = resuming and check_changes(run, folder, dataset, allowed=allow_config_change)
        batches = dataset.training_batches(experiment.batch_size, experiment.seed)
        step = _traced_step(run, dataset, experiment.timetable.total_steps(batches.count), dump_graph)
        evaluator = _validation(run)
        check_data_agrees(run, dataset, *([evaluator.dataset] if evaluator else []))
        sizes = _report_sizes(step)

        with folder.locked():
            if folder.has_checkpoints() != resuming:
                raise UserError(f"Another run has just written to {folder.path}. Start again to resume it.")
            store = folder.checkpoints(run.vocabularies)
            state, progress = starting_point(run, step, store)
            load_teacher(run, step, progress, may_differ=allow_config_change)
            if other_batches and progress.batch:
                _logger.warning("The batches have changed, so a new epoch begins.")
                progress.epoch, progress.batch = progress.epoch + 1, 0
            hosts.on_chief(lambda: run.save(folder, training_data=dataset.fingerprint))

            start, preemption = progress.step, Preemption()
            loop = Loop(step, state, batches, experiment.timetable, evaluator=evaluator, progress=progress)
            del state  # The loop gives its buffers to the step.
            loop.fit([*callbacks, preemption, *experiment.make_callbacks(folder.path, store)])
            if not preemption.happened:
                last = loop.results if progress.validated_step == progress.step else None
                hosts.on_chief(lambda: folder.finish(progress.step, last))
    validation = loop.results.metrics if loop.results else None
    return Summary(start, progress.step, *sizes, validation, preemption.happened)


def _check_before_tokenizing(run: Run) -> None:
    experiment, problem = run.experiment, run.experiment.problem
    experiment.require_model()
    experiment.optimization.microbatches(experiment.batch_size, max(problem.lengths.values()), run.layout)
    problem.check_files()
    run.model.check_lengths(problem.lengths)
    run.check_teacher(run.vocabularies)
    run.abstract_weights()


def _traced_step(run: Run, dataset: Dataset, total_steps: int, dump_graph: str | None) -> TrainStep:
    experiment, layout, size = run.experiment, run.layout, run.experiment.batch_size
    step = TrainStep(
        run.model, layout, experiment.optimization, total_steps=total_steps, seed=experiment.seed
    )
    sample = layout.place(dataset.sample_batch(len(layout.own_rows(size))), size)
    step.trace(sample)
    if dump_graph is not None:
        dump_graphs(step, sample, os.path.expanduser(dump_graph))
        _logger.info("The graphs are in %s.", dump_graph)
    return step


def _validation(run: Run) -> Evaluator | None:
    if run.experiment.problem.has_split("validation"):
        return make_evaluator(run, "validation")
    _logger.warning("There is no validation data. Set validation_file or Problem.holdout to get some.")
    return None


def _report_sizes(step: TrainStep) -> tuple[int, int, int]:
    """Logs and returns the parameters, and each device's bytes of weights and of optimizer state."""
    weights, rest = step.abstract_state.weights, step.abstract_state[1:]
    parameters = sum(x.shape.size for x in weights.values())
    _logger.info(
        "%s parameters. Each device holds %.1f MB of weights and %.1f MB of optimizer state.",
        f"{parameters:,}",
        bytes_per_device(weights) / 1e6,
        bytes_per_device(rest) / 1e6,
    )
    trained = sum(
        weights[path].shape.size * (1 if mask is None else np.mean(mask.array))
        for path, mask in step.trainable.items()
    )
    if trained < parameters:
        _logger.info("%s parameters are trained, and the rest are frozen.", f"{trained:,.0f}")
    return parameters, bytes_per_device(weights), bytes_per_device(rest)
