"""Callbacks that the workloads add to `meshlm train`, through `--module_import`."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import gin
import jax
import jax.numpy as jnp
import numpy as np

from meshlm.data import Vocabularies
from meshlm.training import Callback, CancelBatch, CancelFit, Loop


@gin.configurable
class RecordWork(Callback):
    """In place of training, writes the run's sizes and the examples of its first batches, for a peer."""

    def __init__(self, model_dir: str, output_file: str, steps: int, sizes: Mapping[str, float]) -> None:
        self.model_dir, self.output_file, self.steps, self.sizes = model_dir, output_file, steps, sizes
        self.batches: list[list[dict[str, list[int]]]] = []

    def on_batch_start(self, loop: Loop) -> None:
        self.batches.append(list(_unpacked({key: np.asarray(x.array) for key, x in loop.batch.items()})))
        if len(self.batches) < self.steps:
            raise CancelBatch
        size = Vocabularies.load(Path(self.model_dir, "vocabulary")).targets.size
        examples = [example for batch in self.batches for example in batch]
        # The peer gets the rows that meshlm adds to the embedding, since a round number suits its kernels.
        work = {**self.sizes, "vocabulary": -(-size // 128) * 128, "steps": self.steps, "examples": examples}
        Path(self.output_file).write_text(json.dumps(work))
        raise CancelFit


def _unpacked(batch: Mapping[str, np.ndarray]) -> Iterator[dict[str, list[int]]]:
    keys = [key for key in ("inputs", "targets") if key in batch]
    for row, segments in enumerate(batch["targets_segmentation"]):
        for segment in np.unique(segments[segments > 0]):
            yield {
                key: batch[key][row, batch[f"{key}_segmentation"][row] == segment].tolist() for key in keys
            }


@gin.configurable
class BareLoop(Callback):
    """After each log, takes as many steps again with nothing around them. Writes the seconds of both."""

    def __init__(self, output_file: str, steps: int) -> None:
        self.output_file, self.steps = output_file, steps
        self.seconds: list[tuple[float, float]] = []

    def on_batch_end(self, loop: Loop) -> None:
        if loop.metrics is None or "step_seconds" not in loop.metrics:
            return
        with loop.untimed():
            state = jax.block_until_ready(jax.tree.map(jnp.copy, loop.state))
            started = time.perf_counter()
            for number in range(self.steps):
                state, _, _ = loop.step.whole(state, loop.batch, number)
            jax.block_until_ready(state)
            self.seconds.append((loop.metrics["step_seconds"], (time.perf_counter() - started) / self.steps))

    def on_fit_end(self, loop: Loop) -> None:
        Path(self.output_file).write_text(json.dumps(self.seconds))
