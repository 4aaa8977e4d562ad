# mypy: ignore-errors
# ruff: noqa: RUF005
"""A CPU's convolutions: products in which a row, a step along K or a batch is an index into several axes at once.

contractions.py says how each pass becomes one. An array comes as a pointer and a `View`.
"""

import tegula.language as tl
from tegula.library.convolution.cpu.line_kernels import share_of
from tegula.library.convolution.kernels import divided, product_of
from tegula.library.matmul.kernels import finish
from tegula.library.planning.kernels import multiply, own_corner, unravel
from tegula.runtime.jit import jit


@jit(do_not_specialize=["a_view", "b_view", "c_view", "bias_layout", "batch_sizes", "height", "width", "grid"])
def contraction(
    a, b, c, bias, tasks, a_view, b_view, c_view, bias_layout, batch_sizes, height, width, grid,
    RANKS: tl.constexpr, ROW_RUN: tl.constexpr, STEP_RUN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c = a b + bias, of `width` columns, in tiles of up to `height` rows.

    `grid` counts slices of the passes and of the steps, tasks, tiles down a task, batches, and tiles across.
    A task has where the three arrays start, its first row and its end, and the sizes of the loops of its rows, passes,
    steps and columns, whose numbers are in RANKS. K is all the steps of every pass. c has batches for each slice.
    In a, each ROW_RUN rows are neighbours, and each STEP_RUN steps.
    """
    pass_slice, step_slice, number, down, batch, across = unravel(tl.program_id(0), grid)
    task = tasks + number * (5 + RANKS[0] + RANKS[1] + RANKS[2] + RANKS[3])
    (top, bottom), row_sizes, pass_sizes, step_sizes, column_sizes = fields(task + 3, (2,) + RANKS)
    top += down * height
    bottom = tl.minimum(bottom, top + height)
    left = across * BLOCK_N
    rows = top + tl.arange(0, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)
    has_row = (rows < bottom)[:, None]
    has_column = (columns < width)[None, :]
    a += tl.load(task) + offsets(batch, batch_sizes, a_view.batches)
    a = in_runs(a, top, tl.arange(0, BLOCK_M)[:, None], row_sizes, a_view.rows, ROW_RUN)
    b += tl.load(task + 1) + offsets(batch, batch_sizes, b_view.batches)
    b += offsets(columns, column_sizes, b_view.columns)[None, :]
    c += (
        tl.load(task + 2)
        + (pass_slice * grid[1] + step_slice) * c_view.passes[0]
        + offsets(batch, batch_sizes, c_view.batches)
    )
    c += offsets(rows, row_sizes, c_view.rows)[:, None]

    masks = has_row, has_column
    strides = a_view.columns, b_view.rows
    steps = *share_of(product_of(step_sizes), step_slice, grid[1], STEP_RUN), step_sizes, strides
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    if len(pass_sizes) == 0:
        total = add_steps(total, a, b, masks, *steps, BLOCK_K, STEP_RUN, PRECISION)
    else:
        for each in range(*share_of(product_of(pass_sizes), pass_slice, grid[0], 1)):
            factors = a + offsets(each, pass_sizes, a_view.passes), b + offsets(each, pass_sizes, b_view.passes)
            total = add_steps(total, *factors, masks, *steps, BLOCK_K, STEP_RUN, PRECISION)

    total = finish(total, c, bias, bias_layout, (batch % batch_sizes[-1] * width + left,), None)
    tl.store(c + offsets(columns, column_sizes, c_view.columns)[None, :], total, has_row & has_column)


@jit
def add_steps(
    total, a, b, masks, first, end, sizes, strides, BLOCK_K: tl.constexpr, RUN: tl.constexpr, PRECISION: tl.constexpr
):
    for start in range(first, end, BLOCK_K):
        steps = start + tl.arange(0, BLOCK_K)
        pointers = in_runs(a, start, tl.arange(0, BLOCK_K)[None, :], sizes, strides[0], RUN)
        a_tile = tl.load(pointers, masks[0] & (steps < end)[None, :])
        b_tile = tl.load(b + offsets(steps, sizes, strides[1])[:, None], (steps < end)[:, None] & masks[1])
        total = multiply(a_tile, b_tile, total, PRECISION)
    return total


@jit
def fields(record, COUNTS: tl.constexpr):
    """A tuple of numbers for each count."""
    groups = ()
    for group in tl.static_range(len(COUNTS)):
        numbers = ()
        for _ in tl.static_range(COUNTS[group]):
            numbers += (tl.load(record).to(tl.int32),)
            record += 1
        groups += (numbers,)
    return groups


@jit
def in_runs(array, first, within, sizes, strides, RUN: tl.constexpr):
    """Pointers for the indices `first + within`, written so that the compiler sees their runs."""
    return array + offsets(first + within // RUN * RUN, sizes, strides) + within % RUN


@jit
def offsets(index, sizes, strides):
    """Where an index lies that counts through loops of these sizes. With one stride, they are evenly spaced."""
    total = 0
    for axis in tl.static_range(len(strides) - 1, 0, -1):
        index, position = divided(index, sizes[axis])
        total += position * strides[axis]
    return total + index * strides[0]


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
