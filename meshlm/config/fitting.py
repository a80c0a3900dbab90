"""Starts or resumes the training run in a model folder."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence

import jax
import numpy as np

from meshlm.config.agreement import check_data_agrees, check_settings_agree
from meshlm.config.assembly import Settings
from meshlm.config.run import Run
from meshlm.config.strict.config import Config
from meshlm.data import Dataset
from meshlm.errors import UserError
from meshlm.layers import Weights, initial_weights
from meshlm.layers.weights import initializer_of
from meshlm.mesh import bytes_per_device, hosts
from meshlm.training import Callback, Loop, Progress, TrainState, TrainStep
from meshlm.training.callbacks import Preemption
from meshlm.training.checkpoints import checksum
from meshlm.training.fine_tuning import merge_adapters
from meshlm.training.folder import ModelFolder
from meshlm.training.graphs import dump_graphs

_logger = logging.getLogger(__name__)
_SAME_FILES = "Give every host the same copy of that model."

# What may change between two starts of one run: its length, its reports, and where and how it is computed.
# Training files may move, since the training data is compared by its content.
_MAY_CHANGE = re.compile(
    r"(?!training/)(.*/)?((Timetable|Checkpoints|Decoding|Evaluation|EarlyStopping|Bleu|Chrf|Rouge|Scorers"
    r"|RewriteMonitor|Profiler)\.(?!best_metric|maximize).*"
    r"|Experiment\.(topology|mesh_shape|layout_rules|parameter_layout_rules|callbacks|reporters)"
    r"|Optimization\.(num_microbatches|tokens_per_microbatch_per_replica|log_norms)|Teacher\..*"
    r"|(Tfds|SeqioTask)\.(validation|test)_split"
    r"|(Self|Cross)Attention\.(kernel|block_size)|Embedding\.tokens_at_once"
    r"|LayerStack\.(scan|rematerialize)|Problem\.(data_dir|train_file|validation_file|test_file))"
)
_ORDERS_BATCHES = re.compile(
    r"Experiment\.(batch_size|seed)|(Problem|SpanCorruption|PrefixSplit|Attributes|SentenceNoise|PseudoPairs"
    r"|Mixing|Streaming|ParallelStreams|Tfds|SeqioTask)\..*"
)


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


def may_change(key: str) -> bool:
    """Whether a run can be resumed with another value of this binding."""
    return bool(_MAY_CHANGE.fullmatch(key))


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
    # A folder without a checkpoint has nothing to continue, so new gin files simply replace its config.
    resuming = folder.has_checkpoints()
    folder.check_writable()
    run = Run(
        folder, settings, stored=resuming or (folder.exists() and not settings.gin_files), training=True
    )
    with run.config.active():
        check_settings_agree(run, dump_graph=dump_graph)
        experiment = run.experiment
        problem, size = experiment.problem, experiment.batch_size
        experiment.require_model()
        experiment.optimization.microbatches(size, max(problem.lengths.values()), run.layout)
        problem.check_files()
        run.model.check_lengths(problem.lengths)
        run.check_teacher(run.vocabularies)
        weights = run.abstract_weights()
        dataset = run.dataset("train")
        other_batches = resuming and _check_changes(run, folder, dataset, allow_config_change)
        batches = dataset.training_batches(size, experiment.seed)
        total = experiment.timetable.total_steps(batches.count)
        step = TrainStep(
            run.model, run.layout, experiment.optimization, total_steps=total, seed=experiment.seed
        )
        sample = run.layout.place(dataset.sample_batch(len(run.layout.own_rows(size))), size)
        step.trace(sample)
        evaluator = run.evaluator("validation") if problem.has_split("validation") else None
        if evaluator is None:
            _logger.warning(
                "There is no validation data. Set validation_file or Problem.holdout to get some."
            )
        check_data_agrees(run, dataset, *([evaluator.dataset] if evaluator else []))

        parameters = sum(x.shape.size for x in weights.values())
        sizes = [bytes_per_device(part) for part in (step.abstract_state.weights, step.abstract_state[1:])]
        _logger.info(
            "%s parameters. Each device holds %.1f MB of weights and %.1f MB of optimizer state.",
            f"{parameters:,}",
            *(each / 1e6 for each in sizes),
        )
        trained = sum(
            weights[path].shape.size * (1 if mask is None else np.mean(mask.array))
            for path, mask in step.trainable.items()
        )
        if trained < parameters:
            _logger.info("%s parameters are trained, and the rest are frozen.", f"{trained:,.0f}")
        if dump_graph is not None:
            hosts.on_chief(lambda: dump_graphs(step, sample, os.path.expanduser(dump_graph)))
            _logger.info("The graphs are in %s.", dump_graph)
        with folder.locked():
            if folder.has_checkpoints() != resuming:
                raise UserError(f"Another run has just written to {folder.path}. Start again to resume it.")
            state, progress = _starting_point(run, step)
            _load_teacher(run, step, progress, allow_config_change)
            if other_batches and progress.batch:
                _logger.warning("The batches have changed, so a new epoch begins.")
                progress.epoch, progress.batch = progress.epoch + 1, 0
            texts = {"config": run.config.to_text(), "operative_config": run.config.operative_text()}
            hosts.on_chief(
                lambda: folder.write(**texts, vocabularies=run.vocabularies, data=dataset.fingerprint)
            )
            preemption = Preemption()
            start, own = progress.step, [preemption, *run.callbacks(folder, run.store)]
            loop = Loop(
                step,
                state,
                batches,
                experiment.timetable,
                evaluator=evaluator,
                callbacks=own,
                progress=progress,
            )
            del state  # The loop gives its buffers to the step.
            loop.fit(callbacks)
            if not preemption.happened:
                last = loop.results if progress.validated_step == progress.step else None
                hosts.on_chief(lambda: folder.finish(progress.step, last))
    validation = loop.results.metrics if loop.results else None
    return Summary(start, progress.step, parameters, sizes[0], sizes[1], validation, preemption.happened)


def _load_teacher(run: Run, step: TrainStep, progress: Progress, may_differ: bool) -> None:
    """A teacher may move between two starts. It is known by its weights."""
    if (teacher := run.experiment.teacher) is None:
        return
    step.teacher = teacher.checkpoint.weights(run.layout)
    found = checksum(step.teacher)
    hosts.require_agreement({"the teacher's checksum": found}, _SAME_FILES)
    if progress.callbacks.get("teacher", found) != found and not may_differ:
        raise UserError(
            f"The weights of the teacher {teacher.source} are not those that this run began with. Name its "
            "checkpoint as DIR/checkpoints/STEP, or pass --allow_config_change to resume anyway."
        )
    progress.callbacks["teacher"] = found


def _starting_point(run: Run, step: TrainStep) -> tuple[TrainState, Progress]:
    like = step.abstract_state
    if restored := run.store.restore_latest(like._asdict()):
        state, progress = TrainState(**restored[0]), restored[1].progress
        if progress.step < step.total_steps:
            _logger.info("Resuming from step %d of %d.", progress.step, step.total_steps)
        else:
            _logger.info("The run has finished, at step %d. Raise train_steps to go on.", progress.step)
    else:
        state, progress = step.start_from(_first_weights(run, like.weights)), Progress()
    run.store.resume_from(progress.step)
    return state, progress


def _first_weights(run: Run, like: Weights) -> Weights:
    seed, origin = run.experiment.seed, run.origin
    if origin is None:
        if run.experiment.lora:
            _logger.warning("There is no init_checkpoint, so LoRA adapts weights that are random.")
        return initial_weights(run.model, run.layout, seed)
    # The architecture is the checkpoint's, so the two differ only in what a task adds.
    weights = merge_adapters(origin.model, origin.weights(run.layout))
    if jax.process_count() > 1:
        hosts.require_agreement({"the checksum of init_checkpoint": checksum(weights)}, _SAME_FILES)
    same_attributes = origin.vocabularies.attributes == run.vocabularies.attributes
    kept = {
        path: x
        for path, x in weights.items()
        if path in like and (same_attributes or "attributes" not in x.names)
    }
    if dropped := [path for path in weights if path not in kept]:
        _logger.info(
            "These weights of init_checkpoint belong to its task, and are left: %s.", ", ".join(dropped)
        )
    if new := [path for path in like if path not in kept]:
        _logger.info("These weights are not from init_checkpoint, and start anew: %s.", ", ".join(new))
        kept |= initializer_of(run.model, run.layout, new)(seed)
    return kept


def _check_changes(run: Run, folder: ModelFolder, dataset: Dataset, allowed: bool) -> bool:
    """Refuses or reports what has changed since the last start. Returns whether that changes the batches."""
    trained_on = folder.facts()["training_data"]
    if trained_on is None:
        raise UserError(
            f"{folder.path} holds imported weights, not a run. To fine-tune them, give a new --model_dir "
            f"and --gin.init_checkpoint={folder.path}."
        )
    changes = {key: line for key, line in run.changes().items() if not may_change(key)}
    # A path is saved as an absolute one only while it exists, and this one may since have been removed.
    began_from = Config(run.saved).literal("Experiment.init_checkpoint")
    if os.path.abspath(os.path.expanduser(run.experiment.init_checkpoint or "")) == began_from:
        changes.pop("Experiment.init_checkpoint", None)
    lines = list(changes.values())
    other_batches = trained_on != dataset.fingerprint or any(map(_ORDERS_BATCHES.fullmatch, changes))
    if trained_on != dataset.fingerprint:
        lines.append("  the content of the training data")
    if not lines:
        return False
    difference = "\n".join([f"This is not the run that {folder.path} holds. These differ:", *lines])
    if not allowed:
        raise UserError(
            f"{difference}\nUse a new --model_dir, or pass --allow_config_change to resume anyway."
        )
    _logger.warning("%s", difference)
    return other_batches
