"""Brings a dot's operands to where the micro-kernel wants them: A in rows, and B in panels.

A load that only feeds the dot is never stored as a tile. Where it is plain, A is read in place and B is packed straight
from global memory. An operand that lies the other way round is transposed in registers on the way.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tegula.backends.cpu.code import Term, Variable
from tegula.backends.cpu.conversions import cast, kind_of
from tegula.backends.cpu.microkernels import Product, Stream, transpose_square
from tegula.backends.cpu.schedule import feeding
from tegula.backends.cpu.scratch import Buffer
from tegula.backends.cpu.sweeps import Sweep, copy
from tegula.backends.cpu.tiles import Coordinate, Point, Tiles
from tegula.backends.cpu.windows import Window, evaluate, holds
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Scalar
from tegula.passes.forms import source_axes


class _Operand:
    """A matrix, or a batch of them, and the way its elements lie in memory."""

    def __init__(self, tiles: Tiles, value: Value, element: Scalar, lanes: int) -> None:
        self.tiles, self.value, self.element, self.kind, self.lanes = tiles, value, element, kind_of(element), lanes
        self.temporaries: list[Buffer] = []
        self.sides = (rows, columns) = (len(value.shape) - 2, len(value.shape) - 1)
        self.source, self.load = value, None
        self.axes = list(range(len(value.shape)))  # the operand's axis for each of the source's
        for op in feeding(value):
            if not tiles.is_lazy(self.source):
                break
            if op.name == "load":
                self.load = op
            elif op.name in ("cast", "reshape", "transpose"):
                if op.name != "cast":
                    self.axes = [self.axes[axis] if axis >= 0 else -1 for axis in source_axes(op) or ()]
                self.source = op.operands[0]
        self.converted = self.source.element != element or any(op.name == "cast" for op in self._lazy_ops())
        self.window = self.load and Window(tiles, self.load, self.sides, self.axes)
        square = all(value.shape[axis] % lanes == 0 for axis in self.sides) and lanes > 1
        self.turned = square and self._is_consecutive(rows) and not self._is_consecutive(columns)
        self.across, self.along = (columns, rows) if self.turned else (rows, columns)

    def _lazy_ops(self) -> list[Op]:
        return [op for op in feeding(self.value) if len(op.results) == 1 and self.tiles.is_lazy(op.result)]

    def _stored_stride(self, axis: int) -> int:
        return math.prod(self.source.shape[self.axes.index(axis) + 1 :]) if axis in self.axes else 0

    def _is_consecutive(self, axis: int) -> bool:
        if self.load:
            return Window(self.tiles, self.load, [axis], self.axes).stride(axis) == 1
        return not self.tiles.is_lazy(self.source) and self._stored_stride(axis) == 1

    def take(self, size: int) -> Buffer:
        self.temporaries.append(self.tiles.arena.take(size))
        return self.temporaries[-1]

    def fill(self, buffer: Buffer, batch: Sequence[Term], place: Callable[[Term, Term], Term], lanes: int) -> None:
        """Evaluates the operand into a buffer. `place` takes the coordinates across and along its runs."""
        tiles, shape = self.tiles, self.value.shape

        def body(point: Point) -> None:
            term = cast(tiles.get(self.value, point), self.value.scalar, self.element)
            first = place(point.index[self.across].first, point.index[self.along].first)
            tiles.write(buffer, Coordinate(first, 1), term, point)

        windows = [Window(tiles, self.load, [self.along], self.axes)] if self.load else []
        Sweep(tiles, shape, self.along, min(lanes, 1 << shape[self.along].bit_length() - 1), windows).run(body, batch)

    @property
    def may_stay(self) -> bool:
        """Whether the operand can be read where it is, at least when it is plain."""
        if self.converted or not self.window:
            return not self.converted and self._is_consecutive(self.along)
        stride = self.window.stride(self.along)
        return self.window.bounds is not None and stride is not None and stride.constant in (1, None)

    def runs(self, batch: Sequence[Term]) -> tuple[Term, Term]:
        """A pointer to the operand as rows of consecutive elements, and the rows' stride."""
        tiles, code, window, shape = self.tiles, self.tiles.code, self.window, self.value.shape
        if self.may_stay and not window:
            offset = batch[0] * self._stored_stride(0) if batch else 0
            stride = code.constant(self._stored_stride(self.across))
            return tiles.pointer(tiles.buffers[self.source]).at(offset, self.kind), stride
        length = shape[self.along]
        buffer = self.take(shape[self.across] * length * self.element.size)
        pointer, pitch = Variable(tiles.pointer(buffer)), Variable(code.constant(length))

        def stage() -> None:
            self.fill(buffer, batch, lambda row, column: row * length + column, code.machine.lanes)

        if window and self.may_stay:
            corner, unit, step = (
                [*batch, *[code.constant(0)] * 2],
                window.stride(self.along),
                window.stride(self.across),
            )
            assert unit is not None and step is not None
            bounds = [*(window.bounds or ()), *window.wraps, unit - 1, -unit + 1]
            plain = holds(tiles, bounds, corner, shape, self.sides)
            code.branch(plain, lambda: (pointer.set(window.pointer(corner)), pitch.set(evaluate(tiles, step))), stage)  # type: ignore[func-returns-value]
        else:
            stage()
        return pointer.get(), pitch.get()

    def turn(self, result: Term, batch: Sequence[Term], place: Callable[[Term, Term], Term], stride: int) -> None:
        """Transposes the operand's runs. `place` takes a row and a column, and `stride` is between rows."""
        code, shape = self.tiles.code, self.value.shape
        source, pitch = self.runs(batch)
        with code.loop(0, shape[-1], self.lanes) as column, code.loop(0, shape[-2], self.lanes) as row:
            first, target = source.at(column * pitch + row, self.kind), result.at(place(row, column), self.kind)
            transpose_square(first, pitch, target, stride, self.kind, self.lanes)

    def upcoming(self, loop: Op | None, batch: Sequence[Term]) -> tuple[Stream, list[Term]] | None:
        """What the loop's next iteration loads, for the micro-kernel to prefetch."""
        window, tiles = self.window, self.tiles
        if not (loop and window and (step := window.stride(self.across)) and (advance := window.advance(loop))):
            return None
        size, corner = self.source.element.size, [*batch, *[tiles.code.constant(0)] * 2]
        stream = Stream(self.value.shape[self.across], self.value.shape[self.along] * size)
        return stream, [window.pointer(corner, advance), evaluate(tiles, step) * size]

    def describe(self, packed: bool) -> str:
        if self.turned:
            return "transposed in registers" + (" into panels" if packed else "")
        if packed:
            return "packed into panels"
        if self.may_stay:
            return "read in place" + (", except at an edge" if self.load else "")
        return f"converted to {self.element} in scratch memory" if self.converted else "copied to scratch memory"


def dot(tiles: Tiles, op: Op, result: Buffer, loop: Op | None) -> None:
    code, element, accumulator = tiles.code, op.result.scalar, op.operands[2]
    *batches, m, n = op.result.shape
    k, kind = op.operands[0].shape[-1], kind_of(element)
    product = Product(code.machine, kind, m, n, k, from_zero=repr(accumulator.constant) in ("0", "0.0"))
    if tiles.is_lazy(accumulator) and not product.from_zero:
        copy(tiles, accumulator, result)
    addend = result if tiles.is_lazy(accumulator) else tiles.buffers[accumulator]
    a = _Operand(tiles, op.operands[0], element, code.machine.vector_bytes // element.size)
    b = _Operand(tiles, op.operands[1], element, product.lanes)
    with code.loop(0, math.prod(batches)) as number:
        batch = [number][: len(batches)]
        panels = b.take(product.packed_bytes)
        if b.turned:
            b.turn(tiles.pointer(panels), batch, product.packed, product.panel)
        else:
            b.fill(panels, batch, product.packed, product.lanes)
        if a.turned:
            rows, stride = tiles.pointer(a.take(m * k * element.size)), code.constant(k)
            a.turn(rows, batch, lambda row, column: row * k + column, k)
        else:
            rows, stride = a.runs(batch)
        upcoming = [found for operand in (a, b) if (found := operand.upcoming(loop, batch))]
        product = replace(product, streams=tuple(stream for stream, _ in upcoming))
        before, after = (tiles.pointer(buffer).at(number * (m * n), kind) for buffer in (addend, result))
        product.call(rows, stride, tiles.pointer(panels), before, after, [t for _, terms in upcoming for t in terms])
    for operand in (a, b):
        for buffer in operand.temporaries:
            tiles.arena.give_back(buffer)
        if operand.load:
            tiles.notes.append((operand.load.location, f"load: done by the dot, {operand.describe(operand is b)}"))
    blocks = f"{product.rows} rows by {product.panel} columns in registers"
    ahead = "; prefetches the next iteration's operands" if upcoming else ""
    note = f"dot: {m}x{n}x{k} in {element}, {blocks}; A {a.describe(False)}; B {b.describe(True)}{ahead}"
    tiles.notes.append((op.location, note))
