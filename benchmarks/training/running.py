"""The order of a run. All entrants compile and train side by side. Then they are timed in turns, one at a time."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.training.results import Row, Standing
from benchmarks.workers import Failure, Worker, empty_caches

_TURNS = 5
_SECONDS_TO_TIME_A_ROW = 2  # kept back from compiling
_PATIENCE = 20  # seconds


@dataclass
class Settings:
    device: str
    compile_workers: int
    candidates: int | None
    seconds: float


@dataclass
class _Entry:
    name: str
    standing: Standing
    worker: Worker


class Run:
    def __init__(self, cases: list[tuple[str, str]], settings: Settings, scratch: Path) -> None:
        self.settings = settings
        self.scratch = scratch
        self.deadline = time.monotonic() + settings.seconds
        self.rows: list[Row] = []
        self.groups: list[list[_Entry]] = []  # whose members take turns with each other
        eager: dict[tuple[str, bool], Standing] = {}
        for model, mode in cases:
            data = model, mode == "dynamic"  # the other modes train on the same batch, and share eager's run
            is_new = data not in eager
            row = Row(model, mode, eager.setdefault(data, Standing()))
            compilers = ["tegula"]
            if settings.device == "cuda":
                compilers.append("triton")
            if is_new:
                compilers.append("eager")
            self.rows.append(row)
            self.groups.append([self._enter(row, compiler) for compiler in compilers])

    def _enter(self, row: Row, compiler: str) -> _Entry:
        folder = self.scratch / f"{row.model}.{row.mode}.{compiler}"
        folder.mkdir()
        settings = self.settings
        workers = 1 if compiler == "eager" else settings.compile_workers
        environment = empty_caches(folder) | {"TORCHINDUCTOR_COMPILE_THREADS": str(workers)}
        arguments = [row.model, row.mode, compiler, settings.device, settings.candidates, self.scratch / "lock"]
        worker = Worker("benchmarks.training.entrant:Entrant", arguments, environment, folder / "log")
        return _Entry(f"{row.name}, {compiler}", getattr(row, compiler), worker)

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self) -> None:
        entries = [entry for group in self.groups for entry in group]
        with ThreadPoolExecutor(len(entries)) as pool:
            list(pool.map(self._train, entries))
            for group in self.groups:
                self._time(group)
            if self.settings.device == "cuda":
                list(pool.map(self._profile, [entry for group in self.groups for entry in group[:2]]))
            list(pool.map(Worker.stop, [entry.worker for entry in entries]))

    def _call(self, entry: _Entry, method: str, seconds: float) -> Any:
        """Gives None once the entrant has failed."""
        if entry.standing.error:
            return None
        try:
            return entry.worker.call(method, seconds=seconds)
        except Failure as failure:
            entry.standing.error = f"{failure.reason}\n{failure.trace}"
            print(f"{entry.name} FAILS in {method}: {entry.standing.error}", flush=True)
            return None

    def _measure(self, entry: _Entry, method: str) -> Any:
        """A measurement that there is no time for is left out, which is no failure."""
        return self._call(entry, method, _PATIENCE) if self._left() > 0 else None

    def _train(self, entry: _Entry) -> None:
        training = self._call(entry, "train", self._left() - _SECONDS_TO_TIME_A_ROW * len(self.rows))
        entry.standing.training = training
        if training:
            losses = f"{training.losses[0]:.4f} to {training.losses[-1]:.4f}"
            print(
                f"{entry.name}: loss {losses} in {training.seconds:.1f} s, {training.cpu_seconds:.1f} of CPU",
                flush=True,
            )

    def _time(self, group: list[_Entry]) -> None:
        readings: dict[str, list[float]] = {entry.name: [] for entry in group}
        for turn in range(_TURNS):
            for entry in reversed(group) if turn % 2 else group:
                if seconds := self._measure(entry, "step_seconds"):
                    readings[entry.name].append(1e3 * seconds)
        for entry in group:
            if seconds := self._measure(entry, "host_seconds"):
                entry.standing.host_ms = 1e3 * seconds
            if readings[entry.name]:
                entry.standing.step_ms = statistics.median(readings[entry.name])
                print(f"{entry.name}: {entry.standing.step_ms:.3f} ms a step", flush=True)

    def _profile(self, entry: _Entry) -> None:
        """Comes last, since a process that has been profiled launches more slowly."""
        entry.standing.kernel_us = self._measure(entry, "kernel_microseconds") or {}
