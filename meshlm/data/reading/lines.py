"""Reading the lines of text files."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from meshlm.data.reading.locations import open_bytes
from meshlm.data.reading.notes import note
from meshlm.errors import UserError

# A line, or a file read as one document, is held in memory whole.
MAX_CHARACTERS = 256_000_000

COLUMNAR = (".parquet", ".arrow", ".feather")

_JSON = ("JSON", re.compile(r'^\s*[{\["]'))
# For each ending, the format's name and what shows that a line is more than plain text.
_FORMATS = {
    ".csv": ("CSV", re.compile(r'[,;\t]|^"')),
    ".tsv": ("TSV", re.compile(r"\t")),
    ".json": _JSON,
    ".jsonl": _JSON,
    ".ndjson": _JSON,
}


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_UNPACK: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the lines of a UTF-8 file without their ends, blank ones included. It may be compressed."""
    return _lines(os.fspath(path), MAX_CHARACTERS)


def read_plain_lines(path: str, advice: str, limit: int | None = None) -> Iterator[str]:
    """`read_lines` where each line is to be one text, so that a table or JSON is a mistake.

    Args:
        advice: what to do with such a file.
        limit: the most characters of a line, if not `MAX_CHARACTERS`.
    """
    if extension(path) in COLUMNAR:
        raise UserError(f"{path} has columns, and would be read as plain text. {advice}")
    lines = _lines(path, limit or MAX_CHARACTERS)
    if known := _FORMATS.get(extension(path)):
        name, mark = known
        for number, line in enumerate(lines, 1):
            if mark.search(line):
                raise UserError(
                    f"{path}, line {number}: {line[:60]!r} is {name}, but would be read whole as plain text. "
                    f"{advice} If whole lines are what you want, rename the file to end in .txt."
                )
            yield line
        return
    first = list(itertools.islice(lines, 10))
    if name_of_format := _apparent_format([line.strip() for line in first if line.strip()]):
        note(f"{path} looks like {name_of_format}, but each line is read whole as plain text. {advice}")
    yield from first
    yield from lines


def read_document(path: str) -> str:
    """Returns the whole text of a UTF-8 file, with every line end as "\\n"."""
    lines, characters = [], 0
    for line in _lines_with_ends(path, MAX_CHARACTERS):
        lines.append(line)
        characters += len(line)
        if characters > MAX_CHARACTERS:
            raise UserError(
                f"{path} has over {MAX_CHARACTERS:,} characters, the limit for one document. "
                "Split it into several files, or read it by lines."
            )
    return "".join(lines)


def compression(path: str) -> str:
    return next((ending for ending in _UNPACK if path.lower().endswith(ending)), "")


def extension(path: str) -> str:
    """The ending that names a file's format: ".csv" for `Train.CSV.gz`."""
    return os.path.splitext(path.lower().removesuffix(compression(path)))[1]


def _apparent_format(lines: list[str]) -> str | None:
    if len(lines) < 3:
        return None
    if all(line.startswith('{"') and line.endswith("}") for line in lines):
        return "JSON Lines"
    return "TSV" if all("\t" in line for line in lines) else None


def _lines(path: str, limit: int) -> Iterator[str]:
    return (line.removesuffix("\n") for line in _lines_with_ends(path, limit))


def _lines_with_ends(path: str, limit: int) -> Iterator[str]:
    """Lines end at LF or CRLF, as for `wc -l`, and at CR only if the first megabyte has nothing else."""
    packed = compression(path)
    try:
        with open_bytes(path) as stored:
            binary = io.BufferedReader(_UNPACK[packed](stored), 1 << 20) if packed else stored
            start = binary.peek()
            end = "\r" if b"\r" in start and b"\n" not in start else "\n"
            # Strict decoding fails on a whole buffer. Escaping bad bytes lets the message name their line.
            file, number = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline=end), 0
            while line := file.readline(limit + 2):
                number += 1
                if not line.isascii():
                    line.encode()
                # UTF-16 without a byte-order mark decodes as UTF-8, with a NUL beside each letter.
                if "\0" in line:
                    raise _not_text(path, number, "a NUL byte is not UTF-8 text")
                if "\r" in line and line[-1] == end:
                    line = line.rstrip("\r\n") + "\n"
                if len(line) - line.endswith("\n") > limit:
                    raise UserError(
                        f"{path}, line {number}: over {limit:,} characters, the limit for one line. "
                        "Break it into several lines."
                    )
                yield line
    except UnicodeEncodeError as error:
        raise _not_text(path, number, f"byte 0x{ord(line[error.start]) & 0xFF:02x} is not UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if packed and not getattr(error, "errno", None):
            raise UserError(
                f"{path} is not a whole {packed} file ({error}). Copy or compress it again."
            ) from None
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path."
        ) from None


def _not_text(path: str, number: int, cause: str) -> UserError:
    return UserError(
        f"{path}, line {number}: {cause}. Convert Latin-1 or UTF-16 with iconv, save a workbook as "
        f"CSV UTF-8, and end a compressed file's name in {' or '.join(_UNPACK)}."
    )
