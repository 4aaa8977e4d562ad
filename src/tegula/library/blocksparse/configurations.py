"""The candidates for a block-sparse product, ranked by the dense products' model of time.

A block has only BLOCK rows to reuse a dense tile on, so the cache's bandwidth is the limit, and the wider a program is,
the less it reads twice: a wide strip shares a sparse block, and a group of blocks shares a tile of their row.
"""

from typing import Any

import numpy as np

from tegula.driver.device import Device
from tegula.library.costs.configurations import (
    CPU,
    F64_MMA,
    FMA,
    MMA,
    Engine,
    Tile,
    clocks,
    engine_for,
    multiplied_size,
    ring_room,
)
from tegula.library.costs.problems import Choice, Problem
from tegula.runtime.arithmetic import cdiv

WGMMA_ROWS = 64
_WIDE = (FMA, F64_MMA)  # the engines for full float32 and for float64
_STRIPS, _GROUPS = (256, 128, 64), (1, 2, 3, 4, 5)
_BAND_BYTES = 8 << 20  # of the dense operand in a GPU's cache at once, beside the result that passes through it


def _most_sums(engine: Engine, problem: Problem) -> int:
    """The largest accumulator of one program."""
    return 128 * 128 * 4 // max(problem.element.size, 4) if engine in _WIDE else 128 * 256


def _depth(engine: Engine, problem: Problem) -> int:
    return 256 if engine is CPU else 16 if engine in _WIDE else 128 // problem.element.size


def _clocks(engine: Engine, rows: int, columns: int, depth: int, problem: Problem, device: Device) -> float:
    size = multiplied_size(engine, problem)
    return clocks(engine, Tile(rows, columns, depth * size // engine.element_size), 1, problem, device.processors)


def _options(engine: Engine, warps: int, stage_bytes: int, device: Device) -> dict[str, Any]:
    if engine is CPU:
        return {}
    room = ring_room(device)
    stages = max(2, min(room // stage_bytes, 6 if engine.persistent else 3))
    # Where several blocks fit on a multiprocessor, they hide each other's starts, and the GPU balances them itself.
    return {
        "num_warps": warps,
        "num_stages": stages,
        "persistent": engine.persistent and stages * stage_bytes > room / 2,
    }


def ranked_strips(block: int, problem: Problem, dense_depth: int, device: Device) -> list[Choice]:
    """For a sparse operand. The problem is the dense one whose K is the mean length of a line."""
    engine, size, timed = engine_for(device, problem), problem.element.size, []
    depth = min(block, _depth(engine, problem))
    for strip in (*_STRIPS, 16) if engine is CPU else _STRIPS:
        if (sums := block * strip) <= _most_sums(engine, problem):
            band = 1 if engine is CPU else max(_BAND_BYTES // max(strip * dense_depth * size, 1), 1)
            warps = 8 if 2 * sums > _most_sums(engine, problem) else 4
            keywords = {"STRIP": strip, "BLOCK_K": depth, "GROUP": band}
            keywords |= _options(engine, warps, (block + strip) * depth * size, device)
            timed.append((_clocks(engine, block, strip, depth, problem, device), Choice(keywords)))
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]


def ranked_groups(block: int, problem: Problem, lengths: np.ndarray, device: Device) -> list[Choice]:
    """For a sparse result, whose rows have `lengths` blocks. Larger groups read less, but more of them are short."""
    engine, size, timed = engine_for(device, problem), problem.element.size, []
    if engine.persistent and block < WGMMA_ROWS:
        engine = MMA
    depth = min(_depth(engine, problem), 1 << (max(problem.k, 16) - 1).bit_length())
    for group in _GROUPS[:1] if engine is CPU else _GROUPS:
        if group == 1 or group * block * block <= _most_sums(engine, problem):
            programs = int(cdiv(lengths, group).sum())
            warps = 8 if block == 128 or (engine in _WIDE and block == 64) else 2 if block == 16 else 4
            keywords = {"BLOCK_K": depth, "GROUP": group}
            keywords |= _options(engine, warps, (1 + group) * block * depth * size, device)
            stacked = problem._replace(ms=[programs * block], ns=[group * block])
            timed.append((_clocks(engine, block, group * block, depth, stacked, device), Choice(keywords)))
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]
