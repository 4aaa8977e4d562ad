"""Scans, one factor of the axis at a time: in registers, by shuffles, and through shared memory."""

from tegula.backends.cuda.emit.combiners import Combiner, EmitRegion
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.indices import Point, placed
from tegula.backends.cuda.layouts import WARP, Factor, Layout
from tegula.backends.cuda.reductions import apart
from tegula.ir.nodes import Op


def emit_scan(tiles: Tiles, op: Op, emit_region: EmitRegion) -> None:
    """From the innermost factor outwards, each block's elements take in the total of the blocks before theirs."""
    layout, axis = tiles.layout_of(op.results[0]), op["axis"]
    combiner, factors, weight = Combiner(tiles, op, emit_region), apart(layout.axes[axis]), 1
    # Copies that cross threads are remembered, so none is made of the results, which go on changing.
    totals = [in_registers(tiles, source, op.results[0]) for source in op.operands]
    results = [tiles.allocate(value, layout) for value in op.results]
    for result, source in zip(results, op.operands, strict=True):
        tiles.assign(result, source)
    while factors:
        factor = factors.pop()
        scan = _scan_lanes if 0 < factor.stride < WARP else _scan_in_turn
        before = combiner.declare("before", totals[0].layout)
        totals = scan(combiner, totals, before, factor, layout.with_axis(axis, factors))
        with tiles.each(layout.registers) as register:
            point = layout.point(register)
            block, mine = placed(point, axis, point[axis] // weight), [result[register] for result in results]
            combiner.combine(mine, [each.at(block) for each in before], mine, f"if ({block[axis] % factor.size} > 0) ")
        weight *= factor.size


def _scan_in_turn(
    combiner: Combiner, parts: list[Registers], before: list[Registers], factor: Factor, coarser: Layout
) -> list[Registers]:
    tiles, axis, totals = combiner.tiles, combiner.axis, combiner.declare("total", coarser)
    with tiles.each(coarser.registers) as register, tiles.each(factor.size) as step:
        point: Point = coarser.point(register)
        point, running = placed(point, axis, point[axis] * factor.size + step), [total[register] for total in totals]
        values = combiner.bind([tiles.read_from(part, point) for part in parts])
        mine = f" && {step} == {coarser.thread // factor.stride % factor.size}" if factor.stride else ""
        tiles.line(
            f"if ({step} > 0{mine}) {', '.join(map('{} = {}'.format, (each.at(point) for each in before), running))};"
        )
        combiner.accumulate(running, values, step)
    return totals


def _scan_lanes(
    combiner: Combiner, parts: list[Registers], before: list[Registers], factor: Factor, coarser: Layout
) -> list[Registers]:
    tiles, totals, (size, stride) = combiner.tiles, combiner.declare("total", coarser), factor
    position = coarser.thread // stride % size
    with tiles.each(coarser.registers) as register:
        running = combiner.bind([part[register] for part in parts])
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            earlier = combiner.bind([f"shuffle({each}, (thread - {distance * stride}) & 31)" for each in running])
            combiner.combine(running, earlier, running, f"if ({position} >= {distance}) ")
        for each, previous, total in zip(running, before, totals, strict=True):
            tiles.line(f"{previous[register]} = shuffle({each}, (thread - {stride}) & 31);")
            tiles.line(f"{total[register]} = shuffle({each}, thread % 32 | {(size - 1) * stride});")
    return totals
