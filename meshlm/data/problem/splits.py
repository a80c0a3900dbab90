"""Finds the raw examples of a problem's splits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from meshlm.data.reading.split_files import SplitFiles
from meshlm.data.reading.splits import Holdout, ShardedSource, Split
from meshlm.data.task_source import TaskSource
from meshlm.errors import UserError, suggestion

if TYPE_CHECKING:
    from meshlm.data.problem.settings import Problem

SPLITS = ("train", "validation", "test")


def is_named(problem: Problem, split: str) -> bool:
    if isinstance(problem.source, ShardedSource):
        return problem.source.has_split(known_split(split))
    return bool(problem.file_names(split))


def find_split(problem: Problem, split: str) -> Split:
    return _find(problem, split)[0]


def training_splits(problem: Problem) -> dict[str, Split]:
    """The training split, or each member of the mixture."""
    whole, places = _find(problem, "train")
    if problem.mixing is None:
        return {"train": whole}
    return dict(zip(problem.file_names("train"), map(whole.narrowed, places), strict=True))


def _find(problem: Problem, split: str) -> tuple[Split, list[range]]:
    source, holdout = problem.source, None
    if isinstance(source, TaskSource):
        raise UserError("A Task has its own vocabulary, so none can be learned. Unset Problem.vocabulary.")
    if problem.holds_out and split in ("train", "validation"):
        # Taking scattered lines out of continuous text would break up both parts.
        holdout = Holdout(problem.holdout, problem.rows == "stream", "kept" if split == "train" else "held")
        split = "train"
    if isinstance(source, ShardedSource):
        shards = source.shards(known_split(split), problem.data_dir)
        return Split(source, shards, type(source).__name__, holdout), []
    names, setting = problem.file_names(split), f"{split}_file"
    if not names:
        raise UserError(f"There is no {split} data. Set {setting}: --gin.{setting}=PATH.")
    return SplitFiles(source, names, setting, problem.data_dir, problem.folder, problem.stand_ins or {}).find(
        holdout
    )


def known_split(split: str) -> str:
    if split not in SPLITS:
        raise UserError(f"The split is {split!r}, not one of {SPLITS}.{suggestion(split, SPLITS)}")
    return split
