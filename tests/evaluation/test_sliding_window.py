import pytest

import meshlm as library
from tests.cli.conftest import TINY


@pytest.mark.slow
def test_each_token_is_scored_once_after_as_much_of_a_row_as_the_stride_leaves(meshlm, tmp_path):
    words = [f"w{n * n % 11}" for n in range(36)]
    (tmp_path / "text.txt").write_text(" ".join(words))
    files = {f"{split}_file": tmp_path / "text.txt" for split in ("train", "test")}
    flags = ["--gin_file=gin/runs/ptb.gin", f"--gin_file={TINY}", "--gin.cpu_kernels=auto"]
    folder = f"--model_dir={tmp_path / 'model'}"
    macros = {"validation_file": None, "train_steps": 0, "Problem.evaluation_stride": 6}
    assert meshlm("train", folder, *flags, **files, **macros).status == 0
    found = meshlm("eval", folder, "--split=test", "--json").json()
    assert (found["tokens"], found["stride"]) == (37, 6)

    model, total = library.load(tmp_path / "model"), 0
    for first in range(0, 25, 6):
        scores = next(model.score_tokens([""], [" ".join(words[first : first + 16])])).log_probabilities
        total += sum(scores[10 * (first > 0) : 16])
    assert found["loss"] == pytest.approx(-total / 37, abs=1e-5)

    other, macros["Problem.evaluation_stride"] = f"--model_dir={tmp_path / 'other'}", None
    assert meshlm("train", other, *flags, **files, **macros).status == 0
    assert meshlm("eval", other, "--split=test").status == 0
    compared = meshlm("compare", tmp_path / "model", tmp_path / "other", "--split=test", "--json").json()
    assert any("strides, and are not compared" in each for each in compared["warnings"])
