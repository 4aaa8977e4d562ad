"""Holds every autotuner to a few candidates, the same ones under both compilers, after its package's own pruning."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def spread(candidates: Sequence[T], count: int) -> list[T]:
    """The middle one of each of `count` equal parts."""
    if len(candidates) <= count:
        return list(candidates)
    return [candidates[(2 * part + 1) * len(candidates) // (2 * count)] for part in range(count)]


def _time_once(call: Callable[[], Any], quantiles: Sequence[float]) -> Any:
    """A rough time, on a GPU that other processes use too. What a tuner compiles next depends on it."""
    from triton.testing import do_bench

    return do_bench(call, warmup=0, rep=0, quantiles=quantiles)


def _time_briefly(call: Callable[[], Any], quantiles: Sequence[float]) -> Any:
    """For about as long as Tegula's tuner takes by default."""
    from triton.testing import do_bench

    return do_bench(call, warmup=2, rep=20, quantiles=quantiles)


def limit_tuning(compiler: str, count: int, *, timed: bool) -> None:
    """Unless they are `timed`, candidates are compiled and timed only once."""
    tuner_class = importlib.import_module("triton.runtime.autotuner").Autotuner
    original = tuner_class.prune_configs

    def prune_configs(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        if not timed:
            tuner.do_bench = _time_once
        elif compiler == "triton" or tuner.do_bench:  # Tegula keeps its own clock, unless the package replaced it
            tuner.do_bench = _time_briefly
        return spread(list(original(tuner, keywords)), count)

    tuner_class.prune_configs = prune_configs
