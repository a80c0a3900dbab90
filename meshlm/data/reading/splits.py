"""The raw examples of one split: its shards, less or only the examples that are held out."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from meshlm.data.cache.keys import settings_key
from meshlm.data.cache.storage import cached_folder, file_digest
from meshlm.data.holdout import Census, Holdout
from meshlm.data.reading.lines import extension
from meshlm.data.reading.locations import file_size
from meshlm.data.reading.sources import Example, Source
from meshlm.errors import UserError
from meshlm.formats import MODEL_FOLDER


class Shard(Protocol):
    """Examples that can be read without the others: usually one file."""

    @property
    def name(self) -> str: ...

    def size(self) -> int:
        """Roughly, its bytes."""

    def key(self) -> object:
        """A JSON value that changes with its content."""

    def read(self) -> Iterator[Example | None]: ...


@runtime_checkable
class ShardedSource(Protocol):
    """A source of text that finds its own data, so that `train_file` and the like are not set."""

    @property
    def paired(self) -> bool: ...

    def has_split(self, split: str) -> bool: ...

    def shards(self, split: str, data_dir: str | None) -> Sequence[Shard]: ...


@dataclasses.dataclass(frozen=True)
class FileShard:
    """The file, or with suffixes the files, that a source reads for one name."""

    source: Source
    name: str

    def size(self) -> int:
        return sum(file_size(self.name + suffix) for suffix in suffixes_of(self.source))

    def key(self) -> object:
        # A file's ending decides how it is parsed.
        paths = [self.name + suffix for suffix in suffixes_of(self.source)]
        return [[file_digest(path), extension(path)] for path in paths]

    def read(self) -> Iterator[Example | None]:
        return self.source.read(self.name)


@dataclasses.dataclass(frozen=True)
class Split:
    """The examples that `source` reads from `shards`. `setting` is the option that named them.

    Attributes:
        only: the shards to read, if not all. What is held out is still decided over all of them.
        version: `Problem.format_version`.
    """

    source: Source | ShardedSource
    shards: Sequence[Shard]
    setting: str
    holdout: Holdout | None = None
    only: range | None = None
    version: int = MODEL_FOLDER.version
    # Narrowed splits share the list.
    _known: list[Census] = dataclasses.field(default_factory=list, repr=False, compare=False)

    @property
    def numbers(self) -> range:
        """The shards that are read."""
        return range(len(self.shards)) if self.only is None else self.only

    def narrowed(self, places: range) -> "Split":
        """The shards at these places among its own."""
        return dataclasses.replace(self, only=self.numbers[places.start : places.stop : places.step])

    def describe(self) -> str:
        others = len(self.numbers) - 1
        return self.shards[self.numbers[0]].name + (f" and {others} more" if others else "")

    def check_has_text(self) -> None:
        """Reads as far as the first example that is not blank."""
        for _, example in self._read_all():
            if example and any(text.strip() for text in (example.inputs or "", *example.targets)):
                return
        raise UserError(f"{self.setting}: {self.describe()} is empty. Give a file that holds examples.")

    def cached(self, kind: str, options: object, build: Callable[[Path], object]) -> Path:
        """Returns a cache entry that is made from this split and `options`."""
        content = self.content_key()

        def build_and_check(folder: Path) -> None:
            self.check_has_text()
            build(folder)
            if self.content_key() != content:
                raise changed_while_read(self.describe())

        return cached_folder(kind, [content, options], build_and_check)

    def content_key(self) -> object:
        holdout = self.holdout and [*self.holdout.key(self._census), *self._place()]
        key = [settings_key(self.source), [self.shards[number].key() for number in self.numbers], holdout]
        return key if self.version == 1 else [*key, self.version]

    def read(self) -> Iterator[tuple[str, Example | None]]:
        """Yields each example with its file's path, and None for each blank line that is skipped."""
        if self.holdout is None:
            yield from self._read_all()
            return
        held, wanted = iter(self._held_out()), self.holdout.side == "held"
        for path, example in self._read_all():
            if (example is not None and bool(next(held, False))) == wanted:
                yield path, example

    def _held_out(self) -> np.ndarray:
        """Returns whether each example from the first shard on is held out."""
        assert self.holdout is not None and self.numbers.step == 1
        return self.holdout.choose(self._census, self.describe())[self._place()[0] :]

    def _place(self) -> tuple[int, int]:
        """The examples in the shards before its first, and in all."""
        return sum(self._census.counts[: self.numbers[0]]), sum(self._census.counts)

    @property
    def _census(self) -> Census:
        assert self.holdout is not None
        if not self._known:
            whole = dataclasses.replace(self, holdout=None, only=None)
            self._known.append(self.holdout.census(whole.cached, [shard.read for shard in self.shards]))
        return self._known[0]

    def _read_all(self) -> Iterator[tuple[str, Example | None]]:
        paired, labelled = self.source.paired, is_labelled(self.source)
        for shard in (self.shards[number] for number in self.numbers):
            path = shard.name
            for example in shard.read():
                if example is not None and not _is_well_formed(example, paired):
                    shape = "text, (target, ...)" if paired else "None, (text,)"
                    raise UserError(
                        f"{type(self.source).__name__} has paired = {paired}, so it must yield "
                        f"Example({shape}), but for {path} it gave {repr(example)[:200]}."
                    )
                if example is not None and labelled and not example.attribute:
                    raise UserError(
                        f"{path}, line {example.line}: the example has no attribute. Give it one."
                    )
                yield path, example


def changed_while_read(name: str) -> UserError:
    return UserError(f"{name} changed while it was read. Run again once it is written.")


def _is_well_formed(example: Example, paired: bool) -> bool:
    if not isinstance(example, Example) or isinstance(example.targets, str):
        return False
    if paired:
        return example.inputs is not None and len(example.targets) > 0
    return example.inputs is None and len(example.targets) == 1


def is_labelled(source: object) -> bool:
    return getattr(source, "labelled", False)


def suffixes_of(source: Source) -> tuple[str, ...]:
    return tuple(getattr(source, "suffixes", ("",)))
