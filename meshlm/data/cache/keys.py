"""What identifies a source or a vocabulary recipe in a cache's key."""

import dataclasses
import functools
import inspect
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def settings_key(component: object) -> list[str]:
    """Its class, its settings, and its code.

    The code matters while a researcher is editing it. The cache's format version covers meshlm's own, and
    settings at their defaults are left out, so that a release can add one and keep its users' caches.
    """
    kind, settings = type(component), repr(component)
    if hasattr(component, "__dict__"):
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        defaults = {field.name: repr(field.default) for field in fields}
        changed = (each for each in vars(component).items() if repr(each[1]) != defaults.get(each[0]))
        settings = repr(sorted((name, _stable(value, (id(component),))) for name, value in changed))
    elif _ADDRESS.search(settings):
        settings = repr(_stable(component, ()))
    return [kind.__qualname__, settings, *_code_of(kind)]


def _stable(value: Any, within: tuple[int, ...]) -> Any:
    """A value whose repr is the same in every process, and changes with what the value does."""
    if id(value) in within:
        return ...
    inner = functools.partial(_stable, within=(*within, id(value)))
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, Mapping):
        return {key: inner(each) for key, each in value.items()}
    if hasattr(type(value), "cache_key"):
        return inner(value.cache_key())
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType):
        return _function(inspect.unwrap(value), inner)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, inner(value.co_consts)]
    if isinstance(value, re.Pattern):  # Its repr is cut short.
        return [value.pattern, value.flags]
    if isinstance(value, str) or not _ADDRESS.search(repr(value)):
        return value
    if hasattr(value, "__dict__"):
        return [*_code_of(type(value)), inner(vars(value))]
    state = tuple(value) if isinstance(value, tuple) else object.__getstate__(value)  # That gives slots.
    # An object that shows nothing of its state is known by its address, and so is never found again.
    return value if state is None else [*_code_of(type(value)), inner(state)]


def _function(function: Any, inner: Any) -> list[Any]:
    """A researcher's own function is its code, and all that it refers to."""
    if function.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return [function.__module__, function.__qualname__]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    installed = "site-packages" in function.__code__.co_filename
    names = () if installed else sorted(_names(function.__code__) & function.__globals__.keys())
    used = [x for name in names if not isinstance(x := function.__globals__[name], types.ModuleType)]
    return inner([function.__code__, function.__defaults__, function.__kwdefaults__, cells, used])


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, types.CodeType)))


def _code_of(kind: type) -> list[str]:
    found = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] not in ("meshlm", "builtins", "typing", "abc"):
            try:
                found.append(inspect.getsource(base))
            except (OSError, TypeError):  # Classes typed at a prompt have no file, but do have bytecode.
                found += [repr(_stable(x.__code__, ())) for x in vars(base).values() if inspect.isfunction(x)]
    return found
