"""Plans the launches that cut a float32 operand into parts."""

import math

from tegula.ir.types import F16, F32
from tegula.library.parts import kernels
from tegula.library.planning.copies import launch_by_tiles, padded
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

# The tiles for lines that are contiguous, and for lines that lie side by side.
_MEASURED_TILES = (4, 1024), (32, 128)
_CUT_TILES = (8, 256), (128, 32)
_PROGRAMS_PER_PROCESSOR = 8  # that keep memory busy
_MOST_SHARES = 32


def in_parts(plan: Plan, source: Operand) -> tuple[Operand, Operand]:
    """For a stack of matrices whose rows are the lines. Both results have a new first axis of 2.

    One has the high and the low parts, lying as the source does and padded like a repacked operand. The other has the
    lines' units and floors, each as a column.
    """
    *batch, count, length = source.shape
    rows, columns = _MEASURED_TILES[source.by_columns]
    programs = cdiv(count, rows) * math.prod(batch)
    shares = min(cdiv(_PROGRAMS_PER_PROCESSOR * plan.processors, programs), cdiv(length, columns), _MOST_SHARES)
    extremes = plan.allocate(f"the extremes of {source.name}", (3, *batch, shares, count), F32).transposed()
    grid = cdiv(count, rows) * shares, math.prod(batch)
    tile_keywords = {"ROWS": rows, "COLUMNS": columns}
    plan.launch(kernels.measure_lines, grid, (source, extremes), source.layout, extremes.layout, **tile_keywords)

    stored = source.transposed() if source.by_columns else source
    parts = padded(plan, f"the parts of {source.name}", (2, *stored.shape), F16)
    parts = parts.transposed() if source.by_columns else parts
    lines = plan.allocate(f"the lines of {source.name}", (2, *batch, count, 1), F32)
    arrays = source, extremes, parts, lines
    layouts = [each.layout for each in arrays]
    tile = _CUT_TILES[source.by_columns]
    width = 1 << (shares - 1).bit_length()
    launch_by_tiles(plan, kernels.cut_into_parts, parts.shape[1:], tile, arrays, *layouts, SHARES=width)
    return parts, lines
