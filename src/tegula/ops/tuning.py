"""`config="tune"`: times the cost model's best few plans, helper kernels included, and keeps the times on disk."""

import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tegula.ops.plans import Plan
from tegula.runtime import cache, observers
from tegula.runtime.autotuner import Timings
from tegula.runtime.timing import Stopwatch, has_clock

CANDIDATES = 6
_ROUNDS, _ROUND_MILLISECONDS = 3, 10
_lock = threading.Lock()  # trials that ran together would spoil each other's times


def trial(plan: Plan, arrays: Sequence[Any]) -> Callable[[], None]:
    """Compiles the plan's kernels, and gives a function that launches them, unseen by observers."""
    launches = plan.ready(arrays)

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
    with _lock:
        times = entry.milliseconds if (entry := cache.read(path, Timings)) else {}
        if times.keys() != plans.keys():
            if has_clock(device) and device.is_capturing(first.stream()):
                return None
            with observers.working("tune", first.op, configurations=len(plans)):
                times = dict(zip(plans, _time(list(plans.values()), arrays), strict=True))
            cache.write(path, Timings(hardware, problem, times))
    return plans[min(times, key=times.__getitem__)]


def _time(plans: list[Plan], arrays: Sequence[Any]) -> list[float]:
    """Median milliseconds. The plans take turns, so that a drifting clock favours none."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda plan: plan.ready(arrays), plans))  # compiles them side by side
    watch, times = stopwatch(plans[0]), [list[float]() for _ in plans]
    for _ in range(_ROUNDS):
        for plan, own in zip(plans, times, strict=True):
            run = trial(plan, arrays)  # one plan's workspaces at a time
            run()
            own += watch.during(run, _ROUND_MILLISECONDS)
    return list(map(statistics.median, times))
