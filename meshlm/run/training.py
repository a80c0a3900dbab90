"""Starts or resumes the training run in a model folder."""

import dataclasses
import functools
import logging
import os
import signal
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshlm.data import Dataset
from meshlm.errors import UserError
from meshlm.evaluation import Evaluator
from meshlm.layers.weights import buffers_of
from meshlm.mesh import bytes_per_device, hosts
from meshlm.run.agreement import check_data_agrees, check_settings_agree
from meshlm.run.evaluating import make_evaluator, make_harness
from meshlm.run.experiment import Experiment
from meshlm.run.opening import open_run
from meshlm.run.resuming import Resumption, plan_resumption, refuse_imported, with_way_back
from meshlm.run.run import Run
from meshlm.run.scorer_training import train_own_scorers
from meshlm.run.settings import Settings
from meshlm.run.starting import starting_point, teacher_weights
from meshlm.training import Callback, Diverged, Loop, TrainStep
from meshlm.training.callbacks.preemption import Preemption
from meshlm.training.callbacks.selection import asks_for_best
from meshlm.training.folder import ModelFolder
from meshlm.training.graphs import dump_graphs

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a call of `train` did.

    Attributes:
        validation: the last validation's metrics, if there was one.
        preempted: whether a signal ended it early.
        interrupted: whether that was Ctrl-C.
        best_step: the checkpoint that the folder opens at, if the run asked for a best one.
        skipped_steps: those of the whole run whose updates were skipped as spikes.
    """

    start_step: int
    final_step: int
    parameters: int
    parameter_bytes_per_device: int
    optimizer_bytes_per_device: int
    validation: dict[str, float | str] | None
    preempted: bool = False
    interrupted: bool = False
    best_step: int | None = None
    skipped_steps: Sequence[int] = ()

    @property
    def status(self) -> int:
        """For the process to exit with."""
        return 128 + signal.SIGINT if self.interrupted else os.EX_TEMPFAIL if self.preempted else 0


def train(
    folder: ModelFolder,
    settings: Settings,
    *,
    allow_config_change: bool = False,
    callbacks: Sequence[Callback] = (),
    dump_graph: str | None = None,
    checkpoint: str | None = None,
    wants_validation: bool = True,
) -> Summary:
    """Trains to the end. Nothing is written or compiled until the settings, layout and data have passed.

    Args:
        dump_graph: a folder for the graphs of the model and of the step.
        checkpoint: a step, or "best", to go back to.
        wants_validation: whether to warn if there is no validation data.
    """
    folder.check_writable()
    resuming = folder.has_checkpoints()
    if checkpoint not in (None, "latest") and not resuming:
        raise UserError(f"{folder.path} has no checkpoint to go on from. Drop --checkpoint.")
    # A folder without a checkpoint has nothing to continue, so new gin files simply replace its config.
    uses_saved = resuming or (folder.exists() and not settings.gin_files)
    run = open_run(settings, folder if uses_saved else None, resuming=uses_saved)
    run = dataclasses.replace(run, folder=folder)
    experiment = run.experiment
    with run.config.active():
        check_settings_agree(run, folder, dump_graph=dump_graph, checkpoint=checkpoint)
        _check_before_tokenizing(run)
        if resuming:
            refuse_imported(folder)
        dataset, store = run.dataset("train"), folder.checkpoints(run.vocabularies)
        batches = dataset.training_batches(experiment.batch_size, experiment.seed)
        step = traced_step(run, dataset, experiment.timetable.total_steps(batches.count), dump_graph)
        resumption = Resumption()
        if resuming:
            resumption = plan_resumption(run, dataset, step, checkpoint, allow_changes=allow_config_change)
        if (reached := resumption.reached) > step.total_steps:
            _logger.info("The run is at step %d, past the length asked for. Nothing was changed.", reached)
            return Summary(reached, reached, *_report_sizes(step), None)
        train_scorer = functools.partial(train, wants_validation=False)
        if stopped := train_own_scorers(run, folder, dataset.fingerprint, train_scorer):
            return Summary(reached, reached, *_report_sizes(step), None, True, stopped.interrupted)
        if (evaluator := _validation(run)) is None and wants_validation:
            _logger.warning(
                "There is no validation data. Set validation_file or Problem.holdout to get some."
            )
        check_data_agrees(run.vocabularies, dataset, *([evaluator.dataset] if evaluator else []))
        experiment.problem.report_overlap(dataset)
        sizes = _report_sizes(step)

        with folder.locked():
            if folder.has_checkpoints() != resuming:
                raise UserError(f"Another run has just written to {folder.path}. Start again to resume it.")
            state, progress = starting_point(run, step, store, resumption.back_to)
            if run.teacher:
                step.teacher = teacher_weights(
                    run.teacher, run.layout, progress, may_differ=allow_config_change
                )
            if resumption.other_batches and progress.batch:
                _logger.warning("The batches have changed, so a new epoch begins.")
                progress.begin_new_epoch()
            if resumption.back_to is not None:
                hosts.on_chief(lambda: folder.results.remove_after(progress.step))
            own = experiment.make_callbacks(folder.path, store)
            recorded = recorded_facts(experiment, own, resumption.history_at(progress.step))
            hosts.on_chief(lambda: run.save(folder, training_data=dataset.fingerprint, **recorded))

            start, preemption = progress.step, Preemption()
            loop = Loop(step, state, batches, experiment.timetable, evaluator=evaluator, progress=progress)
            del state  # The loop gives its buffers to the step.
            try:
                loop.fit([*callbacks, preemption, *own])
            except Diverged as error:
                raise with_way_back(error, folder, store, loop) from None
            if not preemption.happened:
                last = loop.results if progress.validated_step == progress.step else None
                hosts.on_chief(lambda: folder.finish(progress.step, last))
            best = hosts.on_chief(store.best_step) if "opens_at" in recorded else None
    validation = loop.results.metrics if loop.results else None
    signals = preemption.happened, preemption.interrupted
    return Summary(start, progress.step, *sizes, validation, *signals, best, progress.skipped_steps)


def _check_before_tokenizing(run: Run) -> None:
    experiment, problem = run.experiment, run.experiment.problem
    experiment.require_model()
    experiment.optimization.microbatches(experiment.batch_size, max(problem.lengths.values()), run.layout)
    problem.check_files()
    if experiment.evaluation.tasks and not problem.has_split("validation"):
        raise UserError("Evaluation.tasks run at each validation. Set validation_file or Problem.holdout.")
    run.model.check_lengths(problem.lengths)
    run.check_teacher(run.vocabularies)
    run.abstract_weights()


def recorded_facts(
    experiment: Experiment, callbacks: Sequence[Callback], history: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """What `meshlm.json` says of a run that is under way."""
    recorded: dict[str, Any] = {"history": history}
    if columns := experiment.problem.header("train"):
        recorded |= {"columns": columns}
    if experiment.problem.commits:
        recorded |= {"commits": experiment.problem.commits}
    is_judged = experiment.evaluation.scorers and experiment.evaluation.scorers.automatic
    if experiment.problem.format_version > 1 and (is_judged or any(map(asks_for_best, callbacks))):
        recorded |= {"opens_at": "best"}
    directions = getattr(experiment.optimization.objective, "validation_metrics", {})
    if minimized := [name for name, direction in directions.items() if direction == "min"]:
        recorded |= {"minimized": minimized}
    if metric := getattr(experiment.optimization.objective, "default_metric", None):
        recorded |= {"default_metric": metric}
    return recorded


def traced_step(run: Run, dataset: Dataset, total_steps: int, dump_graph: str | None = None) -> TrainStep:
    experiment, layout = run.experiment, run.layout
    step = TrainStep(
        run.model, layout, experiment.optimization, total_steps=total_steps, seed=experiment.seed
    )
    sample = run.sample_batch(dataset)
    step.trace(sample)
    if dump_graph is not None:
        dump_graphs(step, sample, os.path.expanduser(dump_graph))
        _logger.info("The graphs are in %s.", dump_graph)
    return step


def _validation(run: Run) -> Evaluator | None:
    if run.experiment.problem.has_split("validation"):
        evaluator, options = make_evaluator(run, "validation"), run.experiment.evaluation
        if options.tasks:
            evaluator.benchmarks = harness = make_harness(run, options)
            if both := sorted(harness.fingerprints.keys() & getattr(evaluator, "sets", {})):
                raise UserError(f"A task and a validation set are both called {both[0]}. Rename the set.")
        return evaluator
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
    buffers = sum(weights[path].shape.size for path in buffers_of(step.model))
    if trained < parameters - buffers:
        _logger.info("%s parameters are trained, and the rest are frozen.", f"{trained:,.0f}")
    return parameters, bytes_per_device(weights), bytes_per_device(rest)
