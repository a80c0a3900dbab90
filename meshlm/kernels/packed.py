"""Weights that are laid out once for many products, in float32 or int8, and the product with them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

BLOCK = 256
"""For an int8 product, activations are quantized in blocks of this many."""


class Packed(NamedTuple):
    """A matrix [depth, columns] in panels of `width` columns, padded to whole panels and 4 rows.

    Attributes:
        values: float32 [panels, depth, width], or int8 [panels, depth / 4, 4 * width], interleaved by 4.
        scales: for int8, what each column is multiplied by.
        totals: for int8, [panels, blocks, width], the sum of each block of each column.
    """

    values: jax.Array
    scales: jax.Array | None = None
    totals: jax.Array | None = None

    @property
    def width(self) -> int:
        return self.values.shape[-1] // (1 if self.scales is None else 4)


def quantized(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., depth, columns] as int8, and a float32 scale for each column.

    The weights of rows 2i and 2i + 1 add up to at most 128 in size. Times activations of up to 255, their sum
    then fits the 16 bits in which a processor without VNNI takes it. That costs about a fifth of a bit.
    """
    padding = [(0, 0)] * (matrix.ndim - 2) + [(0, matrix.shape[-2] % 2), (0, 0)]
    pairs = jnp.pad(matrix, padding).reshape(*matrix.shape[:-2], -1, 2, matrix.shape[-1])
    first, second = pairs[..., 0, :], pairs[..., 1, :]
    scales = jnp.maximum(abs(first + second), jnp.maximum(abs(first), abs(second))).max(-2) / 127
    return jnp.round(matrix / jnp.where(scales > 0, scales, 1)[..., None, :]).astype(jnp.int8), scales


def pack(matrix: jax.Array, width: int, *, int8: bool) -> Packed:
    depth, columns = matrix.shape
    matrix = jnp.pad(matrix.astype(jnp.float32), [(0, -depth % 4), (0, -columns % width)])
    panels = matrix.reshape(len(matrix), -1, width).swapaxes(0, 1)
    if not int8:
        return Packed(panels)
    values, scales = quantized(panels)
    blocks = jnp.pad(values, [(0, 0), (0, -len(matrix) % BLOCK), (0, 0)]).reshape(
        len(values), -1, BLOCK, width
    )
    interleaved = values.reshape(len(values), -1, 4, width).swapaxes(2, 3).reshape(len(values), -1, 4 * width)
    return Packed(interleaved, scales.ravel(), blocks.sum(2, dtype=jnp.float32))


def unpack(packed: Packed, depth: int, columns: int) -> jax.Array:
    """The float32 matrix that `packed` stands for."""
    panels, width = packed.values, packed.width
    if packed.scales is not None:
        panels = panels.reshape(len(panels), -1, width, 4).swapaxes(2, 3).reshape(len(panels), -1, width)
        panels = panels * packed.scales.reshape(-1, 1, width)
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)[:depth, :columns]


def take_columns(packed: Packed, depth: int, columns: jax.Array) -> jax.Array:
    """[..., depth], for indices [...]. That is how a table that is packed for logits is looked up."""
    width = packed.width
    panel, lane, row = columns[..., None] // width, columns[..., None] % width, jnp.arange(depth)
    flat = packed.values.reshape(len(packed.values), -1)
    if packed.scales is None:
        return flat[panel, row * width + lane]
    return flat[panel, (row // 4 * width + lane) * 4 + row % 4] * packed.scales[columns[..., None]]


def reference(
    columns: int, relu: bool, x: jax.Array, bias: jax.Array | None, live: jax.Array | None, *packed: jax.Array
) -> jax.Array:
    """[..., columns] from x [..., depth], whose rows count as zeros unless they are `live`."""
    x = x.astype(jnp.float32) if live is None else jnp.where(live[..., None], x.astype(jnp.float32), 0)
    y = x @ unpack(Packed(*packed), x.shape[-1], columns)
    y = y if bias is None else y + bias
    return jax.nn.relu(y) if relu else y
