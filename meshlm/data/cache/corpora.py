"""A corpus: shards that can be tokenized one by one. And building its cache with other processes."""

import abc
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from meshlm.data.cache.storage import Entry, digest, temporary_folder
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.cache.writer import TokenWriter, token_writer
from meshlm.data.encoding import Encoder
from meshlm.data.reading.notes import keeping_notes, warn_once
from meshlm.data.reading.splits import Split, changed_while_read
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError

_logger = logging.getLogger(__name__)

# Shards are tokenized in parts of about this size. An interruption loses at most a part for each process.
PART_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Team:
    """This process's number among those that need the same data, and how many they are."""

    index: int = 0
    count: int = 1


class Corpus(abc.ABC):
    """One split of one source, or of one member of a mixture.

    Attributes:
        vocabularies: one for each feature that is stored.
        random: whether its examples are to be drawn again for each epoch.
        repeatable: whether one seed always gives the same examples.
        cacheable: whether `key` covers all that its tokens depend on.
    """

    name: str
    vocabularies: Mapping[str, Vocabulary]
    attributes: Sequence[str] = ()
    random = False
    repeatable = True
    cacheable = True

    @property
    @abc.abstractmethod
    def sizes(self) -> Sequence[int]:
        """The bytes of each shard."""

    @abc.abstractmethod
    def parts(self) -> list[range]:
        """Divides the shards into groups of about `PART_BYTES`."""

    @abc.abstractmethod
    def key(self, shards: range) -> object:
        """A JSON value that changes whenever the tokens of a part would."""

    @abc.abstractmethod
    def write(
        self, writer: TokenWriter, shards: range, *, seed: int | None = None, limit: int | None = None
    ) -> None:
        """Tokenizes a part or one shard, or its first `limit` examples. No `seed` means a fixed draw."""

    def repeat_notes(self, cache: TokenCache) -> None:  # noqa: B027
        """Says again what its readers said when the cache was built."""


class TextCorpus(Corpus):
    """The text of a split."""

    def __init__(self, name: str, split: Split, encoder: Encoder):
        self.name, self._split, self.attributes = name, split, encoder.vocabularies.attributes
        keys = ("inputs", "targets") if split.source.paired else ("targets",)
        self.vocabularies = {key: getattr(encoder.vocabularies, key) for key in keys}
        self._encoder = encoder if split.source.paired else dataclasses.replace(encoder, task_prefix="")

    @functools.cached_property
    def sizes(self) -> Sequence[int]:
        return [self._split.shards[number].size() for number in self._split.numbers]

    def parts(self) -> list[range]:
        starts, filled = [0], 0
        for number, size in enumerate(self.sizes):
            if filled and filled + size > PART_BYTES:
                starts, filled = [*starts, number], 0
            filled += size
        return list(itertools.starmap(range, itertools.pairwise([*starts, len(self.sizes)])))

    def key(self, shards: range) -> object:
        joined = self._split.source.paired and not self._encoder.vocabularies.separator
        return [self._split.narrowed(shards).content_key(), self._encoder.task_prefix, *["joined"] * joined]

    def write(
        self, writer: TokenWriter, shards: range, *, seed: int | None = None, limit: int | None = None
    ) -> None:
        if shards.start == 0:
            self._split.check_has_text()
        with keeping_notes() as notes:
            writer.add_text(itertools.islice(self._split.narrowed(shards).read(), limit), self._encoder)
        # The same content may next be found under another name.
        for number, shard in enumerate(self._split.shards) if notes else ():
            writer.notes += [
                f"{number}\0{x.removeprefix(shard.name)}" for x in notes if _is_about(x, shard.name)
            ]

    def repeat_notes(self, cache: TokenCache) -> None:
        for number, _, rest in (each.partition("\0") for each in cache.notes):
            warn_once(self._split.shards[min(int(number), len(self._split.shards) - 1)].name + rest)


def _is_about(message: str, path: str) -> bool:
    return message.startswith(path) and not message[len(path) : len(path) + 1].isalnum()


class CacheBuild:
    """The cache of a corpus, built in parts that any process can take, and then joined."""

    def __init__(self, corpus: Corpus):
        self._corpus, self.parts = corpus, corpus.parts()
        self._keys = [corpus.key(part) for part in self.parts]
        vocabularies = {key: vocabulary.fingerprint for key, vocabulary in corpus.vocabularies.items()}
        self._key = digest([self._keys, vocabularies, *corpus.attributes])
        # An object store keeps the parts, which each host joins for itself.
        self._whole = Entry("tokens", self._key, local_only=len(self.parts) > 1)

    def take(self, number: int, *, wait: bool = False) -> None:
        """Builds or fetches a part, unless that is done or another process on this disk is doing it."""
        if not self._whole.is_whole():
            self._entry(number).ensure(functools.partial(self._write_part, number), wait=wait)

    def open(self) -> TokenCache:
        if len(self.parts) == 1:
            self.take(0, wait=True)
        else:
            self._whole.ensure(self._join)
            for number in range(len(self.parts)):
                self._entry(number).remove_local_copy()
        self._corpus.repeat_notes(cache := TokenCache(self._whole.folder))
        return cache

    def _entry(self, number: int) -> Entry:
        return self._whole if len(self.parts) == 1 else Entry("parts", [self._key, number])

    def _write_part(self, number: int, folder: Path) -> None:
        corpus, count = self._corpus, len(self.parts)
        _logger.info("Tokenizing %s%s.", corpus.name, f", part {number + 1} of {count}" if count > 1 else "")
        with token_writer(folder, corpus.vocabularies, corpus.attributes) as writer:
            corpus.write(writer, self.parts[number])
        if corpus.key(self.parts[number]) != self._keys[number]:
            raise changed_while_read(corpus.name)

    def _join(self, folder: Path) -> None:
        with token_writer(folder, self._corpus.vocabularies, self._corpus.attributes) as writer:
            for number in range(len(self.parts)):
                writer.add_cache(self._entry(number).ensure(functools.partial(self._write_part, number)))


def build_share(corpora: Sequence[Corpus], team: Team) -> None:
    """Builds the parts that fall to this process, and no others."""
    jobs = _jobs([CacheBuild(corpus) for corpus in corpora if corpus.cacheable])
    for job in jobs[team.index :: team.count]:
        job()


def open_caches(corpora: Sequence[Corpus], team: Team) -> list[TokenCache]:
    """Returns the tokens of each corpus, building what is missing.

    A process does its share and then whatever it finds undone. So none depends on another, or needs to know
    whether they share a cache. It takes the rest from the far end, which their owners come to last.
    """
    builds = {corpus: CacheBuild(corpus) for corpus in corpora if corpus.cacheable}
    jobs = _jobs(list(builds.values()))
    others = [job for number, job in enumerate(jobs) if number % team.count != team.index]
    for job in (*jobs[team.index :: team.count], *reversed(others)):
        job()
    return [
        require_examples(builds[corpus].open(), corpus.name) if corpus in builds else whole_draw(corpus, None)
        for corpus in corpora
    ]


def _jobs(builds: Sequence[CacheBuild]) -> list[Callable[[], None]]:
    return [functools.partial(build.take, number) for build in builds for number in range(len(build.parts))]


def whole_draw(corpus: Corpus, seed: int | None) -> TokenCache:
    return temporary_cache(corpus, corpus.parts(), corpus.name, seed=seed)


def temporary_cache(
    corpus: Corpus, groups: Sequence[range], name: str, *, seed: int | None = None, limit: int | None = None
) -> TokenCache:
    """Tokenizes groups of shards for this process alone. The disk space is freed with the result."""
    with temporary_folder() as folder:
        with token_writer(folder, corpus.vocabularies, corpus.attributes) as writer:
            for shards in groups:
                corpus.write(writer, shards, seed=seed, limit=limit)
        return require_examples(TokenCache(folder), name)


def require_examples(cache: TokenCache, name: str) -> TokenCache:
    if not cache.num_examples:
        raise UserError(f"There are no examples in {name}. Check the data, and whatever filters it.")
    return cache
