# mypy: ignore-errors
# ruff: noqa: RUF005
"""The dense products, for every device. planning/kernels.py says how arrays are passed."""

import tegula.language as tl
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


@jit
def product(
    a, b, c, bias, a_layout, b_layout, c_layout, bias_layout, slice_steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr, IN_PARTS: tl.constexpr = False,
):  # fmt: skip
    """c = activation(a b + bias), on a grid of (tiles, batches, slices of K).

    With `slice_steps`, each slice takes that many steps along K, and c has a leading axis for their partial sums.
    With IN_PARTS, a and b have a leading axis for the parts that `cut_into_parts` makes.
    """
    m, n = c_layout[0][-2:]
    k = a_layout[0][-1]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), GROUP_M)
    top, left = tile_m * BLOCK_M, tile_n * BLOCK_N
    batch = unravel(tl.program_id(1), c_layout[0][0 if slice_steps is None else 1 : -2])
    first, last = 0, tl.cdiv(k, BLOCK_K)
    place = batch
    if slice_steps is not None:
        first = tl.program_id(2) * slice_steps
        last = tl.minimum(first + slice_steps, last)
        place = (tl.program_id(2),) + batch

    a_tiles = tiles(a, a_layout, BLOCK_M, BLOCK_K)
    b_tiles = tiles(b, b_layout, BLOCK_K, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for step in range(first, last):
        a_corner = broadcast(batch, a_layout[0]) + (top, step * BLOCK_K)
        b_corner = broadcast(batch, b_layout[0]) + (step * BLOCK_K, left)
        if IN_PARTS:
            total += dot_of_parts(a_tiles, a_corner, b_tiles, b_corner)
        else:
            total = multiply(read(a_tiles, a_corner), read(b_tiles, b_corner), total, PRECISION)

    total = finish(total, c, bias, bias_layout, batch + (top, left), ACTIVATION)
    write(tiles(c, c_layout, BLOCK_M, BLOCK_N), place + (top, left), total)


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
    partials, c, bias, partials_layout, c_layout, bias_layout,
    SLICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """c = activation(the sum of the partials + bias), in an order that no timing can change."""
    shape, strides = partials_layout
    corner = own_corner(c_layout[0], ROWS, COLUMNS)
    stacks = tl.make_tensor_descriptor(partials, shape, strides, (SLICES,) + (1,) * (len(shape) - 3) + (ROWS, COLUMNS))
    sums = tl.zeros((SLICES, ROWS, COLUMNS), stacks.dtype)
    for first in range(0, shape[0], SLICES):  # several at a time, so that their latencies overlap
        sums += stacks.load((first,) + corner).reshape(sums.shape)
    total = finish(tl.sum(sums, 0), c, bias, bias_layout, corner, ACTIVATION)
    scatter(c, c_layout, corner, total)


# float32 on tensor cores


@jit
def cut_into_parts(source, parts, source_layout, parts_layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Writes each float32 as three bf16 whose sum it is, or as NaN where bf16's exponent is too short for that."""
    corner = own_corner(parts_layout[0][1:], ROWS, COLUMNS)
    rest = gather(source, source_layout, corner, ROWS, COLUMNS)
    rest = tl.where((rest != 0) & (tl.abs(rest) < 2.0**-102), float("nan"), rest)
    for index in tl.static_range(3):
        part = rest.to(tl.bfloat16)
        scatter(parts, parts_layout, (index,) + corner, part)
        rest -= part.to(tl.float32)  # an infinite part leaves NaN in those after it


@jit
def dot_of_parts(a_tiles, a_corner, b_tiles, b_corner):
    """The six products of parts that reach a float32's last bit.

    Tensor cores truncate as they add. So the small products come first, and each step's sum starts from zero.
    """
    a, b = (), ()
    for index in tl.static_range(3):
        a += (read(a_tiles, (index,) + a_corner),)
        b += (read(b_tiles, (index,) + b_corner),)
    small = tl.dot(a[1], b[1], tl.dot(a[0], b[2], tl.dot(a[2], b[0])))
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], small)))


@jit
def repair(
    a, b, c, bias, a_layout, b_layout, c_layout, bias_layout,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Computes again, in plain float32, each tile in which a product of parts has left an infinity or a NaN."""
    shape = c_layout[0]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(shape[-2], BLOCK_M), tl.cdiv(shape[-1], BLOCK_N), GROUP_M)
    corner = unravel(tl.program_id(1), shape[:-2]) + (tile_m * BLOCK_M, tile_n * BLOCK_N)
    if tl.sum(0 * gather(c, c_layout, corner, BLOCK_M, BLOCK_N)) != 0:
        product(
            a, b, c, bias, a_layout, b_layout, c_layout, bias_layout, None,
            BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M, tl.float32, "ieee", ACTIVATION,
        )  # fmt: skip
