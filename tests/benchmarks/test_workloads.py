"""The peers do meshlm's work, and the workloads run."""

import json
import math

import pytest

from benchmarks import command


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs one round of a workload, on one device, and returns its first comparison."""
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")

    def run(workload, *flags):
        command.main([workload, "--rounds=1", f"--json_file={tmp_path}/out.json", *flags])
        return json.loads((tmp_path / "out.json").read_text())["workloads"][workload][0]

    return run


def test_training_is_compared_with_pytorch(benchmark, transformers):
    small = ["--gin.num_layers=1", "--gin.d_model=16", "--gin.d_kv=4", "--gin.d_ff=16", "--gin.batch_size=2"]
    ratios = benchmark("encoder_decoder", "--steps=10", "--peers=eager", *small)["ratios"]
    assert list(ratios) == ["Speed, meshlm / PyTorch, eager", "Peak memory, meshlm / PyTorch, eager"]


def test_both_sides_of_the_race_learn_from_their_first_steps(benchmark, corpora, transformers):
    flags = [f"--data_dir={corpora}", "--race_steps=80", "--peer_steps=30", "--no_warm_up"]
    found = benchmark("shakespeare", *flags, "--gin.num_layers=1", "--gin.d_model=32", "--gin.d_ff=32")
    losses = [each["millinats a character"]["median"] / 1000 for each in found["contenders"].values()]
    assert len(losses) == 2 and all(2 < each < math.log(65) for each in losses)
    assert list(found["ratios"]) == ["Time, meshlm, 80 steps / PyTorch"]


def test_the_peers_distillation_is_the_mean_of_the_divergence_and_the_cross_entropy(transformers):
    import torch

    from benchmarks.peers.pytorch import Distillation

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0)
    student, teacher = transformers.GPT2LMHeadModel(config).eval(), transformers.GPT2LMHeadModel(config)
    ids = torch.randint(9, (2, 5))
    loss = Distillation(student, teacher)(input_ids=ids, labels=ids)
    taught, predicted = (
        torch.distributions.Categorical(logits=each(ids).logits[:, :-1]) for each in (teacher, student)
    )
    soft = torch.distributions.kl_divergence(taught, predicted).mean()
    torch.testing.assert_close(loss, (soft + student(ids, labels=ids).loss) / 2)


def test_ctranslate2_translates_as_meshlm_does(benchmark, corpora, offered, transformers):
    offered("google-t5/t5-small")
    flags = [f"--data_dir={corpora}", "--lines=4", "--beam_sizes=1", "--peer_workers=1", "--no_warm_up"]
    ours, theirs = (x["BLEU"]["median"] for x in benchmark("translate", *flags)["contenders"].values())
    assert ours == theirs > 10
