"""Builds what the commands use from a configuration."""

import dataclasses
import functools
import logging
import re
from collections.abc import Sequence

import jax
import numpy as np

from meshlm.config import assembly
from meshlm.config.assembly import Settings
from meshlm.config.checkpoint_sources import open_checkpoint
from meshlm.config.experiment import Experiment
from meshlm.config.inheritance import Checkpoint, from_model_folder, inherit, stated_vocabulary
from meshlm.config.scoring_models import Scorers
from meshlm.config.strict.config import Config
from meshlm.config.strict.registry import configured
from meshlm.config.strict.statements import Kind, Statement
from meshlm.data import Dataset, Vocabularies
from meshlm.data.cache.corpora import Team
from meshlm.data.vocabularies.vocabulary import IdVocabulary
from meshlm.decoding import Predictor
from meshlm.errors import UserError
from meshlm.evaluation import Evaluator
from meshlm.evaluation.evaluator import OutputEvaluation, TextEvaluation
from meshlm.evaluation.scorers import Judge
from meshlm.evaluation.task_evaluation import TaskEvaluation
from meshlm.evaluation.transfer import TransferEvaluation
from meshlm.layers import Weights, weights_of
from meshlm.mesh import Layout, Shape, make_layout, named
from meshlm.models import Model
from meshlm.objectives import Distillation
from meshlm.tasks.seqio_source import SeqioTask, Tasks, with_task_vocabularies
from meshlm.training import Callback, CheckpointStore, TrainStep
from meshlm.training.folder import ModelFolder

_logger = logging.getLogger(__name__)
_VOCABULARY = re.compile(
    r"Problem\.(input_)?vocabulary|(.*/)?(Bytes|Words|RankedWords|SentencePiece|Ids)\..*"
)


class Run:
    """A checked configuration. Data, devices and weights are touched only when they are asked for.

    Use it within `config.active()`, so that a researcher's own configurables get their bindings.

    Args:
        stored: whether the folder's saved config applies.
        training: whether given run files take the place of those that the saved config came from.
        origin: what `init_checkpoint` names, if that has been opened already.
    """

    def __init__(
        self,
        folder: ModelFolder | None,
        settings: Settings,
        *,
        stored: bool,
        training: bool = False,
        origin: Checkpoint | None = None,
    ) -> None:
        self.folder, self._training = folder, training
        self.saved: list[Statement] = assembly.saved(folder) if folder and stored else []
        given = settings.read()
        self.origin: Checkpoint | None = None
        kept = assembly.without_old_files(self.saved, given) if training else self.saved
        # A run that has begun has all it needs, even if what it began from is gone.
        self._begun = folder is not None and stored and folder.has_checkpoints()
        written = assembly.assemble(kept, given)
        source = Config(written).literal("Experiment.init_checkpoint")
        if source is not None:
            if folder and self._begun:
                origin = from_model_folder(folder)
            self.origin = origin or open_checkpoint(source, stated_vocabulary(written))
            given = inherit(self.origin, given)
        written = assembly.with_task_features(assembly.assemble(kept, given))
        self.config = Config(assembly.with_mesh_that_fits(written))
        if self._begun and source is None:
            self._check_vocabulary_settings()
        with self.config.active():
            self.experiment = configured(Experiment)()
            self._check_settings()

    @functools.cached_property
    def layout(self) -> Layout:
        experiment = self.experiment
        layout = make_layout(
            experiment.mesh_shape, experiment.layout_rules, experiment.parameter_layout_rules
        )
        devices = jax.devices()
        _logger.info(
            "Mesh %s on %d of %d %s devices, with the rules %r%s.",
            layout.mesh_shape,
            layout.mesh.size,
            len(devices),
            devices[0].device_kind,
            experiment.layout_rules,
            f" and, for weights, {experiment.parameter_layout_rules!r}" if layout.parameter_rules else "",
        )
        return layout

    @functools.cached_property
    def vocabularies(self) -> Vocabularies:
        problem = self.experiment.problem
        if self.folder and self._begun:
            saved, task = self.folder.vocabularies(), problem.source
            return with_task_vocabularies(saved, task.name) if isinstance(task, SeqioTask) else saved
        source, teacher = self.origin, self.experiment.teacher
        stated = any(x.kind is Kind.USER and _VOCABULARY.fullmatch(x.key) for x in self.config.statements)
        if teacher and not source and not stated:
            source = teacher.checkpoint
        found = problem.with_attributes(source.vocabularies) if source else problem.build_vocabularies()
        self.check_teacher(found)
        return found

    def check_teacher(self, vocabularies: Vocabularies) -> None:
        teacher, problem = self.experiment.teacher, self.experiment.problem
        if teacher and problem.with_attributes(teacher.checkpoint.vocabularies) != vocabularies:
            raise UserError(
                f"The teacher {teacher.source} has another vocabulary than the student, so their predictions "
                "do not compare. Remove the student's vocabulary settings, or choose another teacher or "
                "init_checkpoint."
            )

    @functools.cached_property
    def model(self) -> Model:
        return self.experiment.make_model(self.vocabularies)

    @functools.cached_property
    def store(self) -> CheckpointStore:
        assert self.folder is not None
        return self.folder.checkpoints(self.vocabularies)

    @property
    def team(self) -> Team:
        return Team(jax.process_index(), jax.process_count())

    def dataset(self, split: str) -> Dataset:
        dataset = self.experiment.problem.dataset(split, self.vocabularies, self.team)
        for warning in dataset.warnings():
            _logger.warning("%s", warning)
        return dataset

    def abstract_weights(self) -> Weights:
        """The shapes and shardings of the weights. Refuses a layout that is illegal for them, or misspelt."""
        weights = self.layout.abstract(weights_of(self.model))
        self.layout.check_rules(lambda: self._trace(self.model, self.layout))
        return weights

    def weights(self, checkpoint: int | str = "latest") -> tuple[Weights, int | str]:
        """The weights of a checkpoint on the mesh, and its step or name."""
        averaged = bool(self.experiment.optimization.average_decay)
        return self.store.weights(checkpoint, self.abstract_weights(), moving_average=averaged)

    def predictor(self, weights: Weights | None = None) -> Predictor:
        experiment = self.experiment
        parts = (self.model, self.layout, self.vocabularies, experiment.problem, experiment.decoding)
        return Predictor(*parts, weights=weights, scope=self.config.active)

    def evaluator(self, split: str) -> Evaluator:
        experiment, replicas = self.experiment, self.layout.ways("batch")
        dataset, options = self.dataset(split), experiment.evaluation
        self.model.check_lengths(dataset.lengths)
        text = self._output_evaluation(split)
        rows = options.batch_size or experiment.optimization.rows_at_once(
            experiment.batch_size, max(dataset.lengths.values()), replicas
        )
        return Evaluator(self.model, self.layout, dataset, self.layout.rounded_up("batch", rows), text)

    def judge(self, attributes: Sequence[str]) -> Judge:
        scorers = self.experiment.evaluation.scorers or Scorers()
        judge = scorers.open(lambda folder: load_predictor(folder, Settings()), attributes)
        if judge.classifier is None:
            _logger.info("Transfer accuracy needs a classifier. `meshlm scorers` trains one into scorer_dir.")
        return judge

    def _output_evaluation(self, split: str) -> OutputEvaluation | None:
        problem, options = self.experiment.problem, self.experiment.evaluation
        if isinstance(tasks := problem.task, Tasks):
            splits = tasks.splits(split)
            if not options.metrics and not any(each.task.metric_objs for each in splits):
                return None
            return TaskEvaluation(
                self.predictor(), self.layout, splits, options.metrics, prefixed=tasks.is_mixture
            )
        if not problem.attributes and not options.metrics:
            return None
        examples = list(problem.examples(split))
        if not problem.attributes:
            return TextEvaluation(self.predictor(), examples, options.metrics)
        judge = self.judge(self.vocabularies.attributes)
        return TransferEvaluation(self.predictor(), examples, judge, options.metrics, options.scorers)

    def callbacks(self, folder: ModelFolder, store: CheckpointStore) -> Sequence[Callback]:
        experiment = self.experiment
        reporters = [reporter(folder.path) for reporter in experiment.reporters]
        return [*experiment.callbacks, *reporters, experiment.checkpoints(store)]

    def changes(self) -> dict[str, str]:
        """For each binding that is not as it was saved, a line that says how."""
        old, new = map(assembly.resolved, (Config([*assembly.defaults(), *self.saved]), self.config))
        lines = {}
        for key in old | new:
            if old.get(key) != new.get(key):
                statement = self.config.get(key)
                macros = f" ({', '.join(statement.macros)})" if statement and statement.macros else ""
                lines[key] = f"  {key}{macros}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        return lines

    def _check_vocabulary_settings(self) -> None:
        if lines := [line for key, line in self.changes().items() if _VOCABULARY.fullmatch(key)]:
            heading = "A trained model keeps its vocabulary. Undo these changes, or use a new --model_dir:"
            raise UserError("\n".join([heading, *lines]))

    def _check_settings(self) -> None:
        """Builds everything once with a stand-in vocabulary, to find mistakes before any data is read."""
        nowhere = ModelFolder(".")
        self.callbacks(nowhere, CheckpointStore(nowhere.path))
        named_teacher = self.config.get("teacher_checkpoint")
        is_given = named_teacher and named_teacher.kind is Kind.USER and named_teacher.parsed is not None
        if is_given and not hasattr(self.experiment.optimization.objective, "teacher"):
            raise UserError(
                "teacher_checkpoint has no effect, as the objective has no teacher. Add "
                "--gin_file=gin/objectives/distillation.gin, or remove it."
            )
        if self.experiment.model is None:  # Enough for `meshlm data`.
            self.config.check_used()
            return
        vocabulary = IdVocabulary(2)
        shared = self.experiment.problem.input_vocabulary is None
        model = self.experiment.make_model(
            Vocabularies(vocabulary, vocabulary if shared else IdVocabulary(3), ("a", "b"))
        )
        try:
            self.config.check_used()
        except UserError:
            # A researcher's function may be called only while the step is traced, which takes a moment.
            self._trace(model, make_layout("batch:1", ""))
            self.config.check_used()

    def _trace(self, model: Model, layout: Layout) -> None:
        experiment = self.experiment
        rows = layout.ways("batch") * (experiment.optimization.num_microbatches or 1)
        shapes = {key: Shape(batch=rows, length=size) for key, size in experiment.problem.lengths.items()}
        if experiment.problem.attributes:
            unpacked = Shape(batch=rows, segment=1, token=1)
            shapes |= {"rewrite_inputs": unpacked, "rewrite_targets": unpacked}
        features = {
            key + suffix: named(jax.ShapeDtypeStruct(shape.sizes, np.int32), *shape.names)
            for key, shape in shapes.items()
            for suffix in ("", "_segmentation", "_position", "_example", "_attribute")
        }
        model.check_lengths(experiment.problem.lengths)
        optimization = experiment.optimization
        if self._begun and not self._training and isinstance(optimization.objective, Distillation):
            # The teacher may be gone.
            optimization = dataclasses.replace(optimization, objective=optimization.objective.likelihood)
        TrainStep(model, layout, optimization, total_steps=1).trace(features)


def load_predictor(folder: ModelFolder, settings: Settings, checkpoint: int | str = "latest") -> Predictor:
    run = Run(folder, settings, stored=True)
    with run.config.active():
        weights, _ = run.weights(checkpoint)
        return run.predictor(weights)
