"""JAX's flash attention, written in Pallas."""

import dataclasses
import importlib.util

import jax

from meshlm.kernels.attention import Options
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.pallas import TILE, pallas_kernel

# A block of queries and two each of keys and values then fit the 99 KB of shared memory of the smallest GPUs.
_BYTES_IN_BLOCK = 16384


def has_flash() -> bool:
    """JAX 0.12 no longer ships it."""
    return importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention") is not None


def flash(options: Options, *, interpret: bool) -> Kernel:
    from jax.experimental.pallas.ops.gpu.attention import BlockSizes, mha

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, groups: jax.Array, causal: bool
    ) -> jax.Array:
        size = min(TILE, _BYTES_IN_BLOCK // (query.shape[-1] * query.dtype.itemsize))
        blocks = dataclasses.replace(BlockSizes.get_default(), block_q=size, block_k=size)

        def one_of_each_group(query: jax.Array) -> jax.Array:
            return mha(query, key, value, groups, causal=causal, block_sizes=blocks, interpret=interpret)

        if query.shape[2] == key.shape[2]:
            return one_of_each_group(query)
        # The kernel takes one key head for each query head. Mapped, it reads the same keys for a whole group.
        grouped = query.reshape(*key.shape[:3], -1, query.shape[-1])
        return jax.vmap(one_of_each_group, 3, 3)(grouped).reshape(query.shape)

    return pallas_kernel(options, attend)
