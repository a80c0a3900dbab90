"""Looks for the fastest layouts that fit, and for the least change that makes a run fit."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from flax import nnx

from meshlm.errors import UserError
from meshlm.layers import LayerStack, weights_of
from meshlm.mesh import Layout, Shape
from meshlm.mesh.rules import Rules
from meshlm.research.plan.estimate import Estimate, Estimator
from meshlm.research.plan.subject import Subject, planned_layout

SAFE_SHARE = 0.85
"""Of a device's memory, what an estimate may take up and still be recommended. Estimates tend to be low."""


@dataclasses.dataclass(frozen=True)
class Change:
    """Lines of gin, what they do, and the peak that is estimated with them."""

    effect: str
    gin: list[str]
    estimated_peak_bytes_per_device: int


def search(estimate: Estimator, limit: float, count: int = 10) -> list[Estimate]:
    """The fastest layouts, each with the fewest microbatches that bring its peak within `limit`."""
    unbroken = []
    for layout in _layouts(estimate.subject):
        with contextlib.suppress(UserError):
            unbroken.append((estimate(layout, 1), layout))
    found: list[Estimate] = []
    for whole, layout in sorted(unbroken, key=lambda pair: _rank(pair[0])):
        # Microbatches only add time, so nothing further on can be among the best.
        if len(found) == count and _rank(whole) >= _rank(found[-1]):
            break
        if fitting := _fewest_microbatches(estimate, layout, limit):
            found = sorted([*found, fitting], key=_rank)[:count]
    return found


def gin_lines(choice: Estimate, subject: Subject) -> list[str]:
    lines = [
        f"{name} = {getattr(choice, name)!r}"
        for name in ("mesh_shape", "layout_rules", "parameter_layout_rules")
    ]
    return lines + _microbatch_lines(choice, subject)


def advise(estimate: Estimator, limit: float) -> list[Change]:
    """Alternatives that each bring the peak within `limit`: of the layout, of the model, or else of both."""
    subject = estimate.subject
    changes = list(_of_layout(estimate, limit))
    lighter, lines = subject, []
    for effect, line, lighter in _of_model(subject):
        lines.append(line)
        costed = Estimator(lighter)
        peak = costed(subject.layout, subject.microbatches(subject.layout)).estimated_peak_bytes_per_device
        if peak <= limit:
            return [*changes, Change(effect, lines, peak)]
    if not changes and lines:
        return [
            dataclasses.replace(each, effect=f"{effect}, and {each.effect}", gin=lines + each.gin)
            for each in _of_layout(costed, limit)
        ]
    return changes


def _of_layout(estimate: Estimator, limit: float) -> Iterator[Change]:
    subject = estimate.subject
    if smaller := _fewest_microbatches(estimate, subject.layout, limit):
        lines = _microbatch_lines(smaller, subject)
        yield Change("compute the batch in more parts", lines, smaller.estimated_peak_bytes_per_device)
    for best in search(estimate, limit, count=1):
        if best != smaller:
            lines = gin_lines(best, subject)
            yield Change("take the fastest layout that fits", lines, best.estimated_peak_bytes_per_device)


def _of_model(subject: Subject) -> Iterator[tuple[str, str, Subject]]:
    """Cheaper ways to compute the same model, each on top of those before it."""
    model, effects = nnx.clone(subject.model), []
    stacks = [each for _, each in nnx.iter_modules(model) if isinstance(each, LayerStack)]
    if not all(stack.rematerialize for stack in stacks):
        for stack in stacks:
            stack.rematerialize = True
        effects.append("compute activations again for the backward pass")
        yield (
            effects[0],
            "LayerStack.rematerialize = True",
            dataclasses.replace(subject, model=nnx.clone(model)),
        )
    if model.dtype != "bfloat16":
        model.dtype = "bfloat16"
        effects.append("compute in bfloat16")
        line = f"{type(model).__name__}.dtype = 'bfloat16'"
        yield ", and ".join(effects), line, dataclasses.replace(subject, model=model)


def _microbatch_lines(choice: Estimate, subject: Subject) -> list[str]:
    budgeted = subject.optimization.tokens_per_microbatch_per_replica is not None
    return [
        f"num_microbatches = {choice.num_microbatches}",
        *["tokens_per_microbatch_per_replica = None"] * budgeted,
    ]


def _rank(estimate: Estimate) -> tuple[float, int]:
    """By time. Where sending hides behind computing, times are equal, and the one that sends less wins."""
    seconds = float(f"{estimate.estimated_step_seconds:.3g}")
    return seconds, sum(each.bytes * (1 + (each.kind == "all-reduce")) for each in estimate.collectives)


def _fewest_microbatches(estimate: Estimator, layout: Layout, limit: float) -> Estimate | None:
    whole = estimate(layout, 1)
    activations = whole.activation_bytes_per_device
    room = limit - (whole.estimated_peak_bytes_per_device - activations)
    # Each count has to be traced, so those that could not fit even in proportion are passed over.
    counts = [
        n for n in _divisors(estimate.subject.batch_size // layout.ways("batch")) if activations / n <= room
    ]
    found = (estimate(layout, count) for count in counts)
    return next((each for each in found if each.estimated_peak_bytes_per_device <= limit), None)


def _layouts(subject: Subject) -> list[Layout]:
    """The run's own, and each way to share the devices among rows, length and model, with FSDP or without."""
    devices, layouts = subject.layout.mesh.size, {_essence(subject.layout): subject.layout}
    grouped = any("memory_heads" in x.names for x in weights_of(subject.model).values())
    for model, length in itertools.product(_divisors(devices), repeat=2):
        if devices % (model * length):
            continue
        sizes = {"batch": devices // (model * length), "length": length, "model": model}
        mesh = Shape((axis, size) for axis, size in sizes.items() if size > 1 or axis == "batch")
        rules: Rules = (("batch", "batch"), ("d_ff", "model"), ("heads", "model"), ("vocab", "model"))
        rules += (("length", "length"),) * (length > 1)
        memory_rules: list[Rules] = [(), (("memory_heads", "model"),)] if grouped else [()]
        stored_rules: list[Rules] = [(), (("d_model", "batch"),)]
        for more, stored in itertools.product(memory_rules, stored_rules):
            layout = planned_layout(mesh, rules + more, stored)
            layouts.setdefault(_essence(layout), layout)
    return list(layouts.values())


def _essence(layout: Layout) -> tuple[frozenset[tuple[str, str, int]], ...]:
    """What a layout splits, and how many ways. Rules for absent axes and axes of size 1 change nothing."""
    mesh = layout.mesh_shape
    return tuple(
        frozenset((name, axis, mesh[axis]) for name, axis in rules if mesh.get(axis, 1) > 1)
        for rules in (layout.rules, layout.parameter_rules)
    )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
