# mypy: ignore-errors
# ruff: noqa: RUF005
"""A convolution is a product whose K runs over taps and channels, and whose A is read through a sliding window.

An image comes as a pointer, a layout, which is (its groups, the channels in each, its strides), and a `Slide`. A filter
is a stack of matrices [groups, taps, depth, columns]. DEPTHWISE kernels have one group, and keep channels apart.
"""

import tegula.language as tl
from tegula.library.matmul.kernels import finish
from tegula.library.planning.kernels import multiply, own_corner, read, tiles, unravel, write
from tegula.runtime.jit import jit


@jit(do_not_specialize=["reads", "writes", "taps", "phases"])
def window_product(
    x, w, y, bias, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, ADJOINING: tl.constexpr, DEPTHWISE: tl.constexpr,
):  # fmt: skip
    """y = the sum over taps of the windows of x times w, plus the bias, on a grid of (tiles, groups, phases).

    y is a matrix for each group, or with `writes` an image. With `phases` a program fills only the pixels at one
    offset within the stride, and skips the taps that never reach them.
    """
    top, left = own_corner((columns,), BLOCK_M, BLOCK_N)
    group = tl.program_id(1) % x_layout[0]
    depth = x_layout[1]
    phase, counts, firsts, offsets = 0, taps.counts, None, taps.origins
    if phases is not None:
        phase, counts, firsts, offsets = taps_of_phase(taps, phases, unravel(tl.program_id(2), phases.strides))

    x_tiles, first = windows(x, x_layout, reads, group, BLOCK_M, BLOCK_N if DEPTHWISE else BLOCK_K, ADJOINING)
    w_tiles = tiles(w, w_layout, 1 if DEPTHWISE else BLOCK_K, BLOCK_N)
    parts = 1 if DEPTHWISE else tl.cdiv(depth, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for step in range(product_of(counts) * parts):
        number, part = divided(step, parts)
        tap = unravel_within(number, counts)
        channel = part * BLOCK_K
        at = moved(offsets, tap, taps.slopes)
        if phases is not None:
            number = ravel(moved(firsts, tap, phases.periods), taps.counts)
        w_tile = read(w_tiles, (group, number, channel, left))
        if DEPTHWISE:
            total += x_tiles.load((top, left), at).to(SUM) * w_tile.to(SUM)
        else:
            total = multiply(x_tiles.load((top, first + channel), at), w_tile, total, PRECISION)

    total = finish(total, y, bias, bias_layout, (top, group * columns + left), None)
    if writes is None:
        write(tiles(y, y_layout, BLOCK_M, BLOCK_N), (group, top, left), total)
    else:
        y_tiles = windows(y, y_layout, writes, group, BLOCK_M, BLOCK_N, False)[0]
        y_tiles.store((top, left), phase, total.to(y_tiles.dtype))


@jit(do_not_specialize=["reads", "taps", "slice_steps"])
def filter_product(
    x, dy, sums, x_layout, dy_layout, sums_layout, reads, taps, slice_steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TAPS: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, ADJOINING: tl.constexpr, DEPTHWISE: tl.constexpr,
):  # fmt: skip
    """sums[slice, group, tap] = dy transposed times the windows of x, over one slice of the pixels.

    The grid is (tiles, groups and taps, slices). A program takes TAPS taps, which share its loads of dy. Their sums
    leave no registers for masks on the columns, so the rows of `sums` are whole tiles.
    """
    _, groups, count, m, n = sums_layout[0]
    top, left = own_corner((n,), BLOCK_M, BLOCK_N)
    group = tl.program_id(1) * TAPS // count % groups
    first_tap = tl.program_id(1) * TAPS % count
    first_pixel = tl.program_id(2) * tl.maximum(slice_steps, 0) * BLOCK_K

    x_tiles, first = windows(x, x_layout, reads, group, BLOCK_K, BLOCK_N, ADJOINING)
    dy_tiles = tiles(dy, dy_layout, BLOCK_K, BLOCK_N if DEPTHWISE else BLOCK_M)
    totals = (tl.zeros((BLOCK_K if DEPTHWISE else BLOCK_M, BLOCK_N), SUM),) * TAPS
    for step in range(tl.minimum(slice_steps, tl.cdiv(dy_layout[0][1] - first_pixel, BLOCK_K))):
        pixel = first_pixel + step * BLOCK_K
        added = ()
        dy_tile = read(dy_tiles, (group, pixel, left if DEPTHWISE else top))
        for each in tl.static_range(TAPS):
            at = moved(taps.origins, unravel_within(first_tap + each, taps.counts), taps.slopes)
            x_tile = x_tiles.load((pixel, first + left), at)
            if DEPTHWISE:
                added += (totals[each] + dy_tile.to(SUM) * x_tile.to(SUM),)
            else:
                added += (multiply(dy_tile.T, x_tile, totals[each], PRECISION),)
        totals = added

    for each in tl.static_range(TAPS):
        total = tl.sum(totals[each], 0)[None, :] if DEPTHWISE else totals[each]
        rows = top + tl.arange(0, total.shape[0])[:, None]
        matrix = ravel((tl.program_id(2), group, first_tap + each), sums_layout[0][:3]) * sums_layout[1][2]
        tl.store(sums + (matrix + left + rows * sums_layout[1][3] + tl.arange(0, BLOCK_N)), total, rows < m)


@jit(do_not_specialize=["reads"])
def copy_padded(x, copy, x_layout, pixels, reads, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Writes an image of few channels as one matrix, with its padding."""
    top = tl.program_id(0) * ROWS
    tile = windows(x, x_layout, reads, 0, ROWS, COLUMNS, False)[0].load((top, 0), 0)
    write(tiles(copy, ((pixels, COLUMNS), (COLUMNS, 1)), ROWS, COLUMNS), (top, 0), tile)


@jit
def windows(image, layout, slide, group, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ADJOINING: tl.constexpr):
    """A descriptor, and the group's first channel in it.

    A tile must not reach into the next group, where zero times an infinity would be NaN. So each group is an image of
    its own, unless its channels are whole tiles. Then one descriptor serves all of them, and TMA can.
    """
    groups, channels, strides = layout
    first = group * channels
    if ADJOINING:
        channels *= groups
    else:
        image += first.to(tl.int64) * strides[-1]
        first = 0
    window = slide.sides, slide.extents, slide.steps, slide.padding
    return tl.make_window_descriptor(image, slide.sizes + (channels,), strides, (ROWS, COLUMNS), *window), first


@jit
def taps_of_phase(taps, phases, index):
    """On each axis: a phase, how many taps reach it, the first of them, and that tap's offset in the window.

    A tap reaches the phase if the stride divides `phase + origin - tap * dilation`, and then so does the one a period
    later. Phases are numbered by their first taps. A divisor that stride and dilation share leaves some with none.
    """
    phase, counts, firsts, offsets = (), (), (), ()
    for axis in tl.static_range(len(index)):
        stride, period, origin = phases.strides[axis], phases.periods[axis], taps.origins[axis]
        first, missed = index[axis] % period, index[axis] // period
        reach = first * phases.dilations[axis]
        own = (reach + missed + stride - origin % stride) % stride
        counts += (tl.where(missed == 0, tl.cdiv(taps.counts[axis] - first, period), 0),)
        phase += (own,)
        firsts += (first,)
        offsets += ((own + origin - reach) // stride,)
    return phase, counts, firsts, offsets


@jit
def moved(origins, position, slopes):
    result = ()
    for axis in tl.static_range(len(position)):
        result += (origins[axis] + position[axis] * slopes[axis],)
    return result


@jit
def unravel_within(index, sizes):
    position = ()
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        index, within = divided(index, sizes[axis])
        position = (within,) + position
    return (index,) + position


@jit
def divided(number, divisor):
    """The quotient and the remainder. The one real division leaves the loop, whose loads a single thread must issue."""
    reciprocal = 0xFFFFFFFF // tl.maximum(divisor, 1).to(tl.uint32)
    quotient = tl.umulhi(number.to(tl.uint32), reciprocal).to(tl.int32)  # right, or one too small
    quotient += (number - quotient * divisor >= divisor).to(tl.int32)
    return quotient, number - quotient * divisor


@jit
def ravel(position, sizes):
    index = 0
    for axis in tl.static_range(len(sizes)):
        index = index * sizes[axis] + position[axis]
    return index


@jit
def product_of(sizes):
    total = 1
    for axis in tl.static_range(len(sizes)):
        total *= sizes[axis]
    return total
