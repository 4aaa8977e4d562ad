"""The time of a product in a given tile.

Blocks run in waves, so a last wave that is mostly empty costs almost as much as a full one. In a wave, each step
along K takes about as long as its slowest part: the arithmetic, the cache, or the wait for a load. Large tiles read the
least for their arithmetic. Small ones, and slices of K, fill the waves.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tegula.library.costs.problems import Problem, Storage
from tegula.runtime.arithmetic import cdiv

_LINE_BYTES = 128
_REGISTERS = 65536  # of a multiprocessor
_REGISTERS_BESIDE_SUMS = 40  # of a thread
_MOST_BLOCKS = 32  # on a multiprocessor
_MOST_WARPS = 64
_WGMMA_ROWS = 64
_SHARED_BESIDE_COPIES = 164 << 10  # bytes, where the compiler keeps L1 for narrow copies


class Rates(NamedTuple):
    """Times are in clocks, and bandwidths in bytes for each clock and processor. The defaults are an H100's."""

    launch: float = 13300
    cluster: float = 67.1  # more, for each further block of a cluster
    block: float = 59.1  # from the start of one block on a processor to the next
    step: float = 141  # the least that a step takes
    latency: float = 939  # of a load, which the stages ahead must cover
    fetch: float = 3.17  # of the operands, which takes as long as if an instruction had this many more columns
    busy_warps: float = 5.7  # that keep the arithmetic busy, where they fetch their own operands
    port: float = 68.5  # into a processor, with what its neighbours multicast
    cache: float = 138  # out of the last cache, when all processors read
    power: float = 0.268  # the share of that time which is lost even where it is hidden, since it slows the clock
    memory: float = 12.5
    kept: float = 0.05  # more for an operand that two tiles read, and four times that if more do
    store: float = 24.1  # of a finished tile
    misaligned: float = 1.17  # more for a byte, with each halving of its row's alignment below a cache line
    idle: float = 0.111  # more, for a pair of blocks of which one lies wholly past the edge
    second_launch: float = 5030  # of the kernel that adds the slices
    partials: float = 10.4  # of the slices' sums, written and read again
    meeting: float = 2200  # of the blocks that have shared K
    exchange: float = 24  # of their sums
    overlap: float = 3.04  # the order of the norm that joins a step's limits. At 1 they add, and at infinity one counts
    # Where threads load the operands themselves:
    load: float = 0  # a processor's time for one thread's load
    own_load: float = 0  # a thread's wait for each of its loads in a step
    window: float = 1  # the loads that one through a window counts as
    turn: float = 0  # of an element of tf32 that `wgmma` cannot read as it lies


GPU_RATES = Rates()
# For tensor cores whose operands TMA cannot take.
ODD_RATES = Rates(
    launch=7910, cluster=218, block=126, step=350, latency=679, fetch=0, busy_warps=0.87, port=87, cache=30.7,
    memory=8.85, misaligned=0, second_launch=3430, partials=15.3, meeting=422, exchange=9.9, overlap=2.74,
    load=0.102, own_load=9.3, window=2.9, turn=0.35,
)  # fmt: skip
# A core does one thing at a time, and its caches hide the memory behind them.
CPU_RATES = Rates(
    launch=0, cluster=0, block=300, step=0, latency=0, fetch=24, busy_warps=0, port=24, cache=math.inf,
    memory=math.inf, store=24, power=0, misaligned=0, idle=0, second_launch=15000, partials=12, overlap=1,
)  # fmt: skip


class Tile(NamedTuple):
    """What one block computes. The fields may be arrays, to time many tiles at once."""

    m: Any
    n: Any
    k: Any
    warps: Any = 1
    stages: Any = 2
    down: Any = 1  # blocks of a cluster along M, which share their loads of B
    across: Any = 1  # along N, which share A
    width: Any = 0  # the results in which each fetched element of an operand is used
    deep: Any = 1  # blocks of a cluster along K, which add their sums through shared memory

    @property
    def blocks(self) -> Any:
        """Of a cluster."""
        return self.down * self.across * self.deep


class Processors(NamedTuple):
    """A device's cores or multiprocessors, as they multiply one type."""

    number: int
    rates: Rates
    multiply_adds: float  # in a clock, on one of them
    operand_size: int  # the bytes that stand for an element on its way to them
    shared_bytes: int = 0  # which a CPU does not have


def occupancy(tile: Tile, problem: Problem, processors: Processors) -> Any:
    """How many such blocks a processor holds at once."""
    ring = (tile.m + tile.n) * tile.k * processors.operand_size * tile.stages
    sums = tile.m * tile.n * cdiv(problem.element.size, 4)
    registers = sums + 32 * tile.warps * _REGISTERS_BESIDE_SUMS
    room: Any = processors.shared_bytes
    if problem.odd_operands:
        room = np.where(2 * ring < _SHARED_BESIDE_COPIES, min(room, _SHARED_BESIDE_COPIES), room)
    blocks = np.minimum(room // ring, _REGISTERS // registers)
    return np.clip(blocks, 1, np.minimum(_MOST_WARPS // tile.warps, _MOST_BLOCKS))


def places(tile: Tile, processors: Processors) -> Any:
    """How many clusters get processors. None spans two of a GPU's groups, so those of four leave some idle."""
    usable = np.where(tile.blocks > 2, processors.number * 10 // 11, processors.number)
    return np.maximum(usable // tile.blocks, 1)


def programs(tile: Tile, problem: Problem) -> tuple[Any, Any]:
    """Down and across one result. A program is a block, or a cluster of them."""
    high = sum(cdiv(m, tile.m * tile.down) for m in problem.ms)
    wide = sum(cdiv(n, tile.n * tile.across) for n in problem.ns)
    return np.maximum(high, 1), np.maximum(wide, 1)


def _norm(order: float, *terms: Any) -> Any:
    return sum(np.power(term, order, dtype=float) for term in terms) ** (1 / order)


def _toll(storage: Storage, side: Any, size: int, rates: Rates) -> Any:
    """What a byte of the operand costs, where one of whole cache lines costs 1."""
    alignment = storage.alignment if storage.along_k else np.gcd(side * size, storage.alignment)
    return 1 + rates.misaligned * np.log2(_LINE_BYTES / alignment)


def _toll_of_keeping(readers: Any, rates: Rates) -> Any:
    """An operand that must stay in the cache pushes earlier results out of it, and those are written back."""
    return 1 + rates.kept * np.minimum(readers - 1, 2) ** 2


def _loads(tile: Tile, problem: Problem, rates: Rates) -> Any:
    """That the threads of a block make in a step."""
    lines = tile.m / problem.a.width + tile.n / problem.b.width
    return lines * tile.k * problem.element.size * (rates.window if problem.windowed else 1)


def _steps(tile: Tile, problem: Problem) -> Any:
    return problem.k // problem.depth * cdiv(problem.depth, tile.k) if problem.depth else cdiv(problem.k, tile.k)


def clocks(tile: Tile, slices: Any, problem: Problem, processors: Processors) -> Any:
    rates = processors.rates
    size = processors.operand_size
    rows = sum(problem.ms)
    columns = sum(problem.ns)
    high, wide = programs(tile, problem)
    steps = cdiv(_steps(tile, problem), slices * tile.deep)
    sum_size = max(problem.element.size, 4)

    # What one block needs, in clocks.
    arithmetic = steps * tile.m * tile.n * tile.k / processors.multiply_adds * (1 + rates.fetch / tile.width)
    arriving = steps * (tile.m + tile.n) * tile.k * size / rates.port
    loads = _loads(tile, problem, rates)
    own_loads = loads / (32 * tile.warps)
    is_turned = problem.tf32 and not (problem.a.along_k or problem.b.along_k)
    turning = is_turned * (tile.m >= _WGMMA_ROWS) * steps * tile.n * tile.k * rates.turn
    busy = _norm(rates.overlap, arithmetic + turning, arriving + steps * loads * rates.load, rates.block)
    # Blocks that share a processor take turns at all that, but wait side by side.
    has_no_ring = problem.odd_operands and min(problem.a.width, problem.b.width) < 4  # which `cp.async` needs
    loading = steps * rates.latency / (1 if has_no_ring else tile.stages - 1)
    stepping = steps * (rates.step + own_loads * rates.own_load) + turning
    waiting = _norm(rates.overlap, stepping, loading, arithmetic * rates.busy_warps / tile.warps)
    storing = tile.m * tile.n * np.where(slices > 1, sum_size, problem.result.size) / (rates.store * tile.deep)
    storing += (tile.deep > 1) * (rates.meeting + tile.m * tile.n * sum_size / rates.exchange)
    # What one program takes out of the cache. Nothing is read past an edge.
    lines = rows / high * _toll(problem.a, tile.m, size, rates) + columns / wide * _toll(problem.b, tile.n, size, rates)
    reading = steps * tile.deep * lines * tile.k * size / (rates.cache * processors.number)

    room = places(tile, processors)

    def wave(count: Any) -> Any:
        crowd = cdiv(count, room)  # blocks on a processor
        looping = _norm(rates.overlap, crowd * busy, waiting, count * reading) + rates.power * count * reading
        return looping + crowd * storing

    resident = room * occupancy(tile, problem, processors)
    full, rest = np.divmod(high * wide * problem.batches * slices, resident)
    working = full * wave(resident) + (rest > 0) * wave(rest)
    has_idle_block = (high * tile.m * tile.down - rows >= tile.m) | (wide * tile.n * tile.across - columns >= tile.n)
    working *= 1 + rates.idle * (has_idle_block & (tile.down * tile.across == 2)) / np.maximum(full + (rest > 0), 1)

    results = float(problem.batches * rows * columns)
    # Windows overlap, so their sizes say nothing about the memory behind them.
    streamed = rows * _toll_of_keeping(wide, rates) + columns * _toll_of_keeping(high, rates)
    operands = 0 if problem.windowed else problem.batches * streamed * problem.k * size
    streaming = (operands + results * problem.result.size) / (rates.memory * processors.number)
    adding = rates.second_launch + slices * (results * sum_size) / (rates.partials * processors.number)
    starting = rates.launch + rates.cluster * (tile.blocks - 1)
    return starting + _norm(rates.overlap, working, streaming) + (slices > 1) * adding
