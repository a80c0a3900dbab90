"""Signals save the step that a run has reached, with no periodic checkpoint to fall back on."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from meshlm.training import CheckpointStore

ROOT = Path(__file__).parents[2]
FLAGS = [
    "--gin_file=gin/runs/quickstart.gin",
    f"--gin_file={ROOT / 'tests/tiny.gin'}",
    "--simulate_devices=1",
]
FLAGS += [f"--gin.{name}=1000000" for name in ("train_steps", "checkpoint_period", "eval_period")]
FLAGS += ["--gin.Problem.vocabulary=@Bytes()"]
MESHLM = [sys.executable, "-m", "meshlm"]
COMMANDS = {
    "train": ([*MESHLM, "train", "--model_dir=m"], "m"),
    "sweep": ([*MESHLM, "sweep", "--sweep_dir=s", "--grid=d_ff=[8]"], "s/d_ff=8/seed-0"),
    "launcher": (
        [
            sys.executable,
            ROOT / "scripts/launch_local.py",
            "--",
            "train",
            "--model_dir=m",
            "--gin.mesh_shape=batch:2",
        ],
        "m",
    ),
}


@contextlib.contextmanager
def at_step_20(command, folder, *flags):
    with subprocess.Popen(
        [*command, *FLAGS, *flags], cwd=folder, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert any(line.startswith("step 20/") for line in process.stderr)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("name", "number", "status"),
    [
        ("train", signal.SIGINT, 130),
        pytest.param("train", signal.SIGHUP, 75, marks=pytest.mark.slow),
        pytest.param("sweep", signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param("launcher", signal.SIGINT, 130, marks=pytest.mark.slow),
    ],
)
def test_a_signal_from_the_terminal_saves_even_with_no_one_left_to_read_the_output(
    name, number, status, tmp_path
):
    command, folder = COMMANDS[name]
    hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    with at_step_20(command, tmp_path, *["--gin.mesh_shape=batch:2"] * (name == "launcher")) as process:
        signal.signal(signal.SIGHUP, hang_up)
        process.stderr.close()
        os.killpg(process.pid, number)
        assert process.wait(120) == status
    [step] = CheckpointStore(tmp_path / folder / "checkpoints").steps()
    assert step >= 20


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import gin, sys, time\nfrom meshlm.training import Callback\n"
        "@gin.configurable\nclass Stuck(Callback):\n"
        "    def on_fit_end(self, loop):\n        print('stuck', file=sys.stderr)\n        time.sleep(600)\n"
    )
    flags = ["--module_import=stuck", "--gin.Experiment.callbacks=[@Stuck()]"]
    with at_step_20(COMMANDS["train"][0], tmp_path, *flags) as process:
        process.send_signal(signal.SIGINT)
        assert any(line.startswith("stuck") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130
