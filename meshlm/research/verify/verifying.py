"""Checks meshlm's promises on a researcher's own model, and finds the layer that breaks one."""

import contextlib
import dataclasses
import logging
import traceback
from collections.abc import Iterator, Sequence
from typing import Literal

import jax

from meshlm.errors import UserError
from meshlm.research.verify.checks import CHECKS, Broken, Unchecked
from meshlm.research.verify.parts import Part, parts_of
from meshlm.research.verify.subject import Subject

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Result:
    """One check. `layers` are those at fault, and are empty if none is."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    message: str
    layers: Sequence[str] = ()


def verify(subject: Subject, checks: Sequence[str] = tuple(CHECKS)) -> list[Result]:
    results: list[Result] = []
    # An accelerator's default rounding of float32 products would drown the differences that are looked for.
    with jax.default_matmul_precision("highest"), _compiling_quickly():
        for name in checks:
            _logger.info("Checking %s.", name)
            results += _check(name, subject)
    return results


@contextlib.contextmanager
def _compiling_quickly() -> Iterator[None]:
    """Each tiny program runs a few times, so on a CPU, optimizing it is most of the wait."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.values[flag]
    jax.config.update(flag, before or jax.default_backend() == "cpu")
    try:
        yield
    finally:
        jax.config.update(flag, before)


def _check(name: str, subject: Subject) -> Iterator[Result]:
    parts = parts_of(subject.model)
    if excused := [part for part in parts if name in part.gives_up]:
        for part in excused:
            yield Result(name, "failed", f"It cannot hold: {part.gives_up[name]}.", [str(part)])
        subject, parts = subject.rebuilt(excused), [part for part in parts if part not in excused]
    result = _attempt(name, subject)
    if result.status == "failed":
        _logger.info("That failed. Taking layers out to find the cause.")
        yield dataclasses.replace(result, layers=[str(part) for part in _blame(name, subject, parts)])
    elif not excused:
        yield result


def _attempt(name: str, subject: Subject) -> Result:
    try:
        return Result(name, "passed", CHECKS[name](subject))
    except Unchecked as reason:
        return Result(name, "skipped", str(reason))
    except (Broken, UserError) as fault:
        return Result(name, "failed", str(fault))
    except Exception as error:  # A researcher's layer may raise anything, and the other checks still tell.
        return Result(name, "failed", _described(error))


def _described(error: Exception) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    libraries = ("meshlm", "jax", "flax", "numpy", "optax", "gin", "contextlib", "functools")
    own = [
        each for each in frames if each[0].f_globals.get("__name__", "").partition(".")[0] not in libraries
    ]
    frame, line = (own or frames)[-1]
    summary = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} at {frame.f_code.co_filename}:{line}: {summary}"


def _blame(name: str, subject: Subject, parts: Sequence[Part]) -> Sequence[Part]:
    """The first suspects without which the check passes. A researcher's own layers are tried first."""
    own = [part for part in parts if not part.built_in]
    suspects = [[part] for part in own] + [own] * (len(own) > 1) + [[part] for part in parts if part.built_in]
    return next((each for each in suspects if _attempt(name, subject.rebuilt(each)).status == "passed"), ())


def describe(results: Sequence[Result]) -> str:
    lines = []
    for result in results:
        status = "FAILED" if result.status == "failed" else result.status
        lines.append(f"{status:8}{result.check:14}{result.message}")
        if result.status == "failed":
            cause = " and ".join(result.layers) or "no one layer. Look at the objective, optimizer and layout"
            lines.append(f"{'':22}At fault: {cause}.")
    return "\n".join(lines)
