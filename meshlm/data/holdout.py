"""Which training examples are held out for validation, and which examples of two splits are alike."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from meshlm.data.randomness import Permutation, random_key
from meshlm.data.reading.sources import Example
from meshlm.errors import UserError

KEY_TYPE = "<u8"
_LONGEST_SPLIT = 100_000  # Splitting a text takes ten times its size in memory.


def input_keys(examples: Iterable[Example]) -> np.ndarray:
    """A hash of each example's input, or else of its text, but for white space. Blank ones get 0."""
    given = (each.targets[0] if each.inputs is None else each.inputs for each in examples)
    texts = (text if len(text) > _LONGEST_SPLIT else " ".join(text.split()) for text in given)
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() if text else bytes(8) for text in texts)
    return np.fromiter((int.from_bytes(each) for each in digests), KEY_TYPE)


class Census(NamedTuple):
    """The examples in each shard, and a key for each example. Those with one key stay together."""

    counts: list[int]
    keys: np.ndarray


@dataclasses.dataclass(frozen=True)
class Holdout:
    """A `fraction` of the examples, from the end or from all over, and the `side` of it to read.

    Attributes:
        grouped: whether examples with equal inputs fall on one side.
        paired: whether they have inputs. Plain text of only a few distinct lines is parted all the same.
    """

    fraction: float
    from_end: bool
    side: Literal["kept", "held"]
    grouped: bool = False
    paired: bool = False

    def key(self, census: Census) -> list[object]:
        """What decides it, for a cache's key."""
        content = [hashlib.sha256(census.keys.data).hexdigest()] if self.grouped else []
        return [self.fraction, self.from_end, self.side, *content]

    def census(
        self,
        cached: Callable[[str, object, Callable[[Path], object]], Path],
        shards: Sequence[Callable[[], Iterator[Example | None]]],
    ) -> Census:
        def write(folder: Path) -> None:
            keys = [input_keys(filter(None, read())) for read in shards]
            (folder / "counts").write_text(json.dumps(list(map(len, keys))))
            np.concatenate(keys).tofile(folder / "keys")

        folder = cached("shard_counts", None, write)
        counts = json.loads((folder / "counts").read_text())
        return Census(
            counts, np.fromfile(folder / "keys", KEY_TYPE) if self.grouped else np.arange(sum(counts))
        )

    def choose(self, keys: np.ndarray, name: str) -> np.ndarray:
        """Whether each example is held out."""
        # Each example's group is numbered by where it first occurs. A blank input is like no other.
        _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
        _, groups = np.unique(np.where(keys == 0, np.arange(len(keys)), first[groups]), return_inverse=True)
        sizes = np.bincount(groups)
        wanted = min(max(round(len(keys) * self.fraction), 1), len(keys) - 1)
        if not self.paired and len(keys) > 1 and sizes.min() > wanted:
            return self.choose(np.arange(len(keys)), name)
        if len(sizes) < 2:
            raise UserError(
                f"{name} has one {'input' if len(keys) > 1 else 'example'}, so none can be held out for "
                "validation. Set validation_file, or Problem.holdout = 0."
            )
        order = np.arange(len(sizes))[::-1]
        if not self.from_end:
            order = Permutation(len(sizes), random_key("holdout"))[order]
        # One very common input would make up the whole split.
        order = order[sizes[order] <= max(wanted, sizes.min())]
        count = min(np.searchsorted(np.cumsum(sizes[order]), wanted) + 1, len(sizes) - 1)
        return np.isin(groups, order[:count])
