"""Named dimensions, and shapes made of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from meshlm.errors import UserError, suggestion


class Dimension(NamedTuple):
    """A name and a size, such as `Dimension("heads", 8)`."""

    name: str
    size: int


class Shape(Mapping[str, int]):
    """Dimensions in order, read as a mapping from name to size.

    >>> Shape(batch=2, length=5) | Shape(length=5, d_model=8)
    [batch=2, length=5, d_model=8]
    """

    def __init__(self, dimensions: Iterable[tuple[str, int]] = (), /, **sizes: int) -> None:
        pairs = [*dimensions, *sizes.items()]
        self._sizes = dict(pairs)
        if len(self._sizes) != len(pairs):
            raise UserError(f"The dimensions {pairs} repeat a name. Give each one a name of its own.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self._sizes.values())

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return tuple(Dimension(*pair) for pair in self._sizes.items())

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.sizes)

    def without(self, *names: str) -> Shape:
        return Shape(pair for pair in self.items() if pair[0] not in names)

    def axis(self, name: str) -> int:
        """The place of a dimension that must be there."""
        if name not in self._sizes:
            raise UserError(f"There is no dimension {name!r} in {self}.{suggestion(name, self)}")
        return self.names.index(name)

    def __or__(self, other: Shape) -> Shape:
        """The dimensions of both. A shared name must have one size: nothing stretches to fit."""
        for name, size in other.items():
            if self.get(name, size) != size:
                raise UserError(
                    f"Dimension {name!r} has two sizes, in {self} and in {other}. "
                    "Make the sizes equal, or rename one of the two."
                )
        return Shape({**self, **other}.items())

    def __getitem__(self, name: str) -> int:
        return self._sizes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return "[" + ", ".join(f"{name}={size}" for name, size in self.items()) + "]"
