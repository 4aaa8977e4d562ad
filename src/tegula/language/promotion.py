"""Which type a literal has, and in which type two operands meet. The rules are Triton's."""

import math

from tegula.ir.types import BF16, F16, F32, F64, I1, I32, I64, SCALARS, U32, U64, Number, Scalar
from tegula.language.context import mistake
from tegula.language.dtypes import dtype

_NORMAL_FLOAT32 = (2.0**-126, (2 - 2.0**-23) * 2.0**127)


def fits(number: Number, element: Scalar) -> bool:
    return element.is_float or element.limits[0] <= number <= element.limits[1]


def literal_type(number: Number) -> Scalar:
    if isinstance(number, bool):
        return I1
    if isinstance(number, float):
        ordinary = not math.isfinite(number) or number == 0 or _NORMAL_FLOAT32[0] <= abs(number) <= _NORMAL_FLOAT32[1]
        return F32 if ordinary else F64
    for element in (I32, U32, I64, U64):
        if fits(number, element):
            return element
    raise mistake(f"an integer of {number.bit_length()} bits does not fit in any type", "Write it as a float.")


def integer_type(bits: int, signed: bool) -> Scalar:
    return I1 if bits == 1 else SCALARS[f"{'i' if signed else 'u'}{bits}"]


def kind(element: Scalar) -> int:
    """Booleans come before integers, and those before floats."""
    return 2 if element.is_float else int(element.bits > 1)


def promote(left: Scalar, right: Scalar, dividing: bool = False) -> Scalar:
    if left.is_integer and right.is_integer:
        if dividing and left.is_signed != right.is_signed:
            operands = f"{dtype.of(left)} and {dtype.of(right)}"
            message = f"Cannot use `/`, `//` or `%` on {operands} because they have different signedness"
            raise mistake(message, "As only one of them has a sign, convert one with `.to`.")
        return max(left, right, key=lambda each: (each.bits, not each.is_signed))
    pair = (left, right)
    if F64 in pair:
        return F64
    if F32 in pair:
        return F32
    if F16 in pair or left == right == BF16:
        if dividing:
            return F32
        return F16 if F16 in pair else BF16
    if BF16 in pair:
        return F32
    if left.is_float and right.is_float:
        return left if left == right else F16
    raise mistake(f"cannot combine {dtype.of(left)} with {dtype.of(right)}", "Convert one of them with `.to`.")


def promote_weakly(element: Scalar, number: Number, dividing: bool = False) -> Scalar:
    """A Python number takes the tensor's type, unless it is of a higher kind."""
    literal = F32 if isinstance(number, int) and element.is_float else literal_type(number)
    result = promote(element, element if kind(literal) <= kind(element) else literal, dividing)
    if not fits(number, result):
        raise mistake(
            f"{number} does not fit in {dtype.of(result)}",
            "It is out of range. Convert the other operand to a wider type.",
        )
    return result
