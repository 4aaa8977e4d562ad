"""Shortens Inductor's searches, in the same way under both compilers, so that many entrants can share one GPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._inductor import select_algorithm
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner

# A candidate's time is the least of 12 runs, where Inductor would take up to 105.
_BRIEF = {"estimation_iters": 2, "benchmark_iters": 10, "max_benchmark_duration": 3, "memory_warmup_iters": 50}


def time_candidates_briefly(alone: Callable[[], AbstractContextManager[None]]) -> None:
    """Inside `alone`, which keeps the other entrants' searches off the GPU."""
    benchmark = benchmarker.benchmark_gpu

    def benchmark_alone(candidate: Callable[[], Any], **keywords: Any) -> Any:
        candidate()  # its first run may load a library or compile, which the others need not wait for
        with alone():
            return benchmark(candidate, **keywords | _BRIEF)

    benchmarker.benchmark_gpu = benchmark_alone


def limit_candidates(count: int) -> None:
    """For each template, and for each kernel's walk from one configuration to its neighbours."""
    compare = CoordescTuner.compare_config

    def spread_evenly(choices: list[Any]) -> list[Any]:
        templates = [each for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)]
        # Counted from the end, where FlexAttention's default is.
        kept = templates[:: -math.ceil(len(templates) / count)] if templates else []
        return [each for each in choices if each in kept or each not in templates]

    def compare_a_few(tuner: Any, *arguments: Any) -> tuple[bool, float]:
        tuner.compared = getattr(tuner, "compared", 0) + 1
        return compare(tuner, *arguments) if tuner.compared <= count else (False, math.inf)

    select_algorithm.add_preprocessing_fn(spread_evenly)
    CoordescTuner.compare_config = compare_a_few
