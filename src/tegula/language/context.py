"""The compilation in progress, through which builtins emit IR and report mistakes.

Builtins are ordinary Python functions. They get run-time values as `tensor`s and constants as plain Python values.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tegula.errors import CompilationError, TegulaError
from tegula.ir.builder import Builder
from tegula.ir.options import Options


@dataclass(frozen=True)
class Settings:
    """What a launch chooses that only the front end needs to know."""

    checks_overflow: bool = False
    dot_precision: str = "tf32"  # where a float32 dot names none
    is_strict: bool = False  # whether to refuse what Triton refuses


@dataclass
class Compilation:
    builder: Builder
    options: Options
    settings: Settings
    call: Callable[..., Any]  # call(function, *arguments), as a kernel would
    inline: Callable[..., Any]  # inline(function, scope, caller) emits a body, and gives its result
    reads: Any  # the front end's record of the Python values that the IR depends on
    steps: int = 0  # statements translated so far


CURRENT: ContextVar[Compilation] = ContextVar("compilation")


def compilation() -> Compilation:
    try:
        return CURRENT.get()
    except LookupError:
        raise TegulaError("the language's functions can only be called from inside a kernel. Add `@jit`.") from None


def builder() -> Builder:
    return compilation().builder


def mistake(message: str, advice: str = "") -> CompilationError:
    """An error at the expression that is being translated."""
    return CompilationError(builder().location.report(message, advice))


def choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    """One of a keyword's allowed strings. None stands for the first."""
    if value is None or (isinstance(value, str) and not value):
        return allowed[0]
    if not isinstance(value, str) or value not in allowed:
        raise mistake(f"{name} cannot be {value!r}", f"Use one of {', '.join(repr(each) for each in allowed if each)}.")
    return value
