"""What the launchers share. Like them it needs only the standard library, so it runs on a login node."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

# meshlm's status after SIGTERM, when it has saved and the same command resumes.
PREEMPTED = 75
# SIGTERM before training has begun, with nothing to save.
TERMINATED = 128 + signal.SIGTERM

# The commands that run across processes.
_COMMANDS = ("train", "eval", "predict", "score")
_SET_BY_LAUNCHERS = ("--coordinator_address", "--num_processes", "--process_id", "--distributed")


class UserError(Exception):
    """A failure that needs a message and no traceback. meshlm's own class may not be installed here."""


def say(message: str) -> None:
    # A closed terminal must not keep a launcher from cleaning up.
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def exit_with(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)


def shell_status(return_code: int) -> int:
    """A process's status as a shell gives it: 128 + N for death by signal N."""
    return 128 - return_code if return_code < 0 else return_code


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number


def make_parser(description: str | None, *, retries: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [launcher flags] [--] COMMAND [meshlm flags]",
        description=description,
        allow_abbrev=False,
    )
    parser.add_argument("--dry_run", action="store_true", help="print what would run, and run nothing")
    parser.add_argument(
        "--retries",
        type=at_least(0),
        default=retries,
        metavar="N",
        help="how often to resume after a preemption (default: %(default)s)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=f"{', '.join(_COMMANDS)}, and its flags")
    return parser


def parse(parser: argparse.ArgumentParser, *, needs_command: bool = True) -> argparse.Namespace:
    """Parses the launcher's flags, and leaves meshlm's untouched in `command`."""
    arguments, unknown = parser.parse_known_args()
    if unknown:
        parser.error(f"{unknown[0]} is not a flag of this launcher. Flags for meshlm go after the command.")
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    name = arguments.command[0] if arguments.command else None
    if name not in _COMMANDS and (name or needs_command):
        parser.error(f"after the launcher's flags, name a meshlm command: one of {', '.join(_COMMANDS)}.")
    own = {f"--{each}" for each in vars(arguments)} | {"--help", "-h"}
    for flag in (word.partition("=")[0] for word in arguments.command):
        # Left alone, a --dry_run at the end of the line would start a real run.
        if flag in own:
            parser.error(f"{flag} is a flag of the launcher. Put it before {name!r}.")
        if flag in _SET_BY_LAUNCHERS:
            parser.error(f"the launcher joins the processes itself. Drop {flag}.")
    return arguments


def add_python(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="FILE", help="the Python that has meshlm (default: this one)")


def meshlm_command(arguments: argparse.Namespace) -> list[str]:
    if not arguments.python and importlib.util.find_spec("meshlm") is None:
        raise UserError(
            f"meshlm is not installed for {sys.executable}. Activate the environment that has it, or name "
            "that environment's Python with --python."
        )
    return [arguments.python or sys.executable, "-m", "meshlm", *arguments.command]


class Signals:
    """Collects requests to stop, so that a launcher can pass them on and clean up.

    With `hang_up`, a closed terminal counts as SIGTERM, except under nohup.
    """

    def __init__(self, *, hang_up: bool = True) -> None:
        self.received: list[signal.Signals] = []
        self._taken = 0
        signal.signal(signal.SIGINT, lambda *_: self.received.append(signal.SIGINT))
        signal.signal(signal.SIGTERM, lambda *_: self.received.append(signal.SIGTERM))
        if hang_up and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._hang_up)

    def _hang_up(self, *_: object) -> None:
        # Both the terminal and the shell send one, and that is not a user insisting.
        if not self.received:
            self.received.append(signal.SIGTERM)

    def take(self) -> signal.Signals | None:
        """The oldest signal that has not been taken yet."""
        if self._taken == len(self.received):
            return None
        self._taken += 1
        return self.received[self._taken - 1]

    def sleep(self, seconds: float) -> None:
        """Sleeps, but not while a signal waits to be taken."""
        end = time.monotonic() + seconds
        while self._taken == len(self.received) and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
