"""`config="tune"`: hands the tuner the cost model's best few plans, to be timed with their helper kernels."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tegula.library.planning.plans import Plan
from tegula.locks import ProcessLock
from tegula.runtime.arrays import view_of
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.streams import following
from tegula.runtime.tuning.copies import PrivateCopies
from tegula.runtime.tuning.timing import Stopwatch
from tegula.runtime.tuning.tuner import Postponed, Trial, Trials, Tuner, Untimeable

CANDIDATES = 6
_lock = ProcessLock()  # trials that ran together would spoil each other's times


class _PlanTrial(Trial):
    """The plan's launches, unseen by observers. It has its workspaces only during its turn."""

    def __init__(self, plan: Plan, arrays: Sequence[Any], copies: PrivateCopies) -> None:
        self._plan = plan
        self._arrays = arrays
        self._copies = copies
        self._launches: list[ReadyLaunch] = []

    def before(self) -> None:
        if not self._launches:
            self._launches = [self._copies.moved(launch) for launch in self._plan.ready(self._arrays)]

    def run(self) -> None:
        for launch in self._launches:
            launch.run()

    def rest(self) -> None:
        self._launches = []


class _PlanTrials(Trials[str]):
    """A candidate is the text of the choice that its plan was made with."""

    def __init__(self, first: Plan, arrays: Sequence[Any]) -> None:
        self.name = first.op
        self.device = first.device
        self.stream = first.stream()
        self.plans: dict[str, Plan] = {}
        self._arrays = arrays
        self._outputs = [view_of(array, "out") for array in arrays[len(arrays) - len(first.outputs) :]]

    def labels(self, candidates: Sequence[str]) -> dict[str, str]:
        return {each: each for each in candidates}

    @contextmanager
    def rehearsal(self, candidates: Sequence[str]) -> Iterator[dict[str, Trial]]:
        copies = PrivateCopies(reach=lambda view: view.span)  # an op's kernels keep within their arrays
        with following(self._outputs, self.stream):
            copies.add(self._outputs)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._compile, candidates))
        yield {each: _PlanTrial(self.plans[each], self._arrays, copies) for each in candidates}

    def _compile(self, candidate: str) -> None:
        self.plans[candidate].ready(self._arrays)


def fastest(first: Plan, planned: Callable[[int], Plan], arrays: Sequence[Any]) -> Plan | None:
    """The best of the plans by rank, or None where nothing can be timed just now."""
    trials = _PlanTrials(first, arrays)
    if not first.steps or trials.is_simulated:
        return first
    trials.plans = {str(choice): planned(rank) for rank, choice in enumerate(first.candidates[:CANDIDATES])}
    tuner = Tuner(trials, repr([(step.arrays, step.others, step.keywords) for step in first.steps]))
    try:
        with _lock.held():
            tuner.measure(list(trials.plans))
    except Postponed:
        return None
    except Untimeable:
        return first
    return trials.plans[tuner.ranked(list(trials.plans))[0]]


def milliseconds(plan: Plan, inputs: Sequence[Any], count: int) -> list[float]:
    """Of each of `count` runs of the plan's kernels, without the host's work around them."""
    trial = _PlanTrial(plan, inputs, PrivateCopies())
    trial.warm_up()
    return Stopwatch(plan.device, plan.stream()).runs(trial.run, count)
