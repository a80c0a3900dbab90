import dataclasses
import gc
import importlib.metadata
import json
import logging
import os
import re
import sys
from pathlib import Path

import pytest

# Set before JAX, TensorFlow or TFDS load, so that none of them asks a cloud metadata address.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or `datasets` would report each file that a peer reads.
os.environ["WANDB_MODE"], os.environ["WANDB_ERROR_REPORTING"] = "offline", "false"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Tracing makes many objects, and each of its operations would record pytest's deep stack.
gc.set_threshold(100_000)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# Tests spend their time compiling tiny programs, which run fast enough unoptimized.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# The older code generator saves another third. A later XLA lacks it, and aborts on a flag that it lacks.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


# Whole files that start TensorFlow or other processes, or that compile many programs.
SLOW_FILES = re.compile(
    r"tests/(tasks/|end_to_end/|objectives/test_cycle|kernels/test_transformations|research/test_plan"
    r"|pretrained/test_reference_models|cli/test_(tuning|transfer|kept_work|verify|sweep)|launch/test_tpu"
    r"|released/test_folders|decoding/test_predictor|training/test_step.*twenty_losses)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that are not slow need no PyTorch, no model hub and no data sets."""
    for item in items:
        needs_more = {"transformers", "offered", "corpora"} & set(getattr(item, "fixturenames", ()))
        if needs_more or SLOW_FILES.match(item.nodeid):
            item.add_marker("slow")
        if item.get_closest_marker("exhaustive") and not os.environ.get("MESHLM_EXHAUSTIVE"):
            item.add_marker(pytest.mark.skip(reason="a further combination: set MESHLM_EXHAUSTIVE=1"))


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps the tests away from the user's own token and compilation caches."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["MESHLM_CACHE_DIR"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def corpora():
    """The folder of public data sets. Tests that need it skip without it, except in CI."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MESHLM_TEST_DATA", default))
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs the public data sets: set MESHLM_TEST_DATA to their folder")
    return folder


@pytest.fixture
def small_scorers(monkeypatch):
    """Shrinks the scorers that `train` makes."""
    from meshlm.run import scorer_training

    sizes = ["train_steps = 80", "num_layers = 1", "d_model = 16", "d_ff = 32", "learning_rate = 0.02"]
    sizes += ["sequence_length = 32", "mesh_shape = 'batch:1'"]
    train = scorer_training._train_models
    monkeypatch.setattr(scorer_training, "_train_models", lambda *x: train(*x[:-1], [*sizes, *x[-1]]))


@dataclasses.dataclass
class Finished:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def meshlm(capsys, monkeypatch):
    """Runs a command in this process, on its eight devices. Keywords become --gin.NAME=VALUE."""
    from meshlm.cli import main, process

    logger = logging.getLogger("meshlm")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)

    def run(*arguments, **macros):
        status = main([*map(str, arguments), *(f"--gin.{name}={value}" for name, value in macros.items())])
        return Finished(status, *capsys.readouterr())

    return run
