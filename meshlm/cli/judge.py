"""Score any system's rewrites to another attribute, beside copying the input and deleting words."""

import argparse

from meshlm.cli import flags
from meshlm.cli.result import Result
from meshlm.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "files", "Repeat these together to judge several directions as one set."
    )
    group.add_argument("--input_file", **flags.FILE, action="append", required=True, help="the sentences")
    group.add_argument("--rewrite_file", **flags.FILE, action="append", required=True, help="their rewrites")
    group.add_argument(
        "--target_attribute", metavar="NAME", action="append", required=True, help="what those should have"
    )
    group.add_argument(
        "--reference_files", **flags.FILE, action="append", nargs="+", default=[], help="right rewrites"
    )


def run(arguments: argparse.Namespace) -> Result:
    from meshlm.cli import line_files
    from meshlm.data import read_lines
    from meshlm.data.transfer.names import attribute_number
    from meshlm.evaluation.scorers import beside_baselines
    from meshlm.run.evaluating import open_judge

    groups = [arguments.input_file, arguments.rewrite_file, arguments.target_attribute]
    groups.append(arguments.reference_files or [[]] * len(groups[0]))
    if len(set(map(len, groups))) > 1:
        raise UserError(
            "Give --input_file, --rewrite_file, --target_attribute and any --reference_files equally often."
        )
    rows = []
    for source, rewrite, attribute, references in zip(*groups, strict=True):
        paths = [str(line_files.rereadable(path)) for path in (source, rewrite, *references)]
        if not line_files.count_lines(*paths):
            raise UserError(f"{source} is empty. Give a file with one sentence a line.")
        rows += [(a, b, attribute, rest) for a, b, *rest in zip(*map(read_lines, paths), strict=True)]
    sources, rewrites, attributes, references = zip(*rows, strict=True)
    references = references if arguments.reference_files else None

    if not (arguments.model_dir or arguments.gin_file):
        arguments.gin_file = ["gin/problems/labelled_tsv.gin"]
    opened = flags.run_without_weights(arguments)
    known = opened.vocabularies.attributes if opened.saved else ()
    for name in arguments.target_attribute if known else ():
        attribute_number(name, known)
    judge = open_judge(opened, known)
    systems = {"rewrites": rewrites, **judge.baselines(sources, attributes)}
    found = {name: judge(sources, texts, attributes, references) for name, texts in systems.items()}
    lines = [" " * 20 + "".join(f"{name:>10}" for name in found)]
    for name, value in found["rewrites"].overall.items():
        cells = (
            [f"  {value}"]
            if isinstance(value, str)
            else [f"{x.overall[name]:>10.4g}" for x in found.values()]
        )
        lines.append(f"{name:<20}{''.join(cells)}")
    return Result({"examples": len(rows), **beside_baselines(found.pop("rewrites"), found)}, "\n".join(lines))
