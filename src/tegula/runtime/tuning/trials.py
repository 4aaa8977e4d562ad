"""One tuning run: compiles candidates in parallel, and times each where it can do no harm."""

import hashlib
import math
import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tegula.errors import CompilationError, OutOfResources
from tegula.frontend.signature import identity
from tegula.ir.options import HINTS
from tegula.language.builtins.directives import StaticAssertionError
from tegula.runtime import observers
from tegula.runtime.arrays import ArrayView, view_of
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.config import Config
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import device_of, stream_readers
from tegula.runtime.following import following
from tegula.runtime.jit import strict_target
from tegula.runtime.launch.interface import plan_of
from tegula.runtime.launch.plan import Plan, ReadyLaunch, handing_over, stream_handle
from tegula.runtime.tuning.comparison import Comparison
from tegula.runtime.tuning.copies import Untimeable
from tegula.runtime.tuning.footprints import Footprint, footprint_of
from tegula.runtime.tuning.rehearsals import Candidate, InPlace, OnCopies, arrays_in
from tegula.runtime.tuning.timing import Stopwatch, beside_captures, has_clock

if TYPE_CHECKING:
    from tegula.runtime.tuning.autotuner import Autotuner

_MILLISECONDS = 25  # for each candidate
_EXPECTED_FAILURES = OutOfResources, StaticAssertionError
_HOPELESS = 4  # a candidate this many times slower than the best is not timed further


def _show(text: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _has_descriptor(value: Any) -> bool:
    return any(map(_has_descriptor, value)) if isinstance(value, tuple) else isinstance(value, TensorDescriptor)


class Trials:
    """The trials of one launch. `close` lets go of compile errors, since one that is raised leads back here."""

    def __init__(self, tuner: "Autotuner", grid: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.tuner = tuner
        self.name = tuner.base_fn.__name__
        self.grid = grid
        self.arguments = arguments
        self.keywords = keywords
        self.named = dict(zip(tuner.arg_names, arguments, strict=False)) | keywords
        arrays = (pair for item in self.named.items() for pair in arrays_in(*item))
        chosen = None if "stream" in tuner.arg_names else keywords.get("stream")
        with handing_over(self.named.values(), chosen):
            self.views = {name: view_of(array, name) for name, array in arrays}
        self.device = device_of(self.views)
        self.selected_stream, self.library_stream = stream_readers(self.views.values())
        self.stream = self.selected_stream() if chosen is None else stream_handle(chosen)
        self.failures: dict[Config, CompilationError] = {}
        self.is_empty = False  # whether the grids have no programs, so that the times mean nothing

    def close(self) -> None:
        self.failures.clear()

    @property
    def is_simulated(self) -> bool:
        """Whether times here say nothing about any hardware."""
        return not (has_clock(self.device) or self.device.target.startswith("cpu"))

    @property
    def is_capturing(self) -> bool:
        return getattr(self.device, "is_capturing", lambda _: False)(self.stream)

    def on_stream(self) -> AbstractContextManager[None]:
        """For hooks, whose work must be in the launch's stream."""
        return following(self.views.values(), self.stream)

    def builds(self, config: Config, *, load: bool) -> bool:
        """Whether the configuration compiles, and with `load` whether the device takes it."""
        # A hook may set a descriptor's blocks. It is not run otherwise, as it would run again before the launch.
        if config.pre_hook and self._has_descriptors:
            with self.on_stream():
                config.pre_hook(self.named | config.all_kwargs())
        return self._builds(config, self._plan(config, self.named), load=load)

    @property
    def _has_descriptors(self) -> bool:
        return any(map(_has_descriptor, self.named.values()))

    def code_digests(self, configs: Sequence[Config]) -> dict[Config, str]:
        """Names the IR that each configuration runs, since a time that was stored for other IR says nothing about it.

        It is empty where that takes hooks, and they cannot be given copies of the arrays.
        """
        if not (self._has_descriptors and any(config.pre_hook for config in configs)):
            return {config: self._code_digest(config, self.named) for config in configs}
        if self.is_capturing:
            return {}
        views = list(self.views.values())
        digests = {}
        with suppress(Untimeable), beside_captures(self.device), self.on_stream():
            place = OnCopies(views, views, self.stream)
            try:
                named = {name: place.argument(value) for name, value in self.named.items()}
                for config in configs:
                    if config.pre_hook:
                        config.pre_hook(named | config.all_kwargs())
                    digests[config] = self._code_digest(config, named)
            finally:
                self.device.synchronize(self.stream)  # before the copies are freed
        return digests

    def _code_digest(self, config: Config, named: dict[str, Any]) -> str:
        plan = self._plan(config, named)
        try:
            program = plan.translate().program if plan.translate else plan.compile().program
        except CompilationError:  # it is reported if no other configuration builds
            return "no IR"
        return hashlib.sha256(program.listing.text.encode()).hexdigest()[:32]

    def distinct(self, configs: Sequence[Config]) -> list[Config]:
        """On a CPU, the first of each group of configurations that differ only in hints, and so run the same code."""
        if not self.device.target.startswith("cpu") or strict_target():  # a hint may decide whether a GPU takes it
            return list(configs)
        kept: list[Config] = []
        for config in configs:
            if not any(self._is_same_on_cpu(config, earlier) for earlier in kept):
                kept.append(config)
        return kept

    def _is_same_on_cpu(self, config: Config, earlier: Config) -> bool:
        keywords, other_keywords = config.all_kwargs(), earlier.all_kwargs()
        names = (keywords.keys() | other_keywords.keys()) - HINTS
        if any(identity(keywords.get(name)) != identity(other_keywords.get(name)) for name in names):
            return False
        if config.pre_hook != earlier.pre_hook:
            return False
        # A hint may also reach the kernel as a parameter, through a heuristic, or by `num_warps()`.
        plan, other = self._plan(config, self.named), self._plan(earlier, self.named)
        if plan.arguments.signature != other.arguments.signature or not other.translate:
            return False
        try:
            return not other.translate().asks_for_warps
        except CompilationError:
            return False

    def compiled(self, config: Config) -> CompiledKernel:
        """Of a configuration that builds."""
        self.builds(config, load=False)  # its hook may set a descriptor's blocks
        return self._plan(config, self.named).compile()

    def first_that_builds(self, configs: Sequence[Config], *, load: bool) -> Config:
        for config in configs:
            if self.builds(config, load=load):
                return config
        raise self._failure()

    def _failure(self) -> CompilationError:
        config, error = next(iter(self.failures.items()))
        error.add_note(f"No configuration of {self.name} compiles. This is the error for {config!r}.")
        return error

    def _plan(self, config: Config, named: dict[str, Any]) -> Plan:
        given = [named[name] for name in self.tuner.arg_names[: len(self.arguments)]]
        arguments = [*given, *self.arguments[len(given) :]]  # the launch names any that are too many
        keywords = self.tuner.keywords_with(config, {name: named[name] for name in self.keywords})
        return plan_of(self.tuner.fn, self.grid, arguments, keywords)

    def _builds(self, config: Config, plan: Plan, *, load: bool) -> bool:
        try:
            compiled = plan.compile()
            if load:  # only the device knows all that does not fit it
                compiled.launcher(plan.device)
        except CompilationError as error:
            self.failures[config] = error.with_traceback(None)  # whose frames hold the arguments
        return config not in self.failures

    def time(self, configs: Sequence[Config], best: float) -> dict[Config, float]:
        """Milliseconds for each, or infinity if it does not compile. `best` is the least time known so far.

        Raises Untimeable, with nothing run, where trials could harm the caller's arrays.
        """
        with beside_captures(self.device), self.on_stream():
            try:
                return dict.fromkeys(configs, math.inf) | self._time(configs, best)
            finally:
                _show("")

    def _listed(self, names: Sequence[str]) -> list[ArrayView]:
        return [view for name, view in self.views.items() if name.partition("[")[0] in names]

    def _time(self, configs: Sequence[Config], best: float) -> dict[Config, float]:
        tuner = self.tuner
        views = list(self.views.values())
        has_hooks = tuner.has_hooks or any(config.pre_hook for config in configs)
        hooked = views if has_hooks else self._listed(tuner.reset_to_zero)
        place: OnCopies | InPlace = OnCopies(hooked, views, self.stream)
        named = {name: place.argument(value) for name, value in self.named.items()}
        candidates = self._candidates(configs, named)
        if any(footprint.writes_anywhere for _, footprint in candidates.values()):
            place = InPlace(self._listed([*tuner.restore_value, *tuner.reset_to_zero]))
            named = self.named
            candidates = self._candidates(list(candidates), named)
        if not candidates:
            return {}
        launches = dict(zip(candidates, place.launches(list(candidates.values())), strict=True))
        self.is_empty = not any(launch.grid[0] for launch in launches.values())
        try:
            return self._run(launches, place, named, best)
        finally:
            place.close(self.stream)
            self.device.synchronize(self.stream)  # before the copies are freed

    def _candidates(self, configs: Sequence[Config], named: dict[str, Any]) -> dict[Config, Candidate]:
        plans = {}
        for config in configs:
            if config.pre_hook:  # it may set a descriptor's blocks
                config.pre_hook(named | config.all_kwargs())
            plans[config] = self._plan(config, named)
        candidates = {}
        for config, footprint in self._compile(plans).items():
            if config.pre_hook:  # a grid function may read what it sets
                config.pre_hook(named | config.all_kwargs())
            candidates[config] = plans[config].ready(), footprint
        return candidates

    def _compile(self, plans: dict[Config, Plan]) -> dict[Config, Footprint]:
        """The footprints of those that build."""
        tuner = self.tuner
        can_undo = tuner.restore_value or tuner.reset_to_zero
        footprints = {}
        with ThreadPoolExecutor(min(len(plans), os.cpu_count() or 1, 16)) as pool:
            try:
                outcomes = pool.map(partial(self._builds, load=True), plans, plans.values())
                for done, (config, built) in enumerate(zip(plans, outcomes, strict=True), 1):
                    _show(f"Tuning {self.name}: compiled {done} of {len(plans)}")
                    if not built:
                        continue
                    footprints[config] = footprint_of(plans[config].compile().program.kernel)
                    if footprints[config].writes_anywhere and not can_undo:
                        raise Untimeable("it writes through addresses that it loads")
            finally:
                pool.shutdown(cancel_futures=True)
        failed = [config for config in plans if config not in footprints]
        unusual = [config for config in failed if not isinstance(self.failures[config], _EXPECTED_FAILURES)]
        if unusual and len(self.failures) < len(tuner.configs):
            message = f"{unusual[0]!r} is left out of tuning: {self.failures[unusual[0]]}"
            warnings.warn(message, RuntimeWarning, stacklevel=11)
        return footprints

    def _run(
        self, launches: dict[Config, ReadyLaunch], place: OnCopies | InPlace, named: dict[str, Any], best: float
    ) -> dict[Config, float]:
        stopwatch = Stopwatch(self.device, self.stream)
        comparison = Comparison(self.stream)
        times = {}
        for done, (config, launch) in enumerate(launches.items()):
            _show(f"Tuning {self.name}: timed {done} of {len(launches)}")
            trial = _Trial(self, config, launch, place, named | config.all_kwargs())
            try:
                trial.run_first(comparison if launch.compiled.metadata.debug else None)
            except CompilationError as error:  # from the variant behind a guard
                self.failures[config] = error.with_traceback(None)
                continue
            times[config] = self._measure(stopwatch, trial, best)
            best = min(best, times[config])
        if comparison.dissent:
            message = f"configurations of {self.name} give different results, and the fastest alone will be used:"
            warnings.warn("\n  ".join([message, *comparison.dissent[:8]]), RuntimeWarning, stacklevel=10)
        return times

    def _measure(self, stopwatch: Stopwatch, trial: "_Trial", best: float) -> float:
        if self.tuner.do_bench:
            result = self.tuner.do_bench(trial.run_for_timer, quantiles=(0.5, 0.2, 0.8))
            return float(result[0] if isinstance(result, Sequence) else result)
        times = stopwatch.runs(trial.launch.run, 2, trial.prepare, trial.finish)
        if min(times) < _HOPELESS * best:
            remaining = (self.tuner.num_reps or _MILLISECONDS) - sum(times)
            times += stopwatch.during(trial.launch.run, remaining, trial.prepare, trial.finish)
        return sorted(times)[len(times) // 4]  # whatever else the machine is doing only ever adds time


class _Trial:
    """One configuration's launch, with all that goes before and after it."""

    def __init__(
        self, trials: Trials, config: Config, launch: ReadyLaunch, place: OnCopies | InPlace, named: dict[str, Any]
    ) -> None:
        self.trials = trials
        self.config = config
        self.launch = launch
        self.place = place
        self.named = named
        self.launch.stream = trials.stream
        self._library_stream = trials.library_stream()

    def prepare(self) -> None:
        self.place.reset(self.launch.stream)
        if self.config.pre_hook:
            self.config.pre_hook(self.named)
        self.trials.tuner.pre_hook(self.named)

    def finish(self, error: Exception | None = None) -> None:
        self.trials.tuner.post_hook(self.named, exception=error)

    def run_first(self, comparison: Comparison | None) -> None:
        """Runs it untimed, which loads whatever code the launch turns out to need."""
        if comparison:
            self.place.reset_all(self.launch.stream)
        self.place.prepare_first(self.prepare, self.launch.stream)
        if comparison:
            comparison.before(self.launch)
        try:
            self.launch.run()
        except Exception as error:
            self.finish(error)
            raise
        if comparison:
            comparison.after(self.launch, self.config)
        self.finish()

    def run_for_timer(self) -> None:
        """Runs in the stream that the user's timer has selected, perhaps to capture it. So nothing here may wait."""
        library = self.trials.library_stream()
        self.launch.stream = library if library != self._library_stream else self.trials.selected_stream()
        for observer in observers.active():
            observer.trying(self.launch)
        self.prepare()
        self.launch.run()
        self.finish()
