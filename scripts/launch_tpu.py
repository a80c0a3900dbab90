#!/usr/bin/env python3
"""Runs a meshlm command on a Cloud TPU pod slice, follows its logs and exits with its status.

It creates the pod if there is none, installs this checkout, resumes after a preemption, and deletes the pod
if it made it.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import secrets
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import _launching
from _launching import PREEMPTED, TERMINATED, Signals, UserError, say
from _pod import Commands, GcloudError, Pod, Stopped
from _pod_files import CHECKOUT, Bundle

_RUNTIMES = {
    **dict.fromkeys(("v2", "v3", "v4"), "tpu-ubuntu2204-base"),
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_FOLDER = "meshlm-runs"  # In each worker's home folder.
_RECONNECTIONS, _SECONDS_OF_A_GOOD_CONNECTION = 10, 900


class OutOfReach(UserError):
    """A run may be going on or have a result, so its pod must stay."""


def parse_flags() -> argparse.Namespace:
    parser = _launching.make_parser(__doc__, retries=10)
    add = parser.add_argument

    def add_list(flag: str, metavar: str, help: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    add("--name", help="the pod to use or create (default: a new name)")
    add("--zone", required=True)
    add("--project", help="default: gcloud's")
    add("--accelerator_type", metavar="TYPE", help="such as v5litepod-16; needed to create a pod")
    add("--runtime_version", metavar="IMAGE", help="default: the usual one for the accelerator")
    add("--queued", action="store_true", help="wait in the queue for capacity")
    add("--spot", action="store_true", help="use cheaper capacity that can be preempted")
    add_list("--create_flag", "FLAG", "one more flag for gcloud's create, such as --create_flag=--reserved")
    add("--internal_ip", action="store_true", help="reach the workers at their internal addresses")
    add_list("--upload", "PATH", "one more file or folder to copy to each worker")
    add_list("--shared_dir", "DIR", "a lasting folder that all workers mount")
    add_list("--pip_install", "PACKAGE", "one more package to install")
    add_list("--env", "NAME=VALUE", "an environment variable for meshlm")
    add("--keep", action="store_true", help="keep the pod afterwards")
    add("--poll_seconds", type=float, default=30, metavar="S", help="default: %(default)s")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--detach", action="store_true", help="return once the run has started: no retries, no deletion")
    mode("--follow", action="store_true", help="with no command: follow the pod's latest run")
    mode("--stop", action="store_true", help="with no command: make that run save and exit")
    mode("--delete", action="store_true", help="with no command: delete the pod")

    arguments = _launching.parse(parser, needs_command=False)
    if bool(arguments.command) == (arguments.follow or arguments.stop or arguments.delete):
        parser.error("give either a meshlm command, such as train, or one of --follow, --stop and --delete.")
    if not arguments.name and not (arguments.command and arguments.accelerator_type):
        parser.error("name a pod with --name, or run a command on a new one with --accelerator_type.")
    if not all(re.match(r"\w+=", each) for each in arguments.env):
        parser.error("--env takes NAME=VALUE.")
    if not all(map(os.path.isabs, arguments.shared_dir)):
        parser.error("--shared_dir takes the absolute path at which the workers mount it.")
    if arguments.accelerator_type and not arguments.runtime_version:
        arguments.runtime_version = _RUNTIMES.get(arguments.accelerator_type.partition("-")[0])
        if not arguments.runtime_version:
            parser.error(
                f"--accelerator_type starts with one of {', '.join(_RUNTIMES)}, or needs a --runtime_version."
            )
    return arguments


def on_workers(commands: Commands, run: str, action: str) -> list[str]:
    """The command for an action of _pod_worker.py."""
    script = f"python3 {_FOLDER}/{run}/worker.py {action}"
    if action == "follow":
        # A worker that has been replaced has an empty disk.
        script = f"if [ -f {_FOLDER}/{run}/err ]; then {script}; else echo meshlm-status=lost; fi"
    return commands.ssh(script)


def set_up(commands: Commands, run: str, archive: Path) -> list[list[str]]:
    copy, folder = f"{_FOLDER}-{run}.tar.gz", f"{_FOLDER}/{run}"
    unpack = f"mkdir -p {folder} && tar -xmzf {copy} -C {folder} && rm {copy}"
    return [
        commands.copy(str(archive), copy),
        commands.ssh(f"{{ [ ! -f {copy} ] || {{ {unpack}; }}; }} && python3 {folder}/worker.py install"),
        on_workers(commands, run, "start"),
    ]


def follow(pod: Pod, run: str, *, pass_signals: bool) -> int:
    """Relays a run's logs and result, and returns its status: PREEMPTED if it lost a machine."""
    is_passed = False

    def on_signal() -> None:
        nonlocal is_passed
        if not pass_signals:
            pod.check_for_signal()
        elif pod.signals.received and not is_passed:
            name = pod.signals.received[0].name
            say(f"Passing {name} to the workers. A second signal stops waiting for them.")
            pod.call(on_workers(pod.commands, run, f"send {name}"))
            is_passed = True

    failures = 0
    while failures < _RECONNECTIONS:
        began = time.monotonic()
        try:
            report = pod.call(on_workers(pod.commands, run, "follow"), meanwhile=on_signal)
            statuses = re.findall(r"meshlm-status=(\w+)", report)
            is_last = not pass_signals or pod.signals.received
            if set(statuses) == {"0"} or (set(statuses) == {str(PREEMPTED)} and is_last):
                print(pod.call(on_workers(pod.commands, run, "result"), quiet=True), end="", flush=True)
                return int(statuses[0])
        except GcloudError as error:
            say(str(error))
            statuses = []
        # A mistake ends all workers alike. Where one was told to stop or is gone, the rest only followed.
        if {"lost", str(PREEMPTED), str(TERMINATED)} & set(statuses):
            return PREEMPTED
        status = max(map(int, statuses), default=0)
        try:
            if set(statuses) not in ({"1"}, {"2"}) and pod.state() != "READY":
                return PREEMPTED
        except GcloudError as error:
            say(str(error))
            break
        if status:
            return status
        failures = 0 if time.monotonic() - began > _SECONDS_OF_A_GOOD_CONNECTION else failures + 1
        say("The connection was lost, and the pod is still there. Its log is shown again from the start.")
        pod.signals.sleep(pod.poll_seconds)
    raise OutOfReach(
        f"Cannot reach {pod.name}, where the run may go on. Look with --name={pod.name} --follow."
    )


def start(pod: Pod, run: str, archive: Path, *, is_retry: bool) -> bool:
    """Gets the pod ready and starts a run on it. Returns False if the pod was taken away, or not given."""
    try:
        # At first a failure is likely a mistake, such as a wrong zone, and is reported at once.
        pod.make_ready(pod.state() if is_retry else pod.state_now())
    except GcloudError as error:
        if not is_retry:
            raise
        say(str(error))
        return False
    say(f"Installing {CHECKOUT} on {pod.name}.")
    try:
        for command in set_up(pod.commands, run, archive):
            pod.check_for_signal()
            pod.call(command)
    except GcloudError:
        pod.pause()  # A preempted pod is listed as ready while it shuts down.
        if pod.state() == "READY":
            raise
        return False
    return True


def launch(pod: Pod, archive: Path, arguments: argparse.Namespace) -> int:
    for attempt in range(arguments.retries + 1):
        if attempt:
            say(f"The run was preempted or lost a machine. Retry {attempt} of {arguments.retries}.")
            pod.pause()
        run = new_run_name()
        if not start(pod, run, archive, is_retry=attempt > 0):
            continue
        if arguments.detach:
            say(f"The run has started. Watch it with --name={pod.name} --follow.")
            return 0
        status = follow(pod, run, pass_signals=True)
        if status != PREEMPTED or pod.signals.received:
            return status
    say(f"The run is unfinished after {arguments.retries} retries. The same command resumes it.")
    return PREEMPTED


def attach(pod: Pod, *, stop: bool) -> int:
    if (state := pod.state_now()) != "READY":
        raise UserError(f"{pod.name} is {state}, so no run is going on. The run's own command resumes it.")
    if stop:
        pod.call(on_workers(pod.commands, "latest", "send SIGTERM"))
    status = follow(pod, "latest", pass_signals=False)
    if status == PREEMPTED:
        say("No run is going on, and none has finished. The run's own command resumes it.")
    return status


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@contextlib.contextmanager
def accounted_for(pod: Pod, *, keep: bool) -> Iterator[None]:
    """However the block ends, deletes the pod or says that it is still there."""
    try:
        yield
    except OutOfReach:
        keep = True
        raise
    finally:
        if pod.is_ours and not keep:
            try:
                pod.delete()
            except (GcloudError, Stopped) as error:
                say(f"{pod.name} was NOT deleted. {error}")
        if pod.may_exist:
            say(f"{pod.name} is billed for as long as it exists. Delete it with:\n  {pod.how_to_delete}")


def show(commands: Commands, bundle: Bundle | None, arguments: argparse.Namespace) -> None:
    """Prints the steps of a run that nothing interrupts."""
    steps, run = [], "latest"
    if bundle:
        run = new_run_name()
        files = "\n  and ".join(map(str, [CHECKOUT, *sorted(bundle.own_files)]))
        command = shlex.join(["python", "-m", "meshlm", *bundle.command])
        print(f"# Each worker gets {files}\nand runs: {command}".replace("\n", "\n# "))
        steps += [commands.create()] if arguments.accelerator_type else []
        steps += set_up(commands, run, Path("bundle.tar.gz"))
    if arguments.stop:
        steps.append(on_workers(commands, run, "send SIGTERM"))
    if not arguments.detach and not arguments.delete:
        steps += [on_workers(commands, run, "follow"), on_workers(commands, run, "result")]
    is_temporary = bundle and arguments.accelerator_type and not (arguments.keep or arguments.detach)
    if arguments.delete or is_temporary:
        steps.append(commands.delete())
    print(*map(shlex.join, steps), sep="\n")


def main() -> int:
    arguments = parse_flags()
    commands = Commands(
        name=arguments.name or f"meshlm-{secrets.token_hex(4)}",
        zone=arguments.zone,
        project=arguments.project,
        queued=arguments.queued,
        accelerator_type=arguments.accelerator_type,
        runtime_version=arguments.runtime_version,
        create_flags=[*(["--spot"] if arguments.spot else []), *arguments.create_flag],
        internal_ip=arguments.internal_ip,
    )
    bundle = None
    if arguments.command:
        bundle = Bundle(
            arguments.command,
            uploads=arguments.upload,
            shared_dirs=arguments.shared_dir,
            packages=arguments.pip_install,
            variables=dict(each.split("=", 1) for each in arguments.env),
        )
    if arguments.dry_run:
        show(commands, bundle, arguments)
        return 0
    if not shutil.which("gcloud"):
        raise UserError("gcloud is not on the PATH. Install the Google Cloud CLI, and log in with it.")

    with tempfile.TemporaryDirectory() as folder:
        # Written once, so that a retry runs the same code, whatever has been edited since.
        archive = Path(folder, "bundle.tar.gz")
        if bundle:
            bundle.write(archive)
        pod = Pod(commands, Signals(), arguments.poll_seconds)
        with accounted_for(pod, keep=arguments.keep or arguments.detach):
            try:
                if arguments.delete:
                    pod.delete()
                    return 0
                return launch(pod, archive, arguments) if bundle else attach(pod, stop=arguments.stop)
            except Stopped:
                return 128 + pod.signals.received[0]


if __name__ == "__main__":
    _launching.exit_with(main)
