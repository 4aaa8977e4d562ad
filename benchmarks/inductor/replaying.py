"""What a worker does with a model: one step under stock Inductor, and then each kernel's first launch again."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import GridExpr

from benchmarks.inductor.capture import Launch, capturing, copied
from benchmarks.inductor.comparison import worst_difference
from benchmarks.inductor.generated import TwinKernel, name_of, source_of, spelled
from benchmarks.inductor.models import MODELS
from benchmarks.inductor.results import Row, Timing
from benchmarks.inductor.twins import Twins
from benchmarks.kernels import Code, Kernel, tegula_code
from benchmarks.machine import FLUSH_BYTES, cpu_seconds
from tegula.bench.race import take_turns

_TURNS = 16
_HEAD_START_CYCLES = 30_000_000


def _microseconds(calls: list[Callable[[], Any]]) -> list[float]:
    """Medians, in turns, with a cold L2 cache and with the host running ahead of the device."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def clock(call: Callable[[], Any]) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        call()
        end.record()

        def read() -> float:
            end.synchronize()
            return 1e3 * start.elapsed_time(end)

        return read

    for call in calls * 4:  # a launch becomes fast once it has been repeated
        call()
    flush.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(_HEAD_START_CYCLES)
    return take_turns(clock, calls, _TURNS)


def _configs(launch: Launch) -> list[Any]:
    """The one that Inductor chose comes first."""
    chosen = launch.launcher.config
    return [chosen, *(each.config for text, each in launch.candidates.items() if text != str(chosen))]


def _grid(launch: Launch, config: Any) -> tuple[int, ...]:
    return tuple(GridExpr.from_meta(launch.tuner.inductor_meta, config).eval_slow(launch.arguments))


def _under_triton(launch: Launch, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    positional = [arguments[name] for name in launch.positional]
    keywords = {name: arguments[name] for name in launch.keywords}
    return partial(launch.launcher, *positional, **keywords, stream=torch.cuda.current_stream().cuda_stream)


class Replay:
    def __init__(self, model: str, lock: Path) -> None:
        self.model = model
        self.twins = Twins()
        self.kernels: dict[tuple[int, int], TwinKernel] = {}
        with capturing(lock) as launches:  # a first kernel for each compiler, so that no row pays for imports
            torch.compile(lambda x: x.softmax(1))(torch.randn(64, 64, device="cuda"))
        self.launches = list(launches.values())
        self.compile(0, 0)
        self.kernels.clear()
        torch.manual_seed(0)
        step = MODELS[model](torch.compile, "cuda")
        with capturing(lock) as launches:
            step()
        self.launches = list(launches.values())

    def rows(self) -> list[Row]:
        """Those that touch the most memory come first, since time may run out."""
        rows = []
        sizes = []
        for index, launch in enumerate(self.launches):
            is_template = launch.tuner.heuristic_type.name == "TEMPLATE"
            row = Row(self.model, index, name_of(launch.tuner), is_template, launch.count, len(_configs(launch)))
            if chosen := launch.candidates.get(str(launch.launcher.config)):
                row.triton_compile_seconds = chosen.triton_seconds
            rows.append(row)
            sizes.append(sum(each.nbytes for each in launch.arguments.values() if isinstance(each, torch.Tensor)))
        return sorted(rows, key=lambda row: -sizes[row.index])

    def _twin(self, index: int, candidate: int) -> TwinKernel:
        if (index, candidate) not in self.kernels:
            launch = self.launches[index]
            self.kernels[index, candidate] = TwinKernel(self.twins, launch.tuner, _configs(launch)[candidate])
        return self.kernels[index, candidate]

    def compile(self, index: int, candidate: int) -> Code:
        launch = self.launches[index]
        twin = self._twin(index, candidate)
        start = cpu_seconds()
        compiled = twin.kernel.compile(*twin.arguments(launch.arguments), **twin.options)
        seconds = cpu_seconds() - start
        code = tegula_code(compiled, _grid(launch, _configs(launch)[candidate]))
        code.kernel.compile_seconds = seconds
        code.files["py"] = source_of(launch.tuner)
        return code

    def triton_code(self, index: int) -> Code:
        """Inductor's static launcher keeps no code, so this comes from Triton's cache."""
        launch = self.launches[index]
        launcher = launch.launcher
        kernel = Kernel(
            launch.tuner.fn.__name__,
            grid=list(_grid(launch, launcher.config)),
            num_warps=launcher.config.num_warps,
            num_stages=launcher.config.num_stages,
            registers=launcher.n_regs,
            spills=launcher.n_spills,
            shared_bytes=launcher.shared,
        )
        cached = Path(os.environ["TRITON_CACHE_DIR"], launcher.cache_hash)
        files = {suffix: path.read_bytes() for suffix in ("ttgir", "cubin") for path in cached.glob(f"*.{suffix}")}
        return Code(kernel, files)

    def time(self, index: int, candidate: int) -> Timing:
        launch = self.launches[index]
        config = _configs(launch)[candidate]
        twin = self._twin(index, candidate)
        expected = copied(launch.arguments)
        found = copied(launch.arguments)
        grid = _grid(launch, config)
        arguments = twin.arguments(found)

        def under_tegula() -> None:
            twin.kernel[grid](*arguments, **twin.options)

        _under_triton(launch, expected)()
        under_tegula()
        difference = worst_difference(expected, found)
        return Timing(spelled(config), difference, *_microseconds([_under_triton(launch, found), under_tegula]))
