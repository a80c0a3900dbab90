"""A problem: which data to read, how to tokenize it, and how to lay it out in rows."""

import dataclasses
import functools
import json
import logging
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from meshlm.data.cache.building import CacheBuilder, HostShard, build_parts
from meshlm.data.cache.keys import settings_key
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.chat.dataset import ChatDataset, ChatSegments
from meshlm.data.chat.files import ChatFiles
from meshlm.data.chat.template import ChatTemplate
from meshlm.data.chunks import ChunkedDataset, StreamedDataset, Streaming
from meshlm.data.columns import Column, declared_columns
from meshlm.data.corpus import Corpus, CorpusSource, TextCorpus
from meshlm.data.dataset import CachedDataset, Dataset
from meshlm.data.encoding import Encoder
from meshlm.data.features import Condition, Feature, sample_contents
from meshlm.data.holdout import Holdout, input_keys
from meshlm.data.mixtures import MixedDataset, Mixing
from meshlm.data.noise import Noise
from meshlm.data.numbering import Numbering
from meshlm.data.packing import Batch, fill_rows
from meshlm.data.parallel_streams import ParallelDataset, ParallelStreams
from meshlm.data.preferences import PreferenceFiles
from meshlm.data.raw_text import RawText
from meshlm.data.reading.files import FileSource, table_of
from meshlm.data.reading.locations import MissingData, is_absolute
from meshlm.data.reading.sources import Example, Source, TextFiles
from meshlm.data.report import refuse_mostly_unknown
from meshlm.data.segments import (
    NoisedSegments,
    PairedSegments,
    Segments,
    SlidingWindows,
    StreamSegments,
    TextSegments,
)
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.transfer.dataset import TransferDataset
from meshlm.data.transfer.names import find_attributes
from meshlm.data.transfer.rows import STAND_IN_NAMES, UsualRows
from meshlm.data.transfer.sentences import Sentences
from meshlm.data.vocabularies.recipes import VocabularyRecipe
from meshlm.data.vocabularies.saved import Vocabularies, load_vocabulary
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError, require_positive, suggestion
from meshlm.formats import FIRST_MODEL_FOLDER, MODEL_FOLDER
from meshlm.parameters import DATA_ORDER, EVALUATION, EXECUTION, PATH, VOCABULARY

_logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
RowKind = Literal["packed", "padded", "stream"]
# Files may move, since data is compared by its content.
_Names = str | list[str] | tuple[str, ...]
_Files = Annotated[_Names | None, PATH | EXECUTION]
_Sets = Annotated[_Names | dict[str, _Names] | None, PATH | EXECUTION]
_Recipe = Annotated[VocabularyRecipe | None, VOCABULARY | DATA_ORDER]
_ONE_HOST = HostShard()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything that decides the batches, but for their size and the seed.

    Attributes:
        source: the files' format, a TFDS data set or a seqio Task.
        vocabulary: how to make the vocabulary, or None when a checkpoint or a Task brings it.
        input_vocabulary: a separate one for the inputs, or None to share.
        train_file, validation_file, test_file: a name or glob, or a list of them. The last two may be a
            dictionary of those, whose sets are each evaluated and reported by name.
            Files on the Hugging Face hub are 'hf://datasets/OWNER/NAME/PATH'.
        data_dir: the folder that relative names are in.
        folder: the data set's usual subfolder of `data_dir`, used if it is there.
        stand_ins: for a file's name, another to read if that one is not there.
        holdout: the share of training examples to validate on when there is no `validation_file`.
        sequence_length: the targets' row length.
        input_length: the inputs' row length, or None for the same.
        rows: "packed" (several examples a row), "padded" (one) or "stream" (continuous text).
        evaluation_stride: scores continuous text in a window that slides by this many tokens, so that tokens
            have more of a row before them. By default rows do not overlap.
        task_prefix: text to put before every input.
        noise: makes inputs and targets out of plain text.
        attributes: the settings for a source of labelled sentences.
        shuffle: whether training visits the examples in a new random order each epoch.
        mixing: makes a mixture of the names in `train_file`.
        streaming: reads the training data as a stream, in place of caching it.
        parallel_streams: gives each row of a batch its own part of continuous training text.
        separator: whether a language model reads an EOS between an input and its target. None keeps what its
            `init_checkpoint` has: none for a pretrained causal model. A model trained from scratch gets one.
        format_version: that of the model folder in which the run began, whose way of making, holding out
            and streaming examples it keeps.
    """

    parameter_kind = DATA_ORDER
    source: Source | CorpusSource = dataclasses.field(default_factory=TextFiles)
    vocabulary: _Recipe = None
    input_vocabulary: _Recipe = None
    train_file: _Files = None
    validation_file: _Sets = None
    test_file: _Sets = None
    data_dir: Annotated[str | None, PATH | EXECUTION] = None
    folder: str | None = None
    stand_ins: Mapping[str, str] | None = None
    holdout: float = 0.0
    sequence_length: int = 256
    input_length: int | None = None
    rows: RowKind = "packed"
    evaluation_stride: Annotated[int | None, EVALUATION] = None
    task_prefix: str = ""
    noise: Noise | None = None
    attributes: Attributes | None = None
    shuffle: bool = True
    mixing: Mixing | None = None
    streaming: Streaming | None = None
    parallel_streams: ParallelStreams | None = None
    separator: bool | None = None
    format_version: int = MODEL_FOLDER.version

    def __post_init__(self) -> None:
        require_positive(sequence_length=self.sequence_length, input_length=self.input_length)
        require_positive(evaluation_stride=self.evaluation_stride)
        if self.rows not in (kinds := typing.get_args(RowKind)):
            raise UserError(
                f"Problem.rows is {self.rows!r}, not one of {kinds}.{suggestion(self.rows, kinds)}"
            )
        if not 0 <= self.holdout < 1:
            raise UserError(f"Problem.holdout is {self.holdout}. Give a fraction from 0 to below 1.")
        if self.format_version not in (versions := range(FIRST_MODEL_FOLDER, MODEL_FOLDER.version + 1)):
            raise UserError(f"Problem.format_version is {self.format_version}. Give one of {list(versions)}.")
        self._check_source(type(self.source).__name__)
        self._check_columns(type(self.source).__name__)
        self._check_order()
        self._check_sets()

    def __getstate__(self) -> dict[str, object]:
        """A copy finds its data anew."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    # What the settings alone tell.

    @property
    def paired(self) -> bool:
        """Whether batches have inputs."""
        return self.source.paired or self.noise is not None or self.attributes is not None

    @property
    def conversations(self) -> bool:
        """Whether examples are conversations, which a chat template turns into text."""
        return isinstance(self.source, ChatFiles)

    @property
    def lengths(self) -> dict[str, int]:
        """The row length of each key."""
        inputs = {"inputs": self.input_length or self.sequence_length} if self.paired else {}
        return {**inputs, "targets": self.sequence_length}

    @property
    def columns(self) -> dict[str, Column]:
        """The columns that come with the targets."""
        return self._columns(STAND_IN_NAMES)

    @property
    def features(self) -> dict[str, Feature]:
        """The dimensions and type of each key of a training batch. It reads no data."""
        return self.features_for(repeat_inputs=False)

    def features_for(self, *, repeat_inputs: bool) -> dict[str, Feature]:
        """`features`, or with `repeat_inputs`, those that a decoder-only model is given."""
        return {key: Feature.of(x) for key, x in self.sample_batch(1, 2, repeat_inputs=repeat_inputs).items()}

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What `features` takes for granted where only the data could tell."""
        return tuple(self._usual_rows.assumptions()) if self._usual_rows else ()

    def sample_batch(self, rows: int, num_ids: int, seed: int = 0, *, repeat_inputs: bool = False) -> Batch:
        """Returns a batch of random examples with just these `features`, and ids below `num_ids`."""
        random = np.random.default_rng(seed)
        if self._usual_rows:
            return self._usual_rows.batch(rows, num_ids, random)
        most, several = 3 if self.rows == "packed" else 1, self._several_targets
        found = sample_contents(
            self.lengths,
            self.columns,
            random,
            rows,
            num_ids,
            most_in_row=most,
            several_targets=several,
            repeat_inputs=repeat_inputs,
        )
        return fill_rows(*found, self.lengths)

    def file_names(self, split: str) -> list[str]:
        names = getattr(self, f"{_known(split)}_file") or []
        if isinstance(names, Mapping):
            if "/" not in split:
                return [name for each in self.sets(split) for name in self.file_names(each)]
            names = names[split.partition("/")[2]] or []
        return [os.fspath(name) for name in (names if isinstance(names, list | tuple) else [names])]

    def sets(self, split: str) -> list[str]:
        """The split, or its named sets, such as "validation/news". Each can be given wherever a split can."""
        names = getattr(self, f"{_known(split)}_file")
        return [f"{split}/{name}" for name in names] if names and isinstance(names, Mapping) else [split]

    def has_split(self, split: str) -> bool:
        """Returns whether the settings name data for a split. It does not look for the files."""
        return self._is_named(split) or (split == "validation" and self._holds_out)

    def ineffective(self) -> dict[str, str]:
        """Each parameter that is set and has no effect beside the others, with the reason."""
        names, found = [name for split in SPLITS for name in self.file_names(split)], {}
        if self.holdout and self._is_named("validation"):
            found["holdout"] = "there is validation data, so nothing is held out"
        if self.evaluation_stride and self.rows != "stream":
            found["evaluation_stride"] = "it is for continuous text, with Problem.rows = 'stream'"
        if self.separator and (self._source.tokenized or not self.source.paired):
            found["separator"] = "only a source of pairs of texts can do without one"
        for option in ("data_dir", "folder") if names and all(map(is_absolute, names)) else ():
            found |= {option: "every file is named by an absolute path"} if getattr(self, option) else {}
        if self.stand_ins and not self.stand_ins.keys() & names:
            found["stand_ins"] = "it has the name of none of the files"
        return found

    # The raw data.

    @functools.cached_property
    def commits(self) -> dict[str, str]:
        """The commit that is read for each "OWNER/NAME@BRANCH" on the hub. One put here first stays."""
        return {}

    def corpus(self, split: str) -> Corpus:
        """Finds a split, less or only what is held out."""
        held_out = self._holds_out and _known(split) != "test"
        found = self._find("train" if held_out else split)
        if not isinstance(found, TextCorpus):
            return found
        # Taking scattered lines out of continuous text would break up both parts.
        from_end, held = self.rows == "stream", split == "validation"
        holdout = Holdout(
            self.holdout, from_end, held, self._after_format_1 and not from_end, self.source.paired
        )
        return dataclasses.replace(
            found, split=split, holdout=holdout if held_out else None, version=self.format_version
        )

    def check_files(self) -> None:
        """Fails if the training or validation data is missing or empty. It reads only its start."""
        for split in ["train", *self.sets("validation")] if self._is_named("validation") else ["train"]:
            self.corpus(split).check()

    def examples(self, split: str) -> Iterator[Example]:
        """Yields the raw text, without the task prefix, in the order that `targets_example` numbers it."""
        return self.corpus(split).examples()

    def header(self, split: str) -> list[str]:
        """The names of the two columns that are read from a split's first file, if it has a header."""
        if not table_of(self.source) or not self.file_names(split):
            return []
        text = self._text(split)
        return list(text.source.table.columns(text.shards[0].name) or ())

    def check_header(self, split: str, trained_on: Sequence[str]) -> None:
        """Refuses columns in another order than in training, as they would be taken by position."""
        names, table = self.header(split), table_of(self.source)
        swapped = any(a.casefold() == b.casefold() for a, b in zip(names, trained_on[::-1], strict=False))
        if table and swapped and not any(table.names):
            raise UserError(
                f"The {split} data has the columns {names}, and the model was trained on {list(trained_on)}. "
                + table.advice
            )

    # Vocabularies.

    def build_vocabularies(self) -> Vocabularies:
        """Reads the vocabularies, or learns them from the training split."""
        if self.vocabulary is None:
            split = next(filter(self.has_split, SPLITS), "train") if self._source.tokenized else None
            if own := split and self.corpus(split).vocabularies():
                return own
            raise UserError(
                "There is no vocabulary. Set Problem.vocabulary, or init_checkpoint to bring one."
            )
        if self.input_vocabulary is None:
            shared = self._build_vocabulary(self.vocabulary, ("inputs", "targets"))
            return self.adopt(Vocabularies(shared, shared))
        inputs = self._build_vocabulary(self.input_vocabulary, ("inputs",))
        return Vocabularies(inputs, self._build_vocabulary(self.vocabulary, ("targets",)))

    def attribute_names(self) -> tuple[str, ...]:
        """Those of the training split, held-out examples included, in alphabetical order."""
        if not self.attributes:
            return ()
        train = dataclasses.replace(self._text("train"), holdout=None)

        def find(folder: Path) -> None:
            (folder / "names").write_text(json.dumps(find_attributes(train.read())))

        return tuple(json.loads((train.cached("attributes", None, find) / "names").read_text()))

    def adopt(self, vocabularies: Vocabularies) -> Vocabularies:
        """Another model's vocabularies, with this problem's attributes in place of its own."""
        return dataclasses.replace(vocabularies, attributes=self.attribute_names())

    def sample_vocabularies(self, known: Vocabularies) -> Vocabularies:
        """Vocabularies to go with `sample_batch`, with stand-ins for any attributes that `known` lacks."""
        return (
            dataclasses.replace(known, attributes=known.attributes or STAND_IN_NAMES)
            if self.attributes
            else known
        )

    def encoder(self, vocabularies: Vocabularies) -> Encoder:
        """How its text becomes ids."""
        separator = (
            vocabularies.separator or not self._after_format_1 if self.separator is None else self.separator
        )
        # Noise, control codes and Tasks make inputs that end in EOS.
        separator |= self._source.tokenized or (self.paired and not self.source.paired)
        vocabularies = dataclasses.replace(vocabularies, separator=separator)
        columns = self._columns(vocabularies.attributes)
        template = self.chat_template(vocabularies) if self.conversations else None
        of_inputs = self.chat_template(vocabularies) if isinstance(self.source, PreferenceFiles) else None
        return Encoder(vocabularies, self.task_prefix, self._after_format_1, columns, template, of_inputs)

    def chat_template(self, vocabularies: Vocabularies) -> ChatTemplate:
        """How conversations become text: as its source says, or else by the vocabulary's own template."""
        variables = self.source.variables if isinstance(self.source, PreferenceFiles) else None
        source = self.source if isinstance(self.source, ChatFiles) else ChatFiles(variables=variables)
        return source.template_for(vocabularies.targets)

    def with_chat_template(self, vocabularies: Vocabularies) -> Vocabularies:
        """For conversations, vocabularies that hold their template and stop at the end of a turn."""
        if not self.conversations:
            return vocabularies
        own = self.chat_template(vocabularies).vocabulary
        return dataclasses.replace(vocabularies, inputs=own, targets=own, separator=False)

    def condition(self, vocabularies: Vocabularies, name: str | None) -> Condition:
        """What makes a decoder write the attribute `name`, which only a model of attributes takes."""
        if self.attributes:
            return self.attributes.condition(vocabularies, name)
        if name is not None:
            raise UserError("This model was not trained on labelled sentences. Remove target_attribute.")
        return Condition({}, [])

    def text_lengths(self, vocabularies: Vocabularies) -> dict[str, int]:
        """`lengths`, less the longest prefix of a `condition`."""
        if not self.attributes:
            return self.lengths
        return dict.fromkeys(
            self.lengths, self.attributes.sentence_length(self.sequence_length, vocabularies)
        )

    # Datasets.

    def dataset(
        self,
        split: str,
        vocabularies: Vocabularies,
        host: HostShard = _ONE_HOST,
        *,
        repeat_inputs: bool = False,
        start_id: int | None = None,
        numbering: Numbering | None = None,
    ) -> Dataset:
        """Opens a split's token cache, first building what is missing, in parallel with the other hosts.

        Args:
            repeat_inputs: give each of several targets a copy of their input, as a decoder-only model needs.
            start_id: the model's. A conversation whose template begins with it goes without.
            numbering: numbers the examples, so that it can tell their files and lines.
        """
        if self.paired and not self.source.paired and not vocabularies.shared:
            raise UserError("Inputs that noise makes need the targets' vocabulary, and this model has two.")
        if (table := table_of(self.source)) and (names := self.header(split)):
            _logger.info("%s: %s", split, table.describe(names))
        builders, streaming = (
            self._builders(split, vocabularies, host, numbering),
            self.streaming if split == "train" else None,
        )
        if len(builders) > 1 and not self.shuffle:
            raise UserError("A mixture is always shuffled. Set Problem.shuffle = True.")
        arrange = functools.partial(
            self._arrange, split, self.encoder(vocabularies).vocabularies, repeat_inputs, start_id
        )
        build_parts([] if streaming else list(builders.values()), host)
        members: dict[str, CachedDataset | ChunkedDataset] = {}
        for name, each in builders.items():
            if streaming:
                members[name] = StreamedDataset(each, arrange, streaming, carries=self._after_format_1)
            else:
                cache = each.open()
                members[name] = ChunkedDataset(each, cache, arrange) if each.corpus.random else arrange(cache)
        if len(members) > 1:
            mixing = self.mixing or Mixing(weights=[each.corpus.rate for each in builders.values()])
            return MixedDataset(members, mixing, packed=self.rows == "packed")
        [dataset], [builder] = members.values(), builders.values()
        if isinstance(dataset, CachedDataset) and isinstance(builder.corpus, TextCorpus):
            is_predicted = not (self.noise or self.attributes)
            dataset.raw_text = RawText(
                builder.corpus, dataset.cache, self.encoder(vocabularies), is_predicted
            )
        if self._holds_out and split == "validation":
            _logger.info(
                "There is no validation_file, so %s training examples (%g%%) are held out for validation.",
                f"{dataset.num_examples:,}",
                100 * self.holdout,
            )
        return dataset

    def tokenize_share(self, vocabularies: Vocabularies, host: HostShard) -> None:
        """Builds only this process's share of the training split's cache."""
        build_parts(list(self._builders("train", vocabularies, host).values()), host, only_own=True)

    def report_overlap(self, train: Dataset) -> dict[str, int]:
        """Counts, and warns of, the examples of each other split whose input is also in the training data."""
        found, others = {}, (each for split in SPLITS[1:] for each in self.sets(split))
        for split in () if self._source.tokenized or self.streaming else filter(self.has_split, others):
            try:
                shared = train.has_inputs(input_keys(self.examples(split)))
            except UserError as error:  # Training does not need a test file.
                if not isinstance(error, MissingData):
                    _logger.warning("%s: %s", split, error)
                continue
            found[split] = int(shared.sum())
            if found[split]:
                what = "have an input that is" if self.source.paired or self.conversations else "are"
                counted = f"{found[split]:,} of {len(shared):,} examples {what}"
                _logger.warning(
                    "%s: %s also in the training data, which flatters its scores.", split, counted
                )
        return found

    @functools.cached_property
    def _source(self) -> CorpusSource:
        if isinstance(self.source, CorpusSource):
            return self.source
        names = {each: self.file_names(each) for split in SPLITS for each in (split, *self.sets(split))}
        return FileSource(
            self.source,
            names,
            self.folder,
            self.stand_ins or {},
            bool(self.mixing),
            self._after_format_1,
            bool(self.streaming),
            self.commits,
        )

    @functools.cached_property
    def _find(self) -> typing.Callable[[str], Corpus]:
        return functools.cache(lambda split: self._source.corpus(split, self.data_dir, self.lengths))

    @property
    def _after_format_1(self) -> bool:
        return self.format_version > FIRST_MODEL_FOLDER

    @property
    def _holds_out(self) -> bool:
        return self.holdout > 0 and self._is_named("train") and not self._is_named("validation")

    @property
    def _several_targets(self) -> bool:
        return getattr(self.source, "several_targets", False)

    @property
    def _usual_rows(self) -> UsualRows | None:
        length, packed = self.sequence_length, self.rows == "packed"
        return UsualRows(self.attributes, self.columns, length, packed) if self.attributes else None

    def _is_named(self, split: str) -> bool:
        return self._source.has_split(_known(split), self.data_dir)

    def _columns(self, attributes: Sequence[str]) -> dict[str, Column]:
        return declared_columns(self.source) | (
            {"attribute": Column(classes=attributes)} if self.attributes else {}
        )

    def _text(self, split: str) -> TextCorpus:
        if self._source.tokenized:
            raise UserError(
                "A Task has its own vocabulary, so none can be learned. Unset Problem.vocabulary."
            )
        return typing.cast(TextCorpus, self.corpus(split))

    def _build_vocabulary(self, recipe: VocabularyRecipe, keys: tuple[str, ...]) -> Vocabulary:
        codes = self.attributes.code_texts(self.attribute_names()) if self.attributes else []

        def train() -> TextCorpus:
            """Of a stream, that is one chunk's worth from all over each member."""
            whole = self._text("train")
            return whole.spread(self.streaming.shards_per_chunk) if self.streaming else whole

        def texts() -> Iterator[str]:
            if "inputs" in keys and self.noise is not None and self.task_prefix:
                yield self.task_prefix
            yield from codes
            for example in train().examples():
                if "inputs" in keys and example.inputs is not None:
                    yield self.task_prefix + example.inputs
                if "targets" in keys:
                    yield from example.targets

        def learn(folder: Path) -> None:
            _logger.info("Learning a %s vocabulary from %s.", type(recipe).__name__, train().files)
            recipe.build(texts()).save(folder)

        if not getattr(recipe, "learns", False):
            return recipe.build(texts())
        options = [settings_key(recipe), keys, self.task_prefix, *codes]
        return load_vocabulary(train().cached("vocabularies", options, learn))

    def _builders(
        self, split: str, vocabularies: Vocabularies, host: HostShard, numbering: Numbering | None = None
    ) -> dict[str, CacheBuilder]:
        whole = self.corpus(split)
        whole.check_vocabularies(vocabularies)
        members = whole.members() if split == "train" else {split: whole}
        for corpus in (each for each in members.values() if not each.repeatable):
            fix = "Take its randomness from seqio.map_over_dataset(num_seeds=...)."
            cause = f"One seed gives different examples each time for {corpus.name}"
            if host.count > 1:
                raise UserError(f"{cause}, so the hosts would not agree on the batches. {fix}")
            _logger.warning("%s, so this run cannot be repeated or resumed exactly. %s", cause, fix)
        return {
            name: CacheBuilder(corpus, self.encoder(vocabularies), host, numbering)
            for name, corpus in members.items()
        }

    def _arrange(
        self,
        split: str,
        vocabularies: Vocabularies,
        repeat_inputs: bool,
        start_id: int | None,
        cache: TokenCache,
    ) -> CachedDataset:
        length, packed = self.sequence_length, self.rows == "packed"
        order = (split, packed, self.shuffle)
        if self._after_format_1:
            refuse_mostly_unknown(split, cache, vocabularies)
        if self.attributes:
            options = self.attributes if split == "train" else self.attributes.for_evaluation()
            sentences = Sentences(
                cache, options, vocabularies, length, packed=packed, by_word=self._after_format_1
            )
            return TransferDataset(cache, sentences, *order)
        if self.conversations:
            return ChatDataset(cache, ChatSegments(cache, length, start_id), *order)
        if self.parallel_streams and split == "train":
            return ParallelDataset(cache, self.parallel_streams, length)
        segments: Segments
        if self.noise:
            segments = NoisedSegments(cache, self.lengths, self.noise, vocabularies.targets, self.task_prefix)
        elif self.paired:
            several, separator = self._several_targets, vocabularies.separator
            repeat_inputs = repeat_inputs or not separator
            segments = PairedSegments(
                cache,
                self.lengths,
                separator=separator,
                together=several,
                repeat_inputs=repeat_inputs,
                start_id=start_id if isinstance(self.source, PreferenceFiles) and not separator else None,
            )
        elif self.evaluation_stride and self.rows == "stream" and split != "train":
            segments = SlidingWindows(cache, length, min(self.evaluation_stride, length))
        else:
            segments = (StreamSegments if self.rows == "stream" else TextSegments)(cache, length)
        return CachedDataset(cache, segments, *order)

    def _refuse(self, reason: str, *options: str) -> None:
        for option in options:
            if getattr(self, option):
                raise UserError(f"Problem.{option} {reason}. Unset it.")

    def _check_source(self, source: str) -> None:
        if getattr(self.source, "labelled", False) != (self.attributes is not None):
            raise UserError(
                f"Problem.attributes goes with a source of labelled sentences, and {source} is "
                + ("not one. Set it to None." if self.attributes else "one. Set it to @Attributes().")
            )
        if self.attributes:
            reason = "does not apply to labelled sentences"
            self._refuse(reason, "noise", "task_prefix", "input_length", "mixing", "streaming")
        if self._source is self.source:
            reason = f"is for files, and {source} finds its own data"
            self._refuse(reason, *(f"{split}_file" for split in SPLITS), "folder", "stand_ins", "mixing")
        if self._source.tokenized:
            self._refuse(
                "does not apply to a Task, which defines its data", "noise", "task_prefix", "holdout"
            )
        if self.source.paired:
            self._refuse(f"is for plain text, but {source} has inputs", "noise")
        else:
            self._refuse(f"is set, but {source} has no inputs", "input_vocabulary")
        if not self.paired:
            reason = f"applies to inputs, and {source} without noise has none"
            self._refuse(reason, "task_prefix", "input_length")
        if self.rows == "stream" and (self.paired or self.conversations):
            raise UserError("Problem.rows = 'stream' is for plain text without noise. Use 'packed'.")
        if self.separator is False and (self._source.tokenized or not self.source.paired):
            raise UserError(f"Problem.separator = False is for pairs of texts, which {source} does not give.")

    def _check_columns(self, source: str) -> None:
        if self._several_targets and not self.source.paired:
            raise UserError(f"{source} has several_targets, which share an input. Give it paired = True.")
        for name, column in declared_columns(self.source).items():
            if column.per == "token" and (self.noise or self.attributes):
                raise UserError(
                    f"The column {name!r} of {source} is per token, which cannot follow tokens through "
                    f"Problem.{'noise' if self.noise else 'attributes'}. Make it per example, or remove it."
                )
            if self.attributes and name in ("attribute", "weights"):
                raise UserError(
                    f"Problem.attributes makes the column {name!r} itself. Rename that of {source}."
                )

    def _check_sets(self) -> None:
        if isinstance(self.train_file, Mapping):
            raise UserError("train_file has no named sets. Give a list, and to mix them, Problem.mixing.")
        for split in SPLITS[1:]:
            sets = getattr(self, f"{split}_file")
            for name in sets if isinstance(sets, Mapping) else ():
                if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
                    raise UserError(
                        f"{split}_file has a set {name!r}. Name it with letters, digits, _ . or -."
                    )
                if not sets[name]:
                    raise UserError(f"The set {name!r} of {split}_file has no files. Give it some.")

    def _check_order(self) -> None:
        if self.parallel_streams and (self.rows != "stream" or self.shuffle or self.streaming or self.mixing):
            raise UserError(
                "Problem.parallel_streams reads one cached text in order. Set Problem.rows = 'stream' and "
                "Problem.shuffle = False, with no streaming or mixing."
            )
        if self.streaming and self._holds_out:
            raise UserError(
                "Problem.holdout has to count all the training data, which Problem.streaming avoids reading. "
                "Give validation data, or set Problem.holdout = 0."
            )
        if self.mixing and (names := self.file_names("train")):
            self.mixing.check_members(names)


def _known(split: str) -> str:
    """The split that this is, or is a named set of."""
    if (split := split.partition("/")[0]) not in SPLITS:
        raise UserError(f"The split is {split!r}, not one of {SPLITS}.{suggestion(split, SPLITS)}")
    return split
