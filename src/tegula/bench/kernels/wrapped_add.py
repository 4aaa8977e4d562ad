# mypy: ignore-errors
"""out = x + scale * y + bias, launched as packages launch their kernels: by keyword, through both wrappers."""

import tegula
import tegula.language as tl


@tegula.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None, "EVEN": lambda args: args["n"] % 32 == 0})
@tegula.autotune([tegula.Config({"BLOCK": 16}), tegula.Config({"BLOCK": 32})], key=["n"])
@tegula.jit
def wrapped_kernel(
    x,
    y,
    bias,
    out,
    scale,
    n,
    x_stride,
    y_stride,
    out_stride,
    HAS_BIAS: tl.constexpr,
    EVEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else offsets < n
    total = tl.load(x + offsets * x_stride, mask) + scale * tl.load(y + offsets * y_stride, mask)
    if HAS_BIAS:
        total += tl.load(bias + offsets, mask)
    tl.store(out + offsets * out_stride, total, mask)


def grid(meta):
    return ((meta["n"] + meta["BLOCK"] - 1) // meta["BLOCK"],)
