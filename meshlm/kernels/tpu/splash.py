"""JAX's splash attention."""

from typing import Any

import jax

from meshlm.kernels.attention import Options
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.pallas import TILE, pallas_kernel

_BLOCKS = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")


def splash(options: Options, *, interpret: bool) -> Kernel:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, groups: jax.Array, causal: bool
    ) -> jax.Array:
        _, length, heads, _ = query.shape
        size = next(
            each for each in (options.block_size or 512, 256, TILE) if length % each == each % TILE == 0
        )
        reach = None if options.window is None else options.window - 1
        mask: Any = library.FullMask((length, length))
        if causal or reach is not None:
            mask = library.LocalMask((length, length), (reach, 0 if causal else reach), offset=0)
        kernel = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * heads),
            block_sizes=library.BlockSizes(**dict.fromkeys(_BLOCKS, size)),  # type: ignore[arg-type]
            attn_logits_soft_cap=options.score_cap,
            interpret=interpret,
        )
        by_head = (x.swapaxes(1, 2) for x in (query, key, value))
        return jax.vmap(kernel)(*by_head, library.SegmentIds(groups, groups)).swapaxes(1, 2)

    return pallas_kernel(options, attend)
