# mypy: ignore-errors
"""out = x + y, for vectors of any length."""

import tegula
import tegula.language as tl

CONFIGS = [{"BLOCK": 1024, "num_warps": 4}, {"BLOCK": 4096, "num_warps": 8}]


@tegula.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask)
    y = tl.load(y_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, x + y, mask=mask)


def vector_add(x, y, out, config):
    (n,) = x.shape
    return add_kernel[(tegula.cdiv(n, config["BLOCK"]),)](x, y, out, n, **config)
