"""The function that a reduction or a scan combines with."""

from collections.abc import Sequence

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.control_flow import EmitRegion
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.indices import Index
from tegula.backends.cuda.layout.layouts import Layout
from tegula.ir.nodes import Op
from tegula.ir.types import I1, Element, Type


class Combiner:
    """The op's region as a C++ lambda, and tiles of partial results, one for each operand."""

    def __init__(self, tiles: Tiles, op: Op, emit_region: EmitRegion, padded: bool = False) -> None:
        self.tiles = tiles
        self.op = op
        self.axis = op["axis"]
        # A last operand says whether a partial result holds anything yet, since the region has no neutral element.
        self.elements: list[Element] = [value.element for value in op.operands] + [I1] * padded
        self.name = tiles.source.name("combine")
        region = op.regions[0]
        count = len(op.operands)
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
