# mypy: ignore-errors
"""The kernels of products with scales.

Here b's scales are transposed, so those of both operands are [batches..., rows or columns, K]. BLOCKS says how many of
the operand's elements one scale covers along each axis, or None for all. Scales that do not change along K multiply the
finished sum. The others multiply each step's product, if no step spans two of them, and otherwise the elements.
"""

import tegula.language as tl
from tegula.library.matmul.kernels import finish
from tegula.library.planning.kernels import (
    broadcast,
    grouped,
    multiply,
    own_corner,
    pointers_to,
    read,
    scatter,
    tiles,
    unravel,
    write,
)
from tegula.runtime.jit import jit


@jit
def scales_at(scales, layout, indices, BLOCKS: tl.constexpr):
    """The scales of the elements at these indices, which are scalars or tiles. Past the last scale they are zero."""
    counts, strides = layout
    inside = True
    for axis in tl.static_range(len(BLOCKS)):
        if BLOCKS[axis] is not None:
            block = indices[axis] // BLOCKS[axis]
            scales += block * strides[axis]
            inside &= block < counts[axis]
    return tl.load(scales, inside)


@jit
def line_scales(scales, layout, place, depth, BLOCKS: tl.constexpr, SIDE: tl.constexpr, ALIGNED: tl.constexpr):
    """For the SIDE rows of a, or columns of b, from `place`. An ALIGNED tile needs only one for each of its blocks."""
    if BLOCKS[-2] is None or (ALIGNED and BLOCKS[-2] % SIDE == 0):
        return tl.full((1,), 1, tl.float32) * scales_at(scales, layout, (*place, depth), BLOCKS)
    if ALIGNED and BLOCKS[-2] > 1 and SIDE % BLOCKS[-2] == 0:
        firsts = place[-1] + BLOCKS[-2] * tl.arange(0, SIDE // BLOCKS[-2])[:, None]
        own = scales_at(scales, layout, (*place[:-1], firsts, depth), BLOCKS)
        return own.broadcast_to(SIDE // BLOCKS[-2], BLOCKS[-2]).reshape(SIDE)
    return scales_at(scales, layout, (*place[:-1], place[-1] + tl.arange(0, SIDE), depth), BLOCKS)


@jit
def tile_scales(
    scales, layouts, places, depth, BLOCKS: tl.constexpr, SIDES: tl.constexpr,
    ALIGNED: tl.constexpr, ALONG_K: tl.constexpr,
):  # fmt: skip
    """The product of the scales that change ALONG_K, or of those that do not, which broadcasts to the tile."""
    factor = tl.full((1, 1), 1, tl.float32)
    for at in tl.static_range(2):
        if BLOCKS[at] is not None and (BLOCKS[at][-1] is not None) == ALONG_K:
            line = line_scales(scales[at], layouts[at], places[at], depth, BLOCKS[at], SIDES[at], ALIGNED or at == 1)
            factor = factor * tl.expand_dims(line, 1 - at)
    return factor


@jit
def times_scales(tile, scales, layout, place, depth, BLOCKS: tl.constexpr):
    """A tile of a, or of bᵀ, times the scales that change along K."""
    if BLOCKS is not None and BLOCKS[-1] is not None:
        lines = place[-1] + tl.arange(0, tile.shape[0])[:, None]
        depths = depth + tl.arange(0, tile.shape[1])[None, :]
        tile *= scales_at(scales, layout, (*place[:-1], lines, depths), BLOCKS)
    return tile


@jit
def scaled_sum(
    a_tiles, b_tiles, corners, first, last, scales, layouts, places, factor,
    BLOCKS: tl.constexpr, SCALING: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """A tile of the product, over some steps along K. SCALING is "sum", "step" or "element", or None for no scales.

    `corners` hold each operand's batch and first row or column, and `places` the same for its scales.
    """
    SIDES: tl.constexpr = (a_tiles.block_shape[-2], b_tiles.block_shape[-1])
    DEPTH: tl.constexpr = a_tiles.block_shape[-1]
    WIDE: tl.constexpr = tl.float32 if SUM.is_int() else SUM
    total = tl.zeros(SIDES, SUM if SCALING is None or SCALING == "sum" else WIDE)
    for step in range(first, last):
        depth = step * DEPTH
        a = read(a_tiles, (*corners[0], depth))
        b = read(b_tiles, (*corners[1][:-1], depth, corners[1][-1]))
        if SCALING == "element":
            a = times_scales(a.to(WIDE), scales[0], layouts[0], places[0], depth, BLOCKS[0])
            b = times_scales(b.to(WIDE).T, scales[1], layouts[1], places[1], depth, BLOCKS[1]).T
            total = multiply(a, b, total, "ieee")
        elif SCALING == "step":
            own = tile_scales(scales, layouts, places, depth, BLOCKS, SIDES, ALIGNED, True)
            total += tl.dot(a, b, input_precision="tf32" if PRECISION == "tf32" else "ieee", out_dtype=SUM) * own
        else:
            total = multiply(a, b, total, PRECISION)
    if SCALING is not None:
        total *= tile_scales(scales, layouts, places, 0, BLOCKS, SIDES, ALIGNED, False) * factor.to(WIDE)
    return total


@jit
def scaled_product(
    a, b, c, bias, a_scales, b_scales, a_layout, b_layout, c_layout, bias_layout, scale_layouts, factor: tl.float64,
    slice_steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    BLOCKS: tl.constexpr, SCALING: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """c = activation(factor (a × its scales)(b × its scales) + bias), on a grid of (tiles, batches, slices of K).

    c has a first axis for the slices, each of which takes `slice_steps` along K.
    """
    _, *batches, m, n = c_layout[0]
    tile_m, tile_n = grouped(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), GROUP_M)
    top = tile_m * BLOCK_M
    left = tile_n * BLOCK_N
    batch = unravel(tl.program_id(1), batches)
    first = tl.program_id(2) * slice_steps
    last = tl.minimum(first + slice_steps, tl.cdiv(a_layout[0][-1], BLOCK_K))
    total = scaled_sum(
        tiles(a, a_layout, BLOCK_M, BLOCK_K), tiles(b, b_layout, BLOCK_K, BLOCK_N),
        ((*broadcast(batch, a_layout[0]), top), (*broadcast(batch, b_layout[0]), left)), first, last,
        (a_scales, b_scales), scale_layouts, ((*batch, top), (*batch, left)), factor,
        BLOCKS, SCALING, SUM, PRECISION, True,
    )  # fmt: skip
    total = finish(total, c, bias, bias_layout, (*batch, top, left), ACTIVATION)
    write(tiles(c, c_layout, BLOCK_M, BLOCK_N), (tl.program_id(2), *batch, top, left), total)


@jit
def apply_scales(
    x, scales, result, x_layout, scales_layout, layout, factor: tl.float64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """result = factor x × its scales, with zeros where the result is larger than either.

    A zero in x stays zero. It is the gradient of what a product never read, which may be NaN or have such a scale.
    """
    corner = own_corner(layout[0], ROWS, COLUMNS)
    pointers, inside = pointers_to(x, x_layout, corner, ROWS, COLUMNS)
    for axis in tl.static_range(len(corner) - 2):
        inside &= corner[axis] < x_layout[0][axis]
    values = tl.load(pointers, inside).to(SUM) * factor.to(SUM)
    if scales is not None:
        rows = corner[-2] + tl.arange(0, ROWS)[:, None]
        columns = corner[-1] + tl.arange(0, COLUMNS)[None, :]
        own = scales_at(scales, scales_layout, (*corner[:-2], rows, columns), BLOCKS).to(SUM)
        values = tl.where(values == 0, values, values * own)
    scatter(result, layout, corner, values)
