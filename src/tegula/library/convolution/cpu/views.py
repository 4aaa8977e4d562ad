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


def known(stride: int) -> Any:
    """The kernels are compiled again only for another stride of 1."""
    return tl.constexpr(1) if stride == 1 else stride


def strides_of(nests: Sequence[Sequence[Loop]], array: str) -> tuple[Any, ...]:
    """An array's strides in loops that differ only in their sizes. If one serves all, the compiler sees a matrix."""
    found = set()
    for loops in nests:
        if long := [(loop.size, getattr(loop, array)) for loop in loops if loop.size > 1]:
            sizes, strides = zip(*long, strict=True)
            found.add(merge_axes(sizes, [strides])[1][0])
    single, *others = found or [(1,)]
    if len(single) == 1 and not others:
        return (known(single[0]),)
    return tuple(getattr(loop, array) for loop in nests[0])


class View(NamedTuple):
    """An array as a stack of matrices: its strides in the loops that each index counts through."""

    batches: Any
    passes: Any  # of a factor. A result has one, from slice to slice
    rows: Any
    columns: Any
