"""Lets the profiler and the exporter watch launches, at no cost to a launch while nobody does."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from tegula.driver.cuda.context import sparing_captures
from tegula.locks import ProcessLock

if TYPE_CHECKING:
    from tegula.driver.device import Device
    from tegula.runtime.arrays import ArrayView
    from tegula.runtime.launch.plan import ReadyLaunch


class Observer:
    def launching(self, launch: "ReadyLaunch") -> AbstractContextManager[Any]:
        """Surrounds a launch. The tuner's trials are not reported."""
        return nullcontext()

    def trying(self, launch: "ReadyLaunch") -> None:
        """The tuner is about to run a trial for a timer that the user gave it."""

    def working(self, kind: str, name: str, details: dict[str, Any]) -> AbstractContextManager[Any]:
        """Surrounds a piece of compiling or tuning."""
        return nullcontext()

    def allocated(self, view: "ArrayView") -> None:
        """An op has allocated a result or a workspace."""


class _State:
    """What a launch depends on besides its arguments. `mode` is in every launch key."""

    __slots__ = ("host", "mode", "native_mode", "observers")

    def __init__(self) -> None:
        self.host: Device | None = None  # where host arrays run, if not on the CPU
        self.observers: tuple[tuple[Observer, int | None], ...] = ()  # each with the one thread that it watches
        self.mode: Any = None
        self.native_mode: list[Any] = [None]  # native code reads a list's item more quickly than an attribute

    def change(self, **parts: Any) -> None:
        for name, part in parts.items():
            setattr(self, name, part)
        self.mode = OBSERVED if self.observers else self.host
        self.native_mode[0] = self.mode


OBSERVED = "observed"  # nothing is remembered in this mode, so every launch takes the route that reports it
STATE = _State()
_lock = ProcessLock()


def active() -> list[Observer]:
    return [observer for observer, thread in STATE.observers if thread in (None, threading.get_ident())]


@contextmanager
def observing(observer: Observer, *, all_threads: bool = False) -> Iterator[None]:
    with _lock.held():
        STATE.change(observers=(*STATE.observers, (observer, None if all_threads else threading.get_ident())))
    try:
        yield
    finally:
        with _lock.held():
            STATE.change(observers=tuple(entry for entry in STATE.observers if entry[0] is not observer))


@contextmanager
def working(kind: str, name: str, **details: Any) -> Iterator[None]:
    with sparing_captures(), ExitStack() as stack:
        for observer in active():
            stack.enter_context(observer.working(kind, name, details))
        yield


class Recording(Observer):
    """Launches and allocations in their order. Both keep their arrays alive."""

    def __init__(self) -> None:
        self.launches: list[ReadyLaunch] = []
        self.allocations: list[ArrayView] = []

    def launching(self, launch: "ReadyLaunch") -> AbstractContextManager[Any]:
        self.launches.append(launch)
        return nullcontext()

    def allocated(self, view: "ArrayView") -> None:
        self.allocations.append(view)


@contextmanager
def recording() -> Iterator[Recording]:
    """Records what this thread launches. The launches still run."""
    record = Recording()
    with observing(record):
        yield record
