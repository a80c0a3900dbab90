"""The part of launch_tpu.py that runs on each worker of a pod, under the image's own Python (3.8 or later).

It sits in a run's folder, beside job.json, requirements.lock and files/. gcloud repeats a command whose
connection drops, so each action is safe to repeat, and the run itself belongs to no connection.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

RUN = Path(__file__).resolve().parent
LATEST, FILES, TOOLS, ENVIRONMENT = (
    RUN.parent / name for name in ("latest", "files", "tools", "environment")
)
PYTHON = ENVIRONMENT / "bin" / "python"
JOB = json.loads((RUN / "job.json").read_text())


def mirrored(path: str) -> Path:
    """Where an absolute path of the launcher's machine is on this one."""
    return FILES / path.lstrip("/")


def is_running(run: Path) -> bool:
    """A run holds a lock while it lives. Unlike a process id, that cannot outlast a reboot."""
    if (run / "status").exists() or not (run / "lock").exists():
        return False
    with (run / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def refuse_if_busy() -> None:
    if is_running(LATEST):
        sys.exit("Another run is using this pod. Watch it with --follow, or end it with --stop.")


def install() -> None:
    refuse_if_busy()
    if (RUN / "files").exists():
        # Every run finds them in one place, since a saved config holds the absolute paths of its data.
        shutil.rmtree(FILES, ignore_errors=True)
        (RUN / "files").rename(FILES)
    mirrored(JOB["working_directory"]).mkdir(parents=True, exist_ok=True)
    # The images come with a Python that is too old for meshlm, and uv fetches a newer one.
    uv = TOOLS / "bin" / "uv"
    commands: list[list[str | Path]] = []
    if not uv.exists():
        commands.append(["pip", "install", "--quiet", "--target", TOOLS, "uv"])
    if not PYTHON.exists():
        commands.append([uv, "venv", "--quiet", "--python", "3.11", ENVIRONMENT])
    meshlm: list[str | Path] = [uv, "pip", "install", "--quiet", "--python", PYTHON]
    meshlm += ["--editable", mirrored(JOB["checkout"]), "jax[tpu]"]
    commands.append([*meshlm, "--constraint", RUN / "requirements.lock"])
    if JOB["packages"]:
        # Without the lock, which they may contradict. uv keeps each installed version that still fits.
        commands.append([*meshlm, *JOB["packages"]])
    for command in commands:
        if subprocess.run(command, cwd=mirrored(JOB["working_directory"])).returncode:
            sys.exit(f"This failed: {' '.join(map(str, command))}")


def start() -> None:
    if (RUN / "lock").exists():
        return
    refuse_if_busy()
    with (RUN / "lock").open("w") as lock, (RUN / "out").open("w") as out, (RUN / "err").open("w") as err:
        fcntl.flock(lock, fcntl.LOCK_EX)
        LATEST.unlink(missing_ok=True)
        LATEST.symlink_to(RUN.name)
        subprocess.Popen(
            [sys.executable, __file__, "supervise", str(lock.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def write(name: str, number: int) -> None:
    """Writes a file that is never seen empty."""
    (RUN / "partial").write_text(str(number))
    (RUN / "partial").replace(RUN / name)


def supervise(lock: str) -> None:
    # A shutdown signals every process. This one stays to record how meshlm ends.
    signal.signal(signal.SIGTERM, lambda *_: None)
    variables = {"PYTHONPATH": os.pathsep.join(str(mirrored(path)) for path in JOB["python_path"])}
    process = subprocess.Popen(
        [PYTHON, "-m", "meshlm", *JOB["command"]],
        cwd=mirrored(JOB["working_directory"]),
        env={**os.environ, **variables, **JOB["variables"]},
        pass_fds=[int(lock)],
    )
    write("pid", process.pid)
    code = process.wait()
    write("status", 128 - code if code < 0 else code)


def follow() -> None:
    """Copies the log to standard error until the run ends, then prints its status."""
    with (RUN / "err").open("rb") as log:
        running = True
        while running:
            running = is_running(RUN)
            shutil.copyfileobj(log, sys.stderr.buffer)
            sys.stderr.buffer.flush()
            time.sleep(0.2 if running else 0)
    status = (RUN / "status").read_text() if (RUN / "status").exists() else "lost"
    # One write, so that it does not mix with another worker's.
    sys.stdout.write(f"meshlm-status={status}\n")


def result() -> None:
    sys.stdout.buffer.write((RUN / "out").read_bytes())


def send(name: str) -> None:
    while is_running(RUN) and not (RUN / "pid").exists():
        time.sleep(0.1)
    if is_running(RUN):
        os.kill(int((RUN / "pid").read_text()), signal.Signals[name])


if __name__ == "__main__":
    actions: list[Callable[..., None]] = [install, start, supervise, follow, result, send]
    {action.__name__: action for action in actions}[sys.argv[1]](*sys.argv[2:])
