"""The cross-entropy of a model with a pointer, with no pass over the logits beyond the softmax's own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.kernels.cross_entropy import MASKED_LOGIT
from meshlm.layers.embedding import Readout
from meshlm.layers.pointer import PointingStates, log_sum
from meshlm.mesh import NamedTensor, constrain, einsum, lift, take, unsplit, where
from meshlm.models.chunks import sum_over_tokens
from meshlm.models.cross_entropy import TokenScores, token_scores


def mixture_cross_entropy(
    states: PointingStates,
    readout: Readout,
    labels: NamedTensor,
    weight: NamedTensor,
    token_loss: Callable[[TokenScores], NamedTensor],
) -> tuple[jax.Array, TokenScores]:
    """The total loss, and the scores of the labels.

    `label` and `rival` are the logits that would give the mixture's probabilities under the softmax's own
    denominator. So label smoothing and the z-loss act on the softmax alone.
    """
    is_label = states.ids == labels
    copied = log_sum(where(is_label, states.shares, MASKED_LOGIT))
    ids = states.ids.max("length").rename(memory_length="other")
    same = (ids == ids.rename(other="memory_length")).astype(jnp.float32)
    shares = jax.lax.stop_gradient(lift(jnp.exp)(states.shares)).rename(memory_length="other")
    rivals = where(is_label, -1.0, einsum(shares, same, over="other"))

    def weighted(logits: NamedTensor, given: Any) -> tuple[NamedTensor, TokenScores]:
        labels, weight, rest, copied, ids, rivals = given
        scores = token_scores(logits, labels, readout.size)
        with unsplit("vocab"):
            theirs = take(constrain(jax.lax.stop_gradient(logits)), "vocab", ids.astype(jnp.int32))
        normalizer = jax.lax.stop_gradient(scores.log_normalizer)
        best = where(rivals < 0, 0.0, lift(jnp.exp)(theirs - normalizer + rest) + rivals).max("memory_length")
        rival = lift(jnp.maximum)(scores.rival + rest, lift(jnp.log)(best) + normalizer)
        scores = scores._replace(rival=jax.lax.stop_gradient(rival))
        return token_loss(_mixed(scores, rest, copied)) * weight, scores

    given = (labels, weight, states.rest, copied, states.ids, rivals)
    total, scores = sum_over_tokens(weighted, states.vectors, readout, given)
    # That total has the softmax's gradient, and this one the pointer's.
    mixed = functools.partial(_mixed, rest=states.rest, copied=copied)
    again = (token_loss(mixed(jax.lax.stop_gradient(scores))) * jax.lax.stop_gradient(weight)).sum().array
    return total + (again - jax.lax.stop_gradient(again)), mixed(scores)


def _mixed(scores: TokenScores, rest: NamedTensor, copied: NamedTensor) -> TokenScores:
    return scores._replace(label=lift(jnp.logaddexp)(scores.label + rest, copied + scores.log_normalizer))
