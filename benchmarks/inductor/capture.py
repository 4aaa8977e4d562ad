"""Keeps the first launch of each kernel that Inductor generates, and every configuration that Triton compiles."""

import fcntl
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from benchmarks.machine import cpu_seconds


@dataclass
class Candidate:
    config: Any
    triton_seconds: float  # of CPU time, to compile


@dataclass
class Launch:
    tuner: Any
    positional: dict[str, Any]  # as they were before the launch
    keywords: dict[str, Any]
    candidates: dict[str, Candidate]  # by the text of the configuration
    count: int = 1  # in one step

    @property
    def launcher(self) -> Any:
        """Triton's, in the configuration that Inductor chose."""
        return self.tuner.launchers[0]

    @property
    def arguments(self) -> dict[str, Any]:
        return self.positional | self.keywords


def copied(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies whole storages, so that views keep their offsets and overlaps."""
    storages = {}
    copies = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            copy = torch.empty(0, dtype=value.dtype, device=value.device)
            copies[name] = copy.set_(storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride())
    return copies


@contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Keeps the tuning of other processes off the GPU."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


@contextmanager
def capturing(lock: Path) -> Iterator[dict[Any, Launch]]:
    launches: dict[Any, Launch] = {}
    candidates: dict[Any, dict[str, Candidate]] = defaultdict(dict)
    original_run = CachingAutotuner.run
    original_precompile = CachingAutotuner._precompile_config

    def precompile(tuner: Any, config: Any, *arguments: Any, **keywords: Any) -> Any:
        start = cpu_seconds()
        result = original_precompile(tuner, config, *arguments, **keywords)
        candidates[tuner].setdefault(str(config), Candidate(config, cpu_seconds() - start))
        return result

    def run(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("benchmark_run"):
            return original_run(tuner, *arguments, **keywords)
        if tuner in launches:
            launches[tuner].count += 1
            return original_run(tuner, *arguments, **keywords)
        extra = {name: value for name, value in keywords.items() if name not in ("stream", "benchmark_run")}
        with _alone(lock):
            before = copied({**dict(enumerate(arguments)), **extra})
            result = original_run(tuner, *arguments, **keywords)  # which tunes
        names = tuner.launchers[0].__code__.co_varnames[: len(arguments)]
        positional = {name: before.pop(place) for place, name in enumerate(names)}
        launches[tuner] = Launch(tuner, positional, before, candidates[tuner])
        return result

    CachingAutotuner.run = run
    CachingAutotuner._precompile_config = precompile
    try:
        yield launches
    finally:
        CachingAutotuner.run = original_run
        CachingAutotuner._precompile_config = original_precompile
