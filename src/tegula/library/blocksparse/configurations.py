"""The candidates for a block-sparse product, ranked by the dense products' model of time.

A block has only BLOCK rows to reuse a dense tile on, so the cache's bandwidth is the limit, and the wider a program is,
the less it reads twice: a wide strip shares a sparse block, and a group of blocks shares a tile of their row.
"""

import math

import numpy as np

from tegula.driver.device import Device
from tegula.library.costs.engines import (
    CPU,
    F64_MMA,
    FMA,
    Engine,
    engine_for,
    processors_for,
    ring_room,
    with_width,
)
from tegula.library.costs.model import Tile, clocks, programs
from tegula.library.costs.problems import Choice, Problem
from tegula.runtime.arithmetic import cdiv

WGMMA_ROWS = 64
_WIDE = (FMA, F64_MMA)  # the engines for full float32 and for float64
_STRIPS = 256, 128, 64
_WIDTHS = 64, 128, 256  # of a group of blocks
_ENOUGH_STAGES = 4
_STEP_CLOCKS = 120  # that TMA takes for the loads of a step, however small, and whichever block asks
_BESIDE_A_RING = 2048  # bytes of shared memory
_BAND_BYTES = 4 << 20  # of the dense operand in a GPU's cache at once, beside the result that passes through it


def _most_sums(engine: Engine, problem: Problem) -> int:
    """The largest accumulator of one program."""
    return 128 * 128 * 4 // max(problem.element.size, 4) if engine in _WIDE else 128 * 256


def _depth(engine: Engine, problem: Problem) -> int:
    return 256 if engine is CPU else 16 if engine in _WIDE else 128 // problem.element.size


def _timed(
    keywords: dict[str, int], tile: Tile, engine: Engine, problem: Problem, device: Device
) -> tuple[float, Choice]:
    """The model's time, and the keywords with the launch's options."""
    processors = processors_for(engine, device, problem)
    tile = with_width(tile, engine)
    if engine is CPU:
        return clocks(tile, 1, problem, processors), Choice(keywords)
    stage_bytes = (tile.m + tile.n) * tile.k * problem.element.size
    stages = max(2, min(ring_room(processors) // stage_bytes, 6 if engine.has_producer else 3))
    persistent = engine.has_producer
    # Where several blocks fit on a multiprocessor, they hide each other's starts, and the GPU balances them itself.
    for blocks in 2, 3:
        fitting = (processors.shared_bytes // blocks - _BESIDE_A_RING) // stage_bytes
        if engine.has_producer and fitting >= _ENOUGH_STAGES:
            stages = min(stages, fitting)
            persistent = problem.k <= 2 * tile.k  # such programs are little more than their starts
    options = {"num_warps": tile.warps, "num_stages": stages, "persistent": persistent}
    time = clocks(tile._replace(stages=stages), 1, problem, processors)
    if engine.has_producer:
        steps = math.prod(programs(tile, problem)) * problem.batches * cdiv(problem.k, tile.k)
        time = max(time, processors.rates.launch + _STEP_CLOCKS * steps / processors.number)
    return time, Choice(keywords | options)


def _in_order(timed: list[tuple[float, Choice]]) -> list[Choice]:
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]


def ranked_strips(block: int, problem: Problem, dense_depth: int, device: Device) -> list[Choice]:
    """For a sparse operand. The problem is the dense one whose K is the mean length of a line."""
    engine = engine_for(device, problem)
    depth = min(block, _depth(engine, problem))
    timed = []
    for strip in (*_STRIPS, 16) if engine is CPU else _STRIPS:
        if block * strip <= _most_sums(engine, problem):
            band = 1 if engine is CPU else max(_BAND_BYTES // max(strip * dense_depth * problem.element.size, 1), 1)
            warps = 8 if 2 * block * strip > _most_sums(engine, problem) else 4
            keywords = {"STRIP": strip, "BLOCK_K": depth, "GROUP": band}
            timed.append(_timed(keywords, Tile(block, strip, depth, warps), engine, problem, device))
    return _in_order(timed)


def ranked_groups(block: int, problem: Problem, lengths: np.ndarray, device: Device) -> list[Choice]:
    """For a sparse result, whose rows have `lengths` blocks. Larger groups read less, but more of them are short."""
    engine = engine_for(device, problem)
    depth = min(_depth(engine, problem), 1 << (max(problem.k, 16) - 1).bit_length())
    warps = 8 if block == 128 or (engine in _WIDE and block == 64) else 4
    timed = []
    for group in [1] if engine is CPU else [width // block for width in _WIDTHS if width >= block]:
        if group == 1 or group * block * block <= _most_sums(engine, problem):
            programs = int(cdiv(lengths, group).sum())
            # Programs read the same rows and columns again and again, as windows do.
            stacked = problem._replace(ms=[programs * block], ns=[group * block], windowed=True)
            keywords = {"BLOCK_K": depth, "GROUP": group}
            timed.append(_timed(keywords, Tile(block, group * block, depth, warps), engine, stacked, device))
    return _in_order(timed)
