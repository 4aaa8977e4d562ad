"""A dot's factor, and the way in which it lies in memory.

A load that only feeds the dot is never stored as a tile. Where it is plain, the dot reads global memory itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot.prefetching import UpcomingRows
from tegula.backends.cpu.dot.products import Rows
from tegula.backends.cpu.elements.conversions import cast
from tegula.backends.cpu.loops.schedule import feeding
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import Sweep, power_of_two_within
from tegula.backends.cpu.loops.tiles import Coordinate, Point, Tiles
from tegula.backends.cpu.loops.windows import NestWindow, evaluate, holds
from tegula.backends.cpu.machine import CACHE_WAY
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Scalar
from tegula.passes.analysis.forms import source_axes

Layout: TypeAlias = Callable[[Term, Term], Term]  # an element's place, from its row and its column


class Multiplicand:
    """A matrix, or a batch of them. It is handled in parts of `rows` rows, each named by the index of its corner.

    A part is read in *runs*: its rows, or its columns after `read_by_columns`.
    """

    def __init__(self, tiles: Tiles, value: Value, rows: int) -> None:
        self.tiles = tiles
        self.value = value
        self.shape = (*(1 for _ in value.shape[:-2]), rows, value.shape[-1])
        self.sides = (len(value.shape) - 2, len(value.shape) - 1)
        self.across, self.along = self.sides
        self.source = value
        self.axes = list(range(len(value.shape)))  # the operand's axis for each of the source's
        self.load: Op | None = None
        self.is_cast = False
        self._find_source()
        self.window = self.load and NestWindow(tiles, self.load, self.sides, self.axes)
        self.lies_by_columns = self._is_consecutive(self.across) and not self._is_consecutive(self.along)
        self.reaches: dict[int, Term] = {}  # for each of the sides, from where on a load is masked off
        self.treatment = ""  # for the explanation
        self._temporaries: list[ScratchArray] = []

    def _find_source(self) -> None:
        for op in feeding(self.value):
            if not self.tiles.is_lazy(self.source):
                break
            if op.name == "load":
                self.load = op
            elif op.name == "cast":
                self.source = op.operands[0]
                self.is_cast = True
            elif op.name in ("reshape", "transpose"):
                self.source = op.operands[0]
                self.axes = [self.axes[axis] if axis >= 0 else -1 for axis in source_axes(op) or ()]

    def _stored_stride(self, axis: int) -> int:
        return math.prod(self.source.shape[self.axes.index(axis) + 1 :]) if axis in self.axes else 0

    def _is_consecutive(self, axis: int) -> bool:
        if self.load:
            usual = self.tiles.addresses.usual_form(self.load.operands[0]).renamed(self.axes)
            return usual.slope(axis) == 1 or NestWindow(self.tiles, self.load, [axis], self.axes).stride(axis) == 1
        return not self.tiles.is_lazy(self.source) and self._stored_stride(axis) == 1

    def read_by_columns(self) -> None:
        self.along, self.across = self.sides

    @property
    def is_read_by_columns(self) -> bool:
        return self.along < self.across

    def may_stay(self, element: Scalar) -> bool:
        """Whether runs of that element can be read where they are, at least when the access is plain."""
        if self.is_cast or element != self.value.element:
            return False
        return self._is_strided if self.window else self._is_consecutive(self.along)

    @property
    def _is_strided(self) -> bool:
        """Whether a test can show the load to be plain."""
        if not self.window or self.window.bounds is None:
            return False
        stride = self.window.stride(self.along)
        return stride is not None and stride.constant in (1, None)

    def take(self, size: int) -> ScratchArray:
        """Scratch memory, until `release`."""
        self._temporaries.append(self.tiles.arena.take(size))
        return self._temporaries[-1]

    def release(self) -> None:
        for buffer in self._temporaries:
            self.tiles.arena.give_back(buffer)

    def fill(
        self, buffer: ScratchArray, corner: Sequence[Term], element: Scalar, layout: Layout, lanes: int,
        read: Sequence[Term] = (),
    ) -> None:  # fmt: skip
        """Evaluates a part into a buffer. The layout takes the number of a run, and the place in it."""
        tiles = self.tiles

        def body(point: Point) -> None:
            term = cast(tiles.get(self.value, point), self.value.scalar, element)
            first = layout(*(point.index[axis].first - corner[axis] for axis in (self.across, self.along)))
            tiles.write(buffer, Coordinate(first, 1), term, point)

        windows = [NestWindow(tiles, self.load, [self.along], self.axes)] if self.load else []
        lanes = min(lanes, power_of_two_within(self.shape[self.along]))
        sweep = Sweep(tiles, self.shape, self.along, lanes, windows, read)
        if not (sweep.runs and self._may_be_box):
            sweep.run(body, corner)
            return
        box = {axis: (self.reaches[axis] - corner[axis]).at_least(0).at_most(self.shape[axis]) for axis in self.sides}
        is_box = self._is_plain(corner, list(box.values()))
        general = Sweep(tiles, self.shape, self.along, min(lanes, tiles.code.machine.lanes), needed=read)
        tiles.code.branch(is_box, lambda: sweep.run_box(body, corner, box), lambda: general.run(body, corner))

    @property
    def _may_be_box(self) -> bool:
        """Whether the load is masked at its edges, and nearly always plain up to them."""
        is_masked = any(reach.number is None for reach in self.reaches.values())
        return is_masked and self._is_strided and not (self.window and self.window.has_remainders)

    def _is_plain(self, corner: Sequence[Term], sides: Sequence[Term]) -> Term:
        """Whether so many rows and columns, or else all of the part, are unmasked and lie in runs."""
        window = self.window
        assert window
        unit = window.stride(self.along)
        assert unit is not None
        bounds = [*(window.bounds or ()), *window.wraps, unit - 1, -unit + 1]
        return holds(self.tiles, bounds, corner, (*self.shape[:-2], *sides) if sides else self.shape, self.sides)

    def copy(
        self, corner: Sequence[Term], element: Scalar, wanted: Term | None = None, read: Sequence[Term] = ()
    ) -> Rows:
        """A part's runs, back to back in scratch memory. They are only written if they are wanted."""
        code = self.tiles.code
        length = self.shape[self.along]
        buffer = self.take(math.prod(self.shape) * element.size)
        lanes = max(code.machine.lanes, code.machine.vector_bytes // max(element.size, self.source.element.size))
        with code.when(wanted or self.tiles.true):
            self.fill(buffer, corner, element, lambda run, place: run * length + place, lanes, read)
        self.treatment = "copied" if element == self.source.element else f"converted to {element}"
        self.treatment += " in scratch memory"
        return Rows(self.tiles.pointer(buffer), code.constant(length * element.size))

    def runs(self, corner: Sequence[Term], element: Scalar, read: Sequence[Term] = (), apart: bool = False) -> Rows:
        """A part's runs, which are copied only if they must be. `read` may limit the rows and columns that count.

        With `apart`, they are also copied if they would all share the same sets of the first cache.
        """
        tiles = self.tiles
        window = self.window
        if not self.may_stay(element):
            return self.copy(corner, element, read=read)
        if not window:
            self.treatment = "read in place"
            offset = sum((at * self._stored_stride(axis) for axis, at in enumerate(corner)), tiles.code.constant(0))
            first = tiles.pointer(tiles.buffers[self.source]).at(offset * element.size)
            return Rows(first, offset.like(self._stored_stride(self.across) * element.size))
        step = window.stride(self.across)
        assert step is not None
        plain = self._is_plain(corner, read)
        stride = evaluate(tiles, step) * element.size
        if apart:
            plain &= (stride % CACHE_WAY).differs(0)
        copied = self.copy(corner, element, ~plain, read)
        self.treatment = "read in place, except at an edge"
        first = plain.select(window.pointer(corner), copied.first)
        return Rows(first, plain.select(stride, copied.stride))

    def stream(self, corner: Sequence[Term], needed: Sequence[Term], loop: Op | None = None) -> UpcomingRows | None:
        """Where so many rows and columns of a part lie in global memory, now or in the loop's next iteration."""
        window = self.window
        along, across = self.sides if self.lies_by_columns else self.sides[::-1]  # however it will be read
        moved = window.advance(loop) if window and loop else 0
        if not (window and window.has_atoms) or moved is None or (step := window.stride(across)) is None:
            return None
        size = self.source.element.size
        stride = evaluate(self.tiles, step) * size
        lengths = dict(zip(self.sides, needed, strict=True))
        most = self.shape[across], self.shape[along] * size
        first = window.pointer(corner, moved)
        return UpcomingRows(first, stride, lengths[across], lengths[along] * size, *most)
