# mypy: ignore-errors
"""c = a b with tensor descriptors, each block going through many tiles: the form in which Triton is fastest."""

import tegula
import tegula.language as tl
from tegula import TensorDescriptor


def _config(m, n, k, warps, stages):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


# BLOCK_K is for 16-bit types, and is scaled to keep its bytes.
CONFIGS = [
    _config(128, 256, 64, 8, 3),
    _config(128, 256, 64, 8, 4),
    _config(128, 128, 64, 8, 4),
    _config(128, 64, 64, 4, 6),
    _config(64, 64, 128, 4, 6),
]


@tegula.jit
def matmul_kernel(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_m, tile_n = tl.swizzle2d(tile // across, tile % across, down, across, 8)
        top, left = tile_m * BLOCK_M, tile_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
        for k in range(0, K, BLOCK_K):
            x = a.load([k, top]).T if TURN_A else a.load([top, k])
            y = b.load([left, k]).T if TURN_B else b.load([k, left])
            acc = tl.dot(x, y, acc)
        c.store([top, left], acc.to(c.dtype))


def _describe(array, rows, columns, turned=False):
    return TensorDescriptor(
        array, list(array.shape), [array.shape[1], 1], [columns, rows] if turned else [rows, columns]
    )


def matmul(a, b, c, config, blocks, turn_a=False, turn_b=False):
    """A turned operand is given as its transpose. At most `blocks` programs share the tiles."""
    (M, N), K = c.shape, a.shape[0 if turn_a else 1]
    config = {**config, "BLOCK_K": config["BLOCK_K"] * 2 // a.dtype.itemsize}
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    descriptors = _describe(a, m, k, turn_a), _describe(b, k, n, turn_b), _describe(c, m, n)
    grid = (min(blocks, tegula.cdiv(M, m) * tegula.cdiv(N, n)),)
    return matmul_kernel[grid](*descriptors, M, N, K, TURN_A=turn_a, TURN_B=turn_b, **config)
