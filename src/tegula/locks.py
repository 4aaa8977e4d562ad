"""Locks across a fork. The child has only the thread that forked, so a lock that another held would never open."""

import ast
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any

_IMPORTED_LATE = ("tegula", "llvmlite", "cuda", "ml_dtypes")  # packages that a first launch imports
_gate = threading.Condition()  # held during a fork
_inside: list[int] = []  # the threads that are in `without_forks`


class ProcessLock:
    """`with lock.held():` is a re-entrant lock that is open in a forked child, and in a copy."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def held(self) -> AbstractContextManager[Any]:
        return self._by_process.setdefault(os.getpid(), threading.RLock())

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


class Locks:
    """A lock for each key, which exists while it is in use."""

    def __init__(self) -> None:
        self._locks: dict[Any, threading.RLock] = {}

    @contextmanager
    def holding(self, key: Any) -> Iterator[None]:
        held = key, os.getpid()  # after a fork, the thread that holds a lock is gone
        with self._locks.setdefault(held, threading.RLock()):
            try:
                yield
            finally:
                self._locks.pop(held, None)


class Once:
    """Values that are each computed by one thread, while other keys go ahead in parallel."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self._locks = Locks()

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self.values:
            with self._locks.holding(key):
                if key not in self.values:
                    self.values[key] = compute()
        return self.values[key]


_parsing = ProcessLock()


def parse_python(text: str) -> ast.Module:
    """`ast.parse` of Python 3.11 fails if a collection lets another thread parse meanwhile, as JAX's callback does."""
    with _parsing.held():
        return ast.parse(text)


@contextmanager
def without_forks() -> Iterator[None]:
    """For calls into LLVM and NVRTC, whose own locks nothing can open. A fork waits until no thread is inside."""
    with _gate:
        _inside.append(threading.get_ident())
    try:
        yield
    finally:
        with _gate:
            _inside.remove(threading.get_ident())
            _gate.notify_all()


def _close_gate() -> None:
    """Also waits for other threads' imports. The child would inherit each as half a module, with its lock held."""
    underway = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    awaited: set[str] = set()
    while True:
        _gate.acquire()
        _gate.wait_for(lambda: set(_inside) <= {threading.get_ident()})
        names = {name for name in list(underway) if name.partition(".")[0] in _IMPORTED_LATE} - awaited
        if not names:
            return
        _gate.release()  # an import may need to pass
        awaited |= names
        for name in names:
            with suppress(ImportError):
                importlib.import_module(name)


def _open_cached_properties() -> None:
    """Python 3.11 computes a cached property under one lock for all instances."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tegula.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for each in classes:
        for attribute in vars(each).values():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = threading.RLock()


# Earlier handlers run later. That of `logging` must, since it holds a lock that the awaited imports may need.
importlib.import_module("logging")
os.register_at_fork(before=_close_gate, after_in_parent=_gate.release, after_in_child=_gate.release)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_open_cached_properties)
