"""The baseline that deletes the words which mark another attribute than the wanted one."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from meshlm.data.ragged import Ragged
from meshlm.data.transfer.names import attribute_number
from meshlm.data.transfer.pseudo_pairs import count_salience
from meshlm.data.transfer.words import WORD_OR_SIGN, has_letter, plain, smoothing_for

_SALIENCE = 3.0


@dataclasses.dataclass(frozen=True)
class WordDeletion:
    """`markers` has, for each attribute, the words that are three times as common under it, in lower case."""

    markers: Mapping[str, Sequence[str]]

    @classmethod
    def counted(cls, sentences: Iterable[tuple[str, str]], attributes: Sequence[str]) -> "WordDeletion":
        """From texts and their attributes."""
        ids: dict[str, int] = {}
        rows = [
            ([ids.setdefault(x, len(ids)) for x in plain(text).split()], name) for text, name in sentences
        ]
        numbers = np.array([attributes.index(name) for _, name in rows])
        signs = np.array([i for word, i in ids.items() if not has_letter(word)], int)
        words, shape = Ragged.from_lists([each for each, _ in rows]), (len(attributes), len(ids))
        is_marker = count_salience(words, numbers, shape, signs, smoothing_for(len(rows))) > _SALIENCE
        names = np.array(list(ids), object)
        return cls({name: sorted(names[row]) for name, row in zip(attributes, is_marker, strict=True)})

    def __call__(self, texts: Sequence[str], wanted: Sequence[str]) -> list[str]:
        lists = list(map(set, self.markers.values()))
        every = set().union(*lists)

        def deleted(text: str, name: str) -> str:
            kept = lists[attribute_number(name, list(self.markers))]
            left = WORD_OR_SIGN.sub(lambda x: x[0] * ((y := x[0].casefold()) not in every or y in kept), text)
            return " ".join(left.split())

        return [deleted(*each) for each in zip(texts, wanted, strict=True)]
