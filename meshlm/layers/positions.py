"""Ways to tell a stack where its tokens stand."""

import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshlm.errors import UserError, require_positive
from meshlm.layers.weights import weight
from meshlm.mesh import NamedTensor, Shape, concatenate, constrain, lift, named, take
from meshlm.mesh.active import backend, on_cpu
from meshlm.mesh.manual import run_kernel


class Positions(nnx.Module):
    """No position encoding. A subclass overrides whichever of the three hooks it needs.

    Attributes:
        max_length: the longest example it can encode, or None for any.
    """

    max_length: int | None = None

    def __init__(self, d_model: int, num_heads: int) -> None:
        pass

    def embed(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        """Changes the embeddings [batch, length, d_model] before the first layer."""
        return x

    def rotate(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        """Changes the queries or keys of self-attention, which have `d_kv` last."""
        return x

    def bias(self, offset: NamedTensor) -> NamedTensor | None:
        """What to add to the scores of self-attention, given how far each key stands after each query."""
        return None


PositionsFactory = Callable[[int, int], Positions]


class LearnedPositions(Positions):
    """Adds a learned vector for each position.

    Args:
        max_length: the positions that have a vector. Longer rows are refused.
        deviation: of the normal distribution that the vectors start from.
    """

    def __init__(
        self, d_model: int, num_heads: int, *, max_length: int = 512, deviation: float = 1.0
    ) -> None:
        require_positive(max_length=max_length)
        self.max_length = max_length
        self.table = weight(
            Shape(positions=max_length, d_model=d_model), jax.nn.initializers.normal(deviation)
        )

    def embed(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        return x + self.table.look_up("positions", position, x.dtype).astype(x.dtype)


def _frequencies(size: int, base: float) -> np.ndarray:
    return base ** (-np.arange(0, size, 2) / size)


def _angles(position: NamedTensor, name: str, frequencies: np.ndarray) -> NamedTensor:
    return position.astype(jnp.float32) * named(jnp.asarray(frequencies, jnp.float32), name)


class SinusoidalPositions(Positions):
    """Adds sines (the first half of `d_model`) and cosines of the position (Vaswani et al. 2017).

    Args:
        base: the frequencies fall geometrically from 1 to nearly 1 / base radians a position.
    """

    def __init__(self, d_model: int, num_heads: int, *, base: float = 10000.0) -> None:
        if d_model % 2:
            raise UserError(f"Sinusoidal positions need an even d_model, not {d_model}.")
        require_positive(base=base)
        self.base = base

    def embed(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        angles = _angles(position, "d_model", _frequencies(x.shape["d_model"], self.base))
        return x + concatenate([lift(jnp.sin)(angles), lift(jnp.cos)(angles)], "d_model").astype(x.dtype)


class RotaryPositions(Positions):
    """Rotates queries and keys (Su et al. 2021). Element i of `d_kv` pairs with element i + d_kv / 2.

    Args:
        base: the frequencies fall geometrically from 1 to nearly 1 / base radians a position. Llama's
            `rope_theta`.
        stretch: slows the rotations by this factor, for a longer context.
        original_length: if set, stretch as Llama 3.1 does: fully the pairs that make fewer than `turns[0]`
            turns in this length, not at all those that make more than `turns[1]`, and in part the rest.
        turns: those two limits, which matter only with `original_length`.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        base: float = 10000.0,
        stretch: float = 1.0,
        original_length: int | None = None,
        turns: tuple[float, float] = (1.0, 4.0),
    ) -> None:
        require_positive(base=base, stretch=stretch, original_length=original_length)
        if turns[0] > turns[1]:
            raise UserError(f"RotaryPositions.turns is {turns}. Put the lower number first.")
        self.base, self.stretch, self.original_length, self.turns = base, stretch, original_length, turns

    def _stretched(self, frequencies: np.ndarray) -> np.ndarray:
        if self.original_length is None:
            return frequencies / self.stretch
        turns = frequencies * self.original_length / (2 * math.pi)
        return frequencies * np.interp(turns, self.turns, (1 / self.stretch, 1))

    def rotate(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        half, odd = divmod(x.shape["d_kv"], 2)
        if odd:
            raise UserError(f"Rotary positions need an even d_kv, not {x.shape['d_kv']}.")
        angles = _angles(position, "pair", self._stretched(_frequencies(2 * half, self.base)))
        angles = angles.transpose(*position.names, "pair")
        x = x.broadcast_to(position.shape)
        x = x.transpose(*position.names, *x.shape.without(*position.names, "d_kv"), "d_kv")
        operands = x, lift(jnp.cos)(angles), lift(jnp.sin)(angles)
        return run_kernel(backend().rotation(x.array), operands, x.names, whole=["d_kv"])


class YaRNPositions(RotaryPositions):
    """Rotary positions, stretched to a longer context as YaRN does (Peng et al. 2023).

    Args:
        base: as in `RotaryPositions`.
        stretch: how many times longer the context becomes.
        original_length: the context that the model was first trained on.
        turns: pairs that make fewer than `turns[0]` turns in that length are slowed fully, and those that
            make more than `turns[1]` not at all. Between them the share changes evenly from pair to pair.
        gain: multiplies queries and keys. By default it is 1 + 0.1 ln(stretch).
        whole_pairs: round the two limits outwards to whole pairs.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        base: float = 10000.0,
        stretch: float,
        original_length: int,
        turns: tuple[float, float] = (1.0, 32.0),
        gain: float | None = None,
        whole_pairs: bool = True,
    ) -> None:
        super().__init__(
            d_model, num_heads, base=base, stretch=stretch, original_length=original_length, turns=turns
        )
        require_positive(gain=gain, turns=turns[0])
        if base <= 1:
            raise UserError(f"YaRNPositions.base must be above 1, not {base}.")
        self.gain, self.whole_pairs = gain, whole_pairs

    def _stretched(self, frequencies: np.ndarray) -> np.ndarray:
        pairs, first_turns = len(frequencies), cast(int, self.original_length) / (2 * math.pi)
        slow, fast = (pairs * math.log(first_turns / each, self.base) for each in self.turns)
        if self.whole_pairs:
            slow, fast = math.ceil(slow), math.floor(fast)
        # The upper bound is the published code's, which counts elements here and not pairs.
        slow, fast = min(slow, 2 * pairs - 1), max(fast, 0)
        slowed = np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.stretch)

    def rotate(self, x: NamedTensor, position: NamedTensor) -> NamedTensor:
        return super().rotate(x, position) * (self.gain or 1 + 0.1 * math.log(max(self.stretch, 1)))


class ALiBi(Positions):
    """Takes the distance, times a fixed slope for each head, off the scores (Press et al. 2021)."""

    def __init__(self, d_model: int, num_heads: int) -> None:
        # Heads beyond the last power of two take the slopes between those of the others.
        power = 1 << (num_heads.bit_length() - 1)
        steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (num_heads - power), 2)]
        self._slopes = tuple(2.0 ** (-4 * step / power) for step in steps)

    def bias(self, offset: NamedTensor) -> NamedTensor:
        return -named(jnp.asarray(self._slopes, jnp.float32), "heads") * abs(offset)


class RelativePositions(Positions):
    """T5's learned bias for each head and bucket of distance, shared by the layers of a stack.

    Args:
        num_buckets: the biases of each head, shared between the two directions if `bidirectional`. Half
            are for one distance each, and the rest for ranges that widen geometrically.
        max_distance: all keys this far away or more share the last bucket of their direction.
        bidirectional: whether keys after the query get buckets of their own. Encoders and prefix models
            need that.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = False,
    ) -> None:
        if not 4 <= num_buckets < (4 if bidirectional else 2) * max_distance:
            raise UserError(
                f"num_buckets is {num_buckets}: it must be at least 4, and leave fewer exact distances "
                f"than max_distance ({max_distance})."
            )
        self.num_buckets, self.max_distance, self.bidirectional = num_buckets, max_distance, bidirectional
        self.table = weight(Shape(heads=num_heads, buckets=num_buckets), jax.nn.initializers.glorot_uniform())

    def _buckets(self, offset: NamedTensor) -> NamedTensor:
        """Half of the buckets hold one distance each. The rest widen geometrically up to `max_distance`."""
        count = self.num_buckets // 2 if self.bidirectional else self.num_buckets
        exact = count // 2
        # A table made on the host, since a device's logarithm can round across the edge of a bucket.
        far = np.arange(exact, self.max_distance + 1, dtype=np.float32)
        steps = np.log(far / exact) / np.float32(math.log(self.max_distance / exact)) * (count - exact)
        table = np.concatenate([np.arange(exact), np.minimum(exact + steps.astype(np.int32), count - 1)])
        distance = lift(jnp.clip)(abs(offset) if self.bidirectional else -offset, 0, self.max_distance)
        bucket = _look_up(named(jnp.asarray(table, jnp.int32), "distance"), "distance", distance)
        return bucket + (offset > 0) * count if self.bidirectional else bucket

    def bias(self, offset: NamedTensor) -> NamedTensor:
        return _look_up(self.table.read(), "buckets", self._buckets(offset))


def _look_up(table: NamedTensor, along: str, indices: NamedTensor) -> NamedTensor:
    """`take` from a small table. On an accelerator it is an exact product with one-hot vectors.

    A TPU gathers slowly, and a GPU would add up the gather's gradient in no fixed order.
    """
    if on_cpu():
        return take(table, along, indices)
    rest = table.shape.without(along).names
    one_hot = jax.nn.one_hot(indices.array, table.shape[along], dtype=jnp.float32)
    entries = table.transpose(along, *rest).array.astype(jnp.float32)
    found = jnp.tensordot(one_hot, entries, 1, precision="highest")
    return constrain(named(found.astype(table.dtype), *indices.names, *rest))
