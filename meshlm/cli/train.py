"""Train into --model_dir, or resume what is there."""

import argparse
import dataclasses
import logging

from meshlm.cli import cluster, flags
from meshlm.cli.result import Result


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow_config_change",
        action="store_true",
        help="resume although the settings or the data have changed",
    )
    parser.add_argument(
        "--dump_graph", metavar="DIR", help="first write the forward and training graphs as DOT, and the HLO"
    )
    parser.add_argument(
        "--checkpoint",
        metavar="STEP",
        help="go on from this step, or from best, and set later checkpoints aside",
    )
    parser.add_argument(
        "--may_be_unused",
        action="append",
        default=[],
        metavar="KEY",
        help="accept this setting if it has no effect; a sweep passes those that only other variants read",
    )
    cluster.add_flags(parser, preemptible=True)


def run(arguments: argparse.Namespace) -> Result:
    from meshlm.evaluation.evaluator import describe_metrics
    from meshlm.run.training import train
    from meshlm.training import CheckpointStore

    folder = flags.model_folder(arguments)
    try:
        summary = train(
            folder,
            flags.settings(arguments),
            allow_config_change=arguments.allow_config_change,
            dump_graph=arguments.dump_graph,
            checkpoint=arguments.checkpoint,
        )
    except KeyboardInterrupt:
        steps = CheckpointStore(folder.path / "checkpoints").steps()
        start = f"goes on from step {steps[-1]:,}" if steps else "starts anew, as no step has been saved"
        logging.getLogger(__name__).info("The same command %s.", start)
        raise
    text = f"Step {summary.final_step} is saved in {folder.path}."
    if summary.preempted and not folder.has_checkpoints():
        text = f"The scorers are saved in {folder.path} as far as they have got."
    if summary.preempted:
        text += " A signal stopped the run, and the same command resumes it."
    elif summary.validation:
        text += f"\nValidation: {describe_metrics(summary.validation)}"
    if skipped := summary.skipped_steps:
        text += f"\nUpdates skipped as spikes: {len(skipped):,}, the last at step {skipped[-1]}."
    if summary.best_step not in (None, summary.final_step):
        text += f"\nThe best checkpoint is {summary.best_step}, which the other commands will use."
    return Result(dataclasses.asdict(summary), text, summary.status)
