"""Training data that is tokenized as it is needed: a stream of shards, or a random Task's fresh draws.

Either is an endless series of chunks. Chunk N depends on the seed and N alone, so a resumed run tokenizes
one chunk again, and there is no iterator to save.
"""

import abc
import concurrent.futures
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from meshlm.data.cache.corpora import Corpus, temporary_cache, whole_draw
from meshlm.data.cache.storage import digest
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.dataset import Dataset
from meshlm.data.packing import Batch
from meshlm.data.randomness import Permutation, random_key
from meshlm.data.report import DataReport
from meshlm.data.rows import Rows
from meshlm.errors import UserError, require_positive

_logger = logging.getLogger(__name__)

_SAMPLE_EXAMPLES = 1000

Arrange = Callable[[TokenCache], Dataset]
"""Lays tokens out as the problem says."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streaming:
    """Tokenizes the training data a chunk at a time, as it is needed, and does not keep it.

    Attributes:
        shards_per_chunk: the files in a chunk. Examples are shuffled within it.
    """

    shards_per_chunk: int = 4

    def __post_init__(self) -> None:
        require_positive(shards_per_chunk=self.shards_per_chunk)


class ChunkedDataset(Dataset, abc.ABC):
    """An epoch is a chunk. Reports and evaluation describe `sample`, which is the same for every seed."""

    scope: str
    chunks_in_pass = 1

    def __init__(self, corpus: Corpus, sample: TokenCache, arrange: Arrange):
        self._corpus, self._arrange, self._sample = corpus, arrange, arrange(sample)
        self.split, self.lengths = self._sample.split, self._sample.lengths
        self.fingerprint, self.num_examples = sample.fingerprint, sample.num_examples
        self._chunks: dict[tuple[int, int], concurrent.futures.Future[Dataset]] = {}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _make(self, seed: int, number: int) -> Dataset: ...

    def usual_segments(self) -> Fraction:
        """How many segments a chunk has on average, as near as can be told without reading them all."""
        return Fraction(self._sample.segments().count)

    def chunk(self, seed: int, number: int) -> Dataset:
        """Returns a chunk, and starts on the next in the background."""
        with self._lock:
            wanted = self._chunks.get((seed, number)) or self._start(seed, number)
        chunk = wanted.result()
        with self._lock:
            following = self._chunks.get((seed, number + 1)) or self._start(seed, number + 1)
            self._chunks = {(seed, number): wanted, (seed, number + 1): following}
        return chunk

    def _start(self, seed: int, number: int) -> concurrent.futures.Future[Dataset]:
        future: concurrent.futures.Future[Dataset] = concurrent.futures.Future()

        def make() -> None:
            try:
                future.set_result(self._make(seed, number))
            except BaseException as error:
                future.set_exception(error)

        # Not a daemon, which Python would freeze in the middle of a library's native code at exit.
        threading.Thread(target=make, name="meshlm-chunk", daemon=False).start()
        self._chunks[seed, number] = future
        return future

    def _training_rows(self, seed: int, epoch: int) -> Rows:
        return self.chunk(seed, epoch)._training_rows(seed, epoch)

    @functools.cached_property
    def _evaluation_rows(self) -> Rows:
        return self._sample._evaluation_rows

    def sample_batch(self, rows: int) -> Batch:
        return self._sample.sample_batch(rows)

    def warnings(self) -> list[str]:
        return self._sample.warnings()

    def report(self) -> DataReport:
        return dataclasses.replace(self._sample.report(), scope=self.scope)


class RedrawnDataset(ChunkedDataset):
    """Each chunk is the whole corpus, drawn with another seed."""

    scope = "one draw of its random preprocessing"

    def _make(self, seed: int, number: int) -> Dataset:
        return self._arrange(whole_draw(self._corpus, int(random_key("draw", seed, number))))


class StreamedDataset(ChunkedDataset):
    """Each pass deals the shards, in a new order, into chunks of about equally many."""

    scope = f"a stream, of which only the first {_SAMPLE_EXAMPLES:,} examples are read here"

    def __init__(self, corpus: Corpus, arrange: Arrange, streaming: Streaming, shuffle: bool):
        if not all(corpus.sizes):
            raise UserError(f"File {corpus.sizes.index(0) + 1} of {corpus.name} is empty. Remove it.")
        name = f"the first file of {corpus.name}"
        super().__init__(corpus, temporary_cache(corpus, [range(1)], name, limit=_SAMPLE_EXAMPLES), arrange)
        self.fingerprint = digest([self.fingerprint, list(corpus.sizes)])
        self._shuffle, self.chunks_in_pass = shuffle, -(-len(corpus.sizes) // streaming.shards_per_chunk)
        _logger.info(
            "Streaming %s: %d shards in %d chunks. Each chunk counts as an epoch.",
            corpus.name,
            len(corpus.sizes),
            self.chunks_in_pass,
        )

    def usual_segments(self) -> Fraction:
        corpus = self._corpus
        first = self._arrange(temporary_cache(corpus, [range(1)], corpus.name)).segments().count
        return Fraction(first * sum(corpus.sizes), corpus.sizes[0] * self.chunks_in_pass)

    def warnings(self) -> list[str]:
        return []  # Each chunk gives its own.

    def _make(self, seed: int, number: int) -> Dataset:
        passes, place = divmod(number, self.chunks_in_pass)
        order = np.arange(len(self._corpus.sizes))
        if self._shuffle:
            order = Permutation(len(order), random_key("shards", seed, passes))[order]
        shards = np.array_split(order, self.chunks_in_pass)[place].tolist()
        name = f"{self._corpus.name}, chunk {number + 1}"
        groups, draw = [range(shard, shard + 1) for shard in shards], int(random_key("draw", seed, passes))
        chunk = self._arrange(temporary_cache(self._corpus, groups, name, seed=draw))
        for warning in chunk.warnings() if passes == 0 else ():
            _logger.warning("Chunk %d of %s", number + 1, warning)
        return chunk
