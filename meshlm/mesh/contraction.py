"""The named einsum."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshlm.mesh.active import constrain, on_cpu
from meshlm.mesh.tensor import NamedTensor

_Names = tuple[str, ...]


def einsum(
    left: NamedTensor, right: NamedTensor, *, over: str | Sequence[str], dtype: DTypeLike | None = None
) -> NamedTensor:
    """Multiplies two tensors and sums over the named dimensions.

    Other dimensions that both have are matched up. Sums are taken in float32 or better, and the
    result, which follows the active layout, has `dtype` (by default that of the operands).

    >>> from meshlm.mesh import named
    >>> einsum(named([[1.0, 2.0]], "batch", "d_model"), named([3.0, 4.0], "d_model"), over="d_model").array
    Array([11.], dtype=float32)
    """
    names = (over,) if isinstance(over, str) else tuple(over)
    left.shape | right.shape  # Refuses a name with two sizes.
    common = jnp.result_type(left.dtype, right.dtype)
    return constrain(_contract(left.astype(common), right.astype(common), names).astype(dtype or common))


def _matched(left: NamedTensor, right: NamedTensor, over: _Names) -> _Names:
    return tuple(name for name in left.names if name in right.names and name not in over)


def _product(left: NamedTensor, right: NamedTensor, over: _Names) -> NamedTensor:
    matched = _matched(left, right, over)
    summed, paired = (
        tuple([x.shape.axis(name) for name in names] for x in (left, right)) for names in (over, matched)
    )
    wide = jnp.promote_types(left.dtype, jnp.float32)
    array = jax.lax.dot_general(left.array, right.array, (summed, paired), preferred_element_type=wide)  # type: ignore[arg-type]
    free = [name for x in (left, right) for name in x.names if name not in over + matched]
    return NamedTensor(array, (*matched, *free))


# The gradient is written out for speed. JAX's own multiplies a float32 cotangent by a bfloat16 operand,
# at float32 speed, and on a CPU it transposes whichever operand comes first, however large.
_contract = jax.custom_vjp(_product, nondiff_argnums=(2,))


def _forward(
    left: NamedTensor, right: NamedTensor, over: _Names
) -> tuple[NamedTensor, tuple[NamedTensor, NamedTensor]]:
    return _product(left, right, over), (left, right)


def _backward(
    over: _Names, operands: tuple[NamedTensor, NamedTensor], cotangent: NamedTensor
) -> tuple[NamedTensor, NamedTensor]:
    def gradient(operand: NamedTensor, other: NamedTensor) -> NamedTensor:
        summed = other.shape.without(*operand.names).names
        product = _cpu_product if on_cpu() else _product
        return (
            product(cotangent.astype(other.dtype), other, summed)
            .astype(operand.dtype)
            .transpose(*operand.names)
        )

    return gradient(*operands), gradient(*reversed(operands))


_contract.defvjp(_forward, _backward)


def _cpu_product(left: NamedTensor, right: NamedTensor, over: _Names) -> NamedTensor:
    """XLA's fast CPU kernels need the summed dimensions last in the left operand."""
    if left.names[len(left.names) - len(over) :] == over:
        return _product(left, right, over)
    small, large = sorted((left, right), key=lambda x: x.shape.size)
    matched = _matched(large, small, over)
    small = small.transpose(*matched, *small.shape.without(*matched, *over), *over)
    # The barriers keep the compiler from folding either transpose back into the product.
    return jax.lax.optimization_barrier(_product(jax.lax.optimization_barrier(small), large, over))
