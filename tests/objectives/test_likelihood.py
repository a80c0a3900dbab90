import math

import jax
import numpy as np
import optax
import pytest

from meshlm import layers
from meshlm.mesh import arange
from meshlm.objectives import Likelihood, Step
from tests import tiny

TARGETS = np.array([[5, 6, 1, 0, 0], [7, 8, 9, 3, 1], [0, 0, 0, 0, 0]])
STEP = Step(0, 1, layers.Randomness.seeded(0).fold(arange("batch", 3)))


def outcome(objective, model, weights, arrays=None):
    return objective(layers.with_weights(model, weights), tiny.features(arrays or {"targets": TARGETS}), STEP)


@pytest.mark.parametrize("divisor", [1, 128])
def test_zero_logits_over_32_ids_cost_ln_32_and_are_never_right(divisor):
    model = tiny.language_model(32, embedding={"divisor": divisor}, num_layers=1)
    zeros = jax.tree.map(np.zeros_like, tiny.random_weights(model))
    result = jax.jit(lambda weights: outcome(Likelihood(label_smoothing=0.1), model, weights))(zeros)
    assert result.loss() == pytest.approx(math.log(32), abs=1e-5)
    assert (result.tokens, result.metrics["accuracy"].value()) == (8, 0)


@pytest.mark.parametrize(("denominator", "divisor"), [("tokens", 8), ("positions", 15), ("rows", 2)])
def test_the_loss_and_its_gradients_are_optaxs(denominator, divisor):
    model = tiny.language_model(num_layers=1)

    def ours(weights):
        result = outcome(
            Likelihood(label_smoothing=0.1, z_loss=0.01, denominator=denominator), model, weights
        )
        return result.loss(), result.metrics["accuracy"].value()

    def theirs(weights):
        logits = layers.with_weights(model, weights)(tiny.features({"targets": TARGETS})).logits.array[
            ..., :30
        ]
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(TARGETS, 30), 0.1))
        losses += 0.01 * jax.nn.logsumexp(logits, -1) ** 2
        return (losses * (TARGETS > 0)).sum() / divisor, (
            (logits.argmax(-1) == TARGETS) * (TARGETS > 0)
        ).sum() / 8

    weights = tiny.random_weights(model)
    tiny.assert_trees_close(*(jax.jit(jax.value_and_grad(f, has_aux=True))(weights) for f in (ours, theirs)))


@pytest.mark.parametrize(("loss_on_inputs", "tokens"), [(False, 8), (True, 12)])
def test_inputs_are_scored_only_if_asked(loss_on_inputs, tokens):
    model = tiny.language_model(model={"loss_on_inputs": loss_on_inputs}, num_layers=1)
    arrays = {"inputs": [[4, 1], [3, 1], [0, 0]], "targets": TARGETS}
    assert (
        jax.jit(lambda w: outcome(Likelihood(), model, w, arrays).tokens)(tiny.random_weights(model))
        == tokens
    )
