"""The native library: its builds, its threads and its memory."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshlm.kernels.choice import backend_for
from meshlm.kernels.cpu import library
from meshlm.kernels.product import Product
from meshlm.mesh import make_layout
from meshlm.optimizers import SGD
from meshlm.training import Optimization, TrainStep
from tests import tiny

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def python(*arguments, **variables):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | variables
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
@ON_LINUX
def test_results_are_the_same_bits_on_any_number_of_threads():
    runs = [python("tests.kernels.programs", "digest", PJRT_NPROC=count) for count in "125"]
    digests, threads = zip(*(run.stdout.split() for run in runs), strict=True)
    assert len(set(digests)) == 1
    assert len(set(threads)) == 3


@pytest.mark.slow
@ON_LINUX
def test_the_address_sanitizer_finds_only_the_overrun_that_was_planted():
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run = python(
        "tests.kernels.programs",
        "overrun",
        CXXFLAGS="-fsanitize=address -O1",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert run.stdout.strip().isdigit(), run.stderr
    assert "heap-buffer-overflow" in run.stderr
    assert "NormForward" in run.stderr


@pytest.mark.slow
@ON_X86
@pytest.mark.parametrize(
    "flags", [pytest.param("-march=x86-64-v2", marks=pytest.mark.exhaustive), "-mno-avx512f -mno-avxvnni"]
)
def test_builds_for_narrower_vectors_keep_the_contract(flags):
    run = python("pytest", "tests/kernels/test_contract.py", "-k", "native- and reference", CXXFLAGS=flags)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(("cpu_kernels", "count"), [("native", 8), ("xla", 0)])
def test_the_setting_forces_either_path(cpu_kernels, count):
    model, layout = tiny.language_model(num_layers=1), make_layout("batch:1", cpu_kernels=cpu_kernels)
    step = TrainStep(model, layout, Optimization(optimizer=SGD(), learning_rate=1.0), total_steps=1)
    text = step.trace(layout.place(tiny.packed_rows(2, 16))).lower().as_text()
    assert len(set(re.findall(r"@meshlm_(?!column_sums)\w+", text))) == count


def test_products_round_their_operands_only_when_asked_to():
    left, right = np.random.default_rng(0).normal(size=(2, 70, 70)).astype(np.float32)
    exact, rounded = (np.float64(left.astype(x)) @ np.float64(right.astype(x)) for x in ("f4", jnp.bfloat16))

    def computes(cpu_kernels):
        spec = Product(("m", "k"), ("k", "n"), ("m", "n"))
        found = backend_for("cpu", cpu_kernels).product(spec, left, right)(left, right, None)
        [name] = (x for x, y in {"exact": exact, "rounded": rounded}.items() if abs(found - y).max() < 1e-4)
        return name

    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
    is_faster = "avx512_bf16" in flags and "amx_bf16" not in flags
    assert (computes("auto"), computes("bfloat16")) == ("exact", "rounded" if is_faster else "exact")
    with jax.default_matmul_precision("highest"):
        assert computes("bfloat16") == "exact"


def test_with_no_home_the_library_is_built_in_the_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MESHLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_SOURCES", tmp_path / "sources")
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources/library.cc").write_text("int nothing;")
    assert library.build().parent == tmp_path / "cache/kernels"
