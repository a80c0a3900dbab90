"""Reads or learns a problem's vocabularies, and finds its attributes."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from meshlm.data.attribute_names import find_attributes
from meshlm.data.cache.keys import settings_key
from meshlm.data.problem.splits import find_split, training_splits
from meshlm.data.reading.splits import Split
from meshlm.data.vocabularies.recipes import VocabularyRecipe
from meshlm.data.vocabularies.saved import Vocabularies, load_vocabulary
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError

if TYPE_CHECKING:
    from meshlm.data.problem.settings import Problem

_logger = logging.getLogger(__name__)


def build_vocabularies(problem: Problem) -> Vocabularies:
    if problem.vocabulary is None:
        if problem.task:
            return problem.task.vocabularies()
        raise UserError("There is no vocabulary. Set Problem.vocabulary, or init_checkpoint to bring one.")
    if problem.input_vocabulary is None:
        attributes = attribute_names(problem) if problem.attributes else ()
        shared = _build(problem, problem.vocabulary, ("inputs", "targets"))
        return Vocabularies(shared, shared, attributes)
    return Vocabularies(
        _build(problem, problem.input_vocabulary, ("inputs",)),
        _build(problem, problem.vocabulary, ("targets",)),
    )


def with_attributes(problem: Problem, vocabularies: Vocabularies) -> Vocabularies:
    """The vocabularies, with this problem's attributes in place of any others."""
    return dataclasses.replace(
        vocabularies, attributes=attribute_names(problem) if problem.attributes else ()
    )


def attribute_names(problem: Problem) -> tuple[str, ...]:
    """The attributes of the training split, in alphabetical order. Held-out examples count too."""
    train = dataclasses.replace(find_split(problem, "train"), holdout=None)

    def find(folder: Path) -> None:
        (folder / "names").write_text(json.dumps(find_attributes(train.read())))

    return tuple(json.loads((train.cached("attributes", None, find) / "names").read_text()))


def _build(problem: Problem, recipe: VocabularyRecipe, keys: tuple[str, ...]) -> Vocabulary:
    codes = problem.attributes.code_texts(attribute_names(problem)) if problem.attributes else []

    def texts() -> Iterator[str]:
        if "inputs" in keys and problem.noise is not None and problem.task_prefix:
            yield problem.task_prefix
        yield from codes
        for example in filter(None, (example for _, example in _text_to_learn_from(problem).read())):
            if "inputs" in keys and example.inputs is not None:
                yield problem.task_prefix + example.inputs
            if "targets" in keys:
                yield from example.targets

    if not getattr(recipe, "learns", False):
        return recipe.build(texts())
    train = _text_to_learn_from(problem)

    def learn(folder: Path) -> None:
        _logger.info("Learning a %s vocabulary from %s.", type(recipe).__name__, train.describe())
        recipe.build(texts()).save(folder)

    options = [settings_key(recipe), keys, problem.task_prefix, *codes]
    return load_vocabulary(train.cached("vocabularies", options, learn))


def _text_to_learn_from(problem: Problem) -> Split:
    """The text to learn from. Of a stream, that is one chunk's worth from all over each member."""
    train = find_split(problem, "train")
    if not problem.streaming:
        return train
    chosen = [
        member.numbers[:: -(-len(member.numbers) // problem.streaming.shards_per_chunk)]
        for member in training_splits(problem).values()
    ]
    return dataclasses.replace(train, shards=[train.shards[n] for numbers in chosen for n in numbers])
