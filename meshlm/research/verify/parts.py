"""The kinds of layer in a model, and the model without some of them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from flax import nnx

from meshlm.layers import Context, LayerStack, Positions
from meshlm.layers.stack import Chain
from meshlm.mesh import NamedTensor
from meshlm.models import Model


@dataclasses.dataclass(frozen=True)
class Part:
    """Every layer of one class in one stack.

    Attributes:
        built_in: whether it is meshlm's own, and so is all that it holds.
        gives_up: the checks that it says it cannot pass, with its reasons.
    """

    stack: str
    name: str
    built_in: bool
    gives_up: Mapping[str, str] = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return f"{self.name} in the {self.stack}"


class _Nothing(nnx.Module):
    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        return x


def parts_of(model: Model) -> list[Part]:
    """The decoder's come first."""
    parts: dict[Part, dict[str, str]] = {}
    for part, _, _ in _places(model):
        parts.setdefault(part, {}).update(part.gives_up)
    return [dataclasses.replace(part, gives_up=reasons) for part, reasons in parts.items()]


def remove(model: Model, parts: Collection[Part]) -> None:
    for part, owner, attribute in list(_places(model)):
        if part in parts:
            setattr(owner, attribute, Positions(1, 1) if isinstance(owner, LayerStack) else _Nothing())


def _places(model: Model) -> Iterator[tuple[Part, nnx.Module, str]]:
    for name, stack in sorted(nnx.iter_children(model), key=lambda child: child[0] != "decoder"):
        if not isinstance(stack, LayerStack):
            continue
        chains = [module for _, module in nnx.iter_modules(stack) if isinstance(module, Chain)]
        places: list[tuple[nnx.Module, str]] = [(chain, step) for chain in chains for step in chain.order]
        for owner, attribute in [*places, (stack, "positions")]:
            layer = getattr(owner, attribute)
            if layer is not None and type(layer) not in (Chain, Positions, _Nothing):
                yield _part(str(name), layer), owner, attribute


def _part(stack: str, layer: Any) -> Part:
    classes = {type(module) for _, module in nnx.iter_modules(layer)}
    own = {each.__name__ for each in classes if each.__module__.partition(".")[0] not in ("meshlm", "flax")}
    name = type(layer).__name__
    within = f" (with {', '.join(sorted(own))})" if own and name not in own else ""
    return Part(stack, name + within, not own, getattr(layer, "gives_up", {}))
