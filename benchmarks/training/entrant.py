"""What a worker does: it trains one model under one compiler, and then times its steps when it is told to."""

import fcntl
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import tegula.compat
from benchmarks.machine import cpu_seconds
from benchmarks.training.results import Training

_STEPS_IN_A_TURN = 6


class Entrant:
    def __init__(self, model: str, mode: str, compiler: str, device: str, candidates: int | None, lock: Path) -> None:
        if compiler == "tegula":
            tegula.compat.install()  # which hides Triton, and must come before PyTorch's compiler is imported
        from torch._inductor import config

        from benchmarks.training.searches import limit_candidates, time_candidates_briefly
        from benchmarks.training.trainer import Trainer, use_flex_templates_on_cpu

        self.device = torch.get_device_module(device)
        self.lock = lock
        self.waited = 0.0  # seconds, for the lock
        if device == "cpu":
            config.cpu_backend = "triton"
            use_flex_templates_on_cpu()
        time_candidates_briefly(self._alone)
        if candidates:
            limit_candidates(candidates)
        self.trainer = Trainer(model, mode, device, is_compiled=compiler != "eager", is_tiny=device == "cpu")
        torch.cuda.empty_cache()  # all entrants share the GPU's memory

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keeps the measurements of other workers off the GPU."""
        start = time.perf_counter()
        with self.lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - start
            yield
            self.device.synchronize()

    def train(self) -> Training:
        from torch._inductor.async_compile import shutdown_compile_workers

        start = cpu_seconds()
        training = self.trainer.train()
        shutdown_compile_workers()  # only then does their time count as this process's
        training.cpu_seconds = cpu_seconds() - start
        training.seconds -= self.waited
        return training

    def _steps(self, count: int) -> None:
        for _ in range(count):
            self.trainer.step()
        self.device.synchronize()

    def step_seconds(self) -> float:
        self._steps(2)  # the allocator has given its memory back since the last turn
        start = time.perf_counter()
        self._steps(_STEPS_IN_A_TURN)
        return (time.perf_counter() - start) / _STEPS_IN_A_TURN

    def host_seconds(self) -> float:
        """How long a step takes to launch, on an idle GPU."""
        readings = []
        for _ in range(_STEPS_IN_A_TURN):
            self.device.synchronize()
            start = time.perf_counter()
            self.trainer.step()
            readings.append(time.perf_counter() - start)
        return statistics.median(readings)

    def kernel_microseconds(self) -> dict[str, float]:
        """The GPU's time in each of Inductor's kernels in one step, by the name that Tegula's code gives it."""
        from tegula.backends.cuda.emit.source import identifier

        with self._alone():  # or this step would lengthen the kernels of another's profile
            self._steps(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, self._alone():
            self._steps(1)
        times: Counter[str] = Counter()
        for event in profile.events():
            if event.name.startswith("triton_"):
                name = identifier(event.name.removesuffix("_kernel")).rstrip("_")
                times[name] += event.device_time
        return dict(times)
