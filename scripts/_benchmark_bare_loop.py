"""A callback that, after each log of a real run, takes as many steps again with nothing around them."""

import statistics
import time

import gin
import jax
import jax.numpy as jnp

from meshlm.training import Callback, Loop


@gin.configurable
class BareLoop(Callback):
    def on_fit_start(self, loop: Loop) -> None:
        self.seconds: list[tuple[float, float]] = []

    def on_batch_end(self, loop: Loop) -> None:
        if loop.metrics is None:
            return
        with loop.untimed():
            state = jax.block_until_ready(jax.tree.map(jnp.copy, loop.state))
            steps, started = loop.timetable.log_period, time.perf_counter()
            for number in range(steps):
                state, _, _ = loop.step.whole(state, loop.batch, number)
            jax.block_until_ready(state)
            self.seconds.append((loop.metrics["step_seconds"], (time.perf_counter() - started) / steps))

    def on_fit_end(self, loop: Loop) -> None:
        low, median, high = statistics.quantiles(real / bare - 1 for real, bare in self.seconds[1:])
        step = statistics.median(bare for _, bare in self.seconds)
        print(f"The loop adds {median:.1%} (quartiles {low:.1%} and {high:.1%}) to a step of {step:.3f} s.")
