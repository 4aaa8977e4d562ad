"""The order of a run.

First every core fills the disk caches, and each first call is timed. Then one process of each compiler tunes afresh and
measures, in turns, with nothing else on the GPU.
"""

import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.kernels import COMPILERS, write_code
from benchmarks.packages.report import status
from benchmarks.packages.results import Baseline, Row, Samples, difference, thinned, write_results
from benchmarks.rehearsal.listing import list_kernels
from benchmarks.workers import Failure, Timeout, Worker

_COLD_SHARE = 0.55  # of the time allowed
_PATIENCE = 60  # seconds for one workload with warm caches


@dataclass(frozen=True)
class Settings:
    packages: Path
    out: Path
    scratch: Path  # for the caches and the logs
    code: Path  # where each launched kernel's files go
    candidates: int
    repeats: int
    jobs: int
    seconds: float


def _start(settings: Settings, service: str, compiler: str, *arguments: Any) -> Worker:
    own = Path(tempfile.mkdtemp(dir=settings.scratch))
    environment = {
        f"{compiler.upper()}_CACHE_DIR": str(settings.scratch / compiler),
        "FLAGGEMS_CACHE_DIR": str(own),  # FlagGems and fla would keep the winners of their tuning
        "FLA_CACHE_RESULTS": "0",
        "GEMS_VENDOR": "nvidia",
        "TORCHDYNAMO_DISABLE": "1",  # only the packages' own kernels are measured
        "OMP_NUM_THREADS": "1",
    }
    service = f"benchmarks.packages.measuring:{service}"
    return Worker(service, (compiler, settings.packages, *arguments), environment, own / "log")


def compile_only(names: list[str], compiler: str, settings: Settings) -> bool:
    """Prints each kernel's resources, and tells whether all of them compile."""
    worker = _start(settings, "WithoutGpu", compiler)
    passed = []
    for name in names:
        rehearse = partial(worker.call, "compile", name, seconds=settings.seconds)
        passed.append(list_kernels(rehearse, compiler, settings.code / name))
    worker.stop()
    return all(passed)


class Run:
    """Triton is measured only on the workloads that the baseline lacks, and these are added to it."""

    def __init__(self, names: list[str], settings: Settings, about: dict[str, str], baseline: Baseline) -> None:
        self.settings = settings
        self.about = about
        self.baseline = baseline
        self.began = time.monotonic()
        self.rows = {name: Row() for name in names}
        self.wanted = {"triton": [name for name in names if name not in baseline.measurements], "tegula": names}
        self.unfinished: set[str] = set()  # whose caches are not full

    def _left(self, share: float = 1.0) -> float:
        return self.began + share * self.settings.seconds - time.monotonic()

    def _save(self) -> None:
        write_results(self.settings.out / "packages.json", self.about, self.rows)

    def run(self) -> None:
        # These start now and build a workload of each package, so that their imports overlap the cold phase.
        workers = {}
        for compiler, names in self.wanted.items():
            if names:
                preloaded = list({name.partition(".")[0]: name for name in names}.values())
                workers[compiler] = _start(self.settings, "OnGpu", compiler, self.settings.candidates, True, preloaded)
        self._fill_caches()
        self._save()
        print(f"The cold phase ended after {time.monotonic() - self.began:.0f} s", flush=True)
        for worker in workers.values():
            with suppress(Failure):  # the first workload will meet it too
                worker.call("wait", seconds=min(self._left(), _PATIENCE))
        for name in sorted(self.rows, key=self.unfinished.__contains__):
            self._compare(name, workers)
            self._save()
            if not self.rows[name].agrees:
                print(name, status(self.rows[name]), flush=True)
        for worker in workers.values():
            worker.stop()

    def _fill_caches(self) -> None:
        queues = {compiler: deque(names) for compiler, names in self.wanted.items()}

        def work(job: int) -> None:
            for compiler in COMPILERS if job % 2 else COMPILERS[::-1]:  # then it helps with the other's queue
                if queues[compiler] and self._left(_COLD_SHARE) > 0:
                    self._drain(compiler, queues[compiler])

        jobs = min(self.settings.jobs, sum(map(len, queues.values())))
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(work, range(jobs)))
        for path in (self.settings.scratch / "tegula").glob("*.tuning"):  # the cold phase shared the GPU
            path.unlink()

    def _drain(self, compiler: str, queue: deque[str]) -> None:
        worker = _start(self.settings, "OnGpu", compiler, self.settings.candidates, False, [])
        with suppress(Failure):
            worker.call("wait", seconds=self._left(_COLD_SHARE))  # a workload should not wait for a process to start
        with suppress(IndexError):  # the queue is empty
            while name := queue.popleft():
                measurement = getattr(self.rows[name], compiler)
                try:
                    times = worker.call("first_call", name, seconds=self._left(_COLD_SHARE))
                    measurement.cold_seconds, measurement.cold_cpu_seconds = times
                except Timeout:
                    self.unfinished.add(name)
                except Failure as failure:
                    measurement.error = failure.reason
                    measurement.trace = failure.trace
        worker.stop()

    def _measure(self, name: str, compiler: str, worker: Worker) -> Samples | None:
        cold = getattr(self.rows[name], compiler)
        try:
            warm, samples, codes = worker.call(
                "measure", name, self.settings.repeats, seconds=min(self._left(), _PATIENCE)
            )
        except Failure as failure:
            cold.error = failure.reason
            cold.trace = failure.trace
            return None
        both = replace(warm, cold_seconds=cold.cold_seconds, cold_cpu_seconds=cold.cold_cpu_seconds)
        setattr(self.rows[name], compiler, both)
        write_code(self.settings.code / name, compiler, codes)
        return samples

    def _compare(self, name: str, workers: dict[str, Worker]) -> None:
        row = self.rows[name]
        reused = name not in self.wanted["triton"]
        expected: Samples | None
        if reused:
            row.triton = self.baseline.measurements[name]
            expected = self.baseline.samples[name]
        elif expected := self._measure(name, "triton", workers["triton"]):
            self.baseline.measurements[name] = row.triton
            self.baseline.samples[name] = thinned(expected)
        found = self._measure(name, "tegula", workers["tegula"])
        if expected and found:
            row.difference = difference(expected, thinned(found) if reused else found)
