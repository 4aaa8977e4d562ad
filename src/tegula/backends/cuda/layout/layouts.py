"""Which thread holds which element of a tile.

Each axis is a product of factors, outermost first. A 64x16 wgmma accumulator is

    rows    = 4 warps x 2 registers x 8 lanes
    columns = 2 registers x 4 lanes x 2 registers

Factors need not be powers of two. Where their product exceeds the side, the excess is padding that holds anything.
Threads that differ only in digits which no factor uses hold copies, and the first of them owns the element.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tegula.backends.cuda.layout.indices import ZERO, Index, IndexVariable, Point, remembered
from tegula.ir.types import Shape

WARP = 32


class Factor(NamedTuple):
    size: int
    stride: int = 0  # between the numbers of its threads, or 0 for a factor that lies in registers

    def __str__(self) -> str:
        if not self.stride:
            return f"{self.size} registers"
        if self.stride >= WARP:
            return f"{self.size} warps"
        return f"{self.size} threads" if self.stride * self.size > WARP else f"{self.size} lanes"


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1].stride == factor.stride * factor.size:
            merged[-1] = Factor(merged[-1].size * factor.size, factor.stride)
        elif factor.size > 1:
            merged.append(factor)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """A thread's registers are numbered in row-major order of the register factors."""

    axes: tuple[tuple[Factor, ...], ...]
    threads: int

    @staticmethod
    def build(axes: Iterable[Iterable[Factor]], threads: int) -> "Layout":
        return Layout(tuple(map(_merged, axes)), threads)

    @staticmethod
    def visiting(point: Point, threads: int) -> "Layout | None":
        """The layout that holds just what threads reach at a point as its static variables run, if there is one."""
        axes = []
        for index in point:
            weight = 1
            factors = []
            for digit in reversed(index.digits):
                variable = digit.variable
                if digit.weight != weight or variable.opaque or not (variable.static or variable.name == "thread"):
                    return None
                if not variable.static and (threads % (digit.divisor * digit.size) or threads != variable.extent):
                    return None
                factors.append(Factor(digit.size, 0 if variable.static else digit.divisor))
                weight *= digit.size
            axes.append(factors[::-1])
        return None if any(index.constant for index in point) else Layout.build(axes, threads)

    @property
    def thread(self) -> Index:
        return Index.of(IndexVariable("thread", self.threads))

    @cached_property
    def extents(self) -> Shape:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.axes)

    @cached_property
    def registers(self) -> int:
        return math.prod(factor.size for axis in self.axes for factor in axis if not factor.stride)

    def run(self, axis: int) -> int:
        """How many neighbours along the axis a thread holds."""
        factors = self.axes[axis]
        return factors[-1].size if factors and not factors[-1].stride else 1

    def factors(self) -> Iterator[tuple[int, int, Factor]]:
        """Each factor with its axis and its weight there, innermost first."""
        for axis in reversed(range(len(self.axes))):
            weight = 1
            for factor in reversed(self.axes[axis]):
                yield axis, weight, factor
                weight *= factor.size

    @remembered
    def point(self, register: Index, thread: Index | None = None, vector: tuple[int, int] = (0, 1)) -> Point:
        """The element in a register. Given a vector's (axis, width), it is the first of that numbered vector."""
        point = [ZERO] * len(self.axes)
        for axis, weight, factor in self.factors():
            if factor.stride:
                digit = (thread or self.thread) // factor.stride % factor.size
            else:
                width = vector[1] if (axis, weight) == (vector[0], 1) else 1
                register, digit = divmod(register, factor.size // width)
                digit *= width
            point[axis] += digit * weight
        return tuple(point)

    def any_point(self) -> Point:
        return self.point(Index.of(IndexVariable("register", self.registers, static=True)))

    @remembered
    def locate(self, point: Point) -> tuple[Index, Index]:
        """The register that holds an element, and the thread that owns it."""
        register = ZERO
        owner = ZERO
        stride = 1
        for axis, weight, factor in self.factors():
            digit = point[axis] // weight % factor.size
            if factor.stride:
                owner += digit * factor.stride
            else:
                register = register + digit * stride
                stride = stride * factor.size
        return register, owner

    @cached_property
    def owner(self) -> Index:
        """The first thread that holds what this one does."""
        return self.locate(self.point(ZERO))[1]

    def with_axis(self, axis: int, *replacements: Iterable[Factor]) -> "Layout":
        """The layout with one axis replaced by none, one or several."""
        return Layout.build((*self.axes[:axis], *replacements, *self.axes[axis + 1 :]), self.threads)

    def resized(self, axis: int, side: int) -> "Layout | None":
        """The same with another side, if only the outermost registers need to change."""
        factors = self.axes[axis]
        inner = factors[1:] if factors and not factors[0].stride else factors
        count, rest = divmod(side, math.prod(factor.size for factor in inner))
        return None if rest else self.with_axis(axis, (Factor(count), *inner))

    def __str__(self) -> str:
        return " by ".join(f"({' x '.join(map(str, axis)) or 1})" for axis in self.axes) or "a scalar"


def blocked(shape: Shape, threads: int, order: Sequence[int] | None = None, width: int = 1) -> Layout:
    """Deals a tile out `width` neighbours at a time, to threads that run along the axes in `order`, fastest first."""
    if order is None:
        order = range(len(shape))[::-1]
    order = [axis for axis in order if shape[axis] > 1]
    axes: list[list[Factor]] = [[] for _ in shape]
    even = threads & -threads  # the greatest power of two that divides them
    used = 1
    for at, axis in enumerate(order):
        run = width if at == 0 else 1
        count = -(-shape[axis] // run)
        dividing = count & -count
        covering = 1 << (count - 1).bit_length()
        rest = math.prod(shape[later] for later in order[at + 1 :])
        # Padding wastes threads, so prefer a factor of the side while later axes can employ the others.
        wanted = dividing if dividing >= 4 and dividing * rest * used >= even else covering
        spread = min(even // used, wanted)
        axes[axis] = [Factor(-(-count // spread)), Factor(spread, used), Factor(run)]
        used *= spread
    # Of 12 warps, the factor of 3 goes to the slowest axis that has it.
    odd = threads // even
    for axis in reversed(order):
        outermost = axes[axis][0]
        if used == even and outermost.size % odd == 0:
            axes[axis][:1] = [Factor(outermost.size // odd), Factor(odd, used)]
            break
    return Layout.build(axes, threads)
