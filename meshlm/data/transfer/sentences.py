"""Labelled sentences as segments: which are used, and how each is noised."""

import functools

import numpy as np

from meshlm.data import ragged
from meshlm.data.batches import WINDOW
from meshlm.data.cache.tokens import TokenCache
from meshlm.data.packing import Batch, Contents, place
from meshlm.data.ragged import Ragged
from meshlm.data.randomness import Permutation, random_below, random_bits, random_key, random_uniform
from meshlm.data.segments import NoiseKey, Segments
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.transfer.pseudo_pairs import GapFiller, PhraseFiller, word_salience
from meshlm.data.transfer.rows import CODE_PREFIXED, labelled_rows, sentences_in_row
from meshlm.data.transfer.words import MOST_COUNTED, Lexicon, TokenLexicon, Words
from meshlm.data.vocabularies.saved import Vocabularies

_HEAVIEST = 20
_TURN, _NOISE, _OTHER, _PAIRED, _FILLING = (np.array([use]) for use in range(5))


class Sentences(Segments):
    """One segment for each sentence that is used, or with `balance` equally many for each attribute.

    Attributes:
        attributes: the number of each example's attribute.
        names, codes: each attribute's name and control code.
        limit: the most tokens of a sentence.
        skipped: how many sentences are too unclear to use.
    """

    def __init__(
        self,
        cache: TokenCache,
        options: Attributes,
        vocabularies: Vocabularies,
        length: int,
        *,
        packed: bool,
        by_word: bool = True,
    ) -> None:
        self._by_word = by_word
        self._cache, self._feature, self._vocabulary = cache, cache.targets, vocabularies.targets
        self.options, self.count = options, cache.num_examples
        self.attributes = cache.target_values["attribute"]
        self.names, self.codes = vocabularies.attributes, Ragged.from_lists(options.codes(vocabularies))
        self.limit = options.sentence_length(length, vocabularies)
        self.lengths, self.limits = {"inputs": length, "targets": length}, {"targets": self.limit}
        self._longest = min(self.limit, max(int(each.max()) for _, each in cache.targets.length_blocks()))
        mean = cache.targets.num_tokens / cache.num_examples + self.codes.lengths.mean()
        self._most_in_row = sentences_in_row(length, mean) if packed else 1
        self.skipped, self._used = 0, None
        if options.balance or options.skip_unclear:
            _, sizes = self._used = self._clearest()
            self.skipped = self.count - int(sizes.sum())
            self.count = int(sizes.max() * len(sizes) if options.balance else sizes.sum())

    def examples(self, indices: np.ndarray, key: NoiseKey) -> np.ndarray:
        if self._used is None:
            return indices
        members, sizes = self._used
        if not self.options.balance:
            return members[indices]
        attribute, number = np.divmod(indices, sizes.max())
        # Which sentences get the last, partial round of repeats changes with the epoch.
        turn = random_below(random_bits(key, _TURN), sizes)
        return members[ragged.starts(sizes)[attribute] + (number + turn[attribute]) % sizes[attribute]]

    def clean(self, examples: np.ndarray) -> Ragged:
        texts = self._feature.read(self._feature.offsets[examples], self._feature.lengths(examples) - 1)
        return self._ended(texts)

    def other_attributes(self, indices: np.ndarray, key: NoiseKey) -> np.ndarray:
        count, own = len(self.codes.lengths), self.attributes[self.examples(indices, key)]
        return (own + 1 + random_below(_keys(key, indices, _OTHER), np.array(count - 1))) % count

    @property
    def capacity(self) -> dict[str, int]:
        return {**self.lengths, CODE_PREFIXED: self.lengths["targets"], "sentences": self._most_in_row}

    def sizes(self, indices: np.ndarray, noise_key: NoiseKey) -> dict[str, np.ndarray]:
        sizes = {key: runs.lengths for key, runs in self.read(indices, noise_key).features.items()}
        codes = self.codes.lengths[self.attributes[self.examples(indices, noise_key)]]
        return sizes | {CODE_PREFIXED: sizes["targets"] + codes, "sentences": np.ones_like(indices)}

    def batch(self, indices: np.ndarray, counts: np.ndarray, noise_key: NoiseKey) -> Batch:
        contents, others = self.read(indices, noise_key), self.other_attributes(indices, noise_key)
        batch = labelled_rows(
            contents, counts, self.lengths, self.codes, others, (self._most_in_row, self._longest)
        )
        if self.options.emphasis:
            salience, words = self._salience_of(self.examples(indices, noise_key))
            weights = np.repeat(salience.clip(1, _HEAVIEST) ** self.options.emphasis, np.diff(words.bounds))
            for key in batch.keys() & {"targets", CODE_PREFIXED}:
                scored = batch.get(f"{key}_weights", batch[f"{key}_segmentation"]) > 0
                batch[f"{key}_weights"] = place(weights.astype(np.float32), scored)
        return batch

    def read(self, indices: np.ndarray, noise_key: NoiseKey) -> Contents:
        examples = self.examples(indices, noise_key)
        clean, own = self.clean(examples), self.attributes[examples].astype(np.int64)
        texts = clean
        if pairs := self.options.pseudo_pairs:
            others = self.other_attributes(indices, noise_key)
            rewritten = self._filler(
                self._lexicon.split(clean), own, others, _keys(noise_key, indices, _FILLING)
            )
            chosen = random_uniform(_keys(noise_key, indices, _PAIRED)) < pairs.share
            texts = rewritten.cut(rewritten.lengths * chosen).joined(clean.cut(clean.lengths * ~chosen))
        keys = _keys(noise_key, indices, _NOISE)
        noised = self.options.noise(texts.cut(texts.lengths - 1), keys, self._vocabulary)
        features = {"inputs": self._ended(noised), "targets": clean}
        return Contents(features, self._cache.columns(examples, clean.lengths))

    def _ended(self, texts: Ragged) -> Ragged:
        return texts.cut(np.minimum(texts.lengths, self.limit - 1)).append(self._vocabulary.eos_id)

    def _clearest(self) -> Ragged:
        """For each attribute that has any, the examples that are not skipped."""
        evidence = np.zeros(len(self.attributes))
        for first in range(0, len(evidence) if self.options.skip_unclear else 0, WINDOW):
            examples = np.arange(first, min(first + WINDOW, len(evidence)))
            salience, words = self._salience_of(examples)
            # Rounded, so that the order is the same whichever way a machine's logarithm rounds.
            evidence[examples] = np.add.reduceat(np.log(salience), ragged.starts(words.ids.lengths)).round(6)
        sizes = np.unique(self.attributes, return_counts=True)[1]
        ranked = Ragged(np.lexsort((-evidence, self.attributes)), sizes)
        return ranked.cut(sizes - (sizes * self.options.skip_unclear).astype(np.int64))

    def _salience_of(self, examples: np.ndarray) -> tuple[np.ndarray, Words]:
        """That of each of their words, for their own attributes."""
        words = self._lexicon.split(self.clean(examples))
        return self.salience[np.repeat(self.attributes[examples], words.ids.lengths), words.ids.values], words

    def _sample(self) -> tuple[Ragged, np.ndarray]:
        total = len(self.attributes)
        examples = np.sort(Permutation(total, random_key("counted"))[np.arange(min(total, MOST_COUNTED))])
        return self.clean(examples), self.attributes[examples].astype(np.int64)

    @functools.cached_property
    def _lexicon(self) -> TokenLexicon:
        return (Lexicon if self._by_word else TokenLexicon)(self._vocabulary, self._sample()[0])

    @functools.cached_property
    def salience(self) -> np.ndarray:
        (sample, attributes), lexicon = self._sample(), self._lexicon
        return word_salience(lexicon.split(sample), attributes, len(self.codes.lengths), lexicon)

    @functools.cached_property
    def _filler(self) -> GapFiller:
        assert self.options.pseudo_pairs is not None
        is_marker = self.salience > self.options.pseudo_pairs.salience
        (sample, attributes), kind = self._sample(), PhraseFiller if self._by_word else GapFiller
        return kind(self._lexicon.split(sample), attributes, is_marker, self._lexicon)


def _keys(key: NoiseKey, indices: np.ndarray, use: np.ndarray) -> np.ndarray:
    return random_bits(random_bits(key, use), indices)
