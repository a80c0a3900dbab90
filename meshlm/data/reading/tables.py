"""The rows of a table of two columns: tab-separated text, or a spreadsheet's CSV."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from meshlm.data.reading import lines
from meshlm.data.reading.lines import extension, read_lines, warn_once
from meshlm.errors import UserError

_DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon"}
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
_NAME = re.compile(r"[^\W\d]\w*(?:[ -]\w+)?")
# A file's delimiter and header are judged by this many rows.
_SAMPLE = 100


class Row(NamedTuple):
    """Two cells or more, and the line on which they begin."""

    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Columns:
    """What a source expects of a table.

    Attributes:
        source: the class whose `header` option messages name.
        first: what the first column holds.
        second: what the second holds.
        is_header: whether a row's first two cells name columns.
        is_swapped: whether a header's first two cells name them in the other order.
        refuse_more: advice on further columns, or None if they are allowed.
    """

    source: str
    first: str
    second: str
    is_header: Callable[[str, str], object]
    is_swapped: Callable[[str, str], object]
    refuse_more: str | None


def read_table(path: str, columns: Columns, header: bool | None) -> Iterator[Row | None]:
    """Yields the rows after any header, and None for each empty one."""
    is_csv = extension(path) == ".csv"
    delimiter = _find_delimiter(path) if is_csv else "\t"
    rows = _csv_rows(path, delimiter) if is_csv else _tsv_rows(path)
    names: list[str] | None = None
    start: list[Row] = []
    for row in rows:
        if not any(map(str.strip, row.cells)):
            yield None
            continue
        if len(row.cells) != 2:
            _check_width(path, row, columns, delimiter, is_csv)
        if len(start) < _SAMPLE and header is not False:
            start.append(Row(row.line, [cell[:200] for cell in row.cells[:2]]))
            _check_start(path, start, columns, bool(header))
        if header and names is None:
            names = row.cells
        elif row.cells == names:
            raise UserError(f"{path}, line {row.line}: the header comes again. Remove this row.")
        else:
            yield row
    if header is None:
        _warn_of_unknown_header(path, start, columns)


def _tsv_rows(path: str) -> Iterator[Row]:
    warned = False
    for number, line in enumerate(read_lines(path), 1):
        cells = line.split("\t")
        if not warned and '"' in line and (warned := _quoted_by_spreadsheet(cells, first=number <= 2)):
            warn_once(
                f"{path}, line {number}: quotes are kept as text, but these look like a spreadsheet's. "
                "If they are, save the sheet as CSV, with a name that ends in .csv."
            )
        yield Row(number, cells)


def _quoted_by_spreadsheet(cells: Sequence[str], first: bool) -> bool:
    """Spreadsheets quote a cell that holds a quote or a comma, and some quote every cell from the start."""
    quoted = [cell[1:-1] for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    return any('"' in cell or "," in cell for cell in quoted) or (first and len(quoted) == len(cells))


def _csv_reader(texts: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Raises `csv.Error` with the line on which the bad row begins as its last argument."""
    # The module's limit is global, and by default less than a long article.
    csv.field_size_limit(max(csv.field_size_limit(), lines.MAX_CHARACTERS))
    reader, number = csv.reader((text + "\n" for text in texts), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), number) from None


def _csv_rows(path: str, delimiter: str) -> Iterator[Row]:
    try:
        yield from _csv_reader(read_lines(path), delimiter)
    except csv.Error as error:
        cause, number = error.args
        raise UserError(
            f"{path}, line {number}: not CSV ({cause}). Close each quoted cell and double the quotes inside "
            "it. If this is tab-separated text whose quotes are text, end its name in .tsv."
        ) from None


def _find_delimiter(path: str) -> str:
    """The one that splits the most rows, and splits them evenly. `csv.Sniffer` is misled by prose."""
    fits = {delimiter: _fit(path, delimiter) for delimiter in _DELIMITERS}
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if not fits[best[0]][0]:
        return ","
    if best == [",", ";"]:
        raise UserError(
            f"{path}: its rows can be split at commas or at semicolons. Save it with every cell quoted, or "
            "as tab-separated text."
        )
    return best[0]


def _fit(path: str, delimiter: str) -> tuple[int, bool]:
    widths = []
    try:
        filled = (row for row in _csv_reader(read_lines(path), delimiter) if any(map(str.strip, row.cells)))
        for row in itertools.islice(filled, _SAMPLE):
            widths.append(len(row.cells))
    except csv.Error:
        widths.append(0)
    return sum(width > 1 for width in widths), len(set(widths)) == 1


def _check_width(path: str, row: Row, columns: Columns, delimiter: str, is_csv: bool) -> None:
    place, name = f"{path}, line {row.line}", _DELIMITERS[delimiter]
    if len(row.cells) == 1:
        advice = "" if is_csv else " For CSV, or cells with line breaks, use a file named .csv."
        raise UserError(
            f"{place}: no {name} in {row.cells[0][:60]!r}. Each row must be {columns.first}, {name}, "
            f"{columns.second}. Remove titles and notes.{advice}"
        )
    if columns.refuse_more and any(map(str.strip, row.cells[2:])):  # Spreadsheets add empty columns.
        fix = f"Remove the others and quote cells that hold a {name}" if is_csv else "Remove the other tabs"
        raise UserError(
            f"{place}: {len(row.cells)} columns, where {columns.first} and {columns.second} make 2. "
            f"{fix}, or {columns.refuse_more}."
        )


def _check_start(path: str, start: Sequence[Row], columns: Columns, header: bool) -> None:
    """Refuses the last of a file's first rows if it is a title, or a header that would become an example."""
    row, option = start[-1], f"{columns.source}.header"
    place, shown = f"{path}, line {row.line}", [cell[:60] for cell in row.cells]
    if len(start) == 1 and not row.cells[1].strip():
        otherwise = "name both columns" if header else f"set {option} = False if it is an example"
        raise UserError(
            f"{place}: {shown[0]!r} has no {columns.second}, so it looks like a title. Remove it, or "
            f"{otherwise}."
        )
    if len(start) == 1 and header:
        if columns.is_swapped(*_bare(row)):
            raise UserError(
                f"{place}: the header {shown} has the {columns.second} first, but columns are read by "
                f"position. Put the {columns.first} first."
            )
        if not columns.is_header(*_bare(row)):
            warn_once(
                f"{place}: {shown} is skipped as a header. {option} = True holds for the files of every "
                "split, so if this is an example, add a header above it."
            )
        return
    # Titles can come before a header, so look a little beyond the first row until one is found.
    found = header and columns.is_header(*_bare(start[0]))
    if len(start) <= 5 and not found and columns.is_header(*_bare(row)):
        fix = "If it is one, pass" if len(start) == 1 else "Make it the first row and pass"
        raise UserError(
            f"{place}: {shown} looks like a header. {fix} --gin.{option}=True, and give every file one. "
            f"If it is an example, pass --gin.{option}=False."
        )


def _bare(row: Row) -> list[str]:
    return [cell.strip(' "#*:') for cell in row.cells]


def _warn_of_unknown_header(path: str, start: Sequence[Row], columns: Columns) -> None:
    """No list has every column name. But a word or two above nothing but sentences is probably one."""
    if len(start) < 4 or not all(map(_NAME.fullmatch, _bare(start[0]))):
        return
    if any(row.cells[1] == start[0].cells[1] for row in start[1:]):  # A label, then.
        return
    for name, *cells in zip(*(row.cells for row in start), strict=True):
        if all(len(cell.split()) > 2 for cell in cells):
            warn_once(
                f"{path}, line {start[0].line}: this row is read as an example, but {name!r} may name a "
                f"column. Set {columns.source}.header to True if it does, and to False if not."
            )
            return
