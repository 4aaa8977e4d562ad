# mypy: ignore-errors
"""The softmax of each row. A program holds one whole row, so memory is read once and written once."""

import tegula
import tegula.language as tl

CONFIGS = [{"num_warps": warps} for warps in (4, 8, 16)]


@tegula.jit
def softmax_kernel(x_ptr, out_ptr, x_stride, out_stride, n_columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    mask = columns < n_columns
    x = tl.load(x_ptr + row * x_stride + columns, mask=mask, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + row * out_stride + columns, weights / tl.sum(weights, axis=0), mask=mask)


def softmax(x, out, config):
    rows, columns = x.shape
    return softmax_kernel[(rows,)](x, out, columns, columns, columns, BLOCK=tegula.next_power_of_2(columns), **config)
