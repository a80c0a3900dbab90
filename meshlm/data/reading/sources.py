"""Sources: the formats that examples are read from."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from meshlm.data.reading.lines import read_document, read_lines
from meshlm.errors import UserError, suggestion

_logger = logging.getLogger(__name__)

_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_SWAPPED_HEADER = re.compile(r"\W*(targets?|outputs?|tgt)\W+(inputs?|sources?|src)\W*", re.IGNORECASE)
_COLUMN_NAME = re.compile(
    r"(inputs?|targets?|sources?|outputs?|src|tgt|trg|texts?|labels?|questions?|answers?|prompts?"
    r"|completions?|responses?|sentences?|translations?|summary|article|document|reference)([ _]?text)?",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """Raw text: an input (None for plain text) and its targets. `line` is only for messages.

    A labelled sentence is plain text with an `attribute`, and perhaps `references`: right rewrites of it.
    """

    inputs: str | None
    targets: tuple[str, ...]
    line: int | None = dataclasses.field(default=None, compare=False)
    attribute: str | None = None
    references: tuple[str, ...] = ()


@runtime_checkable
class Source(Protocol):
    """A file format. Its attributes and its code are part of the token cache's key.

    A source that reads several files for one name lists their endings in an attribute `suffixes`. One whose
    examples have attributes has `labelled = True`.
    """

    @property
    def paired(self) -> bool:
        """Whether the examples have inputs."""

    def read(self, path: str) -> Iterator[Example | None]:
        """Yields one file's examples in order, and None for each blank line that it skips."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFiles:
    """Plain text, one example a line.

    Attributes:
        documents: each file is one example instead, with its newlines kept.
        skip_blank_lines: skip and count them. Otherwise each is an EOS, as word-level benchmarks count it.
    """

    documents: bool = False
    skip_blank_lines: bool = False

    def __post_init__(self) -> None:
        if self.documents and self.skip_blank_lines:
            raise UserError("TextFiles.documents keeps a file's text whole, so unset skip_blank_lines.")

    @property
    def paired(self) -> bool:
        return False

    def read(self, path: str) -> Iterator[Example | None]:
        if self.documents:
            yield Example(None, (read_document(path),))
            return
        for number, line in enumerate(read_lines(path), 1):
            yield None if self.skip_blank_lines and not line.strip() else Example(None, (line,), number)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TsvFiles:
    """Lines of input, tab, target. Quotes are text.

    Attributes:
        header: whether each file's first row names the columns. None means that it does not, but a row
            that looks like a header is an error.
    """

    header: bool | None = None

    @property
    def paired(self) -> bool:
        return True

    def read(self, path: str) -> Iterator[Example | None]:
        rows, warned = 0, False
        for number, line in enumerate(read_lines(path), 1):
            if not line.strip():
                yield None
                continue
            rows += 1
            if self.header and rows == 1:
                if _SWAPPED_HEADER.fullmatch(line):
                    raise UserError(
                        f"{path}, line {number}: the header {line!r} has the target first, but columns are "
                        "read by position. Put the input first."
                    )
                continue
            inputs, *others = line.split("\t")
            if not others:
                raise UserError(
                    f"{path}, line {number}: no tab in {line[:60]!r}. Each line must be input, tab, target. "
                    "Remove titles and notes, and save a spreadsheet as tab-separated text, not CSV."
                )
            if any(column.strip() for column in others[1:]):  # Spreadsheets add empty columns.
                raise UserError(
                    f"{path}, line {number}: {len(others) + 1} columns, where input and target make 2. "
                    "Remove the other tabs, or use JsonLinesFiles for text that holds tabs."
                )
            # Title rows can come before a header, so look a little beyond the first row.
            if rows <= 5 and self.header is not False and _names_columns(inputs, others[0]):
                raise UserError(
                    f"{path}, line {number}: {line!r} looks like a header. Make it the first row and set "
                    "TsvFiles.header = True, or set TsvFiles.header = False if it is an example."
                )
            if not warned and '"' in line and _quoted_by_spreadsheet(inputs, others[0], first=rows <= 2):
                warned = True
                _logger.warning(
                    "%s, line %d: quotes are kept as text, but these look like a spreadsheet's. "
                    "If they are, save the file again without quoting.",
                    path,
                    number,
                )
            yield Example(inputs, (others[0],), number)


def _quoted_by_spreadsheet(*cells: str, first: bool) -> bool:
    """Spreadsheets double the quotes inside a quoted cell, and some quote every cell from the start."""
    quoted = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    return any('"' in cell[1:-1] for cell in quoted) or (first and len(quoted) == len(cells))


def _names_columns(*cells: str) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip(' "')) for cell in cells)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonLinesFiles:
    """One JSON object a line.

    Attributes:
        input_field: the input's field, or None for plain text.
        target_field: the target's field. A list holds several targets, which become subsegments of one
            input, or separate examples if there is no input.
        separate_targets: make an example of each target in a list, with the input repeated.
    """

    input_field: str | None = "inputs"
    target_field: str = "targets"
    separate_targets: bool = False

    @property
    def paired(self) -> bool:
        return self.input_field is not None

    def read(self, path: str) -> Iterator[Example | None]:
        for number, line in enumerate(read_lines(path), 1):
            if not line.strip():
                yield None
                continue
            try:
                inputs, targets = self._parse(line)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            if self.separate_targets or inputs is None:
                yield from (Example(inputs, (target,), number) for target in targets)
            else:
                yield Example(inputs, targets, number)

    def _parse(self, line: str) -> tuple[str | None, tuple[str, ...]]:
        try:
            record = json.loads(line)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise UserError(f"not JSON ({cause}). Write one whole object on each line.") from None
        except RecursionError:
            raise UserError("JSON nested many hundreds of levels deep. Flatten the object.") from None
        if not isinstance(record, dict):
            raise UserError(f"{line[:60]!r} is not a JSON object. Write one object on each line.")
        inputs = None
        if self.input_field is not None:
            inputs = _text(_field(record, self.input_field, "input_field"), self.input_field)
        targets = _field(record, self.target_field, "target_field")
        if not isinstance(targets, list) or not targets:
            targets = [targets]
        return inputs, tuple(_text(target, self.target_field) for target in targets)


def _field(record: dict[str, Any], name: str, option: str) -> object:
    if name not in record:
        raise UserError(
            f"no field {name!r} among {list(record)[:10]}. "
            f"Add it, or set JsonLinesFiles.{option}.{suggestion(name, record)}"
        )
    return record[name]


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"field {name!r} holds {repr(value)[:60]}, which is not text. Make it a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"field {name!r} holds {value[error.start]!r}, half of a surrogate pair. Remove or complete it."
        ) from None
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelFiles:
    """Two files whose lines correspond, named by their stem: `train` for `train.en` and `train.de`."""

    input_suffix: str
    target_suffix: str

    def __post_init__(self) -> None:
        if self.input_suffix == self.target_suffix:
            raise UserError(
                f"ParallelFiles.input_suffix and target_suffix are both {self.input_suffix!r}. "
                "Give the endings of the two files, such as '.en' and '.de'."
            )

    @property
    def paired(self) -> bool:
        return True

    @property
    def suffixes(self) -> tuple[str, str]:
        return self.input_suffix, self.target_suffix

    def read(self, path: str) -> Iterator[Example | None]:
        paths = [path + suffix for suffix in self.suffixes]
        for number, (inputs, target) in enumerate(itertools.zip_longest(*map(read_lines, paths)), 1):
            if inputs is None or target is None:
                counts = [sum(1 for _ in read_lines(side)) for side in paths]
                raise UserError(
                    f"{paths[0]} has {counts[0]:,} lines but {paths[1]} has {counts[1]:,}. Parallel files "
                    "must match line for line: look for blank lines and stray carriage returns."
                )
            yield Example(inputs, (target,), number)
