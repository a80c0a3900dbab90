"""The contenders of the decoding workloads. Each is a whole command, from a file of lines to another."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import machine
from benchmarks.harness.options import Macros, Options
from benchmarks.harness.processes import Command, Finished, run
from benchmarks.workloads import pretrained
from benchmarks.workloads.pretrained import Pretrained

_ALPHA = 0.6
# meshlm divides a score by ((5 + n) / 6)^alpha, and CTranslate2 by n^penalty. At 15 tokens they grow alike.
_LENGTH_PENALTY = _ALPHA * 15 / (5 + 15)
_COMPILED_PROGRAMS = "compilation"  # Their folder in MESHLM_CACHE_DIR.


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the contenders of a comparison do."""

    model: Pretrained
    input_file: Path
    beam_size: int = 1


class Decoded(NamedTuple):
    """The process, and each line's `output` and, from JSON lines, whether it was `capped`."""

    finished: Finished
    records: list[dict[str, Any]]

    @property
    def seconds_once_loaded(self) -> float:
        return self.finished.json()["seconds"]

    @property
    def texts(self) -> list[str]:
        return [record["output"] for record in self.records]


Decoder = Callable[[], Decoded]


def meshlm(options: Options, job: Job, macros: Macros | None = None, *, cold: bool = False) -> Decoder:
    """`meshlm predict`. Unless it is to be `cold`, it has run once by the time this returns."""
    output_file = options.new_folder() / ("output.txt" if job.model.prefix else "output.jsonl")
    words = ["predict", f"--model_dir={pretrained.for_meshlm(options, job.model)}", "--backend=cpu", "--json"]
    words += [f"--input_file={job.input_file}", f"--output_file={output_file}"]
    search = {"beam_size": job.beam_size, "Decoding.alpha": _ALPHA, "max_decode_length": options.new_tokens}
    bound = options.bound({**search, **(macros or {})})

    def decode() -> Decoded:
        cache_dir = _without_compiled_programs(options) if cold else None
        return _decoded(options.meshlm(*words, macros=bound, cache_dir=cache_dir), output_file)

    if options.warm_up and not cold:
        print("  Filling the compilation cache", file=sys.stderr)
        decode()
    return decode


def ctranslate2(
    options: Options, job: Job, weight_type: str, *, batch_size: int, workers: int = 1
) -> Decoder:
    output_file = options.new_folder() / "output.jsonl"
    flags = {
        "model_dir": pretrained.for_ctranslate2(options, job.model, weight_type),
        "input_file": job.input_file,
        "output_file": output_file,
        "prefix": job.model.prefix,
        "weight_type": weight_type,
        "beam_size": job.beam_size,
        "length_penalty": _LENGTH_PENALTY,
        "new_tokens": options.new_tokens,
        "batch_size": batch_size,
        "workers": workers,
        "threads": max(1, machine.cores() // workers),
    }
    command = options.peer("ctranslate2_predict", *(f"--{name}={value}" for name, value in flags.items()))
    return lambda: _decoded(command, output_file)


def _decoded(command: Command, output_file: Path) -> Decoded:
    finished = run(command)
    lines = output_file.read_text(encoding="utf-8").splitlines()
    is_json = output_file.suffix == ".jsonl"
    return Decoded(finished, [json.loads(line) if is_json else {"output": line} for line in lines])


def _without_compiled_programs(options: Options) -> Path:
    """A cache folder with all else that the warm one has, such as what is built once for a machine."""
    if not (options.cache_dir / _COMPILED_PROGRAMS).is_dir():
        sys.exit(f"{options.cache_dir} has no {_COMPILED_PROGRAMS}/, so nothing is warm. Drop --no_warm_up.")
    folder = options.new_folder()
    for entry in options.cache_dir.iterdir():
        if entry.name != _COMPILED_PROGRAMS:
            (folder / entry.name).symlink_to(entry)
    return folder
