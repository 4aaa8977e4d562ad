"""`triton.ops`, as programs for Triton 0.1 to 2.3 call it."""

from typing import Any

from tegula import ops
from tegula.ops import dot
from tegula.runtime.stand_ins import element_for

__all__ = ["dot", "matmul"]


def matmul(
    a: Any,
    b: Any,
    acc_dtype: Any = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
    output_dtype: Any = None,
) -> Any:
    """The product of two matrices. Sums are never narrower than float32, whatever the arguments permit."""
    is_float32 = element_for(a.dtype).name == element_for(b.dtype).name == "f32"
    precision = ("tf32" if allow_tf32 else "highest") if is_float32 else None
    return ops.matmul(a, b, out_dtype=output_dtype, precision=precision)
