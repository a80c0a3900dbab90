"""The checks of `verify`. Each raises `Broken`, or returns what it found to hold."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from meshlm.decoding import Decoding
from meshlm.decoding.decoder import Decoder
from meshlm.decoding.requests import Request
from meshlm.errors import UserError
from meshlm.layers import Weights, weights_of
from meshlm.mesh import Layout, unstack
from meshlm.mesh.rules import parse_mesh_shape
from meshlm.research.verify.subject import LENGTH, NUM_IDS, ROWS, STEP, LayoutStrings, Pass, Subject
from meshlm.training import CheckpointStore, TrainState, TrainStep
from meshlm.training.progress import Progress

_TOLERANCE = 1e-4
_STANDARD_LAYOUTS: Sequence[LayoutStrings] = (
    ("batch:2,model:2", "batch:batch,d_ff:model,heads:model,vocab:model", "d_model:batch"),
    ("batch:2", "batch:batch", ""),  # Legal for any model.
)


class Broken(Exception):
    """A promise does not hold. The message says what was seen."""


class Unchecked(Exception):
    """A check cannot run here. The message says why."""


def causality(subject: Subject) -> str:
    [example], targets = subject.examples(1), list(range(3, 3 + ROWS))
    same = [[{**example, "targets": targets}]] * ROWS
    changed = [[{**example, "targets": targets[:t] + [x + ROWS for x in targets[t:]]}] for t in range(ROWS)]
    for training in (False, True):
        passes = [subject.full_pass(subject.batch(rows), training=training) for rows in (same, changed)]
        before, after = ([logits[: t + 1] for t, logits in enumerate(each.logits)] for each in passes)
        when = " in training" if training else ""
        _compare(before, after, f"Changing later tokens{when} changes the logits of earlier ones")
    return "No token sees itself or a later one."


def packing(subject: Subject) -> str:
    examples = subject.examples(9)
    packed = subject.full_pass(subject.batch([examples[:3], examples[3:6], examples[6:]]))
    alone = [subject.full_pass(subject.batch([[example]])) for example in examples]
    together = Pass([each.logits[0] for each in alone], sum(each.own_loss for each in alone))
    _compare_passes(packed, together, "Packing an example with others changes")
    return "An example gives the same logits packed and alone."


def padding(subject: Subject) -> str:
    rows = [[example] for example in subject.examples(ROWS - 2)]
    longer = subject.batch(rows, 2 * LENGTH)
    for key in rows[0][0]:
        noise = np.random.default_rng(0).integers(NUM_IDS, size=longer[key].shape, dtype=np.int32)
        longer[key] = np.where(longer[f"{key}_segmentation"] > 0, longer[key], noise)
    _compare_passes(
        subject.full_pass(subject.batch(rows)),
        subject.full_pass(longer),
        "More padding, with other ids in it, changes",
    )
    return "Neither the amount of padding nor its ids matter."


def decoding(subject: Subject) -> str:
    examples = subject.examples(ROWS // 2)
    requests = [
        Request(each.get("inputs"), each["targets"][:-1], attribute=1 if subject.labelled else -1)
        for each in examples
    ]
    # With no EOS every output runs to the limit. A beam makes the cache follow its hypotheses.
    decoder = Decoder(subject.model, subject.one_device, eos_id=-1)
    decoder.use(dict(subject.placed(subject.one_device)))
    found = decoder.generate(requests, Decoding(beam_size=2, n_best=2, max_decode_length=8))
    outputs = [(example, each) for example, best in zip(examples, found, strict=True) for each in best]
    if len(outputs) < ROWS:
        raise Broken("Cached decoding gives no output with a finite probability.")
    rows = [[{**example, "targets": [*example["targets"][:-1], *each.ids]}] for example, each in outputs]
    expected = []
    for logits, (_, each) in zip(subject.full_pass(subject.batch(rows)).logits, outputs, strict=True):
        new = logits[-len(each.ids) :]
        expected.append((new[np.arange(len(new)), each.ids] - np.logaddexp.reduce(new, axis=1)).sum())
    _compare(
        [each.log_probability for _, each in outputs],
        expected,
        "Cached decoding and the full pass give log-probabilities that differ",
    )
    return "Cached decoding equals the full pass."


def layouts(subject: Subject) -> str:
    if jax.local_device_count() < 2:
        raise Unchecked("There is only one device.")
    standard = next(layout for each in _STANDARD_LAYOUTS if (layout := _if_legal(subject, each)))
    too_large = math.prod(parse_mesh_shape(subject.layout[0]).values()) > jax.local_device_count()
    own = standard if too_large else subject.make_layout(subject.layout)
    tried = [standard] if _splits(own) <= _splits(standard) else [standard, own]
    names = [" ".join(sorted(_splits(layout))) for layout in tried]
    for layout, name in zip(tried, names, strict=True):
        _compare_steps(subject, subject.step(layout), f"Splitting {name}")
    left = " There are too few devices for the run's own layout." if too_large else ""
    return f"One device agrees with {', and with '.join(names)}.{left}"


def _if_legal(subject: Subject, strings: LayoutStrings) -> Layout | None:
    try:
        layout = subject.make_layout(strings)
        layout.stored_shardings(weights_of(subject.model))
    except UserError:
        return None
    return layout


def _splits(layout: Layout) -> set[str]:
    rules = layout.rules + layout.parameter_rules
    return {f"{dimension}:{axis}" for dimension, axis in rules if layout.mesh_shape.get(axis, 1) > 1}


def microbatches(subject: Subject) -> str:
    _compare_steps(subject, subject.step(subject.one_device, 4), "Using 4 microbatches")
    return "1 and 4 microbatches give the same loss and gradients."


def gradients(subject: Subject) -> str:
    found, _ = subject.gradients(subject.plain_step)
    by_block: Weights = {}
    for path, gradient in found.items():
        names = subject.model.numbered_paths(path)
        by_block |= zip(names, unstack(gradient, "layers") if len(names) > 1 else [gradient], strict=True)
    for fault, test in (
        ("is not finite", lambda x: not np.isfinite(x).all()),
        ("is zero", lambda x: not x.any()),
    ):
        if paths := [path for path, x in by_block.items() if test(np.asarray(x.array))]:
            more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
            raise Broken(f"The gradient {fault} for {', '.join(paths[:3])}{more}.")
    return f"All {len(by_block)} weights get a gradient."


def resume(subject: Subject) -> str:
    def advance(subject: Subject, state: TrainState, number: int) -> TrainState:
        found, _ = subject.gradients(subject.plain_step, state.weights, number)
        return subject.plain_step.apply(state, found, number)[0]

    state = advance(subject, subject.plain_step.start_from(subject.placed(subject.one_device)), STEP)
    restarted = subject.rebuilt()
    with tempfile.TemporaryDirectory() as folder:
        store = CheckpointStore(folder)
        store.save({"state": state}, Progress(step=STEP + 1))
        store.wait()
        restored, _ = store.restore(STEP + 1, {"state": restarted.plain_step.abstract_state})
    ends = advance(subject, state, STEP + 1), advance(restarted, restored["state"], STEP + 1)
    exact = subject.one_device.platform == "cpu"
    _compare(
        jax.tree.leaves(ends[0]),
        jax.tree.leaves(ends[1]),
        "Building the model anew from a checkpoint changes the next step's weights",
        0 if exact else _TOLERANCE,
    )
    return f"A restarted run goes on {'bit for bit' if exact else 'as it would have'}."


CHECKS: Mapping[str, Callable[[Subject], str]] = {
    check.__name__: check
    for check in (causality, packing, padding, decoding, layouts, microbatches, gradients, resume)
}


def _compare_passes(first: Pass, second: Pass, change: str) -> None:
    _compare(first.logits, second.logits, f"{change} its logits")
    _compare([first.own_loss], [second.own_loss], f"{change} the layers' own losses")


def _compare_steps(subject: Subject, step: TrainStep, change: str) -> None:
    (plain, plain_outcome), (other, outcome) = subject.gradients(subject.plain_step), subject.gradients(step)
    _compare([plain_outcome.loss()], [outcome.loss()], f"{change} changes the loss")
    _compare(jax.tree.leaves(plain), jax.tree.leaves(other), f"{change} changes the gradients")


def _compare(first: Sequence[Any], second: Sequence[Any], fault: str, tolerance: float = _TOLERANCE) -> None:
    """The tolerance is a share of the largest value."""
    a, b = (np.concatenate([np.ravel(x).astype(np.float64) for x in each]) for each in (first, second))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise Broken("Some results are not finite.")
    if (gap := np.abs(a - b).max()) > tolerance * np.abs(a).max():
        raise Broken(f"{fault} by up to {gap:.2g}.")
