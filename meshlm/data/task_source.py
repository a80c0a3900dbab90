"""What a problem needs from a source that tokenizes its own examples, as a seqio Task does."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol, runtime_checkable

from meshlm.data.cache.corpora import Corpus
from meshlm.data.reading.sources import Example
from meshlm.data.vocabularies.saved import Vocabularies


@dataclasses.dataclass(frozen=True)
class Member:
    """A corpus to train on, and its rate among the others."""

    corpus: Corpus
    rate: float = 1.0


class OpenTask(Protocol):
    def has_split(self, split: str) -> bool: ...

    def check(self) -> None:
        """Fails if the training or validation data is missing, or is not what a model can take."""

    def vocabularies(self) -> Vocabularies: ...

    def members(self, vocabularies: Vocabularies) -> dict[str, Member]:
        """The training data, by name. Refuses vocabularies whose ids are not its own."""

    def evaluation_corpus(self, split: str, vocabularies: Vocabularies) -> Corpus: ...

    def examples(self, split: str) -> Iterator[Example]: ...


@runtime_checkable
class TaskSource(Protocol):
    @property
    def paired(self) -> bool: ...

    def open(self, lengths: Mapping[str, int], data_dir: str | None) -> OpenTask: ...
