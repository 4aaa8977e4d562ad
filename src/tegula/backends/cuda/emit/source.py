"""C++ text under construction: nested blocks, names that cannot clash, and the definitions that the text uses."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.resources import files
from typing import Any

from tegula.backends.cuda.memory.reuse import Claim, Conditional, Event, claims_that_wait
from tegula.ir.functions import SIGNATURES
from tegula.ir.location import Location

_WORD = re.compile(r"[A-Za-z_]\w*")
_DEFINED = re.compile(r"^typedef .* (\w+);|^#define (\w+)|struct (?:alignas\(.*\) )?(\w+) \{|DEVICE \w+ (\w+)\(", re.M)
_BRANCH = re.compile(r"(if|else)\b")
_CLAIM = "@claim "  # stands for a barrier that may turn out to be needed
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
    parts = (files(__package__) / "prelude.cuh").read_text().strip().split("\n\n")
    return {found[found.lastindex or 0]: part for part in parts if (found := _DEFINED.search(part))}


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
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -!":
            return f"({expression})"
    return expression


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)  # what is computed already, and still in scope
    unrolled: bool = False
    events: list[Event] = field(default_factory=list)  # what it does with shared memory


class Source:
    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._definitions = dict(_prelude())
        functions = {name + suffix for name in SIGNATURES for suffix in ("", "f")}
        self._names = {*_KEYWORDS.split(), *_TAKEN.split(), *functions, *self._definitions}
        self._counts: dict[str, int] = {}
        self._claims: list[tuple[Claim, str]] = []
        self._directive = ""
        self._file = ""

    def name(self, hint: str) -> str:
        stem = identifier(hint) or "t"
        # Macros are in capitals or start with "cuda". What is defined for a kernel starts with "ptx" or "tensor_map".
        stem = f"v_{stem}" if re.match(r"\d|ptx|cuda|tensor_map|[A-Z][A-Z_\d]{2,}", stem) else stem
        name = stem
        while name in self._names:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}{'_' * (stem != 't')}{self._counts[stem]}"
        self._names.add(name)
        return name

    def define(self, name: str, definition: str) -> str:
        self._definitions.setdefault(name, definition)
        return name

    def point_at(self, location: Location) -> None:
        """Makes the next statement appear to a profiler as the user's line."""
        place = location.for_user
        # NVRTC copies the name into PTX, where ptxas has no way to escape a quote.
        file = re.sub(r'["\x00-\x1f]', "_", place.file)
        self._directive = f"#line {place.line} {quoted(file)}" if place.line else ""

    def line(self, text: str) -> None:
        self._blocks[-1].lines += [*self._take_directive(), text]

    def record(self, event: Event) -> None:
        self._blocks[-1].events.append(event)

    def claim(self, claim: Claim, barrier: str) -> None:
        """Writes the barrier here, if the finished kernel shows that the claim must wait."""
        self.record(claim)
        self.line(f"{_CLAIM}{len(self._claims)}")
        self._claims.append((claim, barrier))

    def _resolved(self, lines: list[str]) -> Iterator[str]:
        waiting = claims_that_wait(self._blocks[0].events)
        for line in lines:
            if not line.lstrip().startswith(_CLAIM):
                yield line
                continue
            indentation, number = line.split(_CLAIM)
            claim, barrier = self._claims[int(number)]
            if claim in waiting:
                yield indentation + barrier

    def _take_directive(self) -> list[str]:
        directive = self._directive
        self._directive = ""
        if not directive:
            return []
        _, line, file = directive.split(" ", 2)
        same = file == self._file
        self._file = file
        return [f"#line {line}" if same else directive]

    @contextmanager
    def block(self, header: str, closer: str = "}", *, unrolled: bool = False) -> Iterator[None]:
        """With no header, the lines join the enclosing block's."""
        self._blocks[-1].lines += self._take_directive()
        self._blocks.append(block := _Block(unrolled=unrolled))
        yield
        self._blocks.pop()
        if not header:
            self._blocks[-1].events += block.events
        elif block.events:
            self.record(Conditional(block.events, repeats=not _BRANCH.match(header)))
        lines = self._blocks[-1].lines
        if not header:
            lines += block.lines
        elif len(block.lines) == 1 and header.startswith("EACH"):
            lines.append(f"{header} {block.lines[0]}")
        else:
            header = f"{lines.pop()} else" if header == "else" and lines[-1] == "}" else header
            lines += [f"{header} {{", *(line if line[0] == "#" else f"  {line}" for line in block.lines), closer]

    def gap(self) -> Callable[[str], None]:
        """A function that writes a line here later."""
        return partial((lines := self._blocks[-1].lines).insert, len(lines))

    @property
    def unrolled_depth(self) -> int:
        return sum(block.unrolled for block in self._blocks)

    @contextmanager
    def before_unrolled_loops(self) -> Iterator[None]:
        """Writes in front of the loops over registers that are open."""
        outermost = next((at for at, block in enumerate(self._blocks) if block.unrolled), len(self._blocks))
        self._blocks, inner = self._blocks[:outermost], self._blocks[outermost:]
        yield
        self._blocks += inner

    def recall(self, key: Hashable) -> Any:
        return next((block.known[key] for block in reversed(self._blocks) if key in block.known), None)

    def remember(self, key: Hashable, value: Any) -> None:
        self._blocks[-1].known[key] = value

    def text(self, header: str) -> str:
        """The lines as the body of a function, after the definitions that it needs."""
        lines = (line if line[0] == "#" else f"  {line}" for line in self._resolved(self._blocks[0].lines))
        body = "\n".join([f"{header} {{", *lines, "}"])
        used = set()
        pending = _WORD.findall(body)
        while pending:
            if (word := pending.pop()) in self._definitions and word not in used:
                used.add(word)
                pending += _WORD.findall(re.sub("//.*", "", self._definitions[word]))
        return "\n".join(text for name, text in self._definitions.items() if name in used) + f"\n\n{body}\n"
