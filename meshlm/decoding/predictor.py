"""Predicts and scores text."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from meshlm.data import Problem, Vocabularies
from meshlm.data.attribute_names import attribute_number
from meshlm.decoding.decoder import Decoder
from meshlm.decoding.options import Decoding
from meshlm.decoding.prompts import Prompts
from meshlm.decoding.writing import Line, Output, Writer
from meshlm.errors import UserError
from meshlm.layers import Weights
from meshlm.mesh import Layout
from meshlm.models import Model

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")
_Names = str | Iterable[str] | None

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
    EOS, and the output is its continuation, with any space that comes first. Keyword options are those of
    `Decoding`.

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
        self._problem, self._scope, self.encoder = problem, scope, problem.encoder(vocabularies)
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
        found = self.stream(texts, prefixes, target_attribute=target_attribute, scored=False, **options)
        return [outputs[0].text for outputs in found]

    def score(
        self,
        texts: Iterable[str],
        targets: Iterable[str],
        *,
        target_attribute: _Names = None,
        eos: bool = True,
    ) -> list[Score]:
        """How likely each target is, given its text. With `eos`, that includes its ending there."""
        return list(self.stream_scores(texts, targets, target_attribute=target_attribute, eos=eos))

    def stream_scores(
        self,
        texts: Iterable[str],
        targets: Iterable[str],
        *,
        target_attribute: _Names = None,
        eos: bool = True,
    ) -> Iterator[Score]:
        for each in self.score_tokens(texts, targets, target_attribute=target_attribute, eos=eos):
            yield Score(sum(each.log_probabilities), len(each.ids))

    def score_tokens(
        self,
        texts: Iterable[str],
        targets: Iterable[str],
        *,
        target_attribute: _Names = None,
        eos: bool = True,
    ) -> Iterator[ScoredTokens]:
        """Yields what `score` adds up."""
        prompts = self._prompts()
        for window in _windows(self._with_attributes(_zipped(texts, targets), target_attribute)):
            parts = [prompts.to_score(*pair, attribute, eos=eos) for pair, attribute in window]
            with self._scope():
                found = self._decoder.score_groups([x.requests for x in parts], self.decoding)
            for part, values in zip(parts, found, strict=True):
                yield ScoredTokens(part.ids, values, part.truncated, part.input_truncated)
        _report(prompts.remarks())

    def stream(
        self,
        texts: Iterable[str],
        prefixes: Iterable[str] | None = None,
        *,
        target_attribute: _Names = None,
        scored: bool = True,
        reported: bool = False,
        **options: Any,
    ) -> Iterator[list[Output]]:
        """Yields the `n_best` outputs for each text, in order.

        Args:
            scored: False saves any second pass, and leaves the log-probabilities unfit for use.
            reported: whether the caller has already said what is cut or lost of these texts.
        """
        decoding, prompts = dataclasses.replace(self.decoding, **options), self._prompts()
        writer = Writer(self._decoder, prompts, self._prompts(), decoding, scored=scored)
        pairs = _zipped(texts, prefixes) if prefixes is not None else ((text, "") for text in _lines(texts))
        for window in _windows(self._with_attributes(enumerate(pairs), target_attribute)):
            with self._scope():
                found = writer.write([Line(*pair, number, attribute) for (number, pair), attribute in window])
            yield from found
        _report([*([] if reported else prompts.remarks()), *writer.remarks()])

    def _prompts(self) -> Prompts:
        return Prompts(self.model, self.vocabularies, self._problem)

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


def _report(remarks: Iterable[str]) -> None:
    for each in remarks:
        _logger.warning("%s", each)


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
