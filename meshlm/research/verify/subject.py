"""A model as `verify` sees it: with random weights, on made-up examples, and with any layers taken out."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from meshlm.data.packing import Batch, pack
from meshlm.features import Features
from meshlm.kernels.choice import CpuKernels
from meshlm.layers import Randomness, Weights, initial_weights, weights_of, with_weights
from meshlm.mesh import Layout, NamedTensor, make_layout
from meshlm.models import Model
from meshlm.objectives import Outcome
from meshlm.research.verify.parts import Part, remove
from meshlm.training import Optimization, TrainStep

NUM_IDS = 40
POSITIONS = 64
ROWS, LENGTH = 8, 16
EOS_ID = 1
STEP, _TOTAL_STEPS = 90, 100  # Late enough for a warm-up to be over, and for every loss to be on.
_SENTENCES, _LONGEST = 3, 5

Example = Mapping[str, Sequence[int]]
LayoutStrings = tuple[str, str, str]
"""`mesh_shape`, `layout_rules` and `parameter_layout_rules`."""


class Pass(NamedTuple):
    """The logits [token, vocab] of each example's targets, and the sum of the layers' own losses."""

    logits: list[np.ndarray]
    own_loss: float


@dataclasses.dataclass(frozen=True)
class _Teacher:
    model: Model


@dataclasses.dataclass
class Subject:
    """What is verified.

    Attributes:
        build: makes the model and its optimization anew, as a restarted process would.
        paired: whether examples have `inputs`.
        labelled: whether they have attributes.
        layout: the run's own, on a small mesh.
        removed: layers that pass their input on unchanged.
        cpu_kernels: the run's own.
    """

    build: Callable[[], tuple[Model, Optimization]]
    paired: bool = False
    labelled: bool = False
    layout: LayoutStrings = ("batch:1", "", "")
    removed: Collection[Part] = ()
    cpu_kernels: CpuKernels = "auto"

    def rebuilt(self, removed: Collection[Part] = ()) -> "Subject":
        """The same, built anew, and with these layers taken out too."""
        other = dataclasses.replace(self, removed=(*self.removed, *removed))
        other.weights = {path: self.weights[path] for path in weights_of(other.model)}
        return other

    @functools.cached_property
    def _built(self) -> tuple[Model, Optimization]:
        model, optimization = self.build()
        remove(model, self.removed)
        objective: Any = optimization.objective
        if optimization.teacher:
            objective = dataclasses.replace(objective, teacher=_Teacher(model))
        whole: dict[str, Any] = {
            "frozen": ["*"],
            "unfrozen": ["*"],
            "tokens_per_microbatch_per_replica": None,
        }
        return model, dataclasses.replace(optimization, objective=objective, **whole)

    @property
    def model(self) -> Model:
        return self._built[0]

    @functools.cached_property
    def one_device(self) -> Layout:
        return self.make_layout(("batch:1", "", ""))

    def make_layout(self, strings: LayoutStrings) -> Layout:
        return make_layout(*strings, cpu_kernels=self.cpu_kernels)

    @functools.cached_property
    def weights(self) -> Weights:
        """Moved from their first values, at which a gain of zero would hide a layer's faults."""
        return self._moved(jax.device_get(initial_weights(self.model, self.one_device)), seed=0)

    def _moved(self, weights: Weights, seed: int) -> Weights:
        generator, scale = np.random.default_rng(seed), 0.4 * self.model.embedding.d_model**-0.5

        def move(x: NamedTensor) -> NamedTensor:
            steps = generator.uniform(1, 2, x.shape.sizes) * generator.choice([-1, 1], x.shape.sizes)
            return NamedTensor(np.asarray(x.array + scale * steps, np.float32), x.names)

        return {path: move(x) for path, x in weights.items()}

    def examples(self, count: int, seed: int = 0) -> list[Example]:
        """Of 2 to 5 tokens, so that any three fit in a row."""
        generator = np.random.default_rng(seed)

        def text() -> list[int]:
            return [*generator.integers(3, NUM_IDS, generator.integers(1, _LONGEST)).tolist(), EOS_ID]

        return [{key: text() for key in ("inputs", "targets")[not self.paired :]} for _ in range(count)]

    def batch(self, rows: Sequence[Sequence[Example]], length: int = LENGTH) -> Batch:
        """These rows, and then empty ones."""
        packed = {number: pack(row, length) for number, row in enumerate(rows) if row}
        batch = {key: np.zeros((ROWS, length), np.int32) for key in next(iter(packed.values()))}
        for number, row in packed.items():
            for key, values in row.items():
                [batch[key][number]] = values
        if self.labelled:
            batch["targets_attribute"] = np.where(batch["targets_segmentation"] > 0, 1, -1).astype(np.int32)
        return batch

    def full_pass(self, batch: Batch, *, training: bool = False) -> Pass:
        """In training, with the same dropout masks each time."""
        logits, segment, is_input, own_loss = jax.device_get(
            self._pass(self.weights, self.one_device.place(batch), training)
        )
        by_example = [
            logits[row, (segment[row] == number) & ~is_input[row], :NUM_IDS]
            for row in range(ROWS)
            for number in range(1, segment[row].max() + 1)
        ]
        return Pass(by_example, float(own_loss))

    @functools.cached_property
    def _pass(self) -> Callable[[Weights, Features, bool], Any]:
        def run(weights: Weights, features: Features, training: bool) -> Any:
            with self.one_device.active():
                found = with_weights(self.model, weights)(
                    features, Randomness.seeded(0) if training else None
                )
            parts = (found.logits, found.labels.segment, found.labels.is_input)
            arrays = [
                x.transpose("batch", "length", *x.shape.without("batch", "length")).array for x in parts
            ]
            return *arrays, sum(loss.total for loss in found.records.losses.values())

        return jax.jit(run, static_argnums=2)

    def step(self, layout: Layout, microbatches: int = 1) -> TrainStep:
        optimization = dataclasses.replace(self._built[1], num_microbatches=microbatches)
        step = TrainStep(self.model, layout, optimization, total_steps=_TOTAL_STEPS)
        if step.teacher:
            step.teacher = self.placed(layout, self._moved(self.weights, seed=1))
        return step

    @functools.cached_property
    def plain_step(self) -> TrainStep:
        return self.step(self.one_device)

    def placed(self, layout: Layout, weights: Weights | None = None) -> Weights:
        return jax.device_put(weights or self.weights, layout.stored_shardings(self.weights))

    def gradients(
        self, step: TrainStep, weights: Weights | None = None, number: int = STEP
    ) -> tuple[Weights, Outcome]:
        """With dropout, on rows that range from empty to full."""
        features = step.layout.place(self._training_batch)
        weights = weights or self.placed(step.layout)
        return step.gradients(weights, features, number)

    @functools.cached_property
    def _training_batch(self) -> Batch:
        rows = [self.examples(count, seed) for seed, count in enumerate((3, 1, 2, 0, 3, 1, 3, 2))]
        return self.batch(rows) | (_for_rewriting(rows) if self.labelled else {})


def _for_rewriting(rows: Sequence[Sequence[Example]]) -> Batch:
    """What `data.transfer.dataset` adds for the cycle loss."""
    ids = np.zeros((ROWS, _SENTENCES, _LONGEST), np.int32)
    for row, examples in enumerate(rows):
        for place, example in enumerate(examples):
            ids[row, place, : len(example["targets"])] = example["targets"]
    real = (ids > 0).astype(np.int32)
    numbers = np.arange(ROWS * _SENTENCES, dtype=np.int32).reshape(ROWS, _SENTENCES, 1)
    first = real[..., :1]
    return {
        "rewrite_inputs": ids,
        "rewrite_inputs_segmentation": real,
        "rewrite_inputs_example": (numbers + 1) * real - 1,
        "rewrite_targets": np.zeros_like(first),
        "rewrite_targets_segmentation": first,
        "rewrite_targets_attribute": first - 1,
    }
