"""Write the log-probability of each target line, given its input line."""

import argparse
import itertools
import json

from meshlm.cli import cluster, flags
from meshlm.cli.result import Result
from meshlm.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input_file", **flags.FILE, help="inputs, or prompts; a language model needs none")
    parser.add_argument("--target_file", **flags.FILE, required=True)
    parser.add_argument(
        "--output_file", **flags.FILE, required=True, help="JSON lines: log_probability, tokens"
    )
    flags.add_target_attribute(parser)
    flags.add_checkpoint(parser)
    cluster.add_flags(parser)


def run(arguments: argparse.Namespace) -> Result:
    from meshlm.cli import line_files

    (texts, targets), total = line_files.open_inputs(
        arguments.input_file, arguments.target_file, output=arguments.output_file
    )
    assert targets is not None
    predictor = flags.predictor(arguments)
    if predictor.paired and texts is None:
        raise UserError("This model scores a target given an input. Pass --input_file.")
    scores = predictor.stream_scores(
        texts or itertools.repeat("", total), targets, target_attribute=arguments.target_attribute
    )
    return line_files.write_lines(
        arguments.output_file, (json.dumps(each._asdict()) for each in scores), total
    )
