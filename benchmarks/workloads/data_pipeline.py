"""Measures the data pipeline: time to build the cache, tokens/s from it, and peak memory.

    python scripts/benchmark_data.py --file ptb.train.txt
    python scripts/benchmark_data.py --megabytes 1000 --vocabularies bytes words

Each vocabulary runs in a process of its own with an empty cache. Rates are real target tokens per second of
CPU time over one whole epoch, planning included.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshlm import data

RECIPES = {"bytes": data.Bytes(), "words": data.Words(), "sentencepiece": data.SentencePiece()}


def write_corpus(path: Path, megabytes: int, distinct_words: int) -> None:
    """Writes made-up words with Zipf's frequencies, about 21 to a line as in the Penn Treebank."""
    generator = np.random.default_rng(0)
    ranks = np.arange(1, distinct_words + 1)
    letters = "".join(generator.choice(list(string.ascii_lowercase), distinct_words + 20))
    words = np.array([letters[rank : rank + 2 + rank.bit_length() // 3] for rank in ranks.tolist()], object)
    cumulative = np.cumsum(1 / ranks)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            drawn = words[np.searchsorted(cumulative, generator.random(100_000) * cumulative[-1])].tolist()
            ends = np.cumsum(generator.integers(2, 41, 4500)).tolist()
            spans = zip([0, *ends], ends, strict=False)
            file.writelines(" ".join(drawn[start:end]) + "\n" for start, end in spans)


@contextlib.contextmanager
def timed(label: str) -> Iterator[dict[str, int]]:
    """Prints how long a block took, and its rate if it sets "tokens" in the dictionary it is given."""
    result: dict[str, int] = {}
    wall, cpu = time.perf_counter(), time.process_time()
    yield result
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 976.6)
    rate = f"{result['tokens'] / cpu / 1e6:6.1f}M tokens/s" if result else ""
    print(f"  {label:<26}{wall:8.2f} s wall{cpu:8.2f} s CPU{peak:7.0f} MB peak {rate}", flush=True)


def measure(name: str, path: str, cache: str, batch_size: int, length: int) -> None:
    os.environ["MESHLM_CACHE_DIR"] = cache
    settings: dict[str, Any] = {"vocabulary": RECIPES[name], "train_file": path, "sequence_length": length}
    with timed("vocabulary"):
        vocabularies = data.Problem(**settings).build_vocabularies()
    with timed(f"cache, {vocabularies.targets.size:,} ids"):
        data.Problem(**settings).dataset("train", vocabularies)
    for rows in ("stream", "packed"):
        with timed(f"{rows}: open"):
            dataset = data.Problem(**settings, rows=rows).dataset("train", vocabularies)
        with timed(f"{rows}: one epoch") as result:
            epoch = dataset.training_batches(batch_size, seed=0).epoch(0)
            result["tokens"] = sum(int(np.count_nonzero(batch["targets_segmentation"])) for batch in epoch)
        with timed(f"{rows}: start mid-epoch"):
            batches = dataset.training_batches(batch_size, seed=0)
            next(batches.epoch(1, start=batches.count(1) // 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--file", help="a text file to use instead of made-up text")
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--distinct_words", type=int, default=1_000_000)
    parser.add_argument("--vocabularies", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--sequence_length", type=int, default=256)
    options = parser.parse_args()

    def in_new_process(function: Callable[..., None], *arguments: object) -> None:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(function, *arguments).result()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(options.file or Path(folder, "corpus.txt"))
        if not options.file:
            in_new_process(write_corpus, path, options.megabytes, options.distinct_words)
        for name in options.vocabularies:
            print(f"{name}, {path.stat().st_size / 1e6:,.0f} MB", flush=True)
            with tempfile.TemporaryDirectory() as cache:
                in_new_process(measure, name, str(path), cache, options.batch_size, options.sequence_length)
