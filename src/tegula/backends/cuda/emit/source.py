"""Statements under construction: nested scopes, names that cannot clash, and the definitions that they may call."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from tegula.backends.cuda.statements import Free, Scope, Statement
from tegula.ir.functions import SIGNATURES
from tegula.ir.location import Location

_DEFINED = re.compile(r"^typedef .* (\w+);|^#define (\w+)|struct (?:alignas\(.*\) )?(\w+) \{|DEVICE \w+ (\w+)\(", re.M)
# Macros are in capitals or start with "cuda". What is defined for a kernel starts with "ptx" or "tensor_map".
_RESERVED = re.compile(r"\d|ptx|cuda|tensor_map|[A-Z][A-Z_\d]{2,}")
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int
    long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq"""
_TAKEN = """assert errno linux offsetof stderr stdin stdout unix printf blockIdx gridDim threadIdx fabs fabsf fmax
    fmaxf fmin fminf fmod fmodf i j k shared block_shared shared_base thread warp program number cluster_rank grid_x
    grid_y grid_z"""


@cache
def _prelude() -> dict[str, str]:
    """Each paragraph of the file, by the name that it defines."""
    text = (files(__package__) / "prelude.cuh").read_text()
    definitions = {}
    for paragraph in text.strip().split("\n\n"):
        if found := _DEFINED.search(paragraph):
            definitions[found[found.lastindex or 0]] = paragraph
    return definitions


def quoted(text: str) -> str:
    """A C++ literal for any text."""
    safe = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(safe)}"'


def identifier(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text, flags=re.ASCII).strip("_")[:60]


def tight(expression: str) -> str:
    """The expression as an operand of any operator."""
    depth = 0
    for character in expression:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        elif depth == 0 and character in " -!":
            return f"({expression})"
    return expression


@dataclass
class _OpenScope:
    body: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)  # what is computed already, and still in scope
    unrolled: bool = False


class Source:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.definitions = dict(_prelude())
        self._open = [_OpenScope(self.body)]
        functions = {name + suffix for name in SIGNATURES for suffix in ("", "f")}
        self._names = {*_KEYWORDS.split(), *_TAKEN.split(), *functions, *self.definitions}
        self._counts: dict[str, int] = {}
        self._place: Location | None = None  # that the next statement comes from
        self._file: str | None = None  # that the last `#line` named

    def name(self, hint: str) -> str:
        stem = identifier(hint) or "t"
        if _RESERVED.match(stem):
            stem = f"v_{stem}"
        separator = "" if stem == "t" else "_"
        name = stem
        while name in self._names:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}{separator}{self._counts[stem]}"
        self._names.add(name)
        return name

    def define(self, name: str, definition: str) -> str:
        self.definitions.setdefault(name, definition)
        return name

    def point_at(self, location: Location) -> None:
        """Makes the next statement appear to a profiler as the user's line."""
        self._place = location.for_user

    def line(self, statement: Statement) -> None:
        if not isinstance(statement, Free):
            self._mark_place()
        self._open[-1].body.append(statement)

    def _mark_place(self) -> None:
        place = self._place
        self._place = None
        if not place or not place.line:
            return
        directive = f"#line {place.line}"
        if place.file != self._file:
            self._file = place.file
            # NVRTC copies the name into PTX, where ptxas has no way to escape a quote.
            directive += " " + quoted(re.sub(r'["\x00-\x1f]', "_", place.file))
        self._open[-1].body.append(directive)

    @contextmanager
    def block(self, header: str, closer: str = "}", *, unrolled: bool = False) -> Iterator[None]:
        """The scope joins its parent only when it ends, so that `before_unrolled_loops` can write in front of it."""
        self._mark_place()
        scope = Scope(header, [], closer)
        self._open.append(_OpenScope(scope.body, unrolled=unrolled))
        yield
        self._open.pop()
        self._open[-1].body.append(scope)

    def gap(self) -> list[Statement]:
        """A place for statements that are only known later."""
        scope = Scope()
        self._open[-1].body.append(scope)
        return scope.body

    @property
    def unrolled_depth(self) -> int:
        return sum(scope.unrolled for scope in self._open)

    @contextmanager
    def before_unrolled_loops(self) -> Iterator[None]:
        """Writes in front of the loops over registers that are open."""
        outermost = next((at for at, scope in enumerate(self._open) if scope.unrolled), len(self._open))
        inner = self._open[outermost:]
        del self._open[outermost:]
        yield
        self._open += inner

    def recall(self, key: Hashable) -> Any:
        for scope in reversed(self._open):
            if scope.known and key in scope.known:
                return scope.known[key]
        return None

    def remember(self, key: Hashable, value: Any) -> None:
        self._open[-1].known[key] = value
