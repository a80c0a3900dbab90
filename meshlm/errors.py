"""The error for a mistake that the user can put right."""

import difflib
from collections.abc import Iterable

__all__ = ["UserError"]


class UserError(ValueError):
    """Bad input or configuration. The message gives the cause and the fix, and is shown with no traceback."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the closest known name, or "" if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
