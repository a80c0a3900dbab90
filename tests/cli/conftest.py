import json
from pathlib import Path

import pytest

# The tests run or import these themselves.
collect_ignore = ["broken_layers.py", "stand_in_launcher.py"]

TINY = Path(__file__).parents[1] / "tiny.gin"


@pytest.fixture
def train_tiny(meshlm, tmp_path, monkeypatch):
    """Trains a tiny model of words in an empty working directory, on `text.txt` unless told otherwise."""
    monkeypatch.chdir(tmp_path)
    lines = [
        f"the {a} {b} {c}"
        for a in ("red", "old", "wet")
        for b in ("fox", "dog", "hen")
        for c in ("runs", "sits")
    ]
    Path("text.txt").write_text("\n".join(lines))
    Path("other.txt").write_text("runs the fox\nsits red dog the\nhen hen old")

    def train(folder, *flags, files=("gin/runs/quickstart.gin",), **macros):
        macros = {"train_file": "text.txt", "Problem.vocabulary": "@Words()"} | macros
        gin_files = [f"--gin_file={each}" for each in (*files, TINY)]
        return meshlm("train", f"--model_dir={folder}", *gin_files, "--json", *flags, **macros)

    return train


@pytest.fixture
def score(meshlm):
    """The records that `meshlm score` writes for pairs of texts."""

    def run(folder, pairs, *flags, **macros):
        for name, texts in zip(("in.txt", "out.txt"), zip(*pairs, strict=True), strict=True):
            Path(name).write_text("".join(f"{each}\n" for each in texts))
        files = ["--input_file=in.txt", "--target_file=out.txt", "--output_file=scores.jsonl"]
        run.summary = meshlm("score", f"--model_dir={folder}", *files, "--json", *flags, **macros).json()
        return [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]

    return run
