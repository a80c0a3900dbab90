"""The lm-evaluation-harness on meshlm's models, against its own transformers back end."""

import json
import os
import random
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.peers import lm_harness as peer
from benchmarks.workloads.lm_harness import write_task, write_tasks
from tests.end_to_end import test_hosts as hosts
from tests.pretrained.conftest import offered, transformers  # noqa: F401

pytestmark = pytest.mark.slow

TINY = f"--gin_file={Path(__file__).parents[1] / 'tiny.gin'}"
TEXT = ["train", "--gin_file=gin/runs/quickstart.gin", TINY, "--gin.train_file=text.txt"]
WORDS = ["the", "a", "dog", "cat", "runs", "sleeps", "was", "very", "what", "."]
OWN = "word,choice,whole,write"
PAIR = {"doc_to_text": "{{context}}", "doc_to_target": "{{target}}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The working folder, with training text and, in `tasks`, a task of each type."""
    try:
        import datasets
        import lm_eval  # noqa: F401
    except ImportError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the extra `harness`")
    path, generator = tmp_path_factory.mktemp("harness"), random.Random(0)

    def text(most, least=1):
        first = generator.randrange(len(WORDS))
        return " ".join(WORDS[(first + i) % len(WORDS)] for i in range(generator.randint(least, most)))

    (path / "text.txt").write_text("".join(f"{text(12)}\n" for _ in range(400)))
    (path / "pairs.tsv").write_text("".join(f"{text(6)}\t{text(6)}\n" for _ in range(100)))
    (tasks := path / "tasks").mkdir()
    pairs = [text(25, 2).rpartition(" ") for _ in range(20)]
    # The space is on either side of the boundary, and some contexts are empty or longer than a row.
    words = [
        {"context": a + " " * (n % 2), "target": " " * (1 - n % 2) + b} for n, (a, _, b) in enumerate(pairs)
    ]
    write_task(
        tasks, "word", [*words, {"context": "", "target": "a cat"}], output_type="loglikelihood", **PAIR
    )
    questions = [
        {"context": text(20), "choices": [text(3) + " a" for _ in range(3)], "target": 1} for _ in range(12)
    ]
    choice = {"doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": "target"}
    write_task(tasks, "choice", questions, output_type="multiple_choice", **choice)
    texts = [{"context": "", "target": text(size, size)} for size in (3, 16, 17, 70)]
    write_task(tasks, "whole", texts, output_type="loglikelihood_rolling", **PAIR)
    # In the peer, an export's max_new_tokens overrides the task's limit, so the two are equal here.
    ends = {"until": ["was very", "."], "max_gen_toks": 8}
    write_task(tasks, "write", words[:10], output_type="generate_until", generation_kwargs=ends, **PAIR)
    group = {"group": "both", "task": ["word", "choice"], "aggregate_metric_list": [{"metric": "acc"}]}
    (path / "group.yaml").write_text(json.dumps(group))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", path / "datasets")
        yield path


@pytest.fixture
def trained(folder, meshlm):
    """A small language model that ran two tasks at each of its validations."""
    if not (folder / "lm").exists():
        macros = {"train_steps": 60, "eval_period": 30, "learning_rate": 0.03, "Problem.holdout": 0.05}
        macros |= {"Evaluation.tasks": ["word", "choice"], "Evaluation.task_path": "tasks"}
        meshlm(
            *TEXT, "--model_dir=lm", "--json", **macros, **{"Checkpoints.best_metric": "word/perplexity"}
        ).json()
    return folder / "lm"


def saved(model_dir, task, result):
    name = "-".join(["step", str(result["step"]), *filter(None, [result.get("results")])])
    folder = Path(model_dir) / "evaluations/tasks" / task
    path = folder / f"{name}.jsonl"
    return hosts.records(path if path.exists() else folder / f"step-{result['step']}.jsonl")


def assert_equal(model_dir, ours, theirs):
    """Each response and each metric."""
    for task, samples in theirs["samples"].items():
        for row, sample in zip(saved(model_dir, task, ours), samples, strict=True):
            if isinstance(row["responses"][0][0], str):
                assert row["responses"] == sample["resps"]
            else:
                np.testing.assert_allclose(row["responses"], sample["resps"], atol=1e-3, rtol=1e-5)
        metrics = {key[:-5]: x for key, x in theirs["results"][task].items() if "," in key and x != "N/A"}
        assert metrics and {key: ours[f"{task}/{key}"] for key in metrics} == pytest.approx(metrics, rel=1e-3)


@pytest.mark.usefixtures("transformers")
def test_gpt2_equals_the_transformers_back_end(folder, meshlm, corpora, request):
    name = request.getfixturevalue("offered")("distilbert/distilgpt2")
    (path := folder / "lambada").mkdir()
    tasks = list(write_tasks(corpora / "lambada/lambada_test.jsonl", path, 40))
    meshlm("import", name, "--model_dir=gpt2", "--json", mesh_shape="batch:1", sequence_length=80).json()
    ours = meshlm(
        "eval", "--model_dir=gpt2", f"--tasks={','.join(tasks)}", f"--task_path={path}", "--json"
    ).json()
    assert 0 < ours["last_word/truncated_inputs"] < 40 and ours["last_word/acc"] > 0
    assert_equal("gpt2", ours, peer.evaluate(name, tasks, str(path), max_length=80, batch_size=4))


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize("shots", [0, 1])
def test_a_model_with_a_start_token_equals_its_export(trained, meshlm, shots):
    if not os.path.exists("exported"):
        meshlm("export", "--model_dir=lm", "--export_dir=exported", "--json").json()
    tasks = "choice" if shots else OWN
    ours = meshlm("eval", "--model_dir=lm", f"--tasks={tasks}", f"--num_fewshot={shots}", "--json").json()
    # With its cache, the peer misplaces logits when two requests split the same text differently.
    options = {"max_length": 16, "num_fewshot": shots, "logits_cache": False}
    theirs = peer.evaluate("exported", tasks.split(","), "tasks", **options)
    assert_equal("lm", ours, theirs)
    if not shots:
        assert 0 < ours["word/truncated_inputs"] < 21 and ours["word/acc"] > 0
        lengths = {len(row["responses"][0][0].split()) for row in saved("lm", "write", ours)}
        assert len(lengths) > 2  # Stop strings end some sooner than others.


@pytest.mark.usefixtures("transformers")
def test_an_encoder_decoder_equals_its_export(folder, meshlm):
    files = ["--gin_file=gin/models/t5_1_0_small.gin", "--gin_file=gin/problems/tsv.gin", TINY]
    meshlm("train", *files, "--model_dir=t5", "--json", train_file="pairs.tsv", train_steps=2).json()
    meshlm("export", "--model_dir=t5", "--export_dir=exported_t5", "--json").json()
    ours = meshlm("eval", "--model_dir=t5", f"--tasks={OWN}", "--task_path=tasks", "--json").json()
    assert_equal(
        "t5", ours, peer.evaluate("exported_t5", ["word", "choice", "whole"], "tasks", max_length=16)
    )
    assert ours["write/documents"] == 10


def test_tasks_in_training_are_logged_choose_the_best_and_reach_compare(trained, meshlm):
    logged = {x["step"]: x for x in hosts.records(trained / "metrics.jsonl") if x["split"] == "validation"}
    best = min(logged, key=lambda step: logged[step]["word/perplexity"])
    later = meshlm("eval", "--model_dir=lm", "--tasks=word,choice,whole", "--json").json()
    assert sorted(logged) == [30, 60] and later["step"] == best
    for name in ("word/perplexity", "word/acc", "choice/acc_norm"):
        assert logged[best][name] == pytest.approx(later[name])

    # Another vocabulary, and tasks only afterwards.
    meshlm(*TEXT, "--model_dir=bytes", "--json", **{"Problem.vocabulary": "@Bytes()"}).json()
    other = meshlm("eval", "--model_dir=bytes", "--tasks=word,whole", "--task_path=tasks", "--json").json()
    meshlm("eval", "--model_dir=bytes", "--tasks=choice", "--task_path=tasks", "--limit=5", "--json").json()
    found = meshlm("compare", "lm", "bytes", "--json").json()
    measures = found["variants"][1]["metrics"]
    for name in ("word/perplexity", "word/acc", "whole/word_perplexity", "whole/bits_per_byte"):
        low, high = measures[name]["interval"]
        assert low < measures[name]["difference"] == pytest.approx(other[name] - later[name])
        assert measures[name]["difference"] < high
    assert measures["choice/acc"]["difference"] is None and "different documents" in str(found["warnings"])
    assert not any(name.endswith(("documents", "stderr", "inputs")) for name in found["metrics"])


def test_a_group_has_its_own_metric_and_no_connection_is_opened(trained, meshlm, monkeypatch):
    import datasets

    shutil.copytree("tasks", "with_group")
    shutil.copy("group.yaml", "with_group")
    asked = []
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.load, "get_session", lambda: asked.append("session"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: asked.append(address))
    found = meshlm("eval", "--model_dir=lm", "--tasks=both", "--task_path=with_group", "--json").json()
    assert found["both/acc"] == pytest.approx((21 * found["word/acc"] + 12 * found["choice/acc"]) / 33)
    assert found["both/acc"] == pytest.approx(np.mean([x["both/acc"] for x in saved("lm", "both", found)]))
    assert not asked


def test_two_hosts_give_the_responses_of_one_device(trained, folder, meshlm):
    for name in ("one", "two"):
        shutil.copytree(trained, name, ignore=shutil.ignore_patterns("evaluations"))
    one = meshlm("eval", "--model_dir=one", f"--tasks={OWN}", "--json").json()
    layout = {"mesh_shape": "batch:2,model:2", "parameter_layout_rules": "d_model:batch"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder / "datasets"))
        two = hosts.run(folder, 2, ["eval", "--model_dir=two", f"--tasks={OWN}"], **layout)
    assert two == pytest.approx(one, rel=1e-4)
    assert saved("two", "write", two) == saved("one", "write", one)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({}, ["--task_path=nowhere"], "nowhere is not a folder"),
        ({}, ["--split=test"], "Drop --split"),
        ({}, ["--limit=0"], "--limit must be above 0"),
        ({"doc_to_text": "{{misspelt}}"}, [], "Cannot load bad (UndefinedError: 'misspelt' is undefined)"),
        ({"dataset_kwargs": {"data_files": "gone.jsonl"}}, [], "gone.jsonl"),
        ({"unsafe_code": True}, [], "runs code that the model writes"),
        ({"generation_kwargs": {"until": ["."], "min_p": 0.1}}, [], "cannot decode with min_p"),
        ("task: bad\n  oops: [", [], "bad.yaml, line 2 is not valid YAML"),
    ],
)
def test_mistakes_get_a_short_message(trained, meshlm, tmp_path, settings, flags, message):
    if isinstance(settings, str):
        (tmp_path / "bad.yaml").write_text(settings)
    else:
        write_task(tmp_path, "bad", [{"context": "a", "target": " dog"}], **PAIR | settings)
    found = meshlm("eval", "--model_dir=lm", "--tasks=bad", f"--task_path={tmp_path}", *flags)
    assert found.status == 1 and message in found.err.splitlines()[-1]


def test_a_missing_extra_is_named(trained, meshlm, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "meshlm[harness]" in meshlm("eval", "--model_dir=lm", "--tasks=word").err


def test_settings_for_tasks_that_would_not_run_are_refused(folder, meshlm):
    unnamed = meshlm(*TEXT, "--model_dir=no", **{"Evaluation.task_limit": 5})
    unvalidated = meshlm(*TEXT, "--model_dir=no", **{"Evaluation.tasks": ["word"], "Problem.holdout": 0})
    assert "names no task" in unnamed.err and "run at each validation" in unvalidated.err
    assert not (folder / "no").exists()
