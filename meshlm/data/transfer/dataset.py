"""Rows for attribute transfer.

`inputs` are noised sentences, and `targets` the clean ones with `targets_attribute`. With control codes,
`codeprefixedtargets` is what the decoder sees, and its `_weights` leave the codes out of the loss.

The cycle loss decodes one sentence at a time, so each row also has its sentences unpacked, as
[batch, segment, token]: `rewrite_inputs` is the clean sentence, and `rewrite_targets` the control code of
another attribute, followed by a placeholder.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from meshlm.data.cache.tokens import TokenCache
from meshlm.data.dataset import Dataset
from meshlm.data.packing import Batch, place
from meshlm.data.ragged import Ragged
from meshlm.data.report import DataReport
from meshlm.data.rows import PackedRows, PaddedRows, Rows
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.transfer.sentences import CODE_PREFIXED, Sentences
from meshlm.data.vocabularies.saved import Vocabularies

_UNBALANCED = 1.25
_HEAVIEST = 20
_FEW_SENTENCES, _FEW_MARKERS = 50, 10


@dataclasses.dataclass(frozen=True)
class _LabelledRows:
    """Adds the attributes, and the unpacked sentences of up to `longest` tokens."""

    rows: Rows
    sentences: Sentences
    longest: int
    noise_key: np.uint64

    @property
    def count(self) -> int:
        return self.rows.count

    def read(self, numbers: np.ndarray) -> Batch:
        sentences, packed = self.sentences, self.rows.read(numbers)
        real = packed["members_segmentation"] > 0
        indices = packed["members"][real].astype(np.int64)
        examples = sentences.examples(indices, self.noise_key)
        keys = (
            ("inputs", "targets", CODE_PREFIXED) if sentences.codes.lengths.any() else ("inputs", "targets")
        )
        batch = {key: value for key, value in packed.items() if key.startswith(keys)}

        def by_token(key: str, values: np.ndarray, padding: int) -> np.ndarray:
            by_segment = np.pad(place(values, real), [(0, 0), (1, 0)], constant_values=padding)
            return np.take_along_axis(by_segment, batch[f"{key}_segmentation"], axis=1)

        own = sentences.attributes[examples]
        batch["targets_attribute"] = by_token("targets", own, -1)
        if CODE_PREFIXED in batch:
            code_length = by_token(CODE_PREFIXED, sentences.codes.lengths[own], 1)
            batch |= {
                f"{CODE_PREFIXED}_subsegmentation": batch[f"{CODE_PREFIXED}_segmentation"],
                f"{CODE_PREFIXED}_attribute": by_token(CODE_PREFIXED, own, -1),
                f"{CODE_PREFIXED}_example": by_token(CODE_PREFIXED, examples, -1),
                f"{CODE_PREFIXED}_weights": (batch[f"{CODE_PREFIXED}_position"] >= code_length).astype(
                    np.int32
                ),
            }
        if emphasis := sentences.options.emphasis:
            for key in keys[1:]:
                salience = sentences.salience[batch[f"{key}_attribute"], batch[key]].clip(1, _HEAVIEST)
                batch[f"{key}_weights"] = (batch.get(f"{key}_weights", 1) * salience**emphasis).astype(
                    np.float32
                )

        others = sentences.other_attributes(indices, self.noise_key)
        prompts = sentences.codes.select(others).append(0)
        inputs = _unpacked(sentences.clean(examples), real, self.longest, example=examples)
        targets = _unpacked(prompts, real, sentences.codes.lengths.max() + 1, attribute=others)
        for key, parts in (("rewrite_inputs", inputs), ("rewrite_targets", targets)):
            batch |= {key + suffix: value for suffix, value in parts.items()}
        return batch


def _unpacked(runs: Ragged, real: np.ndarray, width: int, **labels: np.ndarray) -> Batch:
    """Gives each run a line of `width` tokens, at the places where `real` [rows, segments] is true."""
    filled = np.arange(width) < place(runs.lengths, real)[..., None]
    parts = {f"_{name}": place(np.repeat(label, runs.lengths), filled, -1) for name, label in labels.items()}
    return {"": place(runs.values, filled), "_segmentation": filled.astype(np.int32), **parts}


class TransferDataset(Dataset):
    """A split of labelled sentences.

    Attributes:
        attribute_counts: the sentences of each attribute, before any balancing.
    """

    def __init__(self, cache: TokenCache, options: Attributes, vocabularies: Vocabularies, **rest: Any):
        length, training = rest["lengths"]["targets"], rest["split"] == "train"
        if not training:  # Evaluation has every sentence once, and nothing that depends on its own counts.
            options = dataclasses.replace(
                options, pseudo_pairs=None, emphasis=0, skip_unclear=0, balance=False
            )
        self._sentences = Sentences(cache, options, vocabularies, length)
        super().__init__(cache, segments=self._sentences, **rest)
        names, texts = vocabularies.attributes, cache.features["targets"]
        counts = np.bincount(self._sentences.attributes, minlength=len(names))
        self.attribute_counts = dict(zip(names, counts.tolist(), strict=True))
        self._truncate_to = dict.fromkeys(self.lengths, self._sentences.limit)
        self._longest = min(self._sentences.limit, max(int(each.max()) for _, each in texts.length_blocks()))
        # Decoding pays for every place, filled or not, so a row has room for few more than fit on average.
        mean = texts.num_tokens / cache.num_examples + self._sentences.codes.lengths.mean()
        self._most_in_row = math.ceil(length / mean + 0.25) if self._row_kind == "packed" else 1

    def _rows(self, shuffle_key: np.uint64 | None, noise_key: np.uint64) -> Rows:
        kind = PackedRows if self._row_kind == "packed" else PaddedRows
        lengths = {**self.lengths, CODE_PREFIXED: self.lengths["targets"], "members": self._most_in_row}
        rows = kind(self._sentences, lengths, shuffle_key, noise_key)
        return _LabelledRows(rows, self._sentences, self._longest, noise_key)

    def warnings(self) -> list[str]:
        counts, lines = self.attribute_counts, super().warnings()
        if self.split == "train" and max(counts.values()) > _UNBALANCED * min(counts.values()):
            shares = ", ".join(f"{name} {n:,} ({n / self.num_examples:.0%})" for name, n in counts.items())
            advice = (
                "Sentences of the rarer are repeated."
                if self._sentences.options.balance
                else "Attributes.balance evens them."
            )
            lines.append(f"train: the attributes are unbalanced: {shares}. {advice}")
        if skipped := self._sentences.skipped:
            lines.append(f"train: {skipped:,} unclear sentences are left out, by Attributes.skip_unclear.")
        if self.split == "validation" and self.num_examples < _FEW_SENTENCES:
            lines.append(f"validation: scores on only {self.num_examples} sentences say little.")
        if pairs := self._sentences.options.pseudo_pairs:
            markers = dict(
                zip(counts, (self._sentences.salience > pairs.salience).sum(1).tolist(), strict=True)
            )
            if min(markers.values()) < _FEW_MARKERS:
                lines.append(
                    f"train: few tokens mark the attributes ({str(markers)[1:-1]}), so pseudo-pairs "
                    "change little and the model may learn to copy. Use more sentences, or lower "
                    "PseudoPairs.salience."
                )
        return lines

    def report(self) -> DataReport:
        return dataclasses.replace(super().report(), attributes=self.attribute_counts)
