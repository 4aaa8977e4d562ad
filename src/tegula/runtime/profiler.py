"""`tegula.profile`: a trace of compiles, tuning and launches, for chrome://tracing and Perfetto."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tegula.errors import TegulaError
from tegula.locks import ProcessLock
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.observers import Observer, observing
from tegula.runtime.tuning.timing import has_clock


class _Trace(Observer):
    def __init__(self) -> None:
        self.origin = time.perf_counter()
        self.events: list[dict[str, Any]] = []
        self.tracks: dict[Any, int] = {}
        self.anchors: dict[Any, tuple[Any, float]] = {}  # for each GPU, an event and the host's time when it passed
        self.on_gpus: list[tuple[Any, int, str, dict[str, Any], Any, Any]] = []
        self.lock = ProcessLock()

    def now(self) -> float:
        return (time.perf_counter() - self.origin) * 1e6

    def add(self, track: str, kind: str, name: str, start: float, duration: float, details: dict[str, Any]) -> None:
        with self.lock.held():
            place = {"pid": os.getpid(), "tid": self.tracks.get(track, len(self.tracks))}
            if track not in self.tracks:
                self.tracks[track] = place["tid"]
                self.events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
            span = {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": duration}
            self.events.append({**span, **place, "args": details})

    @contextmanager
    def working(self, kind: str, name: str, details: dict[str, Any]) -> Iterator[None]:
        start = self.now()
        try:
            yield
        finally:
            title = name if kind == "launch" else f"{kind} {name}"
            self.add(threading.current_thread().name, kind, title, start, self.now() - start, details)

    @contextmanager
    def launching(self, launch: ReadyLaunch) -> Iterator[None]:
        device: Any = launch.device
        name = launch.compiled.name
        details = {"device": device.name, "grid": launch.grid}
        launch.compiled.launcher(device)  # loading is no part of the kernel's time
        if not has_clock(device) or device.is_capturing(launch.stream):
            with self.working("launch", name, details):
                yield
            return
        if device not in self.anchors:
            anchor = device.event()
            anchor.record(launch.stream)
            device.synchronize(launch.stream)
            self.anchors[device] = anchor, self.now()
        start = device.event()
        end = device.event()
        start.record(launch.stream)
        with self.working("launch", name, details):
            yield
        end.record(launch.stream)
        self.on_gpus.append((device, launch.stream, name, details, start, end))

    def finish(self) -> dict[str, Any]:
        for device, stream, name, details, start, end in self.on_gpus:
            (anchor, passed) = self.anchors[device]
            duration = start.elapsed_ms(end) * 1e3
            track = f"GPU {device.index}, stream {stream:#x}"
            self.add(track, "kernel", name, passed + anchor.elapsed_ms(start) * 1e3, duration, details)
        return {"traceEvents": self.events, "displayTimeUnit": "ms"}


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes a Chrome trace of what every thread compiles, tunes and launches inside the block."""
    try:
        file = open(path, "w")  # noqa: SIM115  a bad path should fail before the work, not after it
    except OSError as error:
        raise TegulaError(f"cannot write the trace to {os.fspath(path)}: {error.strerror}") from None
    trace = _Trace()
    with file:
        try:
            with observing(trace, all_threads=True):
                yield
        finally:
            json.dump(trace.finish(), file)
