"""The layers that models are composed of, and what it takes to write a new one."""

from meshlm.layers.attention import CrossAttention, SelfAttention
from meshlm.layers.context import Context, Layer, Memory
from meshlm.layers.convolution import Convolution
from meshlm.layers.delta_rule import GatedDeltaNet
from meshlm.layers.dropout import Dropout
from meshlm.layers.embedding import Embedding
from meshlm.layers.experts import Experts
from meshlm.layers.feed_forward import FeedForward
from meshlm.layers.latent_attention import LatentAttention
from meshlm.layers.linear import Linear
from meshlm.layers.norms import LayerNorm, ReZero, RMSNorm
from meshlm.layers.pointer import Pointer
from meshlm.layers.positions import (
    ALiBi,
    LearnedPositions,
    Positions,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
    YaRNPositions,
)
from meshlm.layers.randomness import Randomness
from meshlm.layers.recurrent import LSTM, RNN, Chunk, recur
from meshlm.layers.stack import LayerStack
from meshlm.layers.weights import (
    Buffer,
    Weight,
    Weights,
    buffer,
    initial_weights,
    weight,
    weights_of,
    with_weights,
)

__all__ = [
    "LSTM",
    "RNN",
    "ALiBi",
    "Buffer",
    "Chunk",
    "Context",
    "Convolution",
    "CrossAttention",
    "Dropout",
    "Embedding",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "LayerStack",
    "LearnedPositions",
    "Linear",
    "Memory",
    "Pointer",
    "Positions",
    "RMSNorm",
    "Randomness",
    "ReZero",
    "RelativePositions",
    "RotaryPositions",
    "SelfAttention",
    "SinusoidalPositions",
    "Weight",
    "Weights",
    "YaRNPositions",
    "buffer",
    "initial_weights",
    "recur",
    "weight",
    "weights_of",
    "with_weights",
]
