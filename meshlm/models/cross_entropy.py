"""The terms of a cross-entropy, for each token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshlm.mesh import NamedTensor, Shape, arange, constrain, full, lift, unstack, where
from meshlm.mesh.active import backend, ways
from meshlm.mesh.manual import run_kernel


class TokenScores(NamedTuple):
    """For each label: its logit, the softmax's log-denominator, the mean logit, and the best rival's."""

    label: NamedTensor
    log_normalizer: NamedTensor
    mean: NamedTensor
    rival: NamedTensor

    @property
    def log_probability(self) -> NamedTensor:
        return self.label - self.log_normalizer

    @property
    def correct(self) -> NamedTensor:
        """Whether the label beats every other id. A tie is not a win."""
        return self.label > self.rival


def token_scores(logits: NamedTensor, labels: NamedTensor, num_ids: int) -> TokenScores:
    """Scores `labels` under logits over `vocab`, of which the first `num_ids` are real.

    `rival` serves only accuracy, and has no gradient. A label past the logits scores NaN.
    """
    tokens, size = logits.shape.without("vocab"), logits.shape["vocab"]
    logits = constrain(logits.transpose(*tokens, "vocab").astype(jnp.float32))
    kernel = backend().cross_entropy(logits.array)

    def terms(logits: NamedTensor, rows: Shape, first: NamedTensor | int) -> list[NamedTensor]:
        by_row = [
            x.broadcast_to(rows).transpose(*rows) for x in (labels - first, full(Shape(), num_ids) - first)
        ]
        return unstack(run_kernel(kernel, (logits, *by_row), (*rows, "term")), "term")

    if (shards := ways("vocab") if kernel.per_device else 1) == 1:
        label, log_normalizer, total, rival = terms(logits, tokens, 0)
    else:
        # Each device scores its own ids, and here `vocab` indexes the devices.
        split = NamedTensor(logits.array.reshape(*tokens.sizes, shards, -1), (*tokens, "vocab", "id"))
        parts = terms(split, split.shape.without("id"), arange("vocab", shards) * (size // shards))
        label, total, rival = parts[0].max("vocab"), parts[2].sum("vocab"), parts[3].max("vocab")
        log_normalizer = lift(lambda x: jax.nn.logsumexp(x, -1), over=["vocab"], out=[])(parts[1])
    return TokenScores(label + where(labels < size, 0, jnp.nan), log_normalizer, total / num_ids, rival)


def divergence(
    teacher: NamedTensor, student: NamedTensor, log_normalizer: NamedTensor | None = None
) -> NamedTensor:
    """KL(teacher || student) for each token, from logits over `vocab`. The teacher gets no gradient.

    Args:
        log_normalizer: the student's, if it is known.
    """
    tokens = student.shape.without("vocab")
    student, teacher = (
        x.transpose(*tokens, "vocab").astype(jnp.float32) for x in (student, jax.lax.stop_gradient(teacher))
    )

    def normalizer(logits: NamedTensor) -> NamedTensor:
        return token_scores(logits, full(tokens, 0), logits.shape["vocab"]).log_normalizer.transpose(*tokens)

    of_teacher = normalizer(teacher)
    gap = run_kernel(backend().logit_gap(student.array), (student, teacher, of_teacher), tokens.names)
    return gap + ((normalizer(student) if log_normalizer is None else log_normalizer) - of_teacher)
