"""A product's tiles and slices of K in the order of their modelled times, as the keywords of a launch."""

from typing import Any

import numpy as np

from tegula.driver.device import Device
from tegula.library.costs import cpu
from tegula.library.costs.engines import CPU, Engine, engine_for, processors_for, tiles_for
from tegula.library.costs.model import Processors, Tile, clocks, occupancy, places, programs
from tegula.library.costs.problems import Choice, Problem
from tegula.runtime.arithmetic import cdiv

_RANKED = 16
_FEWEST_STEPS = 4  # of a slice
_SMALL_TILE = 8192  # elements


def group_rows(rows: int) -> int:
    """The rows of tiles in a group, which makes a wave of large tiles about square."""
    return min(max(2048 // rows, 1), 16)


def _with_slices(tiles: Any, engine: Engine, problem: Problem, processors: Processors) -> Any:
    """Rows of a tile and its number of slices: one, and as many as just fill the processors."""
    tile = Tile(*tiles.T)
    high, wide = programs(tile, problem)
    steps = np.maximum(cdiv(problem.k, tile.k), 1)
    # Small slices wait for memory, whether or not a cluster shares their loads.
    may_slice = (tile.blocks == 1) | (tile.m * tile.n > _SMALL_TILE)
    rows = [np.column_stack([tiles, np.ones_like(steps)])]
    earlier = 1
    for fill in engine.fills:
        wanted = (fill * places(tile, processors)).astype(int) // np.maximum(high * wide * problem.batches, 1)
        counts = np.clip(wanted, 1, np.maximum(steps // _FEWEST_STEPS, 1))
        counts = cdiv(steps, cdiv(steps, counts))  # so that none is left empty
        rows.append(np.column_stack([tiles, counts])[may_slice & (counts > earlier)])
        earlier = counts
    return np.vstack(rows)


def _choice(tile: Tile, slices: int, engine: Engine, problem: Problem, is_lone: bool, is_one_wave: bool) -> Choice:
    rows = tile.m * tile.down
    keywords = {"BLOCK_M": rows, "BLOCK_N": tile.n * tile.across, "BLOCK_K": tile.k, "GROUP_M": group_rows(rows)}
    # One wave has no next program to hide a store in. Slices gain from letting the kernel that adds them get ready.
    has_more = not is_one_wave or slices > 1 or problem.ragged or problem.scattered
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "num_ctas": tile.blocks}
    if tile.deep > 1:
        return Choice(keywords | options | {"SHARES_K": True, "persistent": False}, slices)
    return Choice(keywords | options | {"persistent": engine.has_producer and is_lone and has_more}, slices)


def _timed(engine: Engine, problem: Problem, device: Device, slices: int | None) -> tuple[Any, Any]:
    """Rows of a tile and its number of slices, and their clocks."""
    processors = processors_for(engine, device, problem)
    tiles = np.array(tiles_for(engine, device, problem))
    if slices:
        rows = np.column_stack([tiles, np.full(len(tiles), slices)])
    else:
        rows = _with_slices(tiles, engine, problem, processors)
    return rows, clocks(Tile(*rows.T[:-1]), rows.T[-1], problem, processors)


def least_clocks(problem: Problem, device: Device) -> float:
    """On a GPU, in the best tile and without the launch."""
    engine = engine_for(device, problem)
    return float(_timed(engine, problem, device, None)[1].min() - engine.rates.launch)


def ranked(problem: Problem, device: Device, slices: int | None = None, most: int = _RANKED) -> list[Choice]:
    """The most promising first. `slices` fixes their number."""
    engine = engine_for(device, problem)
    if engine is CPU:
        choices = cpu.ranked(problem, device, slices)[:most]
        return [Choice(tile | {"GROUP_M": group_rows(tile["BLOCK_M"])}, count) for tile, count in choices]
    processors = processors_for(engine, device, problem)
    rows, times = _timed(engine, problem, device, slices)
    rows = rows[np.argsort(times, kind="stable")[:most]]

    best = Tile(*rows.T[:-1])
    high, wide = programs(best, problem)
    are_lone = occupancy(best, problem, processors) == 1
    are_one_wave = high * wide * problem.batches <= places(best, processors)
    return [
        _choice(Tile(*row[:-1]), row[-1], engine, problem, is_lone, is_one_wave)
        for row, is_lone, is_one_wave in zip(rows.tolist(), are_lone.tolist(), are_one_wave.tolist(), strict=True)
    ]
