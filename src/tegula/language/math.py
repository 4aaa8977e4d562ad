"""Functions that apply to each element."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from tegula.ir.functions import SIGNATURES
from tegula.ir.types import BF16, F32, F64, I1, I32, Element, Scalar
from tegula.language.constants import PropagateNan
from tegula.language.context import builder, mistake
from tegula.language.dtypes import dtype
from tegula.language.promotion import integer_type, promote, promote_weakly
from tegula.language.tensors import (
    NUMBERS,
    binary,
    cast,
    common_shape,
    common_type,
    convert,
    is_pointer,
    number_type,
    operand,
    operands,
    tensor,
    to_tensor,
)


def _meeting_type(*values: Any) -> Scalar:
    strong = [each for each in values if not isinstance(each, NUMBERS)] or values
    element = reduce(promote, map(number_type, strong))
    return reduce(promote_weakly, [each for each in values if isinstance(each, NUMBERS)], element)


def apply(function_name: str, *values: Any) -> tensor:
    """Emits any function of `tegula.ir.functions`, after promoting and broadcasting the operands as arithmetic does."""
    letters = SIGNATURES[function_name].partition(":")[0]
    if len(letters) != len(values):
        raise mistake(f"{function_name} takes {len(letters)} operands, not {len(values)}")
    alike = [each for each, letter in zip(values, letters, strict=True) if letter != "i"]
    element = _meeting_type(*alike)
    if letters[0] == "f" and element not in (F32, F64):
        if not all(isinstance(each, NUMBERS) for each in alike):
            message = f"{function_name} takes fp32 or fp64, not {dtype.of(element)}"
            raise mistake(message, "Convert the operand with `.to(tl.float32)`.")
        element = F32
    if letters[0] == "w" and (element.is_float or element.bits < 32):
        raise mistake(f"{function_name} takes integers of 32 or 64 bits, not {dtype.of(element)}")
    shape, elements = common_shape(*values), [I32 if letter == "i" else element for letter in letters]
    converted = [operand(value, to, shape) for value, to in zip(values, elements, strict=True)]
    return tensor(builder().math(function_name, *converted))


def _unary(name: str) -> Callable[[Any], tensor]:
    def function(x: Any) -> tensor:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    return function


abs, ceil, floor, erf, sin, cos = map(_unary, ("abs", "ceil", "floor", "erf", "sin", "cos"))
exp, exp2, log, log2, sqrt, sqrt_rn, rsqrt = map(_unary, ("exp", "exp2", "log", "log2", "sqrt", "sqrt_rn", "rsqrt"))


def div_rn(x: Any, y: Any) -> tensor:
    return apply("div_rn", x, y)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> tensor:
    x, y = to_tensor(x), to_tensor(y)
    if not (x.element.is_float and y.element.is_float):
        raise mistake(f"fdiv takes floats, not {x.dtype} and {y.dtype}", "Use `/`.")
    return div_rn(*operands_in(common_type(x, y, dividing=True), x, y)) if ieee_rounding else x / y


def operands_in(element: Element, *values: Any) -> list[tensor]:
    return [tensor(each) for each in operands(element, *values)]


def fma(x: Any, y: Any, z: Any) -> tensor:
    element = reduce(promote, map(number_type, (x, y, z)))
    if element.is_float and element.bits < 32:
        return cast(apply("fma", *operands_in(F32, x, y, z)), dtype.of(element))
    return apply("fma", *operands_in(element, x, y, z))


def umulhi(x: Any, y: Any) -> tensor:
    """The high half of the product, with both operands read as unsigned."""
    element = promote(number_type(x), number_type(y))
    unsigned = integer_type(element.bits, signed=False) if element.is_integer else element
    return cast(apply("mulhi", *operands_in(unsigned, x, y)), dtype.of(element))


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    return binary("add", x, y)


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    return binary("sub", x, y)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    return binary("mul", x, y)


def where(condition: Any, x: Any, y: Any) -> tensor:
    pointers = is_pointer(x) and is_pointer(y) and x.element == y.element
    element, shape = x.element if pointers else common_type(x, y), common_shape(condition, x, y)
    arms = [operand(arm, element, shape) for arm in (x, y)]
    return tensor(builder().select(convert(condition, I1, shape), *arms))


def _extremum(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    if not isinstance(propagate_nan, PropagateNan):
        raise mistake(f"propagate_nan cannot be {propagate_nan!r}", "Use tl.PropagateNan.NONE or tl.PropagateNan.ALL.")
    left, right = (F32 if each == BF16 else each for each in (number_type(x), number_type(y)))
    element, shape = promote(left, right), common_shape(x, y)
    propagate = element.is_float and propagate_nan is PropagateNan.ALL
    first, second = convert(x, element, shape), convert(y, element, shape)
    return tensor(builder().binary(name, first, second, propagate_nan=propagate))


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extremum("max", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extremum("min", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)
