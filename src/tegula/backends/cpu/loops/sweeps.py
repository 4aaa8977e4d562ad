"""The loops that visit a tile: a scalar loop for each axis but one, and along that one a vector at a time.

Each row is split in two. Its plain part needs no mask, and finds its addresses by one addition. The rest, if any,
evaluates pointers and masks as the kernel wrote them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy as shallow_copy

from tegula.backends.cpu.code import Global, Term
from tegula.backends.cpu.loops.tiles import Coordinate, Index, Point, Tiles
from tegula.backends.cpu.loops.windows import NestWindow, holds, leading
from tegula.ir.nodes import Op
from tegula.ir.types import Shape
from tegula.passes.analysis.polynomials import Polynomial

_SHORT_ROW = 4  # vectors
_MANY_ROWS = 8
_ZERO_BYTES = 1 << 14
_ZEROS = Global("zeros", f"[{_ZERO_BYTES} x i8]", alignment=64)


def may_read_zeros(tiles: Tiles, op: Op, axis: int) -> bool:
    """Whether a row that is masked off can be read from a row of zeros, and so needs no mask."""
    if op.name != "load" or op["volatile"] or tiles.addresses.stride(op.operands[0], axis) != 1:
        return False
    other = op.operands[2].constant
    return other == 0 and math.copysign(1, other) > 0 and op.result.shape[axis] * op.result.element.size <= _ZERO_BYTES


def lanes_for(side: int, register: int) -> int:
    """Two registers at a time hide an instruction's latency. A row's first vector is always full."""
    if side % (2 * register) == 0:
        return 2 * register
    return min(register, power_of_two_within(side))


def power_of_two_within(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def power_of_two_holding(number: int) -> int:
    return 1 << (number - 1).bit_length()


def rounded_up(number: Term, step: int) -> Term:
    if number.number is not None:
        return number.like(number.number + -number.number % step)
    return (number + (step - 1)) // step * step


def leading_lanes(count: Term, lanes: int) -> Term:
    """A mask of the first lanes."""
    return count.code.vector(range(lanes), "i32") < count.resize("i32")


class Sweep:
    def __init__(
        self,
        tiles: Tiles,
        shape: Shape,
        axis: int | None = None,
        lanes: int = 0,
        windows: Sequence[NestWindow] = (),
        needed: Sequence[Term] = (),
        may_repeat: bool = False,
    ) -> None:
        """`needed` has how much of each of the last sides matters. What lies beyond may be left out.

        With `may_repeat`, it does no harm to visit an element twice.
        """
        self.tiles = tiles
        self.shape = shape
        self.needed = [*map(tiles.code.constant, shape[: len(shape) - len(needed)]), *needed]
        self.axis = tiles.scheduler.innermost(shape) if axis is None else axis
        self.lanes = lanes or lanes_for(shape[self.axis], tiles.code.machine.lanes)
        if may_repeat and self.lanes == shape[self.axis]:  # so that two vectors can overlap
            self.lanes = min(self.lanes, tiles.code.machine.lanes)
        # One register at a time halves the code with masks.
        self.edge_lanes = min(self.lanes, tiles.code.machine.lanes)
        self.windows = windows if self.lanes > 1 else ()
        self.runs: list[NestWindow] = []  # the accesses that are consecutive in the plain part
        self.bounds: list[Polynomial] = []
        for window in self.windows:
            self.bounds += window.bounds or ()
            stride = window.stride(self.axis)
            if stride is not None and stride.constant in (1, None) and not window.op.attributes.get("volatile"):
                self.runs.append(window)
                self.bounds += window.wraps
                if stride != 1:  # it is known only at run time, and must be neither less than 1 nor more
                    self.bounds += [stride - 1, -stride + 1]
        self.may_repeat = may_repeat and not any(map(self._needs_aligned_vectors, self.windows))

    def _needs_aligned_vectors(self, window: NestWindow) -> bool:
        """Whether it is proven consecutive only within short runs, two of which an overlapping vector would span."""
        if window in self.runs:
            return False
        run = self.tiles.addresses.contiguity(window.op.operands[0], list(window.axes).index(self.axis))
        return run < self.shape[self.axis] and run % self.lanes == 0

    def versions(self) -> Iterator["Sweep"]:
        """Gives itself, and before that, in a branch, a sweep for a tile that is plain throughout.

        Testing each row would take as long as a short row's work.
        """
        code = self.tiles.code
        axes = range(len(self.shape))
        side = self.shape[self.axis]
        has_short_rows = side <= _SHORT_ROW * code.machine.lanes and math.prod(self.shape) >= _MANY_ROWS * side
        is_linear = all(bound.slope(axis) is not None for bound in self.bounds for axis in axes)
        if not (has_short_rows and self.bounds and is_linear):
            yield self
            return
        plain = shallow_copy(self)
        plain.bounds = []
        box = [side if axis == self.axis else needed for axis, needed in enumerate(self.needed)]
        with code.scope() as done:
            with code.when(holds(self.tiles, self.bounds, [code.constant(0)] * len(axes), box, axes)):
                yield plain
                code.leave(done)
            yield self

    @contextmanager
    def rows(self, corner: Sequence[Term] = ()) -> Iterator[list[Term]]:
        """Gives the index of each row's first element. With a corner, the sweep covers a part of a larger tile."""
        with ExitStack() as loops:
            sides = [1 if axis == self.axis else side for axis, side in enumerate(self.needed)]
            row = [loops.enter_context(self.tiles.code.loop(0, side)) for side in sides]
            yield [at + start for at, start in zip(row, corner, strict=True)] if corner else row

    def across(self, row: Sequence[Term], body: Callable[[Point], None]) -> None:
        tiles = self.tiles
        code = tiles.code
        side = self.shape[self.axis]
        needed = self.needed[self.axis]
        plain = code.constant(side)
        split = code.constant(side - side % self.lanes)
        if self.bounds:
            plain = leading(tiles, self.bounds, row, self.shape, self.axis)
            split = plain & -self.lanes
        overlaps = self.may_repeat and split.number != side
        if overlaps and plain.number:
            split = rounded_up(plain, self.lanes)
        elif overlaps:  # a last vector that ends at the edge needs no mask
            split = ((plain >= needed) & (plain >= self.lanes)).select(rounded_up(plain, self.lanes), split)
        starts = {window.op: window.pointer(row) for window in self.runs}
        shown = {window: self._is_shown(window, row) for window in self.windows if window.bounds is not None}
        hiding = [window for window in self.runs if window in shown and window.row_masks]
        for window in hiding:
            starts[window.op] = shown[window].select(starts[window.op], _ZEROS(code).pointer)

        def visit_plain(column: Term) -> None:
            point = self._point(row, column, self.lanes, tiles.true)
            point.runs = {op: start.at(column * op.operands[0].scalar.size) for op, start in starts.items()}
            point.unmasked = {window.op for window in hiding}
            for window, mask in shown.items():
                point.known[window.op.operands[1], self._own_index(window, point)] = mask
            body(point)

        if side == self.lanes == self.edge_lanes:  # a column that is a constant lets tiles stay in registers
            zero = code.constant(0)
            is_plain = tiles.true if plain.number else plain >= side
            code.branch(is_plain, lambda: visit_plain(zero), lambda: body(self._point(row, zero, side, tiles.true)))
            return
        with code.loop(0, split, self.lanes) as first:
            visit_plain(first.at_most(plain - self.lanes) if overlaps else first)
        if split.number is None or split.number < side:
            lanes = self.edge_lanes
            with code.loop(split, rounded_up(needed, lanes), lanes) as column:
                inside = leading_lanes(side - column, lanes)
                body(self._point(row, column, lanes, inside if side % lanes else tiles.true))

    def _is_shown(self, window: NestWindow, row: Sequence[Term]) -> Term:
        """What the access's mask is in the plain part of the row."""
        shown = self.tiles.true
        for mask, axes in window.row_masks:
            shown &= window.element(mask, axes, row)
        return shown

    def _point(self, row: Sequence[Term], column: Term, lanes: int, live: Term) -> Point:
        along = Coordinate(row[self.axis] + column, int(lanes > 1))
        return Point(tuple(along if axis == self.axis else Coordinate(at) for axis, at in enumerate(row)), lanes, live)

    def run(self, body: Callable[[Point], None], corner: Sequence[Term] = ()) -> None:
        with self.rows(corner) as row:
            self.across(row, body)

    def run_box(self, body: Callable[[Point], None], corner: Sequence[Term], box: dict[int, Term]) -> None:
        """For a single access that is plain for so many elements along some axes, and masked off beyond them.

        Its mask is then one comparison, where the kernel's own may take dozens of instructions.
        """
        tiles = self.tiles
        code = tiles.code
        (window,) = self.runs
        size = window.op.operands[0].scalar.size
        side = self.shape[self.axis]
        needed = self.needed[self.axis]
        with self.rows(corner) as row:
            start = window.pointer(row)
            length = box[self.axis].at_most(needed)
            for axis in box.keys() - {self.axis}:
                length = (row[axis] - corner[axis] < box[axis]).select(length, 0)

            def visit(column: Term, lanes: int, mask: Term, live: Term) -> None:
                point = self._point(row, column, lanes, live)
                point.runs = {window.op: start.at(column * size)}
                point.known[window.op.operands[1], self._own_index(window, point)] = mask
                body(point)

            whole = length & -self.lanes
            with code.loop(0, whole, self.lanes) as column:
                visit(column, self.lanes, tiles.true, tiles.true)
            lanes = min(self.lanes, max(code.machine.vector_bytes // size, code.machine.lanes))
            with code.loop(whole, rounded_up(needed, lanes), lanes) as column:
                live = leading_lanes(side - column, lanes) if side % lanes else tiles.true
                visit(column, lanes, leading_lanes(length - column, lanes), live)

    def _own_index(self, window: NestWindow, point: Point) -> Index:
        return tuple(point.index[axis] if axis >= 0 else self.tiles.zero for axis in window.axes)

    def describe(self, window: NestWindow) -> str:
        """How an access is done, for the explanation."""
        pointer, mask = window.op.operands[:2]
        stride = window.stride(self.axis)
        own_axis = list(window.axes).index(self.axis)
        slope = self.tiles.usable_slope(window.op, own_axis)
        vectors = f"vectors of {self.lanes} along axis {self.axis}"
        if self.lanes == 1 or window.op.attributes.get("volatile"):
            return "one element at a time"
        if window in self.runs:
            how = vectors
            if stride != 1:
                how += " where the stride is 1"
            if window.wraps:
                how += " where the index does not wrap"
        elif slope == 0:
            how = "one element for each vector" + (" that lies within a period" if stride is None else "")
        elif step := self.tiles.short_step(window.op, own_axis):
            how = f"{vectors}, picked from a span {step} times as long"
        elif stride is not None:
            how = f"element by element, since the stride along axis {self.axis} is {stride}"
        elif self.tiles.addresses.contiguity(pointer, own_axis) % self.lanes == 0:
            how = vectors
        elif slope is not None:
            how = f"{vectors} within each period of the index"
        else:
            how = f"{vectors} where a test finds the addresses consecutive, and else element by element"
        if mask.constant == 1:
            return how
        return how + ("; masked throughout" if window.bounds is None else "; masked only at the edge")
