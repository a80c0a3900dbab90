"""Native attention: flash attention over whole rows, and a decoding step under any mask."""

from typing import Any

import jax
import jax.numpy as jnp

from meshlm.kernels.attention import Operands, Options, plain
from meshlm.kernels.cpu.library import call, flags
from meshlm.kernels.cpu.products import column_sums
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.ring import flash_kernel

_SPARE = 64  # The kernel reads and writes the bias a whole vector at a time.


def rows(options: Options) -> Kernel:
    return flash_kernel(options, _forward, _backward)


def step(options: Options) -> Kernel:
    def forward(*operands: Any) -> tuple[jax.Array, None]:
        x = Operands(*operands)
        shape = (*x.query.shape[:-1], x.value.shape[-1])
        [output] = call(
            "attention_step",
            [shape],
            *x[:3],
            flags(x.mask),
            x.pair_bias,
            scale=options.scale,
            score_cap=options.score_cap,
        )
        return output.astype(x.query.dtype), None

    return Kernel(plain(options).reference, forward, per_device=True)


def _call(name: str, shapes: Any, options: Options, x: Operands, *more: jax.Array) -> Any:
    return call(
        name,
        shapes,
        *x[:3],
        x.query_group.astype(jnp.int32),
        x.key_group.astype(jnp.int32),
        jnp.stack([x.query_place[0], x.key_place[0]]).astype(jnp.int32),
        flags(x.is_open),
        x.query_counter,
        x.key_counter,
        None if x.offset_bias is None else jnp.pad(x.offset_bias[:, ::-1], [(0, 0), (0, _SPARE)]),
        *more,
        causal=options.causal,
        window=min(options.window or 0, 2**31 - 1),
        scale=options.scale,
        score_cap=options.score_cap,
        dropout_rate=options.dropout_rate,
    )


def _forward(options: Options, x: Operands) -> tuple[jax.Array, jax.Array]:
    shapes = [(*x.query.shape[:-1], size) for size in (x.value.shape[-1], 1)]
    return tuple(_call("attention_forward", shapes, options, x))


def _backward(options: Options, x: Operands, *more: jax.Array) -> list[Any]:
    batch, _, heads, _ = x.query.shape
    offsets = 0 if x.offset_bias is None else x.offset_bias.shape[1] + _SPARE
    shapes = [*(each.shape for each in x[:3]), (batch, heads, offsets)]
    *gradients, of_bias = _call("attention_backward", shapes, options, x, *more)
    return [*gradients, column_sums(of_bias, None, 2)[1][:, :-_SPARE][:, ::-1] if offsets else None]
