"""Joins the processes of one run, and ends them together when one meets a user's mistake."""

import argparse
import contextlib
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from meshlm.cli import last_words
from meshlm.errors import UserError, explain, require_positive

_FAULT = "meshlm/fault"
_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
_CRASHED = 70
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Gloo .*(Broken pipe|[Tt]imed out)|remote process exited"
    r"|heartbeat timeout|CoordinationService"
)
_leaving = threading.Lock()


def add_flags(parser: argparse.ArgumentParser, *, preemptible: bool = False) -> None:
    parser.set_defaults(preemptible=preemptible)
    add = parser.add_argument_group("several processes").add_argument
    add("--distributed", action="store_true", help="let JAX find the other processes, as on a Cloud TPU pod")
    add("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    add("--num_processes", type=int, metavar="N")
    add("--process_id", type=int, metavar="I", help="from 0")
    add("--peer_timeout", type=int, default=60, metavar="SECONDS", help="to wait for a dead process (60)")


def join(arguments: argparse.Namespace) -> None:
    """Starts JAX's distributed runtime, if the flags ask for it."""
    import jax

    address, count, index = stated = [
        getattr(arguments, name, None) for name in ("coordinator_address", "num_processes", "process_id")
    ]
    options: dict[str, Any] = {}
    if stated != [None] * 3:
        if address is None or count is None or index is None:
            raise UserError("Give --coordinator_address, --num_processes and --process_id together.")
        if not 0 <= index < count:
            raise UserError(f"--process_id is {index}. It must be from 0 to below --num_processes, {count}.")
        listening = _listening_address(address)
        if index == 0:
            _require_free(listening)
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": listening}
    elif not getattr(arguments, "distributed", False):
        return
    require_positive(peer_timeout=arguments.peer_timeout)
    # Gloo greets on file descriptor 1, which is for results alone.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
    reading, writing = os.pipe()
    subprocess.Popen(
        [sys.executable, "-I", last_words.__file__], stdin=reading, stdout=2, start_new_session=True
    )
    for descriptor in (1, 2):
        os.dup2(writing, descriptor)
    os.close(reading)
    os.close(writing)
    # The service swallows SIGTERM, and only training then acts on it.
    jax.config.update("jax_enable_preemption_service", arguments.preemptible)
    try:
        jax.distributed.initialize(
            address, count, index, heartbeat_timeout_seconds=arguments.peer_timeout, **options
        )
    except ValueError as error:
        raise UserError(
            f"JAX found no cluster ({error}) Give --coordinator_address, --num_processes and --process_id."
        ) from None


def _host_and_port(address: str, setting: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(.+):([0-9]+)", address)
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise UserError(f"{setting} is {address!r}. Write it like 10.0.0.1:8476, with a port up to 65535.")
    return parts[1], int(parts[2])


def _listening_address(address: str) -> str:
    host, port = _host_and_port(address, "--coordinator_address")
    # A host's own name may stand for a loopback address there, so for a name it listens everywhere.
    usual = address if re.fullmatch(r"localhost|[\d.]+|\[.*\]", host) else f"[::]:{port}"
    return os.environ.get(_BIND_VARIABLE) or usual


def _require_free(address: str) -> None:
    """JAX ends in a segmentation fault if its service cannot listen."""
    host, port = _host_and_port(address, _BIND_VARIABLE)
    # The service takes [::] for every interface, also on a machine without IPv6.
    host = "" if host == "[::]" else host.strip("[]")
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise UserError(
            f"Process 0 cannot listen at {address} ({error.strerror}). Give --coordinator_address a free "
            f"port of its machine. If the others reach it at a forwarded address, set {_BIND_VARIABLE}."
        ) from None


def prints_results() -> bool:
    import jax

    return not jax.distributed.is_initialized() or jax.process_index() == 0


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A user's mistake in any process ends all of them with its message, even from within a collective."""
    import jax

    from meshlm.mesh.hosts import coordinator, from_every_host

    if not jax.distributed.is_initialized():
        yield
        return
    client, finished = coordinator(), threading.Event()

    def watch() -> None:
        while not finished.wait(0.5):
            try:
                if client.key_value_dir_get(_FAULT):
                    _leave_with_fault()
            except jax.errors.JaxRuntimeError:
                _leave_alone()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        from_every_host(None)  # No process reports success while another can still fail.
    except BaseException as error:
        if not isinstance(error, UserError) and _LOST_PEER.search(str(error)):
            _leave_alone()
        if isinstance(error, Exception) and (message := explain(error)) is not None:
            client.key_value_set(f"{_FAULT}/{jax.process_index()}", message)
            _leave_with_fault()
        # An ordinary exit would wait for the others, which may be waiting for this one.
        with _leaving:
            if not isinstance(error, KeyboardInterrupt):
                traceback.print_exc()
            _exit(130 if isinstance(error, KeyboardInterrupt) else _CRASHED)
    finally:
        finished.set()
        watcher.join()


def _leave_with_fault() -> NoReturn:
    import jax

    from meshlm.mesh.hosts import coordinator, holds_coordinator

    with _leaving:
        client = coordinator()
        key, message = min(client.key_value_dir_get(_FAULT))
        logging.getLogger("meshlm").error("Process %s: %s", key.rpartition("/")[2], message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            client.wait_at_barrier(_FAULT, 10_000)
        # Processes that outlive the coordinator abort.
        time.sleep(1.0 if holds_coordinator() else 0)
        _exit(1)


def _leave_alone() -> NoReturn:
    with _leaving:
        logging.getLogger("meshlm").error("%s", last_words.LOST_PROCESS)
        _exit(_CRASHED)


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
