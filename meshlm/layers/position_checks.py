"""Whether a stack's layers can use its position encoding, and for how many heads to build it."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from meshlm.errors import UserError
from meshlm.layers.attention import CrossAttention
from meshlm.layers.positions import Positions

_logger = logging.getLogger(__name__)


def self_attention_heads(modules: Sequence[Any]) -> int | None:
    """The heads of the first self-attention. A researcher's own is known by its attribute `num_heads`."""
    attending = (x for x in modules if hasattr(x, "num_heads") and not isinstance(x, CrossAttention))
    return next((each.num_heads for each in attending), None)


def check_without_self_attention(positions: Positions, modules: Sequence[Any]) -> None:
    """Refuses an encoding that only self-attention applies, or warns if one of the modules might apply it."""
    kind = type(positions)
    only_in_attention = kind.embed is Positions.embed and (
        kind.rotate is not Positions.rotate or kind.bias is not Positions.bias
    )
    if not only_in_attention:
        return
    problem = f"{kind.__name__} acts only in self-attention, and this stack has no SelfAttention."
    fix = (
        "Set LayerStack.positions = @Positions for no encoding, or @LearnedPositions or "
        "@SinusoidalPositions. In a Bitransformer, put the stack's scope first, as in decoder/LayerStack."
    )
    classes = {type(each) for each in modules}
    unknown = {x.__name__ for x in classes if x.__module__.partition(".")[0] not in ("meshlm", "flax")}
    if not unknown:
        raise UserError(f"{problem} {fix}")
    _warn(f"{problem} {fix} If {' or '.join(sorted(unknown))} applies it, give that an attribute num_heads.")


@functools.cache
def _warn(message: str) -> None:
    """Once, however often the model is built."""
    _logger.warning("%s", message)
