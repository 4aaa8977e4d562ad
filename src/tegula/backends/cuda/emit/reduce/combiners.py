"""The function that a reduction or a scan combines with."""

from collections.abc import Sequence

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.control_flow import EmitRegion
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.indices import Index
from tegula.backends.cuda.layout.layouts import Layout
from tegula.ir.nodes import Op, Region
from tegula.ir.types import I1, Element, Type


class CombinerLambda:
    """The op's region as a C++ lambda, and tiles of partial results, one for each operand."""

    def __init__(self, tiles: TileWriter, op: Op, emit_region: EmitRegion, padded: bool = False) -> None:
        self.tiles = tiles
        self.op = op
        self.axis = op["axis"]
        self.elements: list[Element] = [value.element for value in op.operands]
        if padded:
            # A last operand says whether a partial result holds anything yet, since the region has no neutral element.
            self.elements.append(I1)
        self.name = tiles.source.name("combine")
        self._define(op.regions[0], emit_region, padded)

    def _define(self, region: Region, emit_region: EmitRegion, padded: bool) -> None:
        tiles = self.tiles
        outs, lefts, rights = ([tiles.source.name(stem) for _ in self.elements] for stem in ("out", "left", "right"))
        count = len(self.op.operands)
        for value, name in zip(region.arguments, lefts[:count] + rights[:count], strict=True):
            tiles.name_scalar(value, name)
        types = [c_type(element) for element in self.elements]
        parameters = [f"{type}& {name}" for type, name in zip(types, outs, strict=True)]
        parameters += [f"{type} {name}" for type, name in zip(types * 2, lefts + rights, strict=True)]
        with tiles.block(f"const auto {self.name} = [&]({', '.join(parameters)})", "};"):
            emit_region(region)
            for at, value in enumerate(region.results):
                combined = tiles.read(value)
                if padded:
                    combined = f"!{lefts[-1]} ? {rights[at]} : !{rights[-1]} ? {lefts[at]} : ({combined})"
                tiles.line(f"{outs[at]} = {combined};")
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
