"""Times many cases in many configurations. Processes compile side by side, then take turns at the GPU."""

import functools
import math
import multiprocessing
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.costs.cases import KINDS, Case, Product, Setting, elements_of
from benchmarks.costs.fitting import H100
from tegula.errors import CompilationError
from tegula.library import calls
from tegula.library.costs.configurations import ranked

Point = tuple[Case, Setting]
Job = Sequence[Point]  # points that run the same compiled code

DEVICE = "cuda"
_CANDIDATES = 40  # of a case
_ROUNDS = 3
_FLUSH_BYTES = 256 << 20  # evicts L2, and keeps the GPU busy while the host queues the call
_RESULT_BYTES = 1 << 30
_GAP = 512  # elements; every array starts on a multiple

_runs: dict[Point, Callable[[], Any]] = {}  # of this process


def _settings(case: Case) -> Iterable[Setting]:
    """The model's best candidates, in its order."""
    is_product = isinstance(case, Product)
    may_slice = not case.is_tiled if isinstance(case, Product) else case.which == "filter"
    for keywords, slices in ranked(case.problem(), H100, None if may_slice else 1, most=_CANDIDATES):
        names = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages", "num_ctas", "persistent"
        yield Setting._make([*map(keywords.get, names), slices, keywords["GROUP_M"] if is_product else 0])


def _code_of(case: Case, setting: Setting) -> Hashable:
    """Roughly what a kernel is specialised on."""
    sizes = (case.batches, *case.ms, *case.ns, *case.ks) if isinstance(case, Product) else case[2:]
    return case[:2], tuple((size == 1, size % 16 == 0) for size in sizes), setting._replace(slices=setting.slices > 1)


def jobs_for(cases: Iterable[Case]) -> list[Job]:
    """Compiling takes most of the time. So the first jobs are those whose code ranks high in the most cases."""
    jobs = defaultdict(list)
    worth: dict[Hashable, float] = defaultdict(float)
    for case in cases:
        for rank, setting in enumerate(_settings(case), 1):
            code = _code_of(case, setting)
            jobs[code].append((case, setting))
            worth[code] += 1 / rank
    return [jobs[code] for code in sorted(jobs, key=worth.__getitem__, reverse=True)]


def _pools(jobs: Sequence[Job]) -> dict[str, Any]:
    """Normal values for each type, which all cases share. Zeros would take less power, and so less time."""
    sizes: dict[str, int] = defaultdict(int)
    for job in jobs:
        for case, _ in job:
            dtype = KINDS[case.kind][0]
            sizes[dtype] = max(sizes[dtype], elements_of(case) + 32 * _GAP)
    normal = functools.partial(torch.randn, device=DEVICE, dtype=torch.float16)
    return {dtype: normal(size).to(getattr(torch, dtype)) for dtype, size in sizes.items()}


def _call(case: Case, pool: Any) -> Callable[..., Any]:
    used = 0

    def take(*shape: int) -> Any:
        nonlocal used
        start = used
        used += -(-math.prod(shape) // _GAP) * _GAP
        return pool[start : start + math.prod(shape)].view(shape)

    return case.call(take)


def _prepare(jobs: Sequence[Job], deadline: float) -> int:
    """Compiles and warms up jobs until the deadline, and tells how many."""
    calls.MOST_PLANS = 1 << 20  # a call that had to plan again would be timed with its planning
    pools = _pools(jobs)
    torch.cuda.empty_cache()
    torch.empty(_RESULT_BYTES + _FLUSH_BYTES, dtype=torch.uint8, device=DEVICE)  # PyTorch keeps it, for the results
    done = 0
    for job in jobs:
        if time.time() > deadline:
            break
        try:
            for case, setting in job:
                call = _call(case, pools[KINDS[case.kind][0]])
                run = functools.partial(call, config=setting.config())
                for _ in range(3):
                    run()
                _runs[case, setting] = run
        except CompilationError as error:
            print(f"{job[0]} is left out: {str(error)[:200]}", flush=True)
        done += 1
    torch.cuda.synchronize()
    return done


def _time_once(seed: int) -> dict[Point, float]:
    """Microseconds. The order is shuffled, so that no point always follows one that has heated the card."""
    flushed = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=DEVICE)
    events = {}
    for point in random.Random(seed).sample(list(_runs), len(_runs)):
        start, end = events[point] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        run = _runs[point]
        flushed.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return {point: 1000 * start.elapsed_time(end) for point, (start, end) in events.items()}


def measure(jobs: Sequence[Job], processes: int, compile_seconds: float, timing_seconds: float) -> dict[Point, float]:
    """Median microseconds, for as many of the jobs as compile in time. The most wanted come first."""
    context = multiprocessing.get_context("fork")  # this process never opens the GPU
    workers = [ProcessPoolExecutor(1, context) for _ in range(processes)]
    deadline = time.time() + compile_seconds
    prepared = [worker.submit(_prepare, jobs[index::processes], deadline) for index, worker in enumerate(workers)]
    for future in prepared:
        print(future.exception() or f"{future.result()} jobs are compiled", flush=True)
    readings = defaultdict(list)
    deadline += timing_seconds
    for turn in range(_ROUNDS * processes):
        if time.time() > deadline:
            break
        timed = workers[turn % processes].submit(_time_once, turn)
        if error := timed.exception():  # one kernel's fault spoils only its own process
            print(error, flush=True)
            continue
        for point, microseconds in timed.result().items():
            readings[point].append(microseconds)
    for worker in workers:
        worker.shutdown(wait=False)
    return {point: statistics.median_low(times) for point, times in readings.items()}
