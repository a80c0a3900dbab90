"""JAX's own attention kernels: splash attention for TPUs, and flash attention for GPUs.

On any other device they are interpreted, which is slow and gives the same results.
"""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.layers.kernels.operands import Operands, Options
from meshlm.mesh import NamedTensor, named, where

TILE = 128
"""Both kernels need lengths that are multiples of this."""

# A block of queries and two each of keys and values then fit the 99 KB of shared memory of the smallest GPUs.
_BYTES_IN_BLOCK = 16384


def splash(operands: Operands, options: Options) -> NamedTensor:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    names = ("batch", "heads", "length", "d_kv")
    arrays = [x.transpose(*names).array for x in operands[:3]]
    _, heads, length, _ = arrays[0].shape
    size = next(each for each in (options.block_size or 512, 256, TILE) if length % each == each % TILE == 0)
    blocks = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")

    def attend(groups: jax.Array, causal: bool) -> NamedTensor:
        reach = None if options.window is None else options.window - 1
        mask: Any = library.FullMask((length, length))
        if causal or reach is not None:
            mask = library.LocalMask((length, length), (reach, 0 if causal else reach), offset=0)
        kernel = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * heads),
            block_sizes=library.BlockSizes(**dict.fromkeys(blocks, size)),  # type: ignore[arg-type]
            attn_logits_soft_cap=options.score_cap,
            interpret=options.platform != "tpu",
        )
        return named(jax.vmap(kernel)(*arrays, library.SegmentIds(groups, groups)), *names)

    return _with_open_inputs(attend, operands, options)


def has_flash() -> bool:
    """JAX 0.12 no longer ships it."""
    return importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention") is not None


def flash(operands: Operands, options: Options) -> NamedTensor:
    from jax.experimental.pallas.ops.gpu.attention import BlockSizes, mha

    names = ("batch", "length", "heads", "d_kv")
    arrays = [x.transpose(*names).array for x in operands[:3]]
    size = min(TILE, _BYTES_IN_BLOCK // (arrays[0].shape[-1] * arrays[0].dtype.itemsize))
    blocks = dataclasses.replace(BlockSizes.get_default(), block_q=size, block_k=size)

    def attend(groups: jax.Array, causal: bool) -> NamedTensor:
        interpret = options.platform != "gpu"
        return named(mha(*arrays, groups, causal=causal, block_sizes=blocks, interpret=interpret), *names)

    return _with_open_inputs(attend, operands, options)


def _with_open_inputs(
    attend: Callable[[jax.Array, bool], NamedTensor], operands: Operands, options: Options
) -> NamedTensor:
    """The kernels' masks are fixed when they are compiled. So a prefix model's inputs get a pass of their
    own, which is not causal, and in which every target is in a group apart."""

    def ids(group: NamedTensor) -> jax.Array:
        return group.transpose("batch", "length").array.astype(jnp.int32)

    group, is_open = operands.queries.group, operands.queries.is_open
    attended = attend(ids(group), options.causal)
    if is_open is None:
        return attended
    return where(is_open, attend(ids(where(is_open, group, -1)), False), attended)
