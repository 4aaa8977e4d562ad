"""A product's tiles on a CPU, in the order of their modelled times.

A tile may hang over an edge at no cost, since a dot leaves out what is masked. So each side is the largest that the
caches suit, or else just covers the matrix. Sides come from short lists, so that many shapes share one compiled kernel.

Times are counted in multiply-adds. What else a program does is as if its tile were a little larger on each side.
"""

from typing import NamedTuple

from tegula.driver.device import Device
from tegula.library.costs.problems import Choice, Problem
from tegula.runtime.arithmetic import cdiv, next_power_of_2

Sides = tuple[int, int, int]  # M, N and K


class _Overheads(NamedTuple):
    rows: int  # for packing B
    columns: int  # for reading A
    step: int  # for passing the sums through the cache
    store: int
    speed: int  # multiply-adds in a clock


PACKING_ROWS = 16
_ON_VECTORS = _Overheads(rows=PACKING_ROWS, columns=5, step=4, store=16, speed=24)
_ON_AMX = _Overheads(rows=64, columns=48, step=32, store=128, speed=256)
_PANEL = 64  # columns
_PANEL_COLUMNS = 5  # more for each, since a narrow one loads as much of A as a whole one
_RUN_BYTES = 256  # that a thin product could read in the time that memory takes to start on a new run

# In clocks
_PROGRAM = 300
_SECOND_LAUNCH = 15000  # of the kernel that adds the slices
_PARTIAL_SUM = 3  # which is written, and read again by another core

_LEAST_SIDE = 16
_THIN = 16  # rows
STRIP = 64  # rows that a dot multiplies at a time
_SMALL_B = 4096  # elements
# From large tiles, which pack B least often, to those that give every thread some work.
_RESULTS = (
    (512, 256),
    (256, 256),
    (512, 128),
    (128, 256),
    (128, 128),
    (64, 128),
    (64, 64),
    (64, 48),
    (64, 32),
    (16, 64),
)
_WIDE = STRIP, 512  # For few rows, B's pages cost more than the sums do, so its runs are longer
_NARROW = (1, 2, 4, 8, 16, 24, 32, 48)  # columns that fill whole registers
_DEEPEST = 256
_SHALLOWEST = 32  # A shorter dot does not look for the end of K, and so copies its factors there
_FEWEST_STEPS = 2  # of a slice
_LONGEST_RUN = 4096  # elements
_THIN_SUMS = 8192  # which pass through the first cache for every few rows of B


class Multiplier(NamedTuple):
    overheads: _Overheads
    packed_size: int  # the bytes of an element of B
    unit: tuple[int, int] = 2, 16  # the rows and the columns that are computed together
    packed_bytes: int = 128 << 10  # of B, which must share the second cache with the sums


def multiplier_for(target: str, problem: Problem) -> Multiplier:
    if not target.startswith("cpu"):
        return Multiplier(_ON_VECTORS, max(problem.element.size, 4))
    from tegula.backends import cpu  # here, so that a program on a GPU never loads that back end

    size = cpu.packed_size(target, problem.element)
    if cpu.runs_dots_on_amx(target, problem.element):
        return Multiplier(_ON_AMX, size, unit=(32, 16), packed_bytes=256 << 10)
    depth = max(4 // size, 1)  # the products in a lane
    rows, columns, step, store, speed = _ON_VECTORS
    return Multiplier(_Overheads(rows, columns, step * depth, store * depth, speed * depth), size)


def registers_of(target: str) -> tuple[int, int]:
    """How many vector registers a CPU has, and the bytes of each."""
    from tegula.backends import cpu

    machine = cpu.machine_for(target)
    return machine.registers, machine.vector_bytes


def _covering(size: int, most: int, least: int = _LEAST_SIDE) -> int:
    return min(max(next_power_of_2(size), least), most)


def _depth(k: int, most: int) -> int:
    """For factors that are copied. A last step is copied in full, and each costs about a quarter of the deepest."""
    depths = (most >> halvings for halvings in range((most // _LEAST_SIDE).bit_length()))
    return min(depths, key=lambda depth: cdiv(k, depth) * (depth + most // 4))


def _is_thin(problem: Problem) -> bool:
    m = max(problem.ms, default=0)
    # The micro-kernels for a few rows take slow, masked vectors at an edge, and a small B is all edge.
    is_small = problem.element.size >= 4 and m >= 4 and max(problem.ns, default=0) * problem.k <= _SMALL_B
    return m <= _THIN and not (is_small or problem.windowed or problem.gathered)


def tile_for(problem: Problem, most: tuple[int, int], multiplier: Multiplier) -> Sides:
    """The tile that covers the result, or else so many of its rows and columns."""
    m = min(max(problem.ms, default=0), most[0])
    n = min(max(problem.ns, default=0), most[1])
    size = problem.element.size
    if _is_thin(problem):
        return _thin_tile(_covering(m, _THIN, least=1), n, problem)
    rows = _covering(m, _RESULTS[0][0])
    columns = _covering(n, _WIDE[1])
    room = multiplier.packed_bytes
    if size < 4 or problem.windowed:
        return rows, columns, _depth(problem.k, room // 256 // multiplier.packed_size)
    columns = next((side for side in _NARROW if side >= n), columns)
    deepest = min(room // size // next_power_of_2(columns), _DEEPEST)
    return rows, columns, _covering(problem.k, deepest, _SHALLOWEST)


def tiles_for(problem: Problem, multiplier: Multiplier) -> list[Sides]:
    """The largest first."""
    results = list(_RESULTS)
    if _is_thin(problem):
        results = [(_THIN, _LONGEST_RUN)]
    elif max(problem.ms, default=0) <= STRIP and problem.element.size >= 4 and not problem.b.along_k:
        results.insert(0, _WIDE)
    return [tile_for(problem, most, multiplier) for most in results]


def _thin_tile(rows: int, n: int, problem: Problem) -> Sides:
    """Memory delivers B fastest in long runs."""
    longest = min(_LONGEST_RUN, _THIN_SUMS // rows)
    if problem.b.along_k:
        columns = 16 if rows <= 4 else 256 // min(problem.element.size, 4)
        return rows, _covering(n, columns), _covering(problem.k, longest)
    return rows, _covering(n, longest), _covering(problem.k, 64)


def even_part(m: int, count: int, most: int) -> int:
    """The rows of each of so many tiles."""
    return min(cdiv(m, 8 * count) * 8, most)


def even_height(m: int, rows: int, others: int, threads: int) -> int:
    """For a kernel that may use fewer rows than its tile has. `others` programs work on the same rows."""
    fewest = cdiv(m, rows)
    heights = (even_part(m, count, rows) for count in range(fewest, fewest + threads))
    return min(heights, key=lambda height: cdiv(cdiv(m, height) * others, threads) * (height + PACKING_ROWS))


def _counts(problem: Problem, tile: Sides) -> tuple[int, int]:
    """The tiles down and across."""
    down = sum(cdiv(m, tile[0]) for m in problem.ms)
    across = sum(cdiv(n, tile[1]) for n in problem.ns)
    return max(down, 1), max(across, 1)


def _slicings(problem: Problem, tile: Sides, threads: int) -> list[int]:
    """One slice, and as many as give each thread a program, or two. None is left empty."""
    down, across = _counts(problem, tile)
    steps = max(cdiv(problem.k, tile[2]), 1)
    wanted = (fill * threads // max(down * across * problem.batches, 1) for fill in (0, 1, 2))
    counts = (max(min(count, steps // _FEWEST_STEPS), 1) for count in wanted)
    return [cdiv(steps, cdiv(steps, count)) for count in counts]


def clocks(problem: Problem, tile: Sides, slices: int, threads: int, more: _Overheads) -> float:
    rows, columns, depth = tile
    m = sum(problem.ms)
    n = sum(problem.ns)
    more_columns = more.columns + _PANEL_COLUMNS * cdiv(min(columns, n), _PANEL)
    if _is_thin(problem) and not problem.b.along_k:
        more_columns = _RUN_BYTES // problem.element.size
    down, across = _counts(problem, tile)
    if problem.gathered:
        rows = even_height(m, rows, across * problem.batches * slices, threads)
        down = cdiv(m, rows)
    elif problem.windowed:  # whose mask does not show where the rows end
        m = down * rows
    along = problem.k / slices * (1 + more.step / depth) + more.store

    def program(height: float, width: float) -> float:
        return _PROGRAM + (height + more.rows) * (width + more_columns) * along / more.speed

    mean = program(m / down, n / across)
    last = program(min(rows, m), min(columns, n)) if threads > 1 else mean
    waves = cdiv(down * across * problem.batches * slices, threads)
    adding = _SECOND_LAUNCH + _PARTIAL_SUM * slices * m * n * problem.batches / threads
    return (waves - 1) * mean + last + (adding if slices > 1 else 0)


def ranked(problem: Problem, device: Device, slices: int | None) -> list[Choice]:
    """The most promising first. `slices` fixes their number."""
    threads = device.processors
    multiplier = multiplier_for(device.target, problem)
    times = {
        (tile, count): clocks(problem, tile, count, threads, multiplier.overheads)
        for tile in tiles_for(problem, multiplier)
        for count in ([slices] if slices else _slicings(problem, tile, threads))
    }
    best = sorted(times, key=times.__getitem__)
    return [Choice({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, count) for (m, n, k), count in best]
