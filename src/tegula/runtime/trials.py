"""One tuning run: compiles candidates in parallel, times each, compares their results, and leaves no trace."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from tegula.errors import CompilationError, OutOfResources
from tegula.language.directives import StaticAssertionError
from tegula.runtime.arrays import ArrayView, adapter_for, view_of
from tegula.runtime.config import Config
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import device_of, stream_reader
from tegula.runtime.jit import plan_of
from tegula.runtime.launch import Plan, ReadyLaunch
from tegula.runtime.snapshots import Snapshot, disagree, sample
from tegula.runtime.timing import Stopwatch, has_clock

if TYPE_CHECKING:
    from tegula.runtime.autotuner import Autotuner

_MILLISECONDS = 25  # for each candidate
_EXPECTED_FAILURES = OutOfResources, StaticAssertionError
_HOPELESS = 4  # a candidate this many times slower than the best is not timed further


def _arrays_in(name: str, value: Any) -> Iterator[tuple[str, ArrayView]]:
    value = value.base if isinstance(value, TensorDescriptor) else value
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _arrays_in(f"{name}[{index}]", item)
    elif adapter_for(type(value)):
        yield name, view_of(value, name)


def _show(text: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


class Trials:
    def __init__(self, tuner: "Autotuner", grid: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.tuner, self.grid, self.arguments, self.keywords = tuner, grid, arguments, keywords
        self.name = tuner.base_fn.__name__
        self.named = dict(zip(tuner.arg_names, arguments, strict=False)) | keywords
        self.views = dict(pair for item in self.named.items() for pair in _arrays_in(*item))
        self.device = device_of(self.views)
        self.stream = stream_reader(self.views.values())()
        self.failures: dict[Config, CompilationError] = {}
        self.is_empty = False  # whether the grids have no programs, so that the times mean nothing

    @property
    def is_simulated(self) -> bool:
        """Whether times here say nothing about any hardware."""
        return not (has_clock(self.device) or self.device.target.startswith("cpu"))

    @property
    def is_capturing(self) -> bool:
        return getattr(self.device, "is_capturing", lambda _: False)(self.stream)

    def _plan(self, config: Config) -> Plan:
        if config.pre_hook:  # it may set a descriptor's blocks
            config.pre_hook(self.named | config.all_kwargs())
        return plan_of(self.tuner.fn, self.grid, self.arguments, self.tuner.keywords_with(config, self.keywords))

    def _builds(self, config: Config, plan: Plan, *, load: bool) -> bool:
        try:
            compiled = plan.compile()
            if load:  # only the device knows all that does not fit it
                compiled.launcher(plan.device)
        except CompilationError as error:
            self.failures[config] = error
        return config not in self.failures

    def first_that_builds(self, configs: Sequence[Config], *, load: bool) -> Config:
        for config in configs:
            if self._builds(config, self._plan(config), load=load):
                return config
        raise self.failure()

    def failure(self) -> CompilationError:
        config, error = next(iter(self.failures.items()))
        error.add_note(f"No configuration of {self.name} compiles. This is the error for {config!r}.")
        return error

    def time(self, configs: Sequence[Config], best: float) -> dict[Config, float]:
        """Milliseconds for each, or infinity if it does not compile. `best` is the least time known so far."""
        hooked = self.tuner.user_defined_pre_hook or any(config.pre_hook for config in configs)
        named = {*self.tuner.restore_value, *self.tuner.reset_to_zero}
        kept = [view for name, view in self.views.items() if hooked or name.partition("[")[0] in named]
        before_hooks = Snapshot(kept, self.stream)
        try:
            launches = self._prepare(configs)
            self.is_empty = bool(launches) and not any(launch.grid[0] for launch in launches.values())
            before_hooks.restore()
            return dict.fromkeys(configs, math.inf) | self._run(launches, best)
        finally:
            before_hooks.restore()
            _show("")

    def _prepare(self, configs: Sequence[Config]) -> dict[Config, ReadyLaunch]:
        plans = {config: self._plan(config) for config in configs}
        with ThreadPoolExecutor(min(len(plans), os.cpu_count() or 1, 16)) as pool:
            try:
                for done, _ in enumerate(pool.map(lambda item: self._builds(*item, load=True), plans.items()), 1):
                    _show(f"Tuning {self.name}: compiled {done} of {len(plans)}")
            finally:
                pool.shutdown(cancel_futures=True)
        unusual = [item for item in self.failures.items() if not isinstance(item[1], _EXPECTED_FAILURES)]
        if unusual and len(self.failures) < len(self.tuner.configs):
            warnings.warn("{!r} is left out of tuning: {}".format(*unusual[0]), RuntimeWarning, stacklevel=6)
        launches = {}
        for config in (config for config in plans if config not in self.failures):
            if config.pre_hook:  # a grid function may read what it sets
                config.pre_hook(self.named | config.all_kwargs())
            launches[config] = plans[config].ready()
        return launches

    def _run(self, launches: dict[Config, ReadyLaunch], best: float) -> dict[Config, float]:
        written = {array.name: array.view for launch in launches.values() for array in launch.written}
        listed = [view for name, view in self.views.items() if name in self.tuner.restore_value]
        snapshot = Snapshot([*written.values(), *listed], self.stream)
        before = {name: sample(view, self.stream) for name, view in written.items()}
        reference: tuple[Config, dict[str, np.ndarray]] | None = None
        stopwatch, times, dissent = Stopwatch(self.device, self.stream), {}, []
        try:
            for done, (config, launch) in enumerate(launches.items()):
                _show(f"Tuning {self.name}: timed {done} of {len(launches)}")
                prepare, finish = self._hooks(config, snapshot)
                try:
                    stopwatch.runs(launch.run, 1, prepare)
                except CompilationError as error:  # from the variant behind a guard
                    self.failures[config] = error
                    finish(error)
                    continue
                results = {name: sample(view, self.stream) for name, view in written.items()}
                finish()
                reference = reference or (config, results)
                for name, view in written.items():
                    if disagree(view, before[name], reference[1][name], results[name]):
                        dissent.append(f"\n  {name!r} differs between {reference[0]!r} and {config!r}")
                times[config] = self._measure(stopwatch, launch.run, prepare, finish, best)
                best = min(best, times[config])
        finally:
            snapshot.restore()
        if dissent:
            message = f"configurations of {self.name} give different results, and the fastest alone will be used:"
            warnings.warn(message + "".join(dissent[:8]), RuntimeWarning, stacklevel=6)
        return times

    def _hooks(self, config: Config, snapshot: Snapshot) -> tuple[Callable[[], None], Callable[..., None]]:
        named = self.named | config.all_kwargs()

        def prepare() -> None:
            snapshot.restore()  # every time: a counter that kept growing could lead a kernel out of bounds
            if config.pre_hook:
                config.pre_hook(named)
            self.tuner.pre_hook(named)

        return prepare, lambda error=None: self.tuner.post_hook(named, exception=error)

    def _measure(
        self,
        stopwatch: Stopwatch,
        run: Callable[[], None],
        prepare: Callable[[], None],
        finish: Callable[[], None],
        best: float,
    ) -> float:
        if self.tuner.do_bench:
            result = self.tuner.do_bench(lambda: [step() for step in (prepare, run, finish)], quantiles=(0.5, 0.2, 0.8))
            return float(result[0] if isinstance(result, Sequence) else result)
        times = stopwatch.runs(run, 2, prepare, finish)
        if min(times) < _HOPELESS * best:
            times += stopwatch.during(run, (self.tuner.num_reps or _MILLISECONDS) - sum(times), prepare, finish)
        return sorted(times)[len(times) // 4]  # whatever else the machine is doing only ever adds time
