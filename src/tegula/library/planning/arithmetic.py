"""The types in which a product is read, summed and stored, and the errors for those that do not fit together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula.language as tl
from tegula.errors import DtypeError
from tegula.ir.types import BF16, F8E4, F8E5, F16, F32, F64, I8, I32, I64, Scalar
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import OptionError, Plan
from tegula.runtime.arrays import BY_NUMPY_NAME

_FLOATS = (F16, BF16, F32, F64, F8E4, F8E5)


class Arithmetic(NamedTuple):
    element: Scalar
    sum: Scalar
    result: Scalar
    tf32: bool
    narrow: bool = False  # whether fp8 may be summed in the tensor cores throughout

    @property
    def keywords(self) -> dict[str, Any]:
        precision = "tf32" if self.tf32 else "fast" if self.narrow else "ieee"
        return {"SUM": tl.dtype.of(self.sum), "PRECISION": precision}


def element_named(op: str, dtype: Any) -> Scalar:
    """The element type for NumPy's, PyTorch's or the language's, or for a name."""
    if isinstance(dtype, tl.dtype) and isinstance(dtype.element, Scalar):
        return dtype.element
    try:
        return BY_NUMPY_NAME.get(str(dtype).removeprefix("torch.")) or BY_NUMPY_NAME[np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError):
        raise DtypeError(f"{op}: out_dtype is {dtype!r}, which is no type of number that kernels have") from None


def _listed(elements: Sequence[Scalar]) -> str:
    return ", ".join(element.numpy for element in elements[:-1]) + f" or {elements[-1].numpy}"


def _integer_results(bias: Operand | None) -> tuple[Scalar, ...]:
    """The integer types that hold every value of the bias, narrowest first."""
    if bias is None or bias.element.is_float:
        return I32, I64
    return tuple(each for each in (I32, I64) if bias.element.limits[1] <= each.limits[1])


def arithmetic_of(
    plan: Plan, factors: Sequence[Operand], out_dtype: Any, precision: Any, bias: Operand | None = None
) -> Arithmetic:
    first, element = factors[0], factors[0].element
    for factor in factors:
        if factor.element not in (*_FLOATS, I8):
            taken = _listed((*_FLOATS, I8))
            raise DtypeError(f"{plan.op}: {factor} is {factor.element.numpy}, but a product takes {taken}")
        if factor.element != element and {factor.element, element} != {F8E4, F8E5}:
            raise DtypeError(
                f"{plan.op}: {first} is {element.numpy}, but {factor} is {factor.element.numpy}. Convert one of them."
            )
    if precision is not None and not (isinstance(precision, str) and precision in ("highest", "tf32", "fast")):
        raise OptionError(f"{plan.op}: precision must be None, 'highest', 'tf32' or 'fast', not {precision!r}")
    tf32 = element == F32 and (plan.permits_tf32 if precision in (None, "fast") else precision == "tf32")
    narrow = element in (F8E4, F8E5) and precision == "fast"

    integers = _integer_results(bias)
    if out_dtype is not None:
        result = element_named(plan.op, out_dtype)
    else:  # the sum of a few 8-bit products would already overflow their own type
        defaults = {I8: I32 if I32 in integers else I64, F8E4: F16, F8E5: F16}
        result = plan.outputs[0].element if plan.outputs else defaults.get(element, element)
    results = (I32, I64, *_FLOATS) if element == I8 else _FLOATS
    if result not in results:
        raise DtypeError(f"{plan.op}: a product of {element.numpy} gives {_listed(results)}, not {result.numpy}")
    if bias and result.is_integer and result not in integers:
        raise DtypeError(
            f"{plan.op}: the bias is {bias.element.numpy}, whose values may not fit a result of {result.numpy}. "
            "Convert the bias, or ask for a wider result."
        )
    return Arithmetic(element, {I8: I32, F64: F64}.get(element, F32), result, tf32, narrow)
