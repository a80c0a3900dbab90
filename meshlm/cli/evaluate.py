"""Evaluate checkpoints on a whole split, and save the results for each example."""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING, Any

from meshlm.cli import cluster, flags
from meshlm.cli.result import Result

if TYPE_CHECKING:
    from meshlm.evaluation import Results
    from meshlm.training.folder import ModelFolder

_logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    flags.add_checkpoint(parser, "all, ")
    cluster.add_flags(parser)


def run(arguments: argparse.Namespace) -> Result:
    from meshlm.config.agreement import check_data_agrees
    from meshlm.config.evaluating import make_evaluator
    from meshlm.evaluation.evaluator import describe_metrics
    from meshlm.mesh.hosts import is_chief, on_chief

    folder, split = flags.model_folder(arguments), arguments.split
    opened = flags.trained_run(arguments)
    rows, lines = [], []
    with opened.config.active():
        evaluator = make_evaluator(opened, split)
        check_data_agrees(opened, evaluator.dataset)
        every = arguments.checkpoint == "all"
        # With no checkpoint at all, asking for the latest says so.
        chosen: list[Any] = on_chief(opened.store.steps) if every else [arguments.checkpoint]
        for checkpoint in chosen or ["latest"]:
            weights, step = opened.weights(checkpoint)
            results = evaluator(weights)
            rows.append({"step": step, "split": split, **results.metrics})
            lines.append(f"step {step}  {split}  {describe_metrics(results.metrics)}")
            lines += [
                f"  {name}: {value}" for name, value in results.metrics.items() if isinstance(value, str)
            ]
            if is_chief():
                _save(folder, split, step, results)
    return Result(rows if every else rows[0], "\n".join(lines))


def _save(folder: ModelFolder, split: str, step: int | str, results: Results) -> None:
    """Someone else's folder may be read-only, and its metrics are still wanted."""
    try:
        _logger.info("The results for each example are in %s.", folder.write_results(split, step, results))
    except OSError as error:
        _logger.warning(
            "The results for each example cannot be saved in %s: %s.", folder.path, error.strerror
        )
