# mypy: ignore-errors
# ruff: noqa: RUF005
"""A convolution is a product whose K runs over taps and channels, and whose A is read through a sliding window.

An image comes as a pointer, a layout, which is (its groups, the channels in each, its strides), and a `Slide`. A filter
is a stack of matrices [groups, taps, depth, columns]. Where PRECISION is "parts", the operand that is read without
a window has a first axis for the parts of its float32.
"""

import tegula.language as tl
from tegula.library.convolution.copy_kernels import note_nan, product_of_parts
from tegula.library.matmul.kernels import finish
from tegula.library.planning.kernels import gather, multiply, own_corner, read, scatter, tiles, unravel, write
from tegula.runtime.jit import jit


@jit(do_not_specialize=["reads", "writes", "taps", "phases"])
def window_product(
    x, w, y, bias, has_nan, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
    ADJOINING: tl.constexpr, VECTOR: tl.constexpr, SHARES_K: tl.constexpr = False,
):  # fmt: skip
    """y = the sum over taps of the windows of x times w, plus the bias, on a grid of (tiles, groups, phases).

    y is a matrix for each group, with `writes` an image, and with VECTOR a plane for each channel. With `phases` a
    program fills only the pixels at one offset within the stride, and skips the taps that never reach them. With
    SHARES_K the blocks of a cluster share the steps. A NaN in y sets `has_nan`, if that is given.
    """
    place = own_corner((columns,), BLOCK_M, BLOCK_N) + (tl.program_id(1), tl.program_id(2))
    total = window_tile(
        x, w, y, bias, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns, place,
        BLOCK_M, BLOCK_N, BLOCK_K, SUM, PRECISION, ADJOINING, VECTOR, SHARES_K,
    )  # fmt: skip
    note_nan(has_nan, total, PRECISION)


@jit(do_not_specialize=["reads", "writes", "taps", "phases", "grid"])
def repair_windows(
    x, w, y, bias, has_nan, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns, grid,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes y again, group by group and without parts, if joined groups or parts have left a NaN.

    `grid` counts the phases, the groups, and the tiles down and across. Few programs share those, since they
    nearly always end at once.
    """
    if tl.load(has_nan):
        for number in range(tl.program_id(0), product_of(grid), tl.num_programs(0)):
            phase, group, down, across = unravel(number, grid)
            window_tile(
                x, w, y, bias, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns,
                (down * BLOCK_M, across * BLOCK_N, group, phase), BLOCK_M, BLOCK_N, BLOCK_K, SUM, PRECISION,
            )  # fmt: skip


@jit
def window_tile(
    x, w, y, bias, x_layout, w_layout, y_layout, bias_layout, reads, writes, taps, phases, columns, place,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
    ADJOINING: tl.constexpr = False, VECTOR: tl.constexpr = 0, SHARES_K: tl.constexpr = False,
):  # fmt: skip
    """Writes the tile at a (row, column, group, phase), and gives its sums."""
    top, left = place[:2]
    group = place[2] % x_layout[0]
    depth = x_layout[1]
    phase, counts, firsts, offsets = taps_of_phase(taps, phases, place[3])

    x_tiles, first = windows(x, x_layout, reads, group, BLOCK_M, BLOCK_K, ADJOINING)
    w_tiles = tiles(w, w_layout, BLOCK_K, BLOCK_N)
    parts = tl.cdiv(depth, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for step in tl.range(product_of(counts) * parts, split_ctas=SHARES_K):
        number, part = divided(step, parts)
        tap = unravel_within(number, counts)
        channel = part * BLOCK_K
        at = moved(offsets, tap, taps.slopes)
        if phases is not None:
            number = ravel(moved(firsts, tap, phases.periods), taps.counts)
        corner = group, number, channel, left
        if PRECISION == "parts":
            total += product_of_parts(x_tiles.load((top, first + channel), at), w_tiles, corner)
        else:
            w_tile = read(w_tiles, corner)
            total = multiply(x_tiles.load((top, first + channel), at), w_tile, total, PRECISION)

    total = finish(total, y, bias, bias_layout, (top, group * columns + left), None)
    if VECTOR:
        write_planes(y, y_layout, (group, top, left), total, VECTOR)
    elif writes is None:
        write(tiles(y, y_layout, BLOCK_M, BLOCK_N), (group, top, left), total)
    else:
        y_tiles = windows(y, y_layout, writes, group, BLOCK_M, BLOCK_N, False)[0]
        y_tiles.store((top, left), phase, total.to(y_tiles.dtype))
    return total


@jit
def write_planes(y, layout, corner, tile, VECTOR: tl.constexpr):
    """The size of a plane and the strides come in units of VECTOR, which shows that so many pixels store at once."""
    (batch, channels, pixels), (image_stride, channel_stride) = layout
    group, top, left = corner
    rows = top + tl.arange(0, tile.shape[0])[:, None]
    columns = left + tl.arange(0, tile.shape[1])[None, :]
    image = rows // (pixels * VECTOR)
    y += rows % (pixels * VECTOR) + (image * image_stride + (group * channels + columns) * channel_stride) * VECTOR
    tl.store(y, tile, (image < batch) & (columns < channels))


@jit(do_not_specialize=["reads", "writes", "taps", "slice_steps"])
def filter_product(
    x, dy, sums, has_nan, x_layout, dy_layout, sums_layout, reads, writes, taps, slice_steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TAPS: tl.constexpr, SUM: tl.constexpr,
    PRECISION: tl.constexpr, ADJOINING: tl.constexpr, IS_RESULT: tl.constexpr, SCATTERS: tl.constexpr,
    SHARES_K: tl.constexpr = False, REPAIRS: tl.constexpr = False,
):  # fmt: skip
    """sums[slice, group, tap] = dy transposed times the windows of x, over one slice of the pixels.

    The grid is (tiles, groups and taps, slices). dy is a matrix for each group, or with `writes` an image. A program
    takes TAPS taps, which share its loads of dy. Their sums leave no registers for masks on the columns, so the rows
    of `sums` are whole tiles, unless it is the result itself. A NaN from parts sets `has_nan`. Without parts, the
    kernel repairs that: it runs only if the flag is set. With REPAIRS it computes only the tiles that are not finite.
    """
    if has_nan is not None and PRECISION != "parts":  # noqa: SIM102
        if not tl.load(has_nan):
            return
    _, groups, count, m, n = sums_layout[0]
    top, left = own_corner((n,), BLOCK_M, BLOCK_N)
    group = tl.program_id(1) * TAPS // count % groups
    first_tap = tl.program_id(1) * TAPS % count
    first_pixel = tl.program_id(2) * tl.maximum(slice_steps, 0) * BLOCK_K
    if REPAIRS:  # noqa: SIM102
        if tl.sum(0 * gather(sums, sums_layout, (0, group, first_tap, top, left), BLOCK_M, BLOCK_N)) == 0:
            return

    x_tiles, first = windows(x, x_layout, reads, group, BLOCK_K, BLOCK_N, ADJOINING)
    if writes is None:
        dy_tiles = tiles(dy, dy_layout, BLOCK_K, BLOCK_M)
        pixels = dy_layout[0][-2]
    else:
        dy_tiles = windows(dy, dy_layout, writes, group, BLOCK_K, BLOCK_M, False)[0]
        pixels = product_of(writes.sizes)
    # Only the first factor can be cut in registers, so with parts that is x, and the sums lie transposed.
    totals = (tl.zeros((BLOCK_N, BLOCK_M) if PRECISION == "parts" else (BLOCK_M, BLOCK_N), SUM),) * TAPS
    for step in tl.range(tl.minimum(slice_steps, tl.cdiv(pixels - first_pixel, BLOCK_K)), split_ctas=SHARES_K):
        pixel = first_pixel + step * BLOCK_K
        added = ()
        if PRECISION != "parts":
            dy_tile = read(dy_tiles, (group, pixel, top)) if writes is None else dy_tiles.load((pixel, top), 0)
        for each in tl.static_range(TAPS):
            at = moved(taps.origins, unravel_within(first_tap + each, taps.counts), taps.slopes)
            x_tile = x_tiles.load((pixel, first + left), at)
            if PRECISION == "parts":
                added += (totals[each] + product_of_parts(x_tile.T, dy_tiles, (group, pixel, top)),)
            else:
                added += (multiply(dy_tile.T, x_tile, totals[each], PRECISION),)
        totals = added

    for each in tl.static_range(TAPS):
        total = totals[each]
        if PRECISION == "parts":
            note_nan(has_nan, total, PRECISION)
            total = total.T
        if SCATTERS:  # `minimum` hides the tile's alignment. A guard for TMA would fail
            scatter(sums, sums_layout, (0, group, first_tap, top, tl.minimum(left, n - 1)), total)
        elif IS_RESULT:
            scatter(sums, sums_layout, (0, group, first_tap, top, left), total)
        else:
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
def taps_of_phase(taps, phases, number):
    """On each axis: a phase, how many taps reach it, the first of them, and that tap's offset in the window.

    A tap reaches the phase if the stride divides `phase + origin - tap * dilation`, and then so does the one a period
    later. Phases are numbered by their first taps. A divisor that stride and dilation share leaves some with none.
    """
    if phases is None:
        return (0,) * len(taps.counts), taps.counts, None, taps.origins
    index = unravel(number, phases.strides)
    phase = counts = firsts = offsets = ()
    for axis in tl.static_range(len(index)):
        stride = phases.strides[axis]
        period = phases.periods[axis]
        origin = taps.origins[axis]
        first = index[axis] % period
        missed = index[axis] // period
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
