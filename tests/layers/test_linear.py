import jax
import numpy as np
import pytest

from meshlm import layers
from meshlm.layers.linear import project
from meshlm.mesh import Shape, make_layout, named
from tests import tiny


@pytest.mark.parametrize(("cpu_kernels", "products"), [("xla", 2), ("native", 3)])
def test_maps_that_are_alike_share_a_product_and_keep_their_results(cpu_kernels, products):
    rng = np.random.default_rng(0)
    maps = [layers.Linear(Shape(d_model=4), Shape(heads=n, d_kv=3), use_bias=True) for n in (2, 1, 2)]
    weights = [tiny.random_weights(each, seed) for seed, each in enumerate(maps)]
    maps = list(map(layers.with_weights, maps, weights))
    x = named(rng.normal(size=(5, 4)).astype(np.float32), "length", "d_model")
    with make_layout("batch:1", cpu_kernels=cpu_kernels).active():
        found, traced = project(x, *maps), jax.make_jaxpr(lambda x: project(x, *maps))(x)
    for y, own in zip(found, weights, strict=True):
        expected = np.einsum("lm,mhk->lhk", x.array, own["kernel"].array) + own["bias"].array
        np.testing.assert_allclose(y.transpose("length", "heads", "d_kv").array, expected, atol=1e-5)
    assert [each.primitive.name for each in traced.eqns].count("kernel") == products


def test_a_subclass_keeps_its_own_call_inside_a_layer():
    class Doubled(layers.Linear):
        def __call__(self, x):
            return super().__call__(x) * 2

    plain, changed = layers.FeedForward(4, d_ff=6), layers.FeedForward(4, d_ff=6)
    changed.hidden = Doubled(Shape(d_model=4), Shape(d_ff=6))
    x, ones = (
        named(np.ones((1, 2, 4), np.float32), "batch", "length", "d_model"),
        named([[1, 1]], "batch", "length"),
    )
    context, weights = layers.Context.over(ones, ones, ones > 0), tiny.random_weights(plain)
    first, second = (layers.with_weights(each, weights)(x, context).array for each in (plain, changed))
    np.testing.assert_allclose(second, 2 * first, rtol=1e-5)
