"""The forms that a weight takes for decoding, in place of its float32 value."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshlm.kernels import packed
from meshlm.mesh import NamedTensor, Shape, constrain, take, where
from meshlm.mesh.active import backend
from meshlm.mesh.manual import run_kernel

_PACKED_NAMES = (("panel", "depth", "lane"), ("column",), ("panel", "block", "lane"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cast:
    """Values in the model's type, or in int8 with a `scale` for each output."""

    values: NamedTensor
    scale: NamedTensor | None = None

    @classmethod
    def quantized(cls, x: NamedTensor, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> "Cast":
        copies = x.shape.without(*inputs, *outputs)
        ordered = x.transpose(*copies, *inputs, *outputs)
        columns = ordered.shape.without(*copies, *inputs)
        values, scale = packed.quantized(ordered.array.reshape(*copies.sizes, -1, columns.size))
        return cls(
            NamedTensor(values.reshape(ordered.shape.sizes), ordered.names).transpose(*x.names),
            NamedTensor(scale.reshape(*copies.sizes, *columns.sizes), (*copies, *outputs)),
        )

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def read(self, dtype: DTypeLike) -> NamedTensor:
        values = constrain(self.values)
        return (values if self.scale is None else values * self.scale).astype(dtype)

    def take(self, along: str, ids: NamedTensor) -> NamedTensor:
        rows = take(constrain(self.values), along, ids).astype(jnp.float32)
        return rows if self.scale is None else rows * take(self.scale, along, ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMatrix:
    """A map from `inputs` to `outputs` in the layout of the native kernels. Every device holds all of it."""

    parts: tuple[NamedTensor | None, ...]
    shape: Shape = dataclasses.field(metadata={"static": True})
    inputs: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: NamedTensor, inputs: tuple[str, ...], *, int8: bool) -> "PackedMatrix":
        outputs = x.shape.without(*inputs)
        matrix = x.transpose(*inputs, *outputs).array.reshape(-1, outputs.size)
        parts = packed.pack(matrix, backend().panel_width, int8=int8)
        named = (
            None if y is None else NamedTensor(y, names)
            for y, names in zip(parts, _PACKED_NAMES, strict=True)
        )
        return cls(tuple(named), x.shape, inputs)

    def read(self, dtype: DTypeLike) -> NamedTensor:
        inputs, outputs = self._sides
        matrix = packed.unpack(self._arrays, inputs.size, outputs.size).reshape(*inputs.sizes, *outputs.sizes)
        return NamedTensor(matrix.astype(dtype), (*inputs, *outputs)).transpose(*self.shape)

    def take(self, along: str, ids: NamedTensor) -> NamedTensor:
        """Looks up its one dimension of outputs. An index past the end gives NaN."""
        rows = packed.take_columns(self._arrays, self._sides[0].size, ids.array)
        return constrain(
            where(ids < self.shape[along], NamedTensor(rows, (*ids.names, *self.inputs)), jnp.nan)
        )

    def apply(
        self, x: NamedTensor, bias: NamedTensor | None, *, relu: bool, live: NamedTensor | None
    ) -> NamedTensor:
        """In float32. Tokens that are not `live` count as zeros, if `live` has their shape."""
        inputs, outputs = self._sides
        tokens = (x.shape | inputs).without(*inputs)
        rows = NamedTensor(x.transpose(*tokens, *inputs).array.reshape(*tokens.sizes, -1), (*tokens, "input"))
        if bias is not None:
            bias = NamedTensor(bias.transpose(*outputs).array.ravel(), ("output",))
        live = live.transpose(*tokens) if live is not None and dict(live.shape) == dict(tokens) else None
        kernel = backend().packed_product(outputs.size, relu)
        y = run_kernel(kernel, (rows, bias, live, *self.parts), (*tokens, "output"))
        return NamedTensor(y.array.reshape(*tokens.sizes, *outputs.sizes), (*tokens, *outputs))

    @property
    def _sides(self) -> tuple[Shape, Shape]:
        return Shape((name, self.shape[name]) for name in self.inputs), self.shape.without(*self.inputs)

    @property
    def _arrays(self) -> packed.Packed:
        return packed.Packed(*(None if x is None else x.array for x in self.parts))  # type: ignore[arg-type]


Prepared = Cast | PackedMatrix
