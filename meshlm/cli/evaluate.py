"""Evaluate checkpoints on a whole split, and save the results for each example."""

import argparse
import logging
from typing import Any

from meshlm.cli import cluster, flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    flags.add_checkpoint(parser, "all, ")
    cluster.add_flags(parser)


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    from meshlm.config.agreement import check_data_agrees
    from meshlm.evaluation.evaluator import describe_metrics
    from meshlm.mesh.hosts import is_chief, on_chief

    folder, split = flags.model_folder(arguments), arguments.split
    opened = flags.trained_run(arguments)
    rows, lines = [], []
    with opened.config.active():
        evaluator = opened.evaluator(split)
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
                path = folder.write_results(split, step, results)
                logging.getLogger(__name__).info("The results for each example are in %s.", path)
    return rows if every else rows[0], "\n".join(lines)
