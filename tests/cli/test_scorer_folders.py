"""What becomes of a run's scorers when it is stopped, when its data changes, and on other machines."""

import os
import signal
from pathlib import Path

import pytest

from meshlm.run import scorer_training
from meshlm.training import TrainStep
from tests.cli.test_transfer import FRAMES, RUN, SHIPPED, lines_of, sentence

pytestmark = pytest.mark.slow

SHORT = {"lambda_cycle": 0, "train_steps": 2, "Problem.vocabulary": "@Words()", "Problem.holdout": 0}


def write_sentences(frames):
    names = ("negative", "positive")
    Path("train.tsv").write_text("".join(f"{sentence(x, name)}\t{name}\n" for x in frames for name in names))


@pytest.fixture(autouse=True)
def sentences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sentences(FRAMES[:100])


def test_ctrl_c_keeps_the_scorers_so_far_and_other_data_replaces_them(meshlm, small_scorers, monkeypatch):
    flags = ["train", "--model_dir=run", *SHIPPED, "--gin.train_file=train.tsv"]
    flags += ["--gin.Scorers.automatic=False"]  # That leaves the ranker.
    step, calls = TrainStep.whole, []

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 10:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments, **keywords)

    monkeypatch.setattr(TrainStep, "whole", interrupted)
    stopped = meshlm(*flags, **SHORT)
    assert stopped.status == 130 and "as far as they have got" in stopped.out
    assert not Path("run/scorers/labelled_train.jsonl").exists()
    assert meshlm(*flags, **SHORT).status == 0
    assert len(calls) == 80 + 2 and lines_of(Path("run/scorers/ranker"))[-1]["step"] == 80

    write_sentences(FRAMES[:200])
    stamp = Path("run/scorers", scorer_training.DATA_FILE)
    before = stamp.read_text()
    assert meshlm(*flags, **SHORT | {"train_steps": 3}).status == 1
    assert stamp.read_text() == before and len(calls) == 82
    again = meshlm(*flags, "--allow_config_change", **SHORT | {"train_steps": 3})
    assert again.status == 0 and "the scorers are trained anew" in again.err
    assert stamp.read_text() != before and len(calls) == 82 + 80 + 1


def test_the_scorers_of_the_first_release_are_kept(meshlm):
    Path("old").mkdir()
    Path("old/attributes.json").write_text('["negative", "positive"]')
    finished = meshlm("scorers", *RUN, train_file="train.tsv", scorer_dir="old")
    assert finished.status == 0 and "kept as they are" in finished.err
    assert os.listdir("old") == ["attributes.json"]


def test_scorers_train_on_more_devices_than_they_have_rows(meshlm, monkeypatch):
    monkeypatch.setattr(scorer_training, "_ROWS", 4)
    sizes = ["batch_size = 4", "train_steps = 1", "num_layers = 1", "d_model = 16", "sequence_length = 32"]
    flags = [RUN[0], "--json", *(f"--scorer_param={each}" for each in sizes)]
    finished = meshlm("scorers", *flags, train_file="train.tsv", scorer_dir="new", **{"Problem.holdout": 0})
    assert [each["final_step"] for each in finished.json().values()] == [1, 1]
    assert "[spare=2, batch=4] on 8 of 8" in finished.err
