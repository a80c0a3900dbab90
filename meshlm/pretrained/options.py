"""Reads another format's settings, and keeps account so that none is passed over by mistake."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from meshlm.errors import UserError

_T = TypeVar("_T")


class Options:
    """The settings in a file. Each reader takes the default that the format gives a missing one."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self._values, self.file = values, file
        self._unread = set(values)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self._values.get(name, default)

    def size(self, name: str, default: int) -> int:
        value = self._or_default(name, default)
        if type(value) is not int or value < 1:
            self.refuse(name, "a whole number above 0")
        return value

    def number(self, name: str, default: float) -> float:
        value = self._or_default(name, default)
        if type(value) not in (int, float) or not value >= 0:
            self.refuse(name, "a number of 0 or more")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        return self.choice(name, {True: True, False: False}, default)

    def choice(self, name: str, meanings: Mapping[Any, _T], default: Any) -> _T:
        value = self._or_default(name, default)
        value = tuple(value) if isinstance(value, list) else value
        if value not in list(meanings):  # A list, since the value may not be hashable.
            self.refuse(name, " or ".join(map(repr, meanings)))
        return meanings[value]

    def require(self, values: Mapping[str, Any]) -> None:
        """Refuses any other value for these settings, which meshlm has only one way to do."""
        for name, value in values.items():
            if self._or_default(name, value) != value:
                self.refuse(name, repr(value))

    def refuse(self, name: str, supported: str) -> NoReturn:
        raise UserError(
            f"{self.file} has {name} = {self._values.get(name)!r}, and meshlm can import only {supported}."
        )

    def refuse_unread(self, harmless: re.Pattern[str]) -> None:
        """Refuses the settings that nothing has asked for, since any of them might change the model."""
        unknown = [
            f"{name} = {self._values[name]!r}"
            for name in sorted(self._unread)
            if self._values[name] is not None and not harmless.fullmatch(name)
        ]
        if unknown:
            raise UserError(
                f"{self.file} has options that meshlm does not know: {', '.join(unknown)}. If they do not "
                "change what the model computes, remove them from a copy of its folder."
            )

    def _or_default(self, name: str, default: Any) -> Any:
        value = self.get(name)
        return default if value is None else value
