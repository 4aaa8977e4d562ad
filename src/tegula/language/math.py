"""Functions that apply to each element."""

from functools import reduce
from typing import Any

from tegula.ir.functions import SIGNATURES
from tegula.ir.types import BF16, F32, F64, I1, I32, Element, Scalar
from tegula.language.constants import PropagateNan
from tegula.language.context import builder, mistake
from tegula.language.dtypes import dtype
from tegula.language.overflow import check_overflow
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
    shape = common_shape(*values)
    elements = [I32 if letter == "i" else element for letter in letters]
    converted = [operand(value, to, shape) for value, to in zip(values, elements, strict=True)]
    return tensor(builder().math(function_name, *converted))


def abs(x: Any) -> tensor:
    """The absolute value."""
    return apply("abs", x)


def ceil(x: Any) -> tensor:
    """The least whole number that is not below `x`, for float32 and float64."""
    return apply("ceil", x)


def floor(x: Any) -> tensor:
    """The greatest whole number that is not above `x`, for float32 and float64."""
    return apply("floor", x)


def erf(x: Any) -> tensor:
    """The error function, for float32 and float64."""
    return apply("erf", x)


def sin(x: Any) -> tensor:
    """The sine of `x` radians, for float32 and float64."""
    return apply("sin", x)


def cos(x: Any) -> tensor:
    """The cosine of `x` radians, for float32 and float64."""
    return apply("cos", x)


def exp(x: Any) -> tensor:
    """e to the power `x`, for float32 and float64."""
    return apply("exp", x)


def exp2(x: Any) -> tensor:
    """2 to the power `x`, for float32 and float64."""
    return apply("exp2", x)


def log(x: Any) -> tensor:
    """The natural logarithm, for float32 and float64."""
    return apply("log", x)


def log2(x: Any) -> tensor:
    """The logarithm to base 2, for float32 and float64."""
    return apply("log2", x)


def sqrt(x: Any) -> tensor:
    """The square root, perhaps approximate, for float32 and float64."""
    return apply("sqrt", x)


def sqrt_rn(x: Any) -> tensor:
    """The correctly rounded square root, for float32 and float64."""
    return apply("sqrt_rn", x)


def rsqrt(x: Any) -> tensor:
    """1 / sqrt(x), perhaps approximate, for float32 and float64."""
    return apply("rsqrt", x)


def div_rn(x: Any, y: Any) -> tensor:
    """The correctly rounded quotient, for float32 and float64."""
    return apply("div_rn", x, y)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """`x / y` of floats, correctly rounded with `ieee_rounding`. `approx` permits a less exact float32 quotient."""
    if ieee_rounding and approx:
        raise mistake("give ieee_rounding or approx, not both")
    element = common_type(x, y, dividing=True)
    if not element.is_float or (approx and element != F32):
        wanted = "float32 with `approx`" if approx else "floats"
        raise mistake(f"fdiv takes {wanted}, not {dtype.of(element)}", "Use `/`.")
    x, y = operands_in(element, x, y)
    return div_rn(x, y) if ieee_rounding else x / y


def operands_in(element: Element, *values: Any) -> list[tensor]:
    return [tensor(each) for each in operands(element, *values)]


def fma(x: Any, y: Any, z: Any) -> tensor:
    """`x * y + z`, rounded once."""
    element = reduce(promote, map(number_type, (x, y, z)))
    if element.is_float and element.bits < 32:
        return cast(apply("fma", *operands_in(F32, x, y, z)), dtype.of(element))
    return apply("fma", *operands_in(element, x, y, z))


def umulhi(x: Any, y: Any) -> tensor:
    """The high half of the product, with both operands read as unsigned."""
    element = promote(number_type(x), number_type(y))
    unsigned = integer_type(element.bits, signed=False) if element.is_integer else element
    return cast(apply("mulhi", *operands_in(unsigned, x, y)), dtype.of(element))


def _arithmetic(name: str, x: Any, y: Any, sanitize_overflow: bool) -> tensor:
    result = binary(name, x, y)
    if sanitize_overflow:
        check_overflow(name, x, y, result)
    return result


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x + y`. With `sanitize_overflow=False`, integers may wrap even under `debug=True`."""
    return _arithmetic("add", x, y, sanitize_overflow)


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x - y`. With `sanitize_overflow=False`, integers may wrap even under `debug=True`."""
    return _arithmetic("sub", x, y, sanitize_overflow)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x * y`. With `sanitize_overflow=False`, integers may wrap even under `debug=True`."""
    return _arithmetic("mul", x, y, sanitize_overflow)


def where(condition: Any, x: Any, y: Any) -> tensor:
    """`x` where the condition is true, and `y` elsewhere. Both are computed."""
    pointers = is_pointer(x) and is_pointer(y) and x.element == y.element
    element = x.element if pointers else common_type(x, y)
    shape = common_shape(condition, x, y)
    arms = [operand(arm, element, shape) for arm in (x, y)]
    return tensor(builder().select(convert(condition, I1, shape), *arms))


def _extremum(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    if not isinstance(propagate_nan, PropagateNan):
        raise mistake(f"propagate_nan cannot be {propagate_nan!r}", "Use tl.PropagateNan.NONE or tl.PropagateNan.ALL.")
    left, right = (F32 if each == BF16 else each for each in (number_type(x), number_type(y)))
    element = promote(left, right)
    shape = common_shape(x, y)
    propagate = element.is_float and propagate_nan is PropagateNan.ALL
    first = convert(x, element, shape)
    second = convert(y, element, shape)
    return tensor(builder().binary(name, first, second, propagate_nan=propagate))


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The larger of each pair. A NaN loses, unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extremum("max", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The smaller of each pair. A NaN loses, unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extremum("min", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """`x`, raised to at least `min` and then lowered to at most `max`."""
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)
