"""The types in which a product is read, summed and stored, and the errors for those that do not fit together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula.language as tl
from tegula.errors import DtypeError, OptionError
from tegula.ir.types import BF16, F8E4, F8E5, F16, F32, F64, I8, I32, I64, Scalar
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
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


def element_named(dtype: Any) -> Scalar:
    """The element type for NumPy's, PyTorch's or the language's, or for a name."""
    if isinstance(dtype, tl.dtype) and isinstance(dtype.element, Scalar):
        return dtype.element
    try:
        return BY_NUMPY_NAME.get(str(dtype).removeprefix("torch.")) or BY_NUMPY_NAME[np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError):
        raise DtypeError(f"out_dtype is {dtype!r}, which is no type of number that kernels have") from None


def _listed(elements: Sequence[Scalar]) -> str:
    return ", ".join(element.numpy for element in elements[:-1]) + f" or {elements[-1].numpy}"


def result_type(
    factors: Sequence[Operand], precision: Any, wanted: Scalar | None = None, bias: Operand | None = None
) -> Scalar:
    """For shape inference: checks a product's types, and gives that of its result."""
    element = factors[0].element
    for factor in factors:
        if factor.element not in (*_FLOATS, I8):
            raise DtypeError(f"{factor} is {factor.element.numpy}, but a product takes {_listed((*_FLOATS, I8))}")
        if factor.element != element and {factor.element, element} != {F8E4, F8E5}:
            raise DtypeError(
                f"{factors[0]} is {element.numpy}, but {factor} is {factor.element.numpy}. Convert one of them."
            )
    if precision is not None and not (isinstance(precision, str) and precision in ("highest", "tf32", "fast")):
        raise OptionError(f"precision must be None, 'highest', 'tf32' or 'fast', not {precision!r}")

    largest_bias = bias.element.limits[1] if bias and not bias.element.is_float else 0
    # The sum of a few 8-bit products would already overflow their own type.
    defaults = {I8: I32 if largest_bias <= I32.limits[1] else I64, F8E4: F16, F8E5: F16}
    result = wanted or defaults.get(element, element)
    results = (I32, I64, *_FLOATS) if element == I8 else _FLOATS
    if result not in results:
        raise DtypeError(f"a product of {element.numpy} gives {_listed(results)}, not {result.numpy}")
    if bias and result.is_integer and largest_bias > result.limits[1]:
        raise DtypeError(
            f"the bias is {bias.element.numpy}, whose values may not fit a result of {result.numpy}. "
            "Convert the bias, or ask for a wider result."
        )
    return result


def arithmetic_of(plan: Plan, precision: str | None) -> Arithmetic:
    """For a plan whose first input is a factor."""
    element = plan.inputs[0].element
    tf32 = element == F32 and (plan.tf32.products if precision in (None, "fast") else precision == "tf32")
    narrow = element in (F8E4, F8E5) and precision == "fast"
    return Arithmetic(element, {I8: I32, F64: F64}.get(element, F32), plan.results[0].element, tf32, narrow)
