# mypy: ignore-errors
"""The kernels of attention's derivatives, which make the weights again from `lse`.

With weights p = softmax(scale q kᵀ), and delta = the sum over each row of out × dout, the gradients are

    dv = pᵀ dout        ds = p × (dout vᵀ - delta)        dk = scale dsᵀ q        dq = scale ds k

`key_gradients` owns blocks of keys. It can also add each block's share of dq to a workspace, with atomics, whose order
depends on timing. Otherwise `query_gradients` works out p and ds again, which makes seven products of the five.

The workspaces have `padded` rows for each head: the queries, rounded up to whole steps.
"""

import tegula.language as tl
from tegula.library.attention.forward import scores_of
from tegula.library.attention.masks import band_of_block, band_of_keys, load_keys, masked, sequence
from tegula.library.attention.programs import own_corner, rows_at
from tegula.library.planning.kernels import gather, read, scatter, tiles, write
from tegula.runtime.jit import jit


@jit
def load_rows(array, corner, heads, rows_of_a_head, BLOCK: tl.constexpr):
    rows, present = rows_at(corner, heads, rows_of_a_head, BLOCK)
    return tl.load(array + rows, present)


@jit
def prepare(
    out, dout, lse, padded_lse, delta, dq_sums, out_layout, dout_layout, padded,
    BLOCK: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    """Works out delta, pads lse, and clears the sums of dq if there are any."""
    corner = own_corner(BLOCK)
    _, heads, count, _ = out_layout[0]
    rows, _ = rows_at(corner, heads, padded, BLOCK)
    results = gather(out, out_layout, corner, BLOCK, V_DIM).to(delta.dtype.element_ty)
    gradients = gather(dout, dout_layout, corner, BLOCK, V_DIM).to(delta.dtype.element_ty)
    tl.store(delta + rows, tl.sum(results * gradients, 1))
    tl.store(padded_lse + rows, load_rows(lse, corner, heads, count, BLOCK))
    if dq_sums is not None:
        tl.store(whole_rows(dq_sums, rows, DIM), 0)


@jit
def whole_rows(array, rows, DIM: tl.constexpr):
    return array + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]


@jit
def interleaved(tile, RUNS: tl.constexpr):
    """Deals each 8 rows out from that many runs: 0 4 1 5 2 6 3 7 for two, which four undo.

    The sums of dq lie in that order. It moves nothing between threads, and the four rows of float32 that half a warp
    stages at once then fall in different banks of shared memory. That is 5% of the backward pass.
    """
    return tile.reshape(tile.shape[0] // 8, RUNS, 8 // RUNS, tile.shape[1]).permute(0, 2, 1, 3).reshape(tile.shape)


@jit
def key_gradients(
    q, k, v, lengths, dout, lse, delta, dq_sums, dk, dv,
    q_layout, k_layout, v_layout, dout_layout, dk_layout, dv_layout,
    lengths_stride, group, reach, rate: tl.float64, scale: tl.float64, padded,
    BLOCK: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, MASKED: tl.constexpr, TOGETHER: tl.constexpr, FROM_END: tl.constexpr,
):  # fmt: skip
    """On a grid of (blocks of keys, heads of k, batches).

    Keys are the rows of the scores here, so each product feeds the next as it lies.
    """
    corner = own_corner(BLOCK, TOGETHER, FROM_END)
    batch, shared_head, top, _ = corner
    _, heads, count, _ = q_layout[0]
    length, shift = sequence(lengths, lengths_stride, count, k_layout[0][2])
    band = band_of_keys(top, shift, reach, count, length, BLOCK)

    keys = load_keys(k, k_layout, corner[:3], None if lengths is None else length, BLOCK, DIM)
    values = load_keys(v, v_layout, corner[:3], None if lengths is None else length, BLOCK, V_DIM)
    dk_sum = tl.zeros((BLOCK, DIM), SUM)
    dv_sum = tl.zeros((BLOCK, V_DIM), SUM)
    for member in range(group):
        head = shared_head * group + member
        for step in range(band.some[0] // STEP, tl.cdiv(band.some[1], STEP)):
            start = step * STEP
            rows = (batch * heads + head) * padded + start + tl.arange(0, STEP)
            queries = read(tiles(q, q_layout, STEP, DIM), (batch, head, start, 0))
            gradients = read(tiles(dout, dout_layout, STEP, V_DIM), (batch, head, start, 0))
            scores = scores_of(keys, queries, rate, SUM, PRECISION)
            dweights = tl.dot(values, gradients.T, input_precision=PRECISION, out_dtype=SUM)
            weights = tl.exp2(scores - tl.load(lse + rows)[None, :])
            if MASKED:
                weights = masked(weights, band, start, 0)
            dscores = (weights * (dweights - tl.load(delta + rows)[None, :])).to(queries.dtype)
            dv_sum = tl.dot(weights.to(gradients.dtype), gradients, dv_sum, PRECISION, out_dtype=SUM)
            if dq_sums is not None:
                share = tl.dot(dscores.T, keys, input_precision=PRECISION, out_dtype=SUM)
            dk_sum = tl.dot(dscores, queries, dk_sum, PRECISION, out_dtype=SUM)
            if dq_sums is not None:  # while the product for dk runs
                tl.atomic_add(whole_rows(dq_sums, rows, DIM), interleaved(share, 2), sem="relaxed")
    write(tiles(dk, dk_layout, BLOCK, DIM), corner, dk_sum * scale.to(SUM))
    write(tiles(dv, dv_layout, BLOCK, V_DIM), corner, dv_sum)


@jit
def finish_queries(dq_sums, dq, dq_layout, scale: tl.float64, padded, BLOCK: tl.constexpr, DIM: tl.constexpr):
    corner = own_corner(BLOCK)
    rows, _ = rows_at(corner, dq_layout[0][1], padded, BLOCK)
    sums = interleaved(tl.load(whole_rows(dq_sums, rows, DIM)), 4)
    scatter(dq, dq_layout, corner, sums * scale.to(sums.dtype))


@jit
def query_gradients(
    q, k, v, lengths, dout, lse, delta, dq, q_layout, k_layout, v_layout, dout_layout, dq_layout,
    lengths_stride, group, reach, rate: tl.float64, scale: tl.float64, padded,
    BLOCK: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, MASKED: tl.constexpr, TOGETHER: tl.constexpr, FROM_END: tl.constexpr,
):  # fmt: skip
    """On a grid of (blocks of queries, heads, batches)."""
    corner = own_corner(BLOCK, TOGETHER, FROM_END)
    _, heads, count, _ = q_layout[0]
    length, shift = sequence(lengths, lengths_stride, count, k_layout[0][2])
    band = band_of_block(corner[2] + shift, reach, length, BLOCK)
    queries = read(tiles(q, q_layout, BLOCK, DIM), corner)
    gradients = read(tiles(dout, dout_layout, BLOCK, V_DIM), corner)
    logarithms = load_rows(lse, corner, heads, padded, BLOCK)
    deltas = load_rows(delta, corner, heads, padded, BLOCK)
    dq_sum = tl.zeros((BLOCK, DIM), SUM)
    for start in range(*band.some, STEP):
        place = (corner[0], corner[1] // group, start)
        keys = load_keys(k, k_layout, place, None if lengths is None else length, STEP, DIM)
        values = load_keys(v, v_layout, place, None if lengths is None else length, STEP, V_DIM)
        scores = scores_of(queries, keys, rate, SUM, PRECISION)
        dweights = tl.dot(gradients, values.T, input_precision=PRECISION, out_dtype=SUM)
        weights = tl.exp2(scores - logarithms[:, None])
        if MASKED:
            weights = masked(weights, band, start, 0)
        dscores = weights * (dweights - deltas[:, None])
        dq_sum = tl.dot(dscores.to(keys.dtype), keys, dq_sum, PRECISION, out_dtype=SUM)
    write(tiles(dq, dq_layout, BLOCK, DIM), corner, dq_sum * scale.to(SUM))


@jit
def tangent(
    primals, tangents, lengths, out, lse, dout, layouts, tangent_layouts, out_layout, dout_layout,
    lengths_stride, group, reach, rate: tl.float64, scale: tl.float64,
    BLOCK: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Forward mode, from (q, k, v) and their tangents. With ds = p × scale (dq kᵀ + q dkᵀ),

    dout = p dv + ds v - out × the sum over each row of ds
    """
    corner = own_corner(BLOCK)
    _, heads, count, _ = layouts[0][0]
    length, shift = sequence(lengths, lengths_stride, count, layouts[1][0][2])
    band = band_of_block(corner[2] + shift, reach, length, BLOCK)
    queries = gather(primals[0], layouts[0], corner, BLOCK, DIM)
    dqueries = gather(tangents[0], tangent_layouts[0], corner, BLOCK, DIM)
    logarithms = load_rows(lse, corner, heads, count, BLOCK)
    total = tl.zeros((BLOCK, V_DIM), SUM)
    mean = tl.zeros((BLOCK,), SUM)
    for start in range(*band.some, STEP):
        place = (corner[0], corner[1] // group, start)
        keys = load_keys(primals[1], layouts[1], place, length, STEP, DIM)
        dkeys = load_keys(tangents[1], tangent_layouts[1], place, length, STEP, DIM)
        values = load_keys(primals[2], layouts[2], place, length, STEP, V_DIM)
        dvalues = load_keys(tangents[2], tangent_layouts[2], place, length, STEP, V_DIM)
        scores = scores_of(queries, keys, rate, SUM, PRECISION)
        weights = masked(tl.exp2(scores - logarithms[:, None]), band, start, 0)
        dscores = tl.dot(dqueries, keys.T, input_precision=PRECISION, out_dtype=SUM)
        dscores = tl.dot(queries, dkeys.T, dscores, PRECISION, out_dtype=SUM) * weights * scale.to(SUM)
        mean += tl.sum(dscores, 1)
        total = tl.dot(weights.to(dvalues.dtype), dvalues, total, PRECISION, out_dtype=SUM)
        total = tl.dot(dscores.to(values.dtype), values, total, PRECISION, out_dtype=SUM)
    scatter(dout, dout_layout, corner, total - gather(out, out_layout, corner, BLOCK, V_DIM) * mean[:, None])
