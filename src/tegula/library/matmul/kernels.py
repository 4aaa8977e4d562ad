# mypy: ignore-errors
# ruff: noqa: RUF005
"""The dense products, for every device. planning/kernels.py says how arrays are passed."""

import tegula.language as tl
from tegula.library.parts.kernels import join_sums, multiply_parts, unscale
from tegula.library.planning.kernels import (
    broadcast,
    gather,
    grouped,
    multiply,
    own_corner,
    read,
    scatter,
    tiles,
    unravel,
    write,
)
from tegula.runtime.jit import jit

GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@jit(do_not_specialize=["share"])
def product(
    a, b, c, bias, lines, a_layout, b_layout, c_layout, bias_layout, lines_layouts, slice_steps, share,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr,
    SHARES_K: tl.constexpr = False, SCATTERS: tl.constexpr = False,
    EVICT_A: tl.constexpr = "", EVICT_B: tl.constexpr = "",
):  # fmt: skip
    """c = activation(a b + bias), on a grid of (tiles, batches, slices of K).

    With `slice_steps`, each slice takes that many steps along K, and c has a leading axis for their partial sums.
    With SHARES_K, the blocks of a cluster share those steps. With `lines`, a and b are float32 in parts.
    SCATTERS is for a c whose rows TMA cannot store. A `share` gives the rows, columns and depth that each program
    takes, for a CPU, where a tile may be partly filled at no cost.
    """
    m, n = c_layout[0][-2:]
    k = a_layout[0][-1]
    height, width = (BLOCK_M, BLOCK_N) if share is None else share[:2]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(m, height), tl.cdiv(n, width), GROUP_M)
    top, left = tile_m * height, tile_n * width
    batch = unravel(tl.program_id(1), c_layout[0][0 if slice_steps is None else 1 : -2])
    place = batch if slice_steps is None else (tl.program_id(2),) + batch
    start = 0
    first, last = 0, tl.cdiv(k, BLOCK_K)
    if share is not None:
        start = tl.program_id(2).to(tl.int64) * share[2]  # the last share may end past 2^31
        stop = tl.minimum(start + share[2], k)
        last = tl.cdiv(stop - start, BLOCK_K)
        a_layout = ending_at(a_layout, m, stop)
        b_layout = ending_at(b_layout, stop, n)
        c_layout = ending_at(c_layout, top + height, left + width)
    elif slice_steps is not None:
        first = tl.program_id(2) * slice_steps
        last = tl.minimum(first + slice_steps, last)

    a_tiles = tiles(a, a_layout, BLOCK_M, BLOCK_K)
    b_tiles = tiles(b, b_layout, BLOCK_K, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    small = total
    for step in tl.range(first, last, split_ctas=SHARES_K):
        a_corner = broadcast(batch, a_layout[0]) + (top, start + step * BLOCK_K)
        b_corner = broadcast(batch, b_layout[0]) + (start + step * BLOCK_K, left)
        if lines is None:
            total = multiply(read(a_tiles, a_corner, EVICT_A), read(b_tiles, b_corner, EVICT_B), total, PRECISION)
        else:
            a_parts = read(a_tiles, (0,) + a_corner), read(a_tiles, (1,) + a_corner)
            b_parts = read(b_tiles, (0,) + b_corner), read(b_tiles, (1,) + b_corner)
            total, small = multiply_parts(a_parts, b_parts, total, small)
    if lines is not None:
        total, size = join_sums(total, small)
        if slice_steps is None:  # only the whole sum shows whether tiny terms count
            total = unscale(total, size, lines, lines_layouts, batch + (top, left))

    total = finish(total, c, bias, bias_layout, batch + (top, left), ACTIVATION)
    if SCATTERS:  # `minimum` leaves the tile no more alignment than n has. A guard for TMA would fail
        scatter(c, c_layout, place + (top, tl.minimum(left, n)), total)
    else:
        write(tiles(c, c_layout, BLOCK_M, BLOCK_N), place + (top, left), total)


@jit
def ending_at(layout, rows, columns):
    shape, strides = layout
    return shape[:-2] + (tl.minimum(shape[-2], rows), tl.minimum(shape[-1], columns)), strides


@jit
def tiled_product(
    a, b, c, a_layouts, b_layouts, c_layouts, firsts_m, firsts_n, ks,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c[i][j] = the sum over k of a[i][k] b[k][j], where each grid of matrices is a tuple that goes row by row."""
    a_tiles = each_tiles(a, a_layouts, BLOCK_M, BLOCK_K)
    b_tiles = each_tiles(b, b_layouts, BLOCK_K, BLOCK_N)
    c_tiles = each_tiles(c, c_layouts, BLOCK_M, BLOCK_N)
    tile_m, tile_n = grouped(tl.program_id(0), firsts_m[-1], firsts_n[-1], GROUP_M)
    i, j = owner(tile_m, firsts_m), owner(tile_n, firsts_n)
    top, left = (tile_m - firsts_m[i]) * BLOCK_M, (tile_n - firsts_n[j]) * BLOCK_N
    columns: tl.constexpr = len(firsts_n) - 1

    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for k in range(len(ks)):
        for step in range(tl.cdiv(ks[k], BLOCK_K)):
            a_tile = a_tiles[i * len(ks) + k].load((top, step * BLOCK_K))
            b_tile = b_tiles[k * columns + j].load((step * BLOCK_K, left))
            total = multiply(a_tile, b_tile, total, PRECISION)
    write(c_tiles[i * columns + j], (top, left), total)


@jit
def each_tiles(arrays, layouts, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    descriptors = ()
    for index in tl.static_range(len(arrays)):
        descriptors += (tiles(arrays[index], layouts[index], ROWS, COLUMNS),)
    return descriptors


@jit
def owner(tile, firsts):
    """Which array a tile belongs to, given the first tile of each."""
    index = 0
    for each in tl.static_range(1, len(firsts) - 1):
        index += (tile >= firsts[each]).to(tl.int32)
    return index


@jit
def finish(total, result, bias, bias_layout, corner, ACTIVATION: tl.constexpr):
    """Adds the bias and applies the activation. A bias with one axis is the same in every row."""
    if result.dtype.element_ty.primitive_bitwidth == 64:  # or a wide bias, or an integer sum, would lose bits
        total = total.to(result.dtype.element_ty)
    elif total.dtype.is_int() and result.dtype.element_ty.is_floating():
        total = total.to(tl.float32)
    if bias is not None:
        shape, strides = bias_layout
        if len(shape) == 1:
            columns = corner[-1] + tl.arange(0, total.shape[1])
            total += tl.load(bias + columns * strides[0], columns < shape[0]).to(total.dtype)[None, :]
        else:
            total += gather(bias, bias_layout, corner, total.shape[0], total.shape[1]).to(total.dtype)
    if ACTIVATION == "relu":
        total = tl.where(total < 0, 0, total)  # `maximum` would lose a NaN
    elif ACTIVATION == "gelu":
        total *= normal_distribution(total)
    elif ACTIVATION == "gelu_tanh":
        total *= tl.sigmoid(gelu_logit(total))
    elif ACTIVATION == "silu":
        total *= tl.sigmoid(total)
    return total


@jit
def normal_distribution(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@jit
def gelu_logit(x):
    """Twice the argument of the approximation's tanh. As a sigmoid, (1 + tanh) / 2 keeps its small values."""
    return x * (GELU_LINEAR + GELU_CUBIC * x * x)


@jit
def add_slices(
    partials, c, bias, lines, partials_layout, c_layout, bias_layout, lines_layouts,
    SLICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """c = activation(the sum of the partials + bias), in an order that no timing can change."""
    shape, strides = partials_layout
    corner = own_corner(c_layout[0], ROWS, COLUMNS)
    stacks = tl.make_tensor_descriptor(partials, shape, strides, (SLICES,) + (1,) * (len(shape) - 3) + (ROWS, COLUMNS))
    sums = tl.zeros((SLICES, ROWS, COLUMNS), stacks.dtype)
    sizes = sums
    for first in range(0, shape[0], SLICES):  # several at a time, so that their latencies overlap
        stack = stacks.load((first,) + corner).reshape(sums.shape)
        sums += stack
        if lines is not None:
            sizes += tl.abs(stack)
    total = tl.sum(sums, 0)
    if lines is not None:
        total = unscale(total, tl.sum(sizes, 0), lines, lines_layouts, corner)
    total = finish(total, c, bias, bias_layout, corner, ACTIVATION)
    scatter(c, c_layout, corner, total)


@jit
def repair(
    a, b, c, bias, a_layout, b_layout, c_layout, bias_layout,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Computes again, in plain float32, each tile in which a product of parts has left a NaN."""
    shape = c_layout[0]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(shape[-2], BLOCK_M), tl.cdiv(shape[-1], BLOCK_N), GROUP_M)
    corner = unravel(tl.program_id(1), shape[:-2]) + (tile_m * BLOCK_M, tile_n * BLOCK_N)
    if tl.sum(0 * gather(c, c_layout, corner, BLOCK_M, BLOCK_N)) != 0:
        product(
            a, b, c, bias, None, a_layout, b_layout, c_layout, bias_layout, None, None, None,
            BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M, tl.float32, "ieee", ACTIVATION,
        )  # fmt: skip
