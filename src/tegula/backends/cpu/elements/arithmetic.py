"""The elementwise ops, on scalars and vectors alike. None of them traps or gives LLVM an undefined value."""

from collections.abc import Sequence

from tegula.backends.cpu.code import BITS, Term
from tegula.backends.cpu.elements import special, vector_math
from tegula.backends.cpu.elements.conversions import cast, kind_of, narrow, narrow_result, widen
from tegula.ir.nodes import Op
from tegula.ir.types import Scalar

_INTRINSICS = {name: name for name in ("ceil", "floor", "trunc", "rint", "round", "copysign", "fma", "sqrt")} | {
    "sqrt_rn": "sqrt",
    "brev": "bitreverse",
    "popc": "ctpop",
}
_ROUNDED = {"add_rn": "fadd", "mul_rn": "fmul", "div_rn": "fdiv"}


def elementwise(op: Op, terms: Sequence[Term], fuse: bool) -> Term:
    """`fuse` lets a product and a sum share one rounding."""
    first = terms[0]
    element = op.operands[0].scalar
    match op.name:
        case "trips":
            return first
        case "select":
            return first.select(terms[1], terms[2])
        case "cast":
            return cast(first, element, op.result.scalar, op["rounding"])
        case "bitcast":
            return first.view(kind_of(op.result.element))
        case "offset":
            return first + terms[1].resize("i64", op.operands[1].element.is_signed) * element.size
        case "compare":
            return widen(first, element).compare(op["predicate"], widen(terms[1], element), element.is_signed)
        case "math":
            return _function(op["function"], terms, element)
    if element.is_float:
        result = _real(op, widen(first, element), widen(terms[1], element), fuse)
        return narrow_result(result, element) if op.name in ("add", "sub", "mul") else narrow(result, element)
    return integer_arithmetic(op.name, first, terms[1], element.is_signed)


def _real(op: Op, left: Term, right: Term, fuse: bool) -> Term:
    if op.name in ("min", "max"):
        return _extreme(op.name, left, right, op["propagate_nan"])
    if op.name == "rem":
        return vector_math.fmod(left, right)
    return left.apply(f"f{op.name} contract" if fuse else f"f{op.name}", right)


def _extreme(name: str, left: Term, right: Term, propagate_nan: bool) -> Term:
    if propagate_nan:
        chosen = right.differs(right).select(right, left.at_most(right) if name == "min" else left.at_least(right))
    else:
        chosen = left.intrinsic(f"{name}num", right)
    # Of the two zeros LLVM gives either, where a GPU takes -0.0 for the lesser.
    tied = left.bits | right.bits if name == "min" else left.bits & right.bits
    return left.equals(right).select(tied.view(left.kind), chosen)


def integer_arithmetic(name: str, left: Term, right: Term, signed: bool) -> Term:
    width = BITS[left.kind]
    if name in ("min", "max"):
        return left.intrinsic(f"s{name}" if signed else f"u{name}", right)
    if name in ("shl", "shr"):
        inside = right.compare("le", width - 1, signed=False)
        if name == "shr" and signed:
            return left.apply("ashr", inside.select(right, width - 1))
        return inside.select(left << right if name == "shl" else left >> right, 0)
    if name in ("div", "rem"):
        quotient = _divide(left, right, signed)
        return quotient if name == "div" else left - quotient * right
    return left.apply(name, right)


def _divide(left: Term, right: Term, signed: bool) -> Term:
    letter = "s" if signed else "u"
    if right.number is not None and right.number > 0:
        return left.apply(f"{letter}div", right)
    # The hardware traps on a divisor of 0, and on the least integer divided by -1.
    negates = right.equals(-1) & signed
    divisor = (right.equals(0) | negates).select(1, right)
    if max(left.lanes, right.lanes) > 1 and left.kind != "i64":
        # No machine divides vectors of integers, but a float64 quotient truncates to the exact one.
        ratio = left.convert(f"{letter}itofp", "double") / divisor.convert(f"{letter}itofp", "double")
        quotient = ratio.convert(f"fpto{letter}i", left.kind)
    else:
        quotient = left.apply(f"{letter}div", divisor)
    return negates.select(-left, quotient)


def _function(name: str, terms: Sequence[Term], element: Scalar) -> Term:
    first, *rest = terms
    name = name.removeprefix("precise_").removeprefix("fast_")
    if name in _INTRINSICS:
        return first.intrinsic(_INTRINSICS[name], *rest)
    if name in _ROUNDED:
        return first.apply(_ROUNDED[name], *rest)
    if name in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[name](first)
    if name == "abs":
        if element.is_float and element.bits < 32:
            return first & ((1 << (element.bits - 1)) - 1)
        return first if element.kind == "unsigned" else abs(first)
    if name == "clz":
        return first.intrinsic("ctlz", flags=[first.code.constant(0, "i1")])
    if name == "mulhi":
        left, right = (term.resize(f"i{2 * element.bits}", element.is_signed) for term in terms)
        return ((left * right) >> element.bits).resize(first.kind)
    return special.by_lane(name, terms)
