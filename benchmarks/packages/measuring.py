"""What a worker does with a workload. Each worker belongs to one compiler, which is its `triton`."""

import contextlib
import importlib
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import tegula.compat
from benchmarks.kernels import Code, launched
from benchmarks.machine import FLUSH_BYTES, cpu_seconds
from benchmarks.packages.loading import make_importable
from benchmarks.packages.results import Measurement, Samples
from benchmarks.packages.tuning import limit_tuning
from benchmarks.packages.workloads import WORKLOADS
from benchmarks.packages.workloads.inputs import Call, randn
from benchmarks.rehearsal import hardware
from benchmarks.rehearsal.hollow import Hollow
from benchmarks.rehearsal.launches import intercept

_SAMPLE_ELEMENTS = 50_000


def _choose(compiler: str, packages: Path) -> None:
    if compiler == "tegula":
        tegula.compat.install()
    found = importlib.import_module("triton").jit.__module__
    if not found.startswith(compiler):
        raise RuntimeError(f"`triton.jit` comes from {found}, so {compiler} would not be measured")
    make_importable(packages)


def _build(name: str) -> Call:
    torch.manual_seed(0)
    return WORKLOADS[name]()


def _clock(call: Call) -> tuple[float, float]:
    """The seconds until the call returns, and until the GPU has finished it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return returned - start, time.perf_counter() - start


def _samples(outputs: Any) -> Samples:
    if isinstance(outputs, list | tuple):
        return [sample for output in outputs for sample in _samples(output)]
    if not isinstance(outputs, torch.Tensor):
        return []
    step = outputs.numel() // _SAMPLE_ELEMENTS | 1  # odd, so that it visits every column
    return [outputs.detach().reshape(-1)[::step].float().cpu().numpy()]


def _device_times(call: Call, repeats: int) -> dict[str, float]:
    """The median microseconds that each kernel takes of one call, by its symbol, from CUPTI."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            flush.zero_()
            call()
            torch.cuda.synchronize()
    spans = defaultdict(list)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type == torch.autograd.DeviceType.CUDA:
            spans[event.name].append(event.time_range.elapsed_us())
    times = {}
    for symbol, each in spans.items():
        launches = max(round(len(each) / repeats), 1)  # in one call
        times[symbol] = statistics.median(sum(each[at : at + launches]) for at in range(0, len(each), launches))
    return times


class OnGpu:
    def __init__(self, compiler: str, packages: Path, candidates: int, timed: bool, preloaded: Sequence[str]) -> None:
        self.compiler = compiler
        _choose(compiler, packages)
        limit_tuning(compiler, candidates, timed=timed)
        x = randn(64, 64).requires_grad_()
        (x @ x).backward(x)  # loads cuBLAS and starts autograd's threads, which no first call should pay for
        for name in preloaded:
            with contextlib.suppress(Exception):  # it is reported when its turn comes
                _build(name)

    def wait(self) -> None:
        """Answers once the process is ready."""

    def first_call(self, name: str) -> tuple[float, float]:
        """Its seconds on the clock, and of CPU time."""
        call = _build(name)
        start = cpu_seconds()
        _, seconds = _clock(call)
        return seconds, cpu_seconds() - start

    def measure(self, name: str, repeats: int) -> tuple[Measurement, Samples, list[Code]]:
        self.first_call(name)  # tunes
        call = _build(name)  # many kernels work in place, so the results come from fresh inputs
        with launched(self.compiler) as codes:
            samples = _samples(call())
        if not codes:
            raise RuntimeError("no kernel was launched")
        host, wall = zip(*(_clock(call) for _ in range(repeats + 4)), strict=True)
        times = _device_times(call, repeats)
        kernels = [code.kernel for code in codes]
        if missing := [kernel.symbol for kernel in kernels if kernel.symbol not in times]:
            raise RuntimeError(f"the profile lacks {missing}; it has {[symbol[:50] for symbol in times]}")
        measurement = Measurement(
            host_us=1e6 * statistics.median(host),
            wall_us=1e6 * statistics.median(wall),
            kernel_us={kernel.name: times[kernel.symbol] for kernel in kernels},
            kernels=kernels,
        )
        return measurement, samples, codes


class WithoutGpu:
    """Each autotuner takes its middle candidate, which is one of the three that it tries on a GPU."""

    def __init__(self, compiler: str, packages: Path) -> None:
        _choose(compiler, packages)
        hardware.pretend_driver(compiler)
        hardware.pretend_properties()
        hardware.pretend_tensors()
        limit_tuning(compiler, 1, timed=False)
        self.codes = intercept(compiler)

    def compile(self, name: str) -> list[Code]:
        self.codes.clear()
        with Hollow():
            _build(name)()
        return list(self.codes.values())
