"""Makes each contender's copy of a pretrained model, once for a work folder."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.options import Options
from benchmarks.harness.processes import Command, run


class Pretrained(NamedTuple):
    """A name on the Hugging Face hub, and the text that goes before each input."""

    name: str
    prefix: str = ""


def for_meshlm(options: Options, model: Pretrained) -> Path:
    macros = {"Problem.task_prefix": model.prefix} if model.prefix else {}
    return _made_once(
        options,
        model,
        "meshlm",
        lambda x: options.meshlm("import", model.name, f"--model_dir={x}", macros=macros),
    )


def for_ctranslate2(options: Options, model: Pretrained, weight_type: str) -> Path:
    return _made_once(
        options,
        model,
        f"ctranslate2-{weight_type}",
        lambda folder: options.peer("ctranslate2_import", model.name, folder, weight_type),
    )


def _made_once(options: Options, model: Pretrained, kind: str, command: Callable[[Path], Command]) -> Path:
    folder = options.work_dir / "models" / Path(model.name).name / kind
    if not folder.exists():
        print(f"  Making {folder}", file=sys.stderr)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        run(command(partial))
        partial.rename(folder)
    return folder
