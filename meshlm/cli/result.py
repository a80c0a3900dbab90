"""What a command returns."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """The `value` that --json prints, or None for nothing; the `text` that is printed otherwise."""

    value: Any = None
    text: str = ""
    status: int = 0
