"""How each element type is held in LLVM, and every cast between them.

Pointers are i64. Floats under 32 bits are held as their bits and converted with integer code, since LLVM would call
library routines that a process need not have. They are reached by way of a float32 that is rounded to odd: its last bit
is set if any below it were lost. That puts it on the right side of every tie, so the two roundings amount to one.
"""

from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term
from tegula.ir.types import BF16, F8E4, F8E5, F16, F32, F64, I1, Element, Number, Scalar


class _Format(NamedTuple):
    mantissa: int
    bias: int
    greatest: int  # the code of the greatest finite value
    nan: int
    saturates: bool


_FORMATS = {
    F16: _Format(10, 15, 0x7BFF, 0x7E00, saturates=False),
    F8E5: _Format(2, 15, 0x7B, 0x7E, saturates=True),
    F8E4: _Format(3, 7, 0x7E, 0x7F, saturates=True),
}
_INFINITY = 0x7F800000


def kind_of(element: Element) -> str:
    return "float" if element == F32 else "double" if element == F64 else f"i{element.bits}"


def stored_kind(element: Element) -> str:
    return "i8" if element == I1 else kind_of(element)


def to_stored(term: Term) -> Term:
    return term.resize("i8", signed=False) if term.kind == "i1" else term


def from_stored(term: Term, element: Element) -> Term:
    return term.differs(0) if element == I1 else term


def constant(code: Function, number: Number, element: Element) -> Term:
    if element.is_float and element.bits < 32 and repr(number) != "0.0":
        return narrow(code.constant(number, "float"), element)
    return code.constant(number, kind_of(element))


def widen(term: Term, element: Element) -> Term:
    """A float under 32 bits as float32. Anything else stays as it is."""
    if not element.is_float or element.bits >= 32:
        return term
    if element == F16 and term.code.machine.converts_halves:
        return term.view("half").resize("float")
    if element == F8E5:
        return widen(term.resize("i16") << 8, F16)
    bits = term.resize("i32", signed=False)
    if element == BF16:
        return (bits << 16).view("float")
    assert isinstance(element, Scalar)
    mantissa, bias, greatest, _, _ = _FORMATS[element]
    sign_bit = element.bits - 1
    magnitude = bits & ((1 << sign_bit) - 1)
    moved = magnitude << (23 - mantissa)
    subnormal = magnitude.convert("sitofp", "float") * 2.0 ** (1 - bias - mantissa)
    is_subnormal = magnitude < (1 << mantissa)
    finite = is_subnormal.select(subnormal.bits, moved + ((127 - bias) << 23))
    unsigned = (magnitude > greatest).select(moved | _INFINITY, finite)
    sign = (bits >> sign_bit) << 31
    return (unsigned | sign).view("float")


def narrow_result(term: Term, element: Element) -> Term:
    """For the result of arithmetic on that element. A NaN then has no bits below a bfloat16's for rounding to carry."""
    return _drop_bits(term.bits, 16, "nearest").resize("i16") if element == BF16 else narrow(term, element)


def narrow(term: Term, element: Element, rounding: str = "nearest") -> Term:
    """A float32 or a float64 as a float that is no wider. Anything else stays as it is."""
    if not element.is_float or term.kind == kind_of(element):
        return term
    if term.kind == "double":
        single = term.resize("float")
        to_odd = rounding == "nearest" and element != F32
        if rounding == "zero" or to_odd:
            back = single.resize("double")
            truncated = single.bits - (abs(back) > abs(term)).resize("i32", signed=False)
            if to_odd:
                truncated |= back.differs(term).resize("i32", signed=False)
            single = truncated.view("float")
        return narrow(single, element, rounding)
    if element == F16 and rounding == "nearest" and term.code.machine.converts_halves:
        return term.resize("half").bits
    bits = term.bits
    is_nan = term.differs(term)
    if element == BF16:
        quiet_nan = ((bits >> 16) & 0x8000) | 0x7FC0
        return is_nan.select(quiet_nan, _drop_bits(bits, 16, rounding)).resize("i16")
    assert isinstance(element, Scalar)
    mantissa, bias, greatest, nan, saturates = _FORMATS[element]
    size = abs(term)
    normal = _drop_bits(size.bits - ((127 - bias) << 23), 23 - mantissa, rounding)
    if rounding == "nearest":
        # Adding a number whose last place is the least subnormal makes the hardware round.
        magic = size.like(2.0 ** (24 - bias - mantissa))
        subnormal = (size + magic).bits - magic.bits
    else:
        subnormal = (size * 2.0 ** (bias - 1 + mantissa)).convert("fptosi", "i32")
    magnitude = (size < 2.0 ** (1 - bias)).select(subnormal, normal)
    if saturates:
        magnitude = magnitude.at_most(greatest)
    else:
        finite = magnitude.at_most(greatest + (rounding == "nearest"))
        magnitude = size.bits.equals(_INFINITY).select(greatest + 1, finite)
    unsigned = is_nan.select(nan, magnitude)
    sign = (bits >> 31) << (element.bits - 1)
    return (unsigned | sign).resize(kind_of(element))


def _drop_bits(bits: Term, count: int, rounding: str) -> Term:
    if rounding == "nearest":
        under_half = (1 << (count - 1)) - 1
        bits = bits + under_half + ((bits >> count) & 1)  # a tie carries only into an odd number
    return bits >> count


def cast(term: Term, source: Scalar, target: Scalar, rounding: str = "nearest") -> Term:
    if source == target:
        return term
    term = widen(term, source)
    if target == I1:
        return term.differs(0)
    if source.is_integer and target.is_integer:
        return term.resize(kind_of(target), source.is_signed)
    if target.is_integer:
        return _truncate(term, target)
    if source.is_integer:
        return _from_integer(term, source, target)
    return term.resize("double") if target == F64 else narrow(term, target, rounding)


def _from_integer(term: Term, source: Scalar, target: Scalar) -> Term:
    kind = "double" if target == F64 else "float"
    # Of the narrow floats, only bfloat16 reaches the integers that float32 cannot hold.
    if target == BF16 and source.bits >= 32:
        kind = "double" if source.bits == 64 else "float"
        term = _to_odd(term, source, precision=53 if kind == "double" else 24)
    return narrow(term.convert("sitofp" if source.is_signed else "uitofp", kind), target)


def _to_odd(term: Term, source: Scalar, precision: int) -> Term:
    """Rounds an integer that is too long for a float of that precision, so that it converts exactly."""
    spare = (1 << (source.bits - precision)) - 1
    sticky = (term & spare) + spare  # carries into the lowest bit that is kept, if any below it is set
    odd = (term | sticky) & ~spare
    size = abs(term) if source.is_signed else term
    return size.compare("lt", 1 << precision, signed=False).select(term, odd)


def _truncate(term: Term, target: Scalar) -> Term:
    """LLVM's own saturating cast works one lane at a time."""
    low, high = target.limits
    inside = term.convert("fptosi" if target.is_signed else "fptoui", kind_of(target))
    clamped = (term >= float(high + 1)).select(high, (term <= float(low)).select(low, inside))
    return term.differs(term).select(0, clamped)
