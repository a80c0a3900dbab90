"""The layer protocol, and what a layer may know besides its input."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, cast

import jax
import jax.numpy as jnp

from meshlm.errors import UserError
from meshlm.features import Visibility
from meshlm.layers.positions import Positions
from meshlm.layers.randomness import Randomness
from meshlm.layers.records import Mean, Records
from meshlm.layers.weights import Buffer
from meshlm.mesh import NamedTensor, Shape, arange, unsplit, where

# Whether `Context.capture` keeps anything. Unlike a global, it is part of jit's cache key.
CAPTURING = jax.make_user_context(default_value=False)


class Layer(Protocol):
    """An `nnx.Module` that maps [batch, length, d_model] to the same. Its first argument is `d_model`.

    class Gain(nnx.Module):
        def __init__(self, d_model):
            self.gain = weight(Shape(d_model=d_model), jax.nn.initializers.ones)

        def __call__(self, x, context):
            return x * self.gain.read(x.dtype)
    """

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor: ...


LayerFactory = Callable[[int], Layer]
"""A layer's class, with any options already bound: `@SelfAttention` in gin, or a `functools.partial`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Memory:
    """An encoder's output [batch, memory_length, d_model] and its segments and ids, without `d_model`."""

    states: NamedTensor
    segment: NamedTensor
    ids: NamedTensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class _ByRule(NamedTensor):
    """A tensor over all pairs of a row, with a short form that a kernel can follow in its place.

    Any operation on it gives an ordinary tensor, so a rule never outlives a change to what it describes.
    """

    rule: Any = None

    @classmethod
    def of(cls, x: NamedTensor, rule: Any = None) -> _ByRule:
        return cls(x.array, x.names, rule)


jax.tree_util.register_pytree_node(
    _ByRule, lambda x: ([x.array], x.names), lambda names, x: cast(Any, NamedTensor(x[0], names))
)


class _Columns(dict[str, NamedTensor]):
    def __missing__(self, name: str) -> NamedTensor:
        raise UserError(
            f"A layer reads the column {name!r}, and is given only {sorted(self)}. A decoder gets those that "
            f"the source declares, and in Predictor's methods those of columns={{{name!r}: ...}}."
        )


@dataclasses.dataclass(frozen=True)
class Context:
    """Where the tokens that a layer is given stand.

    In a decoding step `length` indexes the beams of a row, which are all at the same position, and
    `memory_length` the slots of the cache. A layer that mixes tokens only through `mask`,
    `offset` and `remember` need not know that.

    Attributes:
        segment: [batch, length], 0 on padding, and in a decoding step on rows that have finished.
        position: [batch, length], from 0 in each example.
        mask: [batch, length, memory_length], true where self-attention may look.
        offset: [length, memory_length], how many places the key stands after the query. In a decoding step it
            has `batch` too.
        mode: "rows" for a pass over whole rows, "prefill" for one that also fills the cache, or "step".
        ids: [batch, length], the tokens that a model's stack reads.
        memory: the encoder's output, in the decoder of a Bitransformer.
        columns: in a decoder, the source's columns by name. Each is [batch, length], or in a step [batch].
        randomness: this layer's own stream, or None outside training.
        cache: when decoding, where `remember` and `recur` keep trees of named tensors. It is empty
            before the prefill. Entries have `batch`, and those with `length` follow their beam.
        slot: in a decoding step, an array [batch] of each row's first free slot of the cache.
        positions: the stack's position encoding.
        bias: what that encoding adds to the scores of self-attention, if anything.
        records: where `add_loss` and `log` write, or None when decoding.
        path: the layer's place in the model, as in the paths of its weights.
    """

    segment: NamedTensor
    position: NamedTensor
    mask: NamedTensor
    offset: NamedTensor
    _: dataclasses.KW_ONLY
    mode: Literal["rows", "prefill", "step"] = "rows"
    ids: NamedTensor | None = None
    memory: Memory | None = None
    columns: Mapping[str, NamedTensor] = dataclasses.field(default_factory=dict)
    randomness: Randomness | None = None
    cache: dict[str, Any] | None = None
    slot: jax.Array | None = None
    positions: Positions | None = None
    bias: NamedTensor | None = None
    records: Records | None = None
    path: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", _Columns(self.columns))
        if (self.slot is not None, self.cache is not None) != (self.mode == "step", self.mode != "rows"):
            raise ValueError("A context with a cache has the mode 'prefill', or with a slot too, 'step'.")

    @classmethod
    def over(
        cls, segment: NamedTensor, position: NamedTensor, visible: Visibility | NamedTensor, **rest: Any
    ) -> Context:
        """The context for a pass over whole rows, from a rule or from any mask."""
        length = segment.shape["length"]
        offset = -arange("length", length) + arange("memory_length", length)
        if isinstance(visible, NamedTensor):
            return cls(segment, position, visible, offset, **rest)
        mask = visible.mask()  # The compiler drops it, unless a layer reads it.
        return cls(segment, position, _ByRule.of(mask, visible), _ByRule.of(offset), **rest)

    def with_positions(self, positions: Positions) -> Context:
        bias = positions.bias(self.offset)
        if bias is not None and isinstance(self.offset, _ByRule):
            reach = self.offset.shape["length"] - 1
            with unsplit("length"), unsplit("memory_length"):
                offset = (arange("memory_length", 2 * reach + 1) - reach).broadcast_to(Shape(length=1))
                table = cast(NamedTensor, positions.bias(offset)).broadcast_to(offset.shape)
            bias = _ByRule.of(bias, table.select(length=0).rename(memory_length="offset"))
        return dataclasses.replace(self, positions=positions, bias=bias)

    def rules(self) -> tuple[Visibility, NamedTensor | None] | None:
        """The rule for `mask`, and the bias for each `offset` that a row has.

        It is None in a decoding step, and once a layer has changed the mask, the offsets or the bias.
        """
        if not (isinstance(self.mask, _ByRule) and isinstance(self.offset, _ByRule)):
            return None
        if self.bias is None:
            return self.mask.rule, None
        return (self.mask.rule, self.bias.rule) if isinstance(self.bias, _ByRule) else None

    def tensors(self) -> dict[str, Any]:
        """A tree of all that a pass over whole rows reads. A rule stands in for its mask."""
        names = ("segment", "position", "mask", "offset", "ids", "memory", "randomness", "positions", "bias")
        found = {name: getattr(self, name) for name in names} | {"columns": dict(self.columns)}
        if isinstance(self.mask, _ByRule):
            found["mask"] = self.mask.rule.group, self.mask.rule.is_open
        if isinstance(self.bias, _ByRule):
            found["bias"] = self.bias, self.bias.rule
        return found

    def with_tensors(self, tensors: Mapping[str, Any]) -> Context:
        """The same context with other values for its `tensors`, such as some of their rows."""
        new = dict(tensors)
        if isinstance(self.mask, _ByRule):
            group, is_open = new["mask"]
            rule = dataclasses.replace(self.mask.rule, group=group, is_open=is_open)
            new["mask"] = _ByRule.of(rule.mask(), rule)
        if isinstance(self.offset, _ByRule):
            new["offset"] = _ByRule.of(new["offset"])
        if isinstance(self.bias, _ByRule):
            new["bias"] = _ByRule.of(*new["bias"])
        return dataclasses.replace(self, **new)

    @property
    def stack(self) -> str:
        """Such as "encoder" or "decoder"."""
        return self.path.partition("/")[0]

    @property
    def capturing(self) -> bool:
        return self.records is not None and CAPTURING.value

    def starts(self) -> NamedTensor:
        """[batch, length], true at the first token of each example and of each row."""
        return (self.position == 0) | (arange("length", self.position.shape["length"]) == 0)

    def within(self, name: str) -> Context:
        """The context for a part of a layer, with a random stream and a cache of its own."""
        return dataclasses.replace(
            self,
            randomness=self.randomness and self.randomness.fold(name),
            cache=None if self.cache is None else self.cache.setdefault(name, {}),
            path=f"{self.path}/{name}",
        )

    def dropout(self, x: NamedTensor, rate: float, *, site: str = "dropout") -> NamedTensor:
        """Dropout while training. Two uses in one layer need different names for their `site`."""
        if self.randomness is None or rate == 0:
            return x
        return self.randomness.fold(site).dropout(x, rate)

    @property
    def real_tokens(self) -> jax.Array:
        return (self.segment > 0).astype(jnp.float32).sum().array

    def add_loss(self, values: NamedTensor) -> None:
        """Adds the mean of `values` [batch, length] over the stack's real tokens to the training loss."""
        if self.records is not None:
            self.records.add_loss(self.stack, self._total(values).array, self.real_tokens)

    def log(self, name: str, values: NamedTensor, *, by_layer: bool = False) -> None:
        """Logs the mean of `values` [batch, length, ...] over real tokens, and unless `by_layer`, layers."""
        if self.records is not None:
            name = f"{name}/{self.path.removesuffix('/layer')}" if by_layer else name
            self.records.log(name, Mean(self._total(values).array, self.real_tokens))

    def observe(self, buffer: Buffer, values: NamedTensor) -> None:
        """Counts `values` [batch, length, ...] towards the mean from which this step updates a buffer."""
        if self.records is not None:
            total = self._total(jax.lax.stop_gradient(values))
            self.records.observe(buffer.path, Mean(total, NamedTensor(self.real_tokens, ())))

    def capture(self, name: str, values: NamedTensor) -> None:
        """Hands `values` [batch, length, ...] to `Predictor.inspect`. At other times it costs nothing."""
        if self.records is not None and self.capturing:
            shown = where(self.segment > 0, values, 0).transpose(*values.names)
            self.records.captured[name, self.path.removesuffix("/layer")] = shown

    def _total(self, values: NamedTensor) -> NamedTensor:
        return where(self.segment > 0, values.astype(jnp.float32), 0).sum("batch", "length")

    def remember(self, name: str, x: NamedTensor) -> NamedTensor:
        """Turns `length` into `memory_length`. When decoding, the result has the earlier steps too."""
        if self.cache is None:
            return x.rename(length="memory_length")
        if self.mode == "prefill" and name in self.cache:
            raise UserError(f"A layer remembers {name!r} twice. Give each use its own context.within(name).")
        x = x.broadcast_to(Shape(batch=self.segment.shape["batch"]))
        new = x.transpose("batch", "length", *x.shape.without("batch", "length")).rename(length="cache_slot")
        if self.mode == "step":
            old = self.cache[name]
            slots = cast(jax.Array, self.slot)[:, None] + jnp.arange(new.shape["cache_slot"])
            update = new.transpose(*old.names).array.astype(old.dtype)
            new = NamedTensor(jax.vmap(_written)(old.array, slots, update), old.names)
        self.cache[name] = new
        return new.rename(cache_slot="memory_length")


def _written(row: jax.Array, slots: jax.Array, update: jax.Array) -> jax.Array:
    return row.at[slots].set(update, mode="drop", unique_indices=True, indices_are_sorted=True)
