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
    assert meshlm("train", folder, *flags, **files, validation_file=None, train_steps=0).status == 0
    found = meshlm("eval", folder, "--split=test", "--json", "--gin.Problem.evaluation_stride=6").json()
    assert (found["tokens"], found["stride"]) == (37, 6)

    model, total = library.load(tmp_path / "model"), 0
    for first in range(0, 25, 6):
        scores = next(model.score_tokens([""], [" ".join(words[first : first + 16])])).log_probabilities
        total += sum(scores[10 * (first > 0) : 16])
    assert found["loss"] == pytest.approx(-total / 37, abs=1e-5)
