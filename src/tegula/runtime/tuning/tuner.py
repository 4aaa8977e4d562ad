"""The tuner, for kernels and ops alike: times candidates in turns, and keeps their times on disk.

What is tuned comes as `Trials`, which compile the candidates and run them where they can do no harm.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tegula import cache
from tegula.driver.device import Device
from tegula.runtime import observers
from tegula.runtime.tuning.timing import Stopwatch, has_clock

Candidate = TypeVar("Candidate", bound=Hashable)

_MILLISECONDS = 25  # for each candidate
_TURNS = 3  # so that a clock that drifts favours nobody
_HOPELESS = 4  # a candidate this many times slower than the best is not timed further


class Untimeable(Exception):
    """Trials could do harm, for the reason that the message gives."""


class Postponed(Exception):
    """Nothing can run just now, but a later launch may be tuned."""


@dataclass(frozen=True)
class Timings:
    """A tuning entry of the disk cache."""

    device: str
    key: str
    milliseconds: dict[str, float]  # by the candidates' labels


class Trial:
    """One candidate's work. Only `run` is timed."""

    def warm_up(self) -> bool:
        """Runs once, which loads whatever code the work turns out to need. Tells whether that compiles."""
        self.run_whole()
        return True

    def before(self) -> None:
        """Precedes each run."""

    def run(self) -> None:
        raise NotImplementedError

    def after(self) -> None:
        """Follows each run."""

    def run_whole(self) -> None:
        self.before()
        self.run()
        self.after()

    def rest(self) -> None:
        """Its turn is over, so it may free memory for the others."""


class Trials(ABC, Generic[Candidate]):
    """The candidates of one call."""

    name: str
    device: Device
    stream: int
    timer: Callable[..., Any] | None = None  # the user's, in place of the device's clock
    milliseconds: float | None = None  # to spend on each candidate, if the user chose
    is_empty = False  # whether there is no work, so that the times mean nothing

    @property
    def is_simulated(self) -> bool:
        """Whether times here say nothing about any hardware."""
        return not (has_clock(self.device) or self.device.target.startswith("cpu"))

    @property
    def can_run(self) -> bool:
        """Not while the stream is being captured in a graph."""
        return not self.device.is_capturing(self.stream)

    @abstractmethod
    def labels(self, candidates: Sequence[Candidate]) -> dict[Candidate, str]:
        """What their times are stored under. A candidate without a label is timed in every process."""

    @abstractmethod
    def rehearsal(self, candidates: Sequence[Candidate]) -> AbstractContextManager[dict[Candidate, Trial]]:
        """The trials of those that compile. Raises Untimeable, with nothing run, if they could harm the caller."""


def show_progress(text: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def race(trials: Trials[Candidate], candidates: Sequence[Candidate], best: float = math.inf) -> dict[Candidate, float]:
    """Milliseconds for each, or infinity if it does not compile. `best` is the least time known so far."""
    readings: dict[Candidate, list[float]] = {}
    try:
        with trials.device.beside_capture(), trials.rehearsal(candidates) as ready:
            stopwatch = Stopwatch(trials.device, trials.stream)
            share = (trials.milliseconds or _MILLISECONDS) / _TURNS
            for done, (candidate, trial) in enumerate(ready.items()):
                show_progress(f"Tuning {trials.name}: timed {done} of {len(ready)}")
                if trial.warm_up():
                    readings[candidate] = _first_readings(trials, trial, stopwatch)
                    best = min(best, *readings[candidate])
                trial.rest()
            for turn in range(0 if trials.timer else _TURNS):
                for candidate, times in readings.items():
                    # A long run has used up the time of several turns.
                    if min(times) < _HOPELESS * best and sum(times) < (turn + 1) * share:
                        trial = ready[candidate]
                        times += stopwatch.during(trial.run, share, trial.before, trial.after)
                        trial.rest()
    finally:
        show_progress("")
    # The lower quartile, since whatever else the machine is doing only ever adds time.
    quartiles = {candidate: sorted(times)[len(times) // 4] for candidate, times in readings.items()}
    return dict.fromkeys(candidates, math.inf) | quartiles


def _first_readings(trials: Trials[Any], trial: Trial, stopwatch: Stopwatch) -> list[float]:
    if not trials.timer:
        return stopwatch.runs(trial.run, 2, trial.before, trial.after)
    result = trials.timer(trial.run_whole, quantiles=(0.5, 0.2, 0.8))
    return [float(result[0] if isinstance(result, Sequence) else result)]


class Tuner(Generic[Candidate]):
    """Gathers the times for one problem on one device. `origin` tells apart what has the same name."""

    def __init__(self, trials: Trials[Candidate], problem: str, origin: str = "") -> None:
        device = trials.device
        self.trials = trials
        self.times: dict[Candidate, float] = {}
        self._problem = problem
        self._device = f"{device.name}, {device.target}, {device.processors} processors"
        identity = f"{cache.compiler_digest()} {origin} {self._device} {problem}"
        self._path = cache.path_of("tuning", trials.name, identity)

    def time_of(self, candidate: Candidate) -> float:
        return self.times.get(candidate, math.inf)

    def ranked(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The fastest first. Those without a time keep their order."""
        return sorted(candidates, key=self.time_of)

    def measure(self, candidates: Sequence[Candidate]) -> None:
        """Finds each one's time on disk, or else by a race. May raise Postponed or Untimeable."""
        wanted = [each for each in dict.fromkeys(candidates) if each not in self.times]
        labels = self.trials.labels(wanted)
        stored = self._stored()
        self.times |= {each: stored[label] for each, label in labels.items() if label in stored}
        untimed = [each for each in wanted if each not in self.times]
        if not untimed:
            return
        if not self.trials.can_run:
            raise Postponed
        with observers.working("tune", self.trials.name, key=self._problem, configurations=len(untimed)):
            self.times |= race(self.trials, untimed, min(self.times.values(), default=math.inf))
        if not self.trials.is_empty and min(self.times.values()) < math.inf:
            found = {labels[each]: self.times[each] for each in untimed if each in labels}
            # Read again, since another process may have added some.
            cache.write(self._path, Timings(self._device, self._problem, self._stored() | found))

    def _stored(self) -> dict[str, float]:
        entry = cache.read(self._path, Timings)
        return entry.milliseconds if entry else {}
