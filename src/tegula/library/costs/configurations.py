"""Which tile, and how many slices of K, suit a product: a bounded set of candidates, ranked by a model of their time.

A product runs in waves of one tile for each processor, so a last wave that is mostly empty costs as much as a full one.
Large tiles read the least for their arithmetic; small ones, and slices of K, fill the waves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tegula.driver.device import Device
from tegula.ir.types import F64
from tegula.library.costs import cpu, hopper
from tegula.library.costs.problems import Choice, Problem, group_rows
from tegula.runtime.arithmetic import cdiv


class Tile(NamedTuple):
    """What one block computes. A cluster of blocks stacks them along M, and shares the loads of B."""

    m: int
    n: int
    k: int  # for the engine's own element size; others keep its bytes
    warps: int = 4
    cluster: int = 1


@dataclass(frozen=True)
class Engine:
    """A way to multiply on one kind of device. Rates are for one processor and one clock, at that element size."""

    tiles: tuple[Tile, ...]
    element_size: int
    operations: float
    shared_bandwidth: float  # bytes from the last cache, when every processor reads
    own_bandwidth: float  # the same, when only one does
    tile_clocks: int  # to start a tile and to finish it, besides storing it
    launch_clocks: int
    hides_loads: bool = True
    persistent: bool = False
    expansion: float = 1  # bytes that it reads for each byte of an operand


_HOPPER_TILES = (
    Tile(128, 256, 64, 8, cluster=2),
    Tile(128, 256, 64, 8),
    Tile(128, 192, 64, 8, cluster=2),
    Tile(128, 192, 64, 8),
    Tile(128, 128, 64, 8, cluster=2),
    Tile(128, 128, 64, 8),
    Tile(128, 64, 64, 8),
    Tile(64, 128, 64),
    Tile(64, 64, 64),
)
_AMPERE_TILES = (Tile(128, 256, 32, 8), Tile(128, 128, 32), Tile(64, 128, 32), Tile(64, 64, 32), Tile(16, 64, 64))
_FMA_TILES = (Tile(128, 128, 16, 8), Tile(64, 64, 16), Tile(96, 32, 32), Tile(32, 32, 32, 2))
# A warp's share of 64x32 or 32x32 takes 128 or 64 registers.
_F64_TILES = (Tile(128, 128, 32, 8), Tile(128, 64, 16), Tile(64, 64, 16), Tile(32, 32, 32, 2), Tile(16, 64, 32))

WGMMA = Engine(_HOPPER_TILES, 2, 3800, 38, 60, 900, 4000, persistent=True)
# Three warpgroups take 64 rows each, which are the result's columns where the operands are exchanged.
TF32 = replace(WGMMA, tiles=(*_HOPPER_TILES, Tile(192, 144, 64, 12, cluster=2), Tile(192, 144, 64, 12)))
TF32_EXCHANGED = replace(WGMMA, tiles=(*_HOPPER_TILES, Tile(144, 192, 64, 12, cluster=2), Tile(144, 192, 64, 12)))
# Six products of three bf16 parts. A step has a sum of its own, so the tile takes twice the registers.
_PARTS_TILES = (Tile(128, 128, 32, 8, cluster=2), Tile(128, 128, 32, 8), Tile(128, 64, 32, 8), Tile(64, 64, 32))
PARTS = replace(WGMMA, tiles=_PARTS_TILES, element_size=4, operations=WGMMA.operations / 6, expansion=1.5)
MMA = Engine(_AMPERE_TILES, 2, 1850, 28, 45, 1500, 4000)
FMA = Engine(_FMA_TILES, 4, 230, 28, 45, 1500, 4000)
F64_MMA = Engine(_F64_TILES, 8, 230, 28, 45, 1500, 4000)
CPU = Engine((), 4, 62, 24, 24, 300, 15000, hides_loads=False)  # its tiles follow the problem

_FETCH_COLUMNS = 24  # fetching A costs about as much as this many more columns would
_EPILOGUE_BYTES = 35 << 10  # of shared memory, to stage the result and hold the barriers


def _has_fast_f64_mma(device: Device) -> bool:
    from tegula.backends.cuda.targets import Target  # here, so that a program on the CPU never loads that back end

    return Target.named(device.target).has_fast_f64_mma


def engine_for(device: Device, problem: Problem) -> Engine:
    if not device.target.startswith("sm_"):
        return CPU
    if problem.element == F64 and _has_fast_f64_mma(device):
        return F64_MMA
    if problem.element.bits >= 32 and not problem.tf32:
        return PARTS if problem.in_parts else FMA
    if device.target != "sm_90a":
        return MMA
    return WGMMA if not problem.tf32 else TF32_EXCHANGED if problem.a.along_k > problem.b.along_k else TF32


def multiplied_size(engine: Engine, problem: Problem) -> int:
    """The bytes of an operand's element as the engine multiplies it. A CPU widens the narrow ones."""
    return max(problem.element.size, 4) if engine is CPU else problem.element.size


def ring_room(device: Device) -> int:
    """The bytes of shared memory that a ring may have."""
    return getattr(device, "shared_bytes", 227 << 10) - _EPILOGUE_BYTES


def _depth(engine: Engine, tile: Tile, problem: Problem) -> int:
    return tile.k * engine.element_size // multiplied_size(engine, problem)


def _blocks(tile: Tile, problem: Problem) -> int:
    down = sum(cdiv(m, tile.m * tile.cluster) for m in problem.ms) * tile.cluster
    return problem.batches * down * sum(cdiv(n, tile.n) for n in problem.ns)


def clocks(engine: Engine, tile: Tile, slices: int, problem: Problem, processors: int) -> float:
    size, depth = multiplied_size(engine, problem), _depth(engine, tile, problem)
    blocks, steps = _blocks(tile, problem) * slices, cdiv(cdiv(problem.k, depth), slices)
    busy = max(1, min(blocks, processors))
    bandwidth = min(engine.own_bandwidth, engine.shared_bandwidth * processors / busy)
    arithmetic = 2 * tile.m * tile.n * depth * size / engine.element_size / engine.operations
    arithmetic *= 1 + _FETCH_COLUMNS / tile.n
    loads = (tile.m + tile.n / tile.cluster) * depth * size * engine.expansion / bandwidth
    # Loads that are hidden still cost power, and a GPU that is short of power slows its clock.
    step = max(arithmetic, loads) + 0.1 * min(arithmetic, loads) if engine.hides_loads else arithmetic + loads
    stored = problem.result.size if slices == 1 else max(size, 4)
    ends = engine.tile_clocks * (1 + 0.3 * (tile.cluster - 1)) + tile.m * tile.n * stored / bandwidth
    total = cdiv(blocks, max(1, processors // tile.cluster) * tile.cluster) * (steps * step + ends)
    if slices > 1:
        partials = slices * problem.batches * sum(problem.ms) * sum(problem.ns) * stored
        total += engine.launch_clocks + 2 * partials / (engine.shared_bandwidth * processors)
    return total


def _slice_counts(blocks: int, steps: int, processors: int) -> Iterator[int]:
    """One, and those that just fill half a wave, one or two."""
    yield 1
    for filled in (processors // 2, processors, 2 * processors):
        if (slices := min(filled // max(blocks, 1), steps // 4)) > 1:
            yield cdiv(steps, cdiv(steps, slices))


def _keywords(engine: Engine, tile: Tile, problem: Problem, device: Device) -> dict[str, Any]:
    rows, depth = tile.m * tile.cluster, _depth(engine, tile, problem)
    keywords = {"BLOCK_M": rows, "BLOCK_N": tile.n, "BLOCK_K": depth, "GROUP_M": group_rows(rows)}
    if engine is CPU:
        return keywords
    stages = int(ring_room(device) / ((tile.m + tile.n) * depth * problem.element.size * engine.expansion))
    return keywords | {
        "num_warps": tile.warps,
        "num_stages": max(2, min(stages, 8 if engine.persistent else 3)),
        "num_ctas": tile.cluster,
        "persistent": engine.persistent,
    }


def _tiles(engine: Engine, problem: Problem, device: Device) -> Sequence[Tile]:
    if engine is not CPU:
        return engine.tiles
    widening = multiplied_size(engine, problem) // engine.element_size
    return [Tile(m, n, k * widening) for m, n, k in cpu.tiles_for(problem, device.target)]


def ranked(problem: Problem, device: Device, slices: int | None = None) -> list[Choice]:
    """The candidates, the most promising first. `slices` fixes their number."""
    engine, processors = engine_for(device, problem), device.processors
    if engine is WGMMA and not problem.scattered:
        return hopper.ranked(problem, processors, slices)
    timed = {}
    for tile in _tiles(engine, problem, device):
        if problem.scaled_steps and engine is not CPU and tile.m * tile.n > 2048 * tile.warps:
            continue  # its two sums would not fit in the registers
        steps = cdiv(problem.k, _depth(engine, tile, problem))
        for count in [slices] if slices else _slice_counts(_blocks(tile, problem), steps, processors):
            timed[tile, count] = clocks(engine, tile, count, problem, processors)
    order = sorted(timed, key=timed.__getitem__)
    return [Choice(_keywords(engine, tile, problem, device), count) for tile, count in order]
