"""What it takes to read and write one of the architectures of transformers."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal

from meshlm.pretrained.architecture import Architecture, Stack
from meshlm.pretrained.options import Options
from meshlm.pretrained.weight_map import Entry

HEAD = Entry("embedding/output/kernel", "lm_head.weight", "vocab d_model")

ACTIVATIONS = {
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
    "silu": "silu",
    "swish": "silu",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture. Defaults are those of its config class in transformers.

    Attributes:
        read: from config.json to the architecture and the length that it was made for.
        write: the other way. It writes what it can: reading the result back shows what was lost.
        prefix: begins most names, unless the model was saved without its head.
        tables: the names under which a file may hold the embedding, the usual one first.
        unused: tensors that older versions of transformers saved, and that no version loads.
    """

    name: Literal["t5", "gpt2", "llama"]
    model_class: str
    read: Callable[[Options], tuple[Architecture, int]]
    write: Callable[[Architecture, int], dict[str, Any]]
    entries: Callable[[Architecture], list[Entry]]
    eos_id: int
    prefix: str = ""
    tables: tuple[str, ...]
    unused: re.Pattern[str]


def activation_name(stack: Stack) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == stack.activation)
