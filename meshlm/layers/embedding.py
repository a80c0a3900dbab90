"""Token embeddings, and the logits at the other end of a model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from meshlm.errors import UserError, require_positive
from meshlm.kernels.cross_entropy import MASKED_LOGIT
from meshlm.layers.linear import Linear, product
from meshlm.layers.norms import soft_capped
from meshlm.layers.prepared import PackedMatrix, Prepared
from meshlm.layers.weights import fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, arange, einsum, take, where
from meshlm.mesh.active import backend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Readout:
    """The weights that make logits, already cast and gathered, so that a loop over chunks does neither."""

    kernel: NamedTensor | PackedMatrix
    adapter: tuple[NamedTensor, NamedTensor] | None
    bias: NamedTensor | None
    size: int = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})
    tokens_at_once: int | None = dataclasses.field(metadata={"static": True})

    def __call__(self, x: NamedTensor) -> NamedTensor:
        width = self.kernel.shape.without("vocab", "batch", "length").names
        rows = self.kernel.shape["vocab"]
        real = None if rows == self.size else arange("vocab", rows) < self.size
        # Final states are zero on padding.
        live = (x != 0).any(*width) if isinstance(self.kernel, PackedMatrix) else None
        if self.adapter is None and self.cap is None and backend().native:
            # As a bias, the mask costs no pass of its own.
            bias = self.bias
            if real is not None:
                bias = where(real, 0.0 if bias is None else bias, MASKED_LOGIT).astype(jnp.float32)
            return product(x, self.kernel, width, bias, live=live, dtype=jnp.float32)
        logits = product(x, self.kernel, width, live=live, dtype=jnp.float32)
        if self.adapter is not None:
            down, up = self.adapter
            logits += einsum(einsum(x, down, over=width), up, over="low_rank", dtype=jnp.float32)
        logits = soft_capped(logits if self.bias is None else logits + self.bias, self.cap)
        return logits if real is None else where(real, logits, MASKED_LOGIT)


class Embedding(nnx.Module):
    """Maps ids to vectors, and vectors to logits.

    Args:
        num_ids: the size of the vocabulary.
        size: the rows that take part in the softmax, where a pretrained model has more than its vocabulary.
        divisor: rows are added up to a multiple of this, so that `vocab` splits evenly. They are masked.
        tied: whether logits use the embedding table, or weights of their own.
        scaling: how the table starts and is scaled. "logits" (Mesh TensorFlow, T5): deviation 1, and tied
            logits divided by sqrt(d_model). "inputs" (the original Transformer): deviation d_model^-0.5, and
            embeddings multiplied by sqrt(d_model). "none" (GPT-2, Llama): deviation 0.02. "one_hot": the
            table is a layer on one-hot input, and it and any output layer start uniform in ±sqrt(3 / fan-in).
        d_embedding: a narrower table, projected to `d_model`, and back for tied logits (as in ALBERT).
        use_bias: a bias on the logits.
        logit_cap: squeezes logits to within ± this with a tanh.
        tokens_at_once: for how many tokens a device holds logits, in a loss. It changes no result. By
            default it follows from the vocabulary and the kind of device.
    """

    def __init__(
        self,
        num_ids: int,
        d_model: int,
        *,
        makes_logits: bool = True,
        size: int | None = None,
        divisor: int = 128,
        tied: bool = True,
        scaling: Literal["logits", "inputs", "none", "one_hot"] = "logits",
        d_embedding: int | None = None,
        use_bias: bool = False,
        logit_cap: float | None = None,
        tokens_at_once: int | None = None,
    ) -> None:
        require_positive(d_model=d_model, size=size, divisor=divisor, d_embedding=d_embedding)
        require_positive(logit_cap=logit_cap, tokens_at_once=tokens_at_once)
        self.size = size or num_ids
        if self.size < num_ids:
            raise UserError(
                f"Embedding.size is {size}, and the vocabulary has {num_ids} ids. Raise or unset it."
            )
        self.d_model, self.scaling, self.logit_cap = d_model, scaling, logit_cap
        self.tokens_at_once = tokens_at_once
        vocab, model = Shape(vocab=-(-self.size // divisor) * divisor), Shape(d_model=d_model)
        if scaling == "one_hot":
            of_table, of_output = fan_in_uniform(self.size), fan_in_uniform(d_model)
        else:
            deviation = {"logits": 1.0, "inputs": d_model**-0.5, "none": 0.02}[scaling]
            of_table, of_output = jax.nn.initializers.normal(deviation), None
        width = Shape(d_embedding=d_embedding) if d_embedding else model
        self.table = weight(vocab | width, of_table)
        # A bare weight, since logits read it in the other direction.
        self.projection = weight(width | model, fan_in_uniform(d_embedding)) if d_embedding else None
        self.output = Linear(model, vocab, initializer=of_output) if makes_logits and not tied else None
        self.bias = weight(vocab, jax.nn.initializers.zeros) if makes_logits and use_bias else None

    def embed(self, ids: NamedTensor, dtype: DTypeLike) -> NamedTensor:
        # Rows are cast after the look-up, so that the gradients of a frequent token add up in float32.
        table = self.table.get_value()
        x = table.take("vocab", ids) if isinstance(table, Prepared) else take(self.table.read(), "vocab", ids)
        if self.projection is not None:
            x = einsum(x.astype(dtype), self.projection.read(dtype), over="d_embedding")
        return (x * x.shape["d_model"] ** 0.5 if self.scaling == "inputs" else x).astype(dtype)

    def logits(self, x: NamedTensor) -> NamedTensor:
        """Float32 logits over `vocab`, from vectors over `d_model`."""
        x, readout = self.readout(x)
        return readout(x)

    def readout(self, x: NamedTensor) -> tuple[NamedTensor, Readout]:
        """`logits` in two halves: the vectors as the last product takes them, and that product."""
        bias = None if self.bias is None else self.bias.read()
        made = functools.partial(
            Readout, bias=bias, size=self.size, cap=self.logit_cap, tokens_at_once=self.tokens_at_once
        )
        if self.output is not None:
            factors = None
            if (adapter := self.output.adapter) is not None:
                factors = adapter.down.read(x.dtype) * adapter.scale, adapter.up.read(x.dtype)
            return x, made(self.output.kernel.operand(x.dtype), factors)
        if self.scaling == "logits":
            x = x * x.shape["d_model"] ** -0.5
        if self.projection is not None:
            x = einsum(x, self.projection.read(x.dtype), over="d_model")
        return x, made(self.table.operand(x.dtype), None)


EmbeddingFactory = Callable[..., Embedding]
