# mypy: ignore-errors
# ruff: noqa: RUF005
"""A CPU's depthwise convolutions of dense planes, where the features are as large as the image.

A tile is one vector of a plane's pixels, which a tap shifts. A program takes the same pixels of PLANES channels. They
share the mask that leaves out what a shift brings across a border. Tap i shifts by `origin + i * slope` on each axis.
"""

import tegula.language as tl
from tegula.library.convolution.cpu.line_kernels import share_of
from tegula.library.convolution.depthwise_kernels import is_within
from tegula.library.convolution.kernels import moved, product_of, ravel, unravel_within
from tegula.library.planning.kernels import unravel
from tegula.runtime.jit import jit


@jit(do_not_specialize=["w_strides", "bias_stride", "shape", "taps", "reach", "grid"])
def plane_product(
    x, w, y, bias, w_strides, bias_stride, shape, taps, reach, grid,
    PLANES: tl.constexpr, LANES: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """y = the sum over taps of x times w, plus the bias. `grid` counts images, sets of channels, and parts of a plane.

    `shape` is the batch, the channels and the sides. w is [channels, taps]. `reach` is the least and greatest shift.
    """
    image, channels, part = unravel(tl.program_id(0), grid)
    channel = tl.minimum(channels * PLANES, shape[1] - PLANES)
    area = product_of(shape[2:])
    for unclamped in range(*share_of(area, part, grid[2], LANES), LANES):
        pixel = tl.minimum(unclamped, area - LANES)
        start = (image * shape[1] + channel) * area + pixel
        positions = unravel_within(pixel + tl.arange(0, LANES), shape[2:])
        factors = x + start, w + channel * w_strides[0], w_strides, positions, shape, taps
        if lies_within(start, *reach, shape, PLANES, LANES):
            totals = sum_taps(*factors, False, PLANES, LANES, SUM)
        else:
            totals = sum_taps(*factors, True, PLANES, LANES, SUM)
        for each in tl.static_range(PLANES):
            total = totals[each]
            if y.dtype.element_ty.primitive_bitwidth == 64:  # or a wide bias would lose bits
                total = total.to(y.dtype.element_ty)
            if bias is not None:
                total += tl.load(bias + (channel + each) * bias_stride).to(total.dtype)
            tl.store(y + (start + each * area) + tl.arange(0, LANES), total)


@jit
def sum_taps(
    x, w, w_strides, positions, shape, taps,
    MASKS: tl.constexpr, PLANES: tl.constexpr, LANES: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    totals = (tl.zeros((LANES,), SUM),) * PLANES
    for outer in range(product_of(taps.counts[:-1])):
        shift, inside = outer_shift(outer, positions, shape, taps)
        for tap in range(taps.counts[-1]):
            along = taps.origins[-1] + tap * taps.slopes[-1]
            mask = inside & is_within(positions[-1] + along, shape[-1])
            pixels = load_planes(x + (shift + along), shape, mask, MASKS, PLANES, LANES, SUM)
            weights = w
            added = ()
            for each in tl.static_range(PLANES):
                added += (totals[each] + tl.where(mask, pixels[each], 0) * tl.load(weights).to(SUM),)
                weights += w_strides[0]
            totals = added
            w += w_strides[1]
    return totals


@jit(do_not_specialize=["shape", "taps", "grid"])
def plane_filter_product(
    x, dy, sums, shape, taps, grid, PLANES: tl.constexpr, LANES: tl.constexpr, TAPS: tl.constexpr, SUM: tl.constexpr
):
    """sums[slice, channel, tap] = dy times the shifted x. The last axis has TAPS taps.

    `grid` counts sets of channels, slices of the batch and of a plane, and the other axes' taps.
    """
    channels, images, part, outer = unravel(tl.program_id(0), grid)
    channel = tl.minimum(channels * PLANES, shape[1] - PLANES)
    area = product_of(shape[2:])
    first, end = share_of(area, part, grid[2], LANES)
    first_positions = unravel_within(first + tl.arange(0, LANES), shape[2:])
    advance = unravel_within(tl.full((), LANES, tl.int32), shape[2:])
    totals = (tl.zeros((LANES,), SUM),) * (TAPS * PLANES)
    for image in range(*share_of(shape[0], images, grid[1], 1)):
        positions = first_positions
        for pixel in range(first, end, LANES):
            start = (image * shape[1] + channel) * area + pixel
            shift, inside = outer_shift(outer, positions, shape, taps)
            inside &= positions[0] < shape[2]
            shift += taps.origins[-1]
            last = shift + (TAPS - 1) * taps.slopes[-1]
            factors = x + (start + shift), dy + start, positions[-1], inside, shape, taps
            if lies_within(start, tl.minimum(shift, 0), tl.maximum(last, 0), shape, PLANES, LANES):
                totals = add_taps(totals, *factors, False, PLANES, LANES, TAPS, SUM)
            else:
                totals = add_taps(totals, *factors, True, PLANES, LANES, TAPS, SUM)
            positions = advanced(positions, advance, shape[2:])

    sums += (((images * grid[2] + part) * shape[1] + channel) * grid[3] + outer) * TAPS
    for tap in tl.static_range(TAPS):
        for each in tl.static_range(PLANES):
            tl.store(sums + each * grid[3] * TAPS + tap, tl.sum(totals[tap * PLANES + each]))


@jit
def outer_shift(number, positions, shape, taps):
    """For a tap of all the axes but the last: how many pixels it shifts by, and the lanes that stay in the plane."""
    shifts = moved(taps.origins, unravel_within(number, taps.counts[:-1]), taps.slopes) if len(shape) > 3 else ()
    inside = positions[-1] >= 0
    for axis in tl.static_range(len(shifts)):
        inside &= is_within(positions[axis] + shifts[axis], shape[2 + axis])
    return ravel(shifts + (0,), shape[2:]), inside


@jit
def add_taps(
    totals, x, dy, places, inside, shape, taps,
    MASKS: tl.constexpr, PLANES: tl.constexpr, LANES: tl.constexpr, TAPS: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """`places` are the lanes' on the last axis."""
    gradients = load_planes(dy, shape, inside, MASKS, PLANES, LANES, SUM)
    added = ()
    for tap in tl.static_range(TAPS):
        mask = inside & is_within(places + (taps.origins[-1] + tap * taps.slopes[-1]), shape[-1])
        pixels = load_planes(x + tap * taps.slopes[-1], shape, mask, MASKS, PLANES, LANES, SUM)
        for each in tl.static_range(PLANES):
            total = totals[tap * PLANES + each]
            added += (tl.where(mask, total + gradients[each] * pixels[each], total),)
    return added


@jit
def advanced(positions, steps, sides):
    """Adds the steps as an odometer does. The first axis may run past its side."""
    carry = 0
    result = ()
    for axis in tl.static_range(len(sides) - 1, 0, -1):
        position = positions[axis] + steps[axis] + carry
        carry = (position >= sides[axis]).to(tl.int32)
        result = (tl.where(carry != 0, position - sides[axis], position),) + result
    return (positions[0] + steps[0] + carry,) + result


@jit
def lies_within(start, least, greatest, shape, PLANES: tl.constexpr, LANES: tl.constexpr):
    """Whether the planes' vectors stay in the array under such shifts. Then they need no mask, which can be slow."""
    return (start + least >= 0) & (start + greatest + (PLANES - 1) * product_of(shape[2:]) + LANES <= product_of(shape))


@jit
def load_planes(first, shape, mask, MASKS: tl.constexpr, PLANES: tl.constexpr, LANES: tl.constexpr, SUM: tl.constexpr):
    pixels = ()
    for _ in tl.static_range(PLANES):
        pixels += (tl.load(first + tl.arange(0, LANES), mask if MASKS else None).to(SUM),)
        first += product_of(shape[2:])
    return pixels
