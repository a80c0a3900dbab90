"""Show every value in force, and the file and line that set it."""

import argparse
import dataclasses

from meshlm.cli import flags
from meshlm.cli.result import Result


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unused", action="store_true", help="also show shipped settings that this run does not read"
    )


def run(arguments: argparse.Namespace) -> Result:
    rows = [
        row for row in flags.run_without_weights(arguments).config.values() if row.used or arguments.unused
    ]
    lines = []
    for row in rows:
        notes = [f"= {row.resolved}" if row.resolved else "", row.origin, "" if row.used else "unused"]
        lines.append(f"{f'{row.key} = {row.value}':<64}  # {', '.join(filter(None, notes))}")
    return Result([dataclasses.asdict(row) for row in rows], "\n".join(lines))
