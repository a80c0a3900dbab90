"""The token cache: a split tokenized once, for random access.

Each feature has `<key>.tokens`, every text's ids end to end with an EOS after each, and `<key>.offsets`,
where each text starts and the last ends. Examples with inputs add `first_targets`, the number of each
one's first target, and labelled ones add `attributes`, the number of each one's attribute. `input_keys`
has a hash of each example's input. Text is stored whatever the row lengths, so
changing those tokenizes nothing again. The ids of a seqio Task are stored
as it gives them: trimmed to the rows, and with EOS only if it adds one.
"""

import itertools
import json
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshlm.data import ragged
from meshlm.data.encoding import Losses
from meshlm.data.holdout import KEY_TYPE

INDEX_TYPE, ATTRIBUTE_TYPE = "<i8", "<i2"
# Mapped pages count as the process's memory once touched, so larger token files are read span by span.
_MAX_MAPPED_BYTES = 256 << 20
# A map holds a file descriptor, and a mixture can have thousands of small caches open.
_MIN_MAPPED_BYTES = 1 << 20


def stored_losses(summary: dict) -> Losses:
    """Those in a feature's summary."""
    losses = Losses()
    losses.add(summary | {"unknown_tokens": summary["unknown_tokens"] + summary["literal_unknown_tokens"]})
    return losses


class CachedFeature:
    """The token ids of one feature. Text `i` is at `offsets[i]` up to `offsets[i + 1]`."""

    def __init__(self, folder: Path, key: str, summary: dict):
        self.summary = summary
        self.eos_id: int = summary["eos_id"]
        self.offsets = _map(folder / f"{key}.offsets", INDEX_TYPE)
        self.num_tokens = int(self.offsets[-1])
        self._dtype = np.dtype(summary["dtype"])
        self._mapped = None
        if self.num_tokens * self._dtype.itemsize <= _MAX_MAPPED_BYTES:
            self._mapped = _map(folder / f"{key}.tokens", summary["dtype"])
        else:
            self._descriptor = os.open(folder / f"{key}.tokens", os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def lengths(self, texts: np.ndarray) -> np.ndarray:
        """Returns the lengths of some texts, with their EOS."""
        return self.offsets[texts + 1] - self.offsets[texts]

    def length_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields every text's length, in blocks of bounded size, each with the number of its first text."""
        size = 1 << 20
        for first in range(0, len(self.offsets) - 1, size):
            yield first, np.diff(self.offsets[first : first + size + 1])

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> ragged.Ragged:
        """Returns the spans of tokens that begin at `starts`."""
        if self._mapped is not None:
            values = self._mapped[ragged.ranges(starts, lengths)]
        else:
            width = self._dtype.itemsize
            sizes, offsets = (lengths * width).tolist(), (starts * width).tolist()
            data = b"".join(map(os.pread, itertools.repeat(self._descriptor), sizes, offsets))
            values = np.frombuffer(data, self._dtype)
        return ragged.Ragged(values.astype(np.int32), lengths)


class TokenCache:
    """An open cache entry. `first_targets` is None unless some example has several targets.

    It stays readable after its folder is deleted.
    """

    def __init__(self, folder: Path):
        summary = json.loads((folder / "summary.json").read_text())
        self.num_examples: int = summary["examples"]
        self.skipped_blank_lines: int = summary["skipped_blank_lines"]
        self.spanning_tokens: int = summary.get("spanning_tokens", 0)
        self.notes: list[str] = summary.get("notes", [])
        keys = folder / "input_keys"
        self.input_keys = _map(keys, KEY_TYPE) if keys.exists() else np.zeros(0, KEY_TYPE)
        self.fingerprint: str = summary["fingerprint"]
        self.features = {key: CachedFeature(folder, key, part) for key, part in summary["features"].items()}
        self.first_targets = None
        if len(self.features["targets"].offsets) - 1 > self.num_examples:
            self.first_targets = _map(folder / "first_targets", INDEX_TYPE)
        labels = folder / "attributes"
        self.attributes = _map(labels, ATTRIBUTE_TYPE) if labels.exists() else None


def _map(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size < _MIN_MAPPED_BYTES:
        return np.fromfile(path, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))  # Indexing the memmap subclass is slower.
