"""The terms of a cross-entropy, with no one-hot labels and one pass over the logits for their gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshlm.layers.embedding import MASKED_LOGIT
from meshlm.mesh import NamedTensor, arange, constrain, lift, take, where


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def token_scores(logits: NamedTensor, labels: NamedTensor, num_ids: int) -> TokenScores:
    """Scores `labels` under logits over `vocab`, of which the first `num_ids` are real."""
    vocab = arange("vocab", logits.shape["vocab"])
    label = take(logits, "vocab", labels)
    rival = where(vocab == labels, MASKED_LOGIT, logits).max("vocab")
    top = lift(jnp.maximum)(label, rival)
    log_normalizer = top + lift(jnp.log)(lift(jnp.exp)(logits - top).sum("vocab"))
    return TokenScores(label, log_normalizer, where(vocab < num_ids, logits, 0).sum("vocab") / num_ids, rival)


def _forward(logits: NamedTensor, labels: NamedTensor, num_ids: int) -> tuple[TokenScores, Any]:
    scores = token_scores(logits, labels, num_ids)
    return scores, (logits, labels, scores.log_normalizer)


def _backward(num_ids: int, saved: Any, cotangent: TokenScores) -> tuple[NamedTensor, None]:
    """`rival` serves only accuracy, and gets no gradient."""
    logits, labels, log_normalizer = saved
    vocab = arange("vocab", logits.shape["vocab"])
    gradient = lift(jnp.exp)(logits - log_normalizer) * cotangent.log_normalizer
    gradient = gradient + where(vocab == labels, cotangent.label, 0)
    gradient = gradient + where(vocab < num_ids, cotangent.mean / num_ids, 0)
    return constrain(gradient.transpose(*logits.names)), None


token_scores.defvjp(_forward, _backward)
