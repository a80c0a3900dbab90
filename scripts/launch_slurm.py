#!/usr/bin/env python3
"""Submits a meshlm command to Slurm, one process a node, follows its logs and exits with its status."""

from __future__ import annotations

import argparse
import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

import _launching
from _launching import PREEMPTED, TERMINATED, Signals, UserError, at_least, say

_ENDED = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
]

_SCRIPT = """\
#!/bin/bash
# SIGTERM reaches this shell only when the job is to end. The warning of the time limit goes to the tasks.
trap 'ending=yes' TERM
ending=
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MESHLM_COORDINATOR=$first_node:$((20000 + SLURM_JOB_ID % 10000))

# Each attempt replaces the result of the one before, so that --json gives one value.
{srun} > {log_dir}/"$SLURM_JOB_ID.out"
status=$?

if [[ -z $ending ]] && ((status == {preempted} || status == {terminated})); then
  if ((${{SLURM_RESTART_COUNT:-0}} < {retries})); then
    echo "The run was preempted or is out of time. Requeueing it." >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The run is unfinished after {retries} retries. The same command resumes it." >&2
  fi
fi
exit $status
"""


def parse_flags() -> argparse.Namespace:
    parser = _launching.make_parser(__doc__, retries=10)
    add = parser.add_argument
    add("--nodes", type=at_least(1), default=1, metavar="N", help="default: %(default)s")
    add("--gpus_per_node", metavar="[TYPE:]N", help="the node's one process drives all of these")
    add("--cpus_per_node", type=at_least(1), default=8, metavar="N", help="default: %(default)s")
    add("--time", help="the time limit, after which the run is requeued, such as 12:00:00")
    add("--partition")
    add("--account")
    add("--job_name", default="meshlm", metavar="NAME", help="default: %(default)s")
    add(
        "--sbatch_flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="one more flag for sbatch, such as --sbatch_flag=--mem=64G; repeatable",
    )
    add(
        "--save_seconds",
        type=at_least(1),
        default=180,
        metavar="S",
        help="how long before the time limit the run is told to save (default: %(default)s)",
    )
    add("--log_dir", type=Path, default="runs/slurm", metavar="DIR", help="default: %(default)s")
    add("--detach", action="store_true", help="print the job's id and return at once")
    add("--poll_seconds", type=float, default=15, metavar="S", help="default: %(default)s")
    _launching.add_python(parser)
    arguments = _launching.parse(parser)
    arguments.log_dir = arguments.log_dir.expanduser()
    if {"%", "\\"} & set(str(arguments.log_dir)):
        parser.error("Slurm reads % and \\ in a log's path as a pattern. Choose another --log_dir.")
    return arguments


def resource_flags(arguments: argparse.Namespace) -> list[str]:
    """Flags for both sbatch and srun, since a step does not inherit all of them from its job."""
    flags = [f"--nodes={arguments.nodes}", f"--ntasks={arguments.nodes}", "--ntasks-per-node=1"]
    flags += [f"--cpus-per-task={arguments.cpus_per_node}", "--export=ALL"]
    if arguments.gpus_per_node:
        flags.append(f"--gpus-per-node={arguments.gpus_per_node}")
    return flags


def sbatch_command(arguments: argparse.Namespace) -> list[str]:
    optional = {name: getattr(arguments, name) for name in ("time", "partition", "account")}
    return [
        "sbatch",
        "--parsable",
        f"--job-name={arguments.job_name}",
        *resource_flags(arguments),
        *(f"--{name}={value}" for name, value in optional.items() if value),
        "--requeue" if arguments.retries else "--no-requeue",
        f"--signal=TERM@{arguments.save_seconds}",
        f"--output={arguments.log_dir / '%j.err'}",
        "--open-mode=append",
        *arguments.sbatch_flag,
    ]


def batch_script(arguments: argparse.Namespace) -> str:
    # The task is one word, because srun would take a lone ":" among the user's for its own separator.
    task = (
        f"exec {shlex.join(_launching.meshlm_command(arguments))} "
        '--coordinator_address="$MESHLM_COORDINATOR" --num_processes="$SLURM_NTASKS" '
        '--process_id="$SLURM_PROCID"'
    )
    # Whatever the cluster's defaults, one task's exit must not kill another that is still saving.
    srun = ["srun", *resource_flags(arguments), "--kill-on-bad-exit=0", "--wait=0", "bash", "-c", task]
    return _SCRIPT.format(
        srun=shlex.join(srun),
        log_dir=shlex.quote(str(arguments.log_dir)),
        preempted=PREEMPTED,
        terminated=TERMINATED,
        retries=arguments.retries,
    )


def call(command: list[str], script: str = "") -> subprocess.CompletedProcess[str]:
    # In a session of its own, so that Ctrl-C cannot lose the id of a job that is being submitted.
    return subprocess.run(command, input=script, capture_output=True, text=True, start_new_session=True)


@dataclasses.dataclass(frozen=True)
class Job:
    """sbatch names a cluster if it was given --clusters. On another one, the same id is another job."""

    id: str
    cluster: str

    def command(self, program: str, *words: str) -> list[str]:
        return [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *words]


def submit(arguments: argparse.Namespace, script: str) -> Job:
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH. Run this on a login node of the cluster.")
    arguments.log_dir.mkdir(parents=True, exist_ok=True)
    result = call(sbatch_command(arguments), script)
    sys.stderr.write(result.stderr)
    if result.returncode:
        raise UserError("sbatch refused the job, for the reason above. --dry_run shows what it was given.")
    number, _, cluster = result.stdout.strip().partition(";")
    return Job(number, cluster)


def look_up(job: Job) -> tuple[str, int]:
    """The job's state, and the status of its script. The state is UNKNOWN while Slurm does not answer."""
    result = call(job.command("scontrol", "show", "job", job.id))
    if "Invalid job id" in result.stderr:
        history = shlex.join(job.command("sacct", f"--jobs={job.id}"))
        raise UserError(f"Slurm no longer knows job {job.id}. See how it ended with: {history}")
    found = re.search(r"^\s+JobState=(\w+).*?\sExitCode=(\d+):(\d+)", result.stdout, re.MULTILINE | re.DOTALL)
    if not found:
        say(f"Cannot read the state of job {job.id}: {result.stderr.strip()}")
        return "UNKNOWN", 0
    return found[1], 128 + int(found[3]) if int(found[3]) else int(found[2])


def scancel(job: Job, *flags: str) -> None:
    result = call(job.command("scancel", *flags, job.id))
    if result.returncode:
        say(f"scancel failed: {result.stderr.strip()}")


class Log:
    """Copies what is added to a file."""

    def __init__(self, path: Path, destination: BinaryIO) -> None:
        self.path, self.destination, self.position = path, destination, 0

    def relay(self) -> None:
        if self.path.exists():
            # Opened each time, which makes a network file system look for changes.
            with self.path.open("rb") as file:
                file.seek(self.position)
                shutil.copyfileobj(file, self.destination)
                self.position = file.tell()
            self.destination.flush()


def follow(job: Job, arguments: argparse.Namespace, signals: Signals) -> int:
    log = Log(arguments.log_dir / f"{job.id}.err", sys.stderr.buffer)
    previous = None
    while True:
        state, status = look_up(job)
        number = signals.take()
        if number and state == "RUNNING" and len(signals.received) == 1:
            say(f"Passing {number.name} to job {job.id}. A second signal cancels it.")
            # A plain scancel would leave only the cluster's KillWait, 30 seconds by default, to save in.
            scancel(job, "--batch", "--signal=TERM")
            scancel(job, f"--signal={number.name.removeprefix('SIG')}")
        elif (number and state not in _ENDED) or (signals.received and state == "PENDING"):
            scancel(job)
        log.relay()
        if state != previous:
            say(f"Job {job.id} is {state}.")
        if state in _ENDED:
            break
        previous = state
        signals.sleep(arguments.poll_seconds)
    Log(arguments.log_dir / f"{job.id}.out", sys.stdout.buffer).relay()
    if state == "COMPLETED" or status:
        return status
    # A job that Slurm ended, perhaps before it began, can have a status of 0.
    return 128 + signals.received[0] if signals.received else 1


def main() -> int:
    arguments = parse_flags()
    script = batch_script(arguments)
    if arguments.dry_run:
        print(shlex.join(["mkdir", "-p", str(arguments.log_dir)]))
        end = "END_OF_JOB"
        while end in script:  # Or a line of the user's could end the text, and the next be run.
            end += "_"
        print(f"{shlex.join(sbatch_command(arguments))} <<'{end}'\n{script}{end}")
        return 0
    signals = Signals(hang_up=False)  # The job needs no launcher, so it outlives a lost login.
    job = submit(arguments, script)
    cancel = shlex.join(job.command("scancel", job.id))
    say(f"Submitted job {job.id}, which logs to {arguments.log_dir / job.id}.err. To cancel it: {cancel}")
    if arguments.detach:
        print(job.id)
        return 0
    return follow(job, arguments, signals)


if __name__ == "__main__":
    _launching.exit_with(main)
