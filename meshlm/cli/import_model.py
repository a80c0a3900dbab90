"""Make a model folder from a Hugging Face or Mesh TensorFlow model."""

import argparse
import dataclasses
from typing import Any

from meshlm.cli import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Hugging Face name or folder, or a Mesh TensorFlow model folder"
    )
    parser.add_argument(
        "--vocabulary",
        metavar="FILE",
        help="a SentencePiece model, a tokenizer.json, or `ids` for text that is ids with spaces between",
    )


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    from meshlm.config.importing import import_model

    folder, settings = flags.model_folder(arguments), flags.settings(arguments)
    imported = import_model(arguments.source, folder, settings, arguments.vocabulary)
    text = f"Imported {arguments.source} into {folder.path}: {imported.parameters:,} parameters."
    return dataclasses.asdict(imported), text
