"""Training, `eval`, `score` and `predict` read a text as the same tokens."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "cases"
SUBWORDS = {"Problem.vocabulary": "@SentencePiece()", "SentencePiece.size": 330}
GPT2 = ("gin/runs/quickstart.gin", "gin/models/gpt2.gin")
FINE_TUNE = "include 'gin/problems/{}.gin'\ninclude 'gin/optimizers/adamw.gin'\nlearning_rate = 2e-2\n"


def lines(name):
    return (CASES / name).read_text().splitlines()


@pytest.fixture
def pretrained(train_tiny, meshlm):
    """A Hugging Face folder of a causal model with no start token, as GPT-2 is."""
    options = {"Unitransformer.start_id": None, "train_file": CASES / "prompt-boundary/train.txt", **SUBWORDS}
    train_tiny("first", files=GPT2, num_heads=4, sequence_length=48, **options).json()
    meshlm("export", "--model_dir=first", "--export_dir=causal", "--json").json()
    return "causal"


def fine_tune(meshlm, source, problem, **macros):
    Path("tune.gin").write_text(FINE_TUNE.format(problem))
    macros = {
        "init_checkpoint": source,
        "mesh_shape": "batch:1",
        "batch_size": 8,
        "dropout_rate": 0.0,
    } | macros
    return meshlm("train", "--gin_file=tune.gin", "--model_dir=tuned", "--json", **macros).json()


def test_a_prompt_and_its_continuation_are_one_text(train_tiny, meshlm, score):
    train_tiny("m", train_file=CASES / "prompt-boundary/train.txt", train_steps=150, **SUBWORDS).json()
    pairs = list(
        zip(lines("prompt-boundary/prompts.txt"), lines("prompt-boundary/continuations.txt"), strict=True)
    )
    found = meshlm("predict", "--model_dir=m", "--json", *(f"--text={prompt}" for prompt, _ in pairs)).json()
    assert [(each["input"], each["output"]) for each in found] == pairs
    scores = [each["log_probability"] for each in score("m", pairs)]
    assert scores == pytest.approx([each["log_probability"] for each in found], abs=1e-4)
    assert min(scores) > -1

    [whole], [bare] = score("m", pairs[:1], "--per_token"), score("m", pairs[:1], "--without_eos")
    assert "".join(whole["token_texts"]) == " at noon."
    assert sum(whole["token_log_probabilities"][:-1]) == pytest.approx(bare["log_probability"], abs=1e-5)
    [stopped] = meshlm("predict", "--model_dir=m", "--json", "--text=bring a warm coat", "--stop=me t").json()
    assert (stopped["output"], stopped["capped"]) == (", and so", False)


def test_a_pretrained_causal_model_gets_no_separator(pretrained, meshlm, score):
    pairs = [("the ferry leaves", " at noon."), ("bring a wa", "rm coat"), ("gulls follow ", "every boat")]
    Path("pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    meshlm("import", pretrained, "--model_dir=m", "--json", mesh_shape="batch:1").json()
    expected = [each["log_probability"] for each in score("m", pairs)]

    def evaluated(folder, **macros):
        options = {"Problem.source": "@TsvFiles()", "test_file": "pairs.tsv", "sequence_length": 24} | macros
        result = meshlm("eval", f"--model_dir={folder}", "--split=test", "--json", **options).json()
        return -result["loss"] * result["tokens"]

    assert evaluated("m") == pytest.approx(sum(expected), abs=1e-3)
    assert evaluated("m", **{"Problem.separator": True}) != pytest.approx(sum(expected), abs=1e-2)
    files = {"train_file": "pairs.tsv", "validation_file": "pairs.tsv", "sequence_length": 24}
    fine_tune(meshlm, pretrained, "tsv", train_steps=1, learning_rate=0.0, **files)
    [trained, *_] = map(json.loads, Path("tuned/metrics.jsonl").read_text().splitlines())
    assert trained["loss"] == pytest.approx(
        -sum(expected) / sum(x["tokens"] for x in score("m", pairs)), abs=1e-3
    )
    assert [each["log_probability"] for each in score("tuned", pairs)] == pytest.approx(expected, abs=1e-3)


def test_a_model_with_no_start_token_learns_first_tokens(pretrained, meshlm):
    fine_tune(
        meshlm,
        pretrained,
        "text",
        train_file=CASES / "first-token/lines.txt",
        train_steps=200,
        sequence_length=48,
    )
    found = meshlm("predict", "--model_dir=tuned", "--json", *["--text="] * 12, temperature=0.7).json()
    assert {each["output"] for each in found} == set(lines("first-token/lines.txt"))


def test_results_mark_what_was_cut_and_it_is_said_once(train_tiny, meshlm, score):
    pairs = [("a b", "a"), ("a", "b " * 20), ("b " * 20, "a b")]
    Path("pairs.tsv").write_text("".join(f"{a}\t{b.strip()}\n" for a, b in pairs))
    files = ("gin/models/transformer_pre_norm.gin", "gin/problems/tsv.gin")
    train_tiny("m", files=files, train_file="pairs.tsv", validation_file="pairs.tsv").json()
    finished = meshlm("eval", "--model_dir=m", "--json")
    assert (finished.json()["truncated_targets"], finished.json()["truncated_inputs"]) == (1, 1)
    assert finished.err.count("inputs are truncated") + finished.err.count("inputs were cut") == 1
    saved = map(json.loads, Path("m/evaluations/validation-4.jsonl").read_text().splitlines())
    for records in (saved, score("m", pairs)):
        marks = [(each.get("truncated", False), each.get("input_truncated", False)) for each in records]
        assert marks == [(False, False), (True, False), (False, True)]
    assert (score.summary["truncated_targets"], score.summary["truncated_inputs"]) == (1, 1)
