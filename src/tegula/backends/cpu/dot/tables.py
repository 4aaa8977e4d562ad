"""Lets a micro-kernel read an A whose addresses are a term for the row plus a term for the column, with no copy.

Each term may be anything: a loaded index, or a pixel of an image. A table of each gives the address of any element in
one addition, which a load does for nothing. That is a convolution, with a row for each pixel and a column for each tap
and channel:

    A[i, k]  is at  rows[i] + steps[k]
"""

from collections.abc import Sequence

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.products import Tables
from tegula.backends.cpu.loops.sweeps import Sweep, power_of_two_within
from tegula.backends.cpu.loops.tiles import Coordinate, Point
from tegula.backends.cpu.loops.windows import holds

_ENTRY_BYTES = 8


def is_separable(a: Multiplicand) -> bool:
    """The mask must be bounds on coordinates, so that one test shows it to be true throughout."""
    if not (a.load and a.window) or a.is_cast or a.window.bounds is None or a.load["volatile"]:
        return False
    form = a.tiles.addresses.form(a.load.operands[0]).renamed(a.axes)
    return not any(set(a.sides) <= {axis for atom in monomial for axis in atom.axes} for monomial in form.terms)


def run_along(a: Multiplicand, axis: int) -> int:
    """The length of the runs in which the load's elements are known to be neighbours."""
    assert a.load
    return a.tiles.addresses.contiguity(a.load.operands[0], a.axes.index(axis)) if axis in a.axes else 1


def as_tables(a: Multiplicand, corner: Sequence[Term], read: Sequence[Term]) -> Tables:
    """`read` has the rows and columns that count. Where the mask hides any of those, the tables lead to a copy."""
    assert a.load and a.window and a.window.bounds is not None
    tiles = a.tiles
    pointers = a.load.operands[0]
    plain = holds(tiles, a.window.bounds, corner, (*a.shape[:-2], *read), a.sides)
    copy = a.copy(corner, a.value.scalar, ~plain, read)

    def addresses(point: Point) -> Term:
        return tiles.get(pointers, point, tuple(point.index[axis] if axis >= 0 else tiles.zero for axis in a.axes))

    def table(axis: int, origin: Term, copy_origin: Term, copy_stride: Term) -> Term:
        buffer = a.take(a.shape[axis] * _ENTRY_BYTES)

        def body(point: Point) -> None:
            place = Coordinate(point.index[axis].first - corner[axis], point.index[axis].step)
            in_copy = place.term(point.lanes) * copy_stride + copy_origin
            entries = tiles.code.choose(plain, lambda: addresses(point) - origin, lambda: in_copy, in_copy)
            tiles.write(buffer, place, entries, point)

        line = tuple(side if each == axis else 1 for each, side in enumerate(a.shape))
        lanes = min(tiles.code.machine.vector_bytes // _ENTRY_BYTES, power_of_two_within(a.shape[axis]))
        Sweep(tiles, line, axis, lanes).run(body, corner)
        return tiles.pointer(buffer)

    zero = tiles.code.constant(0)
    down, along = a.sides
    strides = {a.across: copy.stride, a.along: zero.like(a.value.scalar.size)}
    rows = table(down, zero, copy.first.bits, strides[down])
    steps = table(along, addresses(tiles.point(corner)), zero, strides[along])
    a.treatment = "read in place through tables of its rows and columns"
    return Tables(rows, steps)
