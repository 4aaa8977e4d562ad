# mypy: ignore-errors
"""The kernels of `grouped_matmul`. Only the device knows where the groups end, so a small kernel deals out the work.

It cuts each group's rows into tiles, and a group's tiles into *bands* of up to GROUP_M. The programs of a band go down
before they go across, and so share one group's matrix in the cache. The table has a *slot* for each tile of rows that
there could be. With tiles of 128 rows and ends (200, 210), the slots hold rows 0-128, 128-200, 200-210, and then the
rows after the last group, as a group of their own.
"""

import tegula.language as tl
from tegula.library.planning.kernels import grouped, multiply, tiles, write
from tegula.library.scales.kernels import scaled_sum
from tegula.runtime.jit import jit

FIELDS = tl.constexpr(5)  # of a slot: its group, and its band's first slot, slots, first row and end
_CHUNK = tl.constexpr(256)


@jit
def larger(x, y):
    return tl.maximum(x, y)


@jit
def ends_before(ends, ends_stride, first, group, rows):
    """A chunk of the ends before the group's own, kept within the rows. The others are 0."""
    indices = first + tl.arange(0, _CHUNK)
    return tl.minimum(tl.maximum(tl.load(ends + indices * ends_stride, (indices >= 0) & (indices < group)), 0), rows)


@jit
def find_bounds(ends, bounds, ends_stride, rows):
    """bounds[g] is where group g starts, for one program g more than there are groups. They never fall."""
    start = tl.zeros((), bounds.dtype.element_ty)
    for first in range(0, tl.program_id(0), _CHUNK):
        start = tl.maximum(start, tl.max(ends_before(ends, ends_stride, first, tl.program_id(0), rows)))
    tl.store(bounds + tl.program_id(0), start)


@jit
def deal_tiles(ends, table, ends_stride, groups, rows, slots, BLOCK_M: tl.constexpr, GROUP_M: tl.constexpr):
    """Each program fills the slots of a group. One more takes the rows after the last group, and all slots left."""
    group = tl.program_id(0)
    start = tl.zeros((), table.dtype.element_ty)
    first_slot = start
    for first in range(0, group, _CHUNK):
        starts = tl.associative_scan(ends_before(ends, ends_stride, first - 1, group, rows), 0, larger)
        starts = tl.maximum(starts, start)
        stops = tl.maximum(starts, ends_before(ends, ends_stride, first, group, rows))
        first_slot += tl.sum(tl.cdiv(stops - starts, BLOCK_M))
        start = tl.max(stops)
    end = tl.minimum(tl.maximum(tl.load(ends + group * ends_stride, group < groups, rows), start), rows)
    count = tl.where(group < groups, tl.cdiv(end - start, BLOCK_M), slots - first_slot)
    for first in range(0, count, _CHUNK):
        own = first + tl.arange(0, _CHUNK)
        band = own // GROUP_M * GROUP_M
        fields = (group, first_slot + band, tl.minimum(count - band, GROUP_M), start + band * BLOCK_M, end)
        for field in tl.static_range(FIELDS):
            tl.store(table + (first_slot + own) * FIELDS + field, fields[field], own < count)


@jit
def rows_of(array, layout, top, end, left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The pointers and the mask of a tile that stops at a group's end."""
    shape, strides = layout
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    array += top * strides[0] + left * strides[1]
    return array + rows * strides[0] + columns * strides[1], (rows < end - top) & (columns < shape[1] - left)


@jit
def grouped_product(
    a, b, c, table, a_scales, b_scales, a_layout, b_layout, c_layout, scale_layouts, factor: tl.float64,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCKS: tl.constexpr, SCALING: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c = a b[group], with a program for each slot and each tile across."""
    groups, k, _ = b_layout[0]
    across = tl.cdiv(c_layout[0][1], BLOCK_N)
    slot = table + tl.program_id(0) // across * FIELDS
    group = tl.load(slot)
    within = tl.program_id(0) - tl.load(slot + 1) * across
    height = tl.load(slot + 2)
    top = tl.load(slot + 3) + within % height * BLOCK_M
    left = within // height * BLOCK_N

    is_group = group < groups
    corners = ((top,), (group, left))
    total = scaled_sum(
        tiles(a, a_layout, BLOCK_M, BLOCK_K), tiles(b, b_layout, BLOCK_K, BLOCK_N), corners,
        0, tl.where(is_group, tl.cdiv(k, BLOCK_K), 0), (a_scales, b_scales), scale_layouts, corners, factor,
        BLOCKS, SCALING, SUM, PRECISION, False,
    )  # fmt: skip
    if SCALING is not None:
        total = tl.where(is_group, total, 0)  # the scales of rows that no group has may be NaN
    pointers, inside = rows_of(c, c_layout, top, tl.load(slot + 4), left, BLOCK_M, BLOCK_N)
    tl.store(pointers, total.to(c.dtype.element_ty), inside)


@jit
def outer_products(
    a, b, c, bounds, a_layout, b_layout, c_layout,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c[group] = aᵀ b over the group's rows, on a grid of (tiles, groups). It is the matrices' gradient."""
    _, m, n = c_layout[0]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), GROUP_M)
    group = tl.program_id(1)
    end = tl.load(bounds + group + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for top in range(tl.load(bounds + group), end, BLOCK_K):
        a_pointers, in_a = rows_of(a, a_layout, top, end, tile_m * BLOCK_M, BLOCK_K, BLOCK_M)
        b_pointers, in_b = rows_of(b, b_layout, top, end, tile_n * BLOCK_N, BLOCK_K, BLOCK_N)
        total = multiply(tl.load(a_pointers, in_a).T, tl.load(b_pointers, in_b), total, PRECISION)
    write(tiles(c, c_layout, BLOCK_M, BLOCK_N), (group, tile_m * BLOCK_M, tile_n * BLOCK_N), total)
