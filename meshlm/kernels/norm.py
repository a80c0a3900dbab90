"""Layer norm, and without centring the RMS norm, over the last axis."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Norm:
    """`epsilon` is added under the root."""

    centred: bool
    epsilon: float


def reference(spec: Norm, x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
    """The statistics are taken in float32, and the result has the type of `x`."""
    wide = x.astype(jnp.float32)
    if spec.centred:
        wide -= wide.mean(-1, keepdims=True)
    # Reshaped, each weight's gradient is one sum, which is how the planner knows it.
    row = (*[1] * (x.ndim - 1), -1)
    y = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + spec.epsilon) * scale.reshape(row)
    return (y if bias is None else y + bias.reshape(row)).astype(x.dtype)
