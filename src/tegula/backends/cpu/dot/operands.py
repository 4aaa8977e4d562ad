"""Brings a dot's operands to where the micro-kernel wants them: all of B in panels, and A in rows, a strip at a time.

A load that only feeds the dot is never stored as a tile. Where it is plain, A is read in place and B is packed straight
from global memory. An operand that lies the other way round is transposed in registers on the way. While one strip is
multiplied the next is prefetched, and in the end the B that the loop's next iteration will pack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tegula.backends.cpu.code import Term, Variable
from tegula.backends.cpu.dot.microkernels import Product, Rows, Stream, transpose_square
from tegula.backends.cpu.elements.conversions import cast, kind_of
from tegula.backends.cpu.loops.schedule import feeding
from tegula.backends.cpu.loops.scratch import Buffer
from tegula.backends.cpu.loops.sweeps import Sweep, copy
from tegula.backends.cpu.loops.tiles import Coordinate, Point, Tiles
from tegula.backends.cpu.loops.windows import Window, evaluate, holds
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Scalar
from tegula.passes.analysis.forms import source_axes

_STRIP = 64  # rows
_FEW = 12  # rows of A, which read B too few times to repay packing it
Layout: TypeAlias = Callable[[Term, Term], Term]  # an element's place, from its row and its column


class _Operand:
    """A matrix, or a batch of them, and the way its elements lie in memory.

    It is handled in parts of `rows` rows, each named by the index of its corner.
    """

    def __init__(self, tiles: Tiles, value: Value, rows: int, element: Scalar, lanes: int) -> None:
        self.tiles, self.value, self.element, self.kind, self.lanes = tiles, value, element, kind_of(element), lanes
        self.shape = (*(1 for _ in value.shape[:-2]), rows, value.shape[-1])
        self.temporaries: list[Buffer] = []
        self.sides = down, right = len(value.shape) - 2, len(value.shape) - 1
        self.source, self.load, self.converted = value, None, value.element != element
        self.axes = list(range(len(value.shape)))  # the operand's axis for each of the source's
        for op in feeding(value):
            if not tiles.is_lazy(self.source):
                break
            if op.name == "load":
                self.load = op
            elif op.name == "cast":
                self.source, self.converted = op.operands[0], True
            elif op.name in ("reshape", "transpose"):
                self.source = op.operands[0]
                self.axes = [self.axes[axis] if axis >= 0 else -1 for axis in source_axes(op) or ()]
        self.window = self.load and Window(tiles, self.load, self.sides, self.axes)
        square = all(self.shape[axis] % lanes == 0 for axis in self.sides) and lanes > 1
        self.turned = square and self._is_consecutive(down) and not self._is_consecutive(right)
        self.across, self.along = (right, down) if self.turned else (down, right)

    def _stored_stride(self, axis: int) -> int:
        return math.prod(self.source.shape[self.axes.index(axis) + 1 :]) if axis in self.axes else 0

    def _is_consecutive(self, axis: int) -> bool:
        if self.load:
            return Window(self.tiles, self.load, [axis], self.axes).stride(axis) == 1
        return not self.tiles.is_lazy(self.source) and self._stored_stride(axis) == 1

    @property
    def may_stay(self) -> bool:
        """Whether the operand can be read where it is, at least when it is plain."""
        if self.converted or not self.window:
            return not self.converted and self._is_consecutive(self.along)
        stride = self.window.stride(self.along)
        return self.window.bounds is not None and stride is not None and stride.constant in (1, None)

    def take(self, size: int = 0) -> Buffer:
        self.temporaries.append(self.tiles.arena.take(size or math.prod(self.shape) * self.element.size))
        return self.temporaries[-1]

    def fill(self, buffer: Buffer, corner: Sequence[Term], layout: Layout, lanes: int) -> None:
        """Evaluates a part into a buffer, whose rows are the operand's runs."""
        tiles = self.tiles

        def body(point: Point) -> None:
            term = cast(tiles.get(self.value, point), self.value.scalar, self.element)
            first = layout(*(point.index[axis].first - corner[axis] for axis in (self.across, self.along)))
            tiles.write(buffer, Coordinate(first, 1), term, point)

        windows = [Window(tiles, self.load, [self.along], self.axes)] if self.load else []
        lanes = min(lanes, 1 << self.shape[self.along].bit_length() - 1)
        Sweep(tiles, self.shape, self.along, lanes, windows).run(body, corner)

    def runs(self, corner: Sequence[Term]) -> Rows:
        """A part as rows of consecutive elements."""
        tiles, code, window = self.tiles, self.tiles.code, self.window
        if self.may_stay and not window:
            offset = sum((at * self._stored_stride(axis) for axis, at in enumerate(corner)), code.constant(0))
            stride = code.constant(self._stored_stride(self.across))
            return Rows(tiles.pointer(tiles.buffers[self.source]).at(offset, self.kind), stride)
        buffer, length = self.take(), self.shape[self.along]
        pointer, pitch = Variable(tiles.pointer(buffer)), Variable(code.constant(length))
        plain = tiles.true.like(0)
        if window and self.may_stay:
            unit, step = window.stride(self.along), window.stride(self.across)
            assert unit is not None and step is not None
            bounds = [*(window.bounds or ()), *window.wraps, unit - 1, -unit + 1]
            plain = holds(tiles, bounds, corner, self.shape, self.sides)
            pointer.set(plain.select(window.pointer(corner), pointer.get()))
            pitch.set(plain.select(evaluate(tiles, step), length))
        with code.when(~plain):
            self.fill(buffer, corner, lambda row, column: row * length + column, code.machine.lanes)
        return Rows(pointer.get(), pitch.get())

    def turn(self, buffer: Buffer, corner: Sequence[Term], layout: Layout, stride: int) -> None:
        """Transposes a part's runs into a buffer, where rows are `stride` apart."""
        code, result = self.tiles.code, self.tiles.pointer(buffer)
        source, pitch = self.runs(corner)
        with code.loop(0, self.shape[-1], self.lanes) as column, code.loop(0, self.shape[-2], self.lanes) as row:
            first, target = source.at(column * pitch + row, self.kind), result.at(layout(row, column), self.kind)
            transpose_square(first, pitch, target, stride, self.kind, self.lanes)

    def as_rows(self, corner: Sequence[Term]) -> Rows:
        if not self.turned:
            return self.runs(corner)
        buffer, length = self.take(), self.shape[-1]
        self.turn(buffer, corner, lambda row, column: row * length + column, length)
        return Rows(self.tiles.pointer(buffer), corner[0].like(length))

    def as_panels(self, corner: Sequence[Term], product: Product) -> Rows:
        buffer, panel = self.take(product.packed_bytes), product.panel
        if self.turned:
            self.turn(buffer, corner, product.packed, panel)
        else:
            whole = product.n % panel == 0 and panel.bit_count() == 1
            self.fill(buffer, corner, product.packed, panel if whole else product.lanes)
        return Rows(self.tiles.pointer(buffer), corner[0].like(panel))

    def stream(self, corner: Sequence[Term], loop: Op | None = None) -> Stream | None:
        """Where a part lies in global memory, now or in the loop's next iteration."""
        window, size = self.window, self.source.element.size
        moved = window.advance(loop) if window and loop else 0
        if not window or moved is None or (step := window.stride(self.across)) is None:
            return None
        first, stride = window.pointer(corner, moved), evaluate(self.tiles, step) * size
        return Stream(first, stride, self.shape[self.across], self.shape[self.along] * size)

    def describe(self, packed: bool) -> str:
        if self.turned:
            return "transposed in registers" + (" into panels" if packed else "")
        if packed:
            return "packed into panels"
        if self.may_stay:
            return "read in place" + (", except at an edge" if self.load else "")
        return f"converted to {self.element} in scratch memory" if self.converted else "copied to scratch memory"


def dot(tiles: Tiles, op: Op, result: Buffer, loop: Op | None, adds: Term) -> None:
    """`adds` is false where the accumulator is known to be zero, and then it is not read."""
    code, element, (left, right, accumulator) = tiles.code, op.result.scalar, op.operands
    (*batches, m, n), k, kind, zero = op.result.shape, left.shape[-1], kind_of(element), code.constant(0)
    height = _STRIP if m % _STRIP == 0 else m
    product = Product(code.machine, kind, height, n, k)
    if accumulator.constant == 0:
        adds = adds.like(0)
    elif tiles.is_lazy(accumulator):
        copy(tiles, accumulator, result)
    addend = result if tiles.is_lazy(accumulator) else tiles.buffers[accumulator]
    a = _Operand(tiles, left, height, element, code.machine.vector_bytes // element.size)
    b = _Operand(tiles, right, k, element, product.lanes)
    product = replace(product, packs=m > _FEW or b.turned or n % product.lanes != 0)
    with code.loop(0, math.prod(batches)) as number:
        batch = [number][: len(batches)]
        columns = b.as_panels([*batch, zero, zero], product) if product.packs else b.runs([*batch, zero, zero])
        with code.loop(0, m, height) as top:
            before, after = (tiles.pointer(buffer).at((number * m + top) * n, kind) for buffer in (addend, result))
            rows = a.as_rows([*batch, top, zero])
            product.call(rows, columns, before, adds, after, _upcoming(a, b, batch, top, loop))
    for operand in (a, b):
        for buffer in operand.temporaries:
            tiles.arena.give_back(buffer)
        if operand.load:
            tiles.notes.append(
                (operand.load.location, f"load: done by the dot, {operand.describe(operand is b and product.packs)}")
            )
    blocks = f"{product.rows} rows by {product.panel} columns in registers"
    note = f"dot: {m}x{n}x{k} in {element}, {blocks}; A {a.describe(False)}; B {b.describe(product.packs)}"
    tiles.notes.append((op.location, note))


def _upcoming(a: _Operand, b: _Operand, batch: Sequence[Term], top: Term, loop: Op | None) -> list[Stream]:
    """What to prefetch while the strip at `top` is multiplied."""
    zero, m, height = top.like(0), a.value.shape[-2], a.shape[-2]
    next_a, next_b = (operand.stream([*batch, zero, zero], loop) if loop else None for operand in (a, b))
    strip = a.stream([*batch, top + height, zero]) if height < m else None
    if strip and next_a:
        strip = strip._replace(first=(top + height < m).select(strip.first, next_a.first))
    if next_b:
        # Only the last strips fetch B. Any earlier, a large accumulator would push it out of the cache again.
        strips = min(m // height, 2)
        share, turn = -(-next_b.rows // strips), top // height - (m // height - strips)
        stride = (turn < 0).select(0, next_b.stride)
        next_b = Stream(next_b.first.at(turn * share * stride), stride, share, next_b.row_bytes)
    return [stream for stream in (strip or next_a, next_b) if stream]
