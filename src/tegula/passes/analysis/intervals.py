"""Interval arithmetic whose ends the host works out from a launch's arguments and grid.

`program_id(0) * stride + arange(64)` lies between the ends

    min(stride, 0) * (grid[0] - 1)    and    max(stride, 0) * (grid[0] - 1) + 63

Nothing here wraps. Each end also knows its own limits over all launches, which often settle a question at once.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tegula.ir.recipes import DEEPEST, Recipe, truncated_quotient
from tegula.ir.types import I64, Scalar

_SMALL = 4  # every argument and every side of the grid, in the launch that `IntervalEnd.small` is for
_HOST_LEAST, _HOST_MOST = I64.limits
_LARGEST_RECIPE = 200  # operations. A recipe spells out each use of a part anew, so it could double with every step


class IntervalEnd(NamedTuple):
    recipe: Recipe
    least: int  # over all launches
    most: int
    # Its value in a small launch. It is infinite where the end is only a type's limit, as for a loaded index: no
    # launch would pass a test that such an end stays small.
    small: float
    operations: float = 0  # in the recipe. Infinite if one of them might overflow the host's 64 bits
    depth: int = 0

    @staticmethod
    def constant(number: int, small: float | None = None) -> "IntervalEnd":
        return IntervalEnd(number, number, number, number if small is None else small)

    @staticmethod
    def given(recipe: Recipe, least: int, most: int) -> "IntervalEnd":
        """An argument, or a side of the grid."""
        return IntervalEnd(recipe, least, most, min(_SMALL, most))

    @property
    def is_constant(self) -> bool:
        return self.least == self.most

    @property
    def is_computable(self) -> bool:
        return self.operations <= _LARGEST_RECIPE and self.depth < DEEPEST - 1  # a guard compares it, too

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.most)


ZERO = IntervalEnd.constant(0)
ONE = IntervalEnd.constant(1)


def _combined(
    name: str, a: IntervalEnd, b: IntervalEnd, function: Callable[[int, int], int], small: float
) -> IntervalEnd:
    """The function must take its extremes at the corners."""
    corners = [function(x, y) for x in (a.least, a.most) for y in (b.least, b.most)]
    least = min(corners)
    most = max(corners)
    if least == most:
        return IntervalEnd.constant(least, small)
    overflows = min(least, a.least, b.least) < _HOST_LEAST or max(most, a.most, b.most) > _HOST_MOST
    operations = math.inf if overflows else a.operations + b.operations + 1
    return IntervalEnd((name, a.recipe, b.recipe), least, most, small, operations, max(a.depth, b.depth) + 1)


def plus(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    if ZERO in (a, b):
        return b if a == ZERO else a
    return _combined("add", a, b, operator.add, _number(a.small + b.small))


def minus(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    return a if b == ZERO else _combined("sub", a, b, operator.sub, _number(a.small - b.small))


def times(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    if ONE in (a, b):
        return b if a == ONE else a
    return _combined("mul", a, b, operator.mul, _number(a.small * b.small))


def over(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    """The divisor is at least 1."""
    return a if b == ONE else _combined("div", a, b, truncated_quotient, _number(a.small / max(b.small, 1)))


def lesser(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    small = min(a.small, b.small)
    if a.most <= b.least or b.most <= a.least or a.recipe == b.recipe:
        return (a if a.most <= b.least else b)._replace(small=small)
    return _combined("min", a, b, min, small)


def greater(a: IntervalEnd, b: IntervalEnd) -> IntervalEnd:
    small = max(a.small, b.small)
    if a.least >= b.most or b.least >= a.most or a.recipe == b.recipe:
        return (a if a.least >= b.most else b)._replace(small=small)
    return _combined("max", a, b, max, small)


def _number(small: float) -> float:
    return 0 if math.isnan(small) else small


class Interval(NamedTuple):
    low: IntervalEnd
    high: IntervalEnd

    @staticmethod
    def between(low: int, high: int) -> "Interval":
        return Interval(IntervalEnd.constant(low), IntervalEnd.constant(high))

    @staticmethod
    def of_type(element: Scalar) -> "Interval":
        low, high = element.limits
        if element.bits <= 8:
            return Interval.between(low, high)
        return Interval(IntervalEnd.constant(low, -math.inf if low else 0), IntervalEnd.constant(high, math.inf))

    @property
    def is_point(self) -> bool:
        """Whether the host knows the very value."""
        return self.low.recipe == self.high.recipe

    @property
    def is_nonnegative(self) -> bool:
        return self.low.least >= 0

    @property
    def magnitude(self) -> IntervalEnd:
        return self.high if self.is_nonnegative else greater(self.high, minus(ZERO, self.low))

    def computable(self) -> "Interval":
        """With its limit in the place of an end that the host should not compute."""
        low, high = self
        if low.is_computable and high.is_computable:
            return self
        if not low.is_computable:
            low = IntervalEnd.constant(low.least, -math.inf if low.least < 0 else 0)
        if not high.is_computable:
            high = IntervalEnd.constant(high.most, math.inf if high.most > 0 else 0)
        return Interval(low, high)


def hull(a: Interval, b: Interval) -> Interval:
    return Interval(lesser(a.low, b.low), greater(a.high, b.high))


def around_zero(magnitude: IntervalEnd) -> Interval:
    return Interval(minus(ZERO, magnitude), magnitude)


def total(a: Interval, b: Interval) -> Interval:
    return Interval(plus(a.low, b.low), plus(a.high, b.high))


def negation(a: Interval) -> Interval:
    return Interval(minus(ZERO, a.high), minus(ZERO, a.low))


def product(a: Interval, b: Interval) -> Interval:
    if a.is_point and b.is_point:
        end = times(a.low, b.low)
        return Interval(end, end)
    if not b.is_nonnegative:
        a, b = b, a
    if not b.is_nonnegative:
        if a.high.most <= 0 or b.high.most <= 0:
            negative, other = (a, b) if a.high.most <= 0 else (b, a)
            return negation(product(other, negation(negative)))
        # Either factor could be negative, but as sizes they rarely are. In a launch where neither is, this low end
        # is 0, so a guard on the product's sign holds.
        lows = [times(lesser(x.low, ZERO), greater(y.high, ZERO)) for x, y in ((a, b), (b, a))]
        return Interval(lesser(*lows), times(a.magnitude, b.magnitude))
    if a.is_nonnegative or b.is_point:
        return Interval(times(a.low, b.low), times(a.high, b.high))
    return Interval(times(lesser(a.low, ZERO), b.high), times(greater(a.high, ZERO), b.high))


def quotient(a: Interval, b: Interval) -> Interval:
    """Division by 0 has no defined result, so any interval will do for it."""
    if not b.is_nonnegative:
        return around_zero(a.magnitude)
    least = greater(b.low, ONE)
    most = greater(b.high, ONE)
    if a.is_nonnegative or b.is_point:
        return Interval(over(a.low, most), over(a.high, least))
    return Interval(over(lesser(a.low, ZERO), least), over(greater(a.high, ZERO), least))


def remainder(a: Interval, b: Interval) -> Interval:
    """It has the dividend's sign, and is smaller than the divisor."""
    largest = greater(minus(b.magnitude, ONE), ZERO)
    low = greater(lesser(a.low, ZERO), minus(ZERO, largest))
    high = lesser(a.high if a.is_nonnegative else greater(a.high, ZERO), largest)
    return Interval(low, high)
