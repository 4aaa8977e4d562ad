"""Builds a kernel and launches it, refusing the launches that the driver would."""

import ctypes
import math
import threading
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_uint32, c_uint64, c_void_p
from functools import cache

from tests.emulator import toolchain
from tests.emulator.errors import EmulatorError
from tests.emulator.source import translate

MAX_SHARED_BYTES = 227 * 1024
MAX_PARAMETER_BYTES = 32764
_one_launch_at_a_time = threading.Lock()


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("code", c_void_p * 3),
        ("cluster", c_uint32 * 3),
        *((name, c_uint32) for name in ("max_threads", "min_blocks", "max_registers", "parameter_count")),
        ("parameter_layout", POINTER(c_uint32)),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "parameters", "ranges")),
        ("seed", c_uint64),
        *((name, c_uint32 * 3) for name in ("grid", "threads", "cluster")),
        *((name, c_uint32) for name in ("shared_bytes", "parameter_bytes", "range_count", "seconds")),
    )


class Module:
    """One kernel. `parameters` holds the offset and size of each parameter, and `cluster` its __cluster_dims__."""

    def __init__(self, source: str, entry: str) -> None:
        self.entry = entry
        self._source = translate(source, entry)
        _runtime()
        try:
            self._library = ctypes.CDLL(str(toolchain.kernel_library(self._source)))
        except OSError as error:
            raise EmulatorError(f"{entry} calls a function that the emulator lacks: {error}") from None
        self._kernel = _Kernel.in_dll(self._library, "emu_kernel")
        self.cluster = tuple(self._kernel.cluster)
        self.parameters: list[tuple[int, int]] = []
        self.parameter_bytes = 0
        for packed in self._kernel.parameter_layout[: self._kernel.parameter_count]:
            size, alignment = divmod(packed, 1 << 16)
            offset = self.parameter_bytes + -self.parameter_bytes % alignment
            self.parameters.append((offset, size))
            self.parameter_bytes = offset + size
        if self.parameter_bytes > MAX_PARAMETER_BYTES:
            raise EmulatorError(f"{entry} has {self.parameter_bytes} bytes of parameters, over {MAX_PARAMETER_BYTES}")

    def launch(
        self,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        parameters: bytes,
        seed: int = 0,
        *,
        ranges: Iterable[tuple[int, int]] | None = None,
        seconds: int = 120,
    ) -> None:
        """Runs the grid to its end, or raises the first finding.

        `ranges` lists the (address, bytes) of all the global memory that the kernel may touch; None allows any.
        `seconds` bounds the processor time, which ends an endless loop.
        """
        grid = (*grid, 1, 1)[:3]
        self._check(grid, threads, shared_bytes, len(parameters))
        storage = ctypes.create_string_buffer(len(parameters) + 256)
        aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % 256
        ctypes.memmove(aligned, bytes(parameters), len(parameters))
        bounds = _merged(ranges or ())
        table = (c_uint64 * (len(bounds) + 1))(*bounds)
        request = _Launch(
            *(ctypes.addressof(self._kernel), aligned, None if ranges is None else ctypes.addressof(table), seed),
            *(grid, (threads, 1, 1), self.cluster, shared_bytes, self.parameter_bytes, len(bounds) // 2, seconds),
        )
        with _one_launch_at_a_time:
            finding = _runtime().emu_launch(ctypes.byref(request))
        if finding:
            message = toolchain.name_positions(finding.decode(errors="replace"), self._source)
            raise EmulatorError(f"{self.entry} (seed {seed}): {message}")

    def _check(self, grid: tuple[int, ...], threads: int, shared_bytes: int, parameter_bytes: int) -> None:
        most_threads = min(self._kernel.max_threads or 1024, 1024)
        registers = self._kernel.max_registers
        rules = {
            f"the grid {grid} is empty or too large": min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16,
            f"a cluster of {self.cluster} has more than 8 blocks": math.prod(self.cluster) <= 8,
            f"the grid {grid} is not a multiple of the cluster {self.cluster}": not any(
                blocks % size for blocks, size in zip(grid, self.cluster, strict=True)
            ),
            f"a block takes 1 to {most_threads} threads, not {threads}": 0 < threads <= most_threads,
            f"{threads} threads of {registers} registers do not fit a multiprocessor": threads * registers <= 65536,
            f"a block has up to {MAX_SHARED_BYTES} bytes of shared memory, not {shared_bytes}": (
                0 <= shared_bytes <= MAX_SHARED_BYTES
            ),
            # A C struct of the parameters may have padding at its end.
            f"it takes {self.parameter_bytes} bytes of parameters, not {parameter_bytes}": (
                0 <= parameter_bytes - self.parameter_bytes < 64
            ),
        }
        for problem, holds in rules.items():
            if not holds:
                raise EmulatorError(f"cannot launch {self.entry}: {problem}")


@cache
def build(source: str, entry: str) -> Module:
    """Compiles the `extern "C" __global__` function named `entry`."""
    return Module(source, entry)


@cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(str(toolchain.runtime_library()))
    library.emu_launch.restype = ctypes.c_char_p
    return library


def _merged(ranges: Iterable[tuple[int, int]]) -> list[int]:
    """The beginning and end of each run of memory, in order."""
    bounds: list[int] = []
    for address, size in sorted(ranges):
        if bounds and address <= bounds[-1]:
            bounds[-1] = max(bounds[-1], address + size)
        else:
            bounds += [address, address + size]
    return bounds
