# mypy: ignore-errors
"""out = rms_norm(x + residual) * weight * silu(gate). A program holds one whole row, so memory is read only once."""

import tegula
import tegula.language as tl

EPSILON = 1e-6


@tegula.jit
def gated_norm_kernel(x_ptr, residual_ptr, gate_ptr, weight_ptr, out_ptr, n_columns, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    mask = columns < n_columns
    offsets = tl.program_id(0) * n_columns + columns
    x = tl.load(x_ptr + offsets, mask, 0.0) + tl.load(residual_ptr + offsets, mask, 0.0)
    scale = tl.rsqrt(tl.sum(x * x) / n_columns + epsilon)
    gate = tl.load(gate_ptr + offsets, mask, 0.0)
    weight = tl.load(weight_ptr + columns, mask, 0.0)
    tl.store(out_ptr + offsets, x * scale * weight * gate * tl.sigmoid(gate), mask)


def gated_norm(x, residual, gate, weight, out):
    rows, columns = x.shape
    block = tegula.next_power_of_2(columns)
    return gated_norm_kernel[(rows,)](x, residual, gate, weight, out, columns, EPSILON, BLOCK=block)
