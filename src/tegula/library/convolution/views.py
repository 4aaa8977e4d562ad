"""How a CPU's kernels are told where an array's elements lie: by loops, each with a stride in every array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tegula.language as tl
from tegula.library.planning.operands import merge_axes


class Loop(NamedTuple):
    """An axis of the product, with its strides in the two factors and in the result."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def size_of(loops: Sequence[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


def axes_of(loops: Sequence[Loop], array: str) -> tuple[tuple[int, int], ...]:
    """An array's (size, stride) pairs."""
    return tuple((max(loop.size, 1), getattr(loop, array)) for loop in loops)


def known(stride: int) -> Any:
    """The kernels are compiled again only for another stride of 1."""
    return tl.constexpr(1) if stride == 1 else stride


def merged_axes_of(loops: Sequence[Loop], array: str) -> tuple[tuple[int, Any], ...]:
    """They become one if they can, which shows the compiler a plain matrix."""
    pairs = axes_of(loops, array)
    sizes, strides = zip(*([pair for pair in pairs if pair[0] > 1] or [(1, 1)]), strict=True)
    merged, [steps] = merge_axes(sizes, [strides])
    return ((merged[0], known(steps[0])),) if len(merged) == 1 else pairs


class View(NamedTuple):
    """An array as a stack of matrices. Each index counts through some (size, stride) pairs."""

    start: int
    batches: Any
    rows: Any
    columns: Any
