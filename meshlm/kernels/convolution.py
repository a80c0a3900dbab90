"""A causal convolution with a filter for each channel, which never reaches into the example before."""

import jax
import jax.numpy as jnp


def reference(x: jax.Array, taps: jax.Array, starts: jax.Array) -> jax.Array:
    """`x` is [batch, length, *channels] and `taps` [size, *channels], of which tap 0 is a token's own.

    `starts` [batch, length] marks the first token of each example and of each row. The result is float32.
    """
    starts, delayed = jnp.expand_dims(starts, range(2, x.ndim)), x.astype(jnp.float32)
    total = delayed * taps[0]
    for tap in taps[1:]:
        delayed = jnp.where(starts, 0.0, jnp.roll(delayed, 1, 1))
        total += delayed * tap
    return total
