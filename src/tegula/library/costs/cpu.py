"""A product's tiles on a CPU, in the order of their modelled times.

A tile may hang over an edge at no cost, since a dot leaves out what is masked. So each side is the largest that the
caches suit, or else just covers the matrix. Sides come from short lists, so that many shapes share one compiled kernel.

Times are counted in multiply-adds. What else a program does is as if its tile were a little larger on each side.
"""

from collections.abc import Iterator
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

# In clocks
_PROGRAM = 300
_SECOND_LAUNCH = 15000  # of the kernel that adds the slices
_PARTIAL_SUM = 0.5  # which is written and read again

_LEAST_SIDE = 16
_THIN = 16  # rows
_SMALL_B = 4096  # elements
# From large tiles, which pack B least often, to those that give every thread some work.
_RESULTS = ((512, 256), (256, 256), (512, 128), (128, 256), (128, 128), (64, 128), (64, 64), (16, 64))
_NARROW = (1, 2, 4, 8, 16, 24, 32, 48)  # columns that fill whole registers
_PACKED_BYTES = 128 << 10  # of B, which must share the second cache with the sums
_DEEPEST = 256
_SHALLOWEST = 32  # A shorter dot does not look for the end of K, and so copies its factors there
_FEWEST_STEPS = 2  # of a slice
_LONGEST_RUN = 4096  # elements
_THIN_SUMS = 8192  # which pass through the first cache for every few rows of B


class _Multiplier(NamedTuple):
    overheads: _Overheads
    packed_size: int  # the bytes of an element of B


def _multiplier(target: str, problem: Problem) -> _Multiplier:
    if not target.startswith("cpu"):
        return _Multiplier(_ON_VECTORS, max(problem.element.size, 4))
    from tegula.backends import cpu  # here, so that a program on a GPU never loads that back end

    size = cpu.packed_size(target, problem.element)
    if cpu.runs_dots_on_amx(target, problem.element):
        return _Multiplier(_ON_AMX, size)
    depth = max(4 // size, 1)  # the products in a lane
    rows, columns, step, store, speed = _ON_VECTORS
    return _Multiplier(_Overheads(rows, columns, step * depth, store * depth, speed * depth), size)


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


def _tiles(problem: Problem, packed_size: int) -> Iterator[Sides]:
    m = max(problem.ms, default=0)
    n = max(problem.ns, default=0)
    size = problem.element.size
    # The micro-kernels for a few rows take slow, masked vectors at an edge, and a small B is all edge.
    is_small = size >= 4 and m >= 4 and n * problem.k <= _SMALL_B
    if m <= _THIN and not (is_small or problem.windowed or problem.gathered):
        yield _thin_tile(_covering(m, _THIN, least=1), n, problem)
        return
    for rows, most in _RESULTS:
        if size < 4 or problem.windowed:
            columns = _covering(n, most)
            depth = _depth(problem.k, _PACKED_BYTES // 256 // packed_size)
        else:
            columns = next((side for side in _NARROW if side >= n), _covering(n, most))
            deepest = min(_PACKED_BYTES // size // next_power_of_2(columns), _DEEPEST)
            depth = _covering(problem.k, deepest, _SHALLOWEST)
        yield _covering(m, rows), columns, depth


def _thin_tile(rows: int, n: int, problem: Problem) -> Sides:
    """Memory delivers B fastest in long runs."""
    longest = min(_LONGEST_RUN, _THIN_SUMS // rows)
    if problem.b.along_k:
        return rows, _covering(n, 16 if rows <= 4 else 64), _covering(problem.k, longest)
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


def _clocks(problem: Problem, tile: Sides, slices: int, threads: int, more: _Overheads) -> float:
    rows, columns, depth = tile
    m = sum(problem.ms)
    n = sum(problem.ns)
    down, across = _counts(problem, tile)
    if problem.gathered:
        rows = even_height(m, rows, across * problem.batches * slices, threads)
        down = cdiv(m, rows)
    elif problem.windowed:  # whose mask does not show where the rows end
        m = down * rows
    along = problem.k / slices * (1 + more.step / depth) + more.store

    def program(height: float, width: float) -> float:
        return _PROGRAM + (height + more.rows) * (width + more.columns) * along / more.speed

    mean = program(m / down, n / across)
    last = program(min(rows, m), min(columns, n)) if threads > 1 else mean
    waves = cdiv(down * across * problem.batches * slices, threads)
    adding = _SECOND_LAUNCH + _PARTIAL_SUM * slices * m * n * problem.batches / threads
    return (waves - 1) * mean + last + (adding if slices > 1 else 0)


def ranked(problem: Problem, device: Device, slices: int | None) -> list[Choice]:
    """The most promising first. `slices` fixes their number."""
    threads = device.processors
    overheads, packed_size = _multiplier(device.target, problem)
    times = {
        (tile, count): _clocks(problem, tile, count, threads, overheads)
        for tile in _tiles(problem, packed_size)
        for count in ([slices] if slices else _slicings(problem, tile, threads))
    }
    best = sorted(times, key=times.__getitem__)
    return [Choice({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, count) for (m, n, k), count in best]
