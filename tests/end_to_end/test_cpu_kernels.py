"""Both CPU paths as a user gets them: in a process of their own, with XLA's default options."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def command(tmp_path):
    (tmp_path / "text.txt").write_text("the gulls follow every boat home\n" * 200)

    def run(*arguments, **variables):
        environment = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
        words = [sys.executable, "-m", "meshlm", *arguments, "--json"]
        return subprocess.run(
            words, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    return run


@pytest.mark.slow
def test_a_model_from_the_native_kernels_predicts_the_same_without_a_compiler(command):
    macros = {"train_file": "text.txt", "train_steps": 60, "num_layers": 1, "mesh_shape": "batch:1"}
    flags = [f"--gin.{name}={value}" for name, value in macros.items()]
    trained = command("train", "--gin_file=gin/runs/quickstart.gin", "--model_dir=m", *flags)
    assert trained.returncode == 0, trained.stderr
    assert "The kernels are native." in trained.stderr

    predict = ["predict", "--model_dir=m", "--text=the gulls"]
    native, fallback = command(*predict), command(*predict, CXX="no-such-compiler")
    [first], [second] = (json.loads(each.stdout) for each in (native, fallback))
    assert first["output"] == second["output"] == " follow every boat home"
    assert first["log_probability"] == pytest.approx(second["log_probability"], abs=1e-4)
    [remark] = [line for line in fallback.stderr.splitlines() if "kernels" in line]
    assert remark.startswith("Warning: Using XLA's slower CPU kernels")

    forced = command(*predict, "--gin.cpu_kernels=native", CXX="no-such-compiler")
    assert forced.returncode != 0
    assert "Install a C++17 compiler" in forced.stderr and "Traceback" not in forced.stderr
