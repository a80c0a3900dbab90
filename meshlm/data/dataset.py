"""A tokenized split, ready to give batches."""

import dataclasses
import functools
from typing import Protocol, runtime_checkable

import numpy as np

from meshlm.data.batches import WINDOW, Batches, Epoch, TrainingBatches
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.carrying import CarriedBatches
from meshlm.data.holdout import isin_sorted
from meshlm.data.packing import Batch
from meshlm.data.randomness import random_key
from meshlm.data.raw_text import Described, RawText
from meshlm.data.report import DataReport, FeatureReport, describe_feature, list_warnings
from meshlm.data.segments import Segments, StreamSegments


@runtime_checkable
class Dataset(Protocol):
    """One split of a problem.

        dataset = problem.dataset("train", problem.build_vocabularies())
        for batch in dataset.training_batches(batch_size=8, seed=0).epoch(0): ...

    Attributes:
        fingerprint: a hash of the examples' tokens and columns, however they were divided into files.
        lengths: the row length of "targets", and of "inputs" if batches have them.
    """

    split: str
    lengths: dict[str, int]
    fingerprint: str
    num_examples: int

    @property
    def stride(self) -> int | None:
        """That of its sliding window, if its rows overlap."""
        return None

    def training_batches(self, batch_size: int, seed: int) -> TrainingBatches:
        """Returns batches whose order and noise are drawn anew for each epoch."""
        return TrainingBatches(functools.partial(self.epoch, seed), batch_size)

    def epoch(self, seed: int, number: int) -> Epoch:
        """Plans the rows of an epoch of training."""

    def evaluation_batches(self, batch_size: int) -> Batches:
        """Returns the whole split in order, with noise that is always the same."""

    def sample_batch(self, rows: int) -> Batch:
        """Returns rows shaped like those of training, without planning an epoch or reading a chunk."""

    def warnings(self) -> list[str]:
        """Returns a sentence for each way in which text is skipped, cut or unknown. It plans no rows."""

    def report(self) -> DataReport:
        """Describes the split. Rows are counted as for training on "train", and otherwise for evaluation."""

    def truncated(self) -> dict[str, np.ndarray]:
        """For each key of a pair, whether it is cut in each example."""
        return {}

    def describe(self, *, with_inputs: bool) -> Described | None:
        """Where each example is from and how long its text is, if the split was read from text."""
        return None

    def has_inputs(self, keys: np.ndarray) -> np.ndarray:
        """Whether each of these `input_keys` is known to be that of one of its examples."""
        return np.zeros(len(keys), bool)


class StreamableDataset(Dataset):
    """A split whose epochs may be the chunks of a stream.

    Attributes:
        carries: whether the rows that an epoch leaves over are batched with the next one's.
    """

    carries = False

    def training_batches(self, batch_size: int, seed: int) -> TrainingBatches:
        kind = CarriedBatches if self.carries else TrainingBatches
        return kind(functools.partial(self.epoch, seed), batch_size)


@dataclasses.dataclass(eq=False)
class CachedDataset(Dataset):
    """The segments of one token cache."""

    cache: TokenCache
    segments: Segments
    split: str
    packed: bool
    shuffle: bool
    raw_text: RawText | None = None

    def __post_init__(self) -> None:
        self.lengths = self.segments.lengths
        self.fingerprint, self.num_examples = self.cache.fingerprint, self.cache.num_examples

    @property
    def stride(self) -> int | None:
        return self.segments.stride

    def epoch(self, seed: int, number: int) -> Epoch:
        segments, key = self.segments, random_key("shuffle", seed, number) if self.shuffle else None
        if isinstance(segments, StreamSegments):  # It shuffles itself, as it moves its cuts too.
            segments, key = StreamSegments(self.cache, self.lengths["targets"], key), None
        return Epoch(
            segments, packed=self.packed, shuffle_key=key, noise_key=random_key("noise", seed, number)
        )

    def evaluation_batches(self, batch_size: int) -> Batches:
        return Batches(self._evaluation, batch_size)

    def sample_batch(self, rows: int) -> Batch:
        return self._in_order(packed=False).read(np.arange(rows))

    @functools.cached_property
    def _evaluation(self) -> Epoch:
        return self._in_order(packed=self.packed)

    def _in_order(self, *, packed: bool) -> Epoch:
        return Epoch(self.segments, packed=packed, shuffle_key=None, noise_key=random_key("evaluation"))

    def truncated(self) -> dict[str, np.ndarray]:
        features, firsts = self.cache.features, self.cache.first_targets
        if "inputs" not in features:
            return {}
        cut = {key: np.diff(feature.offsets) > self.segments.limits[key] for key, feature in features.items()}
        return (
            cut if firsts is None else cut | {"targets": np.logical_or.reduceat(cut["targets"], firsts[:-1])}
        )

    def describe(self, *, with_inputs: bool) -> Described | None:
        return self.raw_text.describe(with_inputs=with_inputs) if self.raw_text else None

    def has_inputs(self, keys: np.ndarray) -> np.ndarray:
        own = self.cache.input_keys
        return np.isin(keys, own[isin_sorted(own, np.sort(keys))]) & (keys != 0)

    def warnings(self) -> list[str]:
        return list_warnings(self.split, self.cache, self._feature_reports())

    def report(self) -> DataReport:
        epoch = self.epoch(0, 0) if self.split == "train" else self._evaluation
        used = dict.fromkeys(self.lengths, 0)
        for first in range(0, self.segments.count, WINDOW):
            indices = np.arange(first, min(first + WINDOW, self.segments.count))
            sizes = self.segments.sizes(indices, epoch.noise_key)
            used = {key: total + int(sizes[key].sum()) for key, total in used.items()}
        return DataReport(
            split=self.split,
            examples=self.num_examples,
            skipped_blank_lines=self.cache.skipped_blank_lines,
            features=self._feature_reports(),
            rows=epoch.count,
            fill={key: used[key] / (epoch.count * length) for key, length in self.lengths.items()},
        )

    def _feature_reports(self) -> dict[str, FeatureReport]:
        limits, split = self.segments.limits, self.segments.split_examples
        return {
            key: describe_feature(feature, limits.get(key, feature.num_tokens), split * (key == "targets"))
            for key, feature in self.cache.features.items()
        }
