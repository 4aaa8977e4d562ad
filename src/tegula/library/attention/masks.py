# mypy: ignore-errors
"""Which keys a query sees, and the loads of keys that stop at a sequence's length.

A query's *position* is its index, or with `lengths` the index of the key that it is aligned to. A *reach* of
(left, right) lets it see the keys from position - left to position + right. None is no limit, so causal is (None, 0).
"""

from typing import Any, NamedTuple

import tegula.language as tl
from tegula.library.planning.kernels import read, tiles
from tegula.runtime.jit import jit


class Band(NamedTuple):
    """The columns of the scores that a program's rows see. Each field is a range, as (begin, end)."""

    own: Any  # each row's, as two tiles of one column. Without a limit on the left, the first is None
    some: Any  # those that any row sees, over which the program loops
    every: Any  # those that all rows see, which need no mask


@jit
def sequence(lengths, lengths_stride, queries, keys):
    """How many keys the program's sequence has, and its first query's position."""
    if lengths is None:
        return keys, 0
    length = tl.minimum(tl.maximum(tl.load(lengths + tl.program_id(2) * lengths_stride), 0), keys)
    return length, length - queries


@jit
def span(lowest, highest, reach, length):
    """The indices from lowest - left to highest + right, as a range within `length`."""
    begin = 0 if reach[0] is None else tl.maximum(lowest - reach[0], 0)
    end = length if reach[1] is None else tl.minimum(highest + reach[1] + 1, length)
    return begin, end


@jit
def band_of(positions, lowest, highest, reach, length):
    begins, ends = span(positions[:, None], positions[:, None], reach, length)
    own = (None if reach[0] is None else begins, ends)
    return Band(own, span(lowest, highest, reach, length), span(highest, lowest, reach, length))


@jit
def band_of_block(first, reach, length, BLOCK: tl.constexpr):
    return band_of(first + tl.arange(0, BLOCK), first, first + BLOCK - 1, reach, length)


@jit
def band_of_keys(top, shift, reach, queries, length, BLOCK: tl.constexpr):
    """The queries that see a block of keys. None sees a key past the length."""
    own, some, every = band_of_block(top - shift, (reach[1], reach[0]), queries, BLOCK)
    present = top + tl.arange(0, BLOCK)[:, None] < length
    return Band(
        (own[0], tl.where(present, own[1], 0)),
        (some[0], tl.where(top < length, some[1], 0)),
        (every[0], tl.where(top + BLOCK <= length, every[1], 0)),
    )


@jit
def masked(tile, band, start, other):
    """A tile of the columns from `start`, with `other` where a row does not see one. Most tiles need no work."""
    if start < band.every[0] or start + tile.shape[1] > band.every[1]:
        offsets = tl.arange(0, tile.shape[1])[None, :]
        visible = offsets < band.own[1] - start
        if band.own[0] is not None:
            visible &= offsets >= band.own[0] - start
        tile = tl.where(visible, tile, other)
    return tile


@jit
def load_keys(array, layout, corner, length, ROWS: tl.constexpr, DIM: tl.constexpr):
    """Rows of k or v, with zeros past `length`, if given. A cache may hold NaN there, which no weight would remove."""
    if length is None:
        return read(tiles(array, layout, ROWS, DIM), (*corner, 0))
    shape, strides = layout
    array += corner[0] * strides[0] + corner[1] * strides[1] + corner[2] * strides[2]
    rows = tl.arange(0, ROWS)[:, None]
    features = tl.arange(0, DIM)[None, :]
    inside = (rows < length - corner[2]) & (features < shape[3])
    return tl.load(array + rows * strides[2] + features * strides[3], inside)
