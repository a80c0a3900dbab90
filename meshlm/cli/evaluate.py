"""Evaluate checkpoints on a whole split, and save the results for each example."""

import argparse
import logging
from typing import Any

from meshlm.cli import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    flags.add_checkpoint(parser, "all, ")


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    from meshlm.config.run import Run
    from meshlm.evaluation import describe_metrics

    folder, split = flags.model_folder(arguments), arguments.split
    opened = Run(folder, flags.settings(arguments), stored=True)
    rows, lines = [], []
    with opened.config.active():
        evaluator = opened.evaluator(split)
        every = arguments.checkpoint == "all"
        # With no checkpoint at all, asking for the latest says so.
        chosen: list[Any] = opened.store.steps() if every else [arguments.checkpoint]
        for checkpoint in chosen or ["latest"]:
            weights, step = opened.weights(checkpoint)
            results = evaluator(weights)
            rows.append({"step": step, "split": split, **results.metrics})
            lines.append(f"step {step}  {split}  {describe_metrics(results.metrics)}")
            lines += [
                f"  {name}: {value}" for name, value in results.metrics.items() if isinstance(value, str)
            ]
            path = folder.write_results(split, step, results)
            logging.getLogger(__name__).info("The results for each example are in %s.", path)
    return rows if every else rows[0], "\n".join(lines)
