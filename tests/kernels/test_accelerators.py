"""The attention of the shipped models, built for GPUs and TPUs that are not there."""

import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from meshlm.kernels.attention import Options
from meshlm.kernels.choice import Backend
from meshlm.kernels.trials import Variant
from meshlm.layers.attending import record_kernels
from meshlm.mesh import Layout, Shape, make_layout, proving
from meshlm.research.plan.abstract_run import abstract_run
from meshlm.run.opening import open_run
from meshlm.run.settings import Settings
from tests.gpu_compiler import compiled, gpu_devices, gpu_layout

pytestmark = pytest.mark.slow

# With these, the scores of two rows are larger than any other array, and no length fills a tile.
ROWS, HEADS, INPUTS, TARGETS = 2, 4, 700, 626
SCORES = ROWS * HEADS * TARGETS**2
PASSES = ("flash_forward", "flash_queries", "flash_keys")

TWO_STACKS = ("t5", "transformer", "modern_encoder_decoder")
# The other sizes of T5 differ only in their widths.
MODELS = sorted(
    path.stem
    for path in (Path(__file__).parents[2] / "gin/models").glob("*.gin")
    if not re.fullmatch(r"sizes|rnn|t5_.*_(small|large|xl|xxl)", path.stem)
)


@pytest.fixture(autouse=True)
def trials_pass(monkeypatch):
    monkeypatch.setattr(proving, "_passes_everywhere", lambda *_: True)


def traced_step(devices, model, layout="data", *settings):
    """The step and its kernels, with the model file's own size of heads, dropout and positions."""
    paired = model.startswith((*TWO_STACKS, "prefix"))
    files = [f"models/{model}", f"problems/{'tsv' if paired else 'text'}", f"layouts/{layout}"]
    sizes = {
        "num_layers": 2 if model == "switch" or layout == "pipeline" else 1,
        "d_model": 32,
        "d_ff": 32,
        "num_heads": HEADS,
        "sequence_length": TARGETS,
        "batch_size": ROWS * (len(devices) if layout == "fsdp" else 1),
        "train_file": "'none'",
    }
    sizes |= {"Problem.input_length": INPUTS} if paired else {}
    bindings = [*(f"{name} = {value}" for name, value in sizes.items()), *settings]
    run = open_run(Settings(gin_files=[f"gin/{name}.gin" for name in files], gin_params=bindings))
    with run.config.active(), record_kernels() as kernels:
        texts = run.experiment.mesh_shape, run.experiment.layout_rules, run.experiment.parameter_layout_rules
        placed = make_layout(*texts, devices=devices)
        planned = abstract_run(run, 64, mesh=placed.mesh_shape)
        return planned.step(placed).trace(planned.batch(placed)), kernels


def largest_array(text):
    """In HLO or in StableHLO."""
    shapes = re.findall(r"(?:\b[a-z]+\d*\[|tensor<)(\d+(?:[,x]\d+)*)", text)
    return max(math.prod(map(int, re.split("[,x]", sizes))) for sizes in shapes)


def waits_for_the_host(hlo):
    loops = [line for line in hlo.splitlines() if " while(" in line]
    return " conditional(" in hlo or any("known_trip_count" not in line for line in loops)


@pytest.mark.parametrize("model", MODELS)
def test_every_shipped_transformer_takes_flash_attention_on_a_gpu(model):
    without_pointer = ["Bitransformer.pointer = None"] * (model == "modern_encoder_decoder")
    traced, kernels = traced_step(gpu_devices("h100:2"), model, "data", *without_pointer)
    assert list(kernels.values()) == ["flash"] * (3 if model.startswith(TWO_STACKS) else 1)
    text = traced.lower().as_text()
    assert all(name in text for name in PASSES) and largest_array(text) < SCORES


@pytest.mark.parametrize("layout", ["pipeline", "sequence"])
def test_a_pipeline_or_a_ring_does_not_fall_back_on_the_reference(layout):
    text = traced_step(gpu_devices("h100:2"), "gpt2", layout)[0].lower().as_text()
    assert all(name in text for name in PASSES) and f"{TARGETS}x{TARGETS}x" not in text


def test_a_compiled_step_holds_no_scores_of_all_pairs_and_never_waits_for_the_host():
    settings = "Bitransformer.dtype = 'bfloat16'", "LayerStack.rematerialize = True"
    hlo = compiled(traced_step(gpu_devices("h100:2"), "t5_1_1_base", "fsdp", *settings)[0]).as_text()
    assert all(name in hlo for name in PASSES)
    assert largest_array(hlo) < SCORES
    assert not waits_for_the_host(hlo)


@pytest.mark.parametrize(
    ("model", "length", "kernel"),
    [("gpt2", TARGETS, "flash"), ("t5_1_1_base", TARGETS, "flash"), ("llama", 640, "splash")],
)
def test_a_step_for_a_tpu_is_fused_above_length_512(model, length, kernel, monkeypatch):
    monkeypatch.setattr(Layout, "platform", "tpu")
    # A TPU looks up learned positions with one-hot vectors, which must not look like scores.
    positions = ["LearnedPositions.max_length = 1024"] * (model == "gpt2")
    traced, kernels = traced_step(jax.devices()[:2], model, "fsdp", f"sequence_length = {length}", *positions)
    assert set(kernels.values()) == {kernel}
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text and f"{length}x{length}xf32" not in text


def traced_gradient(kernel, operands, sharding=None):
    x = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=sharding), tuple(operands))
    return jax.jit(jax.value_and_grad(lambda x, rest: kernel(*x, *rest).sum())).trace(x[:4], x[4:])


def for_a_gpu(platform, name, variant):
    """The gradient of one of that platform's kernels, for two rows of four heads."""
    kernel = Backend(platform).attention(name, variant.options)
    operands = variant.operands(np.random.default_rng(0), TARGETS)
    return traced_gradient(kernel, operands, gpu_layout("h100:2", "batch:1").sharding(Shape()))


def test_plain_attention_would_be_seen_to_hold_the_scores():
    traced = for_a_gpu("gpu", "plain", Variant(Options(causal=True)))
    assert largest_array(traced.lower().as_text()) >= SCORES
    assert largest_array(compiled(traced).as_text()) >= SCORES


@pytest.mark.parametrize(("platform", "waits"), [("gpu", False), ("tpu", True)])
def test_a_gpus_blockwise_loop_has_a_fixed_length_where_a_tpus_would_wait(platform, waits):
    variant = Variant(Options(causal=True, block_size=128))
    hlo = compiled(for_a_gpu(platform, "blockwise", variant)).as_text()
    assert " while(" in hlo and waits_for_the_host(hlo) == waits


def test_every_trial_for_a_tpu_lowers():
    for trial in Backend("tpu").trials():
        traced = traced_gradient(*trial.make(np.random.default_rng(0)))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text(), trial.name
