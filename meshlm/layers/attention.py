"""Self-attention, and attention to an encoder."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.errors import UserError, require_fraction, require_positive
from meshlm.layers.context import Context
from meshlm.layers.kernels.blockwise import HIDDEN
from meshlm.layers.kernels.choice import KERNELS, KernelName, choose
from meshlm.layers.kernels.operands import Operands, Options, Side
from meshlm.layers.linear import Linear, project
from meshlm.layers.norms import HeadNorm, soft_capped
from meshlm.layers.weights import Weight, weight
from meshlm.mesh import NamedTensor, Shape, arange, constrain, einsum, softmax, take, where
from meshlm.mesh.active import active_layout, on_cpu, planning, platform, unsplit
from meshlm.mesh.manual import on_each_device
from meshlm.mesh.pieces import held_in_pieces

CAUSAL_SCOPE = "causal_pairs"
"""Products within a `jax.named_scope` of this name count as half of their FLOPs."""


@dataclasses.dataclass(eq=False, repr=False)
class _Attention(nnx.Module):
    """Multi-head attention.

    Attributes:
        num_heads: the heads of queries, along the dimension `heads`.
        d_kv: the size of a head's queries and keys.
        d_value: the size of a head's values, if it is not `d_kv`.
        num_memory_heads: fewer heads of keys and values, each shared by a group of query heads. Their
            dimension is `memory_heads`.
        scale_scores: whether to divide scores by sqrt(d_kv). If not, the queries' first weights are divided
            by it, as in Mesh TensorFlow and T5.
        use_bias: a bias on the queries, keys, values and output.
        dropout_rate: on the attention probabilities.
        query_key_norm: RMS norms on each head's queries and keys. Scores are then always scaled.
        score_cap: squeezes scores to within ± this with a tanh, before any position bias.
        talking_heads: learned mixtures of the heads before and after the softmax (Shazeer et al. 2020).
            They start as the identity.
        kernel: how attention is computed, which changes no result. "auto" takes the fastest for the device.
            "splash" and "flash" take only self-attention.
        block_size: the queries and keys in a block of the blockwise and splash kernels, or None for their
            own choice.
    """

    d_model: int
    _: dataclasses.KW_ONLY
    num_heads: int
    d_kv: int
    d_value: int | None = None
    num_memory_heads: int | None = None
    scale_scores: bool = False
    use_bias: bool = False
    dropout_rate: float = 0.0
    query_key_norm: bool = False
    score_cap: float | None = None
    talking_heads: bool = False
    kernel: KernelName = "auto"
    block_size: int | None = None

    def __post_init__(self) -> None:
        num_heads, num_memory_heads, d_kv = self.num_heads, self.num_memory_heads, self.d_kv
        require_positive(num_heads=num_heads, num_memory_heads=num_memory_heads, d_kv=d_kv)
        require_positive(d_value=self.d_value, score_cap=self.score_cap, block_size=self.block_size)
        require_fraction(dropout_rate=self.dropout_rate)
        self.group_size, remainder = divmod(num_heads, num_memory_heads or num_heads)
        if remainder:
            raise UserError(f"num_memory_heads ({num_memory_heads}) must divide num_heads ({num_heads}).")
        self.scale_scores = self.scale_scores or self.query_key_norm

        def projection(inputs: Shape, outputs: Shape, gain: float = 1.0) -> Linear:
            initializer = jax.nn.initializers.normal(gain * inputs.size**-0.5)
            return Linear(inputs, outputs, use_bias=self.use_bias, initializer=initializer)

        model, heads = Shape(d_model=self.d_model), Shape(heads=num_heads)
        memory_heads = heads if self.group_size == 1 else Shape(memory_heads=num_heads // self.group_size)
        keys, values = Shape(d_kv=d_kv), Shape(d_kv=self.d_value or d_kv)
        self.query = projection(model, heads | keys, gain=1.0 if self.scale_scores else d_kv**-0.5)
        self.key = projection(model, memory_heads | keys)
        self.value = projection(model, memory_heads | values)
        self.output = projection(heads | values, model)
        self.query_norm = HeadNorm(d_kv) if self.query_key_norm else None
        self.key_norm = HeadNorm(d_kv) if self.query_key_norm else None
        mixture = heads | Shape(mixed_heads=num_heads)
        self.mix_scores = weight(mixture, _identity) if self.talking_heads else None
        self.mix_probabilities = weight(mixture, _identity) if self.talking_heads else None

    def _for_heads(
        self, query: NamedTensor, key: NamedTensor, value: NamedTensor
    ) -> tuple[NamedTensor, NamedTensor, NamedTensor]:
        """Scaled queries, and keys and values for each of their heads."""
        if self.group_size > 1:
            group = arange("heads", self.num_heads) // self.group_size
            key, value = take(key, "memory_heads", group), take(value, "memory_heads", group)
        return query * query.shape["d_kv"] ** -0.5 if self.scale_scores else query, key, value

    def _attend(
        self,
        operands: Operands,
        context: Context,
        plain: Callable[..., NamedTensor],
        *,
        causal: bool = False,
        window: int | None = None,
    ) -> NamedTensor:
        """By the best kernel for whole rows, which may be `plain(query, key, value)`."""
        layout, query = active_layout(), operands.query
        within_row = "length" in operands.key.names
        options = Options(
            causal=causal,
            window=window,
            score_cap=self.score_cap,
            dropout_rate=self.dropout_rate if context.randomness else 0.0,
            block_size=self.block_size,
            ring=layout.axis("length") if layout and within_row else None,
            platform=platform(),
        )
        obstacle = "talking heads" if self.talking_heads else None
        layer = f"The {context.path.partition('/')[0]}'s {type(self).__name__}"
        kernel = choose(self.kernel, layer, operands, options, obstacle)
        if kernel == "plain":
            return plain(*operands[:3])
        memory_length = operands.keys.place.shape.size
        if planning():
            with held_in_pieces((query.shape["length"], memory_length), 0):
                return jax.checkpoint(plain)(*operands[:3])
        if context.randomness and options.dropout_rate:
            pairs = query.shape.without("d_kv") | Shape(memory_length=memory_length)
            terms = context.randomness.fold("dropout").terms(pairs)
            (of_keys,) = (x for x in terms if "memory_length" in x.names)
            of_queries = functools.reduce(operator.add, (x for x in terms if x is not of_keys))
            operands = operands._replace(
                queries=operands.queries._replace(counter=of_queries),
                keys=operands.keys._replace(counter=NamedTensor(of_keys.array, operands.keys.place.names)),
            )
        return on_each_device(lambda local: KERNELS[kernel](local, options), operands, like=query)

    def _plain(
        self,
        query: NamedTensor,
        key: NamedTensor,
        value: NamedTensor,
        mask: NamedTensor,
        bias: NamedTensor | None,
        context: Context,
    ) -> NamedTensor:
        """[batch, heads, length, d_kv], from queries along `length` and the rest along `memory_length`."""
        scores = einsum(query, key, over="d_kv", dtype=jnp.float32)
        scores = _mixed(soft_capped(scores, self.score_cap), self.mix_scores)
        scores = where(mask, scores if bias is None else scores + bias, HIDDEN)
        probabilities = _mixed(softmax(scores, "memory_length"), self.mix_probabilities)
        probabilities = context.dropout(probabilities, self.dropout_rate).astype(query.dtype)
        return einsum(probabilities, value, over="memory_length", dtype=query.dtype)


def _identity(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.eye(shape[0])


def _normed(x: NamedTensor, norm: HeadNorm | None) -> NamedTensor:
    return x if norm is None else norm(x)


def _mixed(x: NamedTensor, mixture: Weight | None) -> NamedTensor:
    if mixture is None:
        return x
    return constrain(einsum(x, mixture.read(), over="heads").rename(mixed_heads="heads").transpose(*x.names))


def _for_products(key: NamedTensor, value: NamedTensor, context: Context) -> tuple[NamedTensor, NamedTensor]:
    """Keys and values in the order, and for a cache the type, that attention reads without a copy."""
    length = "length" if "length" in key.names else "memory_length"
    leading = key.shape.without(length, "d_kv")
    value = value.transpose(*leading, length, "d_kv")
    if context.cache is None:
        return key.transpose(*leading, length, "d_kv"), value
    # A CPU would convert the whole of a bfloat16 cache at every step.
    dtype = jnp.float32 if on_cpu() else key.dtype
    return key.transpose(*leading, "d_kv", length).astype(dtype), value.astype(dtype)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SelfAttention(_Attention):
    """Attention among the tokens of a stack, as far as the context's mask allows.

    Attributes:
        window: a query sees only keys fewer than this many places away.
    """

    window: int | None = None

    def __post_init__(self) -> None:
        require_positive(window=self.window)
        super().__post_init__()

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        self._check_heads(context)
        query, key, value = project(x, self.query, self.key, self.value, fused=context.cache is None)
        query, key = _normed(query, self.query_norm), _normed(key, self.key_norm)
        if context.positions is not None:
            query, key = (context.positions.rotate(y, context.position) for y in (query, key))
        rule = context.visibility

        def remembered(key: NamedTensor, value: NamedTensor, context: Context) -> list[NamedTensor]:
            return list(map(context.remember, ("key", "value"), _for_products(key, value, context)))

        def plain(query: NamedTensor, key: NamedTensor, value: NamedTensor) -> NamedTensor:
            if "length" in key.names:
                key, value = remembered(key, value, dataclasses.replace(context, cache=None))
            mask = context.mask if self.window is None else context.mask & (abs(context.offset) < self.window)
            return self._plain(query, key, value, mask, context.bias, context)

        with jax.named_scope(CAUSAL_SCOPE if context.in_decoder else "all_pairs"):
            so_far = remembered(key, value, context)
            if rule is None:
                attended = plain(*self._for_heads(query, *so_far))
            else:
                side = Side(rule.group, arange("length", x.shape["length"]), rule.is_open)
                operands = Operands(*self._for_heads(query, key, value), side, side, _by_offset(context))
                attended = self._attend(operands, context, plain, causal=rule.causal, window=self.window)
        return self.output(attended)

    def _check_heads(self, context: Context) -> None:
        heads = None if context.bias is None else context.bias.shape.get("heads")
        if heads not in (None, self.num_heads):
            raise UserError(
                f"{type(context.positions).__name__} gives all layers of a stack one bias for {heads} heads, "
                f"and a {type(self).__name__} has {self.num_heads}. Give them all the same num_heads, or set "
                "LayerStack.positions = @RotaryPositions."
            )


def _by_offset(context: Context) -> NamedTensor | None:
    """The context's bias, for each distance that a row has."""
    if context.bias is None or context.positions is None:
        return None
    reach = context.segment.shape["length"] - 1
    with unsplit("length"), unsplit("memory_length"):
        offset = (arange("memory_length", 2 * reach + 1) - reach).broadcast_to(Shape(length=1))
        bias = context.positions.bias(offset)
    return (
        None
        if bias is None
        else bias.broadcast_to(offset.shape).select(length=0).rename(memory_length="offset")
    )


class CrossAttention(_Attention):
    """Attention from a decoder to the encoder's output for the same segment."""

    window = None  # Not an option: there is no distance between a target and an input.

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        memory = context.memory
        if memory is None:
            raise UserError(
                "CrossAttention has no encoder to attend to. Use it in a Bitransformer's decoder."
            )
        cache = {} if context.cache is None else context.cache
        if not cache:
            key, value = project(memory.states, self.key, self.value, fused=context.cache is None)
            cache["key"], cache["value"] = _for_products(_normed(key, self.key_norm), value, context)

        def plain(query: NamedTensor, key: NamedTensor, value: NamedTensor) -> NamedTensor:
            mask = context.segment == memory.segment
            # With every key hidden, the softmax would spread evenly over the other examples of the row.
            return where(mask.any("memory_length"), self._plain(query, key, value, mask, None, context), 0)

        tensors = self._for_heads(_normed(self.query(x), self.query_norm), cache["key"], cache["value"])
        if context.cache is not None:
            return self.output(plain(*tensors))
        queries = Side(context.segment, arange("length", x.shape["length"]))
        keys = Side(memory.segment, arange("memory_length", memory.segment.shape["memory_length"]))
        return self.output(self._attend(Operands(*tensors, queries, keys), context, plain))
