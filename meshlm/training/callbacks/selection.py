"""Callbacks that act on the best validation so far: checkpoints and early stopping."""

import dataclasses
import logging
import math

from meshlm.errors import UserError, require_positive, suggestion
from meshlm.training.checkpoints import CheckpointStore
from meshlm.training.events import Callback, CancelFit
from meshlm.training.loop import Loop

_logger = logging.getLogger(__name__)


def _check_metric(loop: Loop, metric: str) -> None:
    if loop.evaluator is not None and metric not in (known := loop.evaluator.metric_names):
        hint = suggestion(metric, known) or f" It gives {', '.join(known)}; Evaluation.metrics adds more."
        raise UserError(f"Validation gives no metric {metric!r}.{hint}")


def _rank(loop: Loop, metric: str, maximize: bool | None) -> float | None:
    """This validation's metric, signed so that lower is better."""
    if loop.metrics is None or not math.isfinite(loop.metrics[metric]):
        return None
    if maximize is None:
        maximize = not metric.endswith(("loss", "perplexity"))
    return -loop.metrics[metric] if maximize else loop.metrics[metric]


class Checkpoints(Callback):
    """Saves every `period` steps, at each new best validation, and at the end. Put it after other callbacks.

    Args:
        period: None saves at each validation instead.
        keep: how many of the latest to keep besides the best, or None for all.
        best_metric: the validation metric that says which is best.
        maximize: whether higher is better. By default it is, except for losses and perplexities.
    """

    def __init__(
        self,
        store: CheckpointStore,
        *,
        period: int | None = None,
        keep: int | None = 3,
        best_metric: str = "loss",
        maximize: bool | None = None,
    ) -> None:
        require_positive(period=period, keep=keep)
        self.store, self.period, self.keep = store, period, keep
        self.best_metric, self.maximize = best_metric, maximize

    def on_fit_start(self, loop: Loop) -> None:
        _check_metric(loop, self.best_metric)
        self._saved_step = max(self.store.steps(), default=None)
        best = self.store.best_step()
        self._best = None if best is None else self.store.record(best).rank
        self.store.prune(self.keep)
        loop.cleanup.callback(self.store.wait)

    def on_batch_end(self, loop: Loop) -> None:
        # A step that is to be validated is saved afterwards, so that a resumed run never misses a validation.
        if loop.validating or loop.validation_due:
            return
        if loop.progress.batch == 0 if self.period is None and loop.evaluator is None else self._due(loop):
            self._save(loop, None)

    def on_validation_end(self, loop: Loop) -> None:
        rank = _rank(loop, self.best_metric, self.maximize)
        improved = rank is not None and (self._best is None or rank < self._best)
        if improved:
            self._best = rank
        if improved or self.period is None or self._due(loop):
            self._save(loop, rank)

    def on_fit_end(self, loop: Loop) -> None:
        self._save(loop, None)

    def _due(self, loop: Loop) -> bool:
        return self.period is not None and loop.progress.step % self.period == 0

    def _save(self, loop: Loop, rank: float | None) -> None:
        if loop.progress.step != self._saved_step:
            loop.settle()
            self.store.save(loop.state._asdict(), loop.progress, rank=rank, keep=self.keep)
            self._saved_step = loop.progress.step


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping(Callback):
    """Ends the fit once `patience` validations in a row have not bettered `metric` by over `min_delta`."""

    metric: str = "loss"
    patience: int = 3
    min_delta: float = 0.0
    maximize: bool | None = None

    def __post_init__(self) -> None:
        require_positive(patience=self.patience)

    def on_fit_start(self, loop: Loop) -> None:
        if loop.evaluator is None:
            raise UserError("EarlyStopping needs validation data. Set validation_file.")
        _check_metric(loop, self.metric)
        self._stop_if_stale(loop)

    def on_validation_end(self, loop: Loop) -> None:
        if loop.metrics is None:
            return
        state, rank = self._state(loop), _rank(loop, self.metric, self.maximize)
        if rank is not None and (state["best"] is None or rank < state["best"] - self.min_delta):
            state.update(best=rank, stale=0)
        else:
            state["stale"] += 1
        self._stop_if_stale(loop)

    def _state(self, loop: Loop) -> dict:
        return loop.progress.callbacks.setdefault(f"early_stopping/{self.metric}", {"best": None, "stale": 0})

    def _stop_if_stale(self, loop: Loop) -> None:
        if self._state(loop)["stale"] >= self.patience:
            _logger.info("Stopping early: %s has not improved in %d validations.", self.metric, self.patience)
            raise CancelFit
