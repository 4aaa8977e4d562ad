"""The ways in which devices multiply, each with its peak rate from the data sheet and its candidate tiles.

`wgmma` wants one side of a block's tile in multiples of 64, and the other in any multiple of 8. So its tiles come in
fine steps, and one of them nearly always fills the last wave. The other engines have about ten.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tegula.driver.device import Device
from tegula.ir.types import F64, Scalar
from tegula.library.costs.model import CPU_RATES, GPU_RATES, ODD_RATES, Processors, Rates, Tile, programs
from tegula.library.costs.problems import Problem
from tegula.runtime.arithmetic import cdiv

_EPILOGUE_BYTES = 35 << 10  # of shared memory, to stage the result and hold the barriers
_MOST_SHARED_BYTES = 227 << 10


class Engine(NamedTuple):
    name: str
    multiply_adds: float  # in a clock, on one processor
    size: int  # of an element, in bytes. Other types keep the bytes of a step and of a clock's work
    tiles: tuple[Tile, ...]  # `stages` is the most that each gets
    fills: tuple[float, ...]  # the blocks for each processor that slices of K may aim at
    has_producer: bool = False  # then the tensor cores fetch their own operands, and blocks may be persistent
    rates: Rates = GPU_RATES


def _tiles(*shapes: tuple[int, ...], stages: int = 3) -> tuple[Tile, ...]:
    """From each block's sides and warps, and the blocks of a cluster along M."""
    return tuple(Tile(m, n, k, warps, stages, *down) for m, n, k, warps, *down in shapes)


_TINY = Tile(16, 16, 16, warps=1, stages=2)
_FMA_TILES = _tiles(
    (128, 128, 16, 8), (128, 64, 16, 4), (64, 64, 16, 4), (96, 32, 32, 4), (32, 64, 32, 4), (32, 32, 32, 2),
    (128, 16, 32, 4), (16, 128, 32, 4), (16, 64, 32, 2), (8, 128, 32, 4), (4, 128, 32, 4),
)  # fmt: skip
# A warp's share of 64x32 or 32x32 takes 128 or 64 registers.
_F64_TILES = _tiles(
    (128, 128, 32, 8), (96, 128, 32, 8), (64, 64, 16, 4), (64, 32, 16, 2), (32, 32, 32, 2), (16, 64, 32, 4),
    (64, 16, 32, 4),
)  # fmt: skip
_MMA_TILES = _tiles((128, 256, 32, 8), (128, 128, 32, 4), (64, 128, 32, 4), (64, 64, 32, 4), (16, 64, 64, 4))
# These leave registers for threads that store the result themselves.
_SCATTERED_TILES = _tiles(
    *((128, n, 64, 8, blocks) for n in (256, 192, 128) for blocks in (2, 1)),
    (128, 64, 64, 8), (64, 128, 64, 4), (64, 64, 64, 4), stages=8,
)  # fmt: skip
# A thread has few loads in each of these, since every load takes an instruction and the registers of an address.
_ODD_BLOCKS = (
    (16, 16, 1), (32, 16, 4), (32, 32, 4), (16, 64, 4), (64, 16, 4), (64, 32, 4), (64, 64, 4), (64, 64, 8),
    (128, 128, 8),
)  # fmt: skip
_ODD_TILES = _tiles(
    *((m, n, k, warps) for m, n, warps in _ODD_BLOCKS for k in (16, 32, 64)),
    (16, 128, 64, 8), (128, 64, 32, 8), stages=4,
)  # fmt: skip
# Three sums take three times the registers.
_PARTS_TILES = _tiles((128, 128, 32, 8, 2), (128, 128, 32, 8), (128, 64, 32, 8), (64, 64, 32, 4), stages=8)

CPU = Engine("cpu", 31, 4, (), fills=())  # its tiles follow the problem
FMA = Engine("fma", 128, 4, (*_FMA_TILES, _TINY), fills=(1, 2, 4, 8))
F64_MMA = Engine("f64 mma", 128, 8, (*_F64_TILES, _TINY), fills=(1, 2, 4, 8))
MMA = Engine("mma", 1024, 2, (*_MMA_TILES, _TINY), fills=(1, 2, 4))
BY_THREADS = Engine("by threads", 1024, 2, _ODD_TILES, fills=(1, 2, 4), rates=ODD_RATES)
WGMMA = Engine("wgmma", 2048, 2, _SCATTERED_TILES, fills=(1,), has_producer=True)
PARTS = Engine("parts", 2048 / 3, 4, _PARTS_TILES, fills=(1,), has_producer=True)  # three products of two float16 parts

# For `wgmma` whose result TMA stores: a block's columns, its warps, and the rows that it may have.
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
_NARROWEST = 96  # columns of a narrow sum. Under that, shared memory cannot keep up with the tensor cores
_WIDEST = 256  # columns of an instruction
_MOST_STAGES = 12
_MOST_FOR_LATE_STORES = 128 * 288  # elements. A larger sum leaves no registers in which a store could wait
_MOST_FOR_OWN_STORES = {1: 32 * 32, 4: 192 * 64, 8: 192 * 128}  # by warps. More would spill
# Where K is too short to fill a deep ring, several of these share a multiprocessor and hide each other's starts.
_SHALLOW_TILES = _TINY, Tile(32, 32, 32, 1, 2), Tile(64, 64, 32, 4, 2), Tile(64, 64, 64, 4, 3), Tile(128, 64, 64, 4, 3)
_NARROW_TILE = Tile(64, 16, 32, 4, 3)
_SHORT_K_BYTES = 1024
_MANY_PIXELS = 1024
_MOST_EXCHANGED = 64 * 64  # elements of a sum. Larger tiles gain more from sharing their loads


def engine_for(device: Device, problem: Problem) -> Engine:
    if not device.target.startswith("sm_"):
        return CPU
    from tegula.backends.cuda.targets import Target  # here, so that a program on the CPU never loads that back end

    target = Target.named(device.target)
    if problem.element == F64 and target.has_fast_f64_mma:
        return F64_MMA
    if problem.element.bits >= 32 and not problem.tf32:
        return PARTS if problem.in_parts else FMA
    if problem.odd_operands:
        return BY_THREADS
    return WGMMA if target.has_wgmma else MMA


def processors_for(engine: Engine, device: Device, problem: Problem) -> Processors:
    if engine is CPU:
        size = max(problem.element.size, engine.size)  # it widens the narrow types
        return Processors(device.processors, CPU_RATES, engine.multiply_adds * engine.size / size, size)
    size = problem.element.size
    rates = engine.rates._replace(busy_warps=0) if engine.has_producer else engine.rates
    shared_bytes = getattr(device, "shared_bytes", _MOST_SHARED_BYTES)
    return Processors(device.processors, rates, engine.multiply_adds * engine.size / size, size, shared_bytes)


def ring_room(processors: Processors) -> int:
    """The bytes of shared memory that a ring may have."""
    return processors.shared_bytes - _EPILOGUE_BYTES


def with_width(tile: Tile, engine: Engine) -> Tile:
    """A CPU and `wgmma` use an element of A for a whole row. Otherwise each warp fetches for its part of the tile."""
    if engine is CPU or engine.has_producer:
        return tile._replace(width=tile.n)
    return tile._replace(width=round(tile.m * tile.n / (tile.m + tile.n) / math.sqrt(tile.warps)) or 1)


def _for_type(tiles: Sequence[Tile], engine: Engine, processors: Processors) -> Iterator[Tile]:
    """With the depth for another size of element, and the stages that fit."""
    for tile in tiles:
        depth = tile.k * engine.size // processors.operand_size
        if tile is _TINY:  # no instruction is shallower
            depth = max(depth, tile.k)
        stages = ring_room(processors) // ((tile.m + tile.n) * depth * processors.operand_size)
        yield with_width(tile._replace(k=depth, stages=max(min(stages, tile.stages), 2)), engine)


@cache
def fine_tiles(element: Scalar, a_along_k: bool, b_along_k: bool, has_two_sums: bool = False) -> tuple[Tile, ...]:
    """Those of the families, alone and in clusters, that the compiler gives `wgmma` with its operands as they lie."""
    from tegula.backends.cuda.mma.warpgroups import Factors, narrow_columns

    tiles = []
    for (n, warps, heights), (down, across) in itertools.product(_FAMILIES, _CLUSTERS):
        factors = Factors(element, not a_along_k, not b_along_k, warps)
        blocks = down * across
        for m in heights:
            # The compiler decides how a cluster divides the program's tile. Each block multicasts whole groups of rows.
            axis = factors.cluster_axes((m * down, n * across), blocks)[0]
            divides = blocks == 1 or (axis == (-2 if down > 1 else -1) and m % (8 * across) == 0)
            if not (divides and (arrangement := factors.arrange((m, n)))):
                continue
            # Across K, TMA would fetch the rows of such a height in pieces of 32 bytes.
            if not a_along_k and m > 16 and m % 32:
                continue
            # Only the first operand of 32 bits can be gathered across K. The second would be turned in every step.
            if element.size == 4 and a_along_k and not b_along_k and not arrangement.exchanged:
                continue
            width = arrangement.columns // cdiv(arrangement.columns, _WIDEST)
            narrow_width = narrow_columns(arrangement.columns, m * n, warps)
            if has_two_sums and narrow_width < min(arrangement.columns, _NARROWEST):
                continue
            room = _MOST_SHARED_BYTES - 1024 - max(warps, 8) * 2048  # beside the barriers and the result's staging
            for depth in (128, 256) if max(m, n) <= 64 else (128,):
                stages = min(room // ((m + n) * depth), _MOST_STAGES)
                tiles.append(Tile(m, n, depth // element.size, warps, stages, down, across, width))
    return tuple(tiles)


def _suits(tile: Tile, problem: Problem, engine: Engine, processors: Processors) -> bool:
    if problem.scaled_steps and tile.m * tile.n > 2048 * tile.warps:
        return False  # its two sums would not fit in the registers
    if engine is not WGMMA:  # over many pixels, tiny tiles would spend their time on finding the windows
        return not (problem.windowed and tile.warps == 1 and max(problem.ms) >= _MANY_PIXELS)
    if problem.odd_result and tile.m * tile.n > _MOST_FOR_OWN_STORES.get(tile.warps, 0):
        return False
    if problem.scattered:  # narrow windows arrive more slowly than their bytes would say
        return not problem.windowed or tile.n >= 128 or max(problem.ns) <= 128
    # How many clusters of four a GPU holds differs from chip to chip. Over several waves they lost up to 10% by that.
    if tile.m * tile.n > _MOST_FOR_LATE_STORES or tile.down * tile.across > 2:
        blocks = math.prod(programs(tile, problem)) * problem.batches * tile.down * tile.across
        if blocks > processors.number:
            return False
    if problem.scaled_steps and 128 % (tile.n * tile.across):
        return False  # one of b's usual scales should serve a whole tile
    if problem.ragged:  # clusters and finer widths were 4% to 20% slower on uneven groups
        return tile.down * tile.across == 1 and tile.m <= 128 and 256 % tile.n == 0
    return not problem.windowed or tile.down == 1  # sharing a filter saves less than it costs


def _sharing_k(tiles: Sequence[Tile], problem: Problem, most_blocks: int) -> Iterator[Tile]:
    """The lone tiles that would leave processors idle, in clusters along K."""
    for tile in tiles:
        if tile.blocks > 1 or tile.m * tile.n > _MOST_EXCHANGED:
            continue
        count = cdiv(problem.ms[0], tile.m) * cdiv(problem.ns[0], tile.n) * problem.batches
        for deep in 2, 4, 8:
            divides = tile.m % (8 * deep) == 0 or tile.n % (8 * deep) == 0  # each block finishes whole groups of 8
            if divides and count * deep <= most_blocks and tile.k * deep * 2 <= problem.k:
                yield tile._replace(deep=deep)


def tiles_for(engine: Engine, device: Device, problem: Problem) -> list[Tile]:
    processors = processors_for(engine, device, problem)
    if engine is not WGMMA or problem.scattered:
        tiles = list(_for_type(engine.tiles, engine, processors))
    else:
        tiles = list(fine_tiles(problem.element, problem.a.along_k, problem.b.along_k, problem.has_two_sums))
        is_plain = problem.element.size > 1 and not (problem.windowed or problem.ragged or problem.scaled_steps)
        if is_plain and problem.k * problem.element.size <= _SHORT_K_BYTES:
            # One warp suits tiny matrices. Down a tall one, it keeps too few of TMA's loads in flight.
            fewest_warps = 1 if problem.batches > 1 else 4
            shallow = [tile for tile in _SHALLOW_TILES if tile.warps >= fewest_warps]
            if max(problem.ns, default=0) <= _NARROW_TILE.n:
                shallow.append(_NARROW_TILE)
            tiles += _for_type(shallow, engine, processors)
    tiles = [tile for tile in tiles if _suits(tile, problem, engine, processors)]
    if problem.may_share_k and device.target == "sm_90a":
        # Over several waves, slices were faster. Blocks with a producer take a multiprocessor each.
        tiles += list(_sharing_k(tiles, problem, processors.number * (1 if engine.has_producer else 2)))
    return tiles
