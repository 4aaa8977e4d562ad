# mypy: ignore-errors
# ruff: noqa: RUF005
"""Measures and cuts lines, which are the rows of these kernels' matrices, and multiplies their parts."""

import tegula.language as tl
from tegula.library.planning.kernels import broadcast, gather, own_corner, scatter
from tegula.runtime.jit import jit

LOW_SCALE = tl.constexpr(2.0**11)
SMALLEST_WHOLE = tl.constexpr(2.0**-13)  # once scaled. Under it, an element's share of a product may be 2⁻²⁰ off
FLOOR_PER_TERM = tl.constexpr(2.0**6)  # so that such errors stay under 2⁻²⁴ of the sum of the products' magnitudes
FEW_TERMS = tl.constexpr(4)
NEVER = tl.constexpr(2.0**100)  # a floor that no sum reaches


@jit
def measure_lines(source, extremes, source_layout, extremes_layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """For each share of a line: its largest magnitude, its smallest but for zero, and how many are not zero."""
    shares = extremes_layout[0][-1]
    corner = own_corner(extremes_layout[0][1:], ROWS, 1)
    largest = tl.zeros((ROWS, 1), tl.float32)
    smallest = tl.full((ROWS, 1), float("inf"), tl.float32)
    terms = tl.zeros((ROWS, 1), tl.float32)
    for left in range(corner[-1] * COLUMNS, source_layout[0][-1], shares * COLUMNS):
        sizes = tl.abs(gather(source, source_layout, corner[:-1] + (left,), ROWS, COLUMNS))
        largest = tl.maximum(largest, tl.max(sizes, 1, keep_dims=True))
        smallest = tl.minimum(smallest, tl.min(tl.where(sizes == 0, float("inf"), sizes), 1, keep_dims=True))
        terms += tl.sum((sizes != 0).to(tl.float32), 1, keep_dims=True)
    scatter(extremes, extremes_layout, (0,) + corner, largest)
    scatter(extremes, extremes_layout, (1,) + corner, 1 / smallest)  # which `max` can join, with zeros past the edge
    scatter(extremes, extremes_layout, (2,) + corner, terms)


@jit
def cut_into_parts(
    source, extremes, parts, lines, source_layout, extremes_layout, parts_layout, lines_layout,
    SHARES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the two parts. `lines` gets each line's unit, which undoes its scale, and its floor, for `unscale`."""
    corner = own_corner(parts_layout[0][1:], ROWS, COLUMNS)
    start = corner[:-1] + (0,)
    values = gather(source, source_layout, corner, ROWS, COLUMNS)
    largest = tl.max(gather(extremes, extremes_layout, (0,) + start, ROWS, SHARES), 1, keep_dims=True)
    # The largest goes to between 2¹⁴ and 2¹⁵, as far as a normal float32 can take it. These exponents are biased.
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    values *= scale
    high = values.to(tl.float16)
    scatter(parts, parts_layout, (0,) + corner, high)
    scatter(parts, parts_layout, (1,) + corner, ((values - high.to(tl.float32)) * LOW_SCALE).to(tl.float16))

    if corner[-1] == 0:
        inverse_smallest = tl.max(gather(extremes, extremes_layout, (1,) + start, ROWS, SHARES), 1, keep_dims=True)
        terms = tl.sum(gather(extremes, extremes_layout, (2,) + start, ROWS, SHARES), 1, keep_dims=True)
        floor = tl.where(inverse_smallest * SMALLEST_WHOLE > scale, terms * FLOOR_PER_TERM, 0)
        # A line that only picks or subtracts elements, as the identity's do, must keep their last bits.
        is_power_of_two = largest.to(tl.int32, bitcast=True) << 9 == 0
        floor = tl.where(is_power_of_two & (terms <= FEW_TERMS), NEVER, floor)
        floor = tl.where(terms == 0, -NEVER, floor)  # zeros give zeros, whatever the other line is
        scatter(lines, lines_layout, (0,) + start, (exponent << 23).to(tl.float32, bitcast=True))
        scatter(lines, lines_layout, (1,) + start, floor)


@jit
def multiply_parts(a, b, large, small):
    """Adds the products of two pairs of (high, low) tiles to two sums, which both count in the low parts' scale.

    Tensor cores truncate as they add. So each step's product of the high parts starts from zero.
    """
    step = tl.dot(a[0], b[0])
    small = tl.dot(a[0], b[1], tl.dot(a[1], b[0], small))
    return large + step * LOW_SCALE, small


@jit
def join_sums(large, small):
    """The product of the scaled lines, and a size that the magnitudes of its terms are sure to come near."""
    total = (large + small) * (1 / LOW_SCALE)
    return total, tl.abs(total) + tl.abs(small)  # either sum may cancel by chance, but seldom both


@jit
def read_lines(lines, layout, batch, first, COUNT: tl.constexpr):
    """The units and the floors of some lines, each as a column."""
    corner = broadcast(batch, layout[0]) + (first, 0)
    return gather(lines, layout, (0,) + corner, COUNT, 1), gather(lines, layout, (1,) + corner, COUNT, 1)


@jit
def unscale(total, size, lines, layouts, corner):
    """A tile of the true product, with NaN where its size is under the floors of a's line and of b's."""
    row_units, row_floors = read_lines(lines[0], layouts[0], corner[:-2], corner[-2], total.shape[0])
    column_units, column_floors = read_lines(lines[1], layouts[1], corner[:-2], corner[-1], total.shape[1])
    # In this order nothing underflows early. What overflows becomes NaN, which no activation hides.
    total = total * tl.maximum(row_units, column_units.T) * tl.minimum(row_units, column_units.T)
    is_trusted = (size >= row_floors + column_floors.T) & (tl.abs(total) < float("inf"))
    return tl.where(is_trusted, total, float("nan"))
