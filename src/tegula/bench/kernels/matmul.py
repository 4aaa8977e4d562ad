# mypy: ignore-errors
"""c = a b with tiles of pointers. float32 operands are multiplied in tf32 on a GPU.

Rows and columns past the edge wrap around with `%`, so only K needs a mask, and the store drops what they produce.
"""

import tegula
import tegula.language as tl


def _config(m, n, k, warps, stages):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8, "num_warps": warps, "num_stages": stages}


CONFIGS = [_config(128, 256, 64, 8, 3), _config(128, 256, 64, 8, 4), _config(128, 128, 64, 4, 4)]
TF32_CONFIGS = [_config(128, 256, 32, 8, 3), _config(128, 128, 32, 8, 4), _config(128, 64, 32, 4, 4)]


@tegula.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs go down a group of tile rows, so that they find each other's operands in the cache.
    group_size = GROUP_M * tl.cdiv(N, BLOCK_N)
    top = tl.program_id(0) // group_size * GROUP_M
    height = min(tl.cdiv(M, BLOCK_M) - top, GROUP_M)
    within = tl.program_id(0) % group_size
    rows = (top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = within // height * BLOCK_N + tl.arange(0, BLOCK_N)

    depth = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + (rows % M)[:, None] * stride_am + depth[None, :] * stride_ak
    b_ptrs = b_ptr + depth[:, None] * stride_bk + (columns % N)[None, :] * stride_bn
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, tl.cdiv(K, BLOCK_K)):
        a = tl.load(a_ptrs, mask=depth[None, :] < K - k * BLOCK_K, other=0.0)
        b = tl.load(b_ptrs, mask=depth[:, None] < K - k * BLOCK_K, other=0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk

    c_ptrs = c_ptr + rows[:, None] * stride_cm + columns[None, :] * stride_cn
    tl.store(c_ptrs, acc.to(c_ptr.dtype.element_ty), mask=(rows[:, None] < M) & (columns[None, :] < N))


def matmul(a, b, c, config):
    (M, K), N = a.shape, b.shape[1]
    grid = (tegula.cdiv(M, config["BLOCK_M"]) * tegula.cdiv(N, config["BLOCK_N"]),)
    return matmul_kernel[grid](a, b, c, M, N, K, K, 1, N, 1, N, 1, **config)
