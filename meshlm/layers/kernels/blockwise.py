"""Attention a block of pairs at a time, in plain JAX, by the method of FlashAttention (Dao et al. 2022).

A loop visits only the blocks in which some query may see some key, and keeps a running softmax. The backward
pass computes the scores again. Keys that are split over devices go round a ring (Liu et al. 2023).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshlm.layers.kernels.operands import Operands, Options, Side
from meshlm.layers.norms import soft_capped
from meshlm.layers.randomness import dropout_by_counter
from meshlm.mesh import NamedTensor, einsum, is_named, lift, take, where
from meshlm.mesh.active import no_layout

HIDDEN = -1e30
"""The score of a pair that is masked. It is finite so that differences stay finite."""

_exp, _maximum = lift(jnp.exp), lift(jnp.maximum)


class _Queries(NamedTuple):
    query: NamedTensor
    side: Side


class _Keys(NamedTuple):
    key: NamedTensor
    value: NamedTensor
    side: Side


def blockwise(operands: Operands, options: Options) -> NamedTensor:
    """[batch, heads, length, d_kv]. A query that sees no key gets zeros."""
    size = options.block_size or (128 if options.platform == "cpu" else 512)
    keys = _Keys(operands.key, operands.value, operands.keys)
    if "length" in operands.key.names:
        keys = _map(lambda x: x.rename(length="memory_length"), keys)
    queries = _in_blocks(_Queries(operands.query, operands.queries), "length", size)
    blocks = _attend(options, queries, _in_blocks(keys, "memory_length", size), operands.bias)
    array = blocks.transpose("batch", "heads", "block", "length", "d_kv").array
    array = array.reshape(*array.shape[:2], -1, array.shape[-1])[:, :, : operands.query.shape["length"]]
    return NamedTensor(array, ("batch", "heads", "length", "d_kv"))


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=is_named)


def _in_blocks(tokens: Any, along: str, size: int) -> Any:
    """Adds a leading dimension `block`. The places that fill up the last block are -1."""
    length = tokens.side.place.shape[along]
    size = min(size, length)

    def split(x: NamedTensor) -> NamedTensor:
        axis, fill = x.shape.axis(along), -1 if x is tokens.side.place else 0
        padding = [(0, -length % size if name == along else 0) for name in x.names]
        array = jnp.pad(x.array, padding, constant_values=fill)
        array = array.reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :])
        return NamedTensor(jnp.moveaxis(array, axis, 0), ("block", *x.names))

    return _map(split, tokens)


def _block(tree: Any, index: jax.Array) -> Any:
    return _map(
        lambda x: NamedTensor(jax.lax.dynamic_index_in_dim(x.array, index, 0, False), x.names[1:]), tree
    )


def _with_block(tree: Any, index: jax.Array, new: Any) -> Any:
    def update(x: NamedTensor, block: NamedTensor) -> NamedTensor:
        array = block.transpose(*x.names[1:]).array
        return NamedTensor(jax.lax.dynamic_update_index_in_dim(x.array, array, index, 0), x.names)

    return _map(update, tree, new)


def _added(tree: Any, index: jax.Array, more: Any) -> Any:
    return _with_block(tree, index, _map(lambda old, new: old + new, _block(tree, index), more))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), tree)


def _scores(options: Options, queries: _Queries, keys: _Keys, bias: NamedTensor | None) -> NamedTensor:
    offset = keys.side.place - queries.side.place
    visible = (queries.side.group == keys.side.group) & (keys.side.place >= 0)
    if options.causal:
        visible &= offset <= 0 if keys.side.is_open is None else (offset <= 0) | keys.side.is_open
    if options.window is not None:
        visible &= abs(offset) < options.window
    scores = soft_capped(einsum(queries.query, keys.key, over="d_kv", dtype=jnp.float32), options.score_cap)
    if bias is not None:
        reach = bias.shape["offset"] // 2
        scores += take(bias, "offset", lift(jnp.clip)(offset, -reach, reach) + reach)
    return where(visible, scores, HIDDEN)


def _weighted_values(options: Options, weights: NamedTensor, queries: _Queries, keys: _Keys) -> NamedTensor:
    if queries.side.counter is not None and keys.side.counter is not None:
        weights = dropout_by_counter(weights, queries.side.counter + keys.side.counter, options.dropout_rate)
    return einsum(weights.astype(keys.value.dtype), keys.value, over="memory_length", dtype=jnp.float32)


def visited_blocks(options: Options, queries: Side, keys: Side) -> NamedTensor:
    """[block, key_block], false where the ranges of groups and places show that every pair is masked."""
    keys = _map(lambda x: x.rename(block="key_block"), keys)

    def extent(x: NamedTensor, side: Side, along: str) -> tuple[NamedTensor, NamedTensor]:
        real, limits = side.place >= 0, jnp.iinfo(x.dtype)
        return where(real, x, limits.max).min(along), where(real, x, limits.min).max(along)

    (low, high), (first, last) = (extent(x, queries, "length") for x in queries[:2])
    (key_low, key_high), (key_first, key_last) = (extent(x, keys, "memory_length") for x in keys[:2])
    needed = (key_low <= high) & (low <= key_high)
    if options.causal:
        earlier = key_first <= last
        needed &= earlier if keys.is_open is None else earlier | keys.is_open.any("memory_length")
    if options.window is not None:
        needed &= (key_first - last < options.window) & (first - key_last < options.window)
    return needed.any("batch").transpose("block", "key_block")


def _visit(
    options: Options, queries: _Queries, keys: _Keys, step: Callable[..., Any], staying: Any, travelling: Any
) -> tuple[Any, Any]:
    """Folds `step(i, j, key block j, staying, travelling)` over the blocks. The last moves with the keys."""

    def local(keys: _Keys, *state: Any) -> Any:
        needed = visited_blocks(options, queries.side, keys.side).array
        rows, columns = jnp.nonzero(needed, size=needed.size)
        return jax.lax.fori_loop(
            0,
            needed.sum(),
            lambda n, state: step(rows[n], columns[n], _block(keys, columns[n]), *state),
            state,
        )

    if options.ring is None:
        return local(keys, staying, travelling)
    devices = jax.lax.axis_size(options.ring)
    send = functools.partial(
        jax.lax.ppermute, axis_name=options.ring, perm=[(i, (i + 1) % devices) for i in range(devices)]
    )

    def turn(_: Any, state: Any) -> Any:
        staying, travelling = local(*state)
        return send(state[0]), staying, send(travelling)

    staying, travelling = local(*jax.lax.fori_loop(1, devices, turn, (keys, staying, travelling)))
    return staying, send(travelling)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, queries: _Queries, keys: _Keys, bias: NamedTensor | None) -> NamedTensor:
    return _forward(options, queries, keys, bias)[0]


# JAX traces these two later, when the layout of the whole mesh is active again.
@no_layout()
def _forward(options: Options, queries: _Queries, keys: _Keys, bias: NamedTensor | None) -> Any:
    def step(i: jax.Array, j: jax.Array, key_block: _Keys, state: Any, nothing: None) -> Any:
        query_block, (output, top, total) = _block((queries, state), i)
        scores = _scores(options, query_block, key_block, bias)
        new_top = _maximum(top, scores.max("memory_length"))
        weights, fade = _exp(scores - new_top), _exp(top - new_top)
        output = output * fade + _weighted_values(options, weights, query_block, key_block)
        return _with_block(state, i, (output, new_top, total * fade + weights.sum("memory_length"))), None

    by_query = _zeros(queries.query.select(d_kv=0))
    # Starting well above HIDDEN, the maximum gives masked pairs no weight even before a visible one is met.
    start = (by_query * _zeros(keys.value.select(block=0, memory_length=0)), by_query + HIDDEN / 2, by_query)
    start = (start[0].transpose(*by_query.names, "d_kv"), *start[1:])
    (output, top, total), _ = _visit(options, queries, keys, step, start, None)
    total = where(total > 0, total, 1.0)
    output = (output / total).astype(queries.query.dtype)
    return output, (queries, keys, bias, output, top + lift(jnp.log)(total))


@no_layout()
def _backward(options: Options, saved: Any, cotangent: NamedTensor) -> Any:
    queries, keys, bias, output, log_total = saved
    # What the softmax's denominator passes back to each of a query's probabilities.
    correction = -(cotangent.astype(jnp.float32) * output).sum("d_kv")

    def step(i: jax.Array, j: jax.Array, key_block: _Keys, staying: Any, of_keys: Any) -> Any:
        query_block, normalizer, given = _block((queries, log_total, (cotangent, correction)), i)

        def share(query: NamedTensor, bias: Any, key: NamedTensor, value: NamedTensor) -> Any:
            sides = query_block._replace(query=query), key_block._replace(key=key, value=value)
            probabilities = _exp(_scores(options, *sides, bias) - normalizer)
            parts = _weighted_values(options, probabilities, *sides), probabilities.sum("memory_length")
            return _map(lambda x, like: x.transpose(*like.names).astype(like.dtype), parts, given)

        of_query, of_bias, *of_block = jax.vjp(share, query_block.query, bias, *key_block[:2])[1](given)
        staying = _added(staying[0], i, of_query), jax.tree.map(jnp.add, staying[1], of_bias)
        return staying, _added(of_keys, j, tuple(of_block))

    inputs = ((queries.query, bias), (keys.key, keys.value))
    gradients = _visit(options, queries, keys, step, *_zeros(inputs))
    (of_query, of_bias), of_keys = jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, inputs)
    return _Queries(of_query, None), _Keys(*of_keys, None), of_bias  # type: ignore[arg-type, call-arg]


_attend.defvjp(_forward, _backward)
