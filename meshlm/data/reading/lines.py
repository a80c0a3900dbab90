"""Reading the lines of text files."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator

from meshlm.data.reading.locations import open_bytes
from meshlm.errors import UserError

# A line, or a file read as one document, is held in memory whole.
MAX_CHARACTERS = 256_000_000


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the lines of a UTF-8 file without their line ends, blank ones included. Unzips `.gz` files."""
    for line in _lines_with_ends(os.fspath(path)):
        yield line.removesuffix("\n")


def read_document(path: str) -> str:
    """Returns the whole text of a UTF-8 file, with every line end as "\\n"."""
    lines, characters = [], 0
    for line in _lines_with_ends(path):
        lines.append(line)
        characters += len(line)
        if characters > MAX_CHARACTERS:
            raise UserError(
                f"{path} has over {MAX_CHARACTERS:,} characters, the limit for one document. "
                "Split it into several files, or read it by lines."
            )
    return "".join(lines)


def _lines_with_ends(path: str) -> Iterator[str]:
    zipped = path.lower().endswith(".gz")
    try:
        # Strict decoding fails on a whole buffer. Escaping bad bytes lets the message name their line.
        with (
            open_bytes(path) as binary,
            io.TextIOWrapper(gzip.open(binary) if zipped else binary, "utf-8-sig", "surrogateescape") as file,
        ):
            number = 0
            while line := file.readline(MAX_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_CHARACTERS:
                    raise UserError(
                        f"{path}, line {number}: over {MAX_CHARACTERS:,} characters, the limit for "
                        "one line. Break it into several lines."
                    )
                if not line.isascii():
                    line.encode()
                yield line
    except UnicodeEncodeError as error:
        raise UserError(
            f"{path}, line {number}: byte 0x{ord(line[error.start]) & 0xFF:02x} is not UTF-8. "
            "Save the file as UTF-8 text, or convert it with iconv."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
