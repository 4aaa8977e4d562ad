"""Times a call on the clock of the device that it runs on."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tegula.driver.device import Device
from tegula.errors import DeviceError, LaunchError

Action = Callable[[], Any]

# Filling this much evicts the L2 cache. It also keeps the GPU busy while the host queues the call.
_FLUSH_BYTES = 256 << 20
_MOST_RUNS = 10_000


def has_clock(device: Device | None) -> bool:
    """Whether the device stamps events itself, as a GPU does. A stand-in that checks every access does not."""
    return device is not None and hasattr(device, "event") and not device.needs_arrays


class Stopwatch:
    """`before` and `after` run around each call, outside the time."""

    def __init__(self, device: Device | None, stream: int = 0) -> None:
        self.gpu: Any = device if has_clock(device) else None
        self.stream = stream
        self.flushed = None
        if device and device.is_capturing(stream):
            raise LaunchError("nothing can be timed during a CUDA graph capture. Time it before or after.")
        if self.gpu:
            with suppress(DeviceError):  # times from a warm cache are better than none
                self.flushed = self.gpu.allocate(_FLUSH_BYTES)

    def runs(self, call: Action, count: int, before: Action = int, after: Action = int) -> list[float]:
        """The milliseconds of each of `count` calls."""
        marks = []
        for _ in range(count):
            before()
            if self.gpu:
                start = self.gpu.event()
                end = self.gpu.event()
                if self.flushed:
                    self.gpu.fill(self.flushed[0], 0, _FLUSH_BYTES, self.stream)
                start.record(self.stream)
                call()
                end.record(self.stream)
            else:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
            marks.append((start, end))
            after()
        return [start.elapsed_ms(end) if self.gpu else (end - start) * 1e3 for start, end in marks]

    def during(self, call: Action, milliseconds: float, before: Action = int, after: Action = int) -> list[float]:
        """The times of as many calls as fill about that long, and of at least one."""
        times: list[float] = []
        started = time.perf_counter()
        batch = 1
        while batch > 0:
            times += self.runs(call, batch, before, after)
            spent = max((time.perf_counter() - started) * 1e3, 1e-6)
            batch = min(int((milliseconds - spent) * len(times) / spent), 4 * len(times), _MOST_RUNS - len(times))
        return times
