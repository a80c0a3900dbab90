"""Ends a fit cleanly when a scheduler, a user or a closed terminal asks for it."""

import contextlib
import os
import signal
import threading

import jax
from jax.experimental import multihost_utils

from meshlm.training.events import Callback, CancelFit
from meshlm.training.loop import Loop


class Preemption(Callback):
    """After SIGTERM, Ctrl-C or SIGHUP to any process, ends the fit on all at one step, which is then saved.

    A second Ctrl-C ends the process at once. That is as safe as a kill: only whole checkpoints are ever used.

    Attributes:
        happened: whether it ended the fit.
        interrupted: whether this process has had a Ctrl-C.
    """

    happened = interrupted = False

    def on_fit_start(self, loop: Loop) -> None:
        self._signalled, self._first_step, self._progress = False, loop.progress.step, loop.progress
        if threading.current_thread() is not threading.main_thread():
            return
        handlers = {signal.SIGINT: self._interrupt}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            handlers[signal.SIGHUP] = self._stop
        if not jax.distributed.is_initialized():  # Or JAX's runtime catches it.
            handlers[signal.SIGTERM] = self._stop
        for number, handler in handlers.items():
            loop.cleanup.callback(signal.signal, number, signal.signal(number, handler))

    def on_batch_end(self, loop: Loop) -> None:
        step = loop.progress.step
        if loop.validating or step == loop.step.total_steps:
            return
        # Counted from this start: after a signal that comes before any step, JAX waits for step 1.
        if self._signalled or multihost_utils.reached_preemption_sync_point(step - self._first_step):
            self.happened = loop.divergence.postponed = True
            raise CancelFit

    def _stop(self, *_: object) -> None:
        if jax.distributed.is_initialized():
            os.kill(os.getpid(), signal.SIGTERM)  # The runtime then has the hosts agree on a step.
        else:
            self._signalled = True

    def _interrupt(self, *_: object) -> None:
        if self.interrupted:
            os._exit(128 + signal.SIGINT)
        if self._progress.step == self._first_step:
            raise KeyboardInterrupt  # There is nothing to save.
        self.interrupted = True
        with contextlib.suppress(OSError):
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave without saving.\n")
        self._stop()
