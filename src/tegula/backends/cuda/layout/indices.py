"""Index expressions that stay simple under division, so that layouts can be compared and printed.

An index is a constant plus digits, each `variable / divisor % size * weight`. Dividing one only regroups its digits:

    (thread * 8 + i % 8) / 64    is    thread / 8

Where digits do not line up with the divisor, the expression becomes an opaque variable: right, but mute.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

# Emission asks for the same few thousand results over and over.
remembered = lru_cache(maxsize=4096)


class IndexVariable(NamedTuple):
    name: str  # C++ source
    extent: int  # it is less than this, and not negative
    static: bool = False  # a constant once loops are unrolled, and so able to index registers
    opaque: bool = False


class Digit(NamedTuple):
    weight: int
    variable: IndexVariable
    divisor: int
    size: int

    @property
    def is_leading(self) -> bool:
        return self.divisor * self.size >= self.variable.extent

    def __str__(self) -> str:
        text = self.variable.name
        if self.divisor > 1:
            text += f" / {self.divisor}"
        if not self.is_leading:
            text += f" % {self.size}"
        if self.weight > 1:
            text += f" * {self.weight}"
        return text


@dataclass(frozen=True)
class Index:
    digits: tuple[Digit, ...] = ()  # heaviest first
    constant: int = 0

    @staticmethod
    @remembered
    def of(variable: IndexVariable) -> "Index":
        return Index.sum([Digit(1, variable, 1, variable.extent)])

    @staticmethod
    def sum(digits: Iterable[Digit], constant: int = 0) -> "Index":
        """Neighbouring digits of one variable become one: `x / 4 * 4 + x % 4` is `x`."""
        merged: list[Digit] = []
        for digit in sorted(digit for digit in digits if digit.size > 1 and digit.weight):
            for at, low in enumerate(merged):
                if digit[:3] == (low.weight * low.size, low.variable, low.divisor * low.size):
                    merged[at] = low._replace(size=low.size * digit.size)
                    break
            else:
                merged.append(digit)
        return Index(tuple(reversed(merged)), constant)

    @property
    def limit(self) -> int:
        """One more than its greatest value."""
        return self.constant + sum(digit.weight * (digit.size - 1) for digit in self.digits) + 1

    @property
    def static(self) -> bool:
        return all(digit.variable.static for digit in self.digits)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.digits, self.constant + other)
        if not other.digits or not self.digits:
            return Index(self.digits or other.digits, self.constant + other.constant)
        return Index.sum(self.digits + other.digits, self.constant + other.constant)

    @remembered
    def __mul__(self, factor: int) -> "Index":
        digits = (digit._replace(weight=digit.weight * factor) for digit in self.digits)
        return Index.sum(digits, self.constant * factor)

    @remembered
    def __divmod__(self, radix: int) -> "tuple[Index, Index]":
        high = []
        low = []
        for digit in self.digits:
            fitting = radix // digit.weight
            if digit.weight % radix == 0:
                high.append(digit._replace(weight=digit.weight // radix))
            elif radix % digit.weight == 0 and digit.size > fitting and (digit.size % fitting == 0 or digit.is_leading):
                # The radix falls inside this digit, and cuts it in two.
                high.append(Digit(1, digit.variable, digit.divisor * fitting, -(-digit.size // fitting)))
                low.append(digit._replace(size=fitting))
            else:
                low.append(digit)
        quotient = Index.sum(high, self.constant // radix)
        rest = Index.sum(low, self.constant % radix)
        if rest.limit <= radix:
            return quotient, rest
        carry, rest = divmod(opaque(f"({rest})", rest.limit, rest.static), radix)
        return quotient + carry, rest

    def __floordiv__(self, radix: int) -> "Index":
        return divmod(self, radix)[0]

    def __mod__(self, radix: int) -> "Index":
        return divmod(self, radix)[1]

    def __str__(self) -> str:
        terms = [str(digit) for digit in self.digits]
        if self.constant or not terms:
            terms.append(str(self.constant))
        return " + ".join(terms)


def opaque(source: str, extent: int, static: bool = False) -> Index:
    return Index.of(IndexVariable(source, extent, static, opaque=True))


ZERO = Index()
Point: TypeAlias = tuple[Index, ...]  # a place in a tile


def moved(point: Point, axis: int, by: Index | int) -> Point:
    return tuple(index + by if each == axis else index for each, index in enumerate(point))


def placed(point: Point, axis: int, index: Index) -> Point:
    return (*point[:axis], index, *point[axis + 1 :])
