# mypy: ignore-errors
"""Two products with more to them than a matmul, written with tensor descriptors. Weights are stored [N, K]."""

import tegula
import tegula.language as tl
from tegula import TensorDescriptor


def _config(m, n, k, warps, stages):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


CONFIGS = [_config(128, 256, 64, 8, 3), _config(128, 128, 64, 8, 4), _config(128, 128, 64, 4, 4)]
GATED_CONFIGS = [_config(128, 128, 64, 8, 3), _config(128, 128, 64, 8, 4), _config(128, 64, 64, 4, 4)]


@tegula.jit
def this_tile(M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    across = tl.cdiv(N, BLOCK_N)
    return tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(M, BLOCK_M), across, 8)


@tegula.jit
def linear_with_row_max_kernel(
    x, weight, bias_ptr, out, max_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    tile_m, tile_n = this_tile(M, N, BLOCK_M, BLOCK_N)
    top, left = tile_m * BLOCK_M, tile_n * BLOCK_N
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        acc = tl.dot(x.load([top, k]), weight.load([left, k]).T, acc)
    rows = top + tl.arange(0, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)
    acc += tl.load(bias_ptr + columns, mask=columns < N, other=-float("inf")).to(tl.float32)[None, :]
    out.store([top, left], acc.to(out.dtype))
    tl.store(max_ptr + tile_n * M + rows, tl.max(acc, axis=1), mask=rows < M)


@tegula.jit
def gated_linear_kernel(x, gate, up, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    tile_m, tile_n = this_tile(M, N, BLOCK_M, BLOCK_N)
    top, left = tile_m * BLOCK_M, tile_n * BLOCK_N
    gate_acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        shared = x.load([top, k])
        gate_acc = tl.dot(shared, gate.load([left, k]).T, gate_acc)
        up_acc = tl.dot(shared, up.load([left, k]).T, up_acc)
    out.store([top, left], (gate_acc * tl.sigmoid(gate_acc) * up_acc).to(out.dtype))


def _describe(array, config, rows, columns):
    return TensorDescriptor(array, list(array.shape), [array.shape[1], 1], [config[rows], config[columns]])


def _grid(out, config):
    return (tegula.cdiv(out.shape[0], config["BLOCK_M"]) * tegula.cdiv(out.shape[1], config["BLOCK_N"]),)


def linear_with_row_max(x, weight, bias, out, maxima, config):
    """out = x weightᵀ + bias. `maxima` is float32 [cdiv(N, BLOCK_N), M], for the largest of each tile's rows."""
    return linear_with_row_max_kernel[_grid(out, config)](
        _describe(x, config, "BLOCK_M", "BLOCK_K"),
        _describe(weight, config, "BLOCK_N", "BLOCK_K"),
        bias,
        _describe(out, config, "BLOCK_M", "BLOCK_N"),
        maxima,
        *out.shape,
        x.shape[1],
        **config,
    )


def gated_linear(x, gate, up, out, config):
    """out = silu(x gateᵀ) * (x upᵀ)."""
    return gated_linear_kernel[_grid(out, config)](
        _describe(x, config, "BLOCK_M", "BLOCK_K"),
        _describe(gate, config, "BLOCK_N", "BLOCK_K"),
        _describe(up, config, "BLOCK_N", "BLOCK_K"),
        _describe(out, config, "BLOCK_M", "BLOCK_N"),
        *out.shape,
        x.shape[1],
        **config,
    )
