"""Norms over `d_model`. Their statistics are taken in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.layers.context import Context
from meshlm.layers.weights import weight
from meshlm.mesh import NamedTensor, Shape, lift


def _unit_rms(x: NamedTensor, epsilon: float) -> NamedTensor:
    return x * lift(jax.lax.rsqrt)((x * x).mean("d_model") + epsilon)


class RMSNorm(nnx.Module):
    """Divides by the root mean square, then scales."""

    def __init__(self, d_model: int, *, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon
        self.scale = weight(Shape(d_model=d_model), jax.nn.initializers.ones)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        return (_unit_rms(x.astype(jnp.float32), self.epsilon) * self.scale.read()).astype(x.dtype)


class LayerNorm(nnx.Module):
    """Subtracts the mean and divides by the deviation, then scales and shifts."""

    def __init__(self, d_model: int, *, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.scale = weight(Shape(d_model=d_model), jax.nn.initializers.ones)
        self.bias = weight(Shape(d_model=d_model), jax.nn.initializers.zeros)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        wide = x.astype(jnp.float32)
        normal = _unit_rms(wide - wide.mean("d_model"), self.epsilon)
        return (normal * self.scale.read() + self.bias.read()).astype(x.dtype)
