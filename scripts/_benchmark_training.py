"""The benchmarks of training. The peer gets the sizes and the examples of meshlm's run file."""

import argparse
import functools
import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _benchmark_timing import (
    MESHLM,
    PEER,
    WARM_UP_STEPS,
    Figures,
    Finished,
    best,
    flags,
    print_ratio,
    run_in_turns,
    summarize,
)

_SIZES = (
    "num_layers",
    "d_model",
    "num_heads",
    "d_kv",
    "d_ff",
    "dropout_rate",
    "sequence_length",
    "batch_size",
)
_NO_VALIDATION = {"validation_file": None, "Problem.holdout": 0}

# The rate of a product of two square matrices, in GFLOP/s, with a turn wherever the others take five steps.
_PRODUCT_RATE = """
import statistics, sys, timeit, jax, jax.numpy as jnp
size, dtype = (2048, "float32") if jax.default_backend() == "cpu" else (8192, "bfloat16")
x, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
seconds = []
for turn in range(int(sys.argv[1])):
    times = timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=9)
    seconds.append(statistics.median(times))
    print("step", turn, file=sys.stderr)
print(2e-9 * size**3 / statistics.fmean(seconds[1:]))
"""


class _Contender(NamedTuple):
    command: Sequence[object]
    read: Callable[[Finished], Figures]


def language_model(arguments: argparse.Namespace) -> None:
    _compare(arguments, "benchmark_lm.gin", {"data_dir": arguments.data_dir}, "gpt2", activation="relu")


def encoder_decoder(arguments: argparse.Namespace) -> None:
    _compare(arguments, "benchmark_encoder_decoder.gin", _random_ids(arguments, 8000, 127, 2), "t5")


def multi30k(arguments: argparse.Namespace) -> None:
    _compare(arguments, "benchmark_multi30k.gin", {"data_dir": arguments.data_dir}, "t5")


def gpu(arguments: argparse.Namespace) -> None:
    macros = _random_ids(arguments, 50257, 1023, 1)
    _compare(arguments, "benchmark_gpt2.gin", macros, "gpt2", activation="gelu_pytorch_tanh", backend="gpu")


def long_rows(arguments: argparse.Namespace) -> None:
    def at(length: int) -> _Contender:
        macros = {"data_dir": arguments.data_dir, "sequence_length": length, "batch_size": 4096 // length}
        return _meshlm(arguments, "benchmark_lm.gin", macros)

    contenders = {f"Length {length:,}": functools.partial(at, length) for length in (512, 4096)}
    short, long = _measure(contenders, arguments.rounds).values()
    print(f"The long rows take {long['MB'] / short['MB']:.2f} times the memory.")


def cycle(arguments: argparse.Namespace) -> None:
    macros = {"data_dir": arguments.data_dir, "init_checkpoint": arguments.init_checkpoint}
    contenders = {
        name: functools.partial(_meshlm, arguments, "yelp.gin", macros | {"lambda_cycle": weight})
        for name, weight in (("Autoencoder", 0), ("Autoencoder and cycle", 1))
    }
    alone, both = (each["tokens/s"] for each in _measure(contenders, arguments.rounds).values())
    print(f"A step with the cycle loss costs {alone / both:.2f} autoencoder steps.")


def _random_ids(arguments: argparse.Namespace, size: int, length: int, columns: int) -> dict[str, object]:
    """Examples that fill a row each, with their EOS."""
    ids = np.random.default_rng(0).integers(2, size, (16 * arguments.steps, columns, length))
    path = Path(arguments.folder, "ids.txt")
    path.write_text("".join("\t".join(" ".join(map(str, each)) for each in row) + "\n" for row in ids))
    return {"train_file": path}


def _compare(
    arguments: argparse.Namespace, run_file: str, macros: Mapping[str, object], family: str, **options: str
) -> None:
    path, backend = Path(arguments.folder, "work.json"), options.get("backend", "cpu")
    work = _work(run_file, macros, arguments.steps) | options | {"family": family, "backend": backend}
    path.write_text(json.dumps(work))

    def peer(*more: str) -> _Contender:
        command = [*PEER, "train", path, *more]
        return _Contender(command, lambda finished: _figures(finished, arguments.steps, **finished.json()))

    def product() -> _Contender:
        command = [sys.executable, "-c", _PRODUCT_RATE, arguments.steps // WARM_UP_STEPS]
        return _Contender(command, lambda finished: {"GFLOP/s": finished.json()})

    contenders = {
        "meshlm": functools.partial(_meshlm, arguments, run_file, macros, backend),
        "PyTorch, eager": peer,
        **({} if arguments.eager_only else {"PyTorch, compiled": functools.partial(peer, "--compile")}),
        "Matrix product": product,
    }
    medians = _measure(contenders, arguments.rounds, backend)
    print_ratio(medians)
    limit = 1e9 * best(medians, "Matrix") / _flops_per_token(work)
    shares = (f"{who} {best(medians, who) / limit:.0%}" for who in ("meshlm", "PyTorch"))
    print(f"Shares of the matrix-product rate: {', '.join(shares)}.")


def _measure(
    contenders: Mapping[str, Callable[[], _Contender]], rounds: int, backend: str = "cpu"
) -> dict[str, Figures]:
    def measured() -> Iterator[tuple[str, Figures]]:
        for _ in range(rounds):
            made = [make() for make in contenders.values()]
            # A paused process would keep a GPU's memory, and its queued steps would go on.
            results = run_in_turns([each.command for each in made], "step " if backend == "cpu" else None)
            for name, each, finished in zip(contenders, made, results, strict=True):
                yield name, each.read(finished)

    return summarize(measured())


def _meshlm(
    arguments: argparse.Namespace, run_file: str, macros: Mapping[str, object], backend: str = "cpu"
) -> _Contender:
    steps = {"train_steps": arguments.steps, "log_period": WARM_UP_STEPS}
    folder = tempfile.mkdtemp(dir=arguments.folder)

    def read(finished: Finished) -> Figures:
        logs = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()[1:]]
        shutil.rmtree(folder)
        seconds = [log["step_seconds"] for log in logs]
        tokens = sum(log["tokens_per_second"] * log["step_seconds"] for log in logs) * WARM_UP_STEPS
        figures = _figures(finished, arguments.steps, tokens)
        if "mfu" not in logs[0]:
            return figures
        return {**figures, "% MFU": 100 * statistics.fmean([log["mfu"] for log in logs], seconds)}

    command = [*MESHLM, "train", f"--gin_file=gin/runs/{run_file}", f"--model_dir={folder}"]
    return _Contender([*command, f"--backend={backend}", *flags({**macros, **steps, **_NO_VALIDATION})], read)


def _figures(finished: Finished, steps: int, tokens: float) -> Figures:
    """`tokens` are those of the steps after the warm-up."""
    warm, end = (finished.seconds_until(f"step {step}/") for step in (WARM_UP_STEPS, steps))
    start = warm - WARM_UP_STEPS * (end - warm) / (steps - WARM_UP_STEPS)
    return {"tokens/s": tokens / (end - warm), "MB": finished.megabytes, "s to start and compile": start}


def _work(run_file: str, macros: Mapping[str, object], steps: int) -> dict[str, Any]:
    """The run's sizes, and the examples of its first batches as lists of ids."""
    import jax

    from meshlm.config.assembly import Settings
    from meshlm.config.run import Run

    jax.config.update("jax_platforms", "cpu")  # Any GPU is for the contenders.
    values = {name: str(x) if isinstance(x, Path) else x for name, x in {**macros, **_NO_VALIDATION}.items()}
    bindings = [f"{name} = {value!r}" for name, value in values.items()]
    made = Run(Settings(gin_files=[f"gin/runs/{run_file}"], gin_params=bindings))
    sizes = {name: made.config.literal(name) for name in _SIZES}
    problem = made.experiment.problem
    vocabularies = problem.build_vocabularies()
    batches = problem.dataset("train", vocabularies).training_batches(sizes["batch_size"], seed=0).epoch(0)
    examples = [example for batch in itertools.islice(batches, steps) for example in _unpacked(batch)]
    # Both sides get the rows that meshlm adds, since a round number suits their kernels.
    rows = -(-vocabularies.targets.size // 128) * 128
    return sizes | {"vocabulary": rows, "steps": steps, "examples": examples}


def _unpacked(batch: Mapping[str, np.ndarray]) -> Iterator[dict[str, list[int]]]:
    keys = [key for key in ("inputs", "targets") if key in batch]
    for row, segments in enumerate(batch["targets_segmentation"]):
        for segment in np.unique(segments[segments > 0]):
            yield {
                key: batch[key][row, batch[f"{key}_segmentation"][row] == segment].tolist() for key in keys
            }


def _flops_per_token(work: Mapping[str, Any]) -> float:
    """For each target token, forward and backward, without padding, and with causal attention halved."""
    width, inner = work["d_model"], work["num_heads"] * work["d_kv"]
    block = 4 * width * inner + 2 * width * work["d_ff"]
    total = tokens = 0
    for example in work["examples"]:
        inputs, targets = len(example.get("inputs", ())), len(example["targets"])
        layer = (inputs + targets) * block + inner * (targets**2 + 2 * inputs**2)
        if inputs:
            layer += 2 * inner * (width * (inputs + targets) + inputs * targets)
        total += work["num_layers"] * layer + targets * width * work["vocabulary"]
        tokens += targets
    return 6 * total / tokens
