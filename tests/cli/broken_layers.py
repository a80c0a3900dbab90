"""Layers that each break one promise."""

import itertools

import gin
import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.layers import weight
from meshlm.mesh import Shape, einsum, lift, where
from meshlm.mesh.active import rounded_up

_made = itertools.count()


class _Plain(nnx.Module):
    def __init__(self, d_model):
        pass


def _mix(x, mask):
    return einsum(mask.astype(x.dtype), x.rename(length="memory_length"), over="memory_length") / 4


@gin.register
class SeesAhead(_Plain):
    def __call__(self, x, context):
        return _mix(x, context.segment == context.segment.rename(length="memory_length"))


@gin.register
class SeesAheadInTraining(_Plain):
    def __call__(self, x, context):
        return x if context.randomness is None else x - x.mean("length")


@gin.register
class IgnoresSegments(_Plain):
    def __call__(self, x, context):
        return _mix(x, context.offset <= 0)


@gin.register
class CountsPadding(_Plain):
    def __call__(self, x, context):
        return x * (x.shape["length"] / 16)


@gin.register
class KeepsNoCache(_Plain):
    def __call__(self, x, context):
        before = lift(lambda a: jnp.roll(a, 1, -1), over=["length"], out=["length"])(x)
        return where(context.position > 0, before, 0)


@gin.register
class ReadsTheMesh(_Plain):
    def __call__(self, x, context):
        return x * rounded_up("batch", 1)


@gin.register
class CentresTheBatch(_Plain):
    def __call__(self, x, context):
        return x - x.mean("batch")


@gin.register
class ForgetsAWeight(nnx.Module):
    def __init__(self, d_model):
        self.forgotten = weight(Shape(d_model=d_model), jax.nn.initializers.ones)

    def __call__(self, x, context):
        return x


@gin.register
class KeepsUnsavedState(nnx.Module):
    def __init__(self, d_model):
        self.gain = 1 + next(_made)

    def __call__(self, x, context):
        return x * self.gain


@gin.register
class Raises(_Plain):
    def __call__(self, x, context):
        raise ValueError("not written yet")
