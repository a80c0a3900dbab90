"""How a model's weights lie in the tensors of another format. One map serves for reading and for writing."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np

from meshlm.errors import UserError
from meshlm.layers import Weights
from meshlm.mesh import NamedTensor, Shape

_MOST_FAULTS_SHOWN = 20


class Tensors(Protocol):
    """Arrays in files, of which any part can be read."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where one weight is stored. An entry for a weight that the model lacks is passed over.

    Attributes:
        path: the weight's path in the model.
        name: the stored tensor's name. For a block's weight it has the field `{layer}`.
        axes: the dimensions along each stored axis, such as "heads*d_kv d_model". The first of a product
            varies slowest. `heads` also stands for `memory_heads`.
        part: (i, n) if the weight is the i-th of n that lie side by side along the last axis.
        factor: the stored values are the weight's times this.
    """

    path: str
    name: str
    axes: str
    part: tuple[int, int] = (0, 1)
    factor: float = 1.0

    def names(self, shape: Shape) -> list[str]:
        """The stored tensor of each layer."""
        return [self.name.format(layer=layer) for layer in range(shape.get("layers", 1))]

    def groups(self, shape: Shape) -> list[list[str]]:
        axes = self.axes.replace("heads", "memory_heads") if "memory_heads" in shape else self.axes
        return [axis.split("*") for axis in axes.split()]

    def part_shape(self, shape: Shape, rows: int) -> tuple[int, ...]:
        sizes = {**shape, "vocab": rows}
        return tuple(math.prod(sizes[name] for name in group) for group in self.groups(shape))

    def stored_shape(self, shape: Shape, rows: int) -> tuple[int, ...]:
        *leading, last = self.part_shape(shape, rows)
        return (*leading, last * self.part[1])


def block(stack: str, layer: str, part: str) -> str:
    """The path of a part of one of a block's layers."""
    return f"{stack}/blocks/{layer}/{part}"


def attention(stack: str, layer: str, names: Sequence[str], *, outputs_first: bool) -> list[Entry]:
    """The entries of an attention layer, from the names of its query, key, value and output kernels."""
    projections = [(part, "d_model", "heads*d_kv") for part in ("query", "key", "value")]
    return _linear(stack, layer, [*projections, ("output", "heads*d_kv", "d_model")], names, outputs_first)


def feed_forward(stack: str, names: Sequence[str], *, outputs_first: bool) -> list[Entry]:
    """The entries of a feed-forward layer, from the names of its gate, hidden and output kernels."""
    projections = [("gate", "d_model", "d_ff"), ("hidden", "d_model", "d_ff"), ("output", "d_ff", "d_model")]
    return _linear(stack, "feed_forward", projections, names, outputs_first)


def _linear(
    stack: str,
    layer: str,
    projections: Sequence[tuple[str, str, str]],
    names: Sequence[str],
    outputs_first: bool,
) -> list[Entry]:
    entries = []
    for (part, inputs, outputs), name in zip(projections, names, strict=True):
        path = block(stack, layer, f"layer/{part}")
        axes = f"{outputs} {inputs}" if outputs_first else f"{inputs} {outputs}"
        entries.append(Entry(f"{path}/kernel", name, axes))
        if name.endswith(".weight"):  # PyTorch keeps any bias beside it.
            entries.append(Entry(f"{path}/bias", name.removesuffix("weight") + "bias", outputs))
    return entries


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    """A model's weights in another format's files.

    Attributes:
        source: what to call the files in messages.
        rows: the stored size of `vocab`. The model's further rows are masked, and are filled with zeros.
        unused: stored tensors that are known not to be weights.
    """

    source: str
    tensors: Tensors
    entries: Sequence[Entry]
    rows: int
    unused: frozenset[str] = frozenset()

    def check(self, like: Weights) -> None:
        """Refuses tensors that are missing, left over or of another shape, and lists them."""
        wanted = {
            name: entry.stored_shape(like[entry.path].shape, self.rows)
            for entry in _entries_for(self.entries, like)
            for name in entry.names(like[entry.path].shape)
        }
        found = {name: shape for name, shape in self.tensors.shapes.items() if name not in self.unused}
        faults = [f"{name} is missing" for name in wanted if name not in found]
        faults += [f"{name} is left over" for name in found if name not in wanted]
        faults += [
            f"{name} has the shape {found[name]}, not {shape}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ]
        if faults:
            more = len(faults) - _MOST_FAULTS_SHOWN
            lines = [*sorted(faults)[:_MOST_FAULTS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
            raise UserError(
                "\n  ".join([f"The weights of {self.source} do not fit its configuration:", *lines])
                + "\nCheck that both come from one whole model, with no head for another task."
            )

    def load(self, like: Weights) -> Weights:
        """Values for weights with these shapes and shardings, put together one shard at a time."""
        self.check(like)
        weights = {}
        for entry in _entries_for(self.entries, like):
            wanted = like[entry.path]
            read = functools.partial(self._shard, entry, wanted.shape)
            array = jax.make_array_from_callback(wanted.array.shape, wanted.array.sharding, read)
            weights[entry.path] = NamedTensor(array, wanted.names)
        return {path: weights[path] for path in like}

    def _shard(self, entry: Entry, shape: Shape, index: tuple[slice, ...] | None) -> np.ndarray:
        slices = index or (slice(None),) * len(shape)
        spans = {name: range(size)[each] for (name, size), each in zip(shape.items(), slices, strict=True)}
        layers = spans.pop("layers", range(1))
        shard = np.zeros([len(layers), *map(len, spans.values())], np.float32)
        if "vocab" in spans:
            spans["vocab"] = range(spans["vocab"].start, min(spans["vocab"].stop, self.rows))
        if all(spans.values()):
            names, filled = entry.names(shape), tuple(slice(len(span)) for span in spans.values())
            for place, layer in enumerate(layers):
                shard[place][filled] = self._piece(entry, names[layer], shape, spans)
        if not np.isfinite(shard).all():
            raise UserError(
                f"{self.source} has values that are not finite in {entry.name}. Get a sound copy."
            )
        if entry.factor != 1:
            shard /= entry.factor
        return shard if "layers" in shape else shard[0]

    def _piece(self, entry: Entry, name: str, shape: Shape, spans: Mapping[str, range]) -> np.ndarray:
        """A box of one stored tensor, with its dimensions in the order of `spans`."""
        groups = entry.groups(shape)
        offsets = [0] * (len(groups) - 1) + [entry.part[0] * entry.part_shape(shape, self.rows)[-1]]
        # Only the slowest dimension of an axis is a run in the file. The others are read whole and cut here.
        runs, sizes, cuts = [], [], []
        for (slowest, *others), offset in zip(groups, offsets, strict=True):
            span, stride = spans[slowest], math.prod(shape[other] for other in others)
            runs.append(slice(offset + span.start * stride, offset + span.stop * stride))
            sizes += [len(span), *(shape[other] for other in others)]
            cuts += [slice(None), *(slice(spans[other].start, spans[other].stop) for other in others)]
        piece = self.tensors.read(name, tuple(runs)).reshape(sizes)[tuple(cuts)]
        order = list(itertools.chain(*groups))
        return piece.transpose([order.index(dimension) for dimension in spans])


def stored_tensors(entries: Sequence[Entry], weights: Weights, rows: int) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `StoredWeights.load`. Tensors are brought from the devices one at a time."""
    parts: dict[str, list[tuple[Entry, int]]] = {}
    for entry in sorted(_entries_for(entries, weights), key=lambda entry: entry.part):
        for layer, name in enumerate(entry.names(weights[entry.path].shape)):
            parts.setdefault(name, []).append((entry, layer))

    def stored(entry: Entry, layer: int) -> np.ndarray:
        x = weights[entry.path]
        x = NamedTensor(
            np.asarray(x.array[layer] if "layers" in x.names else x.array), x.shape.without("layers").names
        )
        x = x.select(vocab=slice(rows)) if "vocab" in x.names else x
        array = x.transpose(*itertools.chain(*entry.groups(x.shape))).array
        return array.reshape(entry.part_shape(x.shape, rows)) * np.float32(entry.factor)

    for name, sources in parts.items():
        yield name, np.ascontiguousarray(np.concatenate([stored(*source) for source in sources], axis=-1))


def _entries_for(entries: Sequence[Entry], weights: Weights) -> list[Entry]:
    if unplaced := sorted(set(weights) - {entry.path for entry in entries}):
        raise UserError(f"The format has no place for these weights of the model: {', '.join(unplaced)}.")
    return [entry for entry in entries if entry.path in weights]
