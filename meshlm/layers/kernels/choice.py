"""Picks the fastest kernel that can take a layer, and says so when that is not the first choice."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Literal

import jax

from meshlm.layers.kernels import pallas
from meshlm.layers.kernels.blockwise import blockwise
from meshlm.layers.kernels.operands import Operands, Options
from meshlm.mesh import NamedTensor
from meshlm.mesh.active import planning, ways

_logger = logging.getLogger(__name__)

KernelName = Literal["auto", "splash", "flash", "blockwise", "plain"]

KERNELS: dict[str, Callable[[Operands, Options], NamedTensor]] = {
    "splash": pallas.splash,
    "flash": pallas.flash,
    "blockwise": blockwise,
}

_NATIVE = {"tpu": "splash", "gpu": "flash"}
# Up to these lengths all the scores are small enough to hold, and a loop over blocks would only cost time.
_PLAIN_UP_TO_ON_CPU, _PLAIN_UP_TO = 256, 1024


def choose(wanted: KernelName, layer: str, operands: Operands, options: Options, obstacle: str | None) -> str:
    """The name of a kernel, or "plain". `obstacle` is what the layer has that only plain attention takes."""
    lengths = (x.shape.get("length") or x.shape["memory_length"] for x in operands[:2])
    short = min(lengths) <= (_PLAIN_UP_TO_ON_CPU if options.platform == "cpu" else _PLAIN_UP_TO)
    general = "plain" if wanted == "auto" and short and not options.ring else "blockwise"
    first = _NATIVE.get(options.platform, general) if wanted == "auto" else wanted
    if first == "plain":
        return first
    if ways("d_kv") > 1 or ways("memory_length") > 1:
        obstacle = "a layout that splits d_kv or memory_length"
    if obstacle:
        general = "plain"
    elif first == "blockwise" or not (obstacle := _obstacle(first, operands, options)):
        if first not in ("blockwise", _NATIVE.get(options.platform)) and not planning():
            _announce(f"{layer} interprets the {first} kernel on this device, which is slow. Use 'auto'.")
        return first
    if not planning():
        _announce(f"{layer} uses the {general} kernel, since {first} attention cannot take {obstacle}.")
    return general


def _obstacle(kernel: str, operands: Operands, options: Options) -> str | None:
    query, key, value = (x.shape for x in operands[:3])
    found = {
        "the keys of an encoder": "memory_length" in key,
        "a position bias": operands.bias is not None,
        "dropout on the probabilities": options.dropout_rate > 0,
        "a layout that splits length": options.ring is not None,
        f"a length that is not a multiple of {pallas.TILE}": query["length"] % pallas.TILE > 0,
    }
    if kernel == "flash":
        found |= {
            "a GPU older than Ampere": bool(re.match(r"[0-7]\.", _compute_capability())),
            "a window": options.window is not None,
            "a score_cap": options.score_cap is not None,
            "values of another size than keys": value["d_kv"] != key["d_kv"],
            "a d_kv other than 16, 32, 64 or 128": key["d_kv"] not in (16, 32, 64, 128),
            f"JAX {jax.__version__}, which lacks it (0.10 has it)": not pallas.has_flash(),
        }
    return next((obstacle for obstacle, present in found.items() if present), None)


def _compute_capability() -> str:
    """Such as "8.0" on a CUDA device."""
    return getattr(jax.devices()[0], "compute_capability", "")


@functools.cache
def _announce(message: str) -> None:
    """Once, however many layers and shapes are traced."""
    _logger.info("%s", message)
