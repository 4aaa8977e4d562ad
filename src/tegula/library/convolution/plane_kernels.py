# mypy: ignore-errors
"""A CPU's depthwise convolutions of dense planes, where the features are as large as the image.

A tile's row is a run of one plane's pixels, and a tap shifts that run. What it reads across a border is set to zero.
A loop takes the first axis's taps, of which `first` has the (count, origin, slope). SHIFTS lists the other axes' taps.
"""

import tegula.language as tl
from tegula.library.convolution.kernels import product_of, ravel
from tegula.library.planning.kernels import own_corner, unravel
from tegula.runtime.jit import jit


@jit(do_not_specialize=["w_strides", "bias_stride", "planes", "channels", "first"])
def plane_product(
    x, w, y, bias, w_strides, bias_stride, planes, channels, first,
    SIDES: tl.constexpr, SHIFTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """y = the sum over taps of x times w, plus the bias. w is [channels, taps]."""
    area = product_of(SIDES)
    top, left = own_corner((area,), BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    pixels = left + tl.arange(0, BLOCK_N)[None, :]
    channel = rows % channels

    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for outer in range(first[0]):
        for tap in tl.static_range(len(SHIFTS)):
            weights = tl.load(w + channel * w_strides[0] + (outer * len(SHIFTS) + tap) * w_strides[1])
            shift = (first[1] + outer * first[2],) + SHIFTS[tap]
            total += shifted(x, planes, rows, pixels, shift, SIDES).to(SUM) * weights.to(SUM)
    if y.dtype.element_ty.primitive_bitwidth == 64:  # or a wide bias would lose bits
        total = total.to(y.dtype.element_ty)
    if bias is not None:
        total += tl.load(bias + channel * bias_stride).to(total.dtype)
    tl.store(y + rows * area + pixels, total, (rows < planes) & (pixels < area))


@jit(do_not_specialize=["planes", "channels", "first", "slice_steps"])
def plane_filter_product(
    x, dy, sums, planes, channels, first, slice_steps,
    SIDES: tl.constexpr, SHIFTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """sums[slice, channel, tap] = dy times the shifted x, on a grid of (the first axis's taps, tiles down, slices)."""
    area = product_of(SIDES)
    channel = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    across = tl.cdiv(area, BLOCK_N)
    start = tl.program_id(2) * slice_steps

    totals = (tl.zeros((BLOCK_M, BLOCK_N), SUM),) * len(SHIFTS)
    for step in range(start, tl.minimum(start + slice_steps, planes // channels * across)):
        rows = step // across * channels + channel
        pixels = step % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        gradients = shifted(dy, planes, rows, pixels, (0,) * len(SIDES), SIDES).to(SUM)
        added = ()
        for tap in tl.static_range(len(SHIFTS)):
            shift = (first[1] + tl.program_id(0) * first[2],) + SHIFTS[tap]
            added += (totals[tap] + gradients * shifted(x, planes, rows, pixels, shift, SIDES).to(SUM),)
        totals = added

    sums += ((tl.program_id(2) * channels + channel) * first[0] + tl.program_id(0)) * len(SHIFTS)
    for tap in tl.static_range(len(SHIFTS)):
        tl.store(sums + tap, tl.sum(totals[tap], 1, keep_dims=True), channel < channels)


@jit
def shifted(array, planes, rows, pixels, shift, SIDES: tl.constexpr):
    """The load's own mask only keeps it within the array, so that nearly every row is read without one."""
    area = product_of(SIDES)
    position = unravel(pixels, SIDES)
    inside = pixels < area
    for axis in tl.static_range(len(SIDES)):
        inside &= (position[axis] >= -shift[axis]) & (position[axis] < SIDES[axis] - shift[axis])
    places = rows * area + pixels + ravel(shift, SIDES)
    return tl.where(inside, tl.load(array + places, (places >= 0) & (places < planes * area)), 0)
