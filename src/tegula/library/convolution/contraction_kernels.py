# mypy: ignore-errors
"""A CPU's convolutions: products in which a row, a step along K or a batch is an index into several axes at once.

contractions.py says how each pass becomes one. An array comes as a pointer and a `View`.
"""

import tegula.language as tl
from tegula.library.convolution.kernels import divided
from tegula.library.matmul.kernels import finish
from tegula.library.planning.kernels import multiply, own_corner, unravel
from tegula.runtime.jit import jit


@jit(
    do_not_specialize=["a_view", "b_view", "c_view", "bias_layout", "sizes", "height", "slice_depth", "grid", "groups"]
)
def contraction(
    a, b, c, bias, a_view, b_view, c_view, bias_layout, sizes, height, slice_depth, grid, groups,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c = a b + bias. `sizes` are M, N and K, of which a program takes `height` rows and `slice_depth` of K.

    `grid` counts the slices of K, the tiles down, the batches and the tiles across. c has batches for each slice.
    """
    own_slice, down, batch, across = unravel(tl.program_id(0), grid)
    top = down * height
    left = across * BLOCK_N
    rows = top + tl.arange(0, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)
    has_row = rows < tl.minimum(top + height, sizes[0])
    has_column = columns < sizes[1]
    a += a_view.start + offsets(batch, a_view.batches)
    a += offsets(rows, a_view.rows)[:, None]
    b += b_view.start + offsets(batch, b_view.batches)
    b += offsets(columns, b_view.columns)[None, :]

    first = own_slice * slice_depth
    end = tl.minimum(first + slice_depth, sizes[2])
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for start in range(first, end, BLOCK_K):
        steps = start + tl.arange(0, BLOCK_K)
        a_tile = tl.load(a + offsets(steps, a_view.columns)[None, :], has_row[:, None] & (steps < end)[None, :])
        b_tile = tl.load(b + offsets(steps, b_view.rows)[:, None], (steps < end)[:, None] & has_column[None, :])
        total = multiply(a_tile, b_tile, total, PRECISION)

    total = finish(total, c, bias, bias_layout, (batch % groups * sizes[1] + left,), None)
    c += c_view.start + offsets(own_slice * grid[2] + batch, c_view.batches)
    c += offsets(rows, c_view.rows)[:, None]
    tl.store(c + offsets(columns, c_view.columns)[None, :], total, has_row[:, None] & has_column[None, :])


@jit
def offsets(index, axes):
    """Where an index lies that counts through these (size, stride) pairs."""
    total = 0
    for axis in tl.static_range(len(axes) - 1, 0, -1):
        index, position = divided(index, axes[axis][0])
        total += position * axes[axis][1]
    return total + index * axes[0][1]


@jit(do_not_specialize=["axes", "line", "lines", "pitch"])
def pad(x, copy, axes, line, lines, pitch, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Copies x into the middle of zeros. `axes` and the innermost `line` are (padded size, padding, size, stride)."""
    top, left = own_corner((line[0],), ROWS, COLUMNS)
    rows = top + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    copy += rows * pitch
    rest = rows
    inside = rows < lines
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        padded, padding, size, stride = axes[axis]
        rest, position = divided(rest, padded)
        inside &= (position >= padding) & (position < padding + size)
        x += (position - padding) * stride
    padded, padding, size, stride = line
    if padded > size:
        tl.store(copy + left + columns, 0, (rows < lines) & (left + columns < padded))
    # The values go over the zeros, from the first of them on. A mask that began with the padding would be slower.
    columns += tl.maximum(left, padding)
    has_value = columns < tl.minimum(left + COLUMNS, padding + size)
    values = tl.load(x + (columns - padding) * stride, inside & has_value)
    tl.store(copy + columns, values, (rows < lines) & has_value)


@jit(do_not_specialize=["plane_axes", "x_axes", "copy_axes", "planes", "area", "pitch", "origin"])
def pad_planes(
    x, copy, plane_axes, x_axes, copy_axes, planes, area, pitch, origin, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The same for channels-first images with short lines. Each plane's pixels are scattered over its zeros."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    x += offsets(rows, plane_axes)
    copy += rows * pitch
    for left in range(0, pitch, COLUMNS):
        tl.store(copy + left + columns, 0, (rows < planes) & (left + columns < pitch))
    for left in range(0, area, COLUMNS):
        inside = (rows < planes) & (left + columns < area)
        values = tl.load(x + offsets(left + columns, x_axes), inside)
        tl.store(copy + origin + offsets(left + columns, copy_axes), values, inside)
