"""Scans, one factor of the axis at a time: in registers, by shuffles, and through shared memory.

Going outwards, each level finds the total of each block, and what comes before each part within its block. Coming
back, each part takes in what comes before its whole block. So only the innermost steps touch every element.
"""

from collections.abc import Sequence

from tegula.backends.cuda.emit.control_flow import EmitRegion
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.reduce.combiners import CombinerLambda
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.indices import placed
from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.backends.cuda.layout.reductions import apart
from tegula.ir.nodes import Op


def emit_scan(tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
    layout = tiles.layout_of(op.results[0])
    combiner = CombinerLambda(tiles, op, emit_region)
    sources = [in_registers(tiles, source, op.results[0]) for source in op.operands]
    # Copies that cross threads are remembered, so none is made of the results, which go on changing.
    results = [tiles.allocate(value, layout) for value in op.results]
    for result, source in zip(results, op.operands, strict=True):
        tiles.assign(result, source)
    factors = apart(layout.axes[op["axis"]])
    if not factors:
        return
    *outer, innermost = factors
    before, totals = _level(combiner, sources, innermost, outer)
    _take_in(combiner, results, before, 1, innermost.size)
    if outer:
        _take_in(combiner, results, _all_before(combiner, totals, outer), innermost.size, layout.extents[op["axis"]])


def _take_in(
    combiner: CombinerLambda, results: list[Registers], before: list[Registers], weight: int, size: int
) -> None:
    """Puts in front of each element what comes before its part, unless that is the first of `size` parts."""
    layout = results[0].layout
    with combiner.tiles.each(layout.registers) as register:
        point = layout.point(register)
        part = point[combiner.axis] // weight
        earlier = [each.at(placed(point, combiner.axis, part)) for each in before]
        mine = [result[register] for result in results]
        combiner.combine(mine, earlier, mine, f"if ({part % size} > 0) ")


def _all_before(combiner: CombinerLambda, parts: list[Registers], factors: Sequence[Factor]) -> list[Registers]:
    """For each part but the first, the combination of all earlier ones."""
    if lanes := _dealt_to_lanes(parts[0].layout, combiner.axis, factors):
        dealt = _moved(combiner, parts, lanes)
        return _moved(combiner, _all_before(combiner, dealt, lanes.axes[combiner.axis]), parts[0].layout)
    *outer, factor = factors
    before, totals = _level(combiner, parts, factor, outer)
    if not outer:
        return before
    before_block = _all_before(combiner, totals, outer)
    layout = before[0].layout
    with combiner.tiles.each(layout.registers) as register:
        point = layout.point(register)
        block, within = divmod(point[combiner.axis], factor.size)
        earlier = [each.at(placed(point, combiner.axis, block)) for each in before_block]
        mine = [each[register] for each in before]
        with combiner.tiles.only_if(f"{block} > 0"):
            combiner.tiles.line(f"if ({within} == 0) {_assigned(mine, earlier)};")
            combiner.combine(mine, earlier, mine, "else ")
    return before


def _dealt_to_lanes(layout: Layout, axis: int, factors: Sequence[Factor]) -> Layout | None:
    """A layout with a lane for each part, where a thread would otherwise go through the totals of many warps."""
    count = layout.extents[axis]
    others = layout.with_axis(axis)
    has_free_lanes = not any(0 < factor.stride < WARP for _, _, factor in others.factors())
    if factors[-1].stride >= WARP and count in (WARP // 2, WARP) and has_free_lanes:
        return layout.with_axis(axis, [Factor(count, 1)])
    return None


def _moved(combiner: CombinerLambda, sources: list[Registers], layout: Layout) -> list[Registers]:
    tiles = combiner.tiles
    copies = combiner.declare("total", layout)
    with tiles.each(layout.registers) as register:
        for copy, source in zip(copies, sources, strict=True):
            tiles.line(f"{copy[register]} = {tiles.read_from(source, layout.point(register))};")
    return copies


def _assigned(targets: Sequence[str], values: Sequence[str]) -> str:
    return ", ".join(f"{target} = {value}" for target, value in zip(targets, values, strict=True))


def _level(
    combiner: CombinerLambda, parts: list[Registers], factor: Factor, outer: Sequence[Factor]
) -> tuple[list[Registers], list[Registers]]:
    """What comes before each part within its block, and each block's total if there are several blocks."""
    before = combiner.declare("before", parts[0].layout)
    coarser = parts[0].layout.with_axis(combiner.axis, outer)
    if 0 < factor.stride < WARP:
        totals = combiner.declare("total", coarser) if outer else []
        _across_lanes(combiner, parts, before, totals, factor)
        return before, totals
    return before, _in_turn(combiner, parts, before, factor, coarser)


def _in_turn(
    combiner: CombinerLambda, parts: list[Registers], before: list[Registers], factor: Factor, coarser: Layout
) -> list[Registers]:
    tiles = combiner.tiles
    totals = combiner.declare("total", coarser)
    with tiles.each(coarser.registers) as register, tiles.each(factor.size) as step:
        block = coarser.point(register)
        point = placed(block, combiner.axis, block[combiner.axis] * factor.size + step)
        running = [total[register] for total in totals]
        values = combiner.bind([tiles.read_from(part, point) for part in parts])
        is_mine = f" && {step} == {coarser.thread // factor.stride % factor.size}" if factor.stride else ""
        tiles.line(f"if ({step} > 0{is_mine}) {_assigned([each.at(point) for each in before], running)};")
        combiner.accumulate(running, values, step)
    return totals


def _across_lanes(
    combiner: CombinerLambda, parts: list[Registers], before: list[Registers], totals: list[Registers], factor: Factor
) -> None:
    tiles = combiner.tiles
    size, stride = factor
    layout = parts[0].layout
    position = layout.thread // stride % size
    with tiles.each(layout.registers) as register:
        running = combiner.bind([part[register] for part in parts])
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            earlier = combiner.bind([f"shuffle({each}, (thread - {distance * stride}) & 31)" for each in running])
            combiner.combine(running, earlier, running, f"if ({position} >= {distance}) ")
        for each, previous in zip(running, before, strict=True):
            tiles.line(f"{previous[register]} = shuffle({each}, (thread - {stride}) & 31);")
        for each, total in zip(running, totals, strict=False):
            tiles.line(f"{total[register]} = shuffle({each}, thread % 32 | {(size - 1) * stride});")
