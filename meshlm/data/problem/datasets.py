"""Tokenizes a problem's splits, and picks the kind of dataset that its settings ask for."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Any

from meshlm.data.cache.corpora import Corpus, Team, TextCorpus, build_share, open_caches
from meshlm.data.cache.tokens import TokenCache, stored_losses
from meshlm.data.chunks import RedrawnDataset, StreamedDataset
from meshlm.data.dataset import Dataset
from meshlm.data.holdout import input_keys
from meshlm.data.mixtures import MixedDataset, Mixing
from meshlm.data.parallel_streams import ParallelDataset
from meshlm.data.problem.splits import describe_columns, find_split, is_there, known_split, training_splits
from meshlm.data.reading.splits import Split
from meshlm.data.segments import NoisedSegments, PairedSegments, Segments, TextSegments
from meshlm.data.task_source import Member
from meshlm.data.transfer.dataset import TransferDataset
from meshlm.data.vocabularies.saved import Vocabularies
from meshlm.errors import UserError

if TYPE_CHECKING:
    from meshlm.data.problem.settings import Problem

_logger = logging.getLogger(__name__)
_ENOUGH_WORD_CHARACTERS = 1000


def tokenize_share(problem: Problem, vocabularies: Vocabularies, team: Team) -> None:
    """Builds only this process's share of the training split's cache."""
    if not problem.streaming:
        build_share([member.corpus for member in _members(problem, vocabularies).values()], team)


def open_dataset(problem: Problem, split: str, vocabularies: Vocabularies, team: Team) -> Dataset:
    if problem.paired and not problem.source.paired and not vocabularies.shared:
        raise UserError("Inputs that noise makes need the targets' vocabulary, and this model has two.")
    if columns := describe_columns(problem, split):
        _logger.info("%s: %s", split, columns)
    if split == "train":
        return _training_dataset(problem, vocabularies, team)
    if problem.task:
        corpus = problem.task.evaluation_corpus(known_split(split), vocabularies)
    else:
        corpus = _text_corpus(problem, split, find_split(problem, split), vocabularies)
    _check_repeatable(corpus, team)
    [cache] = open_caches([corpus], team)
    if problem.holds_out and split == "validation":
        _logger.info(
            "There is no validation_file, so %s training examples (%g%%) are held out for validation.",
            f"{cache.num_examples:,}",
            100 * problem.holdout,
        )
    return _arranged(problem, split, vocabularies, cache)


def report_overlap(problem: Problem, train: Dataset) -> dict[str, int]:
    """Counts, and warns of, the examples of each other split whose input is also in the training data."""
    found = {}
    for split in ("validation", "test") if not (problem.task or problem.streaming) else ():
        if is_there(problem, split):
            try:
                shared = train.has_inputs(input_keys(problem.examples(split)))
            except UserError as error:  # Training does not need a test file.
                _logger.warning("%s: %s", split, error)
                continue
            found[split] = int(shared.sum())
            if found[split]:
                what = "have an input that is" if problem.source.paired else "are"
                _logger.warning(
                    "%s: %s of %s examples %s also in the training data, which flatters its scores.",
                    split,
                    f"{found[split]:,}",
                    f"{len(shared):,}",
                    what,
                )
    return found


def _training_dataset(problem: Problem, vocabularies: Vocabularies, team: Team) -> Dataset:
    members = _members(problem, vocabularies)
    if len(members) > 1 and not problem.shuffle:
        raise UserError("A mixture is always shuffled. Set Problem.shuffle = True.")
    corpora = [member.corpus for member in members.values()]
    arrange = functools.partial(_arranged, problem, "train", vocabularies)
    for corpus in corpora:
        _check_repeatable(corpus, team)
    datasets: list[Dataset]
    if problem.streaming:
        datasets = [StreamedDataset(each, arrange, problem.streaming, problem.shuffle) for each in corpora]
    else:
        datasets = [
            RedrawnDataset(corpus, cache, arrange) if corpus.random else arrange(cache)
            for corpus, cache in zip(corpora, open_caches(corpora, team), strict=True)
        ]
    if len(datasets) == 1:
        return datasets[0]
    mixing = problem.mixing or Mixing(weights=[member.rate for member in members.values()])
    return MixedDataset(dict(zip(members, datasets, strict=True)), mixing, padded=problem.rows != "packed")


def _members(problem: Problem, vocabularies: Vocabularies) -> dict[str, Member]:
    if problem.task:
        return problem.task.members(vocabularies)
    splits = training_splits(problem).items()
    return {name: Member(_text_corpus(problem, "train", each, vocabularies)) for name, each in splits}


def _text_corpus(problem: Problem, split: str, data: Split, vocabularies: Vocabularies) -> Corpus:
    return TextCorpus(f"the {split} split ({data.describe()})", data, problem.encoder(vocabularies))


def _arranged(problem: Problem, split: str, vocabularies: Vocabularies, cache: TokenCache) -> Dataset:
    if problem.format_version > 1:
        _refuse_mostly_unknown(split, cache, vocabularies)
    options: dict[str, Any] = {
        "split": split,
        "lengths": problem.lengths,
        "rows": problem.rows,
        "shuffle": problem.shuffle,
    }
    if problem.attributes is not None:
        return TransferDataset(cache, problem.attributes, vocabularies, **options)
    if problem.parallel_streams and split == "train":
        return ParallelDataset(cache, problem.parallel_streams, **options)
    return Dataset(cache, segments=_segments(problem, cache, vocabularies), **options)


def _refuse_mostly_unknown(split: str, cache: TokenCache, vocabularies: Vocabularies) -> None:
    for key, feature in cache.features.items():
        losses = stored_losses(feature.summary)
        if getattr(vocabularies, key).joiner:
            # A vocabulary of words leaves out the rare ones, which are long. In a line it may know few.
            words = feature.num_tokens - (len(feature.offsets) - 1)
            if losses.characters < _ENOUGH_WORD_CHARACTERS or 2 * losses.unknown_tokens <= words:
                continue
        if 2 * losses.unknown_characters > losses.characters:
            raise UserError(
                f"{split}: {losses.describe(key)[0]} With most of the text unknown, losses and scores "
                "would mean nothing. Use a model or a vocabulary that covers this text."
            )


def _segments(problem: Problem, cache: TokenCache, vocabularies: Vocabularies) -> Segments | None:
    targets = cache.features["targets"]
    if problem.noise is not None:
        return NoisedSegments(
            targets,
            problem.lengths,
            noise=problem.noise,
            vocabulary=vocabularies.targets,
            task_prefix=problem.task_prefix,
        )
    if problem.paired:
        return PairedSegments(cache, problem.lengths, problem.encoder(vocabularies).vocabularies.separator)
    return None if problem.rows == "stream" else TextSegments(targets, problem.sequence_length)


def _check_repeatable(corpus: Corpus, team: Team) -> None:
    if corpus.repeatable:
        return
    fix = "Take its randomness from seqio.map_over_dataset(num_seeds=...)."
    cause = f"One seed gives different examples each time for {corpus.name}"
    if team.count > 1:
        raise UserError(f"{cause}, so the hosts would not agree on the batches. {fix}")
    _logger.warning("%s, so this run cannot be repeated or resumed exactly. %s", cause, fix)
