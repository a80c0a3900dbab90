"""The workloads of what is around the compiled step: the training loop, and starting up."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.options import Options
from benchmarks.harness.processes import run
from benchmarks.harness.report import Figures, Report

_QUICK_START = ["train", "--gin_file=gin/runs/quickstart.gin"]
_AS_THE_SCRIPT = ["--simulate_devices=4", "--gin_file=gin/layouts/two_dimensional.gin"]
_LOG_PERIOD = _LOGS_A_ROUND = 10


def loop(options: Options, report: Report) -> None:
    path = options.new_folder() / "seconds.json"
    macros = {
        "Experiment.callbacks": "[@BareLoop()]",
        "BareLoop.output_file": path,
        "BareLoop.steps": _LOG_PERIOD,
        "log_period": _LOG_PERIOD,
        "train_steps": _LOG_PERIOD * (1 + _LOGS_A_ROUND * options.rounds),
    }
    flags = [f"--model_dir={options.new_folder()}", "--module_import=benchmarks.workloads.callbacks"]
    run(options.meshlm(*_QUICK_START, *flags, macros=options.bound(macros)))
    seconds = json.loads(path.read_text())[1:]  # The first log includes compiling.

    def measured() -> Iterator[tuple[str, Figures]]:
        for first in range(0, len(seconds), _LOGS_A_ROUND):
            looped, bare = zip(*seconds[first : first + _LOGS_A_ROUND], strict=True)
            yield "In the loop", {"ms": 1000 * statistics.median(looped)}
            yield "Bare", {"ms": 1000 * statistics.median(bare)}

    report.collect("A step of the quick start", measured()).ratio("Time", "In the loop", "Bare", "ms")


def start(options: Options, report: Report) -> None:
    caches: list[Path] = []

    def first() -> Figures:
        caches.append(options.new_folder())
        return repeated()

    def repeated() -> Figures:
        words = [*_QUICK_START, *_AS_THE_SCRIPT, f"--model_dir={options.new_folder()}"]
        command = options.meshlm(*words, macros=options.bound({"log_period": 1}), cache_dir=caches[-1])
        return {"s": run(command, until="step 1/").seconds_until("step 1/")}

    contenders = {
        "First quick start": first,
        "Repeated quick start": repeated,
        "--help": lambda: {"s": run(options.meshlm("--help")).seconds},
    }
    report.alternate("To the first step, or to the end of --help", contenders, options.rounds)
