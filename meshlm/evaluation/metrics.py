"""Metrics that compare decoded text with the raw references."""

import dataclasses
import math
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import regex

from meshlm.data.transfer.words import WITHOUT_SPACES
from meshlm.parameters import EVALUATION

_HAN, _HANGUL, _UNSPACED = map(regex.compile, (r"\p{Han}", r"\p{Hangul}", f"[{WITHOUT_SPACES}]"))
_WORD = regex.compile(rf"(?V1)[[{WITHOUT_SPACES}]&&\w]|[[\p{{L}}\p{{M}}\p{{Nd}}]--[{WITHOUT_SPACES}]]+")

BASELINES = {"copying": "baseline_", "deletion": "baseline_deletion_"}
"""What comes before a metric's name when it is a baseline's."""

References = Sequence[Sequence[str]]
"""For each example, one reference or more."""


class Scores(NamedTuple):
    """Results for the whole split, and lists of results with an entry for each example."""

    overall: dict[str, float | str]
    per_example: dict[str, list[float]]


@runtime_checkable
class Metric(Protocol):
    """`names` are the keys of `overall` that can choose the best checkpoint.

    class Length:
        names = ("length",)

        def __call__(self, outputs, references):
            return Scores({"length": statistics.fmean(map(len, outputs))}, {})
    """

    names: ClassVar[tuple[str, ...]]

    def __call__(self, outputs: Sequence[str], references: References) -> Scores: ...


def score_outputs(metrics: Sequence[Metric], outputs: Sequence[str], references: References) -> Scores:
    """The scores of all these metrics together."""
    found = Scores({}, {})
    for scores in (metric(outputs, references) for metric in metrics):
        found = Scores(found.overall | scores.overall, found.per_example | scores.per_example)
    return found


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _sacrebleu_scores(
    name: str, corpus: Any, sentence: Any, outputs: Sequence[str], references: References
) -> Scores:
    # sacreBLEU takes a stream for each reference, with None where an example has fewer.
    streams = [
        [each[i] if i < len(each) else None for each in references] for i in range(max(map(len, references)))
    ]
    score = corpus.corpus_score(list(outputs), streams).score
    signature = str(corpus.get_signature())
    singles = [sentence.sentence_score(*pair).score for pair in zip(outputs, references, strict=True)]
    return Scores({name: score, f"{name}_signature": signature}, {name: singles})


def _means(per_example: dict[str, list[float]]) -> Scores:
    return Scores({name: statistics.fmean(values) for name, values in per_example.items()}, per_example)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bleu:
    """sacreBLEU's corpus BLEU, from 0 to 100.

    Attributes:
        lowercase: ignore letter case.
        tokenize: sacreBLEU's tokenizer. "auto" goes by the script of the references: "zh" for Chinese, "char"
            for Japanese, Korean, Thai and their like, and else "13a".
    """

    lowercase: Annotated[bool, EVALUATION] = False
    tokenize: Annotated[Literal["auto", "13a", "intl", "zh", "char", "none"], EVALUATION] = "auto"
    names: ClassVar[tuple[str, ...]] = ("bleu",)

    def for_script_of(self, references: References) -> "Bleu":
        if self.tokenize != "auto":
            return self
        text = " ".join(each for alternatives in references for each in alternatives)
        han, unspaced, hangul, words = (
            len(pattern.findall(text)) for pattern in (_HAN, _UNSPACED, _HANGUL, _WORD)
        )
        # `words` counts each unspaced character as one.
        if unspaced + hangul <= words - unspaced:
            return dataclasses.replace(self, tokenize="13a")
        return dataclasses.replace(self, tokenize="zh" if han > 0.9 * (unspaced + hangul) else "char")

    def __call__(self, outputs: Sequence[str], references: References) -> Scores:
        from sacrebleu import BLEU

        # Without `force` it warns at every call about text that is tokenized already.
        options: dict[str, Any] = {**vars(self.for_script_of(references)), "force": True}
        return _sacrebleu_scores(
            "bleu", BLEU(**options), BLEU(**options, effective_order=True), outputs, references
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chrf:
    """sacreBLEU's chrF, from 0 to 100.

    Attributes:
        word_order: the longest n-grams of words that count too. 2 gives chrF++.
    """

    word_order: Annotated[int, EVALUATION] = 0
    names: ClassVar[tuple[str, ...]] = ("chrf",)

    def __call__(self, outputs: Sequence[str], references: References) -> Scores:
        from sacrebleu import CHRF

        chrf = CHRF(word_order=self.word_order)
        return _sacrebleu_scores("chrf", chrf, chrf, outputs, references)


class _Words:
    """rouge-score's own tokenizer sees only a-z and 0-9, and so is given only the words that it can read."""

    def __init__(self, stem: bool) -> None:
        from rouge_score import tokenizers

        self._english = tokenizers.DefaultTokenizer(stem)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFC", text.lower()))
        return [x for word in words for x in (self._english.tokenize(word) if word.isascii() else [word])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rouge:
    """The mean F-measure against the best reference, from 0 to 100.

    A word is a run of letters and digits, or one character of a script that has no spaces.

    Attributes:
        stem: compare the stems of English words.
    """

    stem: Annotated[bool, EVALUATION] = False
    names: ClassVar[tuple[str, ...]] = ("rouge1", "rouge2", "rougeL")

    def __call__(self, outputs: Sequence[str], references: References) -> Scores:
        from rouge_score import rouge_scorer

        scorer = rouge_scorer.RougeScorer(self.names, tokenizer=_Words(self.stem))
        scores = [scorer.score_multi(*pair) for pair in zip(references, outputs, strict=True)]
        return _means({name: [100.0 * each[name].fmeasure for each in scores] for name in self.names})


@dataclasses.dataclass(frozen=True)
class ExactMatch:
    """The share of outputs, from 0 to 1, that equal a reference but for white space at the ends."""

    names: ClassVar[tuple[str, ...]] = ("exact_match",)

    def __call__(self, outputs: Sequence[str], references: References) -> Scores:
        pairs = zip(outputs, references, strict=True)
        return _means(
            {"exact_match": [float(output.strip() in map(str.strip, each)) for output, each in pairs]}
        )
