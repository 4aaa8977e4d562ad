"""Locks across a fork. The child has only the thread that forked, so a lock that another held would never open."""

import ast
import importlib
import os
import sys
import threading
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

_IMPORTED_LATE = ("tegula", "llvmlite", "cuda", "ml_dtypes")  # packages that a first launch imports


class ProcessLock:
    """`with lock.held():` is a re-entrant lock that is open in a forked child, and in a copy."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def held(self) -> AbstractContextManager[Any]:
        return self._by_process.setdefault(os.getpid(), threading.RLock())

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


_parsing = ProcessLock()


def parse_python(text: str) -> ast.Module:
    """`ast.parse` of Python 3.11 fails if a collection lets another thread parse meanwhile, as JAX's callback does."""
    with _parsing.held():
        return ast.parse(text)


def _finish_imports() -> None:
    """Waits for other threads' imports. The child would inherit each as half a module, with its lock held."""
    underway = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    awaited: set[str] = set()
    while names := {name for name in list(underway) if name.partition(".")[0] in _IMPORTED_LATE} - awaited:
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


os.register_at_fork(before=_finish_imports)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_open_cached_properties)
