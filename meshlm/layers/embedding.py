"""Token embeddings, and the logits at the other end of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from meshlm.errors import UserError, require_positive
from meshlm.kernels.cross_entropy import MASKED_LOGIT
from meshlm.layers.linear import Linear, product
from meshlm.layers.norms import soft_capped
from meshlm.layers.pointer import PointingStates
from meshlm.layers.prepared import PackedMatrix
from meshlm.layers.weights import fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, arange, einsum, full, where
from meshlm.mesh.active import backend
from meshlm.parameters import EXECUTION


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Readout:
    """Turns final states into logits. Training, scoring and decoding all get theirs from one.

    Attributes:
        kernel, bias: already cast and gathered, so that a loop over chunks does neither.
        embedding: in their place, an embedding whose own `logits` is to be called.
        rows: the size of `vocab`, of which the first `size` are real.
    """

    kernel: NamedTensor | PackedMatrix | None
    bias: NamedTensor | None
    embedding: Embedding | None
    rows: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})
    tokens_at_once: int | None = dataclasses.field(metadata={"static": True})

    def __call__(self, x: NamedTensor | PointingStates) -> NamedTensor:
        if isinstance(x, PointingStates):
            return x.mixed(self(x.vectors))
        if self.kernel is None:
            return self.masked(cast(Embedding, self.embedding).logits(x).astype(jnp.float32))
        width = self.kernel.shape.without("vocab", "batch", "length").names
        # Final states are zero on padding.
        live = (x != 0).any(*width) if isinstance(self.kernel, PackedMatrix) else None
        if self.cap is None and backend().native:
            # As a bias, the mask costs no pass of its own.
            unbiased = self.bias is None and self.rows > self.size
            bias = self.masked(full(Shape(), 0, jnp.float32) if unbiased else self.bias)
            return product(x, self.kernel, width, bias, live=live, dtype=jnp.float32)
        return self.finished(product(x, self.kernel, width, live=live, dtype=jnp.float32))

    def finished(self, logits: NamedTensor) -> NamedTensor:
        return self.masked(soft_capped(logits if self.bias is None else logits + self.bias, self.cap))

    def masked(self, x: Any) -> Any:
        return x if self.rows == self.size else where(arange("vocab", self.rows) < self.size, x, MASKED_LOGIT)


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
        tokens_at_once: Annotated[int | None, EXECUTION] = None,
    ) -> None:
        require_positive(d_model=d_model, size=size, divisor=divisor, d_embedding=d_embedding)
        require_positive(logit_cap=logit_cap, tokens_at_once=tokens_at_once)
        self.size = size or num_ids
        if self.size < num_ids:
            raise UserError(
                f"Embedding.size is {size}, and the vocabulary has {num_ids} ids. Raise or unset it."
            )
        self.d_model, self.scaling, self.logit_cap = d_model, scaling, logit_cap
        self.tied, self.tokens_at_once = tied, tokens_at_once
        vocab, model = Shape(vocab=-(-self.size // divisor) * divisor), Shape(d_model=d_model)
        if scaling == "one_hot":
            of_table, of_output = fan_in_uniform(self.size), fan_in_uniform(d_model)
        else:
            deviation = {"logits": 1.0, "inputs": d_model**-0.5, "none": 0.02}[scaling]
            of_table, of_output = jax.nn.initializers.normal(deviation), None
        width = Shape(d_embedding=d_embedding) if d_embedding else model
        self.table = weight(vocab | width, of_table)
        # A bare weight, since logits read it in the other direction.
        self.projection = (
            weight(width | model, fan_in_uniform(d_embedding), inputs=width.names) if d_embedding else None
        )
        self.output = Linear(model, vocab, initializer=of_output) if makes_logits and not tied else None
        self.bias = weight(vocab, jax.nn.initializers.zeros) if makes_logits and use_bias else None

    def embed(self, ids: NamedTensor, dtype: DTypeLike) -> NamedTensor:
        x = self.table.look_up("vocab", ids, dtype)
        if self.projection is not None:
            x = einsum(x.astype(dtype), self.projection.read(dtype), over="d_embedding")
        return (x * x.shape["d_model"] ** 0.5 if self.scaling == "inputs" else x).astype(dtype)

    def logits(self, x: NamedTensor) -> NamedTensor:
        """Float32 logits over `vocab`, from vectors over `d_model`. An override treats each token alone."""
        if not self._plain_output:
            return self._readout(None).finished(cast(Linear, self.output)(x.astype(jnp.float32)))
        x, readout = self._fused(x)
        return readout(x)

    def readout(self, x: NamedTensor) -> tuple[NamedTensor, Readout]:
        """`logits` in two halves: vectors, and what turns any chunk of them into logits."""
        if type(self).logits is Embedding.logits and self._plain_output:
            return self._fused(x)
        return x, dataclasses.replace(self._readout(None), bias=None, embedding=self)

    @property
    def _plain_output(self) -> bool:
        return self.output is None or type(self.output) is Linear

    def _fused(self, x: NamedTensor) -> tuple[NamedTensor, Readout]:
        if self.output is not None:
            return x, self._readout(self.output.kernel.operand(x.dtype))
        if self.scaling == "logits":
            x = x * x.shape["d_model"] ** -0.5
        if self.projection is not None:
            x = einsum(x, self.projection.read(x.dtype), over="d_model")
        return x, self._readout(self.table.operand(x.dtype))

    def _readout(self, kernel: NamedTensor | PackedMatrix | None) -> Readout:
        bias, rows = None if self.bias is None else self.bias.read(), self.table.get_value().shape["vocab"]
        return Readout(kernel, bias, None, rows, self.size, self.logit_cap, self.tokens_at_once)


EmbeddingFactory = Callable[..., Embedding]
