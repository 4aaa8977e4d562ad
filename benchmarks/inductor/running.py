"""The order of a run. The models are captured side by side. Then kernels compile side by side, and are timed alone."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.inductor.results import Row
from benchmarks.kernels import Code, write_code
from benchmarks.workers import Failure, Worker, empty_caches

_SLOWER = 0.95  # below this speed, Tegula also tries the candidates that Inductor turned down for Triton
_COMPILE_PATIENCE = 45  # seconds
_TIME_PATIENCE = 15


def start_worker(service: str, arguments: list[object], scratch: Path) -> Worker:
    scratch.mkdir()
    environment = empty_caches(scratch) | {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # compiles in the worker, where it can be timed
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
        "HF_HUB_OFFLINE": "1",
    }
    return Worker(f"benchmarks.inductor.{service}", arguments, environment, scratch / "log")


class Run:
    def __init__(self, models: list[str], about: dict[str, str], out: Path, scratch: Path, seconds: float) -> None:
        self.about = about
        self.out = out
        self.code = scratch / "code"
        self.deadline = time.monotonic() + seconds
        lock = scratch / "lock"
        self.workers = {model: start_worker("replaying:Replay", [model, lock], scratch / model) for model in models}
        self.rows: dict[str, list[Row]] = {model: [] for model in models}
        self.failures: dict[str, str] = {}  # of whole models
        self.gpu = threading.Lock()

    @property
    def all_rows(self) -> list[Row]:
        return [row for rows in self.rows.values() for row in rows]

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _save(self) -> None:
        results = {"about": self.about, "failures": self.failures, "rows": list(map(asdict, self.all_rows))}
        (self.out / "inductor.json").write_text(json.dumps(results))

    def run(self) -> None:
        with ThreadPoolExecutor(len(self.workers)) as pool:
            list(pool.map(self._capture, self.workers))
            list(pool.map(self._replay, self.workers))
        self._save()
        for worker in self.workers.values():
            worker.stop()

    def _capture(self, model: str) -> None:
        try:
            self.rows[model] = self.workers[model].call("rows", seconds=self._left())
        except Failure as failure:
            self.failures[model] = f"{failure.reason}\n{failure.trace}"

    def _replay(self, model: str) -> None:
        codes: dict[str, list[Code]] = {"tegula": [], "triton": []}
        for row in self.rows[model]:
            self._measure(row, 0, codes)
        for compiler, each in codes.items():
            write_code(self.code / f"inductor.{model}", compiler, each)
        slower = [row for row in self.rows[model] if row.speed and row.speed < _SLOWER]
        for row in sorted(slower, key=lambda row: row.speed or 0):
            for candidate in range(1, row.candidates):
                if self._left() > _TIME_PATIENCE:
                    self._measure(row, candidate, codes)

    def _measure(self, row: Row, candidate: int, codes: dict[str, list[Code]]) -> None:
        worker = self.workers[row.model]
        try:
            if not worker.alive:
                with self.gpu:  # its successor runs the model's step
                    worker.call("rows", seconds=self._left())
            code = worker.call("compile", row.index, candidate, seconds=min(self._left(), _COMPILE_PATIENCE))
            if candidate == 0:
                row.tegula_compile_seconds = code.kernel.compile_seconds
                codes["tegula"].append(code)
                codes["triton"].append(worker.call("triton_code", row.index, seconds=self._left()))
            with self.gpu:
                timing = worker.call("time", row.index, candidate, seconds=min(self._left(), _TIME_PATIENCE))
                if candidate == 0:
                    row.timing = timing
                else:
                    row.retuned.append(timing)
                self._save()
        except Failure as failure:
            row.error = failure.reason
            row.trace = failure.trace
