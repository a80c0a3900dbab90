"""Forward mode, second derivatives and `vmap`, against finite differences and reverse mode."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from meshlm import layers
from meshlm.mesh import einsum, make_layout, named
from meshlm.objectives import Likelihood, Step
from tests import tiny

X, Y, U, V = np.random.default_rng(0).normal(size=(4, 5, 5)).astype(np.float32)


def product(x, y):
    return einsum(named(x, "a", "b"), named(y, "b", "c"), over="b").transpose("a", "c").array


def test_einsum_has_forward_mode_second_derivatives_and_vmap():
    np.testing.assert_allclose(jax.jvp(product, (X, Y), (U, V))[1], U @ Y + X @ V, atol=1e-5)
    np.testing.assert_allclose(jax.vmap(product, (0, None))(np.stack([X, U]), Y), [X @ Y, U @ Y], atol=1e-5)
    np.testing.assert_allclose(jax.linear_transpose(lambda x: product(x, Y), X)(V)[0], V @ Y.T, atol=1e-5)

    def cubed(multiply):
        return lambda x: (multiply(x, x) ** 3).sum()

    for second in (jax.hessian, lambda f: jax.jacrev(jax.jacrev(f)), lambda f: jax.jacrev(jax.jacfwd(f))):
        found, expected = (jax.jit(second(cubed(each)))(X / 2) for each in (product, jnp.matmul))
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "keys", "options", "mesh"),
    [
        (tiny.language_model, ("targets",), {"scan": True, "embedding": {"tokens_at_once": 8}}, "batch:1"),
        (
            tiny.encoder_decoder,
            ("inputs", "targets"),
            {"num_layers": 1, "positions": "relative"},
            "batch:2,model:2",
        ),
    ],
)
def test_a_whole_model_has_hessian_vector_products(make, keys, options, mesh):
    model, batch = make(activation="gelu", **options), tiny.features(tiny.packed_rows(2, 16, keys))

    def loss(weights):
        outcome = Likelihood()(layers.with_weights(model, weights), batch, Step(0, 1, None))
        return outcome.losses["likelihood"].value()

    weights, direction = tiny.random_weights(model, scale=0.2), tiny.random_weights(model, seed=1, scale=0.1)
    with make_layout(mesh).active():
        both = jax.jit(jax.value_and_grad(loss))
        slope, curvature = jax.jit(lambda x, v: jax.jvp(jax.value_and_grad(loss), (x,), (v,))[1])(
            weights, direction
        )
        forward = jax.jit(lambda x, v: jax.jvp(loss, (x,), (v,))[1])(weights, direction)
        here, ahead, behind = (both(optax.tree.add_scale(weights, h, direction))[1] for h in (0, 2e-3, -2e-3))
    np.testing.assert_allclose([slope, forward], optax.tree.vdot(here, direction), rtol=1e-4)
    differences = optax.tree.scale(1 / 4e-3, optax.tree.sub(ahead, behind))
    assert optax.tree.norm(optax.tree.sub(curvature, differences)) < 2e-3 * optax.tree.norm(differences)
