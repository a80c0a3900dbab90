"""Attribute transfer from the command line, on a made-up task whose right rewrites are known."""

import itertools
import json
import logging
import random
import types
from pathlib import Path

import numpy as np
import pytest
import sacrebleu

import meshlm as library
from meshlm.cli import main
from meshlm.training.callbacks import RewriteMonitor

TINY = f"--gin_file={Path(__file__).parents[1] / 'tiny.gin'}"
SHIPPED = ["--gin_file=gin/runs/transfer_tsv.gin", TINY]
WITHOUT_SCORERS = ["--gin.Scorers.automatic=False", "--gin.Experiment.ranking=None"]
RUN = [*SHIPPED, *WITHOUT_SCORERS, "--gin.Problem.vocabulary=@Words()"]
OPINIONS = {
    "soup was": {"negative": "too cold", "positive": "tasty"},
    "staff were": {"negative": "rude", "positive": "kind"},
}
OWNERS, PLACES = ["the", "our", "my", "their", "your"], ["inside", "outside", "here", "there", "nearby"]
FRAMES = list(itertools.product(OWNERS, OPINIONS, PLACES, ["today", "again", "as usual", "then", "now"]))


def sentence(frame, attribute):
    owner, subject, place, time = frame
    return f"{owner} {subject} {OPINIONS[subject][attribute]} {place} {time}"


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The flags for training data with no parallel sentences, and validation data with other frames."""
    folder, frames = tmp_path_factory.mktemp("opinions"), random.Random(0).sample(FRAMES, len(FRAMES))
    directions = [("negative", "positive"), ("positive", "negative")]
    train = [
        f"{sentence(x, directions[n % 2][0])}\t{directions[n % 2][0]}\n" for n, x in enumerate(frames[4:])
    ]
    valid = [
        f"{sentence(x, own)}\t{own}\t{sentence(x, other)}\n" for x in frames[:4] for own, other in directions
    ]
    (folder / "train.tsv").write_text("".join(train * 3))
    (folder / "valid.tsv").write_text("".join(valid))
    files = [f"--gin.train_file={folder / 'train.tsv'}", f"--gin.validation_file={folder / 'valid.tsv'}"]
    return [*files, "--gin.LabelledTsvFiles.references=True"]


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """Noise and the cycle alone, with no pseudo-pairs to give the answer away."""
    folder = tmp_path_factory.mktemp("transfer")
    macros = {
        "d_model": 32,
        "sequence_length": 20,
        "batch_size": 8,
        "train_steps": 300,
        "log_period": 50,
        "learning_rate": 0.01,
        "lambda_cycle": 0.5,
        "Attributes.control_codes": "'{attribute}'",
        "Attributes.pseudo_pairs": None,
        "SentenceNoise.mask": 0.15,
        "SentenceNoise.replace": 0.2,
        "Evaluation.metrics": "[@ExactMatch()]",
    }
    flags = [f"--gin.{name}={value}" for name, value in macros.items()]
    logger = logging.getLogger("meshlm")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("handlers", "propagate", "level"):
            patch.setattr(logger, name, getattr(logger, name))
        assert main(["train", f"--model_dir={folder}", *RUN, *data, *flags]) == 0
    return folder


def test_training_reaches_the_right_rewrites_and_they_can_be_used(meshlm, trained):
    *logs, validation = lines_of(trained)
    assert (validation["exact_match"], validation["baseline_exact_match"]) == (1, 0)
    assert (validation["copy_rate"], validation["baseline_copy_rate"]) == (0, 1)
    for line in logs:
        assert line["loss"] == pytest.approx(line["ae_loss"] + 0.5 * line["cycle_loss"])
    (events,) = (trained / "tensorboard").iterdir()
    assert b"train/rewrites" in events.read_bytes() and b"  to positive: " in events.read_bytes()

    folder, frame = f"--model_dir={trained}", FRAMES[0]
    bad, good = sentence(frame, "negative"), sentence(frame, "positive")
    assert meshlm("predict", folder, f"--text={bad}", "--target_attribute=positive").out == good + "\n"
    model = library.load(trained)
    (first,), (second,) = model.stream([bad, good], target_attribute=["positive", "negative"])
    assert (first.text, second.text) == (good, bad)
    (score,) = model.score([bad], [good], target_attribute="positive")
    assert score == pytest.approx((first.log_probability, len(good.split()) + 1), abs=1e-4)

    assert (
        "are 'negative', 'positive'" in meshlm("predict", folder, "--text=x", "--target_attribute=nice").err
    )
    assert "negative or positive" in meshlm("predict", folder, "--text=x").err
    changed = meshlm("train", folder, "--gin.training/Decoding.temperature=0.5")
    assert changed.status == 1 and "training/Decoding.temperature" in changed.err


@pytest.mark.slow
def test_scorers_are_trained_once_and_judge_any_system(meshlm, data, tmp_path):
    scorers = f"--gin.scorer_dir={tmp_path / 'scorers'}"
    assert "no finished scorers" in meshlm("train", f"--model_dir={tmp_path / 'm'}", *RUN, *data, scorers).err
    sizes = [
        "train_steps = 80",
        "num_layers = 1",
        "d_model = 16",
        "d_ff = 32",
        "learning_rate = 0.02",
        "mesh_shape = 'batch:1'",
    ]
    finished = meshlm(
        "scorers", *RUN, *data, scorers, "--json", *(f"--scorer_param={each}" for each in sizes)
    )
    assert finished.json()["classifier"]["validation"]["exact_match"] == 1

    texts = {name: [sentence(frame, name) for frame in FRAMES[2:6]] for name in ("negative", "positive")}
    texts["system"] = [*texts["positive"][:2], texts["negative"][2], "kind kind our today were the"]
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    files = [f"--input_file={tmp_path / 'negative'}", f"--rewrite_file={tmp_path / 'system'}"]
    files += ["--target_attribute=positive", "--reference_files", tmp_path / "positive"]
    scores = meshlm("judge", *files, scorers, "--json").json()
    assert (scores["transfer_accuracy"], scores["baseline_transfer_accuracy"]) == (75, 0)
    assert scores["fluency_perplexity"] > 1.5 * scores["baseline_fluency_perplexity"]
    assert scores["similarity"] < scores["baseline_similarity"] == pytest.approx(1)
    assert scores["geomean_bleu"] == pytest.approx((75 * scores["bleu"]) ** 0.5)
    deleted = [
        " ".join(each.split()[:3] + each.split("cold" if "cold" in each else "rude")[1].split())
        for each in texts["negative"]
    ]
    expected = sacrebleu.corpus_bleu(deleted, [texts["positive"]]).score
    assert scores["baseline_deletion_bleu"] == pytest.approx(expected)


def test_one_command_trains_its_scorers_ranks_and_keeps_the_best_checkpoint(
    meshlm, data, tmp_path, small_scorers
):
    folder, macros = f"--model_dir={tmp_path / 'first'}", {"lambda_cycle": 0, "learning_rate": 0.02}
    macros |= {"train_steps": 40, "log_period": 20, "eval_period": 20, "Problem.vocabulary": "@Words()"}
    scores = meshlm("train", folder, *SHIPPED, *data, "--json", **macros).json()["validation"]
    assert scores["transfer_accuracy"] == 100 and scores["baseline_transfer_accuracy"] == 0
    assert scores["baseline_deletion_self_bleu"] < 100
    stored = [x.read_bytes() for x in (tmp_path / "first/scorers").rglob("*") if x.is_file()]
    assert not any(sentence(FRAMES[9], name).encode() in x for x in stored for name in OPINIONS["soup was"])

    (tmp_path / "first").rename(tmp_path / "moved")
    folder, text = f"--model_dir={tmp_path / 'moved'}", sentence(FRAMES[0], "negative")
    again = meshlm("train", folder, "--allow_config_change", train_steps=41)
    assert again.status == 0 and "Training the" not in again.err
    said = meshlm("predict", folder, "--text=a", "--target_attribute=positive").err
    assert ", the best." in said and said.count("Using checkpoint") == 1

    model, wide = (
        library.load(tmp_path / "moved"),
        {"target_attribute": "positive", "beam_size": 8, "n_best": 8},
    )
    ranker, (ranked,) = model.ranker, model.stream([text], **wide)
    texts, weights = [x.text for x in ranked], ranker.options
    back = [x.log_probability for x in model.score(texts, [text] * 8, target_attribute="negative")]
    added = weights.attribute_weight * ranker.classify(texts)[1] + weights.cycle_weight * np.array(back)
    keys = [(x.capped, -x.log_probability - y) for x, y in zip(ranked, added, strict=True)]
    assert keys == sorted(keys) and model.predict([text], target_attribute="positive") == [ranked[0].text]
    model.ranker = None
    assert [x.text for x in next(model.stream([text], **wide))] != [x.text for x in ranked]


@pytest.mark.slow
def test_a_run_from_a_checkpoint_resumes_bit_for_bit(meshlm, data, tmp_path):
    plain = ["--gin.Attributes.embedding=False", "--gin.Attributes.control_codes='{attribute}'"]
    assert (
        meshlm(
            "train",
            f"--model_dir={tmp_path / 'first'}",
            *RUN,
            *data[:1],
            *plain,
            train_steps=0,
            lambda_cycle=0,
            **{"Problem.holdout": 0},
        ).status
        == 0
    )
    flags = [*SHIPPED, *WITHOUT_SCORERS, data[0], f"--gin.init_checkpoint={tmp_path / 'first'}"]
    macros = {"lambda_cycle": 1, "log_period": 1, "dropout_rate": 0.1, "Optimization.schedule": 1}
    macros |= {"training/Decoding.temperature": 1, "Problem.holdout": 0}
    whole = meshlm("train", f"--model_dir={tmp_path / 'whole'}", *flags, **macros)
    assert "start anew: attributes/table." in whole.err
    for steps in (2, 4):
        assert (
            meshlm("train", f"--model_dir={tmp_path / 'parts'}", *flags, **macros, train_steps=steps).status
            == 0
        )
    expected, found = (
        [(x["ae_loss"], x["cycle_loss"]) for x in lines_of(tmp_path / name)] for name in ("whole", "parts")
    )
    assert found == expected and len(found) == 4


def test_a_transfer_model_can_start_another_on_other_attributes(meshlm, trained, tmp_path):
    (tmp_path / "other.tsv").write_text("the soup\ta\nour staff\tb\nmy soup\tc\n" * 3)
    flags = [RUN[0], *WITHOUT_SCORERS, f"--gin.train_file={tmp_path / 'other.tsv'}"]
    flags += [f"--gin.init_checkpoint={trained}"]
    macros = {"train_steps": 0, "lambda_cycle": 0, "Problem.holdout": 0, "mesh_shape": "batch:1"}
    finished = meshlm("train", f"--model_dir={tmp_path / 'other'}", *flags, **macros)
    assert "are left: attributes/table" in finished.err and "start anew: attributes/table" in finished.err
    assert library.load(tmp_path / "other").vocabularies.attributes == ("a", "b", "c")


def test_copying_and_collapse_are_warned_of_when_they_set_in(caplog, tmp_path):
    monitor, warned = RewriteMonitor(tmp_path), []
    history = [(0.0, 0.1), (0.1, 0.8), (0.7, 0.9), (0.8, 0.9), (0.1, 0.7), (0.0, 0.1), (0.0, 0.1)]
    for step, (copies, kept) in enumerate(history):
        loop = types.SimpleNamespace(
            progress=types.SimpleNamespace(step=step),
            step=types.SimpleNamespace(total_steps=100),
            output=types.SimpleNamespace(outputs={}),
        )
        monitor.report(
            loop, "train", {"cycle_loss": 1, "copy_rate": copies, "kept_token_rate": kept, "empty_rate": 0}
        )
        warned = [message.partition(":")[0] for message in caplog.messages]
    assert warned == ["Copying at step 2", "Collapse at step 5"]
