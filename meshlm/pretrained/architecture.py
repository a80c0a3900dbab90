"""A description of a transformer that belongs to no format, for the importers and the exporter."""

import dataclasses
from typing import Literal

from meshlm.data import Vocabulary
from meshlm.pretrained.weight_map import StoredWeights


@dataclasses.dataclass(frozen=True)
class Learned:
    """The options of `LearnedPositions`."""

    max_length: int


@dataclasses.dataclass(frozen=True)
class Relative:
    """The options of `RelativePositions`."""

    num_buckets: int
    max_distance: int
    bidirectional: bool


@dataclasses.dataclass(frozen=True)
class Rotary:
    """The options of `RotaryPositions`."""

    base: float
    stretch: float = 1.0
    original_length: int | None = None
    turns: tuple[float, float] = (1.0, 4.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """Blocks of self-attention, attention to any encoder, and feed-forward. Norms come first and last."""

    num_layers: int
    num_heads: int
    num_memory_heads: int
    d_kv: int
    d_ff: int
    activation: str
    gated: bool
    positions: Learned | Relative | Rotary | None
    norm: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    epsilon: float
    scale_scores: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    window: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Fields are named after the options of the models and of `Embedding`.

    Attributes:
        encoder: None for a language model.
        rows: the rows of the embedding that take part in the softmax.
    """

    d_model: int
    encoder: Stack | None = None
    decoder: Stack
    rows: int
    tied: bool
    scaling: str
    shared_embedding: bool = True
    start_id: int | None
    open_inputs: bool = False
    dropout_rate: float

    @property
    def stacks(self) -> dict[str, Stack]:
        """Each stack, under the name that begins the paths of its weights."""
        return ({"encoder": self.encoder} if self.encoder else {}) | {"decoder": self.decoder}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretrained:
    """A model in another format. No weight is read until `weights.load` is called.

    Attributes:
        family: the published architecture that it is a variant of.
        lengths: the longest "targets" that it was made for, and "inputs" if it takes them.
        separator: whether it has learned to read an EOS after an input.
    """

    family: Literal["t5", "gpt2", "llama"]
    architecture: Architecture
    vocabulary: Vocabulary
    weights: StoredWeights
    lengths: dict[str, int]
    separator: bool = True
