"""The method: check every entrant against float64, let them take turns in rotating order, and keep the medians.

A card's clock drifts by more than entrants differ. So a speed-up is the median of the ratios within single turns.
"""

import contextlib
import math
import operator
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tegula.bench.contest import Absent, Contest, Row, Run
from tegula.bench.machine import BenchMachine
from tegula.bench.results import Outcome, Standing

_FLUSH_BYTES = 1 << 28  # several times any GPU's L2
_FLUSHES = (1, 4, 16)  # before a turn: the fewest that last until the host has queued it
_SHORTEST_TURN = 0.005  # seconds; a quicker run is repeated within a turn
_LONGEST_PAUSE = 0.5

# Starts a turn, and gives a function that tells its seconds later: asking a GPU at once would drain its queue.
_Clock = Callable[[Run], Callable[[], float]]


class WrongResult(Exception):
    """An entrant's outputs are not what float64 gives."""


def _pause() -> None:
    """Waits until the last entrant's workers stop spinning, which takes OpenBLAS's about a tenth of a second."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _repeat(run: Run, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        run()
    return (time.perf_counter() - start) / count


def _clock(machine: BenchMachine, kind: str) -> _Clock:
    device = machine.device

    def own(run: Run) -> Callable[[], float]:
        seconds = run()
        return lambda: seconds

    def wall(run: Run) -> Callable[[], float]:
        device.synchronize(0)
        _pause()
        # Not counted: this entrant's own workers were asleep, and may wake on the caller's core.
        awake = time.perf_counter() + 4 * _SHORTEST_TURN
        seconds = _repeat(run, 1)
        while time.perf_counter() < awake:
            seconds = _repeat(run, 1)
        device.synchronize(0)
        # The limit keeps a GPU's queue from filling, which would make the host wait.
        seconds = _repeat(run, min(math.ceil(_SHORTEST_TURN / seconds), 500))
        return lambda: seconds

    if kind != "device" or not machine.gpu:
        return own if kind == "own" else wall
    flush = device.allocate(_FLUSH_BYTES)

    def events(run: Run) -> Callable[[], float]:
        start = device.event()
        end = device.event()
        for flushes in _FLUSHES:
            for _ in range(flushes):
                device.fill(flush[0], 0, _FLUSH_BYTES, 0)
            start.record(0)
            run()
            end.record(0)
            # Else the GPU may have waited for the host between the events.
            if not start.has_passed():
                break
        return lambda: start.elapsed_ms(end) / 1000

    return events


def _turns(clock: _Clock, runs: list[Run], turns: int, midway: Callable[[], Any] = int) -> list[list[float]]:
    """Each run's seconds in each turn. Every turn starts one run later, so that none always follows the same other.

    `midway` is called when the device has come to the middle turn.
    """
    readings: list[list[Callable[[], float]]] = [[] for _ in runs]
    for turn in range(turns):
        for place in range(len(runs)):
            index = (turn + place) % len(runs)
            readings[index].append(clock(runs[index]))
    seconds: list[list[float]] = [[] for _ in runs]
    for turn in range(turns):
        for own, reads in zip(seconds, readings, strict=True):
            own.append(reads[turn]())
        if turn == turns // 2:
            midway()
    return seconds


def take_turns(clock: _Clock, runs: list[Run], turns: int) -> list[float]:
    """Each run's median seconds."""
    return list(map(statistics.median, _turns(clock, runs, turns)))


def _check(machine: BenchMachine, contest: Contest, who: str, run: Run) -> float | None:
    """The largest relative error, in the 2-norm, of the outputs that the run writes."""
    if who in contest.yardsticks:
        return None
    for output in contest.outputs:  # so that no entrant passes on another's result
        machine.write(output, -1 if "int" in str(output.dtype) else math.nan)
    returned = run()
    found = [machine.exact(each) for each in ([returned] if who in contest.returning else contest.outputs)]
    errors = []
    for values, exact in zip(contest.digest(*found) if contest.digest else found, contest.exact, strict=True):
        difference = values - exact
        error = math.sqrt(float((difference * difference).sum() / (exact * exact).sum()))
        peak = float(abs(difference).max() / abs(exact).max())  # a few wrong elements hardly move the norm
        if not (error <= contest.tolerance and peak <= contest.tolerance):
            raise WrongResult(f"an error of {max(error, peak):.1e}, where {contest.tolerance:.0e} is allowed")
        errors.append(error)
    return max(errors, default=None)


def _resident_peak(run: Run) -> int:
    """How far the run raises the process's resident memory. Only Linux tells."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    with contextlib.suppress(OSError, IndexError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = peak()
        run()
        return max(peak() - before, 0)
    return 0


def _extra_memory(machine: BenchMachine, run: Run) -> int | None:
    """The peak bytes that a warm run takes beyond its operands and outputs, where they can be seen."""
    if machine.tensors:
        cuda: Any = machine.torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        run()
        return cuda.max_memory_allocated() - before
    if machine.gpu or tracemalloc.is_tracing():
        return None
    tracemalloc.start()  # sees NumPy's arrays even where malloc reuses resident pages
    try:
        run()
        traced = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return max(traced, _resident_peak(run))


def _best_form(machine: BenchMachine, contest: Contest, who: str, clock: _Clock) -> tuple[Run, float | None]:
    """The fastest form and its error. A form may fail to compile, as one too large does, but none may be wrong."""
    forms: Any = contest.entrants[who]
    working = []
    failures = []
    for form in forms if isinstance(forms, list) else [forms]:
        try:
            working.append((form, _check(machine, contest, who, form)))
        except WrongResult:
            raise
        except Exception as failure:
            failures.append(failure)
    if not working:
        raise failures[0]
    if len(working) == 1:
        return working[0]
    times = take_turns(clock, [form for form, _ in working], 7)
    return working[times.index(min(times))]


def _summary(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".strip().splitlines()[0]


def race(machine: BenchMachine, name: str, contest: Contest, turns: int) -> Outcome:
    """An entrant that is absent, fails or is wrong is recorded as such, and the others still race."""
    clock = _clock(machine, contest.clock)
    standings = {}
    runs = {}
    for who, entrant in contest.entrants.items():
        if isinstance(entrant, Absent):
            standings[who] = Standing("absent", note=entrant.reason)
            continue
        try:
            run, error = _best_form(machine, contest, who, clock)
            memory = _extra_memory(machine, run) if contest.clock == "device" else None
        except WrongResult as wrong:
            standings[who] = Standing("wrong", note=str(wrong))
        except Exception as failure:
            standings[who] = Standing("failed", note=_summary(failure))
        else:
            standings[who] = Standing("timed", None, error, memory, contest.returning.get(who, ""))
            runs[who] = run
    if contest.clock == "own":  # each turn starts a process
        turns = min(turns, 5)
    outcome = Outcome(name, standings, contest.operations, contest.traffic)

    def read_clock() -> None:
        outcome.megahertz = machine.megahertz() if contest.clock == "device" else None

    times = dict(zip(runs, _turns(clock, list(runs.values()), turns, read_clock), strict=True))
    subject = next(iter(standings))
    for who, seconds in times.items():
        standings[who].seconds = statistics.median(seconds)
        if who != subject and subject in times and all(times[subject]):
            standings[who].ratio = statistics.median(map(operator.truediv, seconds, times[subject]))
    return outcome


def outcome_of(machine: BenchMachine, row: Row, turns: int) -> Outcome:
    """A row that cannot be built or timed, as when memory runs out, counts as failed and leaves the others to run."""
    try:
        return race(machine, row.name, row.build(machine), turns)
    except Exception as failure:
        return Outcome(row.name, {"Tegula": Standing("failed", note=_summary(failure))})
