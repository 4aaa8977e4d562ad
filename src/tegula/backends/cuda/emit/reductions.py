"""Reductions and scans, one factor of the axis at a time: in registers, by shuffles, and through shared memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.shared_access import Reader
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.indices import ZERO, Index, Point, placed
from tegula.backends.cuda.layouts import WARP, Factor, Layout
from tegula.ir.nodes import Op, Region
from tegula.ir.types import I1, Element, Type

EmitRegion = Callable[[Region], None]


def _apart(factors: Sequence[Factor]) -> list[Factor]:
    """The same factors, none of which spans both lanes and warps."""
    result = []
    for size, stride in factors:
        lanes = WARP // stride if 0 < stride < WARP < size * stride else 1
        result += [Factor(size // lanes, WARP), Factor(lanes, stride)] if lanes > 1 else [Factor(size, stride)]
    return result


class _Combiner:
    """The op's region as a C++ lambda, and tiles of partial results, one for each operand."""

    def __init__(self, tiles: Tiles, op: Op, emit_region: EmitRegion, padded: bool = False) -> None:
        self.tiles, self.op, self.axis = tiles, op, op["axis"]
        # A last operand says whether a partial result holds anything yet, since the region has no neutral element.
        self.elements: list[Element] = [value.element for value in op.operands] + [I1] * padded
        self.name, region, count = tiles.source.name("combine"), op.regions[0], len(op.operands)
        outs, lefts, rights = ([tiles.source.name(stem) for _ in self.elements] for stem in ("out", "left", "right"))
        for value, name in zip(region.arguments, lefts[:count] + rights[:count], strict=True):
            tiles.name_scalar(value, name)
        groups = ((outs, "&"), (lefts, ""), (rights, ""))
        listed = ", ".join(
            f"{c_type(e)}{mark} {n}" for names, mark in groups for e, n in zip(self.elements, names, strict=True)
        )
        with tiles.block(f"const auto {self.name} = [&]({listed})", "};"):
            emit_region(region)
            for at, value in enumerate(region.results):
                both = tiles.read(value)
                chosen = f"!{lefts[-1]} ? {rights[at]} : !{rights[-1]} ? {lefts[at]} : ({both})" if padded else both
                tiles.line(f"{outs[at]} = {chosen};")
            if padded:
                tiles.line(f"{outs[-1]} = {lefts[-1]} || {rights[-1]};")

    def combine(self, outs: Sequence[str], lefts: Sequence[str], rights: Sequence[str], condition: str = "") -> None:
        self.tiles.line(f"{condition}{self.name}({', '.join([*outs, *lefts, *rights])});")

    def declare(self, hint: str, layout: Layout) -> list[Registers]:
        shape = list(self.op.operands[0].shape)
        shape[self.axis] = layout.extents[self.axis]
        return [self.tiles.declare(hint, Type(element, tuple(shape)), layout) for element in self.elements]

    def bind(self, expressions: Sequence[str]) -> list[str]:
        names = [self.tiles.source.name("other") for _ in expressions]
        for name, element, expression in zip(names, self.elements, expressions, strict=True):
            self.tiles.line(f"{c_type(element)} {name} = {expression};")
        return names

    def accumulate(self, totals: Sequence[str], values: Sequence[str], step: Index) -> None:
        self.tiles.line(f"if ({step} == 0) {', '.join(map('{} = {}'.format, totals, values))};")
        self.combine(totals, totals, values, "else ")

    def across_lanes(self, totals: Sequence[Registers], factor: Factor) -> None:
        tiles = self.tiles
        with tiles.each(factor.size.bit_length() - 1) as bit, tiles.each(totals[0].layout.registers) as register:
            mine, distance = [total[register] for total in totals], f"{factor.stride} << {bit}"
            others = self.bind([f"shuffle_xor({each}, {distance})" for each in mine])
            # Both lanes must get the same bits, which one commutative op gives whichever comes first.
            if [inner.name for inner in self.op.regions[0].ops] not in (["add"], ["mul"], ["min"], ["max"]):
                for pair in zip(mine, others, strict=True):
                    tiles.line(f"swap_if(thread & ({distance}), {', '.join(pair)});")
            self.combine(mine, mine, others)

    def fold(
        self, readers: Sequence[Reader], kept: Layout, count: int, place: Callable[[Index, Index], Index]
    ) -> list[Registers]:
        """Combines `count` elements for each one of `kept`. `place` gives their coordinates from its own and a step."""
        totals = self.declare("partial", kept)
        with self.tiles.each(kept.registers) as register, self.tiles.each(count) as step:
            point = kept.point(register)
            point = placed(point, self.axis, place(point[self.axis], step))
            self.accumulate([total[register] for total in totals], self.bind([read(point) for read in readers]), step)
        return totals


def _crosses_warps(tiles: Tiles, op: Op) -> bool:
    return op.name == "reduce" and any(size * stride > WARP for size, stride in tiles.layouts[op].axes[op["axis"]])


def emit_reduce(tiles: Tiles, op: Op, emit_region: EmitRegion) -> None:
    layout, axis, side = tiles.layouts[op], op["axis"], op.operands[0].shape[op["axis"]]
    factors, padded = _apart(layout.axes[axis]), layout.extents[axis] > side
    warps = [factor for factor in factors if factor.stride >= WARP]
    lanes = [factor for factor in factors if 0 < factor.stride < WARP]
    combiner, along = _Combiner(tiles, op, emit_region, padded), Layout((layout.axes[axis],), tiles.threads)
    readers: list[Reader] = [partial(tiles.read, value) for value in op.operands]
    readers += [lambda point: f"{point[axis]} < {side}"] * padded
    totals = combiner.fold(
        readers, layout.with_axis(axis, warps), along.registers, lambda _, step: along.point(step)[0]
    )
    for factor in lanes:
        combiner.across_lanes(totals, factor)
    if warps:
        # Where another reduction's barrier always comes between two runs of this one, its buffer needs no second one.
        tiles.separated = any(other is not op and _crosses_warps(tiles, other) for other in tiles.region.ops)
        readers, count = (
            [partial(tiles.read_from, total) for total in totals],
            math.prod(factor.size for factor in warps),
        )
        # Lanes that now hold the same share out the results of many warps, which saves registers and a long chain.
        size, stride = max(lanes, default=Factor(1, 1))
        size = math.gcd(size, count // 4) if count >= 16 and count % 4 == 0 else 1
        first = layout.thread // stride % size * (count // size)
        totals = combiner.fold(readers, layout.with_axis(axis, []), count // size, lambda _, step: first + step)
        if size > 1:
            combiner.across_lanes(totals, Factor(size, stride))
        tiles.separated = False
    for value, total in zip(op.results, totals, strict=False):
        tiles.homes[value] = Registers(total.name if value.shape else total[ZERO], value.type, layout.with_axis(axis))
    if lanes or warps:
        tiles.notes.add(
            op, "reduction: " + ", then ".join(["shuffles"] * bool(lanes) + ["shared memory"] * bool(warps))
        )


def emit_scan(tiles: Tiles, op: Op, emit_region: EmitRegion) -> None:
    """From the innermost factor outwards, each block's elements take in the total of the blocks before theirs."""
    layout, axis = tiles.layout_of(op.results[0]), op["axis"]
    combiner, factors, weight = _Combiner(tiles, op, emit_region), _apart(layout.axes[axis]), 1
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
    combiner: _Combiner, parts: list[Registers], before: list[Registers], factor: Factor, coarser: Layout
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
    combiner: _Combiner, parts: list[Registers], before: list[Registers], factor: Factor, coarser: Layout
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
