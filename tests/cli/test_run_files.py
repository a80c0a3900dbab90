"""The shipped gin files, shrunk, on the data that they are for."""

import json
import random
from pathlib import Path

import pytest
import sacrebleu

ROOT = Path(__file__).parents[2]
TINY = f"--gin_file={ROOT / 'tests/tiny.gin'}"


@pytest.mark.parametrize(
    "path",
    [path.relative_to(ROOT) for path in sorted(ROOT.glob("gin/*/*.gin")) if path.name != "sizes.gin"],
    ids=str,
)
def test_every_shipped_file_is_a_valid_part_of_a_run(meshlm, path):
    fine_tunes = "\ninit_checkpoint =" in (ROOT / path).read_text()
    has_model = path.parent.name in ("runs", "models") and not fine_tunes
    model = [] if has_model else ["--gin_file=gin/models/lm.gin", "--gin.init_checkpoint=None"]
    rows = meshlm("config", "--json", *model, f"--gin_file={path}").json()
    assert any(row["origin"].startswith(str(path)) for row in rows)


@pytest.mark.parametrize(("name", "folder", "tokens"), [("ptb", "ptb", 82_430), ("wikitext2", "", 245_569)])
def test_the_test_split_is_counted_as_the_literature_counts_it(
    meshlm, corpora, tmp_path, name, folder, tokens
):
    flags = [
        f"--gin_file=gin/runs/{name}.gin",
        TINY,
        f"--gin.data_dir={corpora / folder}",
        "--gin.validation_file=None",
        "--gin.Words.size=3000",
    ]
    assert meshlm("train", f"--model_dir={tmp_path}", *flags, train_steps=0, batch_size=32).status == 0
    assert meshlm("eval", f"--model_dir={tmp_path}", "--split=test", "--json").json()["tokens"] == tokens


def test_every_row_of_the_benchmark_is_full(meshlm, corpora):
    report = meshlm("data", "--gin_file=gin/runs/benchmark_lm.gin", "--json", data_dir=corpora).json()
    assert report["train"]["rows"] == -(-929_589 // 256)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["@Bitransformer", "@Unitransformer"])
def test_translation_is_learned_and_scored_on_a_mesh(meshlm, tmp_path, model):
    generator, words = random.Random(0), {"one": "eins", "two": "zwei", "three": "drei", "four": "vier"}
    for stem, count in [("train", 400), ("val", 10), ("test_2016_flickr", 10)]:
        sentences = [generator.choices(list(words), k=4) for _ in range(count)]
        (tmp_path / f"{stem}.en").write_text("".join(" ".join(each) + "\n" for each in sentences))
        (tmp_path / f"{stem}.de").write_text(
            "".join(" ".join(map(words.get, each)) + "\n" for each in sentences)
        )
    folder = f"--model_dir={tmp_path / 'model'}"
    macros = {
        "Experiment.model": model,
        "Problem.vocabulary": "@Words()",
        "mesh_shape": "batch:2",
        "d_model": 32,
    }
    macros |= {
        "train_steps": 250,
        "log_period": 250,
        "learning_rate": 0.02,
        "dropout_rate": 0,
        "sequence_length": 10,
    }
    macros |= {f"{model[1:]}.dtype": "float32"}
    assert (
        meshlm(
            "train", folder, "--gin_file=gin/runs/wmt16_ende.gin", TINY, data_dir=tmp_path, **macros
        ).status
        == 0
    )
    assert (tmp_path / "model/evaluations/validation-250.jsonl").exists()
    result = meshlm("eval", folder, "--split=test", "--checkpoint=best", "--json").json()
    lines = (tmp_path / "model/evaluations/test-250.jsonl").read_text().splitlines()
    references = (tmp_path / "test_2016_flickr.de").read_text().splitlines()
    assert (
        result["bleu"]
        == sacrebleu.corpus_bleu([json.loads(line)["output"] for line in lines], [references]).score
    )
    assert result["bleu"] > 70 and "nrefs:1" in result["bleu_signature"]


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_on_another_task(meshlm, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"line {n} has a few plain words in it\n" for n in range(100)))
    (tmp_path / "pairs.tsv").write_text("".join(f"line {n}\tplain words\n" for n in range(40)))
    first, second = (f"--model_dir={tmp_path / name}" for name in ("first", "second"))
    pretraining = ["--gin_file=gin/runs/span_corruption.gin", TINY, "--gin.Problem.input_length=32"]
    assert meshlm("train", first, *pretraining, train_file=tmp_path / "text.txt").status == 0

    macros = {
        "init_checkpoint": tmp_path / "first",
        "train_file": tmp_path / "pairs.tsv",
        "validation_file": tmp_path / "pairs.tsv",
    }
    tuning = [
        "--gin_file=gin/runs/finetune_tsv.gin",
        "--gin.train_steps=2",
        "--gin.sequence_length=16",
        "--gin.max_decode_length=2",
        "--gin.mesh_shape=batch:1",
    ]
    assert "conflicts with init_checkpoint" in meshlm("train", second, *tuning, **macros, num_layers=3).err
    result = meshlm("train", second, *tuning, "--json", **macros).json()
    assert (result["start_step"], result["final_step"]) == (0, 2) and "bleu" in result["validation"]
    values = {row["key"]: row["value"] for row in meshlm("config", second, "--json").json()}
    assert (values["d_model"], values["Problem.noise"], values["Optimization.optimizer"]) == (
        "16",
        "None",
        "@AdamW()",
    )
    (tmp_path / "first").rename(tmp_path / "gone")
    assert meshlm("train", second, *tuning, "--json", **macros).json()["start_step"] == 2


@pytest.mark.parametrize(
    ("first", "second"), [("t5_1_1_small", "t5_1_0_small"), ("transformer", "t5_1_0_small"), ("gpt2", "lm")]
)
def test_a_model_file_replaces_an_earlier_one_whole(meshlm, first, second):
    def values(*names):
        return meshlm("config", "--json", *(f"--gin_file=gin/models/{name}.gin" for name in names)).json()

    assert values(first, second) == values(second)
