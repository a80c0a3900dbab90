"""A checked configuration, and the parts that are made from it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from meshlm.config.config import Config
from meshlm.config.statements import Kind
from meshlm.data import Dataset, Vocabularies
from meshlm.data.cache.building import HostShard
from meshlm.data.numbering import Numbering
from meshlm.decoding import Predictor
from meshlm.errors import UserError
from meshlm.features import Features
from meshlm.kernels.choice import backend_for
from meshlm.layers import Weights, weights_of
from meshlm.layers.stack import check_stages
from meshlm.mesh import Layout, make_layout
from meshlm.models import Model
from meshlm.parameters import VOCABULARY
from meshlm.pretrained.architecture import Provenance
from meshlm.run.coordinator_store import CoordinatorStore
from meshlm.run.experiment import Experiment
from meshlm.run.origins import Checkpoint, recorded_provenance
from meshlm.run.saved import own_code
from meshlm.run.scorers import open_ranker
from meshlm.run.teachers import Teacher
from meshlm.tasks.seqio_source import SeqioTask, with_task_vocabularies
from meshlm.training import CheckpointStore
from meshlm.training.folder import ModelFolder

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """What `open_run` returns. Data, devices and weights are touched only when they are asked for.

    Use it within `config.active()`, so that a researcher's own configurables get their bindings.

    Attributes:
        origin: what `init_checkpoint` names.
        folder, saved: the model folder, and its configuration without the settings that were given.
        begun: whether that has checkpoints.
        trains: false for a trained model that is only being used, whose teacher may be gone.
        load: opens another model, such as a scorer.
    """

    config: Config
    experiment: Experiment
    origin: Checkpoint | None = None
    folder: ModelFolder | None = None
    saved: Config | None = None
    begun: bool = False
    trains: bool = True
    load: Callable[[ModelFolder], Predictor] | None = None

    @property
    def teacher(self) -> Teacher | None:
        teacher = self.experiment.optimization.teacher
        return teacher if isinstance(teacher, Teacher) else None

    @functools.cached_property
    def layout(self) -> Layout:
        experiment = self.experiment
        layout = make_layout(
            experiment.mesh_shape,
            experiment.layout_rules,
            experiment.parameter_layout_rules,
            cpu_kernels=experiment.cpu_kernels,
        )
        devices = jax.devices()
        native = backend_for(devices[0].platform, layout.cpu_kernels).native
        _logger.info(
            "Mesh %s on %d of %d %s devices, with the rules %r%s.%s",
            layout.mesh_shape,
            layout.mesh.size,
            len(devices),
            devices[0].device_kind,
            experiment.layout_rules,
            f" and, for weights, {experiment.parameter_layout_rules!r}" if layout.parameter_rules else "",
            " The kernels are native." if native else "",
        )
        return layout

    @functools.cached_property
    def vocabularies(self) -> Vocabularies:
        problem = self.experiment.problem
        if self.folder and self.begun:
            saved, task = problem.with_chat_template(self.folder.vocabularies()), problem.source
            return with_task_vocabularies(saved, task.name) if isinstance(task, SeqioTask) else saved
        source, own = self.origin, [each for each in self.config.statements if each.kind is Kind.USER]
        if self.teacher and not source and not any(VOCABULARY in self.config.kind(each) for each in own):
            source = self.teacher.checkpoint
        found = problem.adopt(source.vocabularies) if source else problem.build_vocabularies()
        self.check_teacher(found)
        # What a fine-tune of this model will inherit.
        return problem.encoder(found).vocabularies if problem.paired else problem.with_chat_template(found)

    @property
    def provenance(self) -> Provenance | None:
        """The Hugging Face model that the weights began as, through any number of fine-tunes."""
        if self.folder and self.begun:
            return recorded_provenance(self.folder)
        return self.origin.provenance if self.origin else None

    def check_teacher(self, vocabularies: Vocabularies) -> None:
        teacher, problem = self.teacher, self.experiment.problem
        if teacher and problem.adopt(teacher.checkpoint.vocabularies) != vocabularies:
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
    def host(self) -> HostShard:
        store = CoordinatorStore() if jax.process_count() > 1 else None
        return HostShard(jax.process_index(), jax.process_count(), store)

    def open_dataset(self, split: str, host: HostShard, numbering: Numbering | None = None) -> Dataset:
        """A split, laid out as the model needs it."""
        problem = self.experiment.problem
        if self.experiment.model is None:
            return problem.dataset(split, self.vocabularies, host)
        joined, start_id = self.model.joins_inputs, self.model.start_id
        return problem.dataset(
            split, self.vocabularies, host, repeat_inputs=joined, start_id=start_id, numbering=numbering
        )

    def dataset(self, split: str) -> Dataset:
        """`open_dataset`, with its warnings."""
        dataset = self.open_dataset(split, self.host)
        for warning in dataset.warnings():
            _logger.warning("%s", warning)
        return dataset

    def sample_batch(self, dataset: Dataset) -> Features:
        """A batch on the mesh, to trace the step with."""
        size = self.experiment.batch_size
        return self.layout.place(dataset.sample_batch(len(self.layout.own_rows(size))), size)

    def abstract_weights(self) -> Weights:
        """The shapes and shardings of the weights. Refuses a layout that is illegal for them, or misspelt."""
        check_stages(self.model, self.layout)
        weights = self.layout.abstract(weights_of(self.model))
        self.layout.check_rules(
            lambda: self.experiment.trace(self.model, self.layout, with_teacher=self.trains)
        )
        return weights

    def weights(self, checkpoint: int | str | None = None) -> tuple[Weights, int | str]:
        """The weights of a checkpoint, by default the folder's usual one, and its step or name."""
        assert self.folder is not None
        which = self.folder.usual_checkpoint() if checkpoint is None else checkpoint
        averaged = bool(self.experiment.optimization.average_decay)
        weights, step = self.store.weights(which, self.abstract_weights(), moving_average=averaged)
        _logger.info("Using checkpoint %s%s.", step, f", the {which}" if which in ("best", "latest") else "")
        return weights, step

    def predictor(self, weights: Weights | None = None) -> Predictor:
        experiment = self.experiment
        parts = (self.model, self.layout, self.vocabularies, experiment.problem, experiment.decoding)
        ranker = None
        if experiment.ranking and self.folder and self.load:
            ranker = open_ranker(experiment.ranking, self.load, self.vocabularies.attributes, self.folder)
        return Predictor(*parts, weights=weights, scope=self.config.active, ranker=ranker)

    def save(self, folder: ModelFolder, *, training_data: str | None, **facts: Any) -> None:
        """Writes all of a model folder but its checkpoints and logs."""
        texts = {"config": self.config.to_text(), "operative_config": self.config.operative_text()}
        if provenance := self.provenance:
            facts["provenance"] = dataclasses.asdict(provenance)
        folder.write(
            **texts, vocabularies=self.vocabularies, data=training_data, code=own_code(self.config), **facts
        )
