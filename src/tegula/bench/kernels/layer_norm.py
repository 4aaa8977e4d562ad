# mypy: ignore-errors
"""Layer normalisation of each row, forward and backward.

The gradients of the weight and the bias are sums over all rows. Each program of the backward pass adds up a stripe of
rows in registers, and a second kernel adds the stripes, so the result is the same on every run.
"""

import tegula
import tegula.language as tl

CONFIGS = [{"num_warps": warps} for warps in (4, 8, 16)]


@tegula.jit
def forward_kernel(x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, stride, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < N
    x = tl.load(x_ptr + row * stride + columns, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / N
    centred = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=0) / N + eps)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)
    weight = tl.load(weight_ptr + columns, mask=mask)
    bias = tl.load(bias_ptr + columns, mask=mask)
    tl.store(y_ptr + row * stride + columns, centred * rstd * weight + bias, mask=mask)


@tegula.jit
def backward_kernel(
    dy_ptr, x_ptr, weight_ptr, mean_ptr, rstd_ptr, dx_ptr, dweight_parts, dbias_parts,
    stride, M, N, rows_per_program, BLOCK: tl.constexpr,
):  # fmt: skip
    stripe = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < N
    weight = tl.load(weight_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), dtype=tl.float32)
    dbias = tl.zeros((BLOCK,), dtype=tl.float32)
    first = stripe * rows_per_program
    for row in range(first, min(first + rows_per_program, M)):
        x = tl.load(x_ptr + row * stride + columns, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * stride + columns, mask=mask, other=0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row)
        normalised = (x - tl.load(mean_ptr + row)) * rstd
        scaled = weight * dy
        slope = tl.sum(normalised * scaled, axis=0) / N
        shift = tl.sum(scaled, axis=0) / N
        tl.store(dx_ptr + row * stride + columns, (scaled - normalised * slope - shift) * rstd, mask=mask)
        dweight += dy * normalised
        dbias += dy
    tl.store(dweight_parts + stripe * N + columns, dweight, mask=mask)
    tl.store(dbias_parts + stripe * N + columns, dbias, mask=mask)


@tegula.jit
def add_stripes_kernel(
    dweight_parts, dbias_parts, dweight_ptr, dbias_ptr, stripes, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    dweight = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    dbias = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, stripes, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        offsets = rows[:, None] * N + columns[None, :]
        mask = (rows[:, None] < stripes) & (columns[None, :] < N)
        dweight += tl.load(dweight_parts + offsets, mask=mask, other=0.0)
        dbias += tl.load(dbias_parts + offsets, mask=mask, other=0.0)
    tl.store(dweight_ptr + columns, tl.sum(dweight, axis=0), mask=columns < N)
    tl.store(dbias_ptr + columns, tl.sum(dbias, axis=0), mask=columns < N)


def layer_norm(x, weight, bias, y, mean, rstd, config, eps=1e-5):
    """`mean` and `rstd` receive a float32 for each row."""
    M, N = x.shape
    return forward_kernel[(M,)](x, weight, bias, y, mean, rstd, N, N, eps, BLOCK=tegula.next_power_of_2(N), **config)


def layer_norm_backward(dy, x, weight, mean, rstd, dx, dweight, dbias, dweight_parts, dbias_parts, config):
    """The parts are float32 workspaces of [stripes, N]. A few stripes for each multiprocessor are best."""
    M, N = x.shape
    stripes = dweight_parts.shape[0]
    compiled = backward_kernel[(stripes,)](
        dy, x, weight, mean, rstd, dx, dweight_parts, dbias_parts, N, M, N, tegula.cdiv(M, stripes),
        BLOCK=tegula.next_power_of_2(N), **config,
    )  # fmt: skip
    grid = (tegula.cdiv(N, 32),)
    add_stripes_kernel[grid](dweight_parts, dbias_parts, dweight, dbias, stripes, N, BLOCK_M=64, BLOCK_N=32)
    return compiled
