"""Scores many requests at once: in packed rows, with a context read once for all that continue it."""

import collections
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshlm.data.packing import Batch, Contents, TokenValues, fill_rows, pack_tightly
from meshlm.data.ragged import Ragged
from meshlm.decoding.requests import Request, rounded
from meshlm.features import Features, Tokens
from meshlm.layers import LSTM, RNN, Context
from meshlm.layers.convolution import ShortConvolution
from meshlm.layers.records import Records
from meshlm.mesh import Layout, NamedTensor, is_named, lift, take, where
from meshlm.mesh.hosts import fetch
from meshlm.models import Model, Prediction

_logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_SHORTEST_ROW = 256  # Longer requests go in rows of up to 4, 16, ... times this, so that few shapes compile.
_TILE = 128  # Fused attention kernels take rows in multiples of this.
_TOKENS_ON_CPU, _TOKENS = 2048, 16384  # On each replica, at once.
_SHORTEST_SHARED = 8  # Sharing a context takes an explicit mask, which a shorter one does not pay for.


class Likelihoods(NamedTuple):
    """For each request, its targets' log-probability, and whether each was the model's first choice."""

    log_probability: np.ndarray
    greedy: np.ndarray


class _Target(NamedTuple):
    request: int
    ids: Sequence[int]
    given: int


class _Segment(NamedTuple):
    """An example of a row. Its targets have the same `inputs`, or else branch from the same `stem`."""

    inputs: Sequence[int] | None
    targets: list[_Target]
    stem: Sequence[int] = ()

    @property
    def sizes(self) -> dict[str, int]:
        inputs = {} if self.inputs is None else {"inputs": len(self.inputs)}
        return inputs | {"targets": len(self.stem[:-1]) + sum(len(each.ids) for each in self.targets)}


def likelihoods(model: Model, layout: Layout, requests: Sequence[Request]) -> Likelihoods:
    """Scores each request's targets after the given ones. All hosts must call it with the same requests."""
    alike = collections.defaultdict(list)
    for segment in _segments(model, requests):
        size, row = sum(segment.sizes.values()), _SHORTEST_ROW
        while row + 1 < size:
            row *= 4
        alike[row, bool(segment.stem)].append(segment)
    found = Likelihoods(np.zeros(len(requests)), np.ones(len(requests), bool))
    done, told = 0, time.monotonic()
    for segments in alike.values():
        for batch, most_scored in _batches(segments, layout):
            with layout.active():
                request, log_probability, correct = fetch(_score(model, layout.place(batch), most_scored))
            scored = request >= 0
            np.add.at(found.log_probability, request[scored], log_probability[scored].astype(np.float64))
            np.logical_and.at(found.greedy, request[scored], correct[scored])
            done += len(np.unique(request[scored]))
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                told = time.monotonic()
                _logger.info("Scored %s of %s continuations.", f"{done:,}", f"{len(requests):,}")
    return found


def _segments(model: Model, requests: Sequence[Request]) -> Iterator[_Segment]:
    by_context = collections.defaultdict(list)
    for number, each in enumerate(requests):
        by_context[tuple(each.targets[: each.given] if each.inputs is None else each.inputs)].append(number)
    can_branch = model.start_id is None and _follows_mask(model)
    for context, numbers in by_context.items():
        first = requests[numbers[0]]
        shares = can_branch if first.inputs is None else not model.joins_inputs
        most_scored = max(_TILE, len(context)) if shares and len(context) >= _SHORTEST_SHARED else 0
        for group in _groups(numbers, requests, most_scored):
            if first.inputs is None and len(group) > 1:
                yield _Segment(
                    None, [_Target(i, requests[i].targets[first.given :], 0) for i in group], context
                )
            else:
                yield _Segment(
                    first.inputs, [_Target(i, requests[i].targets, requests[i].given) for i in group]
                )


def _groups(numbers: list[int], requests: Sequence[Request], most_scored: int) -> Iterator[list[int]]:
    """Runs of requests that score no more than so many tokens together, or else that are alone."""
    group: list[int] = []
    total = 0
    for number in numbers:
        size = len(requests[number].targets) - requests[number].given
        if group and total + size > most_scored:
            yield group
            group, total = [], 0
        group, total = [*group, number], total + size
    yield group


def _follows_mask(model: Model) -> bool:
    """Whether it is known to mix tokens only as the mask says. A convolution would read the choice before."""
    return all(
        type(each).__module__.startswith(("meshlm.", "flax."))
        and not isinstance(each, RNN | LSTM | ShortConvolution)
        for _, each in nnx.iter_modules(model)
    )


def _batches(segments: Sequence[_Segment], layout: Layout) -> Iterator[tuple[Batch, int]]:
    """Batches of one shape, each with a number of places that holds the scored tokens of any row."""
    keys = list(segments[0].sizes)
    sizes = np.array([list(each.sizes.values()) for each in segments]).T
    shares = sizes.sum(axis=1) * _SHORTEST_ROW // sizes.sum()  # Inputs and targets divide a row so.
    limits = -(-np.maximum(sizes.max(axis=1), shares) // _TILE) * _TILE
    rows = [[segments[i] for i in row] for row in pack_tightly(sizes, limits).as_lists()]
    most_scored = max(sum(len(x.ids) - x.given for each in row for x in each.targets) for row in rows)
    most_scored = min(rounded(most_scored), int(limits[-1]))
    tokens = (_TOKENS_ON_CPU if layout.platform == "cpu" else _TOKENS) * layout.ways("batch")
    at_once = layout.rounded_up("batch", min(rounded(len(rows)), max(1, tokens // int(limits.sum()))))
    several = any(len(each.targets) > 1 for each in segments)
    for start in range(0, len(rows), at_once):
        chosen = rows[start : start + at_once]
        counts = np.array([*map(len, chosen), *[0] * (at_once - len(chosen))])
        own = [each for row in chosen for each in row]
        contents = _branching(own) if own[0].stem else _contents(own, several=several)
        batch = fill_rows(contents, counts, dict(zip(keys, limits.tolist(), strict=True)))
        if "inputs" in batch:  # A model may have learned to predict them too.
            batch["inputs_weights"] = np.zeros_like(batch["inputs"])
        yield batch, most_scored


def _branching(segments: Sequence[_Segment]) -> Contents:
    """Its targets are the ids that the decoder reads. Each branch begins by reading its stem's last token."""
    places = []
    for _, targets, stem in segments:
        places += [(read, 0, position, 0, -1, 0) for position, read in enumerate(stem[:-1])]
        for branch, (request, ids, _) in enumerate(targets, start=1):
            pairs = enumerate(itertools.pairwise([stem[-1], *ids]), start=len(stem) - 1)
            places += [(read, label, position, branch, request, 1) for position, (read, label) in pairs]
    reads, *values = np.array(places).T
    columns = zip(("label", "place", "branch", "example", "weights"), map(TokenValues, values), strict=True)
    return Contents(
        {"targets": Ragged(reads, np.array([x.sizes["targets"] for x in segments]))}, dict(columns)
    )


def _contents(segments: Sequence[_Segment], *, several: bool) -> Contents:
    targets = [target for each in segments for target in each.targets]
    features = {"targets": Ragged.from_lists([each.ids for each in targets])}
    if segments[0].inputs is not None:
        features["inputs"] = Ragged.from_lists([each.inputs or () for each in segments])
    request = np.repeat([each.request for each in targets], features["targets"].lengths)
    weights = np.concatenate([np.arange(len(each.ids)) >= each.given for each in targets]).astype(np.int32)
    columns = {"example": TokenValues(request, -1), "weights": TokenValues(weights)}
    return Contents(
        features, columns, np.array([len(each.targets) for each in segments]) if several else None
    )


def _predict(model: Model, features: Features) -> Prediction:
    if "targets_branch" not in features:
        return model(features)
    tokens = Tokens.of(features, "targets")
    own = tokens.segment, tokens.columns["branch"], tokens.columns["place"]
    segment, branch, position = own
    key_segment, key_branch, key_position = (x.rename(length="memory_length") for x in own)
    offset = -position + key_position
    mask = (segment == key_segment) & ((branch == key_branch) | (key_branch == 0)) & (offset <= 0)
    context = Context(segment, position, mask, offset, path="decoder")
    states, readout = model.output(model.decode(tokens.ids, context), tokens.ids, context)
    return Prediction(states, readout, dataclasses.replace(tokens, ids=tokens.columns["label"]), Records())


@functools.partial(jax.jit, static_argnums=2)
def _score(model: Model, features: Features, most_scored: int) -> tuple[Any, ...]:
    """[batch, most_scored] each: the request or -1, the log-probability, and whether it was the best.

    A row's scored tokens are moved to its front, so that no others need logits.
    """
    whole = _predict(model, features)
    front = lift(lambda scored: jnp.argsort(~scored, stable=True), over=["length"])(whole.labels.weight > 0)
    front = front.select(length=slice(most_scored))
    labels = whole.labels.reordered(front)

    def moved(x: NamedTensor) -> NamedTensor:
        return take(where(whole.labels.weight > 0, x, 0), "length", front).transpose(*x.names)

    states = jax.tree.map(moved, whole.states, is_leaf=is_named)
    _, scores = dataclasses.replace(whole, states=states, labels=labels).cross_entropy()
    fields = (where(labels.weight > 0, labels.example, -1), scores.log_probability, scores.correct)
    return tuple(field.transpose("batch", "length").array for field in fields)
