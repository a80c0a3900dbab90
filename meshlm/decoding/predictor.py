"""Predicts and scores text."""

import collections
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from meshlm.data import Problem, Vocabularies, Vocabulary
from meshlm.data.reading.labelled import attribute_number
from meshlm.data.vocabularies.vocabulary import encode_example
from meshlm.decoding.decoder import Decoder
from meshlm.decoding.options import Decoding
from meshlm.decoding.requests import Request
from meshlm.errors import UserError
from meshlm.layers import Weights
from meshlm.mesh import Layout
from meshlm.models import Model

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")
_Names = str | Iterable[str] | None

# Lines are sorted by length and decoded this many at a time, which keeps memory flat for a file of any size.
_WINDOW = 2048


class Output(NamedTuple):
    """A text, the log-probability of its tokens with EOS, and whether it hit the length cap instead."""

    text: str
    log_probability: float
    capped: bool


class Score(NamedTuple):
    """The log-probability of a target and its number of tokens, both with EOS."""

    log_probability: float
    tokens: int


class Predictor:
    """A model that reads and writes text as it did in training. `meshlm.load` returns one.

    For a paired problem a text is the input. For a plain language model it is a prompt, which gets no
    EOS, and the output is the continuation alone. Keyword options are those of `Decoding`.

    A model of labelled sentences rewrites a text to `target_attribute`: one name, or a name for each text.

    Args:
        weights: are taken out of their dictionary, so that they are held only in their prepared form.
        scope: a context to enter around each use of the model.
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
    ) -> None:
        model.check_lengths(problem.lengths)
        self.model, self.vocabularies, self.decoding = model, vocabularies, decoding
        self.paired = problem.paired
        self._problem, self._scope = problem, scope
        self._lengths, self._codes = problem.lengths, []
        if problem.attributes is not None:
            self._codes = problem.attributes.codes(vocabularies)
            length = problem.attributes.sentence_length(problem.sequence_length, vocabularies)
            self._lengths = dict.fromkeys(self._lengths, length)
        self._decoder = Decoder(model, layout, vocabularies.targets.eos_id)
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

    def predict(
        self,
        texts: Iterable[str],
        prefixes: Iterable[str] | None = None,
        *,
        target_attribute: _Names = None,
        **options: Any,
    ) -> list[str]:
        """The best output for each text. Each is forced to begin with its prefix, if there are any."""
        found = self.stream(texts, prefixes, target_attribute=target_attribute, **options)
        return [outputs[0].text for outputs in found]

    def score(
        self, texts: Iterable[str], targets: Iterable[str], *, target_attribute: _Names = None
    ) -> list[Score]:
        """How likely each target is, given its text."""
        return list(self.stream_scores(texts, targets, target_attribute=target_attribute))

    def stream(
        self,
        texts: Iterable[str],
        prefixes: Iterable[str] | None = None,
        *,
        target_attribute: _Names = None,
        **options: Any,
    ) -> Iterator[list[Output]]:
        """Yields the `n_best` outputs for each text, in order."""
        decoding = dataclasses.replace(self.decoding, **options)
        counts: collections.Counter[str] = collections.Counter()
        pairs = _zipped(texts, prefixes) if prefixes is not None else ((text, "") for text in _lines(texts))
        for window in _windows(self._with_attributes(enumerate(pairs), target_attribute)):
            requests = [
                self._conditioned(self._request(number, text, prefix, counts), attribute)
                for (number, (text, prefix)), attribute in window
            ]
            with self._scope():
                found = self._decoder.generate(requests, decoding)
                forced = (
                    self._decoder.score(requests, decoding)
                    if prefixes is not None
                    else [(0.0, 0)] * len(found)
                )
            for request, best, (before, _) in zip(requests, found, forced, strict=True):
                counts["outputs hit the length cap (max_decode_length)"] += not best[0].ended
                prefix = list(request.targets[request.given :])
                yield [
                    Output(self._text(prefix + each.ids), before + each.log_probability, not each.ended)
                    for each in best
                ]
        _report(counts)

    def stream_scores(
        self, texts: Iterable[str], targets: Iterable[str], *, target_attribute: _Names = None
    ) -> Iterator[Score]:
        counts: collections.Counter[str] = collections.Counter()
        for window in _windows(self._with_attributes(_zipped(texts, targets), target_attribute)):
            parts = [
                [self._conditioned(each, attribute) for each in self._scoring_requests(text, target, counts)]
                for (text, target), attribute in window
            ]
            with self._scope():
                scores = iter(self._decoder.score([each for part in parts for each in part], self.decoding))
            for part in parts:
                yield Score(*map(sum, zip(*itertools.islice(scores, len(part)), strict=True)))
        _report(counts)

    def _with_attributes(self, items: Iterable[_T], names: _Names) -> Iterator[tuple[_T, int]]:
        known = self.vocabularies.attributes
        if bool(known) != (names is not None):
            raise UserError(
                "This model rewrites text to an attribute. Give --target_attribute, or target_attribute in "
                f"Python: {' or '.join(known)}."
                if known
                else "This model was not trained on labelled sentences. Remove target_attribute."
            )
        if names is None or isinstance(names, str):
            return zip(items, itertools.repeat(-1 if names is None else attribute_number(names, known)))
        return _zipped(items, (attribute_number(name, known) for name in names))

    def _conditioned(self, request: Request, attribute: int) -> Request:
        """The control code is given to the decoder, so it is in neither the output nor its score."""
        if attribute < 0:
            return request
        code = self._codes[attribute]
        return dataclasses.replace(
            request, targets=[*code, *request.targets], given=len(code), attribute=attribute
        )

    def _request(self, number: int, text: str, prefix: str, counts: collections.Counter[str]) -> Request:
        room = self._lengths["targets"] - 1
        forced = _encoded(self.vocabularies.targets, prefix, counts)
        if len(forced) > room:
            raise UserError(
                f"Prefix {number + 1} has {len(forced)} tokens. Raise sequence_length above that."
            )
        if self.paired:
            return Request(self._inputs(text, counts), forced, number=number)
        prompt = self._prompt(text, counts)
        excess = max(0, len(prompt) + len(forced) - room)
        counts["prompts lost their beginning to fit sequence_length"] += excess > 0
        return Request(None, prompt[excess:] + forced, len(prompt) - excess, number)

    def _scoring_requests(self, text: str, target: str, counts: collections.Counter[str]) -> list[Request]:
        vocabulary, length = self.vocabularies.targets, self._lengths["targets"]
        if self.paired:
            return [
                Request(self._inputs(text, counts), _ended(vocabulary, target, length, "targets", counts))
            ]
        # As in training, long text is split into rows and not cut. Without a start token, each row
        # begins with the last token of the one before, so that every token is scored.
        prompt = self._prompt(text, counts)
        ids = [*prompt, *_encoded(vocabulary, target, counts), vocabulary.eos_id]
        counts["texts were scored in several rows of sequence_length"] += len(ids) > length
        overlap = int(self.model.start_id is None)
        starts = range(0, len(ids) - overlap, length - overlap)
        return [Request(None, ids[start : start + length], max(0, len(prompt) - start)) for start in starts]

    def _inputs(self, text: str, counts: collections.Counter[str]) -> list[int]:
        text = self._problem.task_prefix + text
        return _ended(self.vocabularies.inputs, text, self._lengths["inputs"], "inputs", counts)

    def _prompt(self, text: str, counts: collections.Counter[str]) -> list[int]:
        vocabulary = self.vocabularies.targets
        ids = _encoded(vocabulary, text, counts)
        # A model with no start token has to be given something, and in its training text EOS came first.
        return ids or ([vocabulary.eos_id] if self.model.start_id is None else [])

    def _text(self, ids: Sequence[int]) -> str:
        # A pretrained embedding can have more rows than its vocabulary has text for.
        vocabulary = self.vocabularies.targets
        return vocabulary.decode([each for each in ids if each < vocabulary.size])


def _encoded(vocabulary: Vocabulary, text: str, counts: collections.Counter[str]) -> list[int]:
    ids = list(vocabulary.encode(text)) if text else []
    counts["tokens are unknown to the vocabulary"] += sum(each == vocabulary.unknown_id for each in ids)
    return ids


def _ended(
    vocabulary: Vocabulary, text: str, limit: int, key: str, counts: collections.Counter[str]
) -> list[int]:
    ids, truncated = encode_example(vocabulary, text, limit)
    counts[f"{key} were cut to {limit} tokens"] += truncated
    counts["tokens are unknown to the vocabulary"] += sum(each == vocabulary.unknown_id for each in ids)
    return list(ids)


def _report(counts: collections.Counter[str]) -> None:
    for what, count in (+counts).items():
        _logger.warning("%s of the %s.", f"{count:,}", what)


def _lines(texts: Iterable[_T]) -> Iterable[_T]:
    if isinstance(texts, str):
        raise UserError("Give a list of texts, not one string: predict([text]).")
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
