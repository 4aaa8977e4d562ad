"""An object in a process of its own, so that a kernel that crashes, hangs or faults costs one row and not the run."""

import multiprocessing
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_TRACE_CHARACTERS = 4000


class Failure(Exception):
    """A call gave no result. `trace` is its traceback, or the last that the process printed."""

    def __init__(self, reason: str, trace: str = "") -> None:
        super().__init__(reason, trace)
        self.reason = reason
        self.trace = trace[-_TRACE_CHARACTERS:]


class Timeout(Failure):
    pass


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:1500]}"


def empty_caches(folder: Path) -> dict[str, str]:
    """The environment that puts each compiler's cache in the folder."""
    return {f"{name}_CACHE_DIR": str(folder / name) for name in ("TORCHINDUCTOR", "TRITON", "TEGULA")}


class Worker:
    """Calls the methods of `service(*arguments)`, where `service` is a name such as "module:Class".

    The process starts at once. If it is lost, the next call starts another.
    """

    def __init__(self, service: str, arguments: Sequence[Any], environment: Mapping[str, str], log: Path) -> None:
        self._recipe = service, arguments, environment, log
        self._log = log
        self._start()

    def _start(self) -> None:
        self._connection, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_serve, args=(theirs, *self._recipe), daemon=True)
        self._process.start()
        theirs.close()  # or its death would not end the pipe

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        if seconds <= 0:
            raise Timeout("no time was left")
        if not self.alive:
            self._start()
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(seconds):
                self.stop()
                raise Timeout(f"timed out after {seconds:.0f} s", self._output())
            answer, usable = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise Failure(f"crashed with status {self._process.exitcode}", self._output()) from None
        if not usable:
            self.stop()
        if isinstance(answer, Failure):
            raise answer
        return answer

    def _output(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""


def _gpu_is_usable() -> bool:
    """A fault in one kernel fails every later call in its process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the workers share the GPU's memory
    except RuntimeError:
        return False
    return True


def _serve(
    connection: Connection, service: str, arguments: Sequence[Any], environment: Mapping[str, str], log: Path
) -> None:
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # as in any program. Under "spawn", a package's locks would leak
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    warnings.simplefilter("ignore")
    try:
        served = pkgutil.resolve_name(service)(*arguments)
    except Exception as error:
        connection.recv()
        connection.send((Failure(summary(error), traceback.format_exc()), False))
        return
    while True:
        method, given = connection.recv()
        try:
            answer = getattr(served, method)(*given)
        except Exception as error:
            answer = Failure(summary(error), traceback.format_exc())
        connection.send((answer, _gpu_is_usable()))
