"""Finds the raw examples of a problem's splits."""

from __future__ import annotations

import dataclasses
import glob
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from meshlm.data.holdout import Holdout
from meshlm.data.reading.lines import COLUMNAR, extension
from meshlm.data.reading.locations import is_url
from meshlm.data.reading.sources import Source
from meshlm.data.reading.split_files import SplitFiles
from meshlm.data.reading.splits import ShardedSource, Split
from meshlm.data.reading.tables import Table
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


def is_there(problem: Problem, split: str) -> bool:
    """Whether a split's text is at hand."""
    return (split == "validation" and problem.holds_out) or bool(_paths_if_there(problem, split))


def column_names(problem: Problem, split: str) -> list[str]:
    """Those of the two columns that are read from a split's first file, if it has a header."""
    if not isinstance(getattr(problem.source, "table", None), Table) or not is_named(problem, split):
        return []
    data: Any = find_split(problem, split)
    return list(data.source.table.columns(data.shards[0].name) or ())


def describe_columns(problem: Problem, split: str) -> str | None:
    if not (names := column_names(problem, split)):
        return None
    options = cast(Any, problem.source).table.options
    first, second = (each.partition(".")[2].removesuffix("_column") for each in options)
    return f"the {first} is the column {names[0]!r}, and the {second} is {names[1]!r}."


def refuse_other_order(problem: Problem, split: str, trained_on: Sequence[str]) -> None:
    """Without the training files, a header's columns are taken by position."""
    names, table = column_names(problem, split), getattr(problem.source, "table", None)
    swapped = any(a.casefold() == b.casefold() for a, b in zip(names, trained_on[::-1], strict=False))
    if table and swapped and not any(table.names):
        raise UserError(
            f"The {split} data has the columns {names}, and the model was trained on {list(trained_on)}. "
            + table.advice
        )


def _find(problem: Problem, split: str) -> tuple[Split, list[range]]:
    source, holdout, version = problem.source, None, problem.format_version
    if isinstance(source, TaskSource):
        raise UserError("A Task has its own vocabulary, so none can be learned. Unset Problem.vocabulary.")
    if problem.holds_out and split in ("train", "validation"):
        # Taking scattered lines out of continuous text would break up both parts.
        from_end, side = problem.rows == "stream", cast(Any, "kept" if split == "train" else "held")
        holdout = Holdout(problem.holdout, from_end, side, version > 1 and not from_end, source.paired)
        split = "train"
    if isinstance(source, ShardedSource):
        shards = source.shards(known_split(split), problem.data_dir)
        return Split(source, shards, type(source).__name__, holdout, version=version), []
    files = _files(problem, split)
    if version > 1:
        files = dataclasses.replace(files, source=_with_column_names(problem))
        _refuse_glob_of_other_splits(problem, files)
    elif not _has_plain_start(files):
        files = dataclasses.replace(files, source=dataclasses.replace(cast(Any, source), header=False))
    found, places = files.find(holdout)
    return dataclasses.replace(found, version=version), places


def _files(problem: Problem, split: str) -> SplitFiles:
    names, setting = problem.file_names(split), f"{split}_file"
    if not names:
        raise UserError(f"There is no {split} data. Set {setting}: --gin.{setting}=PATH.")
    source = cast(Source, problem.source)
    return SplitFiles(source, names, setting, problem.data_dir, problem.folder, problem.stand_ins or {})


def _paths_if_there(problem: Problem, split: str) -> list[str]:
    """A model can be evaluated without its training files, and trained without its test files."""
    try:
        return [path for paths in _files(problem, split).paths() for path in paths]
    except UserError:
        return []


def _with_column_names(problem: Problem) -> Source:
    """The first training file's header names the columns for every file."""
    source: Any = problem.source
    table = getattr(source, "table", None)
    if not isinstance(table, Table) or any(table.names):
        return source
    paths = [path for split in SPLITS for path in _paths_if_there(problem, split)[:2]]
    if not _paths_if_there(problem, "train"):
        return source
    if table.header is None and extension(paths[0]) not in COLUMNAR:
        _refuse_swapped_headers(table, paths)
        return source
    if not (names := table.columns(paths[0])):
        return source
    settings = (option.partition(".")[2] for option in table.options)
    return dataclasses.replace(source, header=None, **dict(zip(settings, names, strict=True)))


def _has_plain_start(files: SplitFiles) -> bool:
    """False if a table's first row only looks like a header. In format 1, such a row is an example."""
    table = getattr(files.source, "table", None)
    if isinstance(table, Table) and table.header is None and not any(table.names):
        paths = [path for each in files.paths() for path in each]
        try:
            for path in paths:
                table.columns(path)
        except UserError:
            return False
    return True


def _refuse_swapped_headers(table: Table, paths: Sequence[str]) -> None:
    """Files that begin with the same two cells in another order have headers, whatever their names."""
    firsts = {path: next(filter(None, table.read(path)), None) for path in paths}
    cells = {tuple(row.cells): path for path, row in firsts.items() if row and row.cells[0] != row.cells[1]}
    for pair, path in cells.items():
        if pair[::-1] in cells:
            raise UserError(
                f"{path} and {cells[pair[::-1]]} begin with {list(pair)} in different orders, so those "
                f"look like headers. {table.advice}"
            )


def _refuse_glob_of_other_splits(problem: Problem, files: SplitFiles) -> None:
    """To name one file for two splits is a choice. A glob that takes it in is an accident."""
    if files.setting != "train_file" or not any(map(glob.has_magic, files.names)):
        return
    for split in ("validation", "test"):
        others = set(map(_resolved, _paths_if_there(problem, split)))
        for name, paths in zip(files.names, files.paths(), strict=True) if others else ():
            shared = [path for path in paths if _resolved(path) in others and not path.endswith(name)]
            if shared and name not in problem.file_names(split):
                raise UserError(
                    f"train_file = {name!r} takes in {shared[0]}, which is {split} data. Narrow the glob, or "
                    "move that file."
                )


def _resolved(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def known_split(split: str) -> str:
    if split not in SPLITS:
        raise UserError(f"The split is {split!r}, not one of {SPLITS}.{suggestion(split, SPLITS)}")
    return split
