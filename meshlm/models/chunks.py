"""Computes with logits a chunk of tokens at a time, so that those of a whole batch never exist.

A chunk's gradients are taken as soon as its loss is, so nothing is computed twice. Each device adds up its
own gradient of the output weights, and devices exchange them once.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.kernels.kernel import Kernel, filled
from meshlm.layers.embedding import Readout
from meshlm.layers.pointer import PointingStates
from meshlm.mesh import NamedTensor, Shape, constrain, is_named
from meshlm.mesh.active import ACTIVE, active_layout, on_cpu, planning, ways
from meshlm.mesh.pieces import held_in_pieces

# Logits on a device. A CPU is fastest with what about fits its cache, and an accelerator with large products.
_LOGITS_ON_CPU, _LOGITS = 2**22, 2**26
_FEWEST_TOKENS = 512

States = NamedTensor | PointingStates
_Learned = tuple[States, Readout]
TokenLoss = Callable[[NamedTensor, Any], tuple[NamedTensor, Any]]
"""From logits and what else is given, each token's loss and a tree of other values [batch, length]."""


def sum_over_tokens(
    function: TokenLoss, states: States, readout: Readout, given: Any
) -> tuple[jax.Array, Any]:
    """The sum of the losses of `function(readout(states), given)`, and its other values.

    Args:
        function: treats each token alone, and takes every array that it needs from `given`. The last chunk
            may be filled up with zeros, which it must give no loss, as it does if it multiplies by a weight.
        given: a tree of named tensors, which get no gradient. Those with `length` are cut into chunks.
    """
    shape = (states.vectors if isinstance(states, PointingStates) else states).shape
    rows, length, vocab = shape["batch"], shape["length"], readout.rows
    budget = _LOGITS_ON_CPU if on_cpu() else _LOGITS
    at_once = readout.tokens_at_once or max(_FEWEST_TOKENS, budget * ways("vocab") // vocab)
    given = jax.lax.stop_gradient(given)
    if planning():
        with held_in_pieces((rows, length, vocab), at_once * vocab):
            return _total(function, (states, readout), given)
    chunks = _Chunks.of(rows, length, at_once)
    if chunks.count == 1:
        return _total(function, (states, readout), given)
    # A copy of the weights for each shard of the tokens is what keeps the sum of their gradients local.
    copies = Shape(
        (name, ways(name)) for name in ("batch", "length") if ways(name) > 1 and is_named(readout.kernel)
    )
    learned = _map(chunks.split, states), _map(lambda x: constrain(x.broadcast_to(copies)), readout)
    total, others = _chunked(function, learned, _map(chunks.split, given))
    return total, _map(chunks.join, others)


@dataclasses.dataclass(frozen=True)
class _Chunks:
    """A chunk has one entry of `shards` for each device, whose tokens run along `token`.

    `replicas` and `splits` are how many ways the layout splits `batch` and `length`.
    """

    rows: int
    length: int
    replicas: int
    splits: int
    count: int
    padding: int

    @classmethod
    def of(cls, rows: int, length: int, at_once: int) -> "_Chunks":
        replicas, splits = ways("batch"), ways("length")
        tokens = rows * length // (replicas * splits)
        fewest = -(-tokens // at_once)
        count = next((each for each in range(fewest, 2 * fewest) if tokens % each == 0), fewest)
        return cls(rows, length, replicas, splits, count, -tokens % count)

    @property
    def shards(self) -> Shape:
        """XLA on a CPU is fastest with one dimension of size 1 here. A second costs distillation 40%."""
        return (
            Shape(batch=self.replicas, length=self.splits) if self.splits > 1 else Shape(batch=self.replicas)
        )

    def split(self, x: NamedTensor) -> NamedTensor:
        if "length" not in x.names:
            return x
        rest, devices = x.shape.without("batch", "length"), (self.replicas, self.splits)
        array = x.transpose("batch", "length", *rest).array
        array = array.reshape(self.replicas, -1, self.splits, self.length // self.splits, *rest.sizes)
        array = array.swapaxes(1, 2).reshape(*devices, -1, *rest.sizes)
        array = jnp.pad(array, [(0, 0), (0, 0), (0, self.padding), *[(0, 0)] * len(rest)])
        array = jnp.moveaxis(array.reshape(*devices, self.count, -1, *rest.sizes), 2, 0)
        array = array.reshape(self.count, *self.shards.sizes, -1, *rest.sizes)
        return constrain(NamedTensor(array, ("chunk", *self.shards, "token", *rest)))

    def join(self, x: NamedTensor) -> NamedTensor:
        devices = (self.replicas, self.splits)
        array = x.transpose(*self.shards, "chunk", "token").array.reshape(*devices, -1)
        array = array[..., : array.shape[-1] - self.padding].reshape(*devices, -1, self.length // self.splits)
        return constrain(NamedTensor(array.swapaxes(1, 2).reshape(self.rows, -1), ("batch", "length")))


def _map(function: Callable[[NamedTensor], Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=is_named)


def _total(function: TokenLoss, learned: _Learned, given: Any) -> tuple[jax.Array, Any]:
    states, readout = learned
    losses, others = function(readout(states), given)
    return losses.sum().array, others


def _scan(body: Callable[[Any, Any], Any], start: Any, tree: Any) -> Any:
    """`lax.scan` over the `chunk` dimension of those tensors that have one."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_named)

    def step(carried: Any, arrays: list[Any]) -> Any:
        pairs = zip(leaves, arrays, strict=True)
        chunk = [x if array is None else NamedTensor(array, x.names[1:]) for x, array in pairs]
        return body(carried, jax.tree.unflatten(structure, chunk))

    carried, results = jax.lax.scan(step, start, [x.array if "chunk" in x.names else None for x in leaves])
    return carried, _map(lambda x: NamedTensor(x.array, ("chunk", *x.names)), results)


def _values(function: TokenLoss, learned: _Learned, given: Any) -> tuple[jax.Array, Any]:
    def add(total: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        more, others = jax.checkpoint(functools.partial(_total, function), prevent_cse=False)(*chunk)
        return total + more, others

    return _scan(add, jnp.zeros(()), (learned, given))


def _chunked(function: TokenLoss, learned: _Learned, given: Any) -> tuple[jax.Array, Any]:
    """`_values`, as a kernel whose forward pass takes the gradients of the total."""
    arrays, structure = jax.tree.flatten((learned, given))
    layout = active_layout()

    @contextlib.contextmanager
    def under_layout() -> Iterator[None]:
        """JAX may trace a pass later, when another layout is active."""
        with ACTIVE(layout):
            yield

    @under_layout()
    def values(*arrays: jax.Array) -> tuple[jax.Array, Any]:
        return _values(function, *jax.tree.unflatten(structure, arrays))

    @under_layout()
    def forward(*arrays: jax.Array) -> Any:
        def add(sums: Any, chunk: Any) -> Any:
            both = jax.value_and_grad(functools.partial(_total, function), has_aux=True)
            (total, others), (of_states, of_readout) = both(*chunk)
            return jax.tree.map(jnp.add, sums, (total, of_readout)), (others, of_states)

        learned, given = jax.tree.unflatten(structure, arrays)
        zeros = _map(constrain, jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), learned[1]))
        (total, of_readout), (others, of_states) = _scan(add, (jnp.zeros(()), zeros), (learned, given))
        return (total, others), jax.tree.leaves((of_states, of_readout))

    @under_layout()
    def backward(arrays: Sequence[jax.Array], gradients: list[jax.Array], cotangents: Any) -> list[jax.Array]:
        if not jax.tree.leaves(cotangents[1]):
            return [cotangents[0] * x for x in gradients]
        # An objective has built a loss of its own on the other values, which takes a second pass.
        learned, given = jax.tree.unflatten(structure, arrays)
        results, pull_back = jax.vjp(lambda learned: _values(function, learned, given), learned)
        return jax.tree.leaves(pull_back(filled(results, cotangents)))

    return Kernel(values, forward, backward, values)(*arrays)
