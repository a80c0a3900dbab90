"""A copy mechanism: the prediction is a mixture of the softmax and of the tokens that the model has read."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.errors import require_positive
from meshlm.kernels.cross_entropy import MASKED_LOGIT
from meshlm.layers.context import Context, Memory
from meshlm.layers.linear import Linear, project
from meshlm.layers.weights import weight
from meshlm.mesh import NamedTensor, Shape, arange, constrain, einsum, lift, unsplit, where

_FIRST_SENTINEL = 6.0  # About what the scores of a few hundred tokens add up to at first.

log_sum = lift(lambda x: jax.nn.logsumexp(x, -1), over=["memory_length"], out=[])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PointingStates:
    """Final states, with what each copies. A token has all that its logits need, so any chunk will do.

    Attributes:
        vectors: [batch, length, d_model], for the softmax.
        rest: [batch, length], the logarithm of the softmax's share of the probability.
        shares: [batch, length, memory_length], the logarithm of the share of each token that was read.
        ids: likewise, those tokens. They are floats, so that the whole tree can be differentiated.
    """

    vectors: NamedTensor
    rest: NamedTensor
    shares: NamedTensor
    ids: NamedTensor

    def mixed(self, logits: NamedTensor) -> NamedTensor:
        """The log-probabilities of the mixture, from the softmax's logits."""
        size = logits.shape["vocab"]

        def by_id(shares: jax.Array, ids: jax.Array) -> jax.Array:
            return jnp.zeros(size).at[ids.astype(jnp.int32)].add(jnp.exp(shares))

        added = lift(jnp.vectorize(by_id, signature="(m),(m)->(v)"), over=["memory_length"], out=["vocab"])
        with unsplit("vocab"):
            copied = constrain(added(self.shares, self.ids))
        some = copied > jnp.finfo(jnp.float32).tiny ** 0.5
        copied = where(some, lift(jnp.log)(where(some, copied, 1.0)), MASKED_LOGIT)
        own = lift(jax.nn.log_softmax, over=["vocab"])(logits) + self.rest
        return constrain(lift(jnp.logaddexp)(own, copied).transpose(*logits.names))


class Pointer(nnx.Module):
    """Lets a model copy: a language model from its context, and an encoder-decoder from its input.

    One more attention head reads the final states. What it gives a token is added to that token's
    probability, and what it gives a sentinel is left to the softmax (Merity et al. 2017). A token's key also
    has the query of the state before it, so the head starts out favouring what followed a similar context.

    Args:
        d_kv: the size of its queries and keys.
    """

    def __init__(self, d_model: int, *, d_kv: int = 64) -> None:
        require_positive(d_kv=d_kv)
        self.d_kv = d_kv
        model, keys = Shape(d_model=d_model), Shape(d_kv=d_kv)
        self.query, self.key = Linear(model, keys), Linear(model, keys)
        self.sentinel = weight(model, jax.nn.initializers.zeros)
        self.sentinel_bias = weight(Shape(), jax.nn.initializers.constant(_FIRST_SENTINEL))

    def __call__(self, hidden: NamedTensor, vectors: NamedTensor, context: Context) -> PointingStates:
        """From the decoder's final states, and the same as the softmax is to read them."""
        query = self.query(hidden)
        if context.memory is None:
            key, ids = self._own_keys(hidden, query, context)
            mask = context.mask
        else:
            key, ids = self._memory_keys(context.memory, context), cast(NamedTensor, context.memory.ids)
            mask = context.segment == context.memory.segment
        scores = einsum(query, key, over="d_kv", dtype=jnp.float32) * self.d_kv**-0.5
        scores = where(mask & (context.segment > 0), scores, MASKED_LOGIT).transpose(*scores.names)
        sentinel = (hidden * self.sentinel.read()).sum("d_model") + self.sentinel_bias.read()
        total = lift(jnp.logaddexp)(log_sum(scores), sentinel)
        ids = ids.astype(jnp.float32).broadcast_to(scores.shape)
        return PointingStates(vectors, sentinel - total, scores - total, ids)

    def _own_keys(
        self, hidden: NamedTensor, query: NamedTensor, context: Context
    ) -> tuple[NamedTensor, NamedTensor]:
        is_previous = (context.mask & (context.offset == -1)).astype(query.dtype)
        # A slot of the cache that is not in use may hold anything.
        queries = where(context.mask.any("length"), context.remember("query", query), 0)
        key = self.key(hidden) + einsum(is_previous, queries, over="memory_length")
        return context.remember("key", key), context.remember("ids", cast(NamedTensor, context.ids))

    def _memory_keys(self, memory: Memory, context: Context) -> NamedTensor:
        if context.mode == "step" and context.cache:
            return context.cache["key"]
        key, query = project(memory.states, self.key, self.query)
        previous = lift(lambda x: jnp.roll(x, 1, -1), over=["memory_length"])
        place = arange("memory_length", key.shape["memory_length"])
        key = key + where((previous(memory.segment) == memory.segment) & (place > 0), previous(query), 0)
        if context.cache is not None:
            context.cache["key"] = key
        return key


PointerFactory = Callable[[int], Pointer]
