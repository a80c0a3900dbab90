"""A problem: which files to read, how to tokenize them, and how to lay them out in rows."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshlm.data.cache.corpora import Corpus, Team, TextCorpus, build_share, open_caches
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.chunks import RedrawnDataset, StreamedDataset, Streaming
from meshlm.data.dataset import Dataset, RowKind
from meshlm.data.mixtures import MixedDataset, Mixing
from meshlm.data.noise import Noise
from meshlm.data.parallel_streams import ParallelDataset, ParallelStreams
from meshlm.data.problem_checks import check_problem
from meshlm.data.reading.labelled import find_attributes
from meshlm.data.reading.sources import Example, Source, TextFiles
from meshlm.data.reading.split_files import SplitFiles
from meshlm.data.reading.splits import Holdout, ShardedSource, Split, settings_key
from meshlm.data.segments import NoisedSegments, PairedSegments, Segments, TextSegments
from meshlm.data.task_source import Member, OpenTask, TaskSource
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.transfer.dataset import TransferDataset
from meshlm.data.vocabularies.recipes import VocabularyRecipe
from meshlm.data.vocabularies.saved import Vocabularies, load_vocabulary
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError, suggestion

_logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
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
        return self.holdout > 0 and self._is_named("train") and not self._is_named("validation")

    def file_names(self, split: str) -> list[str]:
        names = getattr(self, f"{_known(split)}_file") or []
        return [os.fspath(name) for name in (names if isinstance(names, list | tuple) else [names])]

    def has_split(self, split: str) -> bool:
        """Returns whether the settings name data for a split. It does not look for the files."""
        if self.task:
            return self.task.has_split(_known(split))
        return self._is_named(split) or (split == "validation" and self.holds_out)

    def check_files(self) -> None:
        """Fails if the training or validation data is missing or empty. It reads only its start."""
        if self.task:
            self.task.check()
            return
        for member in self._training_splits().values():
            member.check_has_text()
        if self._is_named("validation"):
            self._split("validation").check_has_text()

    def examples(self, split: str) -> Iterator[Example]:
        """Yields the raw text, without the task prefix, in the order that `targets_example` numbers it."""
        if self.task:
            return self.task.examples(_known(split))
        return (example for _, example in self._split(split).read() if example is not None)

    def build_vocabularies(self) -> Vocabularies:
        """Reads the vocabularies, or learns them from the training split."""
        if self.vocabulary is None:
            if self.task:
                return self.task.vocabularies()
            raise UserError(
                "There is no vocabulary. Set Problem.vocabulary, or init_checkpoint to bring one."
            )
        if self.input_vocabulary is None:
            attributes = self.attribute_names() if self.attributes else ()
            shared = self._build_vocabulary(self.vocabulary, ("inputs", "targets"))
            return Vocabularies(shared, shared, attributes)
        return Vocabularies(
            self._build_vocabulary(self.input_vocabulary, ("inputs",)),
            self._build_vocabulary(self.vocabulary, ("targets",)),
        )

    def with_attributes(self, vocabularies: Vocabularies) -> Vocabularies:
        """The vocabularies, with this problem's attributes in place of any others."""
        return dataclasses.replace(vocabularies, attributes=self.attribute_names() if self.attributes else ())

    def attribute_names(self) -> tuple[str, ...]:
        """The attributes of the training split, in alphabetical order. Held-out examples count too."""
        train = dataclasses.replace(self._split("train"), holdout=None)

        def find(folder: Path) -> None:
            (folder / "names").write_text(json.dumps(find_attributes(train.read())))

        return tuple(json.loads((train.cached("attributes", None, find) / "names").read_text()))

    def _build_vocabulary(self, recipe: VocabularyRecipe, keys: tuple[str, ...]) -> Vocabulary:
        codes = self.attributes.code_texts(self.attribute_names()) if self.attributes else []

        def texts() -> Iterator[str]:
            if "inputs" in keys and self.noise is not None and self.task_prefix:
                yield self.task_prefix
            yield from codes
            for example in filter(None, (example for _, example in self._vocabulary_split().read())):
                if "inputs" in keys and example.inputs is not None:
                    yield self.task_prefix + example.inputs
                if "targets" in keys:
                    yield from example.targets

        if not getattr(recipe, "learns", False):
            return recipe.build(texts())
        train = self._vocabulary_split()

        def learn(folder: Path) -> None:
            _logger.info("Learning a %s vocabulary from %s.", type(recipe).__name__, train.describe())
            recipe.build(texts()).save(folder)

        options = [settings_key(recipe), keys, self.task_prefix, *codes]
        return load_vocabulary(train.cached("vocabularies", options, learn))

    def _vocabulary_split(self) -> Split:
        """The text to learn from. Of a stream, that is one chunk's worth from all over each member."""
        train = self._split("train")
        if not self.streaming:
            return train
        chosen = [
            member.numbers[:: -(-len(member.numbers) // self.streaming.shards_per_chunk)]
            for member in self._training_splits().values()
        ]
        return dataclasses.replace(train, shards=[train.shards[n] for numbers in chosen for n in numbers])

    def tokenize_share(self, vocabularies: Vocabularies, team: Team) -> None:
        """Builds only this process's share of the training split's cache."""
        if not self.streaming:
            build_share([member.corpus for member in self._members(vocabularies).values()], team)

    def dataset(self, split: str, vocabularies: Vocabularies, team: Team = _ALONE) -> Dataset:
        """Opens a split's token cache, first building what is missing, in parallel with the `team`."""
        if self.paired and not self.source.paired and not vocabularies.shared:
            raise UserError("Inputs that noise makes need the targets' vocabulary, and this model has two.")
        if split == "train":
            return self._training_dataset(vocabularies, team)
        if self.task:
            corpus = self.task.evaluation_corpus(_known(split), vocabularies)
        else:
            corpus = self._text_corpus(split, self._split(split), vocabularies)
        _check_repeatable(corpus, team)
        [cache] = open_caches([corpus], team)
        if self.holds_out and split == "validation":
            _logger.info(
                "There is no validation_file, so %s training examples (%g%%) are held out for validation.",
                f"{cache.num_examples:,}",
                100 * self.holdout,
            )
        return self._arranged(split, vocabularies, cache)

    def _training_dataset(self, vocabularies: Vocabularies, team: Team) -> Dataset:
        members = self._members(vocabularies)
        if len(members) > 1 and not self.shuffle:
            raise UserError("A mixture is always shuffled. Set Problem.shuffle = True.")
        corpora = [member.corpus for member in members.values()]
        arrange = functools.partial(self._arranged, "train", vocabularies)
        for corpus in corpora:
            _check_repeatable(corpus, team)
        datasets: list[Dataset]
        if self.streaming:
            datasets = [StreamedDataset(each, arrange, self.streaming, self.shuffle) for each in corpora]
        else:
            datasets = [
                RedrawnDataset(corpus, cache, arrange) if corpus.random else arrange(cache)
                for corpus, cache in zip(corpora, open_caches(corpora, team), strict=True)
            ]
        if len(datasets) == 1:
            return datasets[0]
        mixing = self.mixing or Mixing(weights=[member.rate for member in members.values()])
        return MixedDataset(dict(zip(members, datasets, strict=True)), mixing, padded=self.rows != "packed")

    def _members(self, vocabularies: Vocabularies) -> dict[str, Member]:
        if self.task:
            return self.task.members(vocabularies)
        splits = self._training_splits().items()
        return {name: Member(self._text_corpus("train", each, vocabularies)) for name, each in splits}

    def _text_corpus(self, split: str, data: Split, vocabularies: Vocabularies) -> Corpus:
        return TextCorpus(f"the {split} split ({data.describe()})", data, vocabularies, self.task_prefix)

    def _arranged(self, split: str, vocabularies: Vocabularies, cache: TokenCache) -> Dataset:
        options: dict[str, Any] = {
            "split": split,
            "lengths": self.lengths,
            "rows": self.rows,
            "shuffle": self.shuffle,
        }
        if self.attributes is not None:
            return TransferDataset(cache, self.attributes, vocabularies, **options)
        if self.parallel_streams and split == "train":
            return ParallelDataset(cache, self.parallel_streams, **options)
        return Dataset(cache, segments=self._segments(cache, vocabularies.targets), **options)

    def _segments(self, cache: TokenCache, vocabulary: Vocabulary) -> Segments | None:
        targets = cache.features["targets"]
        if self.noise is not None:
            return NoisedSegments(
                targets, self.lengths, noise=self.noise, vocabulary=vocabulary, task_prefix=self.task_prefix
            )
        if self.paired:
            return PairedSegments(cache, self.lengths)
        return None if self.rows == "stream" else TextSegments(targets, self.sequence_length)

    @functools.cached_property
    def task(self) -> OpenTask | None:
        """The source's Tasks, if it has any. They must be registered by now."""
        return self.source.open(self.lengths, self.data_dir) if isinstance(self.source, TaskSource) else None

    def _is_named(self, split: str) -> bool:
        if isinstance(self.source, ShardedSource):
            return self.source.has_split(_known(split))
        return bool(self.file_names(split))

    def _split(self, split: str) -> Split:
        return self._find(split)[0]

    def _training_splits(self) -> dict[str, Split]:
        """The training split, or each member of the mixture."""
        whole, places = self._find("train")
        if self.mixing is None:
            return {"train": whole}
        return dict(zip(self.file_names("train"), map(whole.narrowed, places), strict=True))

    def _find(self, split: str) -> tuple[Split, list[range]]:
        source, holdout = self.source, None
        if isinstance(source, TaskSource):
            raise UserError(
                "A Task has its own vocabulary, so none can be learned. Unset Problem.vocabulary."
            )
        if self.holds_out and split in ("train", "validation"):
            # Taking scattered lines out of continuous text would break up both parts.
            holdout = Holdout(self.holdout, self.rows == "stream", "kept" if split == "train" else "held")
            split = "train"
        if isinstance(source, ShardedSource):
            shards = source.shards(_known(split), self.data_dir)
            return Split(source, shards, type(source).__name__, holdout), []
        names, setting = self.file_names(split), f"{split}_file"
        if not names:
            raise UserError(f"There is no {split} data. Set {setting}: --gin.{setting}=PATH.")
        return SplitFiles(source, names, setting, self.data_dir, self.folder, self.stand_ins or {}).find(
            holdout
        )


def _known(split: str) -> str:
    if split not in SPLITS:
        raise UserError(f"The split is {split!r}, not one of {SPLITS}.{suggestion(split, SPLITS)}")
    return split


def _check_repeatable(corpus: Corpus, team: Team) -> None:
    if corpus.repeatable:
        return
    fix = "Take its randomness from seqio.map_over_dataset(num_seeds=...)."
    cause = f"One seed gives different examples each time for {corpus.name}"
    if team.count > 1:
        raise UserError(f"{cause}, so the hosts would not agree on the batches. {fix}")
    _logger.warning("%s, so this run cannot be repeated or resumed exactly. %s", cause, fix)
