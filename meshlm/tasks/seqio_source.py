"""A registered seqio Task or Mixture as a problem's source."""

import dataclasses
import functools
import inspect
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from meshlm.data import Example, Vocabularies, Vocabulary
from meshlm.data.cache.corpora import Corpus
from meshlm.data.task_source import Member
from meshlm.errors import UserError, suggestion
from meshlm.tasks import libraries
from meshlm.tasks.task_corpus import JoinedCorpus, TaskCorpus, TaskSplit, check_prepared
from meshlm.tasks.task_vocabularies import BorrowedVocabulary, check_same_ids, converted

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeqioTask:
    """Takes its ids, vocabulary, rates and metrics from seqio. `data_dir`, if set, is TFDS's folder.

    Attributes:
        name: of a Task or Mixture that an imported module has registered.
        paired: whether it has "inputs" besides "targets". A run from gin files reads this from the Task.
        train_split, validation_split, test_split: the Task's names for them, or None to use none.
        redraw: whether training data is preprocessed again for each epoch. None does so for a random Task.
    """

    name: str | None = None
    paired: bool = True
    train_split: str | None = "train"
    validation_split: str | None = "validation"
    test_split: str | None = "test"
    redraw: bool | None = None

    def open(self, lengths: Mapping[str, int], data_dir: str | None) -> "Tasks":
        return Tasks(self, lengths, data_dir)


def output_features(name: str | None) -> Mapping[str, Any] | None:
    """Those of a registered Task or Mixture, or None. It imports nothing: what registered one has done so."""
    if "seqio" not in sys.modules or name not in _registered():
        return None
    return libraries.seqio().get_mixture_or_task(name).output_features


def with_task_vocabularies(saved: Vocabularies, name: str | None) -> Vocabularies:
    """Lets vocabularies that were saved as plain ids read and write text, if their Task is registered."""
    features = output_features(name)

    def restored(ours: Vocabulary, key: str) -> Vocabulary:
        if features is None or ours.kind != BorrowedVocabulary.kind:
            return ours
        theirs = converted(features.get(key, features["targets"]).vocabulary)
        return theirs if theirs == ours else ours

    return dataclasses.replace(
        saved, inputs=restored(saved.inputs, "inputs"), targets=restored(saved.targets, "targets")
    )


def _registered() -> list[str]:
    seqio = libraries.seqio()
    return [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]


class Tasks:
    """The Tasks behind a name. `is_mixture` tells whether it is a Mixture's."""

    def __init__(self, source: SeqioTask, lengths: Mapping[str, int], data_dir: str | None):
        if source.name is None:
            raise UserError("No Task is named. Pass --gin.mixture_or_task=NAME and --module_import=MODULE.")
        seqio, known = libraries.seqio(), _registered()
        if source.name not in known:
            raise UserError(
                f"No seqio Task or Mixture is registered as {source.name!r}.{suggestion(source.name, known)} "
                "Pass --module_import=MODULE, with the module that registers it."
            )
        if data_dir is not None:
            seqio.set_tfds_data_dir_override(os.path.expanduser(data_dir))
        self._source, self._lengths = source, lengths
        self._whole = seqio.get_mixture_or_task(source.name)
        self._tasks = list(seqio.get_subtasks(self._whole))
        self._splits: dict[str, list[TaskSplit]] = {}
        self.is_mixture = isinstance(self._whole, seqio.Mixture)

    def splits(self, split: str) -> list[TaskSplit]:
        """The split of each Task that has it."""
        if split not in self._splits:
            name = getattr(self._source, f"{split}_split")
            self._splits[split] = [
                TaskSplit(_without_required_cache(task), name, self._lengths, training=split == "train")
                for task in self._tasks
                if name and name in _split_names(task)
            ]
        return self._splits[split]

    def has_split(self, split: str) -> bool:
        return bool(self.splits(split))

    def check(self) -> None:
        for data in (*self._required("train"), *self.splits("validation")):
            if next(data.ids(limit=1), None) is None:
                raise UserError(
                    f"There are no examples in {data.name}. Check the data and its preprocessors."
                )

    def vocabularies(self) -> Vocabularies:
        first, *others = self._tasks
        by_key = self._vocabularies_of(first)
        for task, key in ((task, key) for task in others for key in by_key):
            if not _same(task.output_features[key].vocabulary, first.output_features[key].vocabulary):
                raise UserError(
                    f"The Tasks {first.name!r} and {task.name!r} have different vocabularies for their "
                    f"{key}. Give the members of a Mixture the same."
                )
        return Vocabularies(by_key.get("inputs", by_key["targets"]), by_key["targets"])

    def members(self, vocabularies: Vocabularies) -> dict[str, Member]:
        by_key, splits = self._checked(vocabularies), self._required("train")
        rates = self._rates()
        return {
            data.task.name: Member(TaskCorpus(data, by_key, self._source.redraw), rates[data.task.name])
            for data in splits
            if data.task.name in rates
        }

    def evaluation_corpus(self, split: str, vocabularies: Vocabularies) -> Corpus:
        by_key = self._checked(vocabularies)
        members = [TaskCorpus(data, by_key, redraw=False) for data in self._required(split)]
        return JoinedCorpus(f"the {split} split of {self._source.name!r}", members)

    def examples(self, split: str) -> Iterator[Example]:
        for data in self._required(split):
            yield from map(functools.partial(example_text, data), data.examples())

    def _required(self, split: str) -> list[TaskSplit]:
        found = {data.task.name for data in self.splits(split)}
        lacking = [task for task in self._tasks if task.name not in found]
        # seqio would pass over a member with no training data, and train on the rest.
        if lacking and (split == "train" or not found):
            setting = f"SeqioTask.{split}_split"
            raise UserError(
                f"The Task {lacking[0].name!r} has no split {getattr(self._source, f'{split}_split')!r}, "
                f"only {', '.join(_split_names(lacking[0]))}. Give it one, or set {setting}."
            )
        return self.splits(split)

    def _vocabularies_of(self, task: Any) -> dict[str, Vocabulary]:
        if missing := [key for key in self._lengths if key not in task.output_features]:
            fix = "Name its text so." if "targets" in missing else "Set SeqioTask.paired = False."
            raise UserError(f"The Task {task.name!r} has no output feature {missing[-1]!r}. {fix}")
        return {key: converted(task.output_features[key].vocabulary) for key in self._lengths}

    def _checked(self, vocabularies: Vocabularies) -> dict[str, Vocabulary]:
        own = self.vocabularies()
        for key in self._lengths:
            check_same_ids(
                getattr(vocabularies, key), getattr(own, key), f"the {key} of {self._source.name!r}"
            )
        return {key: getattr(vocabularies, key) for key in self._lengths}

    def _rates(self) -> dict[str, float]:
        """Those above 0."""
        if not self.is_mixture:
            return {self._whole.name: 1.0}
        usual = inspect.signature(libraries.seqio().Mixture).parameters["sample_fn"].default
        if self._whole._sample_fn is not usual:
            _logger.warning(
                "The sample_fn of %r is not used: its Tasks are mixed at their rates.", self._whole.name
            )
        for data in self.splits("train"):
            _ = data.files  # A rate may ask TFDS for a size.
        rates = {}
        for task in self._tasks:
            try:
                rate = self._whole.get_rate(task)
            except (TypeError, KeyError) as error:
                raise UserError(
                    f"The rate of the Task {task.name!r} cannot be computed ({error}). If it goes by the "
                    "number of examples, give the Task's source num_input_examples."
                ) from None
            if not 0 <= rate < math.inf:
                raise UserError(f"The rate of the Task {task.name!r} is {rate}. Make it a number from 0 up.")
            if rate:
                rates[task.name] = rate
            else:
                _logger.info("The Task %r has a rate of 0, and is not trained on.", task.name)
        if not rates:
            raise UserError(f"Every rate in the Mixture {self._whole.name!r} is 0. Raise one.")
        return rates


def example_text(data: TaskSplit, example: Mapping[str, Any]) -> Example:
    """The text before it was tokenized, if the Task has kept that, and otherwise what its ids decode to."""

    def text(key: str) -> str:
        value = example.get(f"{key}_pretokenized")
        return (
            value.decode(errors="replace") if isinstance(value, bytes) else decoded(data, key, example[key])
        )

    return Example(text("inputs") if "inputs" in data.lengths else None, (text("targets"),))


def decoded(data: TaskSplit, key: str, ids: Any) -> str:
    value = data.task.output_features[key].vocabulary.decode(list(map(int, ids)))
    return value if isinstance(value, str) else " ".join(map(str, value))


def _same(one: Any, other: Any) -> bool:
    """seqio compares SentencePiece models by their paths, and some other kinds not at all."""
    return one == other or (
        not isinstance(ours := converted(one), BorrowedVocabulary) and ours == converted(other)
    )


def _split_names(task: Any) -> list[str]:
    source = task.source
    # With no splits of its own, the source asks TFDS for them.
    if isinstance(source, libraries.seqio().TfdsDataSource) and not source.tfds_dataset.tfds_splits:
        check_prepared(source, None)
    return list(task.splits)


def _without_required_cache(task: Any) -> Any:
    """The token cache takes the place of the offline one that such a Task insists on."""
    if not task.requires_caching:
        return task
    placeholder = libraries.seqio().CacheDatasetPlaceholder
    steps = [placeholder() if isinstance(step, placeholder) else step for step in task.preprocessors]
    return task.replace(preprocessors=steps)
