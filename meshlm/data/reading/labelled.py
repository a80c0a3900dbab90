"""Sentences that are labelled with an attribute: their file formats, and the names that they use."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meshlm.data.reading.lines import read_plain_lines
from meshlm.data.reading.sources import ONE_TEXT_A_LINE, Example
from meshlm.data.reading.tables import Columns, Row, read_table
from meshlm.errors import UserError, suggestion

MAX_ATTRIBUTES = 1000
_HEADER = re.compile(r"\W*(attributes?|labels?|class|category|style|sentiment|polarity)\W*", re.IGNORECASE)
_COLUMNS = Columns(
    source="LabelledTsvFiles",
    first="text",
    second="attribute",
    is_header=lambda _, second: _HEADER.fullmatch(second),
    is_swapped=lambda first, second: _HEADER.fullmatch(first) and not _HEADER.fullmatch(second),
    refuse_more="set LabelledTsvFiles.references = True if they are right rewrites",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledTsvFiles:
    """Lines of text, tab, attribute, in which quotes are text. A file named `.csv` is read as CSV.

    Attributes:
        header: whether each file's first row names the columns. None means that it does not, but a row
            that looks like a header or a title is an error.
        references: whether further columns are right rewrites, for evaluation.
    """

    header: bool | None = None
    references: bool = False
    paired = False
    labelled = True

    def read(self, path: str) -> Iterator[Example | None]:
        columns = dataclasses.replace(_COLUMNS, refuse_more=None) if self.references else _COLUMNS
        for row in read_table(path, columns, self.header):
            yield None if row is None else _labelled_example(path, row)


def _labelled_example(path: str, row: Row) -> Example:
    text, attribute, *others = row.cells
    attribute = attribute.strip()
    if not attribute:
        fault = f"{text[:60]!r} has no attribute. Give it one, or remove the row."
    elif not text.strip():
        fault = f"the attribute {attribute[:60]!r} has no text before it. Remove the row."
    elif re.fullmatch(r'".*"', attribute):
        fault = f"the attribute {attribute[:60]} is in quotes. Remove them, or save the sheet as a .csv file."
    else:
        return Example(None, (text,), row.line, attribute, tuple(filter(str.strip, others)))
    raise UserError(f"{path}, line {row.line}: {fault}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttributeFiles:
    """A file of sentences for each attribute, named by their stem: `train` for `train.0` and `train.1`.

    Attributes:
        attributes: from each file's ending to its attribute.
    """

    attributes: Mapping[str, str]
    paired = False
    labelled = True

    def __post_init__(self) -> None:
        if len(set(self.attributes.values())) < 2:
            raise UserError(
                "AttributeFiles.attributes needs two attributes or more, as in {'.0': 'rude', '.1': 'civil'}."
            )

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(self.attributes)

    def read(self, path: str) -> Iterator[Example | None]:
        for suffix, attribute in self.attributes.items():
            for number, line in enumerate(read_plain_lines(path + suffix, ONE_TEXT_A_LINE), 1):
                yield Example(None, (line,), number, attribute) if line.strip() else None


def attribute_number(name: str | None, names: Sequence[str]) -> int:
    """The place of an attribute among the known ones."""
    if name in names:
        return names.index(name)
    if other := next((each for each in names if each.casefold() == str(name).casefold()), None):
        raise UserError(f"The attribute {name!r} differs only in letter case from {other!r}. Write that.")
    raise UserError(
        f"The attribute {name!r} is unknown. The attributes are {', '.join(map(repr, names))}."
        + suggestion(str(name).lower(), names)
    )


def find_attributes(examples: Iterable[tuple[str, Example | None]]) -> list[str]:
    """The sorted names in training examples, each given with its file. Refuses what looks mislabelled."""
    counts: collections.Counter[str] = collections.Counter()
    first_seen: dict[str, str] = {}
    spellings: dict[str, str] = {}
    below_first_line: set[str] = set()
    for path, example in examples:
        if example is None:
            continue
        name = str(example.attribute)
        counts[name] += 1
        if example.line != 1:
            below_first_line.add(name)
        if name in first_seen:
            continue
        place = first_seen[name] = f"{path}, line {example.line}"
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UserError(
                f"{place}: the attribute {name!r} differs only in letter case from {other!r} "
                f"({first_seen[other]}). Spell it one way."
            )
        if len(counts) > MAX_ATTRIBUTES:
            raise UserError(
                f"{place}: {name[:60]!r} makes over {MAX_ATTRIBUTES:,} attributes, the limit. "
                "Put the text first and the attribute second."
            )
    if len(counts) == 1:
        raise UserError(
            f"{place}, and every example after it, has the attribute {name!r}. Transfer needs sentences of "
            "two attributes or more."
        )
    if counts.total() >= 10 and (lone := [name for name, count in counts.items() if count == 1]):
        raise UserError(
            f"{first_seen[lone[0]]}: no other line has the attribute {lone[0][:60]!r}. Correct it if it is "
            "misspelt, remove it if it is a header or a title, and put the text before the attribute."
        )
    if counts.total() >= 10 and below_first_line and (top := sorted(counts.keys() - below_first_line)):
        raise UserError(
            f"{first_seen[top[0]]}: only first lines have the attribute {top[0][:60]!r}, so it looks like a "
            "header. Set the source's header = True, or remove those lines."
        )
    return sorted(counts)
