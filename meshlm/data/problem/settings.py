"""A problem: which files to read, how to tokenize them, and how to lay them out in rows."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping

from meshlm.data.cache.corpora import Team
from meshlm.data.chunks import Streaming
from meshlm.data.dataset import Dataset, RowKind
from meshlm.data.encoding import Encoder
from meshlm.data.mixtures import Mixing
from meshlm.data.noise import Noise
from meshlm.data.parallel_streams import ParallelStreams
from meshlm.data.problem.checks import check_problem
from meshlm.data.problem.datasets import open_dataset
from meshlm.data.problem.splits import find_split, is_named, known_split, training_splits
from meshlm.data.problem.vocabularies import build_vocabularies
from meshlm.data.reading.sources import Example, Source, TextFiles
from meshlm.data.reading.splits import ShardedSource
from meshlm.data.task_source import OpenTask, TaskSource
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.vocabularies.recipes import VocabularyRecipe
from meshlm.data.vocabularies.saved import Vocabularies

_ALONE = Team()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything that decides the batches, but for their size and the seed.

    Attributes:
        source: the files' format, a TFDS data set or a seqio Task.
        vocabulary: how to make the vocabulary, or None when a checkpoint or a Task brings it.
        input_vocabulary: a separate one for the inputs, or None to share.
        train_file, validation_file, test_file: a name or glob, or a list of them.
        data_dir: the folder that relative names are in.
        folder: the data set's usual subfolder of `data_dir`, used if it is there.
        stand_ins: for a file's name, another to read if that one is not there.
        holdout: the share of training examples to validate on when there is no `validation_file`.
        sequence_length: the targets' row length.
        input_length: the inputs' row length, or None for the same.
        rows: "packed" (several examples a row), "padded" (one) or "stream" (continuous text).
        task_prefix: text to put before every input.
        noise: makes inputs and targets out of plain text.
        attributes: the settings for a source of labelled sentences.
        shuffle: whether training visits the examples in a new random order each epoch.
        mixing: makes a mixture of the names in `train_file`.
        streaming: reads the training data as a stream, in place of caching it.
        parallel_streams: gives each row of a batch its own part of continuous training text.
        separator: whether a language model reads an EOS between an input and its target. None keeps what its
            `init_checkpoint` has: none for a pretrained causal model. A model trained from scratch gets one.
        format_version: that of the model folder in which the run began, whose way of making and holding out
            examples it keeps.
    """

    source: Source | ShardedSource | TaskSource = dataclasses.field(default_factory=TextFiles)
    vocabulary: VocabularyRecipe | None = None
    input_vocabulary: VocabularyRecipe | None = None
    train_file: str | list[str] | tuple[str, ...] | None = None
    validation_file: str | list[str] | tuple[str, ...] | None = None
    test_file: str | list[str] | tuple[str, ...] | None = None
    data_dir: str | None = None
    folder: str | None = None
    stand_ins: Mapping[str, str] | None = None
    holdout: float = 0.0
    sequence_length: int = 256
    input_length: int | None = None
    rows: RowKind = "packed"
    task_prefix: str = ""
    noise: Noise | None = None
    attributes: Attributes | None = None
    shuffle: bool = True
    mixing: Mixing | None = None
    streaming: Streaming | None = None
    parallel_streams: ParallelStreams | None = None
    separator: bool | None = None
    format_version: int = 2

    def __post_init__(self) -> None:
        check_problem(self)

    @property
    def paired(self) -> bool:
        """Whether batches have inputs."""
        return self.source.paired or self.noise is not None or self.attributes is not None

    @property
    def lengths(self) -> dict[str, int]:
        """The row length of each key."""
        inputs = {"inputs": self.input_length or self.sequence_length} if self.paired else {}
        return {**inputs, "targets": self.sequence_length}

    @property
    def holds_out(self) -> bool:
        """Whether the validation split is taken out of the training data."""
        return self.holdout > 0 and is_named(self, "train") and not is_named(self, "validation")

    def file_names(self, split: str) -> list[str]:
        names = getattr(self, f"{known_split(split)}_file") or []
        return [os.fspath(name) for name in (names if isinstance(names, list | tuple) else [names])]

    def has_split(self, split: str) -> bool:
        """Returns whether the settings name data for a split. It does not look for the files."""
        if self.task:
            return self.task.has_split(known_split(split))
        return is_named(self, split) or (split == "validation" and self.holds_out)

    def check_files(self) -> None:
        """Fails if the training or validation data is missing or empty. It reads only its start."""
        if self.task:
            self.task.check()
            return
        for member in training_splits(self).values():
            member.check_has_text()
        if is_named(self, "validation"):
            find_split(self, "validation").check_has_text()

    def examples(self, split: str) -> Iterator[Example]:
        """Yields the raw text, without the task prefix, in the order that `targets_example` numbers it."""
        if self.task:
            return self.task.examples(known_split(split))
        return (example for _, example in find_split(self, split).read() if example is not None)

    def build_vocabularies(self) -> Vocabularies:
        """Reads the vocabularies, or learns them from the training split."""
        return build_vocabularies(self)

    def encoder(self, vocabularies: Vocabularies) -> Encoder:
        """How its text becomes ids."""
        separator = vocabularies.separator or self.format_version == 1
        separator = separator if self.separator is None else self.separator
        # Noise, control codes and Tasks make inputs that end in EOS.
        separator |= (
            self.noise is not None or self.attributes is not None or isinstance(self.source, TaskSource)
        )
        return Encoder(
            dataclasses.replace(vocabularies, separator=separator), self.task_prefix, self.format_version > 1
        )

    def dataset(self, split: str, vocabularies: Vocabularies, team: Team = _ALONE) -> Dataset:
        """Opens a split's token cache, first building what is missing, in parallel with the `team`."""
        return open_dataset(self, split, vocabularies, team)

    @functools.cached_property
    def task(self) -> OpenTask | None:
        """The source's Tasks, if it has any. They must be registered by now."""
        return self.source.open(self.lengths, self.data_dir) if isinstance(self.source, TaskSource) else None
