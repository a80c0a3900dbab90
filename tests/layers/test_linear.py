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
