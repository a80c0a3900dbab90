"""Train a classifier and a language model that judge rewrites, into --gin.scorer_dir."""

import argparse
import dataclasses

from meshlm.cli import flags
from meshlm.cli.result import Result


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scorer_param",
        action="append",
        default=[],
        metavar="BINDING",
        help="a line of gin for both scorers, such as 'train_steps = 500'; repeatable",
    )


def run(arguments: argparse.Namespace) -> Result:
    from meshlm.evaluation.evaluator import describe_metrics
    from meshlm.run.scorer_training import train_scorers
    from meshlm.run.training import train

    summaries = train_scorers(flags.run_without_weights(arguments), train, arguments.scorer_param)
    lines = [
        f"{name}: step {each.final_step}  {describe_metrics(each.validation or {})}"
        for name, each in summaries.items()
    ]
    status = max((each.status for each in summaries.values()), default=0)
    if status:
        lines.append("A signal stopped the training, and the same command resumes it.")
    return Result(
        {name: dataclasses.asdict(each) for name, each in summaries.items()}, "\n".join(lines), status
    )
