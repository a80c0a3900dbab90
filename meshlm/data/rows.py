"""The rows of one epoch, in their order. Any of them can be read without reading the others."""

import bisect
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from meshlm.data import ragged
from meshlm.data.cache.tokens import CachedFeature
from meshlm.data.packing import Batch, fill_rows, pack_in_order, pack_tightly, place
from meshlm.data.ragged import Ragged
from meshlm.data.randomness import Permutation, random_key
from meshlm.data.segments import Segments

# Segments are packed this many at a time. Changing it changes the batches of a resumed run.
WINDOW = 1 << 16
# Counting rows plans every window. This many plans are kept, and the rest are made again when read.
_KEPT_PLANS = 256


class Rows(Protocol):
    @property
    def count(self) -> int: ...

    def read(self, numbers: np.ndarray) -> Batch:
        """Returns the rows with these rising numbers. Those from `count` on are empty."""


class StreamRows:
    """Continuous text cut into rows, all full but the last.

    When shuffled, the text is a circle and cutting starts at a random token. So the cuts move between
    epochs, while the number of rows stays the same and each token is in exactly one.
    """

    def __init__(self, feature: CachedFeature, length: int, shuffle_key: np.uint64 | None):
        self._feature, self._length = feature, length
        self.count = -(-feature.num_tokens // length)
        self._full_rows = feature.num_tokens // length
        self._offset, self._order = 0, None
        if shuffle_key is not None:
            self._offset = int(random_key(int(shuffle_key), "offset")) % feature.num_tokens
            self._order = Permutation(self._full_rows, shuffle_key)

    def read(self, numbers: np.ndarray) -> Batch:
        total = self._feature.num_tokens
        if self._order is not None:
            full = numbers < self._full_rows
            numbers = np.concatenate([self._order[numbers[full]], numbers[~full]])
        sizes = np.clip(total - numbers * self._length, 0, self._length)
        return read_stream(
            self._feature, (numbers * self._length + self._offset) % total, sizes, self._length
        )


def read_stream(feature: CachedFeature, begins: np.ndarray, sizes: np.ndarray, length: int) -> Batch:
    """Rows of `length` with `sizes` tokens of continuous text, from the tokens `begins` on."""
    total, offsets = feature.num_tokens, feature.offsets
    # Each row is two spans: up to the end of the text, and then from its start.
    unwrapped = np.minimum(sizes, total - begins)
    starts = np.stack([begins, np.zeros_like(begins)], axis=1).ravel()
    lengths = np.stack([unwrapped, sizes - unwrapped], axis=1).ravel()
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]

    first_lines = np.searchsorted(offsets, starts, side="right") - 1
    line_counts = np.searchsorted(offsets, starts + lengths) - first_lines
    lines, span = ragged.ranges(first_lines, line_counts), ragged.owners(line_counts)
    line_ends = np.minimum(offsets[lines + 1], (starts + lengths)[span])
    line_sizes = line_ends - np.maximum(offsets[lines], starts[span])

    position = np.arange(length, dtype=np.int32)
    real = position < sizes[:, None]
    return {
        "targets": place(feature.read(starts, lengths).values, real),
        "targets_position": position * real,
        "targets_segmentation": real.astype(np.int32),
        "targets_example": place(np.repeat(lines.astype(np.int32), line_sizes), real, -1),
    }


class PaddedRows:
    """One segment a row."""

    def __init__(
        self,
        segments: Segments,
        lengths: Mapping[str, int],
        shuffle_key: np.uint64 | None,
        noise_key: np.uint64,
    ):
        self._segments, self._lengths, self._noise_key = segments, lengths, noise_key
        self._order = None if shuffle_key is None else Permutation(segments.count, shuffle_key)
        self.count = segments.count

    def read(self, numbers: np.ndarray) -> Batch:
        real = numbers < self.count
        indices = numbers[real] if self._order is None else self._order[numbers[real]]
        return fill_rows(self._segments.read(indices, self._noise_key), real.astype(np.int64), self._lengths)


class PackedRows:
    """Several segments a row. The whole epoch is shuffled, and then packed window by window."""

    def __init__(
        self,
        segments: Segments,
        lengths: Mapping[str, int],
        shuffle_key: np.uint64 | None,
        noise_key: np.uint64,
    ):
        self._segments, self._lengths = segments, lengths
        self._shuffle_key, self._noise_key = shuffle_key, noise_key
        self._order = None if shuffle_key is None else Permutation(segments.count, shuffle_key)
        self._kept_plans: list[Ragged] = []
        self._latest_plan: tuple[int, Ragged] | None = None
        self._first_rows = [0]
        for window in range(-(-segments.count // WINDOW)):
            members, counts = self._plan(window)
            self._first_rows.append(self._first_rows[-1] + len(counts))
            if window < _KEPT_PLANS and segments.count < 2**31:
                self._kept_plans.append(Ragged(members.astype(np.int32), counts.astype(np.int32)))
        self.count = self._first_rows[-1]

    def _plan(self, window: int) -> Ragged:
        """Returns the segments of each row of a window."""
        if window < len(self._kept_plans):
            return self._kept_plans[window]
        latest = self._latest_plan
        if latest is not None and latest[0] == window:
            return latest[1]
        indices = np.arange(window * WINDOW, min((window + 1) * WINDOW, self._segments.count))
        if self._order is not None:
            indices = self._order[indices]
        by_key = self._segments.sizes(indices, self._noise_key)
        sizes = np.stack([by_key[key] for key in self._lengths])
        limits = np.array(list(self._lengths.values()))
        if self._shuffle_key is None:
            plan = Ragged(indices, pack_in_order(sizes, limits))
        else:
            # First fit leaves its shortest segments and emptiest rows at the end, so shuffle the rows too.
            members, counts = pack_tightly(sizes, limits)
            row_key = random_key(int(self._shuffle_key), "rows", window)
            row_order = Permutation(len(counts), row_key)[np.arange(len(counts))]
            plan = Ragged(indices[members], counts).select(row_order)
        self._latest_plan = window, plan
        return plan

    def read(self, numbers: np.ndarray) -> Batch:
        counts, indices, done = np.zeros(len(numbers), np.int64), [np.zeros(0, np.int64)], 0
        while done < len(numbers) and numbers[done] < self.count:
            window = bisect.bisect_right(self._first_rows, numbers[done]) - 1
            stop = int(np.searchsorted(numbers, self._first_rows[window + 1]))
            selected = self._plan(window).select(numbers[done:stop] - self._first_rows[window])
            indices.append(selected.values)
            counts[done:stop] = selected.lengths
            done = stop
        return fill_rows(self._segments.read(np.concatenate(indices), self._noise_key), counts, self._lengths)
