"""Counter-based random numbers, which do not depend on the layout or on how a batch is divided."""

from __future__ import annotations

import dataclasses
import functools
import operator
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.kernels.dropout import dropout, mix
from meshlm.mesh import NamedTensor, Shape, arange, lift

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Randomness:
    """A key for each row. A draw is a hash of that key and of the element's index in the row.

    The hash costs a few integer operations, fuses into whatever uses it, and need not be stored for
    the backward pass. It is for dropout and sampling, not for secrets.
    """

    key: NamedTensor

    @classmethod
    def seeded(cls, seed: Any) -> Randomness:
        return cls(NamedTensor(jnp.zeros((), jnp.uint32), ())).fold(seed)

    def fold(self, *parts: Any) -> Randomness:
        """An independent stream for each value of `parts`: names, integers, or named tensors of integers."""
        key = self.key
        for part in parts:
            if isinstance(part, str):
                part = zlib.crc32(part.encode())
            part = np.uint32(part % 2**32) if isinstance(part, int) else part.astype(jnp.uint32)
            key = key * _GOLDEN_RATIO + np.uint32(1)
            # Names and scalars wait to be mixed in `bits`. The time that LLVM takes to vectorize a chain of
            # mixes grows exponentially, and one for each level of a model's path never finishes.
            if isinstance(part, NamedTensor):
                key = lift(lambda key, part: mix(mix(key) ^ part))(key, part)
            else:
                key += part
        return Randomness(key)

    def bits(self, shape: Shape) -> NamedTensor:
        """32 random bits for each element."""
        return lift(mix)(self._counter(shape).broadcast_to(shape))

    def _counter(self, shape: Shape) -> NamedTensor:
        """What is hashed for each element."""
        return functools.reduce(operator.add, self.terms(shape))

    def terms(self, shape: Shape) -> list[NamedTensor]:
        """The counter as a sum: one term from the key, and one along each dimension that the key lacks."""
        terms, stride = [lift(mix)(self.key)], int(_GOLDEN_RATIO)
        for name in sorted(shape.without(*self.key.names), reverse=True):
            terms.append(arange(name, shape[name], jnp.uint32) * np.uint32(stride))
            stride = stride * shape[name] % 2**32
        return terms

    def uniform(self, shape: Shape) -> NamedTensor:
        """Float32 values strictly between 0 and 1."""
        return lift(lambda bits: ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23)(self.bits(shape))

    def dropout(self, x: NamedTensor, rate: float) -> NamedTensor:
        return lift(lambda x, counter: dropout(x, counter, rate))(x, self._counter(x.shape))
