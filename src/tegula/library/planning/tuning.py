"""`config="tune"`: times the cost model's best few plans, helper kernels included, and keeps the times on disk."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tegula import cache
from tegula.library.planning.plans import Plan
from tegula.locks import ProcessLock
from tegula.runtime import observers
from tegula.runtime.arrays import view_of
from tegula.runtime.following import following
from tegula.runtime.tuning.copies import PrivateCopies, Untimeable
from tegula.runtime.tuning.time_records import Timings
from tegula.runtime.tuning.timing import Stopwatch, beside_captures, has_clock

CANDIDATES = 6
_ROUNDS, _ROUND_MILLISECONDS = 3, 10
_lock = ProcessLock()  # trials that ran together would spoil each other's times


def trial(plan: Plan, arrays: Sequence[Any], copies: PrivateCopies | None = None) -> Callable[[], None]:
    """Compiles the plan's kernels, and gives a function that launches them, unseen by observers."""
    launches = [copies.moved(launch) if copies else launch for launch in plan.ready(arrays)]

    def run() -> None:
        for launch in launches:
            launch.run()

    return run


def stopwatch(plan: Plan) -> Stopwatch:
    return Stopwatch(plan.device, plan.stream())


def fastest(first: Plan, planned: Callable[[int], Plan], arrays: Sequence[Any]) -> Plan | None:
    """The best of the plans by rank, or None where nothing can be timed just now."""
    device: Any = first.device
    if not first.steps or not (has_clock(device) or device.target.startswith("cpu")):  # a simulation has no speed
        return first
    plans = {str(choice): planned(rank) for rank, choice in enumerate(first.candidates[:CANDIDATES])}
    hardware = f"{device.name}, {device.target}, {device.processors} processors"
    problem = repr([(step.arrays, step.others, step.keywords) for step in first.steps])
    path = cache.path_of("tuning", first.op, f"{cache.compiler_digest()} {hardware} {problem}")
    with _lock.held():
        times = entry.milliseconds if (entry := cache.read(path, Timings)) else {}
        if times.keys() != plans.keys():
            if has_clock(device) and device.is_capturing(first.stream()):
                return None
            try:
                with observers.working("tune", first.op, configurations=len(plans)), beside_captures(device):
                    times = dict(zip(plans, _time(list(plans.values()), arrays), strict=True))
            except Untimeable:
                return first
            cache.write(path, Timings(hardware, problem, times))
    return plans[min(times, key=times.__getitem__)]


def _time(plans: list[Plan], arrays: Sequence[Any]) -> list[float]:
    """Median milliseconds. The plans take turns, so that a drifting clock favours none."""
    first = plans[0]
    outputs = [view_of(array, "out") for array in arrays[len(arrays) - len(first.outputs) :]]
    copies = PrivateCopies(reach=lambda view: view.span)  # an op's kernels keep within their arrays
    with following(outputs, first.stream()):
        copies.add(outputs)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda plan: plan.ready(arrays), plans))  # compiles them side by side
    watch, times = stopwatch(first), [list[float]() for _ in plans]
    for _ in range(_ROUNDS):
        for plan, own in zip(plans, times, strict=True):
            run = trial(plan, arrays, copies)  # one plan's workspaces at a time
            run()
            own += watch.during(run, _ROUND_MILLISECONDS)
    return list(map(statistics.median, times))
