"""The root of a configuration."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated

import jax
from etils import epath

from meshlm import data, decoding, evaluation, models, objectives, training
from meshlm.decoding import Ranking
from meshlm.errors import UserError, require_at_least, require_positive
from meshlm.kernels.choice import CpuKernels
from meshlm.mesh import Layout, named
from meshlm.parameters import DATA_ORDER, EVALUATION, EXECUTION, PATH, PATH_OR_NAME
from meshlm.run.scorers import Scorers
from meshlm.training.transforms import apply_transforms


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a split is evaluated, during training and after.

    Attributes:
        metrics: metrics of decoded text. Loss, perplexity and accuracy are always given.
        scorers: the models that judge rewrites of labelled sentences.
        batch_size: rows at a time, by default those of one microbatch. It does not change results.
        tasks: tasks of the lm-evaluation-harness, to run at each validation.
        task_path: a folder with further task files.
        task_limit: use only the first so many documents of each task.
        num_fewshot: the solved examples in each prompt, in place of each task's own number.
    """

    metrics: Annotated[Sequence[evaluation.Metric], EVALUATION] = ()
    scorers: Annotated[Scorers | None, EVALUATION] = None
    batch_size: Annotated[int | None, EXECUTION] = None
    tasks: Annotated[Sequence[str], EVALUATION] = ()
    task_path: Annotated[str | None, EVALUATION | PATH] = None
    task_limit: Annotated[int | None, EVALUATION] = None
    num_fewshot: Annotated[int | None, EVALUATION] = None

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size, task_limit=self.task_limit)
        require_at_least(0, num_fewshot=self.num_fewshot)
        if isinstance(self.tasks, str):
            raise UserError(f"Evaluation.tasks is a list, such as {self.tasks.split(',')}.")

    def ineffective(self) -> dict[str, str]:
        """Each parameter that is set and has no effect beside the others, with the reason."""
        given = [x for x in ("task_path", "task_limit", "num_fewshot") if getattr(self, x) is not None]
        return {} if self.tasks else dict.fromkeys(given, "Evaluation.tasks names no task")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """The parts of a run. `gin/base.gin` ties each to its macros.

    Attributes:
        problem: the data.
        optimization: how a batch becomes an update.
        timetable: the length of the run, and how often it reports.
        decoding: how outputs are chosen, in evaluation and by `predict`.
        ranking: chooses among several rewrites of a labelled sentence, there too.
        evaluation: how a split is evaluated.
        mesh_shape: the axes of the mesh and their sizes, such as "batch:-1,model:2".
        layout_rules: which dimensions are split over which axes, such as "batch:batch,heads:model".
        parameter_layout_rules: further splits of stored weights and optimizer state.
        batch_size: the rows of a global batch.
        seed: of the first weights, the order of the data, noise and dropout.
        init_checkpoint: a model to take the architecture, vocabulary and first weights from.
        model: a model's class. It is given the sizes of the vocabularies.
        checkpoints: the class that saves checkpoints. It is given the store.
        reporters: classes of callbacks that are given the model folder.
        callbacks: further callbacks, which come before those.
        trackers: further reporters, which send results to a service.
        lora: adapters to train in place of the model's weights. It is the first of the `transforms`.
        transforms: changes to the model once it is built, in order.
        topology: the TPUs or GPUs that `meshlm plan` plans for, such as "v5e:16x16" or "h100:8".
        cpu_kernels: on a CPU, "native" kernels, which need a C++ compiler, or those of "xla". "auto" takes
            the native ones if they can be built. "bfloat16" is "auto" with products that may round their
            operands, as a TPU's do. Results differ only by rounding.
    """

    problem: data.Problem
    optimization: training.Optimization
    timetable: Annotated[training.Timetable, EXECUTION]
    decoding: Annotated[decoding.Decoding, EVALUATION]
    evaluation: Annotated[Evaluation, EVALUATION]
    checkpoints: Annotated[Callable[..., training.Callback], EXECUTION]
    reporters: Annotated[Sequence[Callable[..., training.Callback]], EXECUTION]
    mesh_shape: Annotated[str, EXECUTION]
    layout_rules: Annotated[str, EXECUTION]
    parameter_layout_rules: Annotated[str, EXECUTION]
    batch_size: Annotated[int, DATA_ORDER]
    seed: Annotated[int, DATA_ORDER]
    init_checkpoint: Annotated[str | None, PATH_OR_NAME]
    model: Callable[..., models.Model] | None = None
    ranking: Annotated[Ranking | None, EVALUATION] = None
    callbacks: Annotated[Sequence[training.Callback], EXECUTION] = ()
    trackers: Annotated[Sequence[Callable[..., training.Callback]], EXECUTION] = ()
    lora: training.LoRA | None = None
    transforms: Sequence[training.ModelTransform] = ()
    topology: Annotated[str | None, EXECUTION] = None
    cpu_kernels: Annotated[CpuKernels, EXECUTION] = "auto"

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size)
        if not 0 <= self.seed < 2**31:
            raise UserError(f"seed must be from 0 to 2^31 - 1, not {self.seed}.")
        if self.problem.streaming and self.timetable.epochs is not None:
            raise UserError("A stream's length is not known until it is read. Set train_steps, not epochs.")
        if self.evaluation.scorers and not self.problem.attributes:
            raise UserError("Evaluation.scorers judge rewrites of labelled sentences. Set it to None.")
        if self.ranking and not self.problem.attributes:
            raise UserError("Experiment.ranking is for rewrites of labelled sentences. Set it to None.")
        if self.evaluation.metrics and not (self.problem.source.paired or self.problem.attributes):
            raise UserError(
                "Evaluation.metrics compare outputs with references, and plain text has none. Remove them."
            )

    def require_model(self) -> Callable[..., models.Model]:
        if self.model is None:
            raise UserError(
                "There is no model. Pass a run file such as --gin_file=gin/runs/quickstart.gin, include "
                "a file from gin/models, or set init_checkpoint."
            )
        return self.model

    def make_model(self, vocabularies: data.Vocabularies) -> models.Model:
        model = bare_model(self.require_model(), vocabularies)
        if self.problem.attributes and self.problem.attributes.embedding:
            model.embed_column("attribute", len(vocabularies.attributes), name="attributes")
        apply_transforms(model, [*filter(None, [self.lora]), *self.transforms])
        self.optimization.attach(model)
        return model

    def make_callbacks(
        self, folder: epath.PathLike, store: training.CheckpointStore
    ) -> list[training.Callback]:
        reporters = [reporter(folder) for reporter in (*self.reporters, *self.trackers)]
        return [*self.callbacks, *reporters, self.checkpoints(store)]

    def trace(self, model: models.Model, layout: Layout, *, with_teacher: bool = True) -> None:
        """Traces a training step on the declared features, which calls all that a step would call."""
        optimization, rows = (
            self.optimization,
            layout.ways("batch") * (self.optimization.num_microbatches or 1),
        )
        if optimization.teacher and not with_teacher:
            optimization = dataclasses.replace(optimization, objective=objectives.Likelihood())
        features = {
            key: named(jax.ShapeDtypeStruct((rows, *x.dimensions.values()), x.dtype), "batch", *x.dimensions)
            for key, x in self.problem.features_for(repeat_inputs=model.joins_inputs).items()
        }
        model.check_lengths(self.problem.lengths)
        training.TrainStep(model, layout, optimization, total_steps=1).trace(features)


def bare_model(factory: Callable[..., models.Model], vocabularies: data.Vocabularies) -> models.Model:
    """The architecture alone, without what a task adds to it."""
    return factory(vocabularies.targets.size, None if vocabularies.shared else vocabularies.inputs.size)
