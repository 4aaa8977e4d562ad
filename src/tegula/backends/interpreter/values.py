"""What the interpreter holds for a value: a NumPy array or scalar, wrapped in Traced if the checks must know more."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tegula.ir.dtypes import dtype_named
from tegula.ir.nodes import Op
from tegula.ir.types import Element, Pointer

Array: TypeAlias = Any  # an array of any rank, or a NumPy scalar. Nothing changes one in place

NO_ORIGIN = -1


class Traced(NamedTuple):
    """A tile of pointers, or of integers of which some have overflowed on their way to an address."""

    data: Array
    origin: Array = NO_ORIGIN  # the extent that the pointers come from: one int for all, or an array
    exact: Array = None  # what `data` would be if `overflowed` had had 64 bits
    overflowed: Op | None = None


class Fault(Exception):
    """A program's mistake, in the element with the given row-major index. The program adds who made it, and where."""

    def __init__(self, deed: str, advice: str = "", element: int | None = None, op: Op | None = None) -> None:
        self.deed = deed
        self.advice = advice
        self.element = element
        self.op = op


class OutOfBounds(Fault):
    """An access outside the array that its pointer came from, or outside every array."""


def plain(value: Array | Traced) -> Array:
    return value.data if type(value) is Traced else value


def dtype_of(element: Element) -> np.dtype:
    return dtype_named("int64" if isinstance(element, Pointer) else element.numpy)


def bits_of(tile: Array) -> Array:
    return np.asarray(tile).view(f"u{tile.dtype.itemsize}")
