import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.pages import ROOT


@pytest.mark.slow
@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="would install: run it through scripts/test")
def test_the_quick_start_learns_and_samples(tmp_path):
    # With the compiler's own settings, which the other tests trade for quicker compiling.
    environment = {key: x for key, x in os.environ.items() if key not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
    result = subprocess.run(
        [ROOT / "scripts/quickstart"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Mesh [batch=2, model=2]" in result.stderr and "A sample, after the prompt" in result.stdout
    last = json.loads((tmp_path / "runs/quickstart/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["split"], last["step"]) == ("validation", 400)
    assert last["perplexity"] < 100  # Guessing among the 1,024 ids gives ten times that.
