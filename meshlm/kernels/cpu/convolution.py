"""The native short convolution."""

from collections.abc import Sequence
from typing import Any

import jax

from meshlm.kernels import convolution
from meshlm.kernels.cpu.library import call, flags
from meshlm.kernels.cpu.products import column_sums
from meshlm.kernels.kernel import Kernel


def _flat(x: jax.Array, taps: jax.Array, starts: jax.Array) -> list[Any]:
    return [x.reshape(*starts.shape, -1), taps, flags(starts)]


def _forward(*operands: jax.Array) -> tuple[jax.Array, None]:
    return call("convolution_forward", [operands[0].shape], *_flat(*operands))[0], None


def _backward(operands: Sequence[Any], saved: None, cotangent: jax.Array) -> list[jax.Array]:
    x, taps, _ = operands
    of_x, parts = call("convolution_backward", [x.shape, (len(x), *taps.shape)], *_flat(*operands), cotangent)
    return [of_x, column_sums(parts, None, taps.ndim)[1]]


CONVOLUTION = Kernel(convolution.reference, _forward, _backward, per_device=True)
