# mypy: ignore-errors
"""out = x weightᵀ, for bfloat16 activations and MXFP4 weights: two numbers to a byte, and a scale for every 32."""

import tegula
import tegula.language as tl


def _config(m, n, k, warps, stages):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


CONFIGS = [_config(128, 128, 128, 8, 3), _config(256, 128, 64, 8, 4), _config(128, 256, 64, 8, 4)]
DECODING_CONFIGS = [_config(16, 64, 256, 4, 4), _config(16, 64, 128, 4, 4), _config(16, 32, 256, 4, 3)]


@tegula.jit
def mxfp4_matmul_kernel(
    x_ptr, weight_ptr, scale_ptr, out_ptr, M, N, K, stride_weight, stride_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptrs = x_ptr + rows[:, None] * K + tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + columns[None, :] * stride_weight + tl.arange(0, BLOCK_K // 2)[:, None]
    scale_ptrs = scale_ptr + columns[:, None] * stride_scale + tl.arange(0, BLOCK_K // 32)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for _ in range(0, K, BLOCK_K):
        x = tl.load(x_ptrs, mask=rows[:, None] < M, other=0.0)
        weight = tl.load(weight_ptrs, mask=columns[None, :] < N, other=0)
        scale = tl.load(scale_ptrs, mask=columns[:, None] < N, other=0)
        acc = tl.dot_scaled(x, None, "bf16", weight, scale, "e2m1", acc)
        x_ptrs += BLOCK_K
        weight_ptrs += BLOCK_K // 2
        scale_ptrs += BLOCK_K // 32

    out_ptrs = out_ptr + rows[:, None] * N + columns[None, :]
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask=(rows[:, None] < M) & (columns[None, :] < N))


def mxfp4_matmul(x, weight, scale, out, config):
    """K is a multiple of BLOCK_K."""
    (M, K), N = x.shape, weight.shape[0]
    grid = (tegula.cdiv(M, config["BLOCK_M"]), tegula.cdiv(N, config["BLOCK_N"]))
    return mxfp4_matmul_kernel[grid](x, weight, scale, out, M, N, K, K // 2, K // 32, **config)
