"""Which kernel an attention layer gets, and that the layer computes the same with each, on any mesh."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from meshlm import layers
from meshlm.errors import UserError
from meshlm.features import Visibility
from meshlm.kernels import choice
from meshlm.kernels.attention import Operands, Options
from meshlm.kernels.blockwise import in_blocks, visited_blocks
from meshlm.layers import attending
from meshlm.mesh import Layout, active, arange, make_layout, named
from meshlm.optimizers import SGD
from meshlm.training import Optimization, TrainStep
from tests import tiny

D_MODEL = 8


def by_token(array):
    return named(jnp.asarray(array), "batch", "length")


def rows(length):
    """Segments that cross blocks, with padding at the end, and the first third of each as its inputs."""
    ends = np.array([[0.3, 0.85, 0.9], [0.05, 0.1, 1.0]]) * length
    segment = ((np.arange(length)[:, None] >= ends[:, None]).sum(-1) + 1) % 4
    same = segment[:, :, None] == segment[:, None]
    position = (same & np.tri(length, k=-1, dtype=bool)).sum(-1)
    return segment.astype(np.int32), position.astype(np.int32), (position < same.sum(-1) / 3) & (segment > 0)


def traced(
    kernel,
    length,
    mask="causal",
    *,
    layer=layers.SelfAttention,
    positions=None,
    change=None,
    dtype="float32",
    **options,
):
    """A function that gives the layer's output and the gradients of all that it reads, and its arguments."""
    module = layer(D_MODEL, num_heads=2, d_kv=16, scale_scores=True, kernel=kernel, **options)
    encoding = tiny.POSITIONS[positions](D_MODEL, 2) if positions else layers.Positions(D_MODEL, 2)
    segment, position, is_input = map(by_token, rows(length))
    x, direction, memory = np.random.default_rng(0).normal(size=(3, 2, length, D_MODEL)).astype(np.float32)

    def loss(weights, table, x, memory):
        # The encoder's row is shorter, and has nothing for the last segments.
        memory = layers.Memory(
            named(memory[:, : length // 2 + 1], "batch", "memory_length", "d_model"),
            segment.select(length=slice(length // 2 + 1)).rename(length="memory_length"),
        )
        context = layers.Context.over(
            segment,
            position,
            Visibility(segment, mask != "full", is_input if mask == "prefix" else None),
            memory=memory,
            randomness=layers.Randomness.seeded(3).fold(arange("batch", 2)),
            path="decoder",
        ).with_positions(layers.with_weights(encoding, table))
        context = change(context) if change else context
        y = layers.with_weights(module, weights)(
            named(x.astype(dtype), "batch", "length", "d_model"), context
        )
        y = y.transpose("batch", "length", "d_model").array.astype(jnp.float32)
        return (y * direction).sum() / length, y

    arguments = (tiny.random_weights(module), tiny.random_weights(encoding), x, memory)
    return jax.jit(jax.grad(loss, range(4), has_aux=True)), arguments


def results(*arguments, layout=None, **options):
    function, given = traced(*arguments, **options)
    with (layout or tiny.one_device()).active():
        return function(*given)


@pytest.fixture
def messages(caplog, monkeypatch):
    attending._announce.cache_clear()
    monkeypatch.setattr(logging.getLogger("meshlm"), "propagate", True)
    with caplog.at_level(logging.INFO, "meshlm"):
        yield lambda: list(dict.fromkeys(caplog.messages))


@pytest.mark.parametrize(
    ("kernel", "length", "mask", "options"),
    [
        ("auto", 22, "causal", {"dropout_rate": 0.3, "num_memory_heads": 1, "d_value": 4}),
        ("auto", 22, "prefix", {"positions": "relative", "score_cap": 2.0}),
        ("auto", 22, "full", {"layer": layers.CrossAttention, "dropout_rate": 0.3}),
        ("blockwise", 22, "full", {"window": 6, "positions": "rotary"}),
        ("splash", 256, "causal", {"score_cap": 2.0, "num_memory_heads": 1}),
        ("splash", 256, "prefix", {"window": 40}),
        ("flash", 114, "prefix", {"dropout_rate": 0.3, "positions": "relative"}),
        ("flash", 114, "full", {"layer": layers.CrossAttention, "dropout_rate": 0.3}),
    ],
)
def test_a_kernel_gives_the_outputs_and_gradients_of_plain_attention(kernel, length, mask, options, messages):
    found = results(kernel, length, mask, block_size=4 if length < 128 else 128, **options)
    tiny.assert_trees_close(found, results("plain", length, mask, **options), 2e-5)
    assert ["interprets" in message for message in messages()] == [True] * (kernel in ("splash", "flash"))


@pytest.mark.parametrize(
    ("kernel", "length"),
    [("auto", 22), ("blockwise", 22), ("splash", 128), ("flash", 128)],
)
def test_in_bfloat16_a_kernel_is_about_as_exact_as_plain_attention(kernel, length):
    def error(kernel):
        found = results(kernel, length, dtype="bfloat16", block_size=4 if length < 128 else 128)
        return optax.tree.norm(optax.tree.sub(found, exact))

    exact = results("plain", length)
    assert 0 < error(kernel) < 2 * error("plain")


@pytest.mark.parametrize(
    ("kernel", "length", "mesh", "options"),
    [
        ("auto", 24, "length:4,model:2", {"dropout_rate": 0.3, "positions": "relative", "block_size": 4}),
        ("blockwise", 24, "length:2", {"num_memory_heads": 1, "block_size": 4}),
        ("splash", 128, "batch:2,model:2", {}),
        ("flash", 140, "length:2,model:2", {"dropout_rate": 0.3, "positions": "relative"}),
    ],
)
def test_kernels_on_a_mesh_gather_no_keys(kernel, length, mesh, options):
    layout = make_layout(mesh, "batch:batch,length:length,heads:model")
    function, arguments = traced(kernel, length, "prefix", **options)
    with layout.active():
        compiled = function.lower(*arguments).compile()
    tiny.assert_trees_close(compiled(*arguments), results("plain", length, "prefix", **options), 2e-5)
    lines = compiled.as_text().splitlines()
    assert not [
        line for line in lines if " all-gather(" in line and ",16]" in line.partition("all-gather(")[0]
    ]
    assert any(" collective-permute(" in line for line in lines) == ("length" in mesh)


@pytest.mark.parametrize("cpu_kernels", ["auto", "xla"])
def test_memory_grows_with_the_length_and_not_its_square(cpu_kernels):
    def scratch(kernel, length):
        function, arguments = traced(kernel, length)
        with make_layout("batch:1", cpu_kernels=cpu_kernels).active():
            return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert scratch("auto", 2048) < 2 * 2048 * 2048 * 4 / 4 < scratch("plain", 2048) / 4


@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, 5), (True, 5)])
def test_blocks_are_skipped_exactly_when_one_row_masks_all_their_pairs(causal, window):
    segment = np.repeat([1, 2, 3], [7, 13, 10])
    offset = np.arange(30) - np.arange(30)[:, None]
    mask = (segment == segment[:, None]) & ((offset <= 0) | (not causal)) & (abs(offset) < (window or 30))
    expected = np.pad(mask, (0, 2)).reshape(8, 4, 8, 4).any((1, 3))

    options, groups, places = (
        Options(causal=causal, window=window, block_size=4),
        segment[None],
        np.arange(30),
    )
    x = Operands(None, None, None, None, groups, groups, places, places)
    found = visited_blocks(options, in_blocks(options, x))
    np.testing.assert_array_equal(found, expected)


def only_itself(context):
    return dataclasses.replace(context, mask=context.mask & (context.offset == 0))


def test_a_mask_that_a_layer_has_replaced_is_followed():
    tiny.assert_trees_close(results("auto", 8, change=only_itself), results("plain", 8, window=1))


@pytest.mark.parametrize(
    ("kernel", "length", "options", "obstacle"),
    [
        ("splash", 64, {}, "a length that is not a multiple of 128"),
        ("splash", 128, {"layer": layers.CrossAttention}, "the keys of an encoder"),
        ("splash", 128, {"dropout_rate": 0.1}, "dropout on the probabilities"),
        ("blockwise", 8, {"talking_heads": True}, "talking heads"),
        ("flash", 128, {"change": only_itself}, "a mask that a layer has changed"),
    ],
)
def test_training_refuses_a_named_kernel_that_cannot_run(kernel, length, options, obstacle):
    with pytest.raises(UserError, match=f"kernel = '{kernel}', but .* cannot take {obstacle}.*'auto'"):
        results(kernel, length, **options)


def test_a_model_with_a_named_kernel_still_reads_rows_of_any_length(messages):
    results("splash", 8, change=lambda context: dataclasses.replace(context, randomness=None))
    assert "uses the blockwise kernel, since splash attention cannot take a length" in messages()[0]


def lowered_for(platform, monkeypatch, *arguments, layout=None, **options):
    monkeypatch.setattr(Layout, "platform", platform)
    function, given = traced("auto", *arguments, **options)
    with (layout or tiny.one_device()).active():
        assert active.backend().platform == platform
        return function.trace(*given).lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text()


@pytest.mark.parametrize(("platform", "call"), [("tpu", "tpu_custom_call"), ("gpu", "triton")])
def test_each_accelerator_gets_its_own_kernel(platform, call, monkeypatch, messages):
    if platform == "gpu" and jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX lowers to Triton only for a GPU's devices, which test_accelerators.py has")
    layout = make_layout("batch:2,model:2")
    assert call in lowered_for(platform, monkeypatch, 256, "prefix", layout=layout)
    assert not messages()


def test_splash_lowers_within_a_replica_beside_an_axis_of_one_device(monkeypatch):
    monkeypatch.setattr(Layout, "platform", "tpu")
    model, layout = tiny.language_model(num_layers=1), make_layout("batch:2,model:1")
    options = Optimization(optimizer=SGD(), learning_rate=1.0, num_microbatches=2)
    traced = TrainStep(model, layout, options, total_steps=1).trace(layout.place(tiny.packed_rows(4, 128)))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_gpu_that_triton_refuses_gets_another_kernel(monkeypatch, messages):
    monkeypatch.setattr(choice, "_compute_capability", lambda: "7.5")
    assert "triton" not in lowered_for("gpu", monkeypatch, 256)
    assert "cannot take a GPU older than Ampere" in messages()[0]


@pytest.mark.parametrize(
    ("length", "options", "kernel"),
    [
        (1024, {}, "splash"),
        (1024, {"dropout_rate": 0.1, "num_memory_heads": 1, "window": 100}, "flash"),
        (626, {"dropout_rate": 0.1, "positions": "relative", "dtype": "bfloat16"}, "flash"),
        (600, {"layer": layers.CrossAttention, "score_cap": 5.0}, "flash"),
    ],
)
def test_above_length_512_a_tpu_fuses_attention(length, options, kernel, monkeypatch, messages):
    with attending.record_kernels() as kernels:
        text = lowered_for("tpu", monkeypatch, length, "prefix", **options)
    assert list(kernels.values()) == [kernel]
    assert "tpu_custom_call" in text and "stablehlo.gather" not in text and not messages()


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (
            8192,
            {"positions": "relative"},
            "blockwise kernel, since flash attention cannot take rows this long on a TPU",
        ),
        (512, {"positions": "relative"}, "plain kernel, since splash attention cannot take a position bias"),
        (100, {}, "plain kernel, since splash attention cannot take a length that is not a multiple of 128"),
        (2048, {"talking_heads": True}, "plain kernel, since splash attention cannot take talking heads"),
    ],
)
def test_the_next_best_kernel_steps_in_and_says_so(length, options, message, monkeypatch, messages):
    text = lowered_for("tpu", monkeypatch, length, **options)
    assert "tpu_custom_call" not in text and "stablehlo.gather" not in text
    assert ("stablehlo.while" in text) == message.startswith("blockwise")
    assert messages() == [f"The decoder's SelfAttention uses the {message}."]


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_accelerators_products_give_the_relative_bias_of_a_cpus_gathers(bidirectional, monkeypatch):
    positions = layers.RelativePositions(D_MODEL, 2, bidirectional=bidirectional)
    offset, weights = arange("offset", 401) - 200, tiny.random_weights(positions)

    def bias_and_gradient():
        with tiny.one_device().active():
            bias, pull_back = jax.vjp(lambda x: layers.with_weights(positions, x).bias(offset), weights)
            return bias, pull_back(bias)

    expected = bias_and_gradient()
    monkeypatch.setattr(Layout, "platform", "tpu")
    found = bias_and_gradient()
    np.testing.assert_array_equal(found[0].array, expected[0].array)
    tiny.assert_trees_close(found[1], expected[1], 1e-4)
