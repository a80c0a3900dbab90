"""Times meshlm's own commands beside PyTorch and CTranslate2, in turn, and prints medians and ranges.

Needs the `peers` extra and a quiet machine. docs/speed.md describes the workloads. Any --gin.NAME=VALUE is
passed on to the meshlm commands that are timed.
"""

import argparse
import io
import json
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import machine
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.workloads import decoding, lm_harness, overheads, race, training
from benchmarks.workloads.trainers import TURN

WORKLOADS: dict[str, Callable[[Options, Report], None]] = {
    "lm": training.language_model,
    "encoder_decoder": training.encoder_decoder,
    "multi30k": training.multi30k,
    "distillation": training.distillation,
    "long": training.long_rows,
    "cycle": training.cycle,
    "gpu": training.gpu,
    "shakespeare": race.shakespeare,
    "translate": decoding.translate,
    "int8": decoding.int8,
    "cold": decoding.cold,
    "generate": decoding.generate,
    "harness": lm_harness.harness,
    "loop": overheads.loop,
    "start": overheads.start,
}
_NEED_NO_DATA = {"encoder_decoder", "gpu", "loop", "start"}
_PEERS = ("eager", "compiled", "product", "ctranslate2", "baseline")


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(argv)
    workloads, work_dir, json_file = (flags.pop(name) for name in ("workloads", "work_dir", "json_file"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    host = machine.describe()
    print(f"{host['processor']}, {host['cores']} cores")
    print(", ".join(f"{name} {version}" for name, version in host["versions"].items()))
    if flags["rounds"] < 3:
        print("Warning: a figure from fewer than 3 rounds is too rough to quote.", file=sys.stderr)
    results: dict[str, Any] = {"machine": host, "flags": flags, "workloads": {}}
    with tempfile.TemporaryDirectory() as scratch:
        options = Options(work_dir=work_dir or Path(scratch), scratch_dir=Path(scratch), **flags)
        for name in workloads:
            print(f"\n== {name}")
            report = Report()
            WORKLOADS[name](options, report)
            results["workloads"][name] = report.json()
            if json_file:  # Each time, so that a later failure loses nothing.
                json_file.write_text(json.dumps(results, indent=1, default=str) + "\n")


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    arguments.bindings = {}
    for word in others:
        if not (match := re.fullmatch(r"--gin\.([^=]+)=(.*)", word, re.DOTALL)):
            parser.error(f"{word} is neither one of these flags nor --gin.NAME=VALUE")
        arguments.bindings[match[1]] = match[2]
    if arguments.data_dir is None and (needy := [x for x in arguments.workloads if x not in _NEED_NO_DATA]):
        parser.error(f"--data_dir is needed for {', '.join(needy)}")
    if arguments.steps < 2 * TURN or arguments.steps % TURN:
        parser.error(f"--steps must be a multiple of {TURN}, and at least {2 * TURN}")
    if arguments.json_file and (arguments.json_file.is_dir() or not arguments.json_file.parent.is_dir()):
        parser.error("--json_file must name a file in a folder that exists")
    return vars(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--data_dir", type=_path, help="the folder with ptb/, multi30k/ and the other data sets")
    add("--work_dir", type=_path, help="keeps models and caches for later runs; by default, nothing is kept")
    add("--json_file", type=_path, help="also write the figures of every round here")
    add("--rounds", type=_count, default=3, help="default 3")
    add(
        "--peers",
        type=_peers,
        default=_PEERS,
        help="who runs beside meshlm, with commas between, or none. By default all: eager and compiled "
        "(PyTorch), product (a large matrix product), ctranslate2, and baseline (meshlm in float32 for int8, "
        "and without the teacher for distillation)",
    )
    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, default=20, help=f"of which the first {TURN} are not timed (default 20)")
    add("--init_checkpoint", help="for cycle: a trained model, whose rewrites end as real ones do")
    counts: dict[str, Any] = {"type": _count, "nargs": "+", "metavar": "N"}
    add("--race_steps", **counts, default=[300, 1500], help="for shakespeare: meshlm's (default 300 1500)")
    add("--peer_steps", type=_count, default=2000, help="and PyTorch's (default 2000)")
    add = parser.add_argument_group("decoding").add_argument
    add("--beam_sizes", **counts, default=[1, 4], help="for translate, int8 and cold (default 1 4)")
    add("--batch_sizes", **counts, default=[1, 16], help="for generate (default 1 16)")
    add(
        "--peer_batch_sizes",
        **counts,
        default=[128],
        help="CTranslate2 translates with each, and the fastest counts (default 128)",
    )
    add(
        "--peer_workers",
        **counts,
        default=sorted({1, machine.cores()}),
        help="likewise, how many batches share the cores at once (default 1, and one for each core)",
    )
    add("--lines", type=_count, help="decode at most this many lines, or for harness take so many passages")
    add("--new_tokens", type=_count, default=128, help="the most tokens in an output (default 128)")
    add(
        "--no_warm_up",
        dest="warm_up",
        action="store_false",
        help="skip the untimed run that fills the compilation cache, if --work_dir has one",
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if set(names) - set(_PEERS):
        raise argparse.ArgumentTypeError(f"must be none, or some of {','.join(_PEERS)}, not {text}")
    return names
