"""Reads a run's settings, opens what they name, and builds and checks it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Sequence

from meshlm.config.config import Config
from meshlm.config.statements import Kind, Statement, as_statements, read_files
from meshlm.data import Vocabularies
from meshlm.data.vocabularies.vocabulary import IdVocabulary
from meshlm.decoding import Predictor
from meshlm.errors import UserError
from meshlm.mesh import make_layout
from meshlm.mesh.topologies import tpu_mesh_shape
from meshlm.models import Model
from meshlm.objectives import DPO
from meshlm.parameters import VOCABULARY
from meshlm.run.changes import differences, kind_in
from meshlm.run.experiment import Experiment
from meshlm.run.inheritance import inherit, start_token, stated_vocabulary
from meshlm.run.origins import Checkpoint, from_model_folder, open_checkpoint
from meshlm.run.run import Run
from meshlm.run.saved import read_saved_config, report_changed_code
from meshlm.run.settings import Settings, assemble, describes_whole_run
from meshlm.tasks.seqio_source import SeqioTask, output_features
from meshlm.training import CheckpointStore
from meshlm.training.folder import ModelFolder

_logger = logging.getLogger(__name__)


def open_run(settings: Settings, folder: ModelFolder | None = None, *, resuming: bool = False) -> Run:
    """The run that the settings describe, on top of the folder's. No data is read, and nothing is compiled.

    Args:
        resuming: whether training is to go on in the folder. Run files then replace those it was saved from.
    """
    stored, given = read_saved_config(folder) if folder else [], settings.read()
    begun, replace_files = bool(folder and folder.has_checkpoints()), resuming and describes_whole_run(given)
    written = assemble(stored, given, replace_files=replace_files)

    origin = None
    if (source := Config(written).literal("Experiment.init_checkpoint")) is not None:
        # A run that has begun has all it needs, even if what it began from is gone.
        if folder and begun:
            origin = from_model_folder(folder)
        else:
            origin = open_checkpoint(source, stated_vocabulary(written))
        written = assemble(stored, inherit(origin, given), replace_files=replace_files)
        written += [] if begun else start_token(origin, written)

    config = Config(_with_mesh_that_fits(_with_task_features(written)))
    saved = Config(assemble(stored, [])) if folder else None
    trains, load = resuming or not begun, functools.partial(load_predictor, Settings())
    run = Run(config, config.build(Experiment), origin, folder, saved, begun, trains, load)
    if folder and saved and begun:
        report_changed_code(folder)
        run.experiment.problem.commits.update(folder.facts().get("commits", {}))
        if not origin:
            _check_same_vocabulary(saved, config)
    # A line that the folder was saved with has been judged, perhaps by an earlier release or by a sweep.
    judged = {each.key for each in stored if each.parsed == getattr(config.get(each.key), "parsed", None)}
    _check_every_setting_counts(run, {*settings.excused, *judged})
    return run


def build_run(given: Sequence[Statement], origin: Checkpoint) -> Run:
    """A run with no folder, around a checkpoint that is open already."""
    config = Config(assemble([], inherit(origin, given)))
    run = Run(config, config.build(Experiment), origin)
    _check_every_setting_counts(run, ())
    return run


def check_settings(settings: Settings, folder: ModelFolder | None = None) -> Config:
    """Checks a run that is to start elsewhere. If its model cannot be known here, only names and types."""
    written = assemble([], settings.read())
    source = (config := Config(written)).evaluate("Experiment.init_checkpoint")
    if folder or (config.get("Experiment.model") if source is None else os.path.exists(source)):
        run = open_run(settings, folder, resuming=bool(folder and settings.gin_files))
        if settings.gin_files and run.experiment.model:
            with run.config.active():
                _trace(run.experiment, _stand_in_model(run.experiment), with_teacher=False)
        return run.config
    if source is not None:  # Its architecture will be a shipped model file's, with those macros.
        Config([*read_files(["gin/models/transformer.gin"]), *written]).check_spelling()
    return config


def load_predictor(settings: Settings, folder: ModelFolder, checkpoint: int | str | None = None) -> Predictor:
    run = open_run(settings, folder)
    with run.config.active():
        return run.predictor(run.weights(checkpoint)[0])


def _with_task_features(written: list[Statement]) -> list[Statement]:
    """Records whether a seqio Task has inputs, so that its model can be used without the Task's module."""
    keys = {each.key for each in written}
    if "SeqioTask.name" not in keys or "SeqioTask.paired" in keys:
        return written
    features = output_features(Config(written).literal("SeqioTask.name"))
    return written + as_statements({"SeqioTask.paired": "inputs" in features} if features else {}, "the Task")


def _with_mesh_that_fits(written: list[Statement]) -> list[Statement]:
    """Replaces a saved mesh that this machine cannot make. Layout is not maths, so results stay the same."""
    mesh = next(each for each in reversed(written) if each.key == "mesh_shape")
    if mesh.kind is not Kind.SAVED:
        return written
    shape = mesh.parsed
    if [each.configurable.target for each in mesh.references] == [tpu_mesh_shape]:
        shape = (config := Config(written)).evaluate("mesh_shape")
        if any(each.kind is Kind.USER for each in config.used):
            return written
    try:
        if isinstance(shape, str):
            make_layout(shape)
    except UserError:
        _logger.info("The saved mesh %r does not fit these devices, so 'batch:-1' is used.", shape)
        return [*written, dataclasses.replace(mesh, parsed="batch:-1")]
    return written


def _check_same_vocabulary(saved: Config, config: Config) -> None:
    changed = differences(saved, config)
    if lines := [line for key, line in changed.items() if VOCABULARY in kind_in(key, saved, config)]:
        heading = "A trained model keeps its vocabulary. Undo these changes, or use a new --model_dir:"
        raise UserError("\n  ".join([heading, *lines]))


def _check_every_setting_counts(run: Run, excused: Collection[str]) -> None:
    """Builds everything once with a stand-in vocabulary, to find mistakes before any data is read."""
    config, experiment = run.config, run.experiment
    with config.active():
        experiment.make_callbacks(".", CheckpointStore("."))
        named = config.get("teacher_checkpoint")
        if named and named.kind is Kind.USER and named.parsed and experiment.optimization.teacher is None:
            advice = "Add --gin_file=gin/objectives/distillation.gin, or remove it."
            config.mark_ineffective(named, f"the objective has no teacher. {advice}")
        objective, rate = experiment.optimization.objective, config.get("dropout_rate")
        ignores_dropout = isinstance(objective, DPO) and not objective.dropout
        if ignores_dropout and rate and rate.kind is Kind.USER and rate.parsed:
            config.mark_ineffective(rate, "DPO trains without dropout. Set DPO.dropout = True, or remove it.")
        if experiment.model is not None:  # `meshlm data` needs none.
            model = _stand_in_model(experiment)
            _check_model_suits_data(config, experiment, model)
            if any(each.key not in excused for each in config.unused()):
                # A researcher's function may be called only while the step is traced, which takes a moment.
                _trace(experiment, model, with_teacher=run.trains)
    config.check_used(excused)


def _stand_in_model(experiment: Experiment) -> Model:
    problem = experiment.problem
    inputs = IdVocabulary(2 if problem.input_vocabulary is None else 3)
    return experiment.make_model(problem.sample_vocabularies(Vocabularies(inputs, IdVocabulary(2))))


def _trace(experiment: Experiment, model: Model, *, with_teacher: bool) -> None:
    experiment.trace(model, make_layout("batch:1", "", cpu_kernels="xla"), with_teacher=with_teacher)


def _check_model_suits_data(config: Config, experiment: Experiment, model: Model) -> None:
    problem = experiment.problem
    if problem.separator is False and not model.joins_inputs:
        raise UserError("Problem.separator = False is for a language model. An encoder's input ends in EOS.")
    if problem.conversations and not model.joins_inputs:
        raise UserError("ChatFiles is for a language model, and this is an encoder-decoder. Give it pairs.")
    has_data = isinstance(problem.source, SeqioTask) or problem.has_split("train")  # The Task may be absent.
    if has_data and not problem.paired and experiment.init_checkpoint is None:
        for each in config.used:
            is_set = each.name in ("open_inputs", "loss_on_inputs") and config.literal(each.key)
            if is_set and not each.origin.is_default:
                reason = (
                    "plain text has no inputs. Set it to False, or use a problem with inputs and targets."
                )
                config.mark_ineffective(each, reason)
