"""What is left after a kill, Ctrl-C or a disk that takes no more, and that the same command goes on."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
KILLS = int(os.environ.get("MESHLM_KILLS", 3))
MACROS = {"train_steps": 12, "log_period": 1, "eval_period": 5, "checkpoint_period": 2, "keep_checkpoints": 1}
MACROS |= {"dropout_rate": 0.1, "Problem.input_length": 16, "SentencePiece.size": 300}


class Runs:
    """One command, in folders of their own. Each has a new token cache, and all share compiled programs."""

    def __init__(self, folder):
        self.folder = folder
        lines = (f"line {n} has{' more' * (n % 7)} words\n" for n in range(2000))
        (folder / "text.txt").write_text("".join(lines))

    def start(self, name, *, through=(), **options):
        command = [*through, sys.executable, "-m", "meshlm", "train", "--json", "--gin.train_file=text.txt"]
        command += ["--gin_file=gin/runs/span_corruption.gin", f"--gin_file={ROOT / 'tests/tiny.gin'}"]
        command += [f"--model_dir={name}", *(f"--gin.{key}={x}" for key, x in MACROS.items())]
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": "1",
            "MESHLM_CACHE_DIR": str(self.folder / f"{name}-cache"),
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes, **options)

    def finish(self, name):
        """The step that it started from, and every metric, weight checksum and checkpoint at the end."""
        with self.start(name) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors
        return json.loads(output)["start_step"], self.results(name)

    def results(self, name):
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        metrics = [{key: x for key, x in line.items() if "second" not in key} for line in lines]
        checkpoints = self.folder / name / "checkpoints"
        return (
            metrics,
            json.loads((checkpoints / "12/record/metadata").read_text()),
            set(os.listdir(checkpoints)),
            (self.folder / name / "evaluations/validation-12.jsonl").read_text(),
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("accidents"))
    _, runs.expected = runs.finish("first")
    with runs.start("timed") as process:
        runs.moments = [time.monotonic() for _ in process.stderr] + [time.monotonic()]
    return runs


def at_any_moment(runs, name, process, generator):
    """The moments follow the run's messages, so that each of its phases gets some."""
    message = generator.randrange(len(runs.moments) - 2)
    for _ in range(message + 1):
        assert process.stderr.readline()
    time.sleep(generator.uniform(0, min(1, runs.moments[message + 1] - runs.moments[message])))


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, f"{pattern} never appeared"
        time.sleep(0.001)


def while_building_the_cache(runs, name, process, generator):
    wait_for(
        process, runs.folder / f"{name}-cache", generator.choice(["vocabularies/*/", *["tokens/*/*"] * 2])
    )
    time.sleep(generator.uniform(0, 0.01))


def while_saving(runs, name, process, generator):
    wait_for(process, runs.folder / name, f"checkpoints/{generator.randrange(2, 13, 2)}*")
    time.sleep(generator.uniform(0, 0.1))


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment_changes_no_result(runs, seed):
    wait = (while_saving, while_building_the_cache, at_any_moment)[seed % 3]
    with runs.start(name := f"killed-{seed}") as process:
        wait(runs, name, process, random.Random(seed))
        process.kill()
    left = [path.name for path in runs.folder.glob(f"{name}/checkpoints/*")]
    entries = runs.folder.glob(f"{name}-cache/*/*/")
    print("Left:", left, [each.parent.name for each in entries if not (each / "manifest.json").exists()])
    assert process.returncode == -signal.SIGKILL
    assert runs.finish(name)[1] == runs.expected


def stopped(process):
    """Its status and its error."""
    with process:
        errors = process.communicate()[1]
    assert "Traceback" not in errors
    return process.returncode, errors.splitlines()[-1]


def test_ctrl_c_and_then_a_disk_that_takes_no_more_lose_nothing(runs):
    process = runs.start("full")
    assert any(line.startswith("step 5/") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert json.loads(process.communicate()[0])["final_step"] >= 5 and process.returncode == 130

    # A limit on the size of files stands in for the disk. Only the arrays of a checkpoint are above it.
    process = runs.start("full", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2))
    status, message = stopped(process)
    assert status == 1 and "cannot be saved" in message and "File too large" in message
    step, results = runs.finish("full")
    assert step >= 2 and results == runs.expected


def test_a_read_only_folder_is_evaluated_and_not_trained(runs):
    folder = shutil.copytree(runs.folder / "first", runs.folder / "theirs")
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    # Root may write anywhere until it gives that right up.
    through = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    status, message = stopped(runs.start("theirs", through=through))
    assert status == 1 and "Permission denied" in message and "use a copy" in message

    command = [*through, sys.executable, "-m", "meshlm", "eval", f"--model_dir={folder}", "--json"]
    evaluated = subprocess.run(command, capture_output=True, text=True)
    assert "cannot be saved" in evaluated.stderr
    assert json.loads(evaluated.stdout)["loss"] == pytest.approx(runs.expected[0][-1]["loss"])
    assert runs.results("theirs") == runs.expected


def test_a_killed_predict_leaves_no_output_and_keeps_an_older_one(runs):
    (runs.folder / "many.txt").write_text("line 1 has words\n" * 100_000)
    (runs.folder / "out.txt").write_text("older\n")
    command = [sys.executable, "-m", "meshlm", "predict", "--model_dir=first", "--input_file=many.txt"]
    with subprocess.Popen([*command, "--output_file=out.txt"], cwd=runs.folder) as process:
        while not any(path.stat().st_size for path in runs.folder.glob(".out.txt.*.partial")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert (runs.folder / "out.txt").read_text() == "older\n"
