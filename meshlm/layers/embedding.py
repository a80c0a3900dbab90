"""Token embeddings, and the logits at the other end of a model."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from meshlm.errors import UserError, require_positive
from meshlm.layers.linear import Linear
from meshlm.layers.weights import weight
from meshlm.mesh import NamedTensor, Shape, arange, einsum, take, where

MASKED_LOGIT = -1e30
"""The logit of an id that can never be produced. It is finite so that sums and differences stay finite."""


class Embedding(nnx.Module):
    """Maps ids to vectors, and vectors to logits.

    Args:
        num_ids: the size of the vocabulary.
        size: the rows that take part in the softmax, where a pretrained model has more than its vocabulary.
        divisor: rows are added up to a multiple of this, so that `vocab` splits evenly. They are masked.
        tied: whether logits use the embedding table, or weights of their own.
        scaling: how the table starts and is scaled. "logits" (Mesh TensorFlow, T5): deviation 1, and tied
            logits divided by sqrt(d_model). "inputs" (the original Transformer): deviation d_model^-0.5, and
            embeddings multiplied by sqrt(d_model). "none" (GPT-2, Llama): deviation 0.02.
    """

    def __init__(
        self,
        num_ids: int,
        d_model: int,
        makes_logits: bool = True,
        *,
        size: int | None = None,
        divisor: int = 128,
        tied: bool = True,
        scaling: Literal["logits", "inputs", "none"] = "logits",
    ) -> None:
        require_positive(d_model=d_model, size=size, divisor=divisor)
        self.size = size or num_ids
        if self.size < num_ids:
            raise UserError(
                f"Embedding.size is {size}, and the vocabulary has {num_ids} ids. Raise or unset it."
            )
        self.scaling = scaling
        vocab, model = Shape(vocab=-(-self.size // divisor) * divisor), Shape(d_model=d_model)
        deviation = {"logits": 1.0, "inputs": d_model**-0.5, "none": 0.02}[scaling]
        self.table = weight(vocab | model, jax.nn.initializers.normal(deviation))
        self.output = Linear(model, vocab) if makes_logits and not tied else None

    def embed(self, ids: NamedTensor, dtype: DTypeLike) -> NamedTensor:
        # Rows are cast after the look-up, so that the gradients of a frequent token add up in float32.
        x = take(self.table.read(), "vocab", ids)
        return (x * x.shape["d_model"] ** 0.5 if self.scaling == "inputs" else x).astype(dtype)

    def logits(self, x: NamedTensor) -> NamedTensor:
        """Float32 logits over `vocab`, from vectors over `d_model`."""
        if self.output is None and self.scaling == "logits":
            x = x * x.shape["d_model"] ** -0.5
        kernel = self.table if self.output is None else self.output.kernel
        logits = einsum(x, kernel.read(x.dtype), over="d_model", dtype=jnp.float32)
        rows = logits.shape["vocab"]
        return logits if rows == self.size else where(arange("vocab", rows) < self.size, logits, MASKED_LOGIT)


EmbeddingFactory = Callable[..., Embedding]
