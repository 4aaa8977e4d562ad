"""The trials of a kernel's configurations, with the user's hooks around them."""

import hashlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tegula.errors import CompilationError, OutOfResources
from tegula.language.builtins.directives import StaticAssertionError
from tegula.runtime import observers
from tegula.runtime.arrays import ArrayView
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.tuning.candidates import Candidates
from tegula.runtime.tuning.comparison import Comparison
from tegula.runtime.tuning.footprints import footprint_of
from tegula.runtime.tuning.rehearsals import Entrant, InPlace, OnCopies, Place
from tegula.runtime.tuning.tuner import Trial, Trials, Untimeable

_EXPECTED_FAILURES = OutOfResources, StaticAssertionError


def _warn(message: str) -> None:
    """At the user's launch, however many wrappers lie between."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("tegula."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _call_hook(config: Config, named: dict[str, Any]) -> None:
    if config.pre_hook:
        config.pre_hook(named | config.all_kwargs())


class KernelTrials(Trials[Config]):
    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.kernel = candidates.kernel
        self.name = candidates.name
        self.device = candidates.device
        self.stream = candidates.stream
        self.timer = self.kernel.do_bench
        self.milliseconds = self.kernel.num_reps
        self.comparison = Comparison(self.stream)

    @property
    def can_run(self) -> bool:
        return self.candidates.grid is not None and super().can_run

    def labels(self, candidates: Sequence[Config]) -> dict[Config, str]:
        """Each names its IR too, since a time that was stored for other IR says nothing about it."""
        named = self.candidates.named
        if not (self.candidates.has_descriptors and any(config.pre_hook for config in candidates)):
            return {config: self._label(config, named) for config in candidates}
        # The IR depends on what the hooks set. Where they cannot be given copies of the arrays, there are no labels.
        labels = {}
        if super().can_run:
            with suppress(Untimeable), self.device.beside_capture(), self._copies(self._views()) as (_, named):
                for config in candidates:
                    _call_hook(config, named)
                    labels[config] = self._label(config, named)
        return labels

    def _label(self, config: Config, named: dict[str, Any]) -> str:
        plan = self.candidates.plan(config, named)
        try:
            program = plan.translate().program if plan.translate else plan.compile().program
            digest = hashlib.sha256(program.listing.text.encode()).hexdigest()[:32]
        except CompilationError:  # it is reported if no other configuration builds
            digest = "no IR"
        return f"{describe_constant(sorted(config.all_kwargs().items()))} {digest}"

    def _views(self, names: Sequence[str] | None = None) -> list[ArrayView]:
        """The arrays of those arguments, or of all."""
        views = self.candidates.views
        return [view for name, view in views.items() if names is None or name.partition("[")[0] in names]

    @contextmanager
    def _copies(self, hooked: Sequence[ArrayView]) -> Iterator[tuple[OnCopies, dict[str, Any]]]:
        """Copies of the arrays that hooks may write, and the arguments with those in their places."""
        with self.candidates.on_stream():
            place = OnCopies(hooked, self._views(), self.stream)
            try:
                yield place, {name: place.argument(value) for name, value in self.candidates.named.items()}
            finally:
                self.device.synchronize(self.stream)  # before the copies are freed

    @contextmanager
    def rehearsal(self, candidates: Sequence[Config]) -> Iterator[dict[Config, Trial]]:
        has_hooks = self.kernel.has_hooks or any(config.pre_hook for config in candidates)
        place: Place
        with self._copies(self._views(None if has_hooks else self.kernel.reset_to_zero)) as (place, named):
            entrants = self._entrants(candidates, named)
            if any(entrant.footprint.writes_anywhere for entrant in entrants.values()):
                place = InPlace(self._views([*self.kernel.restore_value, *self.kernel.reset_to_zero]))
                named = self.candidates.named
                entrants = self._entrants(list(entrants), named)
            launches = dict(zip(entrants, place.launches(list(entrants.values())), strict=True))
            if launches:
                self.is_empty = not any(launch.grid[0] for launch in launches.values())
            try:
                yield {config: _Trial(self, config, launch, place, named) for config, launch in launches.items()}
            finally:
                place.close(self.stream)
                self.device.synchronize(self.stream)  # before what was saved is freed

    def _entrants(self, configs: Sequence[Config], named: dict[str, Any]) -> dict[Config, Entrant]:
        """Those that build."""
        plans = {}
        for config in configs:
            _call_hook(config, named)  # it may set a descriptor's blocks
            plans[config] = self.candidates.plan(config, named)
        entrants = {}
        with closing(self.candidates.compile_all(plans)) as built:
            for config in built:
                footprint = footprint_of(plans[config].compile().program.kernel)
                if footprint.writes_anywhere and not (self.kernel.restore_value or self.kernel.reset_to_zero):
                    raise Untimeable("it writes through addresses that it loads")
                _call_hook(config, named)  # a grid function may read what it sets
                entrants[config] = Entrant(self.candidates.ready(config, plans[config]), footprint)
        return entrants

    def warn(self) -> None:
        """Of what the trials found, once there is a configuration that works."""
        for config, error in self.candidates.failures.items():
            if not isinstance(error, _EXPECTED_FAILURES):
                _warn(f"{config!r} is left out of tuning: {error}")
                break
        if self.comparison.dissent:
            message = f"configurations of {self.name} give different results, and the fastest alone will be used:"
            _warn("\n  ".join([message, *self.comparison.dissent[:8]]))


@dataclass
class _Trial(Trial):
    trials: KernelTrials
    config: Config
    launch: ReadyLaunch
    place: Place
    named: dict[str, Any]

    def __post_init__(self) -> None:
        self.named = self.named | self.config.all_kwargs()
        self.launch.stream = self.trials.stream
        self._library_stream = self.trials.candidates.library_stream()

    def before(self) -> None:
        self.place.reset(self.launch.stream)
        if self.config.pre_hook:
            self.config.pre_hook(self.named)
        self.trials.kernel.pre_hook(self.named)

    def run(self) -> None:
        self.launch.run()

    def after(self, error: Exception | None = None) -> None:
        self.trials.kernel.post_hook(self.named, exception=error)

    def warm_up(self) -> bool:
        comparison = self.trials.comparison if self.launch.compiled.metadata.debug else None
        if comparison:
            self.place.reset_all(self.launch.stream)
        self.place.prepare_first(self.before, self.launch.stream)
        if comparison:
            comparison.before(self.launch)
        try:
            self.run()
        except Exception as error:
            self.after(error)
            if not isinstance(error, CompilationError):  # which comes from the variant behind a guard
                raise
            self.trials.candidates.fail(self.config, error)
            return False
        if comparison:
            comparison.after(self.launch, self.config)
        self.after()
        return True

    def run_whole(self) -> None:
        """Runs in the stream that the user's timer has selected, perhaps to capture it. So nothing here may wait."""
        candidates = self.trials.candidates
        library = candidates.library_stream()
        self.launch.stream = library if library != self._library_stream else candidates.selected_stream()
        for observer in observers.active():
            observer.trying(self.launch)
        super().run_whole()
