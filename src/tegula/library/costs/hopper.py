"""The tiles for 8-bit and 16-bit products on Hopper, and a model of their time that was fitted on an H100.

`wgmma` wants one side of a block's tile in multiples of 64, and the other in any multiple of 8. So the tiles come in
fine steps, and one of them nearly always fills the last wave. The model rates all of them at once, as arrays.
"""

import itertools
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tegula.ir.types import Scalar
from tegula.library.costs.problems import Choice, Problem, Storage, group_rows
from tegula.runtime.arithmetic import cdiv

# A block's columns, its warps, and the rows that it may have.
_FAMILIES = (
    (64, 4, (*range(16, 161, 16), 256)),
    (128, 4, (64,)),
    (128, 8, range(48, 289, 16)),
    (192, 12, range(96, 193, 16)),
    (192, 8, (128, 208, 224)),
    (256, 8, (128, 160, 176)),
    *((columns, 8, (128,)) for columns in (64, 160, 224, 288)),
)
_CLUSTERS = (1, 1), (2, 1), (1, 2), (4, 1), (1, 4)  # blocks down and across
_RANKED = 16
_NARROWEST = 96  # columns of a narrow sum. Under that, shared memory cannot keep up with the tensor cores
_ROOM, _MOST_STAGES = 226 << 10, 12  # bytes of shared memory for the ring and the result's staging


class Rates(NamedTuple):
    """Times are in clocks, and bandwidths in bytes for each clock."""

    launch: float = 10200
    cluster: float = 85.1  # more, for each further block of a cluster
    fetch_columns: float = 3.84  # an instruction takes as long as if it had this many more
    narrow_columns: float = 24  # and one that starts a narrow sum, this many
    crowded: float = 0.083  # more, for a sum that leaves few registers to hide its store in
    step: float = 200  # the least that a stage takes
    latency: float = 1300  # of a load, which the stages ahead must cover
    cache: float = 62.2  # to each multiprocessor, when all read
    port: float = 139  # to one
    delivery: float = 93.6  # into one, with what its neighbours multicast
    multicast: float = 0.17  # more, for each further block that a load goes to
    split_sectors: float = 2.19  # how much more rows cost that start within a sector of 32 bytes
    split_lines: float = 1.55  # or within a line of 128
    short_rows: float = 0.71  # more, for each further box that a row of 128 bytes is cut into
    idle: float = 0.094  # more, for a cluster with a block wholly past the edge
    lockstep: float = 0.035  # more, for clusters of four that run several tiles
    finish: float = 0.035  # for each element of a block's last tile
    turnover: float = 0.044  # for each element of any tile
    reads: float = 2470  # from memory
    writes: float = 2110
    add_slices: float = 4820  # the second kernel of a split K
    slice: float = 31.8  # for each slice that it adds
    partials: float = 1340  # of the partial sums
    overlap: float = 3.08  # the order of the norm that joins a step's limits. At infinity only the worst would count
    memory_overlap: float = 2.64  # the same, for memory beside all else


RATES = Rates()


@cache
def tiles_for(element: Scalar, a_along_k: bool, b_along_k: bool, has_two_sums: bool = False) -> Any:
    """A block's rows and columns, the bytes of K in a step, warps, the cluster's sides, and a warpgroup's columns."""
    from tegula.backends.cuda.mma.warpgroups import Factors, narrow_columns

    tiles = []
    for (n, warps, heights), (down, across) in itertools.product(_FAMILIES, _CLUSTERS):
        factors, blocks = Factors(element, not a_along_k, not b_along_k, warps), down * across
        for m in heights:
            # The compiler decides how a cluster divides the program's tile. Each block multicasts whole groups of rows.
            axis = factors.cluster_axes((m * down, n * across), blocks)[0]
            divides = blocks == 1 or (axis == (-2 if down > 1 else -1) and m % (8 * across) == 0)
            if divides and (arrangement := factors.arrange((m, n))):
                width = arrangement.columns // cdiv(arrangement.columns, 256)
                if has_two_sums:
                    width = narrow_columns(arrangement.columns, m * n, warps)
                    if width < min(arrangement.columns, _NARROWEST):
                        continue
                tiles += [(m, n, depth, warps, down, across, width) for depth in (128, 256)[: 1 + (max(m, n) <= 64)]]
    return np.array(tiles)


def _stages(m: Any, n: Any, depth: Any, warps: Any) -> Any:
    return np.minimum((_ROOM - np.maximum(warps, 8) * 2048) // ((m + n) * depth), _MOST_STAGES)


def _resident(processors: int, blocks: Any) -> Any:
    """How many clusters run at once. None can span two groups of multiprocessors, so those of four leave some idle."""
    return np.maximum(np.where(blocks > 2, processors * 10 // 11, processors) // blocks, 1)


def _norm(order: float, *terms: Any) -> Any:
    return sum(term**order for term in terms) ** (1 / order)


def _toll(storage: Storage, side: Any, size: int, rates: Rates) -> Any:
    """What a byte of the operand costs, where one of whole cache lines costs 1."""
    alignment = storage.alignment if storage.along_k else np.gcd(side * size, storage.alignment)
    toll = np.where(alignment < 32, rates.split_sectors, np.where(alignment < 128, rates.split_lines, 1))
    return toll if storage.along_k else toll * (1 + rates.short_rows * (128 // np.gcd(side * size, 128) - 1))


def _programs(tiles: Any, problem: Problem) -> tuple[Any, Any]:
    m, n, _, _, down, across, _ = tiles.T
    return sum(cdiv(each, m * down) for each in problem.ms), sum(cdiv(each, n * across) for each in problem.ns)


def clocks(tiles: Any, slices: Any, problem: Problem, processors: int, rates: Rates = RATES) -> Any:
    m, n, depth, warps, down, across, width = tiles.T
    (rows, columns), size, blocks = map(sum, (problem.ms, problem.ns)), problem.element.size, down * across
    high, wide = (np.maximum(each, 1.0) for each in _programs(tiles, problem))
    arithmetic = m * n * depth / 4096 * (1 + rates.fetch_columns / width) * (1 + rates.crowded * (m * n > 128 * 288))
    if problem.has_two_sums:  # each narrow sum is waited for
        arithmetic *= 1 + rates.narrow_columns / width
    loads = rows / high * depth * _toll(problem.a, m, size, rates) * (1 + rates.multicast * (across - 1))
    loads += columns / wide * depth * _toll(problem.b, n, size, rates) * (1 + rates.multicast * (down - 1))
    steps, resident = cdiv(cdiv(problem.k * size, depth), slices), _resident(processors, blocks)
    stored = m * n * np.where(slices > 1, 4, problem.result.size) / 2
    waiting = rates.latency / (_stages(m, n, depth, warps) - 1)
    own = arithmetic, rates.step, waiting, loads / blocks / rates.port, (m + n) * depth / rates.delivery

    def wave(clusters: Any) -> Any:
        step = _norm(rates.overlap, *own, loads * clusters / processors / rates.cache)
        return steps * step + stored * rates.turnover

    full, rest = divmod(high * wide * problem.batches * slices, resident)
    working = full * wave(resident) + (rest > 0) * wave(rest)
    idle = (high * m * down - rows >= m) | (wide * n * across - columns >= n)
    waves = np.maximum(full + (rest > 0), 1)
    working *= 1 + rates.idle * idle * (blocks == 2) / waves + rates.lockstep * (blocks > 2) * (waves > 1)
    results = 1.0 * problem.batches * rows * columns
    memory = problem.batches / rates.reads * (rows + columns) * problem.k * size
    memory += results * problem.result.size / rates.writes
    ends = rates.launch + rates.cluster * (blocks - 1) + stored * rates.finish
    ends += (slices > 1) * (rates.add_slices + slices * (rates.slice + results * 4 / rates.partials))
    return ends + _norm(rates.memory_overlap, working, memory)


def candidates(problem: Problem, processors: int, slices: int | None) -> tuple[Any, Any]:
    """Tiles and their slices of K: one, and as many as just fill the multiprocessors."""
    tiles = tiles_for(problem.element, problem.a.along_k, problem.b.along_k, problem.has_two_sums)
    tiles = tiles[tiles[:, 4] == 1] if problem.windowed else tiles  # sharing a filter saves less than it costs
    if problem.ragged:  # clusters and finer widths were 4% to 20% slower on uneven groups
        m, n, _, _, down, across, _ = tiles.T
        tiles = tiles[(down * across == 1) & (m <= 128) & (256 % n == 0)]
    if problem.scaled_steps:  # two sums fit in the registers, and one of b's usual scales serves a whole tile
        m, n, _, warps, _, across, _ = tiles.T
        tiles = tiles[(m * n <= 2048 * warps) & (128 % (n * across) == 0)]
    if slices:
        return tiles, np.full(len(tiles), slices)
    m, n, depth, _, down, across, _ = tiles.T
    high, wide = _programs(tiles, problem)
    steps = np.maximum(cdiv(problem.k * problem.element.size, depth), 1)
    filling = _resident(processors, down * across) // np.maximum(high * wide * problem.batches, 1)
    counts = cdiv(steps, cdiv(steps, np.clip(filling, 1, np.maximum(steps // 4, 1))))
    sliced = (counts > 1) & ((down * across == 1) | (m * n > 8192))  # small slices wait for memory, shared or not
    return np.vstack([tiles, tiles[sliced]]), np.hstack([np.ones(len(tiles), int), counts[sliced]])


def _choice(tile: Any, slices: int, problem: Problem, processors: int) -> Choice:
    m, n, depth, warps, down, across, _ = map(int, tile)
    sides = {"BLOCK_M": m * down, "BLOCK_N": n * across, "BLOCK_K": depth // problem.element.size}
    options = {"num_warps": warps, "num_stages": int(_stages(m, n, depth, warps)), "num_ctas": down * across}
    # One wave has no next program to hide a store in. Slices gain from letting the kernel that adds them get ready.
    waves = math.prod(_programs(tile, problem)) * problem.batches / _resident(processors, down * across)
    options["persistent"] = bool(waves > 1 or slices > 1 or problem.ragged)
    return Choice(sides | {"GROUP_M": group_rows(m * down)} | options, int(slices))


def ranked(problem: Problem, processors: int, slices: int | None) -> list[Choice]:
    tiles, counts = candidates(problem, processors, slices)
    order = np.argsort(clocks(tiles, counts, problem, processors), kind="stable")[:_RANKED]
    return [_choice(tiles[at], counts[at], problem, processors) for at in order]
