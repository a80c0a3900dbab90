"""What JAX's own attention kernels for GPUs and TPUs have in common.

On any other device they are interpreted, which is slow and gives the same results.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.kernels.attention import Operands, Options, plain
from meshlm.kernels.kernel import Kernel

TILE = 128
"""Both kernels need lengths that are multiples of this."""

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, bool], jax.Array]
"""From scaled queries, keys, values, int32 groups and whether the mask is causal. It has its own gradient."""


def pallas_kernel(options: Options, attend: Attend) -> Kernel:
    """The kernels' masks are fixed when they are compiled. So a prefix model's inputs get a pass of their
    own, which is not causal, and in which every target is in a group apart."""

    def value(*operands: Any) -> jax.Array:
        x = Operands(*operands)
        arrays, group = (x.query * options.scale, x.key, x.value), x.query_group.astype(jnp.int32)
        attended = attend(*arrays, group, options.causal)
        if x.is_open is None:
            return attended
        return jnp.where(
            x.is_open[..., None, None], attend(*arrays, jnp.where(x.is_open, group, -1), False), attended
        )

    return Kernel(plain(options).reference, value=value, per_device=True)
