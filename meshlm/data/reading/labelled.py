"""Sentences that are labelled with an attribute: their file formats, and the names that they use."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meshlm.data.reading.lines import read_lines
from meshlm.data.reading.sources import Example
from meshlm.errors import UserError, suggestion

MAX_ATTRIBUTES = 1000
_HEADER = re.compile(r"\W*(attributes?|labels?|class|category|style|sentiment)\W*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledTsvFiles:
    """Lines of text, tab, attribute. Quotes are text.

    Attributes:
        header: whether each file's first row names the columns. None means that it does not, but a row
            that looks like a header is an error.
        references: whether further columns are right rewrites, for evaluation.
    """

    header: bool | None = None
    references: bool = False
    paired = False
    labelled = True

    def read(self, path: str) -> Iterator[Example | None]:
        rows = 0
        for number, line in enumerate(read_lines(path), 1):
            if not line.strip():
                yield None
                continue
            rows += 1
            if not (self.header and rows == 1):
                try:
                    yield self._parse(line, number, may_be_header=rows <= 5 and self.header is not False)
                except UserError as error:
                    raise UserError(f"{path}, line {number}: {error}") from None

    def _parse(self, line: str, number: int, may_be_header: bool) -> Example:
        text, attribute, *others = *line.split("\t"), ""
        references = tuple(column for column in others if column.strip())  # Spreadsheets add empty columns.
        if not attribute.strip():
            raise UserError(
                f"{line[:60]!r} has no attribute. Each line must be text, tab, attribute. Remove titles and "
                "notes, and save a spreadsheet as tab-separated text, not CSV."
            )
        if not text.strip():
            raise UserError(f"the attribute {attribute[:60]!r} has no text before it. Remove the line.")
        if references and not self.references:
            raise UserError(
                f"{len(others) + 1} columns, where text and attribute make 2. Remove the other tabs, or set "
                "LabelledTsvFiles.references = True if they are right rewrites."
            )
        if may_be_header and _HEADER.fullmatch(attribute):
            raise UserError(
                f"{line!r} looks like a header. Make it the first row and set LabelledTsvFiles.header = "
                "True, or set LabelledTsvFiles.header = False if it is an example."
            )
        if re.fullmatch(r'".*"', attribute.strip()):
            raise UserError(
                f"the attribute {attribute[:60]} is in quotes. Save the file again without quoting."
            )
        return Example(None, (text,), number, attribute.strip(), references)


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
            for number, line in enumerate(read_lines(path + suffix), 1):
                yield Example(None, (line,), number, attribute) if line.strip() else None


def attribute_number(name: str | None, names: Sequence[str]) -> int:
    """The place of an attribute among the known ones."""
    if name not in names:
        raise UserError(
            f"The attribute {name!r} is unknown. The attributes are {', '.join(map(repr, names))}."
            + suggestion(str(name).lower(), names)
        )
    return names.index(name)


def find_attributes(examples: Iterable[tuple[str, Example | None]]) -> list[str]:
    """The sorted names in training examples, each given with its file. Refuses what looks mislabelled."""
    counts: collections.Counter[str] = collections.Counter()
    first_seen: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for path, example in examples:
        if example is None:
            continue
        name = str(example.attribute)
        counts[name] += 1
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
    return sorted(counts)
