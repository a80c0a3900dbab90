"""Sources: the formats that examples are read from."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from meshlm.data.reading.lines import read_document, read_lines, read_plain_lines, warn_once
from meshlm.data.reading.tables import Columns, read_table
from meshlm.errors import UserError, suggestion

# Python's own limit depends on its version and on the depth of the caller.
MAX_JSON_DEPTH = 100

ONE_TEXT_A_LINE = "Save the texts alone, one on each line."

_INPUT = re.compile(r"(inputs?|sources?|src)([ _]?text)?", re.IGNORECASE)
_TARGET = re.compile(r"(targets?|outputs?|tgt|trg)([ _]?text)?", re.IGNORECASE)
_COLUMN_WORD = (
    "(?:input|target|source|output|src|tgt|trg|text|label|question|answer|prompt|completion|response|"
    "instruction|sentence|translation|summary|article|highlight|document|reference|original|column|"
    "english|german|french|spanish|italian|portuguese|dutch|russian|czech|polish|romanian|turkish|arabic|"
    "hindi|chinese|japanese|korean|deutsch|englisch|français|anglais|español|inglés)s?"
)
_LANGUAGE_CODE = "(?:en|de|fr|es|it|pt|nl|ru|cs|pl|ro|tr|ar|zh|ja|ko|eng|deu|fra|spa)"
_COLUMN_NAME = re.compile(
    rf"(?:{_COLUMN_WORD}|{_LANGUAGE_CODE})(?:[ _-]?(?:{_COLUMN_WORD}|{_LANGUAGE_CODE}|\d))?", re.IGNORECASE
)
_PAIR = Columns(
    source="TsvFiles",
    first="input",
    second="target",
    is_header=lambda first, second: _COLUMN_NAME.fullmatch(first) and _COLUMN_NAME.fullmatch(second),
    is_swapped=lambda first, second: _TARGET.fullmatch(first) and _INPUT.fullmatch(second),
    refuse_more="use JsonLinesFiles",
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
        advice = "Set Problem.source to @TsvFiles(), @LabelledTsvFiles() or @JsonLinesFiles() to read fields."
        for number, line in enumerate(read_plain_lines(path, advice), 1):
            yield None if self.skip_blank_lines and not line.strip() else Example(None, (line,), number)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TsvFiles:
    """Lines of input, tab, target, in which quotes are text. A file named `.csv` is read as CSV.

    Attributes:
        header: whether each file's first row names the columns. None means that it does not, but a row
            that looks like a header or a title is an error.
    """

    header: bool | None = None

    @property
    def paired(self) -> bool:
        return True

    def read(self, path: str) -> Iterator[Example | None]:
        warned = False
        for row in read_table(path, _PAIR, self.header):
            if row is None:
                yield None
                continue
            inputs, target = row.cells[:2]
            if not warned and (warned := not (inputs.strip() and target.strip())):
                warn_once(
                    f"{path}, line {row.line}: a row with an empty input or target is read as an example. "
                    "Remove such rows if they are notes or gaps."
                )
            yield Example(inputs, (target,), row.line)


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
            too_deep = line.count("[") + line.count("{") > MAX_JSON_DEPTH and _is_too_deep(record)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise UserError(f"not JSON ({cause}). Write one whole object on each line.") from None
        except RecursionError:
            too_deep = True
        if too_deep:
            raise UserError(f"JSON nested over {MAX_JSON_DEPTH} levels deep, the limit. Flatten the object.")
        if not isinstance(record, dict):
            raise UserError(f"{line[:60]!r} is not a JSON object. Write one object on each line.")
        inputs = None
        if self.input_field is not None:
            inputs = _text(_field(record, self.input_field, "input_field"), self.input_field)
        targets = _field(record, self.target_field, "target_field")
        if not isinstance(targets, list) or not targets:
            targets = [targets]
        return inputs, tuple(_text(target, self.target_field) for target in targets)


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return any(isinstance(each, dict | list) for each in level)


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
    """Two files whose lines correspond, named by their stem: `train` for `train.en` and `train.de`.

    Attributes:
        input_suffix: the ending of the file of inputs, such as `.en`.
        target_suffix: the ending of the file of targets, such as `.de`.
    """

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
        sides = [read_plain_lines(side, ONE_TEXT_A_LINE) for side in paths]
        for number, (inputs, target) in enumerate(itertools.zip_longest(*sides), 1):
            if inputs is None or target is None:
                counts = [sum(1 for _ in read_lines(side)) for side in paths]
                raise UserError(
                    f"{paths[0]} has {counts[0]:,} lines but {paths[1]} has {counts[1]:,}. Parallel files "
                    "must match line for line: look for a title, blank lines and stray carriage returns."
                )
            yield Example(inputs, (target,), number)
