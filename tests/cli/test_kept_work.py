"""Which checkpoint and which results a folder gives, and that later commands lose neither."""

import json
from pathlib import Path

import pytest

from meshlm.training import CheckpointStore

DECAY = {"Optimization.schedule": "@CosineDecay()"}


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_that_asked_for_a_best_checkpoint_opens_at_it(train_tiny, meshlm):
    options = {"Experiment.callbacks": "[@EarlyStopping()]", "eval_period": 5, "train_steps": 100}
    summary = train_tiny("m", validation_file="other.txt", **options).json()
    logged = [x for x in map(json.loads, Path("m/metrics.jsonl").read_text().splitlines()) if "examples" in x]
    best = min(logged, key=lambda line: line["loss"])
    assert summary["best_step"] == best["step"] < summary["final_step"]
    assert meshlm("eval", "--model_dir=m", "--json").json()["loss"] == pytest.approx(best["loss"])
    assert meshlm("compare", "m", "--json").json()["variants"][0]["steps"] == [best["step"]]
    assert (
        f"Using checkpoint {best['step']}, the best." in meshlm("predict", "--model_dir=m", "--text=the").err
    )
    assert (
        f"Using checkpoint {best['step']} of"
        in meshlm(
            "train",
            "--model_dir=n",
            init_checkpoint="m",
            train_file="text.txt",
            train_steps=0,
            mesh_shape="batch:1",
        ).err
    )
    assert (
        meshlm("eval", "--model_dir=m", "--checkpoint=latest", "--json").json()["step"]
        == summary["final_step"]
    )


def test_results_are_kept_apart_by_data_and_settings(train_tiny, meshlm):
    for name in "ab":
        train_tiny(name, test_file="other.txt").json()
    own = snapshot("a/evaluations")
    tags = {
        meshlm("eval", f"--model_dir={x}", "--json", validation_file="other.txt").json()["results"]
        for x in "ab"
    }
    assert meshlm("eval", "--model_dir=a", "--json", beam_size=2).json()["results"] not in tags
    assert own.items() <= snapshot("a/evaluations").items()

    def compared(*flags):
        return [
            each["metrics"]["loss"]
            for each in meshlm("compare", "a", "b", "--json", *flags).json()["variants"]
        ]

    [tag] = tags
    assert compared()[1]["difference"] == compared(f"--results={tag}")[1]["difference"] == 0
    assert compared()[0]["mean"] != compared(f"--results={tag}")[0]["mean"]
    for name, beam_size in (("a", 1), ("b", 2)):
        meshlm("eval", f"--model_dir={name}", "--split=test", "--json", beam_size=beam_size).json()
    assert compared("--split=test")[1]["difference"] is None
    greedy = meshlm("eval", "--model_dir=b", "--split=test", "--json", beam_size=1).json()["results"]
    assert compared("--split=test", f"--results={greedy}")[1]["difference"] == 0


def test_a_longer_run_needs_the_flag_if_a_schedule_follows_its_length(train_tiny, meshlm):
    train_tiny("straight", train_steps=8, **DECAY).json()
    train_tiny("extended", **DECAY).json()
    refused = train_tiny("extended", train_steps=8, **DECAY)
    assert refused.status == 1 and "4 -> 8, which changes a schedule" in refused.err
    train_tiny("extended", "--allow_config_change", train_steps=8, **DECAY).json()
    found = meshlm("compare", "straight", "extended", "--json").json()
    assert "step 4: Timetable.train_steps" in found["variants"][1]["settings"]["changed while training"]
    assert any("not a straight run" in each for each in found["warnings"])


def test_a_shorter_length_leaves_a_finished_run_as_it_is(train_tiny):
    train_tiny("m").json()
    before = snapshot("m")
    assert train_tiny("m", train_steps=2).json()["final_step"] == 4
    assert snapshot("m") == before


@pytest.mark.slow
def test_a_run_that_blows_up_is_called_diverged_and_can_go_back(train_tiny, meshlm):
    options = {"keep_checkpoints": 1, "checkpoint_period": 1, "Optimization.schedule": 1, "eval_period": 100}
    train_tiny("m", train_steps=10, **options).json()
    wrecked = train_tiny("m", "--allow_config_change", train_steps=20, learning_rate=30.0, **options)
    assert wrecked.status == 1 and "diverged" in wrecked.err and "--checkpoint=10" in wrecked.err
    rerun = train_tiny("m", train_steps=20, learning_rate=30.0, **options)
    assert rerun.status == 1 and "--checkpoint=10" in rerun.err
    assert meshlm("eval", "--model_dir=m", "--json").json()["step"] == 10
    assert meshlm("compare", "m", "--json").json()["variants"][0]["runs"][0]["status"] == "diverged"

    again = ["--checkpoint=10", "--allow_config_change"]
    resumed = train_tiny("m", *again, train_steps=20, **options).json()
    assert resumed["start_step"] == 10
    assert train_tiny("m", *again, train_steps=20, **options).json()["start_step"] == 20
    assert resumed["validation"] == train_tiny("straight", train_steps=20, **options).json()["validation"]


def test_columns_keep_their_order_when_the_training_file_is_gone(train_tiny, meshlm):
    Path("pairs.tsv").write_text("English\tGerman\n" + "the fox\tthe dog\nthe hen\tthe fox\n" * 4)
    Path("swapped.tsv").write_text("German\tEnglish\nthe dog\tthe fox\n")
    options = {"Problem.source": "@TsvFiles()", "TsvFiles.header": True, "validation_file": "pairs.tsv"}
    train_tiny("m", train_file="pairs.tsv", **options).json()
    Path("pairs.tsv").unlink()
    refused = meshlm("eval", "--model_dir=m", "--split=test", test_file="swapped.tsv")
    assert refused.status == 1 and "trained on ['English', 'German']" in refused.err


def test_an_average_can_be_begun_and_ended_on_resuming(train_tiny):
    train_tiny("m").json()
    train_tiny("m", "--allow_config_change", train_steps=6, **{"Optimization.average_decay": 0.5}).json()
    assert CheckpointStore("m/checkpoints").record(6).arrays["average"]
    ended = train_tiny(
        "m", "--allow_config_change", train_steps=8, **{"Optimization.average_decay": None}
    ).json()
    assert ended["validation"] == train_tiny("straight", train_steps=8).json()["validation"]


def test_checkpoints_that_are_removed_meanwhile_are_skipped(train_tiny, meshlm, monkeypatch):
    train_tiny("m", checkpoint_period=1, keep_checkpoints=None).json()
    restore = CheckpointStore.restore

    def after_a_removal(store, step, parts):
        if step == 3 and 3 in store.steps():
            store._remove(3)
        return restore(store, step, parts)

    monkeypatch.setattr(CheckpointStore, "restore", after_a_removal)
    assert meshlm("eval", "--model_dir=m", "--checkpoint=average:2", "--json").json()["step"] == "average-2-4"
    monkeypatch.setattr(
        CheckpointStore, "steps", lambda store, steps=CheckpointStore.steps: [0, *steps(store)]
    )
    assert [x["step"] for x in meshlm("eval", "--model_dir=m", "--checkpoint=all", "--json").json()] == [
        1,
        2,
        4,
    ]


def test_the_same_command_gives_the_same_warnings_from_the_cache(train_tiny):
    Path("text.txt").write_text("the\tfox\nthe\tdog\nthe\then\nfox\tdog\n")
    Path("moved.txt").write_text(Path("text.txt").read_text())
    first, second = (
        [
            line
            for line in train_tiny(name, train_file=f"{name}.txt", train_steps=0).err.splitlines()
            if "Warning" in line
        ]
        for name in ("text", "moved")
    )
    assert any("looks like TSV" in line for line in first)
    assert sorted(line.replace("text.txt", "moved.txt") for line in first) == sorted(second)


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        (
            "--gin.TRAIN_STEPS=5",
            "",
            "TRAIN_STEPS = 5: that is a name of T5X or Mesh TensorFlow. Here it is train_steps",
        ),
        ("--gin.utils.run.train_steps=5", "", "Here that is train_steps"),
        ("--gin.d_mdel=5", "", "--gin.d_mdel: "),
        (
            "--gin_file=theirs.gin",
            "from __gin__ import dynamic_registration\nfrom t5x import utils\nBATCH_SIZE = 8",
            "BATCH_SIZE is batch_size",
        ),
        ("--gin_file=theirs.gin", "import mesh_tensorflow.optimize\nrun.mode = 'train'", "meshlm import"),
        ("--gin_file=theirs.gin", "include 't5x/configs/runs/finetune.gin'", "this file is for T5X"),
    ],
)
def test_a_mistake_names_its_flag_and_what_a_foreign_name_is_here(train_tiny, flag, text, message):
    Path("theirs.gin").write_text(text)
    finished = train_tiny("m", flag)
    assert finished.status == 1 and message in finished.err and "PYTHONPATH" not in finished.err
