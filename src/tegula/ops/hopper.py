"""The tiles for 8-bit and 16-bit products on Hopper, and a model of their time that was fitted on an H100.

`wgmma` wants one side of a block's tile in multiples of 64, and the other in any multiple of 8. So the tiles come in
fine steps, and one of them nearly always fills the last wave. The model rates all of them at once, as arrays.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tegula.ops.problems import Choice, Problem, Storage, cdiv, group_rows

# The side in multiples of 64, the warps, and the lengths of the other side.
_FAMILIES = (
    (64, 4, range(16, 161, 16)),
    (128, 8, (*range(48, 289, 16), 320, 352)),
    (192, 12, range(64, 193, 16)),
    (192, 8, (208, 224, 240)),
    (256, 8, (160, 176, 192)),
)
_CLUSTERS = (1, 1), (2, 1), (1, 2), (4, 1), (1, 4)  # blocks down and across
_ROOM, _MOST_STAGES = 226 << 10, 12  # bytes of shared memory for the ring and the result's staging


class Rates(NamedTuple):
    """Times are in clocks, and bandwidths in bytes for each clock."""

    launch: float = 13000
    cluster: float = 210  # more, for each further block of a cluster
    fetch_columns: float = 12.5  # an instruction takes as long as if it had this many more
    step: float = 5  # for each stage
    latency: float = 1950  # of a load, which the stages ahead must cover
    cache: float = 59  # to each multiprocessor, when all read
    port: float = 120  # to one
    split_sectors: float = 2.2  # how much more rows cost that start within a sector of 32 bytes
    split_lines: float = 1.3  # or within a line of 128
    short_rows: float = 0.65  # for each halving of a box's rows under 128 bytes
    finish: float = 0.046  # for each element of the last tile
    turnover: float = 0.02  # for each element of an earlier one, whose store is hidden
    reads: float = 1200  # from memory
    writes: float = 1400
    add_slices: float = 3000
    partials: float = 1000
    overlap: float = 4.3  # the order of the norm that joins a step's limits; at infinity only the worst would count
    memory_overlap: float = 2.4


RATES = Rates()


def _tiles() -> Iterator[tuple[int, ...]]:
    """A block's rows and columns, the bytes of K in a step, warps, the cluster's sides, and an instruction's width."""
    for whole, warps, others in _FAMILIES:
        for other in others:
            width = other // 2 if other > 256 or (whole, warps) == (192, 8) else other
            turned = [(whole, other)] * (other % 32 == 0 and other != whole and width == other)
            for m, n in (other, whole), *turned:
                for depth in (128, 256) if m + n <= 224 else (128,):
                    fitting = (each for each in _CLUSTERS if 4 not in each or (m % 32 == 0 and m * n >= 8192))
                    yield from ((m, n, depth, warps, *cluster, width) for cluster in fitting)


TILES = np.array(sorted(set(_tiles())))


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
    arithmetic = m * n * depth / 4096 * (1 + rates.fetch_columns / width) + rates.step
    loads = (rows / high * _toll(problem.a, m, size, rates) + columns / wide * _toll(problem.b, n, size, rates)) * depth
    steps, resident = cdiv(cdiv(problem.k * size, depth), slices), _resident(processors, blocks)
    stored = np.where(slices > 1, 4, problem.result.size) / 2

    def wave(clusters: Any) -> Any:
        waiting = rates.latency / (_stages(m, n, depth, warps) - 1)
        limits = arithmetic, waiting, loads * clusters / processors / rates.cache, loads / blocks / rates.port
        return steps * _norm(rates.overlap, *limits) + m * n * stored * rates.turnover

    full, rest = divmod(high * wide * problem.batches * slices, resident)
    working = full * wave(resident) + (rest > 0) * wave(rest)
    results = float(problem.batches * rows * columns)
    memory = problem.batches * (rows + columns) * float(problem.k) * size / rates.reads
    memory += results * problem.result.size / rates.writes
    ends = rates.launch + rates.cluster * (blocks - 1) + m * n * stored * rates.finish
    ends += (slices > 1) * (rates.add_slices + results * slices * 4 / rates.partials)
    return ends + _norm(rates.memory_overlap, working, memory)


def candidates(problem: Problem, processors: int, slices: int | None) -> tuple[Any, Any]:
    """Tiles and their slices of K: one, and as many as just fill the multiprocessors."""
    if slices:
        return TILES, np.full(len(TILES), slices)
    _, _, depth, _, down, across, _ = TILES.T
    high, wide = _programs(TILES, problem)
    steps = np.maximum(cdiv(problem.k * problem.element.size, depth), 1)
    filling = _resident(processors, down * across) // np.maximum(high * wide * problem.batches, 1)
    counts = cdiv(steps, cdiv(steps, np.clip(filling, 1, np.maximum(steps // 4, 1))))
    return np.vstack([TILES, TILES[counts > 1]]), np.hstack([np.ones(len(TILES), int), counts[counts > 1]])


def choice_of(tile: Any, slices: int, size: int) -> Choice:
    m, n, depth, warps, down, across, _ = map(int, tile)
    keywords = {"BLOCK_M": m * down, "BLOCK_N": n * across, "BLOCK_K": depth // size, "GROUP_M": group_rows(m * down)}
    options = {"num_warps": warps, "num_stages": int(_stages(m, n, depth, warps)), "num_ctas": down * across}
    return Choice(keywords | options | {"persistent": True}, int(slices))


def ranked(problem: Problem, processors: int, slices: int | None, most: int = 16) -> list[Choice]:
    tiles, counts = candidates(problem, processors, slices)
    order = np.argsort(clocks(tiles, counts, problem, processors), kind="stable")[:most]
    return [choice_of(tiles[at], counts[at], problem.element.size) for at in order]
