"""Runs a model a token at a time with a key/value cache, under any search.

Each row of a batch is at a step of its own, so that a new line can take the place of one that has finished.
During beam search, the `length` dimension indexes beams. Each step appends one slot to the row's cache for
each beam, and a mask says which slots are whose ancestors. So beams share the prompt's and the encoder's
keys, and the cache is never reordered.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshlm.decoding.search import Hypotheses, Search
from meshlm.features import Features
from meshlm.layers import Context, Memory, Randomness
from meshlm.mesh import (
    NamedTensor,
    Shape,
    arange,
    constrain,
    full,
    is_named,
    lift,
    named,
    take,
    unsplit,
    where,
)
from meshlm.mesh.active import backend
from meshlm.mesh.gathering import stationary_weights
from meshlm.models import Model


class Generation(NamedTuple):
    """Decoding in progress. Every array has a `batch` dimension, which comes first where it has no name.

    Attributes:
        step: how many tokens have been picked.
        search: the search's state.
        ids, parents: [batch, length], the tokens picked last and the beams that they extend.
        start: the position at which the decoder reads the first new token.
        columns: [batch] each, the values that every new token has.
        prompt: how many slots the prompt takes up, with the padding before it.
        visible: [batch, length, cache_slot], the slots that belong to each beam.
    """

    step: NamedTensor
    search: Any
    ids: NamedTensor
    parents: NamedTensor
    start: NamedTensor
    columns: dict[str, NamedTensor]
    prompt: NamedTensor
    visible: NamedTensor
    cache: dict[str, Any]
    memory: Memory | None

    @property
    def free_slot(self) -> NamedTensor:
        return self.prompt + (self.step - 1) * self.ids.shape["length"]

    @property
    def is_full(self) -> jax.Array:
        """Whether some row needs a slot that the cache does not have."""
        beyond = self.free_slot + self.ids.shape["length"] > self.visible.shape["cache_slot"]
        return (beyond.array & ~self.search.done).any()


def prefill(
    model: Model, search: Search, features: Features, limit: jax.Array, randomness: Randomness
) -> Generation:
    """Reads the prompts and picks the first token.

    Args:
        features: one example a row. `targets` holds any forced tokens, then one placeholder for the first
            new token.
        limit: [batch], the most new tokens for each row.
        randomness: a key for each row.
    """
    with unsplit("length"):
        labels, memory = model.condition(features, None)
        padding_first = lift(lambda real: jnp.argsort(real, stable=True), over=["length"])(labels.segment > 0)
        tokens = labels.reordered(padding_first).shifted(model.start_id)
        cache: dict[str, Any] = {}
        states, readout = _output(model, tokens.ids, model.context(tokens, memory, cache=cache))
        rows = Shape(batch=len(limit))
        beams = rows | Shape(length=search.width)
        last = jax.tree.map(lambda x: x.select(length=-1), states, is_leaf=is_named)
        logits = readout(last).broadcast_to(beams)
        # The last label is the placeholder.
        prompt = where(
            (labels.segment > 0) & (labels.position < labels.position.max("length")), labels.ids, -1
        )
        read = (prompt == arange("vocab", logits.shape["vocab"])).any("length").transpose("batch", "vocab")
        started = search.start(limit, randomness, read.array)
        state, ids, parents = _extend(search, started, logits, full(rows, 0, jnp.int32))
        visible = (tokens.segment > 0).rename(length="cache_slot").broadcast_to(beams)
        visible, cache = _follow((visible, cache), full(beams, 0))
        return Generation(
            step=full(rows, 1, jnp.int32),
            search=state,
            ids=ids,
            parents=parents,
            start=tokens.position.select(length=-1) + 1,
            columns={name: x.select(length=-1) for name, x in tokens.columns.items()},
            prompt=full(rows, tokens.ids.shape["length"], jnp.int32),
            visible=visible,
            cache=cache,
            memory=memory,
        )


def padded(generation: Generation, **sizes: int) -> Generation:
    """With zeros after what it has, up to these sizes of `cache_slot` and `memory_length`."""

    def pad(x: NamedTensor) -> NamedTensor:
        padding = [(0, sizes.get(name, size) - size) for name, size in x.shape.items()]
        return NamedTensor(jnp.pad(x.array, padding), x.names)

    return _map(pad, generation)


def empty_rows(like: Generation, **sizes: int) -> Generation:
    """Rows that are all done, with these sizes of `batch`, `cache_slot` and `memory_length`."""

    def zeros(x: NamedTensor) -> NamedTensor:
        return full(Shape((name, sizes.get(name, size)) for name, size in x.shape.items()), 0, x.dtype)

    empty = _map(zeros, like)
    return empty._replace(step=empty.step + 1, search=empty.search._replace(done=~empty.search.done))


def with_rows(generation: Generation, new: Generation, places: jax.Array) -> Generation:
    """Puts each new row at its place, or nowhere if that is past the end.

    The native kernels never read a masked slot, so for them the old row's keys and values need no erasing.
    """
    memory_length = generation.memory.segment.shape["memory_length"] if generation.memory else 0

    def put(old: NamedTensor, rows: NamedTensor) -> NamedTensor:
        if "batch" not in old.names:
            return rows
        index = tuple(places if name == "batch" else slice(size) for name, size in rows.shape.items())
        return NamedTensor(old.array.at[index].set(rows.array, mode="drop"), old.names)

    whole = padded(new, cache_slot=generation.visible.shape["cache_slot"], memory_length=memory_length)
    return _map(put, generation, whole._replace(cache=new.cache) if backend().native else whole)


def advance(
    model: Model, search: Search, generation: Generation, live_rows: Any = 0, steps: int | None = None
) -> Generation:
    """Goes on until at most `live_rows` rows are not done, the cache is full, or it has taken `steps`."""
    width, slots = search.width, generation.visible.shape["cache_slot"]

    def one_step(old: Generation) -> Generation:
        live = named(~old.search.done, "batch").astype(jnp.int32)
        visible, cache = (
            (old.visible, old.cache) if width == 1 else _follow((old.visible, old.cache), old.parents)
        )
        visible = visible | (arange("cache_slot", slots) == old.free_slot + arange("length", width))
        position = old.start + (old.step - 1)
        if (max_length := model.decoder.positions.max_length) is not None:
            position = lift(jnp.minimum)(position, max_length - 1)  # Rows that are done run on.
        after_prompt = arange("memory_length", slots) - old.prompt
        offset = where(after_prompt < 0, after_prompt, after_prompt // width) - (old.step - 1)
        context = Context(
            segment=live.broadcast_to(old.ids.shape),
            position=position.broadcast_to(old.ids.shape),
            mask=visible.rename(cache_slot="memory_length"),
            offset=offset.broadcast_to(old.ids.shape),
            mode="step",
            memory=old.memory,
            columns=old.columns,
            cache=jax.tree.map(lambda x: x, cache),  # Layers write to its dictionaries.
            slot=old.free_slot.array,
            path="decoder",
        )
        with stationary_weights() if model.decodes_in_shards else contextlib.nullcontext():
            states, readout = _output(model, old.ids, context)
            logits = readout(states)
        # The loop needs the same order of dimensions at every step, which a layer need not care about.
        cache = jax.tree.map(
            lambda new, was: new.transpose(*was.names), context.cache, old.cache, is_leaf=is_named
        )
        state, ids, parents = _extend(search, old.search, logits, old.step)
        return old._replace(
            step=old.step + live, search=state, ids=ids, parents=parents, visible=visible, cache=cache
        )

    def goes_on(carried: tuple[Any, Generation]) -> jax.Array:
        count, now = carried  # The count's bound is what FLOPs are reckoned by.
        return (
            (count < (steps + 1 if steps else search.max_steps))
            & ((~now.search.done).sum() > live_rows)
            & ~now.is_full
        )

    with unsplit("length"):
        _, last = jax.lax.while_loop(goes_on, lambda x: (x[0] + 1, one_step(x[1])), (1, generation))
    return last


def generate(
    model: Model, search: Search, features: Features, limit: jax.Array, randomness: Randomness
) -> Hypotheses:
    """All of decoding in one piece, for use inside a compiled function."""
    begun = prefill(model, search, features, limit, randomness)
    slots = begun.visible.shape["cache_slot"] + max(1, search.max_steps - 1) * search.width
    return search.result(advance(model, search, padded(begun, cache_slot=slots)).search)


def _output(model: Model, ids: NamedTensor, context: Context) -> Any:
    return model.output(model.decode(ids, context), ids, context)


def _extend(
    search: Search, state: Any, logits: NamedTensor, step: NamedTensor
) -> tuple[Any, NamedTensor, NamedTensor]:
    state, ids, parents = search.extend(state, logits.transpose("batch", "length", "vocab").array, step.array)
    return state, named(ids, "batch", "length"), named(parents, "batch", "length")


def _follow(tree: Any, parents: NamedTensor) -> Any:
    """Gives each beam its parent's share of whatever is kept for each beam."""

    def follow(x: NamedTensor) -> NamedTensor:
        return take(x, "length", parents).transpose(*x.names) if "length" in x.names else x

    return jax.tree.map(follow, tree, is_leaf=is_named)


def _map(function: Callable[..., NamedTensor], *generations: Generation) -> Generation:
    """Applies a function of named tensors to every array, and lays out the results."""

    def apply(*leaves: Any) -> Any:
        if is_named(leaves[0]):
            return constrain(function(*leaves))
        names = ("batch", *map(str, range(1, leaves[0].ndim)))
        return constrain(function(*(NamedTensor(x, names) for x in leaves))).array

    with unsplit("length"):
        return jax.tree.map(apply, *generations, is_leaf=is_named)
