import json

import pytest

from meshlm.cli import verify
from meshlm.research.verify.checks import CHECKS


@pytest.fixture
def check(meshlm, monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)

    def run(name, layer, *flags, model="lm", stack="LayerStack"):
        return meshlm(
            "verify",
            f"--gin_file=gin/models/{model}.gin",
            "--module_import=broken_layers",
            f"--check={name}",
            f"--gin.{stack}.layers=[@SelfAttention, @{layer}]",
            *flags,
            num_layers=1,
        )

    return run


@pytest.mark.parametrize(
    ("name", "layer", "seen"),
    [
        ("causality", "SeesAhead", "Changing later tokens"),
        ("causality", "SeesAheadInTraining", "later tokens in training"),
        ("packing", "IgnoresSegments", "Packing an example"),
        ("padding", "CountsPadding", "More padding"),
        ("decoding", "KeepsNoCache", "Cached decoding"),
        ("layouts", "ReadsTheMesh", "Splitting batch:batch"),
        ("microbatches", "CentresTheBatch", "4 microbatches"),
        ("gradients", "ForgetsAWeight", "zero for decoder/0/forgets_a_weight/layer/forgotten"),
        ("resume", "KeepsUnsavedState", "Building the model anew"),
        ("causality", "Raises", "broken_layers.py"),
    ],
)
def test_a_broken_layer_is_named(check, name, layer, seen):
    finished = check(name, layer, "--json")
    assert finished.status == 1
    [result] = json.loads(finished.out)["checks"]
    assert (result["status"], result["layers"]) == ("failed", [f"{layer} in the decoder"])
    assert seen in result["message"]


def test_the_stack_at_fault_is_named_in_an_encoder_decoder(check):
    finished = check("packing", "IgnoresSegments", model="transformer", stack="encoder/LayerStack")
    assert finished.status == 1
    assert finished.out.startswith("FAILED  packing")
    assert "At fault: IgnoresSegments in the encoder." in finished.out


def test_an_option_that_gives_up_a_promise_says_so(check):
    finished = check("packing", "Experts", "--gin.Experts.capacity_factor=1.0")
    assert finished.status == 1
    assert "It cannot hold: with capacity_factor" in finished.out
    assert "At fault: Experts in the decoder." in finished.out


def test_weights_that_lora_freezes_are_checked_too(check):
    assert (
        "At fault: ForgetsAWeight"
        in check("gradients", "ForgetsAWeight", "--gin.Experiment.lora=@LoRA()").out
    )


def test_lists_of_layers_are_found_behind_macros(meshlm):
    macros = {"one": "[@FeedForward]", "LayerStack.layers": "[%one, %one, [@SelfAttention]]", "num_layers": 6}
    assert meshlm("verify", "--gin_file=gin/models/lm.gin", "--check=causality", **macros).status == 0


def test_the_flag_offers_every_check():
    assert tuple(CHECKS) == verify._CHECKS
