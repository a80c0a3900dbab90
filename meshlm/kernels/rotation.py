"""Rotary positions: turns the pairs that the two halves of the last axis make."""

import jax
import jax.numpy as jnp


def reference(x: jax.Array, cosine: jax.Array, sine: jax.Array) -> jax.Array:
    """`x` is [*tokens, *heads, size], and the others [*tokens, size / 2]. The result has the type of `x`."""
    heads = tuple(range(cosine.ndim - 1, x.ndim - 1))
    (first, second), cosine, sine = jnp.split(x, 2, -1), *(jnp.expand_dims(y, heads) for y in (cosine, sine))
    return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1).astype(
        x.dtype
    )
