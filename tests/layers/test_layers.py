import functools

import jax
import numpy as np
import pytest
from flax import nnx

from meshlm import layers
from meshlm.errors import UserError
from meshlm.mesh import Shape, arange, full, named
from tests import tiny

pytestmark = pytest.mark.both_paths

X = np.random.default_rng(0).normal(size=(2, 5, 16)).astype(np.float32)


def apply(layer, **extras):
    """The layer's output for X with everything visible, and its weights as arrays."""
    weights, tokens = tiny.random_weights(layer), Shape(batch=2, length=5)
    mask = full(tokens | Shape(memory_length=5), True)
    context = layers.Context.over(full(tokens, 1), arange("length", 5).broadcast_to(tokens), mask, **extras)
    run = jax.jit(lambda w: layers.with_weights(layer, w)(named(X, "batch", "length", "d_model"), context))
    return run(weights).transpose("batch", "length", "d_model").array, {
        k: x.array for k, x in weights.items()
    }


@pytest.mark.parametrize(
    ("ours", "theirs"), [(layers.RMSNorm, nnx.RMSNorm), (layers.LayerNorm, nnx.LayerNorm)]
)
def test_norms_agree_with_flax(ours, theirs):
    actual, weights = apply(ours(16, epsilon=0.1))
    peer = theirs(16, epsilon=0.1, rngs=nnx.Rngs(0))
    nnx.update(peer, weights)
    np.testing.assert_allclose(actual, peer(X), atol=1e-5)


def test_gated_feed_forward():
    actual, w = apply(layers.FeedForward(16, d_ff=16, activation="silu", gated=True, use_bias=True))
    gate, hidden = (X @ w[f"{name}/kernel"] + w[f"{name}/bias"] for name in ("gate", "hidden"))
    expected = (gate / (1 + np.exp(-gate)) * hidden) @ w["output/kernel"] + w["output/bias"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("memory_heads", [4, 2, 1])
def test_attention_agrees_with_jax(memory_heads):
    actual, w = apply(
        layers.SelfAttention(16, num_heads=4, d_kv=4, num_memory_heads=memory_heads, scale_scores=True)
    )
    query, key, value = (
        np.einsum("bld,dhk->blhk", X, w[f"{name}/kernel"]) for name in ("query", "key", "value")
    )
    expected = np.einsum("blhk,hkd->bld", jax.nn.dot_product_attention(query, key, value), w["output/kernel"])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_values_may_have_another_size_than_keys():
    actual, w = apply(layers.SelfAttention(16, num_heads=1, d_kv=4, d_value=6))
    query, key, value = (X @ w[f"{name}/kernel"][:, 0] for name in ("query", "key", "value"))
    assert value.shape[-1] == 6
    np.testing.assert_allclose(
        actual, jax.nn.softmax(query @ key.swapaxes(1, 2)) @ value @ w["output/kernel"][0], atol=1e-4
    )


def test_rotary_positions_multiply_by_unit_complex_numbers():
    rotated = layers.RotaryPositions(16, 1, base=100.0).rotate(
        named(X[0], "length", "d_kv"), arange("length", 5)
    )
    expected = (X[0, :, :8] + 1j * X[0, :, 8:]) * np.exp(
        1j * np.outer(np.arange(5), 100.0 ** (-np.arange(8) / 8))
    )
    np.testing.assert_allclose(rotated.array, np.concatenate([expected.real, expected.imag], -1), atol=1e-5)


def test_sinusoidal_positions():
    added = layers.SinusoidalPositions(4, 1).embed(full(Shape(length=3, d_model=4), 0.0), arange("length", 3))
    np.testing.assert_allclose(added.array[2], [np.sin(2), np.sin(0.02), np.cos(2), np.cos(0.02)], atol=1e-6)


BUCKETS = tiny.reference("relative_position_buckets")


@pytest.mark.parametrize("case", BUCKETS["cases"])
def test_buckets_agree_with_mesh_tensorflow(case):
    positions = layers.RelativePositions(
        1, 1, **{key: case[key] for key in ("num_buckets", "max_distance", "bidirectional")}
    )
    assert positions._buckets(named(BUCKETS["relative_position"], "length")).array.tolist() == case["buckets"]


def test_first_weights_have_mesh_tensorflows_statistics():
    attention = functools.partial(layers.SelfAttention, num_heads=8, d_kv=32)
    stack = layers.LayerStack(
        128, num_layers=2, layers=[attention, functools.partial(layers.FeedForward, d_ff=512)]
    )
    weights = layers.initial_weights(stack, tiny.one_device())
    expected = tiny.reference("init")["models"]["a_lm"]["variables"]
    names = {
        f"self_attention/layer/{name}": f"0/SelfAttention/{name[0]}"
        for name in ("query", "key", "value", "output")
    }
    names |= {
        "feed_forward/layer/hidden": "1/DenseReluDense/wi/kernel",
        "feed_forward/layer/output": "1/DenseReluDense/wo/kernel",
    }
    for ours, theirs in names.items():
        first, second = np.asarray(weights[f"blocks/{ours}/kernel"].array)
        assert first.std() == pytest.approx(
            expected[f"transformer/block_000/layer_00{theirs}"]["std"], rel=0.02
        )
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03


def test_sublayers_are_applied_in_the_order_given():
    feed_forward = functools.partial(layers.FeedForward, d_ff=8)
    sublayers = [layers.RMSNorm, "layer", "residual", layers.RMSNorm]
    actual, w = apply(
        layers.LayerStack(16, num_layers=2, layers=[feed_forward], sublayers=sublayers, final_sublayers=[])
    )
    expected = X
    for index in range(2):
        block = {path.removeprefix("blocks/feed_forward/"): x[index] for path, x in w.items()}
        normal = expected / np.sqrt((expected**2).mean(-1, keepdims=True)) * block["rms_norm/scale"]
        summed = (
            expected + np.maximum(normal @ block["layer/hidden/kernel"], 0) @ block["layer/output/kernel"]
        )
        expected = summed / np.sqrt((summed**2).mean(-1, keepdims=True)) * block["rms_norm_2/scale"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_sublayers_must_apply_the_layer():
    with pytest.raises(UserError, match="'layer' once"):
        tiny.language_model(sublayers=[layers.RMSNorm, "residual"])


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    ones = full(Shape(batch=4, length=128, d_model=128), 1.0)
    draws = [
        np.asarray(
            layers.Randomness.seeded(seed).fold(step, arange("batch", 4), site).dropout(ones, 0.25).array
        )
        for seed, step, site in [(0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (0, 0, "b")]
    ]
    assert (draws[0] == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert draws[0].mean() == pytest.approx(1, abs=0.01)
    rows = np.concatenate(draws).reshape(16, -1)
    neighbours = [np.roll(rows[0], shift) for shift in (1, 2, 128)]
    assert np.abs(np.corrcoef([*rows, *neighbours]) - np.eye(19)).max() < 0.035


def test_each_block_has_its_own_dropout_mask():
    dropout = functools.partial(layers.Dropout, rate=0.5)
    stack = layers.LayerStack(16, num_layers=3, layers=[dropout], sublayers=["layer"], final_sublayers=[])
    output, _ = apply(stack, randomness=layers.Randomness.seeded(0).fold(arange("batch", 2)))
    assert 0.03 < (output != 0).mean() < 0.25


def test_a_new_model_holds_shapes_and_no_memory():
    layer = layers.FeedForward(2**20, d_ff=2**20)
    assert layers.weights_of(layer)["hidden/kernel"].array.shape == (2**20, 2**20)
