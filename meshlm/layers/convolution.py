"""Short causal convolutions, with a filter for each channel."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from meshlm.errors import require_positive
from meshlm.layers.context import Context
from meshlm.layers.recurrent import Chunk, recur
from meshlm.layers.weights import fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, constrain, unstack, where
from meshlm.mesh.active import backend
from meshlm.mesh.manual import run_kernel


class ShortConvolution(nnx.Module):
    """Mixes each channel over a token and those just before it in its example. Tap 0 is the token's own."""

    def __init__(self, channels: Shape, size: int) -> None:
        self.channels, self.size = channels, size
        self.taps = weight(Shape(taps=size) | channels, fan_in_uniform(size))

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        if context.mode == "rows":
            names = ("batch", "length", *self.channels)
            starts = context.starts().broadcast_to(context.segment.shape).transpose("batch", "length")
            operands = x.transpose(*names), self.taps.read(), starts
            return constrain(run_kernel(backend().convolution(x.array), operands, names, whole=["length"]))
        taps = unstack(self.taps.read(), "taps")

        def mixed(delayed: list[NamedTensor]) -> Any:
            return sum(each * tap for each, tap in zip(delayed, taps, strict=True))

        def one_token(state: list[NamedTensor], given: Any) -> Any:
            delayed = [given[0], *state]
            return delayed[:-1], mixed(delayed)

        def prefill(state: Any, given: Any, chunk: Chunk) -> Any:
            delayed, starts = [given[0]], given[1]
            for _ in range(self.size - 1):
                last = delayed[-1]
                shifted = NamedTensor(jnp.roll(last.array, 1, last.shape.axis("length")), last.names)
                delayed.append(where(starts, 0.0, shifted))
            return [each.select(length=-1) for each in delayed[:-1]], mixed(delayed)

        given = x.astype(jnp.float32), context.starts()
        return recur(one_token, given, [self.channels] * (self.size - 1), context, chunked=prefill)


class Convolution(ShortConvolution):
    """Adds to each channel a mixture of its values at the last few tokens (Allen-Zhu 2025).

    It gives a model n-grams without waiting for attention to learn them. It reads left to right, also in
    an encoder.

    Args:
        size: the tokens that are mixed, its own included.
    """

    def __init__(self, d_model: int, *, size: int = 4) -> None:
        require_positive(size=size)
        super().__init__(Shape(d_model=d_model), size)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        return (x + super().__call__(x, context)).astype(x.dtype)
