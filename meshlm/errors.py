"""The error for a mistake that the user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or configuration. The message gives the cause and the fix, and is shown with no traceback."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the closest known name, or "" if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_positive(**values: float | None) -> None:
    """Refuses any value that is neither None nor above zero."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"{name} must be above 0, not {value}.")


def require_fraction(**values: float) -> None:
    """Refuses any value outside [0, 1)."""
    for name, value in values.items():
        if not 0 <= value < 1:
            raise UserError(f"{name} must be at least 0 and below 1, not {value}.")
