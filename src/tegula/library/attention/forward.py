# mypy: ignore-errors
"""Attention's forward kernels. The scores never reach memory.

A program owns BLOCK queries and goes over their keys STEP at a time, with a running maximum and sum for each query.
Exponentials are in base 2, which the hardware has, so `rate` is the scale times log2(e). Besides the result, a kernel
gives `lse`: the base-2 logarithm of each query's sum, from which the weights can be made again.
"""

import tegula.language as tl
from tegula.language.extra import libdevice
from tegula.library.attention.masks import band_of, band_of_block, load_keys, masked, sequence
from tegula.library.attention.programs import own_corner, rows_at
from tegula.library.planning.kernels import read, tiles, write
from tegula.runtime.jit import jit

_EXPONENT_BITS = tl.constexpr(0x7F800000)  # of a float32


@jit
def lowest_of(SUM: tl.constexpr):
    """A running maximum starts here. From -inf, a step in which a query sees no key would give inf - inf."""
    return -1.7976931348623157e308 if tl.float64 == SUM else -3.4028234663852886e38


@jit
def scores_of(a, b, rate, SUM: tl.constexpr, PRECISION: tl.constexpr):
    """rate a bᵀ, rounded. Fused with what follows, a large score less its own rounded maximum would be far from 0."""
    return libdevice.mul_rn(tl.dot(a, b.T, input_precision=PRECISION, out_dtype=SUM), rate.to(SUM))


@jit
def fused_exponents(products, rate, largest):
    """rate × products - the new maximum, in one instruction for each, and that maximum. The rate is positive.

    That is up to a tenth faster, but keeps the maximum's rounding error in the exponent, where a large one overflows.
    So rows past 2^24, in which float32 cannot tell scores within 2 apart, take a power of two for the rate.
    """
    top = tl.max(products, 1)
    scaled_top = libdevice.mul_rn(top, rate)
    largest = tl.maximum(largest, scaled_top)
    is_huge = (tl.abs(scaled_top) > 2.0**24) & (top > -float("inf"))
    exact_rate = (rate.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    factors = tl.where(is_huge, exact_rate, rate)
    offsets = tl.where(is_huge, top * exact_rate + (largest - scaled_top), largest)
    return products * factors[:, None] - offsets[:, None], largest


@jit
def reciprocal(total):
    """A query with no keys gives zeros."""
    return tl.where(total == 0, 0, 1 / total)


@jit
def attend(
    queries, k, v, k_layout, v_layout, place, length, band, begin, end, rate,
    STEP: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, FUSED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """The queries' result and lse, over the keys from `begin` to `end` of the batch and head at `place`."""
    weighted = tl.zeros((queries.shape[0], V_DIM), SUM)
    total = tl.zeros((queries.shape[0],), SUM)
    largest = tl.full((queries.shape[0],), lowest_of(SUM), SUM)
    for start in range(begin, end, STEP):
        keys = load_keys(k, k_layout, (*place, start), length, STEP, queries.shape[1])
        scores = tl.dot(queries, keys.T) if FUSED else scores_of(queries, keys, rate, SUM, PRECISION)
        if MASKED:
            scores = masked(scores, band, start, -float("inf"))
        if FUSED:
            exponents, new_largest = fused_exponents(scores, rate.to(SUM), largest)
        else:
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            exponents = scores - new_largest[:, None]
        weights = tl.exp2(exponents)
        correction = tl.exp2(largest - new_largest)
        total = total * correction + tl.sum(weights, 1)
        values = load_keys(v, v_layout, (*place, start), length, STEP, V_DIM)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * correction[:, None], PRECISION, out_dtype=SUM)
        largest = new_largest
    weighted = tl.where(total[:, None] == 0, 0, weighted)  # a query with no keys may have met an infinite value
    return weighted * reciprocal(total)[:, None], largest + tl.log2(total)


@jit
def attention(
    q, k, v, lengths, out, lse, q_layout, k_layout, v_layout, out_layout,
    lengths_stride, group, reach, rate: tl.float64,
    BLOCK: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, FUSED: tl.constexpr, MASKED: tl.constexpr,
    TOGETHER: tl.constexpr, FROM_END: tl.constexpr,
):  # fmt: skip
    """On a grid of (blocks of queries, heads, batches). `group` heads of q share one of k and v."""
    corner = own_corner(BLOCK, TOGETHER, FROM_END)
    batch, head, top, _ = corner
    _, heads, count, _ = q_layout[0]
    length, shift = sequence(lengths, lengths_stride, count, k_layout[0][2])
    band = band_of_block(top + shift, reach, length, BLOCK)

    queries = read(tiles(q, q_layout, BLOCK, DIM), corner)
    result, logarithms = attend(
        queries, k, v, k_layout, v_layout, (batch, head // group), None if lengths is None else length,
        band, *band.some, rate, STEP, V_DIM, SUM, PRECISION, FUSED, MASKED,
    )  # fmt: skip
    rows, present = rows_at(corner, heads, count, BLOCK)
    tl.store(lse + rows, logarithms, present)
    write(tiles(out, out_layout, BLOCK, V_DIM), corner, result)


@jit
def row_pointers(array, layout, batch, heads, indices, DIM: tl.constexpr):
    """The pointers and the mask of rows that each have their own head."""
    shape, strides = layout
    rows = array + batch * strides[0] + heads * strides[1] + indices * strides[2]
    features = tl.arange(0, DIM)[None, :]
    return rows[:, None] + features * strides[3], (indices < shape[2])[:, None] & (features < shape[3])


@jit
def decode(
    q, k, v, lengths, out, lse, q_layout, k_layout, v_layout, out_layout,
    lengths_stride, group, reach, rate: tl.float64, slices,
    BLOCK: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For few queries, on a grid of (blocks of rows × slices of the keys, heads of k, batches).

    A block's rows go through the heads of a group and then through the queries, so the group reads its keys once.
    Each slice has its own batches in `out` and `lse`, which `merge_slices` then joins.
    """
    top = tl.program_id(0) // slices * BLOCK
    own_slice = tl.program_id(0) % slices
    batch = tl.program_id(2)
    batches, heads, count, _ = q_layout[0]
    rows = top + tl.arange(0, BLOCK)
    indices = rows // group
    own_heads = tl.program_id(1) * group + rows % group
    length, shift = sequence(lengths, lengths_stride, count, k_layout[0][2])
    last = tl.minimum((top + BLOCK - 1) // group, count - 1)
    band = band_of(indices + shift, top // group + shift, last + shift, reach, length)
    begin, end = band.some
    share = tl.cdiv(tl.maximum(end - begin, 0), slices * STEP) * STEP  # whole steps, so a slice's end needs no mask
    begin += own_slice * share

    queries = tl.load(*row_pointers(q, q_layout, batch, own_heads, indices, DIM))
    result, logarithms = attend(
        queries, k, v, k_layout, v_layout, (batch, tl.program_id(1)), None if lengths is None else length,
        band, begin, tl.minimum(end, begin + share), rate, STEP, V_DIM, SUM, PRECISION, FUSED=False, MASKED=True,
    )  # fmt: skip
    batch += own_slice * batches
    tl.store(lse + (batch * heads + own_heads) * count + indices, logarithms, indices < count)
    pointers, inside = row_pointers(out, out_layout, batch, own_heads, indices, V_DIM)
    tl.store(pointers, result, inside)


@jit
def merge_slices(partials, partial_lse, out, lse, out_layout, slices, SLICES: tl.constexpr, V_DIM: tl.constexpr):
    """Weighs the slices' results by their sums, on a grid of (queries, heads, batches). SLICES is at least `slices`."""
    (batches, heads, count, dim), strides = out_layout
    row = (tl.program_id(2) * heads + tl.program_id(1)) * count + tl.program_id(0)
    rows = tl.arange(0, SLICES) * (batches * heads * count) + row
    present = tl.arange(0, SLICES) < slices
    features = tl.arange(0, V_DIM)
    logarithms = tl.load(partial_lse + rows, present, -float("inf"))
    results = tl.load(partials + rows[:, None] * V_DIM + features[None, :], present[:, None])
    largest = tl.maximum(tl.max(logarithms, 0), lowest_of(logarithms.dtype))
    weights = tl.exp2(logarithms - largest)
    total = tl.sum(weights, 0)
    tl.store(lse + row, largest + tl.log2(total))
    out += tl.program_id(2) * strides[0] + tl.program_id(1) * strides[1] + tl.program_id(0) * strides[2]
    tl.store(out + features * strides[3], tl.sum(results * weights[:, None], 0) * reciprocal(total), features < dim)
