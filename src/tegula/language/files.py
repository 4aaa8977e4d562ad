"""The text that a function was defined from, whatever has happened to its file since.

Decorating a function reads its file, once for each version of the file, and parses nothing. A file that has not been
written since this module was imported is what Python compiled. Any other version is compiled when a kernel needs it,
and counts only if it gives the function's own bytecode.
"""

import inspect
import linecache
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from tegula.errors import CompilationError

_STARTED = time.time()
_KEPT_VERSIONS = 4


@dataclass(eq=False)
class Version:
    """What a file held at one time."""

    lines: list[str]
    is_recent: bool  # whether it may have been written after its module was imported

    @cached_property
    def functions(self) -> list[CodeType]:
        try:
            with warnings.catch_warnings(action="ignore"):  # the import has given them already
                return list(nested_code(compile("".join(self.lines), "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return []

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.lines, self.is_recent)  # code objects cannot be pickled

    def first_line_of(self, code: CodeType) -> int | None:
        """Where the function with this bytecode starts, if it is here."""
        named = [each for each in self.functions if each.co_qualname == code.co_qualname]
        lines = [each.co_firstlineno for each in named if _meaning(each) == _meaning(code)]
        return min(lines, key=lambda line: abs(line - code.co_firstlineno), default=None)


# A function inside another is decorated long after the import, so it may belong to an earlier version.
_versions: dict[str, tuple[Version, ...]] = {}  # by file, the latest first


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code object, and those of all functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _meaning(code: CodeType) -> list[Any]:
    """What code does, wherever it stands in its file."""
    parts: list[Any] = []
    for each in nested_code(code):
        constants = [constant for constant in each.co_consts if not isinstance(constant, CodeType)]
        parts += [each.co_code, each.co_names, each.co_varnames, each.co_freevars]
        parts += [constant if isinstance(constant, frozenset) else repr(constant) for constant in constants]
    return parts


def capture(fn: Callable[..., Any]) -> tuple[Version, ...]:
    """The versions of its file that a function may have been defined from."""
    file = fn.__code__.co_filename
    linecache.checkcache(file)
    lines = linecache.getlines(file, fn.__globals__)
    known = _versions.get(file, ())
    if not os.path.isfile(file):  # a notebook's cell, generated text, or a file that is gone
        return (Version(lines, is_recent=False),) if lines else known
    if not known or (known[0].lines is not lines and known[0].lines != lines):
        latest = Version(lines, is_recent=bool(known) or _written_since_start(file))
        known = _versions[file] = (latest, *known[: _KEPT_VERSIONS - 1])
    return known


def _written_since_start(file: str) -> bool:
    try:
        status = os.stat(file)
    except OSError:
        return True
    return max(status.st_mtime, status.st_ctime) >= _STARTED - 1  # file systems keep a coarser time


def definition(fn: Callable[..., Any], versions: tuple[Version, ...]) -> tuple[list[str], int]:
    """The function's lines with its decorators, and the number of the first."""
    code = fn.__code__
    if not versions:  # a code generator may register its text after running it
        try:
            return inspect.getsourcelines(fn)
        except (OSError, SyntaxError):
            raise CompilationError(f"cannot read the source of {fn.__name__}. Define it in a file.") from None
    if versions[0].is_recent:
        for version in versions:
            if first := version.first_line_of(code):
                return inspect.getblock(version.lines[first - 1 :]), first
        # Other loaders, such as pytest's, rewrite what they compile, so their bytecode proves nothing.
        if type(fn.__globals__.get("__loader__")) is SourceFileLoader and not _is_generated(fn):
            raise CompilationError(
                f"{code.co_filename} was edited after it was imported and before {fn.__name__} was decorated, so the "
                "kernel's source is lost. Reload the module, or start the program again."
            )
    return inspect.getblock(versions[0].lines[code.co_firstlineno - 1 :]), code.co_firstlineno


def _is_generated(fn: Callable[..., Any]) -> bool:
    """Whether the function was run into its module's namespace from some other text."""
    return bool(fn.__globals__.get("__file__") != fn.__code__.co_filename)
