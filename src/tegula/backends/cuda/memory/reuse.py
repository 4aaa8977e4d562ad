"""Decides where a block must wait before it writes to shared memory that it has used before.

The emitter leaves a trace of the buffers that it claims and frees and of the barriers that it needs anyway. A freed
buffer may be read by slower threads until the next barrier, so a claim that overlaps one gets a barrier of its own.
In this loop, each reduction's barrier frees the other's buffer, and neither claim needs one:

    repeat: claim a, barrier, free a, claim b, barrier, free b
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tegula.backends.cuda.memory.allocation import Allocation


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True, eq=False)
class Claim:
    allocation: Allocation


@dataclass(frozen=True)
class Free:
    allocation: Allocation
    lingers: bool = False  # whether a product in flight may read it even after a barrier


@dataclass(frozen=True)
class Conditional:
    """Code that may not run at all, and if it `repeats`, any number of times."""

    events: list["Event"] = field(default_factory=list)
    repeats: bool = False


Event: TypeAlias = Barrier | Claim | Free | Conditional
_InUse: TypeAlias = frozenset[Free]  # the buffers that may still be read


def claims_that_wait(trace: list[Event]) -> set[Claim]:
    waiting: set[Claim] = set()
    _follow(trace, frozenset(), waiting)
    return waiting


def _follow(events: list[Event], in_use: _InUse, waiting: set[Claim]) -> _InUse:
    for event in events:
        if isinstance(event, Claim) and any(event.allocation.overlaps(free.allocation) for free in in_use):
            waiting.add(event)
        if isinstance(event, Barrier) or (isinstance(event, Claim) and event in waiting):
            in_use = frozenset(free for free in in_use if free.lingers)
        elif isinstance(event, Free):
            in_use |= {event}
        elif isinstance(event, Conditional):
            follow = _follow_loop if event.repeats else _follow
            in_use |= follow(event.events, in_use, waiting)
    return in_use


def _follow_loop(body: list[Event], in_use: _InUse, waiting: set[Claim]) -> _InUse:
    frees = frozenset(event for event in _flattened(body) if isinstance(event, Free))
    claimed = {event.allocation for event in _flattened(body) if isinstance(event, Claim)}
    # A buffer that outlives its trip is still being read when the next trip claims it.
    outliving = {Free(allocation) for allocation in claimed - {free.allocation for free in frees}}
    after_one_trip = _follow(body, in_use, waiting)
    _follow(body, in_use | after_one_trip | outliving, waiting)
    return frees  # since a loop may be left anywhere


def _flattened(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield from _flattened(event.events) if isinstance(event, Conditional) else [event]
