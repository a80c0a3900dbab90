"""Speed to quality: whole commands train on tiny Shakespeare, each with a model and a recipe of its own."""

import functools
import sys
from collections.abc import Iterator

from benchmarks.harness.options import Macros, Options
from benchmarks.harness.processes import Command, run
from benchmarks.harness.report import Figures, Report

_PEER = "PyTorch"


def shakespeare(options: Options, report: Report) -> None:
    assert options.data_dir is not None
    files = [options.data_dir / "tiny-shakespeare" / name for name in ("train.txt", "valid.txt")]
    if not all(each.is_file() for each in files):
        sys.exit(f"{options.data_dir} has no tiny-shakespeare/ with train.txt and valid.txt. Set --data_dir.")

    def meshlm(seed: int, steps: int) -> Command:
        macros: Macros = {"data_dir": options.data_dir, "seed": seed, "train_steps": steps}
        words = ["train", "--gin_file=gin/runs/shakespeare.gin", f"--model_dir={options.new_folder()}"]
        return options.meshlm(*words, "--json", macros=options.bound(macros))

    def pytorch(seed: int) -> Command:
        flags = [f"--steps={options.peer_steps}", f"--seed={seed}"]
        return options.peer(
            "character_model", *files, *flags, f"--model_file={options.new_folder() / 'model'}"
        )

    own = {f"meshlm, {steps} steps": functools.partial(meshlm, steps=steps) for steps in options.race_steps}
    if options.warm_up:
        print("  Filling the compilation cache", file=sys.stderr)
        for command in own.values():
            run(command(0))

    def measured() -> Iterator[tuple[str, Figures]]:
        for seed in range(options.rounds):
            for name, command in (own | ({_PEER: pytorch} if "eager" in options.peers else {})).items():
                finished = run(command(seed))
                loss = finished.json()["validation"]["loss"]
                yield name, {"s": finished.seconds, "millinats a character": 1000 * loss}

    comparison = report.collect("To a validation loss, with a new seed in each round", measured())
    for name in own:
        comparison.ratio("Time", name, _PEER, "s")
