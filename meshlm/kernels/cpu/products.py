"""Native products."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshlm.kernels import packed
from meshlm.kernels.cpu.library import call, flags
from meshlm.kernels.grouped import Implementation
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.product import Labels, Product, kernel_of, reordered


def product(spec: Product, *, rounds: bool = False) -> Kernel:
    """With `rounds`, float32 operands are rounded to bfloat16 on a processor that is faster for it."""
    multiply = functools.partial(_multiply, rounds=rounds)
    return kernel_of(spec, multiply, multiply, column_sums, per_device=True)


def _multiply(
    spec: Product, left: jax.Array, right: jax.Array, bias: jax.Array | None = None, *, rounds: bool
) -> jax.Array:
    """Views the operands as batches of matrices. One is copied only if its axes are in neither order."""
    sizes = dict(zip(spec.left + spec.right, left.shape + right.shape, strict=True))

    def last(labels: Labels) -> str | None:
        return next((label for label in reversed(labels) if sizes[label] > 1), None)

    def size(labels: Labels) -> int:
        return math.prod(sizes[label] for label in labels)

    if bias is None and last(spec.result) in spec.own(spec.left):
        spec, left, right = spec.swapped(), right, left
    batch, rows, columns = spec.matched, spec.own(spec.left), spec.own(spec.right)
    depth = (spec if left.size >= right.size else spec.swapped()).summed
    left_transposed, right_transposed = last(spec.left) in rows, last(spec.right) in depth

    def matrices(x: jax.Array, labels: Labels, first: Labels, second: Labels, transposed: bool) -> jax.Array:
        first, second = (second, first) if transposed else (first, second)
        return reordered(x, labels, batch + first + second).reshape(size(batch), size(first), size(second))

    [result] = call(
        "product",
        [(size(batch), size(rows), size(columns))],
        matrices(left, spec.left, rows, depth, left_transposed),
        matrices(right, spec.right, depth, columns, right_transposed),
        bias,
        left_transposed=left_transposed,
        right_transposed=right_transposed,
        relu=spec.relu,
        narrow=rounds or left.dtype == right.dtype == jnp.bfloat16,
    )
    labels = batch + rows + columns
    return reordered(result.reshape([sizes[label] for label in labels]), labels, spec.result)


def _by_row(x: Any, matrices: Any, sizes: jax.Array, dtype: DTypeLike, transposed: bool) -> jax.Array:
    shape = (len(x), matrices.shape[1 if transposed else 2])
    operands = (x.astype(jnp.float32), matrices.astype(jnp.float32), sizes.astype(jnp.int32))
    return call("grouped_by_row", [shape], *operands, transposed=transposed)[0].astype(dtype)


def _by_group(x: jax.Array, other: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    shape = (len(sizes), x.shape[1], other.shape[1])
    return call("grouped_by_group", [shape], x, other, sizes.astype(jnp.int32))[0].astype(dtype)


GROUPED = Implementation(_by_row, _by_group)


def column_sums(x: jax.Array, activated: jax.Array | None, axes: int) -> tuple[jax.Array, jax.Array]:
    """`x` where any `activated` is positive, and its sum over all but the last `axes` axes.

    XLA's own sums depend on the number of threads.
    """
    kept = x.shape[max(0, x.ndim - axes) :]
    rows = x.reshape(1, -1, math.prod(kept))
    if activated is None:
        return x, call("column_sums", [(0,), kept], rows, None)[1]
    masked, sums = call("column_sums", [rows.shape, kept], rows, activated, overwrites=0)
    return masked.reshape(x.shape), sums


def packed_product(columns: int, relu: bool) -> Kernel:
    """With int8 weights, each row's activations are quantized too, to 8 bits in blocks of 256."""

    def forward(x: jax.Array, bias: Any, live: Any, values: jax.Array, *rest: Any) -> tuple[jax.Array, None]:
        rows = x.reshape(-1, x.shape[-1])
        [result] = call(
            "packed_product", [(len(rows), columns)], rows, values, bias, flags(live), *rest, relu=relu
        )
        return result.reshape(*x.shape[:-1], columns), None

    return Kernel(functools.partial(packed.reference, columns, relu), forward, per_device=True)
