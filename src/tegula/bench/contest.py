"""What a suite is made of. A suite lists rows, and a row builds a contest only when its turn comes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tegula.bench.machine import BenchMachine

Run: TypeAlias = Callable[[], Any]


@dataclass(frozen=True)
class Absent:
    """A peer that cannot take part."""

    reason: str


# A list holds the forms of one entrant, such as a kernel's configurations. The fastest that works takes part.
Entrant: TypeAlias = Run | list[Run] | Absent


@dataclass(frozen=True)
class Contest:
    """Entrants that do the same work. The first is the subject, and the others are its peers."""

    entrants: dict[str, Entrant]
    outputs: Sequence[Any] = ()  # the arrays that every entrant writes
    exact: Sequence[Any] = ()  # what they should hold, in float64
    tolerance: float = 0.0  # relative
    digest: Callable[..., Sequence[Any]] | None = None  # turns the outputs into what `exact` holds, if they differ
    operations: int = 0  # floating-point operations of one run, where arithmetic is the limit
    traffic: int = 0  # bytes that one run must move, where memory is the limit
    # "device" times the work, "host" only the call that queues it, and with "own" a run returns its seconds.
    clock: Literal["device", "host", "own"] = "device"
    # The peers that cannot write `outputs` and return their one result instead, each with any remark that this needs.
    returning: dict[str, str] = field(default_factory=dict)
    yardsticks: Sequence[str] = ()  # peers that do other work to show a limit, and so are not checked


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[BenchMachine], Contest]
    quick: bool = False  # whether --quick keeps it


@dataclass(frozen=True)
class Suite:
    title: str
    rows: Callable[[BenchMachine], Iterable[Row]]
