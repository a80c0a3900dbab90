"""Finding text files and reading their lines."""

import glob
import gzip
import os
import zlib
from collections.abc import Iterator, Sequence

from meshlm.errors import UserError, suggestion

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
    opener = gzip.open if path.lower().endswith(".gz") else open
    try:
        # Strict decoding fails on a whole buffer. Escaping bad bytes lets the message name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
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
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def find_files(name: str, *, folder: str, suffixes: Sequence[str], setting: str) -> list[str]:
    """Returns the sorted paths that a name or glob in `folder` stands for.

    Each path exists with every one of `suffixes` added. `setting` is the option that messages blame.
    """
    name = os.path.expanduser(name)
    literal, first = os.path.join(folder, name), suffixes[0]
    if os.path.isfile(literal + first):
        paths = [literal]
    else:
        pattern = os.path.join(glob.escape(folder), name) + glob.escape(first)
        matches = filter(os.path.isfile, glob.glob(pattern, recursive=True))
        paths = sorted(match.removesuffix(first) for match in matches) or [literal]
    for path in (path + suffix for path in paths for suffix in suffixes):
        if os.path.isdir(path):
            raise UserError(
                f"{setting}: {path} is a folder. Name a file, or a glob like {os.path.join(path, '*.txt')}."
            )
        if not os.path.isfile(path):
            neighbours = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*"))
            hint = suggestion(os.path.basename(path), map(os.path.basename, neighbours))
            if first:
                hint = f" Give the name without its suffix: {' and '.join(suffixes)} are added to it."
            raise UserError(f"{setting}: no file matches {path}.{hint or ' Check the name and data_dir.'}")
    return paths
