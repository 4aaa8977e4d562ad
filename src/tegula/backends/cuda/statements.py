"""The code that each thread runs, as a tree of statements.

Most are lines of C++. What concerns shared memory stays a node, so that a pass can still reason about it. A tile that
changes threads in a loop is

    Scope("for (...)")
        Claim(buffer), "store_shared(...);", Barrier(), "... = load_shared(...);", Free(buffer)
"""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

from tegula.backends.cuda.memory.allocation import Allocation

_BRANCH = re.compile(r"(if|else)\b")


@dataclass(frozen=True)
class Barrier:
    """Among the threads that share the block's buffers, which a producer is not one of."""


@dataclass(frozen=True, eq=False)
class Claim:
    """Comes before the first write to a buffer."""

    allocation: Allocation


@dataclass(frozen=True)
class Free:
    """Comes after this thread's last read of a buffer. Slower threads may not be there yet."""

    allocation: Allocation


@dataclass(eq=False)
class Scope:
    """A loop or a branch. With no header, its statements simply join those around it."""

    header: str = ""
    body: list["Statement"] = field(default_factory=list)
    closer: str = "}"

    @property
    def may_repeat(self) -> bool:
        return not _BRANCH.match(self.header)


Statement: TypeAlias = str | Barrier | Claim | Free | Scope


@dataclass
class CppFunction:
    header: str
    body: list[Statement]
    barrier: str  # the C++ for one
    definitions: dict[str, str]  # of all that the statements may call, by name
