"""Recurrent layers. They read left to right, also in an encoder, and each example starts from zeros."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.layers.context import Context
from meshlm.layers.linear import Linear
from meshlm.layers.weights import fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, constrain, einsum, full, is_named, lift, unstack, where

Cell = Callable[[NamedTensor, NamedTensor], tuple[NamedTensor, NamedTensor]]
"""From the state and one token's input, to the next state and that token's output."""


def recur(cell: Cell, x: NamedTensor, state_shape: Shape, context: Context) -> NamedTensor:
    """Runs a cell along `length`, in a full pass or in cached decoding, and returns its outputs.

    The state is float32, and has `batch` besides `state_shape`. It is zero at the first token of each
    example. A layer may call this once for each `context.within(name)`.
    """

    def step(state: NamedTensor, token: tuple[NamedTensor, NamedTensor]) -> tuple[NamedTensor, NamedTensor]:
        new, output = cell(where(token[1] == 0, 0, state), token[0])
        return constrain(new.transpose(*state.names).astype(state.dtype)), output

    if context.cache is not None and context.mode == "step":
        # Here `length` runs over hypotheses, each with a state of its own.
        context.cache["state"], output = step(context.cache["state"], (x, context.position))
        return output

    def sliced(tensor: NamedTensor) -> NamedTensor:
        rest = tensor.shape.without("length").names
        return NamedTensor(tensor.transpose("length", *rest).array, rest)

    zeros = full(Shape(batch=x.shape["batch"]) | state_shape, 0, jnp.float32)
    tokens: Any = jax.tree.map(sliced, (x, context.position), is_leaf=is_named)
    state, outputs = jax.lax.scan(step, zeros, tokens)
    if context.cache is not None:
        context.cache["state"] = state.broadcast_to(Shape(length=1))
    return constrain(NamedTensor(outputs.array, ("length", *outputs.names)))


class _Recurrent(nnx.Module):
    """Weights start uniform in ±sqrt(3 / fan-in), and biases at zero. The state is as wide as `d_model`."""

    def __init__(self, d_model: int, gates: Shape, *, project_inputs: bool) -> None:
        model, units = Shape(d_model=d_model), gates | Shape(units=d_model)
        initializer = fan_in_uniform(d_model)
        self.input = Linear(model, units, initializer=initializer) if project_inputs else None
        self.kernel = weight(model | units, initializer)
        self.bias = weight(units, jax.nn.initializers.zeros)

    def _drive(self, x: NamedTensor) -> tuple[NamedTensor, Callable[[NamedTensor], NamedTensor]]:
        """What the inputs add to the units, for all tokens at once, and the same for one hidden state."""
        drive = x.rename(d_model="units") if self.input is None else self.input(x)
        kernel = self.kernel.read(x.dtype)
        return drive + self.bias.read(), lambda hidden: einsum(
            hidden.astype(x.dtype), kernel, over="d_model", dtype=jnp.float32
        )


class RNN(_Recurrent):
    """hidden = tanh(x W + hidden U + b).

    Args:
        project_inputs: without it there is no W. Right after the embedding, that is an RNN on one-hot input.
    """

    def __init__(self, d_model: int, *, project_inputs: bool = True) -> None:
        super().__init__(d_model, Shape(), project_inputs=project_inputs)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        drive, feedback = self._drive(x)

        def cell(hidden: NamedTensor, drive: NamedTensor) -> tuple[NamedTensor, NamedTensor]:
            hidden = lift(jnp.tanh)(drive + feedback(hidden)).rename(units="d_model")
            return hidden, hidden

        return recur(cell, drive, Shape(d_model=x.shape["d_model"]), context).astype(x.dtype)


class LSTM(_Recurrent):
    """Long short-term memory. `gates` runs over input, forget, candidate and output."""

    def __init__(self, d_model: int) -> None:
        super().__init__(d_model, Shape(gates=4), project_inputs=True)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        drive, feedback = self._drive(x)
        sigmoid, tanh = lift(jax.nn.sigmoid), lift(jnp.tanh)

        def cell(state: NamedTensor, drive: NamedTensor) -> tuple[NamedTensor, NamedTensor]:
            memory, hidden = unstack(state, "part")
            units = (drive + feedback(hidden)).rename(units="d_model")
            write, keep, candidate, read = unstack(units, "gates")
            memory = sigmoid(keep) * memory + sigmoid(write) * tanh(candidate)
            hidden = sigmoid(read) * tanh(memory)
            return lift(lambda *parts: jnp.stack(parts, -1), out=["part"])(memory, hidden), hidden

        return recur(cell, drive, Shape(part=2, d_model=x.shape["d_model"]), context).astype(x.dtype)
