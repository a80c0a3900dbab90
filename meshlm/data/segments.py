"""Segments: the cached examples, truncated, split or noised so that each fits in a row."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from meshlm.data import ragged
from meshlm.data.cache.tokens import CachedFeature, TokenCache
from meshlm.data.noise import Noise, Room
from meshlm.data.packing import Contents, pack_in_order
from meshlm.data.randomness import random_bits
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError

NoiseKey = np.uint64 | np.ndarray
"""One key for all the segments, or one for each."""


class Segments(Protocol):
    """`count` segments in the examples' order. `split_examples` examples make more than one."""

    count: int
    split_examples: int

    def sizes(self, indices: np.ndarray, noise_key: np.uint64) -> dict[str, np.ndarray]:
        """Returns the space that segments need for each key, without reading their tokens."""

    def read(self, indices: np.ndarray, noise_key: np.uint64) -> Contents: ...


class TextSegments:
    """Plain text. A document longer than `limit` goes on in further segments, and only the last has EOS."""

    def __init__(self, feature: CachedFeature, limit: int, *, with_eos: bool = True):
        self._feature, self._limit, self._dropped = feature, limit, 0 if with_eos else 1
        # Only long documents are listed, so that memory does not grow with the number of short ones.
        documents, extras = [np.array([-1])], [np.array([0])]
        for first, lengths in feature.length_blocks():
            long = np.flatnonzero(lengths - self._dropped > limit)
            documents.append(first + long)
            extras.append((lengths[long] - self._dropped - 1) // limit)
        self._long_documents, self._extra_segments = np.concatenate(documents), np.concatenate(extras)
        self._first_segments = self._long_documents + ragged.starts(self._extra_segments)
        self.count = len(feature.offsets) - 1 + int(self._extra_segments.sum())
        self.split_examples = len(self._long_documents) - 1

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each segment's document, its start in the cache and its length."""
        previous = np.searchsorted(self._first_segments, indices, side="right") - 1
        distance = indices - self._first_segments[previous]
        beyond = np.maximum(distance - self._extra_segments[previous], 0)
        documents = self._long_documents[previous] + beyond
        starts = self._feature.offsets[documents] + np.where(beyond, 0, distance * self._limit)
        remaining = self._feature.offsets[documents + 1] - self._dropped - starts
        return documents, starts, np.minimum(remaining, self._limit)

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        # In shuffled order, a search of millions of long documents misses the processor's cache throughout.
        order, lengths = np.argsort(indices), np.empty(len(indices), np.int64)
        lengths[order] = self.locate(indices[order])[2]
        return {"targets": lengths}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        documents, starts, lengths = self.locate(indices)
        return Contents({"targets": self._feature.read(starts, lengths)}, documents)


class FullRowSegments:
    """Continuous text cut into segments that each fill a row, but for the last."""

    split_examples = 0

    def __init__(self, feature: CachedFeature, length: int):
        self._feature, self._length = feature, length
        self.count = -(-feature.num_tokens // length)

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        return {"targets": np.minimum(self._feature.num_tokens - indices * self._length, self._length)}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        starts = indices * self._length
        tokens = self._feature.read(starts, self.sizes(indices, noise_key)["targets"])
        return Contents({"targets": tokens}, np.searchsorted(self._feature.offsets, starts, side="right") - 1)


class NoisedSegments:
    """Plain text that noise turns into inputs and targets."""

    def __init__(
        self,
        feature: CachedFeature,
        lengths: Mapping[str, int],
        *,
        noise: Noise,
        vocabulary: Vocabulary,
        task_prefix: str,
    ):
        self._noise, self._eos_id, self._prefix = noise, vocabulary.eos_id, vocabulary.encode(task_prefix)
        self._room = Room(
            inputs=max(lengths["inputs"] - len(self._prefix) - 1, 0),
            targets=lengths["targets"] - 1,
            sentinel_ids=vocabulary.sentinel_ids,
        )
        longest = noise.longest_text(self._room)
        if not longest:
            raise UserError(
                f"Rows of {lengths['inputs']} inputs and {lengths['targets']} targets are too short for "
                f"{type(noise).__name__}, EOS and the task prefix. Raise sequence_length or input_length."
            )
        self._texts = TextSegments(feature, longest, with_eos=False)
        self.count, self.split_examples = self._texts.count, self._texts.split_examples

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        lengths = self._texts.sizes(indices, noise_key)["targets"]
        inputs, targets = self._noise.sizes(lengths, random_bits(noise_key, indices), self._room)
        return {"inputs": len(self._prefix) + inputs + 1, "targets": targets + 1}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        texts = self._texts.read(indices, noise_key)
        keys = random_bits(noise_key, indices)
        inputs, targets = self._noise.apply(texts.features["targets"], keys, self._room)
        features = {
            "inputs": inputs.prepend(self._prefix).append(self._eos_id),
            "targets": targets.append(self._eos_id),
        }
        return Contents(features, texts.examples)


class PairedSegments:
    """Inputs with their targets, each truncated to its row.

    Several targets of one input are subsegments. Those that do not fit go on in a further segment, which
    repeats the input. With no `separator` an input has no EOS unless it is empty, and keeps its end.
    """

    def __init__(self, cache: TokenCache, lengths: Mapping[str, int], separator: bool = True):
        self._features, self._limits, self.separator = cache.features, lengths, separator
        self.count, self.split_examples = cache.num_examples, 0
        self._target_counts, self._firsts = None, cache.first_targets
        if cache.first_targets is not None:
            owners = ragged.owners(np.diff(cache.first_targets))
            sizes = self._lengths("targets", np.arange(len(owners)))
            limits = np.array([lengths["targets"]])
            self._target_counts = pack_in_order(sizes[None], limits, stops=cache.first_targets[owners + 1])
            self._first_targets = ragged.starts(self._target_counts)
            self._target_sizes = np.add.reduceat(sizes, self._first_targets)
            self._examples = owners[self._first_targets]
            self.count = len(self._examples)
            self.split_examples = int((np.bincount(self._examples) > 1).sum())

    def _lengths(self, key: str, texts: np.ndarray) -> np.ndarray:
        return np.minimum(self._uncut(key, texts), self._limits[key])

    def _uncut(self, key: str, texts: np.ndarray) -> np.ndarray:
        lengths = self._features[key].lengths(texts)
        return lengths if self.separator or key == "targets" else np.maximum(lengths - 1, 1)

    def truncated(self) -> dict[str, np.ndarray]:
        """For each key, whether each example has a text that is cut."""
        cut = {
            key: self._uncut(key, np.arange(len(x.offsets) - 1)) > self._limits[key]
            for key, x in self._features.items()
        }
        if self._firsts is not None:
            cut["targets"] = np.logical_or.reduceat(cut["targets"], self._firsts[:-1])
        return cut

    def _read(self, key: str, texts: np.ndarray) -> ragged.Ragged:
        feature = self._features[key]
        if key == "inputs" and not self.separator:
            lengths = self._lengths(key, texts)
            return feature.read(feature.offsets[texts] + self._uncut(key, texts) - lengths, lengths)
        runs = feature.read(feature.offsets[texts], self._lengths(key, texts))
        truncated = runs.lengths < feature.lengths(texts)
        runs.values[np.cumsum(runs.lengths)[truncated] - 1] = feature.eos_id
        return runs

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        if self._target_counts is None:
            return {key: self._lengths(key, indices) for key in self._limits}
        inputs = self._lengths("inputs", self._examples[indices])
        return {"inputs": inputs, "targets": self._target_sizes[indices]}

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        examples, targets, counts = indices, indices, None
        if self._target_counts is not None:
            examples, counts = self._examples[indices], self._target_counts[indices]
            targets = ragged.ranges(self._first_targets[indices], counts)
        features = {"inputs": self._read("inputs", examples), "targets": self._read("targets", targets)}
        return Contents(features, examples, counts)


PlainSegments = TextSegments | FullRowSegments | NoisedSegments | PairedSegments
