"""Checks kernels in other processes, so that one which crashes or hangs costs only itself."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait

from tests.fuzz.case import Case
from tests.fuzz.comparison import Failure

Check = Callable[[Case], Failure | None]

# A new worker is forked from a server that has imported the compiler, but has started no thread and touched no GPU.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.fuzz.comparison", "tegula.frontend"])


def _serve(connection: Connection, check: Check) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    while True:
        connection.send(check(connection.recv()))


class Worker:
    def __init__(self, check: Check, patience: float) -> None:
        """A kernel hangs if it takes more than `patience` seconds."""
        self.check = check
        self.patience = patience
        self.process: multiprocessing.process.BaseProcess | None = None

    def begin(self, case: Case) -> None:
        if not self.process:
            self.connection, other_end = _CONTEXT.Pipe()
            self.process = _CONTEXT.Process(target=_serve, args=(other_end, self.check), daemon=True)
            self.process.start()
            other_end.close()
        self.connection.send(case)
        self.deadline = time.monotonic() + self.patience

    def finish(self) -> Failure | None:
        if not self.connection.poll(max(self.deadline - time.monotonic(), 0)):
            found = Failure("hang", f"no result in {self.patience:g} s")
        else:
            try:
                found = self.connection.recv()
            except (EOFError, ConnectionResetError):
                self.process.join()
                code = self.process.exitcode
                found = Failure("crash", signal.strsignal(-code) if code < 0 else f"exit status {code}")
        if found and found.kind not in ("wrong", "invalid"):
            self.stop()  # after a fault, a GPU's context refuses all further work
        return found

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None


def check_all(cases: Iterable[tuple[int, Case]], workers: list[Worker]) -> Iterator[tuple[int, Failure | None]]:
    """Each seed with its outcome, in the order in which they finish."""
    waiting = iter(cases)
    busy: dict[Worker, int] = {}
    while True:
        idle = [worker for worker in workers if worker not in busy]
        for worker, (seed, case) in zip(idle, waiting, strict=False):
            worker.begin(case)
            busy[worker] = seed
        if not busy:
            return
        soonest = min(worker.deadline for worker in busy)
        ready = wait([worker.connection for worker in busy], max(soonest - time.monotonic(), 0))
        for worker in list(busy):
            if worker.connection in ready or worker.deadline <= time.monotonic():
                yield busy.pop(worker), worker.finish()
