"""Examples as lists of ids, and the padded arrays that a model reads them from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_SHORTEST_ROW = 16


@dataclasses.dataclass(frozen=True)
class Request:
    """One example as ids.

    Attributes:
        inputs: with EOS, or None for a plain language model.
        targets: the tokens to go on from, or to score.
        given: how many of `targets` are a prompt, and so not scored.
        number: keys what is sampled.
        attribute: the number of the attribute to write, or -1.
    """

    inputs: Sequence[int] | None
    targets: Sequence[int] = ()
    given: int = 0
    number: int = 0
    attribute: int = -1


class Continuation(NamedTuple):
    """New ids without EOS, their log-probability with it, and whether there was one."""

    ids: list[int]
    log_probability: float
    ended: bool


def rounded(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def row_lengths(requests: Sequence[Request]) -> dict[str, int]:
    """For each feature, a length that holds any of these. It is rounded up, so that few shapes compile."""
    keys = ("targets",) if requests[0].inputs is None else ("inputs", "targets")
    longest = {key: max(len(getattr(each, key)) for each in requests) for key in keys}
    return {key: 1 if size == 1 else max(_SHORTEST_ROW, rounded(size)) for key, size in longest.items()}


def as_arrays(requests: Sequence[Request], rows: int, lengths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """A request a row, and then empty rows."""
    arrays: dict[str, np.ndarray] = {}
    for key, length in lengths.items():
        ids, segmentation = np.zeros((2, rows, length), np.int32)
        for row, request in enumerate(requests):
            sequence = getattr(request, key)
            ids[row, : len(sequence)], segmentation[row, : len(sequence)] = sequence, 1
        arrays |= {key: ids, f"{key}_segmentation": segmentation}
    arrays["targets_attribute"] = np.full_like(arrays["targets"], -1)
    arrays["targets_attribute"][: len(requests)] = [[request.attribute] for request in requests]
    return arrays
