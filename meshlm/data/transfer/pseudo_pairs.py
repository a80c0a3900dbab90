"""Crude rewrites to another attribute, made from counts alone, for the autoencoder to undo.

A marker is a word that is much commoner under one attribute than under the rest (Li et al. 2018). Without
its markers a sentence is a frame, with a gap before each word. A rewrite fills each gap as a sentence of
the other attribute fills a gap between the same two words. So "the soup was | ." may get "awful" for
"great", and "was | good" may gain or lose a "not".
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from meshlm.data import ragged
from meshlm.data.ragged import Ragged
from meshlm.data.randomness import random_below, random_bits, random_uniform
from meshlm.data.transfer.words import TokenLexicon, Words
from meshlm.errors import UserError
from meshlm.parameters import DATA_ORDER

_FEWEST_MATCHES = 2
_TELLING_PIECE = 2
_MOST_INNER_WORDS, _FEWEST_PHRASES, _PHRASE_SHARE = 2, 4, 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class PseudoPairs:
    """Gives the autoencoder, in place of a sentence, a crude rewrite of it to another attribute.

    Attributes:
        share: of the sentences.
        salience: how many times commoner under its attribute a word must be to count as a marker. Lower
            values teach bolder rewrites.
    """

    parameter_kind = DATA_ORDER
    share: float = 0.5
    salience: float = 4.0

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1 or not self.salience > 1:
            raise UserError("PseudoPairs.share must be above 0 and at most 1, and salience above 1.")


def count_salience(
    sentences: Ragged, attributes: np.ndarray, shape: tuple[int, int], neutral: np.ndarray, smoothing: float
) -> np.ndarray:
    """[attributes, ids]: how many times commoner each word is under each attribute than under the rest.

    It is 1 for the ids in `neutral`. `smoothing` is added to every count.
    """
    cells = np.repeat(attributes, sentences.lengths) * shape[1] + sentences.values
    counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    rest = counts.sum(0) - counts
    size = counts.sum(1, keepdims=True) / rest.sum(1, keepdims=True).clip(min=1)
    # That a word is missing from a far smaller rest says little, so the smoothing then grows.
    added = smoothing * np.maximum(1, size / 2)
    salience = (counts + added) / (rest * size + added)
    salience[:, neutral] = 1
    return salience


def word_salience(sample: Words, attributes: np.ndarray, count: int, lexicon: TokenLexicon) -> np.ndarray:
    """[attributes, words]. A word of several tokens is as salient as any of them is within such words.

    So "idiotically" is a marker although it is rare, and "assume" is none.
    """
    signs, smoothing = np.flatnonzero(lexicon.is_sign), lexicon.smoothing
    salience = count_salience(sample.ids, attributes, (count, lexicon.size), signs, smoothing)
    sizes = np.diff(sample.bounds)
    if len(long := np.flatnonzero(sizes > 1)):
        tokens, of_words = sample.spans(long, 1), np.repeat(attributes, sample.ids.lengths)[long]
        pieces = tokens._replace(values=lexicon.pieces[tokens.values])
        shape = (count, len(lexicon.pieces))
        of_pieces = count_salience(pieces, of_words, shape, lexicon.short_pieces, smoothing)
        pairs = np.unique(
            np.repeat(sample.ids.values[long], pieces.lengths) * len(lexicon.pieces) + pieces.values
        )
        words, own = np.divmod(pairs, len(lexicon.pieces))
        np.maximum.at(salience.T, words, np.where(of_pieces > _TELLING_PIECE, of_pieces, 0).T[own])
    return salience


class _Gaps(NamedTuple):
    """For each gap: its sentence, the frame's words on each side, and where its markers lie."""

    owner: np.ndarray
    left: np.ndarray
    right: np.ndarray
    start: np.ndarray
    size: np.ndarray


def _repeats(values: np.ndarray) -> np.ndarray:
    """How often each occurs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


class _Index:
    """Runs of the sample's words, each under a number for its context."""

    def __init__(self, contexts: np.ndarray, start: np.ndarray, size: np.ndarray) -> None:
        order = np.argsort(contexts, kind="stable")
        self._contexts, self._runs = contexts[order], np.stack([start, size])[:, order]

    def count(self, contexts: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._contexts, contexts, "right") - np.searchsorted(self._contexts, contexts)

    def draw(self, contexts: np.ndarray, bits: np.ndarray, fewest: int) -> tuple[np.ndarray, np.ndarray]:
        """Which contexts have enough runs, and [2, those], the start and the size of one of each's."""
        first = np.searchsorted(self._contexts, contexts)
        count = np.searchsorted(self._contexts, contexts, "right") - first
        found = count >= fewest
        return found, self._runs[:, first[found] + random_below(bits[found], count[found])]


class GapFiller:
    """Makes the rewrites. All sentences end in EOS, which also stands for the word before the first."""

    def __init__(
        self, sample: Words, attributes: np.ndarray, is_marker: np.ndarray, lexicon: TokenLexicon
    ) -> None:
        """Takes the sentences to draw fillings from, their attributes, and `is_marker` [attributes, ids]."""
        self._sample, self._is_marker, self._lexicon = sample, is_marker, lexicon
        gaps = self._find_gaps(sample, attributes)
        # Matches on both sides may be empty. The looser ones are only for a gap that has markers to replace.
        marked = _Gaps(*(x[gaps.size > 0] for x in gaps))
        self._indexes = [
            _Index(self._contexts(each, attributes)[level], each.start, each.size)
            for level, each in enumerate([self._with_phrases(gaps), marked, marked, marked])
        ]

    def __call__(self, words: Words, attributes: np.ndarray, targets: np.ndarray, keys: np.ndarray) -> Ragged:
        """Rewrites each sentence from its attribute to its target. `keys` are the only randomness."""
        gaps = self._find_gaps(words, attributes)
        bits = random_bits(keys[gaps.owner], ragged.ranges(0, np.bincount(gaps.owner, minlength=len(keys))))
        fillings = self._sample.spans(*self._fill(gaps, attributes, targets, bits))
        tokens, sizes = fillings.joined(self._frame(words, gaps, targets, bits))
        return Ragged(tokens, np.bincount(gaps.owner, sizes, len(keys)).astype(np.int64))

    def _with_phrases(self, gaps: _Gaps) -> _Gaps:
        return gaps

    def _frame(self, words: Words, gaps: _Gaps, targets: np.ndarray, bits: np.ndarray) -> Ragged:
        return words.spans(gaps.start + gaps.size, 1)

    def _fill(self, gaps: _Gaps, attributes: np.ndarray, targets: np.ndarray, bits: np.ndarray) -> np.ndarray:
        return self._draw(gaps, targets, bits, loosely=gaps.size > 0)

    def _draw(
        self, gaps: _Gaps, targets: np.ndarray, bits: np.ndarray, *, loosely: np.ndarray, closest: int = 0
    ) -> np.ndarray:
        """[2, gaps]: a run of the sample's words from the closest context that has enough of them."""
        runs, waiting = np.zeros((2, len(bits)), np.int64), np.flatnonzero(loosely | (closest == 0))
        for contexts, index in list(zip(self._contexts(gaps, targets), self._indexes, strict=True))[closest:]:
            found, drawn = index.draw(contexts[waiting], bits[waiting], _FEWEST_MATCHES)
            runs[:, waiting[found]] = drawn
            waiting = waiting[~found & loosely[waiting]]
        return runs

    def _find_gaps(self, words: Words, attributes: np.ndarray) -> _Gaps:
        ids, owner = words.ids.values, ragged.owners(words.ids.lengths)
        frame = np.flatnonzero(~self._is_marker[attributes[owner], ids])
        start = np.r_[0, frame + 1][:-1]
        right = ids[frame].astype(np.int64)
        return _Gaps(owner[frame], np.r_[self._lexicon.eos_id, right][:-1], right, start, frame - start)

    def _contexts(self, gaps: _Gaps, attributes: np.ndarray) -> list[np.ndarray]:
        """A number for each gap's attribute with both neighbours, the left one, the right one, or none."""
        base = attributes[gaps.owner] * self._lexicon.size
        both = (base + gaps.left) * self._lexicon.size + gaps.right
        return [both, base + gaps.left, base + gaps.right, base]


class PhraseFiller(GapFiller):
    """Also fills gaps with whole phrases, such as "the hell", and types the frame as the target would.

    One attribute may have far more markers than another, as rude text has. A rewrite to it then gains a
    marker where it has none, and a rewrite from it often just loses its own.
    """

    def __init__(
        self, sample: Words, attributes: np.ndarray, is_marker: np.ndarray, lexicon: TokenLexicon
    ) -> None:
        super().__init__(sample, attributes, is_marker, lexicon)
        gaps, count = self._find_gaps(sample, attributes), len(is_marker)
        marked = np.bincount(attributes[gaps.owner], gaps.size > 0, count)
        self._rates = (marked + 1) / (np.bincount(attributes, minlength=count) + 1)
        self._sides = [_Index(x, gaps.start, gaps.size) for x in self._contexts(gaps, attributes)[1:3]]
        places = gaps.start + gaps.size
        self._typed = _Index(self._typing(sample, gaps, attributes), places, np.ones_like(places))

    def _with_phrases(self, gaps: _Gaps) -> _Gaps:
        """Adds phrases: neighbouring gaps and the words between, if their markers often have those."""
        hashes = random_bits(np.uint64(0), self._sample.ids.values + 1)
        of_markers = hashes.copy()
        of_markers[gaps.start + gaps.size] = 0
        sums = [np.cumsum(np.insert(x, 0, 0)) for x in (hashes, of_markers)]
        parts = [gaps]
        for inner in range(1, _MOST_INNER_WORDS + 1):
            first, last = (_Gaps(*(x[part] for x in gaps)) for part in (slice(-inner), slice(inner, None)))
            joined = first._replace(right=last.right, size=last.start + last.size - first.start)
            joined = _Gaps(*(x[(first.owner == last.owner) & (joined.size > inner)] for x in joined))
            phrases, markers = (_repeats(x[joined.start + joined.size] - x[joined.start]) for x in sums)
            # A marker is in a run with each number of the inner words before it.
            is_usual = phrases >= np.maximum(_FEWEST_PHRASES, _PHRASE_SHARE * markers / (inner + 1))
            parts.append(_Gaps(*(x[is_usual] for x in joined)))
        return _Gaps(*map(np.concatenate, zip(*parts, strict=True)))

    def _fill(self, gaps: _Gaps, attributes: np.ndarray, targets: np.ndarray, bits: np.ndarray) -> np.ndarray:
        ratio = (self._rates[targets] / self._rates[attributes])[gaps.owner]
        chance, noise = (random_uniform(random_bits(bits, np.array([use]))) for use in (1, 2))
        runs = self._draw(gaps, targets, bits, loosely=(gaps.size > 0) & (chance < ratio))
        # A gap is chosen by how often its neighbours have a marker beside them.
        sides = zip(self._contexts(gaps, targets)[1:3], self._indexes[1:3], self._sides, strict=True)
        fit = math.prod((marked.count(x) + 0.1) / (every.count(x) + 2) for x, marked, every in sides)
        order = np.lexsort((-np.log1p(-noise) / fit, gaps.owner))
        chosen = order[ragged.starts(np.bincount(gaps.owner))]
        gains = np.zeros(len(bits), bool)
        gains[chosen] = (np.bincount(gaps.owner, runs[1]) == 0) & (chance * ratio > 1)[chosen]
        return np.where(gains, self._draw(gaps, targets, bits, loosely=gains, closest=1), runs)

    def _frame(self, words: Words, gaps: _Gaps, targets: np.ndarray, bits: np.ndarray) -> Ragged:
        own = super()._frame(words, gaps, targets, bits)
        found, drawn = self._typed.draw(
            self._typing(words, gaps, targets), random_bits(bits, np.array([3])), 1
        )
        runs = np.zeros((2, len(bits)), np.int64)
        runs[:, found] = drawn
        return self._sample.spans(*runs).joined(own.cut(own.lengths * ~found))

    def _typing(self, words: Words, gaps: _Gaps, attributes: np.ndarray) -> np.ndarray:
        """How a word is typed depends on its attribute, and on any sign that comes just before it."""
        before = np.roll(words.ids.values, 1)[gaps.start + gaps.size]
        before = np.where(self._lexicon.is_sign[before], before, self._lexicon.size - 1)
        return self._contexts(gaps._replace(left=before), attributes)[0]
