"""Groups tokens into words, which are the same whatever their capitals and the spaces around them.

Two sets of sentences often differ in how they were typed. Counted by token, that would pass for their
attribute, and so would the pieces of rare words.
"""

from typing import NamedTuple

import numpy as np
import regex

from meshlm.data import ragged
from meshlm.data.ragged import Ragged
from meshlm.data.vocabularies.vocabulary import Vocabulary

WITHOUT_SPACES = "".join(
    rf"\p{{{name}}}" for name in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
)
"""The scripts in which each character is taken for a word."""
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nd}}\ufffd]--[{WITHOUT_SPACES}]]"
WORD_OR_SIGN = regex.compile(rf"(?V1){_LETTER}+|\S")
_IS_LETTER = regex.compile(f"(?V1){_LETTER}").fullmatch
has_letter = regex.compile(r"[\p{L}\p{M}\p{Nd}\ufffd]").search
"""A word without one is a sign, which never marks an attribute."""
MOST_COUNTED = 500_000
"""Markers are counted on at most this many sentences, which bounds the memory."""
_BASE = 0x9E3779B97F4A7C15
_SHORTEST_STEM = 3
_LEAST_SMOOTHING, _MOST_SMOOTHING = 2.0, 5.0


def plain(text: str) -> str:
    """In lower case, with one space between any two words or signs."""
    return " ".join(WORD_OR_SIGN.findall(text.casefold()))


def smoothing_for(sentences: int) -> float:
    """What is added to a word's counts, so that one which leans to an attribute by chance is no marker.

    It grows with the text: a long one has more such words, and has its true markers often.
    """
    return float(np.clip(sentences**0.5 / 55, _LEAST_SMOOTHING, _MOST_SMOOTHING))


class Words(NamedTuple):
    """Some sentences, each of which ends in the word EOS.

    Attributes:
        ids: those of each sentence's words.
        tokens: all the tokens, of which word `i` has those from `bounds[i]` to `bounds[i + 1]`.
    """

    ids: Ragged
    tokens: np.ndarray
    bounds: np.ndarray

    def spans(self, first: np.ndarray, count: np.ndarray | int) -> Ragged:
        """The tokens of runs of words."""
        sizes = self.bounds[first + count] - self.bounds[first]
        return Ragged(self.tokens[ragged.ranges(self.bounds[first], sizes)], sizes)


class TokenLexicon:
    """Each token is a word, as in runs that began in a model folder of version 1."""

    def __init__(self, vocabulary: Vocabulary, sample: Ragged) -> None:
        self.size, self.eos_id, self.smoothing = vocabulary.size, vocabulary.eos_id, _MOST_SMOOTHING
        self.is_sign = np.arange(self.size) == self.eos_id
        self.pieces, self.short_pieces = np.arange(self.size), np.arange(0)

    def split(self, sentences: Ragged) -> Words:
        return Words(sentences, sentences.values, np.arange(len(sentences.values) + 1))


class Lexicon(TokenLexicon):
    """Numbers the words of a sample. Any other word has the last id.

    Attributes:
        is_sign: for each id, whether it is punctuation or EOS.
        pieces: a number for each token, which is the same for those that differ only in how they are typed.
        short_pieces: the numbers of those that are too short to mean anything.
    """

    def __init__(self, vocabulary: Vocabulary, sample: Ragged) -> None:
        self.smoothing = smoothing_for(len(sample.lengths))
        # A tokenizer may drop the space before a text's first token, so each is decoded after another.
        first = vocabulary.encode("1")
        skipped = len(vocabulary.decode(first))
        texts = [vocabulary.decode([*first, token])[skipped:] for token in range(vocabulary.size)]
        texts[vocabulary.eos_id], self._eos_token = "\0", vocabulary.eos_id
        self._begins, self._ends, self._blank = (
            np.array([bool(test(text)) for text in texts])
            for test in (lambda x: _IS_LETTER(x[:1]), lambda x: _IS_LETTER(x[-1:]), str.isspace)
        )
        # Part of a character has no text of its own.
        codes = [[-i] if "\ufffd" in x else list(map(ord, x.strip().casefold())) for i, x in enumerate(texts)]
        self._sizes = np.array(list(map(len, codes)))
        hashes = (sum((x + 1) * _BASE**i for i, x in enumerate(each)) % 2**64 for each in codes)
        self._hashes = np.fromiter(hashes, np.uint64)
        self.pieces = np.unique(self._hashes, return_inverse=True)[1]
        self.short_pieces = self.pieces[self._sizes < _SHORTEST_STEM]
        hashes_of_words, bounds = self._hashed(sample.values)
        self._known, examples = np.unique(hashes_of_words, return_index=True)
        self.size, self.eos_id = len(self._known) + 1, int(np.searchsorted(self._known, hashes_of_words[-1]))
        is_sign = np.array([not has_letter(text) for text in texts])
        self.is_sign = np.append(is_sign[sample.values[bounds[examples + 1] - 1]], False)

    def split(self, sentences: Ragged) -> Words:
        hashes, bounds = self._hashed(sentences.values)
        places = np.searchsorted(self._known, hashes).clip(max=len(self._known) - 1)
        ids = np.where(self._known[places] == hashes, places, len(self._known))
        lengths = np.diff(np.searchsorted(bounds, np.cumsum(sentences.lengths)), prepend=0)
        return Words(Ragged(ids, lengths), sentences.values, bounds)

    def _hashed(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A hash of each word's characters, however they are divided among tokens, and the words' bounds."""
        before = np.roll(tokens, 1)
        goes_on = ((self._ends[before] & self._begins[tokens]) | self._blank[before]) & (
            tokens != self._eos_token
        )
        bounds = np.append(np.flatnonzero(~goes_on), len(tokens))
        places = ragged.starts(self._sizes[tokens])
        places -= np.repeat(places[bounds[:-1]], np.diff(bounds))
        terms = self._hashes[tokens] * np.uint64(_BASE) ** places.astype(np.uint64)
        return np.add.reduceat(terms, bounds[:-1]), bounds
