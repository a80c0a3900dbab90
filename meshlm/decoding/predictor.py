"""Predicts and scores text."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from meshlm.data import Problem, Vocabularies
from meshlm.data.columns import given_values
from meshlm.data.features import Condition
from meshlm.decoding.chat_prompts import ChatPrompts
from meshlm.decoding.decoder import Decoder
from meshlm.decoding.inspection import Inspection, gradients, inspect
from meshlm.decoding.options import Decoding
from meshlm.decoding.preparation import restored
from meshlm.decoding.prompts import Line, Prompts, Target, Text
from meshlm.decoding.ranking import Ranker
from meshlm.decoding.requests import as_arrays, longest
from meshlm.decoding.writing import Output, Writer
from meshlm.errors import UserError
from meshlm.features import Features
from meshlm.layers import Weights
from meshlm.mesh import Layout, NamedTensor, fetch
from meshlm.models import Model

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")
_Names = str | Iterable[str] | None
_Columns = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None

# Lines are sorted by length and decoded this many at a time, which keeps memory flat for a file of any size.
_WINDOW = 2048


class Score(NamedTuple):
    """The log-probability of a target and its number of tokens, both with EOS."""

    log_probability: float
    tokens: int


class ScoredTokens(NamedTuple):
    """The ids of a target, the log-probability of each, and whether it or its input was cut."""

    ids: list[int]
    log_probabilities: list[float]
    truncated: bool
    input_truncated: bool


class Predictor:
    """A model that reads and writes text as it did in training. `meshlm.load` returns one.

    For a paired problem a text is the input. For a plain language model it is a prompt, which gets no
    EOS, and the output is its continuation, with any space that comes first.

    A text can also be a conversation: a list of messages, each with a "role" and a "content". The output is
    then the assistant's next message. A model trained on conversations takes a string as the user's message.

    Each method takes the keywords `target_attribute`, to which a model of labelled sentences rewrites a text,
    and `columns`, a mapping of values for layers that read them. Each is one for all texts, or one for each.

    Args:
        weights: are taken out of their dictionary, so that they are held only in their prepared form.
        scope: a context to enter around each use of the model.
        ranker: chooses among several rewrites to an attribute.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        vocabularies: Vocabularies,
        problem: Problem,
        decoding: Decoding,
        *,
        weights: Weights | None = None,
        scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        ranker: Ranker | None = None,
    ) -> None:
        model.check_lengths(problem.lengths)
        self.model, self.vocabularies, self.decoding, self.ranker = model, vocabularies, decoding, ranker
        self.paired, self.needs_inputs = problem.paired, problem.paired or problem.conversations
        self._problem, self._scope, self.encoder = problem, scope, problem.encoder(vocabularies)
        self._decoder = Decoder(model, layout, vocabularies.targets.eos_id, vocabularies.targets.stop_ids)
        self._decoder.use(weights, decoding.weight_type)

    @property
    def loaded_model(self) -> Model:
        """The model with its weights."""
        return self._decoder.ready(self.decoding.weight_type)

    @contextlib.contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Lends weights to a predictor that was made without any."""
        self._decoder.use(dict(weights), self.decoding.weight_type)
        try:
            yield
        finally:
            self._decoder.use(None)

    @property
    def weights(self) -> Weights:
        """The weights by path, in float32, and rounded as they are for decoding."""
        with self._decoder.layout.active():
            return restored(self.loaded_model, self.model)

    def predict(
        self, texts: Iterable[Text], prefixes: Iterable[str] | None = None, **options: Any
    ) -> list[str]:
        """The best output for each text. Each is forced to begin with its prefix, if there are any."""
        return [outputs[0].text for outputs in self.stream(texts, prefixes, scored=False, **options)]

    def reply(self, conversation: Text, show: Callable[[str], object] | None = None, **options: Any) -> str:
        """The assistant's next message. `show` is called with each new piece of it, as it is decoded."""
        decoding, shown = dataclasses.replace(self.decoding, **options), ""

        def show_rest(text: str) -> None:
            nonlocal shown
            if show and text.startswith(shown) and text != shown:
                show(text[len(shown) :])
                shown = text

        prompts, uncounted = (ChatPrompts(self.model, self.vocabularies, self._problem) for _ in range(2))
        writer = Writer(self._decoder, prompts, uncounted, decoding, scored=False, show=show and show_rest)
        # Each turn samples with numbers of its own.
        number = len(conversation) - 1 if isinstance(conversation, list) else 0
        with self._scope():
            [[output, *_]] = writer.write([Line(conversation, "", number, Condition({}, []))])
        show_rest(output.text)
        _report([*prompts.remarks(), *writer.remarks()])
        return output.text

    def score(self, texts: Iterable[Text], targets: Iterable[str], **options: Any) -> list[Score]:
        """How likely each target is, given its text. With `eos=False`, its ending there is left out."""
        return list(self.stream_scores(texts, targets, **options))

    def stream_scores(self, texts: Iterable[Text], targets: Iterable[str], **options: Any) -> Iterator[Score]:
        for each in self.score_tokens(texts, targets, **options):
            yield Score(sum(each.log_probabilities), len(each.ids))

    def score_tokens(
        self, texts: Iterable[Text], targets: Iterable[str], **options: Any
    ) -> Iterator[ScoredTokens]:
        """Yields what `score` adds up."""
        for parts in _windows(self._targets(texts, targets, **options)):
            with self._scope():
                found = self._decoder.score_groups([x.requests for x in parts], self.decoding)
            for part, values in zip(parts, found, strict=True):
                yield ScoredTokens(part.ids, values, part.truncated, part.input_truncated)

    def stream(
        self,
        texts: Iterable[Text],
        prefixes: Iterable[str] | None = None,
        *,
        target_attribute: _Names = None,
        columns: _Columns = None,
        scored: bool = True,
        reported: bool = False,
        **options: Any,
    ) -> Iterator[list[Output]]:
        """Yields the `n_best` outputs for each text, in order. Further options are those of `Decoding`.

        Args:
            scored: False saves any second pass, and leaves the log-probabilities unfit for use.
            reported: whether the caller has already said what is cut or lost of these texts.
        """
        decoding, (texts, make_prompts) = dataclasses.replace(self.decoding, **options), self._prompts(texts)
        prompts = make_prompts()
        ranker = self.ranker if decoding.temperature == 0 else None
        search = ranker.search(decoding) if ranker else decoding
        writer = Writer(self._decoder, prompts, make_prompts(), search, scored=scored or bool(ranker))
        pairs = _zipped(texts, prefixes) if prefixes is not None else ((text, "") for text in _lines(texts))
        for window in _windows(self._with_conditions(enumerate(pairs), target_attribute, columns)):
            lines = [Line(*pair, number, condition) for (number, pair), condition in window]
            with self._scope():
                found = writer.write(lines)
            if ranker:
                found = ranker(lines, found, functools.partial(self._rebuilding, make_prompts()))
            yield from (outputs[: decoding.n_best] for outputs in found)
        _report([*([] if reported else prompts.remarks()), *writer.remarks()])

    def inspect(
        self, texts: Iterable[str], targets: Iterable[str] | None = None, **options: Any
    ) -> Inspection:
        """The logits, hidden states and attention maps of one pass, which reads what `score` does.

        Without targets, a language model reads the texts whole.
        """
        with self._one_batch(texts, targets, **options) as features:
            return fetch(inspect(self.loaded_model, features))

    def gradients(
        self,
        texts: Iterable[str],
        targets: Iterable[str] | None = None,
        *,
        of: Callable[[Inspection], NamedTensor] = lambda found: -found.log_probabilities,
        **options: Any,
    ) -> Weights:
        """For each weight, the gradient of the sum of `of(inspection)`: by default, of the targets' loss."""
        with self._one_batch(texts, targets, **options) as features:
            return fetch(gradients(self.model, self.weights, features, of))

    @contextlib.contextmanager
    def _one_batch(
        self, texts: Iterable[str], targets: Iterable[str] | None, **options: Any
    ) -> Iterator[Features]:
        """A row for each text and no more, so the layout must leave `batch` and the lengths whole."""
        if targets is None:
            if self.needs_inputs:
                raise UserError("This model reads a target after each input. Give targets too.")
            targets = list(_lines(texts))
            texts = [""] * len(targets)
        groups = [each.requests for each in self._targets(texts, targets, **options)]
        if {len(each) for each in groups} != {1}:
            raise UserError(
                "Give one or more texts, each with a token to predict, and within sequence_length."
            )
        requests, layout = [each[0] for each in groups], self._decoder.layout.without("batch")
        with self._scope(), layout.without("memory_length").active():
            yield layout.place(as_arrays(requests, len(requests), longest(requests)))

    def _targets(
        self,
        texts: Iterable[Text],
        targets: Iterable[str],
        *,
        target_attribute: _Names = None,
        columns: _Columns = None,
        eos: bool = True,
    ) -> Iterator[Target]:
        texts, make_prompts = self._prompts(texts)
        prompts = make_prompts()
        for pair, condition in self._with_conditions(_zipped(texts, targets), target_attribute, columns):
            yield prompts.to_score(*pair, condition, eos=eos)
        _report(prompts.remarks())

    def _rebuilding(self, prompts: Prompts, ways: Sequence[tuple[Line, str, str]]) -> list[float]:
        """The log-probability of each line's text, given a rewrite of it and its own attribute."""
        condition = functools.cache(functools.partial(self._problem.condition, self.vocabularies))
        groups = []
        for line, rewrite, name in ways:
            back = condition(name)._replace(columns={**line.condition.columns, **condition(name).columns})
            groups.append(prompts.to_score(rewrite, str(line.text), back, eos=True).requests)
        with self._scope():
            return [sum(each) for each in self._decoder.score_groups(groups, self.decoding)]

    def _prompts(self, texts: Iterable[Text]) -> tuple[Iterable[Text], Callable[[], Prompts]]:
        """The texts, and what makes requests of their kind, which the first one tells."""
        rest = iter(_lines(texts))
        first = list(itertools.islice(rest, 1))
        is_chat = self._problem.conversations or not all(isinstance(each, str) for each in first)
        parts = (self.model, self.vocabularies, self._problem)
        return itertools.chain(first, rest), functools.partial(ChatPrompts if is_chat else Prompts, *parts)

    def _with_conditions(
        self, items: Iterable[_T], names: _Names, columns: _Columns
    ) -> Iterator[tuple[_T, Condition]]:
        condition = functools.cache(lambda name: self._problem.condition(self.vocabularies, name))
        for (item, name), own in _with_each(_with_each(items, names), columns or {}):
            values = given_values(self._problem.source, own) | condition(name).columns
            yield item, condition(name)._replace(columns=values)


def _with_each(items: Iterable[_T], values: Any) -> Iterator[tuple[_T, Any]]:
    """`values` is one for all of the items, or one for each."""
    is_one = values is None or isinstance(values, str | Mapping)
    return zip(items, itertools.repeat(values)) if is_one else _zipped(items, values)


def _report(remarks: Iterable[str]) -> None:
    for each in remarks:
        _logger.warning("%s", each)


def _lines(texts: Iterable[_T]) -> Iterable[_T]:
    if isinstance(texts, str):
        raise UserError("Give a list of texts, not one string: [text].")
    return texts


def _zipped(texts: Iterable[_T], others: Iterable[Any]) -> Iterator[tuple[_T, Any]]:
    for number, (text, other) in enumerate(itertools.zip_longest(_lines(texts), _lines(others))):
        if text is None or other is None:
            raise UserError(f"There must be one for each text, and one of the two lists ends after {number}.")
        yield text, other


def _windows(items: Iterable[_T]) -> Iterator[list[_T]]:
    iterator = iter(items)
    while window := list(itertools.islice(iterator, _WINDOW)):
        yield window
