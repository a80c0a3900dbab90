"""A tokenized split, ready to give batches."""

import copy
import functools
from typing import Literal, cast

import numpy as np

from meshlm.data.batches import Batches, TrainingBatches
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.holdout import among
from meshlm.data.packing import Batch
from meshlm.data.randomness import random_key
from meshlm.data.report import DataReport, FeatureReport, describe_feature, list_losses
from meshlm.data.rows import WINDOW, PackedRows, PaddedRows, Rows, StreamRows
from meshlm.data.segments import FullRowSegments, PairedSegments, PlainSegments, Segments

RowKind = Literal["packed", "padded", "stream"]


class Dataset:
    """One split of a problem. `Problem.dataset` makes it.

    Attributes:
        fingerprint: a hash of the examples' tokens, however they were divided into files.
        lengths: the row length of "targets", and of "inputs" if batches have them.
    """

    def __init__(
        self,
        cache: TokenCache,
        *,
        split: str,
        lengths: dict[str, int],
        rows: RowKind,
        shuffle: bool,
        segments: Segments | None,
    ):
        self.split, self.lengths = split, lengths
        self.fingerprint, self.num_examples = cache.fingerprint, cache.num_examples
        self._cache, self._row_kind, self._shuffle = cache, rows, shuffle
        self._segments = segments  # None for a stream.
        self._truncate_to = lengths if "inputs" in cache.features else {}
        if isinstance(segments, PairedSegments) and not segments.separator:  # The cache has an EOS more.
            self._truncate_to = lengths | {"inputs": lengths["inputs"] + 1}

    def training_batches(self, batch_size: int, seed: int) -> TrainingBatches:
        """Returns batches whose order and noise are drawn anew for each epoch."""
        rows_of_epoch = functools.partial(self._training_rows, seed)
        return TrainingBatches(rows_of_epoch, batch_size, sum(self.lengths.values()))

    def evaluation_batches(self, batch_size: int) -> Batches:
        """Returns the whole split in order, with noise that is always the same."""
        return Batches(self._evaluation_rows, batch_size, sum(self.lengths.values()))

    def sample_batch(self, rows: int) -> Batch:
        """Returns rows shaped like those of training, without planning an epoch or reading a chunk."""
        unpacked = copy.copy(self)
        unpacked._row_kind = "padded"
        return unpacked._rows(None, random_key("evaluation")).read(np.arange(rows))

    def segments(self) -> PlainSegments:
        """Returns the pieces that rows are made of, for a mixture to take from."""
        if self._segments is None:
            return FullRowSegments(self._cache.features["targets"], self.lengths["targets"])
        return cast(PlainSegments, self._segments)  # Labelled sentences cannot be mixed.

    def _training_rows(self, seed: int, epoch: int) -> Rows:
        shuffle_key = random_key("shuffle", seed, epoch) if self._shuffle else None
        return self._rows(shuffle_key, random_key("noise", seed, epoch))

    @functools.cached_property
    def _evaluation_rows(self) -> Rows:
        return self._rows(None, random_key("evaluation"))

    def _rows(self, shuffle_key: np.uint64 | None, noise_key: np.uint64) -> Rows:
        if self._segments is None:
            return StreamRows(self._cache.features["targets"], self.lengths["targets"], shuffle_key)
        kind = PackedRows if self._row_kind == "packed" else PaddedRows
        return kind(self._segments, self.lengths, shuffle_key, noise_key)

    def truncated(self) -> dict[str, np.ndarray]:
        """For each key that can be cut, whether it is in each example."""
        return self._segments.truncated() if isinstance(self._segments, PairedSegments) else {}

    def has_inputs(self, keys: np.ndarray) -> np.ndarray:
        """Whether each of these `input_keys` is that of one of its examples."""
        own = self._cache.input_keys
        return np.isin(keys, own[among(own, np.sort(keys))]) & (keys != 0)

    def warnings(self) -> list[str]:
        """Returns a sentence for each way in which text is skipped, cut or unknown. It plans no rows."""
        return list_losses(self.split, self._cache, self._feature_reports())

    def report(self) -> DataReport:
        """Describes the split. Rows are counted as for training on "train", and otherwise for evaluation."""
        training = self.split == "train"
        rows = (self._training_rows(0, 0) if training else self._evaluation_rows).count
        used = self._tokens_in_rows(random_key("noise", 0, 0) if training else random_key("evaluation"))
        return DataReport(
            split=self.split,
            examples=self.num_examples,
            skipped_blank_lines=self._cache.skipped_blank_lines,
            features=self._feature_reports(),
            rows=rows,
            fill={key: used[key] / (rows * length) for key, length in self.lengths.items()},
        )

    def _feature_reports(self) -> dict[str, FeatureReport]:
        split_examples = self._segments.split_examples if self._segments else 0
        return {
            key: describe_feature(
                feature,
                truncate_to=self._truncate_to.get(key),
                split_documents=split_examples if key == "targets" else 0,
            )
            for key, feature in self._cache.features.items()
        }

    def _tokens_in_rows(self, noise_key: np.uint64) -> dict[str, int]:
        if self._segments is None or "inputs" not in self.lengths:
            return {"targets": self._cache.features["targets"].num_tokens}
        totals = dict.fromkeys(self.lengths, 0)
        for first in range(0, self._segments.count, WINDOW):
            indices = np.arange(first, min(first + WINDOW, self._segments.count))
            sizes = self._segments.sizes(indices, noise_key)
            totals = {key: total + int(sizes[key].sum()) for key, total in totals.items()}
        return totals
