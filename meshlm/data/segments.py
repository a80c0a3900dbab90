"""Segments: the cached examples, truncated, split or noised so that each fits in a row."""

import abc
from collections.abc import Mapping

import numpy as np

from meshlm.data import ragged
from meshlm.data.cache.tokens import CachedFeature, TokenCache
from meshlm.data.noise import Budget, Noise
from meshlm.data.packing import Batch, Contents, TokenValues, fill_rows, pack_in_order
from meshlm.data.randomness import Permutation, random_bits, random_key
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError

NoiseKey = np.uint64 | np.ndarray
"""One key for all the segments, or one for each."""


class Segments(abc.ABC):
    """`count` segments in the examples' order, any of which can be read alone.

    Attributes:
        lengths: the row length of each key.
        stride: the tokens from the start of one segment to the next, if they overlap.
        split_examples: how many examples make more than one segment.
        limits: for a feature that is truncated, the most cached tokens that are kept, of any text or of each.
    """

    count: int
    lengths: dict[str, int]
    stride: int | None = None
    split_examples = 0
    limits: Mapping[str, int | np.ndarray] = {}

    @property
    def capacity(self) -> dict[str, int]:
        """How much of each key of `sizes` a row holds."""
        return self.lengths

    @abc.abstractmethod
    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        """Returns the space that segments need for each key, if possible without reading their tokens."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents: ...

    def batch(self, indices: np.ndarray, counts: np.ndarray, noise_key: NoiseKey) -> Batch:
        """Returns rows, of which row `i` has the next `counts[i]` of the segments."""
        return fill_rows(self.read(indices, noise_key), counts, self.lengths)


class TextSegments(Segments):
    """Plain text. A document longer than `limit` goes on in further segments, and only the last has EOS."""

    def __init__(self, cache: TokenCache, limit: int, *, with_eos: bool = True):
        self._cache, self._limit, self._dropped = cache, limit, 0 if with_eos else 1
        # Only long documents are listed, so that memory does not grow with the number of short ones.
        documents, extras = [np.array([-1])], [np.array([0])]
        for first, lengths in cache.targets.length_blocks():
            long = np.flatnonzero(lengths - self._dropped > limit)
            documents.append(first + long)
            extras.append((lengths[long] - self._dropped - 1) // limit)
        self._long_documents, self._extra_segments = np.concatenate(documents), np.concatenate(extras)
        self._first_segments = self._long_documents + ragged.starts(self._extra_segments)
        self.count, self.lengths = cache.num_examples + int(self._extra_segments.sum()), {"targets": limit}
        self.split_examples = len(self._long_documents) - 1

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each segment's document, its start in the cache and its length."""
        offsets = self._cache.targets.offsets
        previous = np.searchsorted(self._first_segments, indices, side="right") - 1
        distance = indices - self._first_segments[previous]
        beyond = np.maximum(distance - self._extra_segments[previous], 0)
        documents = self._long_documents[previous] + beyond
        starts = offsets[documents] + np.where(beyond, 0, distance * self._limit)
        return documents, starts, np.minimum(offsets[documents + 1] - self._dropped - starts, self._limit)

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        # In shuffled order, a search of millions of long documents misses the processor's cache throughout.
        order, lengths = np.argsort(indices), np.empty(len(indices), np.int64)
        lengths[order] = self.locate(indices[order])[2]
        return {"targets": lengths}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        documents, starts, lengths = self.locate(indices)
        tokens = self._cache.targets.read(starts, lengths)
        return Contents({"targets": tokens}, self._cache.columns(documents, lengths, starts))


class StreamSegments(Segments):
    """Continuous text cut into segments that each fill a row, but for the last.

    With a `shuffle_key`, the text is a circle that is cut from a random token on, and the full segments come
    in a random order. So the cuts move between epochs, while each token is still in exactly one segment.
    """

    def __init__(self, cache: TokenCache, length: int, shuffle_key: np.uint64 | None = None):
        self._cache, self._length, self._total = cache, length, cache.targets.num_tokens
        self.count, self.lengths = -(-self._total // length), {"targets": length}
        self._offset, self._order = 0, None
        if shuffle_key is not None:
            self._offset = int(random_key(int(shuffle_key), "offset")) % self._total
            self._order = Permutation(self._total // length, shuffle_key)

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        return {"targets": np.minimum(self._total - indices * self._length, self._length)}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        sizes, indices = self.sizes(indices, noise_key)["targets"], indices.copy()
        if self._order is not None:
            indices[sizes == self._length] = self._order[indices[sizes == self._length]]
        return self._spans((indices * self._length + self._offset) % self._total, sizes)

    def _spans(self, begins: np.ndarray, sizes: np.ndarray) -> Contents:
        # Each segment is two spans: up to the end of the text, and then from its start.
        offsets, unwrapped = self._cache.targets.offsets, np.minimum(sizes, self._total - begins)
        starts = np.stack([begins, np.zeros_like(begins)], axis=1).ravel()
        lengths = np.stack([unwrapped, sizes - unwrapped], axis=1).ravel()
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        tokens = ragged.Ragged(self._cache.targets.read(starts, lengths).values, sizes)

        first_lines = np.searchsorted(offsets, starts, side="right") - 1
        line_counts = np.searchsorted(offsets, starts + lengths) - first_lines
        lines, span = ragged.ranges(first_lines, line_counts), ragged.owners(line_counts)
        line_starts = np.maximum(offsets[lines], starts[span])
        line_sizes = np.minimum(offsets[lines + 1], (starts + lengths)[span]) - line_starts
        return Contents({"targets": tokens}, self._cache.columns(lines, line_sizes, line_starts))


class SlidingWindows(StreamSegments):
    """Continuous text in rows that overlap. Each token is scored once, in the first row that has it."""

    stride: int

    def __init__(self, cache: TokenCache, length: int, stride: int):
        super().__init__(cache, length)
        self.stride, self.count = stride, 1 + max(0, -(-(self._total - length) // stride))

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        return {"targets": np.minimum(self._total - indices * self.stride, self._length)}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        sizes = self.sizes(indices, noise_key)["targets"]
        contents = self._spans(indices * self.stride, sizes)
        is_new = ragged.ranges(0, sizes) >= np.repeat((indices > 0) * (self._length - self.stride), sizes)
        weights = contents.columns.get("weights", TokenValues(np.ones(len(is_new), np.int32))).values
        return contents._replace(columns=contents.columns | {"weights": TokenValues(weights * is_new)})


class NoisedSegments(Segments):
    """Plain text that noise turns into inputs and targets."""

    def __init__(
        self,
        cache: TokenCache,
        lengths: dict[str, int],
        noise: Noise,
        vocabulary: Vocabulary,
        task_prefix: str,
    ):
        self._cache, self.lengths, self._noise = cache, lengths, noise
        self._eos_id, self._prefix = vocabulary.eos_id, vocabulary.encode(task_prefix)
        inputs = max(lengths["inputs"] - len(self._prefix) - 1, 0)
        self._budget = Budget(inputs, lengths["targets"] - 1, vocabulary.span_ids)
        if not (longest := noise.longest_text(self._budget)):
            raise UserError(
                f"Rows of {lengths['inputs']} inputs and {lengths['targets']} targets are too short for "
                f"{type(noise).__name__}, EOS and the task prefix. Raise sequence_length or input_length."
            )
        self._texts = TextSegments(cache, longest, with_eos=False)
        self.count, self.split_examples = self._texts.count, self._texts.split_examples

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        lengths = self._texts.sizes(indices, noise_key)["targets"]
        inputs, targets = self._noise.sizes(lengths, random_bits(noise_key, indices), self._budget)
        return {"inputs": len(self._prefix) + inputs + 1, "targets": targets + 1}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        documents, starts, lengths = self._texts.locate(indices)
        texts = self._cache.targets.read(starts, lengths)
        inputs, targets = self._noise.apply(texts, random_bits(noise_key, indices), self._budget)
        inputs, targets = inputs.prepend(self._prefix).append(self._eos_id), targets.append(self._eos_id)
        return Contents(
            {"inputs": inputs, "targets": targets}, self._cache.columns(documents, targets.lengths)
        )


class PairedSegments(Segments):
    """Inputs with their targets, each truncated to its row. Several targets of one input are subsegments.

    Args:
        separator: without one, an input has no EOS unless it is empty, and keeps its end.
        together: cut the longest targets of an input until all fit in one segment, and number the targets
            even if no example has several. Otherwise those that do not fit go on in a further segment.
        repeat_inputs: give each target a copy of its input. With `together`, that is cut until all fit.
        start_id: with `together` and no separator, an id that the model reads first in any case. An input
            that begins with it, as a chat template's may, does not repeat it.
    """

    def __init__(
        self,
        cache: TokenCache,
        lengths: dict[str, int],
        *,
        separator: bool,
        together: bool,
        repeat_inputs: bool,
        start_id: int | None = None,
    ):
        self._cache, self.lengths, self._separator, self._repeats = cache, lengths, separator, repeat_inputs
        self.count, self._counts = cache.num_examples, None
        self.limits = {"inputs": lengths["inputs"] + (not separator), "targets": lengths["targets"]}
        self._skipped = _begins_with(cache.features["inputs"], start_id)
        if cache.first_targets is None and not together:
            return
        firsts = np.arange(self.count + 1) if cache.first_targets is None else cache.first_targets
        counts = np.diff(firsts)
        owners, rows = ragged.owners(counts), lengths if repeat_inputs else {"targets": lengths["targets"]}
        if together:
            _refuse_too_many(counts.max(), rows)
            shares = _even_limits(np.diff(cache.targets.offsets), counts, lengths["targets"])
            inputs = lengths["inputs"] // (counts if repeat_inputs else 1) + (not separator)
            self.limits = {"inputs": inputs + self._skipped, "targets": shares[owners]}
        sizes = {key: self._kept(key, owners if key == "inputs" else np.arange(len(owners))) for key in rows}
        self._counts = pack_in_order(
            np.stack(list(sizes.values())), np.array(list(rows.values())), stops=firsts[owners + 1]
        )
        self._first_targets = ragged.starts(self._counts)
        self._target_sizes = np.add.reduceat(sizes["targets"], self._first_targets)
        self._examples = owners[self._first_targets]
        self.count, self.split_examples = len(self._examples), int((np.bincount(self._examples) > 1).sum())

    def _kept(self, key: str, texts: np.ndarray) -> np.ndarray:
        feature = self._cache.features[key]
        kept = np.minimum(feature.lengths(texts), np.broadcast_to(self.limits[key], feature.num_texts)[texts])
        if self._separator or key == "targets":
            return kept
        return np.maximum(kept - 1 - np.broadcast_to(self._skipped, feature.num_texts)[texts], 1)

    def _read(self, key: str, texts: np.ndarray) -> ragged.Ragged:
        feature, kept = self._cache.features[key], self._kept(key, texts)
        if key == "inputs" and not self._separator:
            return feature.read(
                np.maximum(feature.offsets[texts + 1] - 1 - kept, feature.offsets[texts]), kept
            )
        runs = feature.read(feature.offsets[texts], kept)
        runs.values[np.cumsum(kept)[kept < feature.lengths(texts)] - 1] = feature.eos_id
        return runs

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        if self._counts is None:
            return {key: self._kept(key, indices) for key in self.lengths}
        copies = self._counts[indices] if self._repeats else 1
        return {
            "inputs": self._kept("inputs", self._examples[indices]) * copies,
            "targets": self._target_sizes[indices],
        }

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        examples, texts, counts = indices, indices, None
        if self._counts is not None:
            examples, counts = self._examples[indices], self._counts[indices]
            texts = ragged.ranges(self._first_targets[indices], counts)
        targets = self._read("targets", texts)
        columns = self._cache.columns(texts, targets.lengths, self._cache.targets.offsets[texts])
        features = {"inputs": self._read("inputs", examples), "targets": targets}
        return Contents(features, columns, counts, self._repeats)


def _begins_with(feature: CachedFeature, token: int | None) -> np.ndarray | bool:
    if token is None:
        return False
    return feature.read(feature.offsets[:-1], np.ones(feature.num_texts, np.int64)).values == token


def _refuse_too_many(targets: int, rows: Mapping[str, int]) -> None:
    for key, row in rows.items():
        if targets > row:
            option = "sequence_length" if key == "targets" else "Problem.input_length"
            raise UserError(
                f"An example has {targets:,} targets, which cannot share a row of {row} tokens. Raise "
                f"{option}, or make separate examples of them."
            )


def _even_limits(lengths: np.ndarray, counts: np.ndarray, row: int) -> np.ndarray:
    """For each example, the highest limit on each of its `counts` targets under which all fit in a row."""
    limits = np.zeros_like(counts)
    for bit in reversed(range(row.bit_length())):
        trial = limits + (1 << bit)
        totals = np.add.reduceat(np.minimum(lengths, np.repeat(trial, counts)), ragged.starts(counts))
        limits = np.where(totals <= row, trial, limits)
    return limits
