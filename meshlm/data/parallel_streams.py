"""Continuous text as recurrent models classically read it: one stream for each row of the batch."""

import dataclasses
import logging
from typing import Any

import numpy as np

from meshlm.data.batches import TrainingBatches
from meshlm.data.cache.tokens import CachedFeature, TokenCache
from meshlm.data.dataset import Dataset
from meshlm.data.packing import Batch
from meshlm.data.report import DataReport
from meshlm.data.rows import read_stream
from meshlm.errors import UserError, require_positive

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelStreams:
    """Cuts the training text into `batch_size` equal streams. Each batch has the next row of each.

    A row begins with the last token of the row before, so a model with no start token predicts every token
    but a stream's first. What is left of a stream after its last full row is not read.

    Attributes:
        max_tokens: read only this much of the text, EOS included.
    """

    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require_positive(max_tokens=self.max_tokens)


class _Rows:
    def __init__(self, feature: CachedFeature, tokens: int, length: int, streams: int):
        self._feature, self._length, self._streams, self._stride = feature, length, streams, tokens // streams
        if not 1 < length <= self._stride:
            raise UserError(
                f"{tokens:,} tokens make {streams} streams of {self._stride}, and sequence_length must be "
                f"from 2 to that, not {length}. Change it, or lower batch_size."
            )
        self.count = (self._stride - 1) // (length - 1) * streams
        self.unread = tokens - self.count * (length - 1) - streams

    def read(self, numbers: np.ndarray) -> Batch:
        batch, stream = np.divmod(numbers, self._streams)
        sizes = np.where(numbers < self.count, self._length, 0)
        return read_stream(
            self._feature, stream * self._stride + batch * (self._length - 1), sizes, self._length
        )


class ParallelDataset(Dataset):
    """A training split that is read as `ParallelStreams`."""

    def __init__(self, cache: TokenCache, options: ParallelStreams, **rest: Any):
        super().__init__(cache, segments=None, **rest)
        self._text = cache.features["targets"]
        self._tokens = min(self._text.num_tokens, options.max_tokens or self._text.num_tokens)

    def training_batches(self, batch_size: int, seed: int) -> TrainingBatches:
        rows = _Rows(self._text, self._tokens, self.lengths["targets"], batch_size)
        if rows.unread:
            _logger.warning(
                "train: %s of %s tokens come after the last full row of a stream, and are not read.",
                f"{rows.unread:,}",
                f"{self._tokens:,}",
            )
        return TrainingBatches(lambda epoch: rows, batch_size, self.lengths["targets"])

    def report(self) -> DataReport:
        """The batch size is not known here, so rows are counted for one stream."""
        rows = _Rows(self._text, self._tokens, self.lengths["targets"], 1).count
        scope = f"the whole text, except that the rows are those of {self._tokens:,} tokens in one stream"
        return dataclasses.replace(super().report(), rows=rows, fill={"targets": 1.0}, scope=scope)

    def warnings(self) -> list[str]:
        total = self._text.num_tokens
        unread = f"train: ParallelStreams.max_tokens reads the first {self._tokens:,} of {total:,} tokens."
        return super().warnings() + [unread] * (self._tokens < total)
