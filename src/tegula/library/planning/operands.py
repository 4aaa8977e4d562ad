"""An array as a plan sees it: everything but its address. Transposing or broadcasting one moves no data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.driver.dlpack import row_major_strides, shown_to_numpy
from tegula.ir.types import Scalar, Shape

_ANY_ADDRESS = 1 << 60


class Operand(NamedTuple):
    slot: int  # its place among the arrays of a call
    name: str
    element: Scalar
    shape: Shape
    strides: tuple[int, ...]  # in elements
    aligned: bool = True  # whether its address is a multiple of 16

    def __str__(self) -> str:
        return f"{self.name} of shape {self.shape}"

    @property
    def layout(self) -> tuple[Shape, tuple[int, ...]]:
        return self.shape, self.strides

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "Operand":
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def transposed(self) -> "Operand":
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def permuted(self, order: Sequence[int]) -> "Operand":
        return self.viewed([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def with_axis(self, place: int) -> "Operand":
        """With an axis of size 1 at `place`, which counts from the end of the new shape: -1 is last."""
        cut = len(self.shape) + 1 + place
        return self.viewed((*self.shape[:cut], 1, *self.shape[cut:]), (*self.strides[:cut], 0, *self.strides[cut:]))

    def with_outer_axes(self, shape: Sequence[int], strides: Sequence[int]) -> "Operand":
        """With these axes in place of all but its last."""
        return self.viewed((*shape, self.shape[-1]), (*strides, self.strides[-1]))

    def broadcast(self, shape: Shape) -> "Operand":
        own = [stride if side != 1 else 0 for side, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed(shape, [0] * (len(shape) - len(own)) + own)

    def compacted(self) -> "Operand":
        """With a size of 1 for each batch axis along which it only repeats."""
        batch = [side if stride else min(side, 1) for side, stride in zip(self.shape[:-2], self.strides, strict=False)]
        return self.viewed((*batch, *self.shape[-2:]), self.strides)

    def tidied(self) -> "Operand":
        """A side of 1 may have any stride. This gives it the one that looks most like an ordinary matrix's."""
        rows, columns = self.shape[-2:]
        *outer, down, across = self.strides
        if columns == 1:
            across = 1 if down != 1 or rows == 1 else round_up(rows, 16)
        if rows == 1:
            down = 1 if across != 1 else round_up(columns, 16)
        return self.viewed(self.shape, (*outer, down, across))

    @property
    def by_columns(self) -> bool:
        return self.strides[-2] == 1 and self.strides[-1] != 1

    @property
    def vector_width(self) -> int:
        """The most elements, up to 16 bytes, on multiples of which its rows, or its columns, start and end."""
        shape, (*others, inner) = (self.transposed() if self.by_columns else self).layout
        steps = [step for side, step in zip(shape, others, strict=False) if side > 1]
        return math.gcd(16 // self.element.size, shape[-1], *steps) if self.aligned and inner == 1 else 1

    @property
    def whole_vectors(self) -> bool:
        """Whether its rows, or its columns, are contiguous and start at multiples of 16 bytes, as TMA needs."""
        shape, (*others, inner) = (self.transposed() if self.by_columns else self).layout
        steps = [step * self.element.size for side, step in zip(shape, others, strict=False) if side > 1]
        return self.aligned and inner == 1 and all(step > 0 and step % 16 == 0 for step in steps)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two indices may share an element: some axis does not step over all that the finer ones cover."""
        covered = 1
        for stride, side in sorted((abs(stride), side) for side, stride in zip(*self.layout, strict=True) if side > 1):
            if stride < covered:
                return 0 not in self.shape
            covered += stride * (side - 1)
        return False

    def shares_bytes(self, other: "Operand", distance: int) -> bool:
        """Whether it has a byte in common with an array that starts `distance` bytes after it."""
        first = shown_to_numpy(_ANY_ADDRESS, self.element.size, *self.layout, read_only=True)
        second = shown_to_numpy(_ANY_ADDRESS + distance, other.element.size, *other.layout, read_only=True)
        return bool(np.shares_memory(first, second))


class Result(NamedTuple):
    """What shape inference says of an array that an op gives."""

    shape: tuple[Any, ...]
    element: Scalar
    order: tuple[int, ...] | None = None  # of its axes in memory, outermost first; row-major if left out

    @property
    def strides(self) -> tuple[Any, ...]:
        order = self.order or range(len(self.shape))
        stored = row_major_strides(tuple(self.shape[axis] for axis in order))
        return tuple(stored[order.index(axis)] for axis in range(len(self.shape)))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def broadcast_shape(first: Shape, second: Shape) -> Shape | None:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    pairs = list(zip(*padded, strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        return None
    return tuple(right if left == 1 else left for left, right in pairs)


def merge_axes(shape: Shape, strides: Sequence[Sequence[int]]) -> tuple[Shape, list[tuple[int, ...]]]:
    """The fewest axes that walk several arrays of one shape in the same order. The last axis stays last."""
    axes = [(shape[-1], [each[-1] for each in strides])]
    for axis in reversed(range(len(shape) - 1)):
        if shape[axis] == 1:
            continue
        side, inner = axes[0]
        outer = [each[axis] for each in strides]
        if outer == [side * step for step in inner]:
            axes[0] = shape[axis] * side, inner
        else:
            axes.insert(0, (shape[axis], outer))
    return tuple(side for side, _ in axes), list(zip(*(steps for _, steps in axes), strict=True))
