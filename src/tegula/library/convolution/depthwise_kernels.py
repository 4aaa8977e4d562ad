# mypy: ignore-errors
# ruff: noqa: RUF005
"""Depthwise convolutions multiply channel by channel, so loads are their limit, and not arithmetic.

A row of a tile therefore stands for a run of neighbouring results along the first spatial axis, which share the pixels
that they read. With 7 taps, a run of 8 reads 14 pixels for its 56 products. TERMS lists, for each result of the run,
its (pixel, tap) pairs. The other axes are walked as in kernels.py.
"""

import tegula.language as tl
from tegula.library.convolution.kernels import divided, moved, product_of, ravel, taps_of_phase, unravel_within
from tegula.library.planning.kernels import own_corner
from tegula.runtime.jit import jit


@jit(do_not_specialize=["reads", "writes", "taps", "phases"])
def depthwise_product(
    x, w, y, bias, x_strides, w_strides, y_strides, bias_stride, channels, reads, writes, taps, phases,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    PIXELS: tl.constexpr, TAPS: tl.constexpr, TERMS: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """y = the sum over taps of x times w, plus the bias, on a grid of (tiles, phases). w is [taps, channels]."""
    channels *= VECTOR
    top, left = own_corner((channels,), BLOCK_M, BLOCK_N)
    phase, counts, firsts, offsets = taps_of_phase(taps, phases, tl.program_id(1))
    located = locate(top, reads.sides, reads, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)[None, :]
    w += columns * w_strides[1]

    totals = (tl.zeros((BLOCK_M, BLOCK_N), SUM),) * len(TERMS)
    for step in range(product_of(counts)):
        tap = unravel_within(step, counts)
        number = step if phases is None else ravel(moved(firsts, tap, phases.periods), taps.counts)
        at = moved(offsets, tap, taps.slopes)
        pixels = load_run(run_at(x, x_strides, reads, located, at, columns, channels, PIXELS, VECTOR), SUM)
        weights = ()
        for each in tl.static_range(TAPS):
            row = number + each * product_of(taps.counts)
            weights += (tl.load(w + row * w_strides[0] * VECTOR, columns < channels).to(SUM),)
        totals = add_terms(totals, pixels, weights, TERMS)

    run = run_at(
        y, y_strides, writes, locate(top, reads.sides, writes, BLOCK_M), phase, columns, channels, len(TERMS), VECTOR
    )
    for result in tl.static_range(len(TERMS)):
        total = totals[result]
        if y.dtype.element_ty.primitive_bitwidth == 64:  # or a wide bias would lose bits
            total = total.to(y.dtype.element_ty)
        if bias is not None:
            total += tl.load(bias + columns * bias_stride, columns < channels).to(total.dtype)
        pointers, inside = run[result]
        tl.store(pointers, total, inside)


@jit(do_not_specialize=["reads", "writes", "taps", "slice_steps"])
def depthwise_filter_product(
    x, dy, sums, x_strides, dy_strides, sums_strides, channels, reads, writes, taps, slice_steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    PIXELS: tl.constexpr, TAPS: tl.constexpr, TERMS: tl.constexpr, SUM: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """sums[slice, tap] = dy times the windows of x, summed over one slice of the pixels.

    The grid is (tiles across and the other axes' taps, slices). Neighbours take the same pixels, and share the cache.
    RAGGED says that the last run ends past the features.
    """
    channels *= VECTOR
    count = product_of(taps.counts)
    number = tl.program_id(0) % count
    columns = tl.program_id(0) // count * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    at = moved(taps.origins, unravel_within(number, taps.counts), taps.slopes)
    steps = tl.cdiv(reads.sizes[0] * product_of(reads.sides), BLOCK_M)
    first = tl.program_id(1) * slice_steps

    totals = (tl.zeros((BLOCK_M, BLOCK_N), SUM),) * TAPS
    for step in range(first, tl.minimum(first + slice_steps, steps)):
        in_x = locate(step * BLOCK_M, reads.sides, reads, BLOCK_M)
        in_dy = locate(step * BLOCK_M, reads.sides, writes, BLOCK_M)
        pixels = load_run(run_at(x, x_strides, reads, in_x, at, columns, channels, PIXELS, VECTOR), SUM)
        run = run_at(dy, dy_strides, writes, in_dy, (0,) * len(at), columns, channels, len(TERMS), VECTOR)
        gradients = load_run(run, SUM)
        for result in tl.static_range(len(TERMS)):
            added = ()
            for tap in tl.static_range(TAPS):
                total = totals[tap] + gradients[result] * pixels[TERMS[result][tap][0]]
                if result and RAGGED:  # zero times an infinite pixel would be NaN
                    total = tl.where(run[result][1], total, totals[tap])
                added += (total,)
            totals = added

    for tap in tl.static_range(TAPS):
        row = (tl.program_id(1) * TAPS + tap) * count + number
        total = tl.sum(totals[tap], 0, keep_dims=True)
        tl.store(sums + row * sums_strides[0] + columns * sums_strides[1], total, columns < channels)


@jit
def add_terms(totals, pixels, weights, TERMS: tl.constexpr):
    added = ()
    for result in tl.static_range(len(TERMS)):
        total = totals[result]
        for term in tl.static_range(len(TERMS[result])):
            total += pixels[TERMS[result][term][0]] * weights[TERMS[result][term][1]]
        added += (total,)
    return added


@jit
def locate(top, sides, slide, ROWS: tl.constexpr):
    """For each row of a tile: its index in the batch, and where its window starts on each axis."""
    rest = top + tl.arange(0, ROWS)[:, None]
    starts = ()
    for axis in tl.static_range(len(sides) - 1, -1, -1):
        rest, position = divided(rest, sides[axis])
        starts = (position * slide.steps[axis] - slide.padding[axis],) + starts
    return (rest,) + starts


@jit
def run_at(image, strides, slide, located, at, columns, channels, COUNT: tl.constexpr, VECTOR: tl.constexpr):
    """The pointers and masks of COUNT tiles along the first axis, from the tap `at` on.

    A window descriptor would test every axis again for each, at more cost than the products. The pixels' strides come
    in units of VECTOR, which shows the compiler that so many channels load at once.
    """
    first = located[1] + at[0]
    offset = located[0] * strides[0] + first * strides[1]
    inside = located[0] < slide.sizes[0]
    for axis in tl.static_range(2, len(located)):
        place = located[axis] + at[axis - 1]
        offset += place * strides[axis]
        inside &= is_within(place, slide.sizes[axis])
    pointers = image + offset * VECTOR + columns * strides[-1]
    size = tl.where(inside, slide.sizes[1], 0)
    run = ()
    for each in tl.static_range(COUNT):
        run += ((pointers + each * strides[1] * VECTOR, is_within(first + each, size) & (columns < channels)),)
    return run


@jit
def is_within(place, size):
    return place.to(tl.uint32) < size.to(tl.uint32)


@jit
def load_run(run, SUM: tl.constexpr):
    """The compiler drops the loads that no term uses."""
    tiles = ()
    for each in tl.static_range(len(run)):
        tiles += (tl.load(*run[each]).to(SUM),)
    return tiles
