import dataclasses
import json
import logging

import numpy as np
import pytest

from meshlm.data import (
    Bytes,
    Example,
    Ids,
    ParallelFiles,
    PrefixSplit,
    Problem,
    SentencePiece,
    TsvFiles,
    Words,
    python_documentation,
    read_lines,
)
from meshlm.errors import UserError
from tests.data.unpacking import unpack


def texts(problem, split):
    return [example.targets[0] for example in problem.examples(split)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": "pack"}, "Did you mean 'packed'"),
        ({"sequence_length": 0}, "sequence_length must be above 0"),
        ({"holdout": 5}, "fraction"),
        ({"source": TsvFiles(), "rows": "stream"}, "plain text"),
        ({"source": TsvFiles(), "noise": PrefixSplit()}, "plain text"),
        ({"noise": PrefixSplit(), "rows": "stream"}, "without noise"),
        ({"task_prefix": "a: "}, "task_prefix applies to inputs"),
        ({"input_vocabulary": Bytes()}, "no inputs"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Problem(**settings)


def test_missing_and_empty_files_are_found_early(write, tmp_path):
    good = write("train.txt", ["text"])
    for settings, message in [
        ({}, "Set train_file"),
        ({"train_file": f"{tmp_path}/trian.txt"}, "train_file: no file matches .*Did you mean 'train.txt'"),
        ({"train_file": str(tmp_path)}, "is a folder"),
        ({"train_file": write("empty", "")}, "train_file: .*empty is empty"),
        ({"train_file": good, "validation_file": write("blank", "\n \n")}, "validation_file: .* is empty"),
        ({"train_file": "train.txt", "folder": "ptb"}, "Set data_dir"),
        ({"train_file": "train.txt", "data_dir": good}, "not a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            Problem(**settings).check_files()
    Problem(train_file=good, test_file="not needed yet").check_files()


def test_data_dir_is_the_folder_or_its_parent(write, tmp_path):
    write("data [1]/ptb/train.txt", ["inner"])
    for data_dir in ("data [1]", "data [1]/ptb"):
        problem = Problem(train_file="*.txt", data_dir=str(tmp_path / data_dir), folder="ptb")
        assert texts(problem, "train") == ["inner"]


def test_holdout_is_scattered_and_does_not_depend_on_files(write, caplog):
    lines = [str(number) for number in range(2, 202)]
    problem = Problem(vocabulary=Words(), train_file=write("all", lines), holdout=0.1)
    train, held = texts(problem, "train"), texts(problem, "validation")
    assert len(held) == 20 and sorted(train + held, key=int) == lines
    assert 5 <= sum(int(text) < 102 for text in held) <= 15
    parts = dataclasses.replace(problem, train_file=[write("a", lines[:33]), write("b", lines[33:])])
    assert texts(parts, "validation") == held
    with caplog.at_level(logging.INFO):
        validation = problem.dataset("validation", problem.build_vocabularies())
    assert "20 training examples (10%) are held out" in caplog.text
    assert validation.report().features["targets"].unknown_tokens == 20  # None leaked into the vocabulary.


def test_holdout_takes_the_end_of_a_stream_and_yields_to_a_file(write):
    problem = Problem(train_file=write("train", list("abcde")), holdout=0.4, rows="stream")
    assert (texts(problem, "train"), texts(problem, "validation")) == (list("abc"), list("de"))
    assert problem.has_split("validation") and not problem.has_split("test")
    assert texts(dataclasses.replace(problem, validation_file=write("valid", ["z"])), "train") == list(
        "abcde"
    )
    with pytest.raises(UserError, match="one example, so none can be held out"):
        texts(dataclasses.replace(problem, train_file=write("one", ["a"])), "train")


def test_examples_are_raw_and_numbered_as_in_batches(write):
    problem = Problem(
        source=TsvFiles(),
        vocabulary=Words(size=4),
        input_vocabulary=Bytes(),
        train_file=write("train", ["a\tx  rare", "", "b\tx"]),
        task_prefix="t ",
    )
    assert list(problem.examples("train")) == [Example("a", ("x  rare",)), Example("b", ("x",))]
    batches = problem.dataset("train", problem.build_vocabularies()).evaluation_batches(1)
    assert unpack(batches) == [(0, [118, 34, 99, 1], [3, 2, 1]), (1, [118, 34, 100, 1], [3, 1])]


def test_report(dataset):
    lines = ["a a <unk>\ta", "", "a b\ta b a a a", "\ta"]
    data = dataset(lines, source=TsvFiles(), vocabulary=Words(size=4), sequence_length=4, rows="padded")
    report = json.loads(json.dumps(dataclasses.asdict(data.report())))
    assert report["features"].pop("inputs") == {
        "tokens": 8,
        "length_percentiles": {"min": 1, "p50": 3, "p90": 4, "p99": 4, "max": 4},
        "empty_examples": 1,
        "truncated_examples": 0,
        "truncated_tokens": 0,
        "split_documents": 0,
        "unknown_tokens": 1,
        "literal_unknown_tokens": 1,
        "commonest_unknown": {"b": 1},
        "characters": 9,
        "unknown_characters": 1,
        "altered_examples": 0,
        "alteration": [],
    }
    assert (report["examples"], report["skipped_blank_lines"], report["rows"]) == (3, 1, 3)
    assert report["fill"] == {"inputs": 8 / 12, "targets": 8 / 12}
    assert data.warnings()[0] == "train: skipped 1 blank lines."
    assert dataset(["5", "", "6"]).warnings() == []


def test_a_source_that_breaks_the_protocol_is_told_how(dataset):
    class Careless:
        paired = False

        def read(self, path):
            yield Example(None, "5 6")

    with pytest.raises(UserError, match=r"Careless has paired = False, so it must yield Example\(None"):
        dataset(["5"], source=Careless(), vocabulary=Ids(10))


def test_the_sample_corpus_is_tidy_prose():
    lines = list(read_lines(python_documentation()))
    assert len(lines) == len(set(lines)) > 500
    assert all(line == " ".join(line.split()) and ">>>" not in line for line in lines)
    assert any(line.startswith("Assert statements are a convenient way") for line in lines)


@pytest.mark.parametrize(
    ("folder", "name", "size", "tokens"),
    [("ptb", "ptb.{}.txt", 10_001, 82_430), ("wikitext-2", "wiki.{}.tokens", 33_279, 245_569)],
)
def test_benchmarks_count_their_published_tokens(corpora, folder, name, size, tokens):
    files = {"train_file": name.format("train"), "test_file": name.format("test")}
    problem = Problem(vocabulary=Words(), data_dir=str(corpora), folder=folder, **files)
    vocabularies = problem.build_vocabularies()
    assert vocabularies.targets.size == size
    for kind in ("stream", "packed"):
        data = dataclasses.replace(problem, rows=kind).dataset("test", vocabularies)
        assert sum(np.count_nonzero(b["targets_segmentation"]) for b in data.evaluation_batches(7)) == tokens
    assert data.warnings() == []


def test_multi30k_fills_its_rows(corpora):
    problem = Problem(
        source=ParallelFiles(input_suffix=".en", target_suffix=".de"),
        vocabulary=SentencePiece(),
        train_file=str(corpora / "multi30k" / "train"),
        sequence_length=64,
    )
    data = problem.dataset("train", problem.build_vocabularies())
    examples = np.concatenate([batch["targets_example"] for batch in data.training_batches(32, 0).epoch(0)])
    assert np.unique(examples).tolist() == list(range(-1, 29_000))
    assert np.mean(examples >= 0) > 0.93
    assert data.report().fill["targets"] == pytest.approx(np.mean(examples >= 0), abs=0.005)
