# mypy: ignore-errors
"""A CPU's depthwise convolutions of channels-last images. Each tile is one vector of channels, and stays in a register.

A line is a result's pixels along the last spatial axis. Its runs share the pixels that they read, as in
depthwise_kernels.py. For each place on the two axes before, a table has the first source, the first tap and the number
of taps that lie in the image. An array's `strides` are those of its batch and of the three axes.
"""

import tegula.language as tl
from tegula.library.convolution.depthwise_kernels import add_terms, is_within
from tegula.library.convolution.kernels import product_of
from tegula.library.planning.kernels import unravel
from tegula.runtime.jit import jit

_LINES = ["x_strides", "w_strides", "y_strides", "lines", "along", "channels", "grid"]


@jit(do_not_specialize=[*_LINES, "bias_stride"])
def line_product(
    x, w, y, bias, table, x_strides, w_strides, y_strides, bias_stride, lines, along, channels, grid,
    LANES: tl.constexpr, PIXELS: tl.constexpr, TAPS: tl.constexpr, TERMS: tl.constexpr, SUM: tl.constexpr,
    EVICTION: tl.constexpr,
):  # fmt: skip
    """y = the sum over taps of x times w, plus the bias. `grid` counts the parts of the channels, lines, and runs."""
    channel_part, line, run_part = unravel(tl.program_id(0), grid)
    first, last = share_of(channels, channel_part, grid[0], LANES)
    x_start, w_start, y_start, counts = line_at(line, table, lines, x_strides, w_strides, y_strides)
    for run in range(*share_of(along.runs, run_part, grid[2], 1)):
        source = run * along.step - along.padding
        x_run = x + x_start + offset_of(source, x_strides[3])
        for unclamped in range(first, last, LANES):
            channel = tl.minimum(unclamped, last - LANES)
            totals = (tl.zeros((LANES,), SUM),) * len(TERMS)
            for i in range(counts[0]):
                at_x = x_run + (i * lines.slopes[0] * x_strides[1] + channel)
                at_w = w + (w_start + i * lines.periods[0] * w_strides[1] + channel)
                for _ in range(counts[1]):
                    pixels = load_pixels(at_x, x_strides[3], source, along.size, PIXELS, LANES, SUM, EVICTION)
                    weights = load_pixels(at_w, w_strides[3], 0, None, TAPS, LANES, SUM)
                    totals = add_terms(totals, pixels, weights, TERMS)
                    at_x += lines.slopes[1] * x_strides[2]
                    at_w += lines.periods[1] * w_strides[2]

            if bias is not None:
                biases = tl.load(bias + (channel + tl.arange(0, LANES)) * bias_stride)
            at_y = y + (y_start + run * len(TERMS) * y_strides[3] + channel)
            for result in tl.static_range(len(TERMS)):
                total = totals[result]
                if y.dtype.element_ty.primitive_bitwidth == 64:  # or a wide bias would lose bits
                    total = total.to(y.dtype.element_ty)
                if bias is not None:
                    total += biases.to(total.dtype)
                inside = run * len(TERMS) + result < along.side
                tl.store(at_y + tl.arange(0, LANES), total, inside, eviction_policy=EVICTION)
                at_y += y_strides[3]


@jit(do_not_specialize=_LINES)
def line_filter_product(
    x, dy, sums, table, x_strides, w_strides, y_strides, lines, along, channels, grid,
    LANES: tl.constexpr, PIXELS: tl.constexpr, TAPS: tl.constexpr, TERMS: tl.constexpr, SUM: tl.constexpr,
    EVICTION: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """sums[slice, tap] = dy times the windows of x. `grid` counts the parts of the channels and the slices of the runs.

    The first of `w_strides` is from one slice to the next. A line's last run has LAST results.
    """
    channel_part, own_slice = unravel(tl.program_id(0), grid)
    first, last = share_of(channels, channel_part, grid[0], LANES)
    sums += own_slice * w_strides[0]
    for row in range(0, w_strides[0], w_strides[3]):
        for channel in range(first, last, LANES):
            tl.store(sums + row + (tl.minimum(channel, last - LANES) + tl.arange(0, LANES)), 0)

    for number in range(*share_of(product_of(lines.sides) * along.runs, own_slice, grid[1], 1)):
        x_start, w_start, y_start, counts = line_at(number // along.runs, table, lines, x_strides, w_strides, y_strides)
        start = number % along.runs * len(TERMS)
        arrays = x + x_start, dy + y_start, sums + w_start
        walk = (x_strides, w_strides, y_strides), lines, along, counts, first, last
        if len(TERMS) == LAST or start + len(TERMS) <= along.side:
            add_run(*arrays, *walk, start, LANES, PIXELS, TAPS, TERMS, SUM, EVICTION)
        else:  # zero times an infinite pixel would be NaN
            add_run(*arrays, *walk, start, LANES, PIXELS, TAPS, TERMS[:LAST], SUM, EVICTION)


@jit
def add_run(
    x, dy, sums, strides, lines, along, counts, first, last, start,
    LANES: tl.constexpr, PIXELS: tl.constexpr, TAPS: tl.constexpr, TERMS: tl.constexpr, SUM: tl.constexpr,
    EVICTION: tl.constexpr,
):  # fmt: skip
    x_strides, w_strides, y_strides = strides
    source = start * along.step - along.padding
    x += offset_of(source, x_strides[3])
    for unclamped in range(first, last, LANES):
        channel = tl.minimum(unclamped, last - LANES)
        is_new = tl.arange(0, LANES) >= unclamped - channel
        at_dy = dy + (start * y_strides[3] + channel)
        gradients = load_pixels(at_dy, y_strides[3], 0, None, len(TERMS), LANES, SUM, EVICTION)
        for i in range(counts[0]):
            at_x = x + (i * lines.slopes[0] * x_strides[1] + channel)
            at_sums = sums + (i * w_strides[1] + channel)
            for _ in range(counts[1]):
                pixels = load_pixels(at_x, x_strides[3], source, along.size, PIXELS, LANES, SUM, EVICTION)
                for tap in tl.static_range(TAPS):
                    total = gradients[0] * pixels[TERMS[0][tap][0]]
                    for result in tl.static_range(1, len(TERMS)):
                        total += gradients[result] * pixels[TERMS[result][tap][0]]
                    pointers = at_sums + tl.arange(0, LANES)
                    earlier = tl.load(pointers)
                    tl.store(pointers, tl.where(is_new, earlier + total, earlier))
                    at_sums += w_strides[3]
                at_x += lines.slopes[1] * x_strides[2]


@jit
def offset_of(place, stride):
    """A place in the padding may lie 2^31 elements before an array that is itself smaller than that."""
    return place.to(tl.int64) * stride


@jit
def share_of(count, part, parts, UNIT: tl.constexpr):
    """Where one of some even parts starts and stops. Each has whole units, and the last also what is left over."""
    units = count // UNIT
    first = (part.to(tl.int64) * units // parts).to(tl.int32) * UNIT
    last = ((part + 1).to(tl.int64) * units // parts).to(tl.int32) * UNIT
    return first, tl.where(part + 1 == parts, count, last)


@jit
def line_at(number, table, lines, x_strides, w_strides, y_strides):
    """Where a line's first source, first tap and first result lie, and how many taps it has on the other axes."""
    image, *places = unravel(number, lines.sides)
    x_start = image * x_strides[0]
    y_start = image * y_strides[0]
    w_start = 0
    counts = ()
    for axis in tl.static_range(2):
        entry = table + 3 * (axis * lines.sides[1] + places[axis])
        x_start += tl.load(entry) * x_strides[axis + 1]
        w_start += tl.load(entry + 1) * w_strides[axis + 1]
        y_start += places[axis] * y_strides[axis + 1]
        counts += (tl.load(entry + 2),)
    return x_start, w_start, y_start, counts


@jit
def load_pixels(
    line, stride, first, size, COUNT: tl.constexpr, LANES: tl.constexpr, SUM: tl.constexpr, EVICTION: tl.constexpr = ""
):
    """From the place `first`, at which `line` points. Zeros stand outside a `size`, if that is given.

    The compiler drops the loads that no term uses.
    """
    pixels = ()
    for each in tl.static_range(COUNT):
        inside = None if size is None else is_within(first + each, size)
        pixels += (tl.load(line + tl.arange(0, LANES), inside, eviction_policy=EVICTION).to(SUM),)
        line += stride
    return pixels
