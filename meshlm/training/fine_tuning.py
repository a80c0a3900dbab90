"""Training part of a model: freezing weights by name, and low-rank adapters."""

import dataclasses
import fnmatch
from collections.abc import Collection, Sequence

import jax
import numpy as np
from flax import nnx

from meshlm.errors import UserError, require_positive, suggestion
from meshlm.layers import Linear, Weights, weights_of
from meshlm.mesh import NamedTensor, einsum, named
from meshlm.models import Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRA:
    """Low-rank adaptation (Hu et al. 2021). The adapters are trained, and the model's own weights are not.

    Attributes:
        rank: of the change to each kernel.
        alpha: the change to a kernel is scaled by `alpha / rank`.
        patterns: the linear maps to adapt, as for `Optimization.frozen` but without numbers of blocks.
    """

    rank: int = 8
    alpha: float = 16.0
    patterns: Sequence[str] = ("*/query", "*/value")

    def __post_init__(self) -> None:
        require_positive(rank=self.rank, alpha=self.alpha)
        if isinstance(self.patterns, str) or not self.patterns:
            raise UserError("LoRA.patterns must be a list of one or more patterns, such as ['*/query'].")

    def adapt(self, model: Model) -> None:
        linears = _linears(model)
        for path in _matching(self.patterns, linears, "LoRA.patterns"):
            linears[path].adapt(self.rank, self.alpha / self.rank)


def without_adapters(model: Model) -> Model:
    """A copy of the model, for the weights that `merge_adapters` gives."""
    plain = nnx.clone(model)
    for linear in _linears(plain).values():
        linear.adapter = None
    return plain


def merge_adapters(model: Model, weights: Weights) -> Weights:
    """The weights with each adapter added into its kernel."""
    merged = dict(weights)
    for path, linear in _linears(model).items():
        if linear.adapter is not None:
            kernel, down, up = (merged.pop(f"{path}/{x}") for x in ("kernel", "adapter/down", "adapter/up"))
            with jax.default_matmul_precision("highest"):  # Or an accelerator would round the factors.
                change = einsum(down, up, over="low_rank") * linear.adapter.scale
            total = (kernel + change).transpose(*kernel.names)
            merged[f"{path}/kernel"] = jax.device_put(total, kernel.array.sharding)
    return merged


def trainable(model: Model, frozen: Sequence[str], unfrozen: Sequence[str]) -> dict[str, NamedTensor | None]:
    """The paths of the weights to train. Each has a mask over `layers` if some of its blocks are frozen."""
    slices = {path: model.numbered_paths(path) for path in weights_of(model)}
    names = [*slices, *(name for each in slices.values() for name in each)]
    fixed = set(_matching(frozen, names, "Optimization.frozen"))
    freed = set(_matching(unfrozen, names, "Optimization.unfrozen"))
    if adapters := [f"{path}/adapter/" for path, x in _linears(model).items() if x.adapter is not None]:
        # An attribute embedding is new, like the adapters.
        fixed |= {path for path in slices if not path.startswith((*adapters, "attributes/"))}
    elif unfrozen and not frozen:
        raise UserError("Optimization.unfrozen makes exceptions to Optimization.frozen or LoRA. Set one.")
    masks = {
        path: np.array([fixed.isdisjoint((path, x)) or not freed.isdisjoint((path, x)) for x in each])
        for path, each in slices.items()
    }
    if not any(mask.any() for mask in masks.values()):
        raise UserError("Every weight is frozen. Narrow Optimization.frozen, or set Optimization.unfrozen.")
    return {path: None if mask.all() else named(mask, "layers") for path, mask in masks.items() if mask.any()}


def _linears(model: Model) -> dict[str, Linear]:
    return {"/".join(map(str, path)): x for path, x in nnx.iter_modules(model) if isinstance(x, Linear)}


def _matching(patterns: Sequence[str], names: Collection[str], setting: str) -> list[str]:
    """The names that a shell pattern matches, whole or up to a slash."""
    found: list[str] = []
    for pattern in patterns:
        matches = [
            x for x in names if fnmatch.fnmatchcase(x, pattern) or fnmatch.fnmatchcase(x, f"{pattern}/*")
        ]
        if not matches:
            raise UserError(f"{setting} has {pattern!r}, which matches nothing.{_advice(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found))


def _advice(pattern: str, names: Collection[str]) -> str:
    parts = [name.split("/") for name in names]
    starts = {"/".join(each[:end]) for each in parts for end in range(1, len(each) + 1)}
    inner = any(fnmatch.fnmatchcase(start, f"*/{pattern}") for start in starts)
    hint = f" Did you mean '*/{pattern}'?" if inner else suggestion(pattern, starts)
    plain = dict.fromkeys("/".join(each) for each in parts if not any(map(str.isdecimal, each)))
    numbers = ", where a block's number can replace 'blocks'" if len(plain) < len(set(names)) else ""
    return "\n  ".join([f"{hint} The names are these{numbers}:", *plain])
