"""What kernels share with `@heuristics` and `@autotune`, and how a call passes down through those wrappers.

Each layer takes the call as a tuple and a dictionary, adds its keywords, and hands both on. Packing them afresh for
every layer, as `run` must, would cost more than the launch. A `run` that somebody has replaced is always called.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, Self, SupportsIndex

from tegula.language.pickling import reference_to
from tegula.runtime import tracers
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.program import checked_target
from tegula.runtime.launch.plan import LaunchPlan


class _Request(threading.local):
    """What `run(warmup=True)` is asked for. It travels beside the call, so it passes through anybody's wrappers."""

    target: str | None = None
    plans: list[LaunchPlan] | None = None  # if set, it collects plans and nothing is compiled
    submit: Callable[[Callable[[], CompiledKernel]], Any] | None = None  # if set, it is handed the compiling to do


REQUEST = _Request()


@contextmanager
def _requesting(target: str | None, plans: list[LaunchPlan] | None) -> Iterator[None]:
    previous = REQUEST.target, REQUEST.plans
    REQUEST.target = target
    REQUEST.plans = plans
    try:
        yield
    finally:
        REQUEST.target, REQUEST.plans = previous


def plan_of(kernel: Any, grid: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> LaunchPlan:
    """What `kernel[grid](*arguments, **keywords)` would do, with nothing compiled or launched."""
    plans: list[LaunchPlan] = []
    with _requesting(REQUEST.target, plans):
        kernel.run(*arguments, grid=grid, warmup=True, **keywords)
    return plans[-1]


class KernelInterface:
    def _run(self, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """This layer's part of a call. It may change `keywords`."""
        raise NotImplementedError

    @tracers.untraced
    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Launches, or with `warmup` only compiles. Returns the compiled kernel."""
        return self._run(grid, warmup, args, kwargs)

    @tracers.untraced
    def _launch(self, grid: Any, /, *args: Any, **keywords: Any) -> Any:
        return self._run(grid, False, args, keywords)

    @tracers.untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if tracers.unmarked:
            tracers.mark()
        if getattr(self.run, "__func__", None) in PLAIN_RUNS:
            return partial(self._launch, grid)
        return partial(self.run, grid=grid, warmup=False)

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        return self.run(*args, grid=grid, warmup=True, **kwargs)

    def compile(self, /, *args: Any, **meta: Any) -> CompiledKernel:
        """Compiles for these arguments and their device, without launching."""
        return self.run(*args, grid=None, warmup=True, **meta)

    def for_target(self, target: str) -> "Targeted":
        """The kernel as it compiles for a target such as "cpu" or "sm_90a", wherever the arrays are."""
        return Targeted(self, checked_target(target))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """By name where there is one, since heuristics and hooks are often lambdas. Otherwise by `__getstate__`."""
        return reference_to(self) or super().__reduce_ex__(protocol)

    def __copy__(self) -> Self:
        """Without this, `copy.copy` would follow the name to the same object."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy


class Targeted:
    def __init__(self, kernel: KernelInterface, target: str) -> None:
        self.kernel = kernel
        self.target = target

    def compile(self, /, *args: Any, **meta: Any) -> CompiledKernel:
        with _requesting(self.target, None):
            return self.kernel.compile(*args, **meta)


PLAIN_RUNS: list[Any] = [KernelInterface.run]  # those that do just what `_run` does


def pass_down(kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Hands a wrapper's call to what it wraps."""
    run = kernel.run
    if type(run) is MethodType and run.__func__ in PLAIN_RUNS:
        return kernel._run(grid, warmup, args, keywords)
    return call_run(kernel, grid, warmup, args, keywords)


def call_run(kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=grid, warmup=warmup, **keywords)
