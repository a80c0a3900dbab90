"""Refuses a problem whose settings do not go together."""

from __future__ import annotations

import typing

from meshlm.data.dataset import RowKind
from meshlm.data.reading.splits import ShardedSource, is_labelled
from meshlm.data.task_source import TaskSource
from meshlm.errors import UserError, require_positive, suggestion

if typing.TYPE_CHECKING:
    from meshlm.data.problem.settings import Problem


def check_problem(problem: Problem) -> None:
    require_positive(sequence_length=problem.sequence_length, input_length=problem.input_length)
    if problem.rows not in (kinds := typing.get_args(RowKind)):
        raise UserError(
            f"Problem.rows is {problem.rows!r}, not one of {kinds}.{suggestion(problem.rows, kinds)}"
        )
    if not 0 <= problem.holdout < 1:
        raise UserError(f"Problem.holdout is {problem.holdout}. Give a fraction from 0 to below 1.")
    if problem.format_version not in (1, 2):
        raise UserError(f"Problem.format_version is {problem.format_version}. Give 1 or 2.")
    source = type(problem.source).__name__
    _check_source(problem, source)
    _check_inputs(problem, source)
    _check_order(problem)


def _check_source(problem: Problem, source: str) -> None:
    if is_labelled(problem.source) != (problem.attributes is not None):
        raise UserError(
            f"Problem.attributes goes with a source of labelled sentences, and {source} is "
            + ("not one. Set it to None." if problem.attributes else "one. Set it to @Attributes().")
        )
    for option in ("noise", "task_prefix", "input_length", "mixing", "streaming"):
        if getattr(problem, option) and problem.attributes:
            raise UserError(f"Problem.{option} does not apply to labelled sentences. Remove it.")
    for option in ("train_file", "validation_file", "test_file", "folder", "stand_ins", "mixing"):
        if getattr(problem, option) and isinstance(problem.source, ShardedSource | TaskSource):
            raise UserError(f"Problem.{option} is for files, and {source} finds its own data. Remove it.")
    for option in ("noise", "task_prefix", "holdout"):
        if getattr(problem, option) and isinstance(problem.source, TaskSource):
            raise UserError(f"Problem.{option} does not apply to a Task, which defines its data. Remove it.")


def _check_inputs(problem: Problem, source: str) -> None:
    if problem.noise is not None and problem.source.paired:
        raise UserError(f"Problem.noise is for plain text, but {source} has inputs. Set it to None.")
    if problem.rows == "stream" and problem.paired:
        raise UserError("Problem.rows = 'stream' is for plain text without noise. Use 'packed'.")
    if problem.input_vocabulary is not None and not problem.source.paired:
        raise UserError(f"Problem.input_vocabulary is set, but {source} has no inputs. Set it to None.")
    if problem.separator is False and (not problem.source.paired or isinstance(problem.source, TaskSource)):
        raise UserError(f"Problem.separator = False is for pairs of texts, which {source} does not give.")
    for option in ("task_prefix", "input_length"):
        if getattr(problem, option) and not problem.paired:
            raise UserError(
                f"Problem.{option} applies to inputs, and {source} without noise has none. Remove it."
            )


def _check_order(problem: Problem) -> None:
    in_order = problem.rows == "stream" and not (problem.shuffle or problem.streaming or problem.mixing)
    if problem.parallel_streams and not in_order:
        raise UserError(
            "Problem.parallel_streams reads one cached text in order. Set Problem.rows = 'stream' and "
            "Problem.shuffle = False, with no streaming or mixing."
        )
    if problem.streaming and problem.holds_out:
        raise UserError(
            "Problem.holdout has to count all the training data, which Problem.streaming avoids reading. "
            "Give validation data, or set Problem.holdout = 0."
        )
    names = problem.file_names("train")
    if problem.mixing is None or not names:
        return
    if len(set(names)) < max(len(names), 2):
        raise UserError(
            "Problem.mixing needs train_file to be a list of two or more different names or globs, one for "
            "each member."
        )
    if problem.mixing.weights is not None and len(problem.mixing.weights) != len(names):
        raise UserError(
            f"Mixing.weights has {len(problem.mixing.weights)} weights for the {len(names)} members in "
            "train_file. Give one for each."
        )
