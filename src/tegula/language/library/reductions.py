# mypy: ignore-errors
"""The common reductions and scans, as `reduce` and `associative_scan` with Triton's rules for widening."""

import tegula.language as tl
from tegula.language.source import library_function
from tegula.language.tensors import axis_from


@library_function
def _add(a, b):
    return a + b


@library_function
def _multiply(a, b):
    return a * b


@library_function
def _or(a, b):
    return a | b


@library_function
def _xor(a, b):
    return a ^ b


@library_function
def _larger(a, b):
    return tl.maximum(a, b)


@library_function
def _smaller(a, b):
    return tl.minimum(a, b)


@library_function
def _without_bfloat16(x):
    if x.dtype.is_bf16():
        x = x.to(tl.float32)
    return x


@library_function
def _summable(x, dtype):
    if dtype is not None:
        x = x.to(dtype)
    elif x.dtype.is_int() and x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.int32 if x.dtype.is_int_signed() else tl.uint32)
    return x


@library_function
def positions(x, axis):
    """Each element's index along `axis`, in the shape of `x`."""
    along: tl.constexpr = axis_from(axis, len(x.shape))
    sides: tl.constexpr = [side if each == along else 1 for each, side in enumerate(x.shape)]
    return tl.broadcast_to(tl.reshape(tl.arange(0, x.shape[along]), sides), x.shape)


@library_function
def _extreme(x, axis, keep_dims, combine):
    if x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.float32 if x.dtype.is_floating() else tl.int32)
    return tl.reduce(x, axis, combine, keep_dims=keep_dims)


@library_function
def _extreme_with_index(x, axis, keep_dims, combine):
    """Finds the extreme, and then where it first is. Two plain reductions take half the work of one over pairs."""
    tl.static_assert(axis is not None, "finding an index needs an axis")
    x = _without_bfloat16(x)
    extreme = _extreme(x, axis, True, combine)
    side: tl.constexpr = x.shape[axis_from(axis, len(x.shape))]
    places = tl.where(x.to(extreme.dtype) == extreme, positions(x, axis), side)
    index = tl.reduce(places, axis, _smaller, keep_dims=keep_dims)
    if x.dtype.is_floating():
        index = tl.where(index == side, 0, index)  # where all are NaN
    return _narrowed(tl.reshape(extreme, index.shape), x.dtype), index


@library_function
def _narrowed(x, dtype):
    """`x` in a type that holds it exactly."""
    if dtype == tl.float8e5:
        # A conversion would turn an infinity into the largest finite number.
        x = (x.to(tl.float16).to(tl.uint16, bitcast=True) >> 8).to(tl.uint8).to(dtype, bitcast=True)
    return x.to(dtype)


@library_function
def max(input, axis=None, return_indices=False, return_indices_tie_break_left=True, keep_dims=False):
    """The largest element along `axis`, or of all, ignoring NaN. With `return_indices`, also its lowest index."""
    if return_indices:
        return _extreme_with_index(input, axis, keep_dims, _larger)
    else:
        return _extreme(input, axis, keep_dims, _larger)


@library_function
def min(input, axis=None, return_indices=False, return_indices_tie_break_left=True, keep_dims=False):
    """The smallest element along `axis`, or of all, ignoring NaN. With `return_indices`, also its lowest index."""
    if return_indices:
        return _extreme_with_index(input, axis, keep_dims, _smaller)
    else:
        return _extreme(input, axis, keep_dims, _smaller)


@library_function
def argmax(input, axis, tie_break_left=True, keep_dims=False):
    """The lowest index of the largest element along `axis`, as int32."""
    return _extreme_with_index(input, axis, keep_dims, _larger)[1]


@library_function
def argmin(input, axis, tie_break_left=True, keep_dims=False):
    """The lowest index of the smallest element along `axis`, as int32."""
    return _extreme_with_index(input, axis, keep_dims, _smaller)[1]


@library_function
def sum(input, axis=None, keep_dims=False, dtype=None):
    """The sum along `axis`, or of all, in `dtype`. By default narrow integers widen to 32 bits and floats do not."""
    return tl.reduce(_summable(input, dtype), axis, _add, keep_dims=keep_dims)


@library_function
def xor_sum(input, axis=None, keep_dims=False):
    """The bitwise exclusive or along `axis`, or of all."""
    tl.static_assert(input.dtype.is_int(), "xor_sum takes integers")
    return tl.reduce(input, axis, _xor, keep_dims=keep_dims)


@library_function
def reduce_or(input, axis, keep_dims=False):
    """The bitwise or along `axis`."""
    tl.static_assert(input.dtype.is_int(), "reduce_or takes integers")
    return tl.reduce(input, axis, _or, keep_dims=keep_dims)


@library_function
def cumsum(input, axis=0, reverse=False, dtype=None):
    """Inclusive running sums along `axis`, in `dtype`. By default bfloat16 and narrow integers widen to 32 bits."""
    return tl.associative_scan(_summable(_without_bfloat16(input), dtype), axis, _add, reverse)


@library_function
def cumprod(input, axis=0, reverse=False, dtype=None):
    """Inclusive running products along `axis`, in `dtype`. By default bfloat16 and narrow integers widen to 32 bits."""
    return tl.associative_scan(_summable(_without_bfloat16(input), dtype), axis, _multiply, reverse)


@library_function
def softmax(x, dim=None, keep_dims=False, ieee_rounding=False):
    """exp(x) scaled to sum to 1 along `dim`, which is 0 by default. The result always has the shape of `x`."""
    axis: tl.constexpr = 0 if dim is None else dim
    weights = tl.exp(x - max(x, axis, keep_dims=True))
    return tl.fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)


@library_function
def histogram(input, num_bins, mask=None):
    """How many elements of a row equal 0, 1, ... `num_bins` - 1, as int32. Others and masked ones are not counted."""
    tl.static_assert(len(input.shape) == 1 and input.dtype.is_int(), "histogram takes one row of integers")
    values = input.to(tl.int32 if input.dtype.primitive_bitwidth <= 32 else tl.int64)
    if mask is not None:
        values = tl.where(mask, values, -1)
    # A group of bins at a time keeps the table of comparisons small enough for registers.
    width: tl.constexpr = 1 if input.numel > 1024 else 8 if input.numel > 128 else 32
    groups: tl.constexpr = (num_bins + width - 1) // width
    counts = tl.full((groups, width), 0, tl.int32)
    for group in range(groups):
        bins = group * width + tl.arange(0, width)
        found = sum((bins[:, None] == values[None, :]).to(tl.int32), 1)
        counts = tl.where(tl.arange(0, groups)[:, None] == group, found[None, :], counts)
    return tl.reshape(counts, (groups * width,))[:num_bins]
