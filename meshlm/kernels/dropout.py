"""Dropout that is a function of a counter, so that a kernel can compute its mask where it needs it."""

import jax
import jax.numpy as jnp
import numpy as np


def mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer: a bijection in which each bit affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def dropout(x: jax.Array, counter: jax.Array, rate: float) -> jax.Array:
    """Keeps the elements whose counter hashes to at least `rate` of its range, and scales them up."""
    return jnp.where(mix(counter) >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
