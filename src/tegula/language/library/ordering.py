# mypy: ignore-errors
"""Sorting and reversing along an axis of any length.

The sort is the form of the bitonic network in which every comparator points the same way. Merging two sorted runs into
one of length 2^s first compares position i with its mirror image i ^ (2^s - 1), then with i ^ 2^(s-2), ... i ^ 1.
Padding that belongs last would never move in that network, so a comparator that reaches past the end is left out, and
no length is special. The steps are loops, so the code does not grow with the tile.
"""

import tegula.language as tl
from tegula.language.library.reductions import positions
from tegula.language.source import library_function
from tegula.language.tensors import axis_from


def _axis(x, dim):
    return axis_from(-1 if dim is None else dim, len(x.shape))


def _along(x, axis, part):
    return x[(slice(None),) * axis + (part,)]


@library_function
def _compare_and_exchange(x, bit, mirrored, axis, descending):
    """Orders each element with the one whose index differs in `bit`, and if `mirrored` in all lower ones too."""
    index = positions(x, axis)
    partner = index ^ tl.where(mirrored, 2 * bit - 1, bit)
    if x.shape[axis] & (x.shape[axis] - 1):
        partner = tl.where(partner < x.shape[axis], partner, index)
    other = tl.gather(x, partner, axis)
    holds_smaller = ((index & bit) != 0) if descending else ((index & bit) == 0)
    if x.dtype.is_floating():
        low = tl.where(holds_smaller, x, other)
        high = tl.where(holds_smaller, other, x)
        exchange = (high < low) | ((low != low) & (high == high))  # NaN counts as the largest value
        return tl.where(exchange, other, x)
    else:
        return tl.where(holds_smaller, tl.minimum(x, other), tl.maximum(x, other))


@library_function
def sort(x, dim=None, descending=False):
    """`x` sorted along `dim`, the last axis by default. NaN counts as the largest value."""
    axis: tl.constexpr = _axis(x, dim)
    for stage in range((x.shape[axis] - 1).bit_length()):
        for step in range(stage + 1):
            x = _compare_and_exchange(x, 1 << (stage - step), step == 0, axis, descending)
    return x


@library_function
def bitonic_merge(x, dim=None, descending=False):
    """Sorts a tile that first rises and then falls along `dim`, or is a rotation of such a one."""
    axis: tl.constexpr = _axis(x, dim)
    length: tl.constexpr = x.shape[axis]
    if length & (length - 1):
        x = sort(x, axis, descending)
    else:
        for step in range(1, length.bit_length()):
            x = _compare_and_exchange(x, length >> step, False, axis, descending)
    return x


@library_function
def topk(x, k, dim=None, descending=True):
    """The `k` largest elements along `dim`, the last axis by default, in order. Unless `descending`, the smallest."""
    axis: tl.constexpr = _axis(x, dim)
    tl.static_assert(k >= 1 and k <= x.shape[axis], "k must be from 1 to the length of the axis")
    return _along(sort(x, axis, descending), axis, slice(k))


@library_function
def flip(x, dim=None):
    """`x` reversed along `dim`, the last axis by default."""
    return _along(x, _axis(x, dim), slice(None, None, -1))
