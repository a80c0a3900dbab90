"""What a reader has to say about a file. It is kept with the file's tokens, so that every run says it."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Iterator

_kept: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


def note(message: str) -> None:
    if (kept := _kept.get()) is not None:
        kept.append(message)
    warn_once(message)


@contextlib.contextmanager
def keeping_notes() -> Iterator[list[str]]:
    kept: list[str] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """A file is read several times: to hold examples out, to learn a vocabulary and to tokenize it."""
    logging.getLogger(__name__).warning("%s", message)
