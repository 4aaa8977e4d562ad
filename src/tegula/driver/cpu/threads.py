"""The process's one thread pool, and the choice of how many threads run and whose they are.

Where PyTorch is loaded, programs run on its OpenMP threads: two sets of spinning workers would fight for the cores.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable

from tegula.backends.cpu.machine import host_machine
from tegula.backends.cpu.pool import pool_text
from tegula.driver.native import NativeModule, Word, load, python, symbol_of
from tegula.errors import DeviceError

_FUNCTIONS = ("tegula_run", "tegula_poll")
_OPENMP = ("tegula_openmp", "tegula_openmp_number", "tegula_openmp_threads")
_EXPORTS = (*_FUNCTIONS, *_OPENMP, "tegula_threads", "tegula_interrupted", "tegula_interruptible_thread")
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


def _requested() -> int | None:
    text = os.environ.get("TEGULA_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= 4096):
        raise DeviceError(f"TEGULA_NUM_THREADS must be a whole number from 1 to 4096, not {text!r}")
    return int(text) if text else None


def _available() -> int:
    """The cores that the process may run on, or fewer where a container limits its time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        return min(cores, -(-quota // period))
    return cores


def _was_forked() -> bool:
    """Whether this process is a fork's child, even if the fork came before this module was imported."""
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/self/stat") as status:
        return bool(int(status.read().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def _handle_signals() -> Word:
    """A native function. It runs Python's signal handlers, and tells whether one raised. The exception stays set."""
    state = python.PyGILState_Ensure()
    raised = python.PyErr_CheckSignals()
    python.PyGILState_Release(state)
    return raised


def _translate() -> tuple[str, list[str]]:
    signals = NativeModule(_handle_signals)
    return f"{pool_text(host_machine())}\n{signals.text}", signals.objects


class Threads:
    def __init__(self) -> None:
        self._chosen: int | None = None
        self._forked = _was_forked()
        self._openmp: ctypes.CDLL | None = None
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()
        self.in_use: Callable[[], int] = lambda: self.count  # as the pool counts them, which is quicker than `count`
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def count(self) -> int:
        self._find_openmp()
        return self._chosen or _requested() or (self._openmp.omp_get_max_threads() if self._openmp else _available())

    @count.setter
    def count(self, count: int | None) -> None:
        """None goes back to the default."""
        if count is not None and (not isinstance(count, int) or not 1 <= count <= 4096):
            raise DeviceError(f"the number of threads must be a whole number from 1 to 4096, not {count!r}")
        self._chosen = count
        self._configure()

    def functions(self) -> dict[str, int]:
        """The addresses of the pool's functions, which the first call loads."""
        with self._lock:
            if not self._addresses:
                self._addresses = load("pool", "", _translate, [*_EXPORTS, symbol_of(_handle_signals)])
        self._configure()
        return {name: self._addresses[name] for name in _FUNCTIONS}

    def _find_openmp(self) -> None:
        torch = sys.modules.get("torch._C")
        if torch and not self._openmp and not self._forked and os.environ.get("TEGULA_OPENMP") != "0":
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(torch.__file__, os.RTLD_NOLOAD)
                self._openmp = library if hasattr(library, "GOMP_parallel") else None

    def _configure(self) -> None:
        if not self._addresses:
            return
        ctypes.c_int32.from_address(self._addresses["tegula_threads"]).value = self.count
        openmp, follows = self._openmp, not (self._chosen or _requested())
        # PyTorch gives the same number as OpenMP does through ctypes, in a third of the time.
        self.in_use = sys.modules["torch._C"].get_num_threads if openmp and follows else self.count.__index__
        for name, function in (
            ("tegula_openmp_number", openmp and openmp.omp_get_thread_num),
            ("tegula_openmp", openmp and openmp.GOMP_parallel),
            ("tegula_openmp_threads", openmp.omp_get_max_threads if openmp and follows else None),
            ("tegula_interrupted", self._addresses[symbol_of(_handle_signals)]),
            ("tegula_interruptible_thread", threading.main_thread().ident),  # Python handles signals on no other
        ):
            ctypes.c_void_p.from_address(self._addresses[name]).value = ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]

    def _after_fork(self) -> None:
        # OpenMP would wait for ever for the threads that the child does not have.
        self._forked, self._openmp, self._lock = True, None, threading.Lock()
        self._configure()


THREADS = Threads()
