"""The common transcendental functions as vector code, for float32 and float64, good to a few units in the last place.

Each reduces its argument to a short interval and sums a series there. The two widths differ only in how many terms
they take, and every coefficient is worked out here from its definition.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from numpy.polynomial import chebyshev

from tegula.backends.cpu.code import BITS, Term, Variable, joined
from tegula.backends.cpu.elements.special import by_lane

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687553")


class _Width(NamedTuple):
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    erf_terms: int
    erfc_terms: int
    erf_limit: float  # from here on, erf rounds to 1


_WIDTHS = {"float": _Width(23, 127, 7, 4, 5, 10, 8, 4.0), "double": _Width(52, 1023, 13, 10, 8, 18, 24, 6.0)}


def _series(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to the number. All but the last are short, so that their small multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        scale = Fraction(2) ** (bits - math.frexp(number)[1])
        pieces.append(round(number * scale) / scale)
        number -= pieces[-1]
    return [*map(float, pieces), float(number)]


def _nearest(x: Term, factor: float) -> tuple[Term, Term]:
    """The whole number nearest to x * factor, as a float and as an integer."""
    magic = x.like(1.5 * 2.0 ** _WIDTHS[x.kind].mantissa)
    shifted = x.fma(factor, magic)
    return shifted - magic, shifted.bits - magic.bits


def _power_of_two(exponent: Term, kind: str) -> Term:
    width = _WIDTHS[kind]
    return ((exponent + width.bias) << width.mantissa).view(kind)


def _scaled(x: Term, whole: Term, exponent: Term) -> Term:
    """x 2^n, given n as a float and as an integer. 2^n alone may be out of range where the result is not."""
    code = x.code
    lanes = 512 // BITS[x.kind]
    if "avx512f" not in code.machine.flags or x.lanes < lanes:
        half = exponent.apply("ashr", 1)
        return x * _power_of_two(half, x.kind) * _power_of_two(exponent - half, x.kind)
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.kind == 'float' else 'pd'}.512"
    every_lane = code.constant(-1, f"i{lanes}")
    usual_rounding = code.constant(4, "i32")
    pairs = zip(x.split(lanes), whole.split(lanes), strict=True)
    return joined([code.call(name, [a, b, a, every_lane, usual_rounding], x.kind, lanes) for a, b in pairs])


def _reduce_exponent(x: Term) -> tuple[Term, Term, Term]:
    """n, as a float and as an integer, and r with x = n ln 2 + r."""
    whole, exponent = _nearest(x, 1 / math.log(2))
    for piece in _pieces(_LN2, _WIDTHS[x.kind].mantissa - 11, 2):
        x = whole.fma(-piece, x)
    return whole, exponent, x


def _exp_series(x: Term, first: int = 0, scale: float = 1.0) -> Term:
    return _series(x, [scale**n / math.factorial(n) for n in range(first, _WIDTHS[x.kind].exp_terms + 1)])


def _exponential(x: Term, base_two: bool) -> Term:
    width = _WIDTHS[x.kind]
    unit = 1.0 if base_two else math.log(2)
    # Lanes that would underflow compute on 0. Masked lanes often hold -inf, and an underflow takes a hundred cycles.
    vanishes = x < -(width.bias + width.mantissa + 0.01) * unit
    x = vanishes.select(0.0, x).at_most((width.bias + 2) * unit)
    if base_two:
        whole, exponent = _nearest(x, 1.0)
        fraction = _exp_series(x - whole, scale=math.log(2))
    else:
        whole, exponent, rest = _reduce_exponent(x)
        fraction = _exp_series(rest)
    return vanishes.select(0.0, _scaled(fraction, whole, exponent))


def _moderate_expm1(x: Term) -> Term:
    _, exponent, rest = _reduce_exponent(x)
    scale = _power_of_two(exponent, x.kind)
    return (rest * rest).fma(_exp_series(rest, first=2), rest).fma(scale, scale - 1.0)


def _expm1(x: Term) -> Term:
    moderate = _moderate_expm1(x.at_least(-40.0).at_most(40.0)).intrinsic("copysign", x)
    return (x > 40.0).select(_exponential(x, base_two=False), moderate)


def _tanh(x: Term) -> Term:
    grown = _moderate_expm1(abs(x).at_most(20.0) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def _logarithm(x: Term, of_two: float, of_e: float) -> Term:
    """In the base where 2 and e have the logarithms given."""
    width = _WIDTHS[x.kind]
    tiny = x < 2.0 ** (1 - width.bias)
    bits = tiny.select(x * 2.0**width.mantissa, x).bits
    exponent = (bits - x.like(math.sqrt(0.5)).bits).apply("ashr", width.mantissa)
    excess = (bits - (exponent << width.mantissa)).view(x.kind) - 1.0
    whole = tiny.select(exponent - width.mantissa, exponent).resize("i32").convert("sitofp", x.kind)
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2 s = f - s f.
    ratio = excess / (excess + 2.0)
    square = ratio * ratio
    tail = square * _series(square, [2 / (2 * n + 3) for n in range(width.log_terms)])
    result = whole.fma(of_two, ratio.fma(tail - excess, excess) * of_e)
    return (x > 0.0).select((x < math.inf).select(result, x), x.equals(0.0).select(x.like(-math.inf), math.nan))


def _log(x: Term) -> Term:
    return _logarithm(x, math.log(2), 1.0)


def _log1p(x: Term) -> Term:
    total = x + 1.0
    lost = ((total > 0.0) & (total < math.inf)).select((x - (total - 1.0)) / total, 0.0)
    return total.equals(1.0).select(x, _log(total) + lost)


def _quarter_turns(x: Term) -> tuple[Term, Term]:
    """The nearest whole number of them, and the angle that is left. Each piece's product must be exact."""
    if x.kind == "float" and x.code.machine.fuses:
        rest = x
        pieces = _pieces(_HALF_PI, 24, 3)
    else:
        rest = x.resize("double")
        pieces = _pieces(_HALF_PI, 33, 2 if x.kind == "float" else 3)
    whole, quarters = _nearest(rest, 2 / math.pi)
    for piece in pieces:
        rest = whole.fma(-piece, rest)
    return quarters.resize(x.bits.kind), rest.resize(x.kind)


def _sine(x: Term, name: str) -> Term:
    """The sine or the cosine. The C library takes a huge argument."""
    orders = range(1, _WIDTHS[x.kind].sine_terms + 1)
    quarters, rest = _quarter_turns(x)
    if name == "cos":
        quarters += 1
    square = rest * rest
    odd = [(-1) ** n / math.factorial(2 * n + 1) for n in orders]
    even = [(-1) ** n / math.factorial(2 * n) for n in orders]
    sine = (rest * square).fma(_series(square, odd), rest)
    cosine = square.fma(_series(square, even), 1.0)
    size = (quarters & 1).equals(0).select(sine, cosine)
    signed = (quarters & 2).equals(0).select(size, -size)
    result = Variable(x.equals(0.0).select(x, signed) if name == "sin" else signed)
    huge = abs(x) > 1e6
    with x.code.when(huge.any()):
        result.set(huge.select(by_lane(name, [x]), result.get()))
    return result.get()


@cache
def _erfc_fit(width: _Width) -> tuple[float, float, list[float]]:
    """a, b and the polynomial in a / x + b that gives erfc(x) exp(x²) from x = 1 to the limit."""
    scale = 2 / (1 - 1 / width.erf_limit)
    shift = 1 - scale
    points = chebyshev.chebpts1(256)
    samples = [math.erfc(x) * math.exp(x * x) for x in scale / (points - shift)]
    return scale, shift, chebyshev.cheb2poly(chebyshev.chebfit(points, samples, width.erfc_terms - 1)).tolist()


def _erf(x: Term) -> Term:
    width = _WIDTHS[x.kind]
    size = abs(x).at_most(width.erf_limit)
    square = size * size
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(width.erf_terms + 1)]
    near = size.fma(_series(square, [taylor[0] - 1, *taylor[1:]]), size)
    scale, shift, fit = _erfc_fit(width)
    _, exponent, rest = _reduce_exponent(-square)
    decay = _exp_series(rest) * _power_of_two(exponent, x.kind)
    far = (-decay).fma(_series(scale / size.at_least(1.0) + shift, fit), 1.0)
    return (size < 1.0).select(near, far).intrinsic("copysign", x)


def fmod(x: Term, y: Term) -> Term:
    """Exact. For float32 with a moderate quotient, float64 rounds nothing that matters."""
    if x.kind == "double":
        return by_lane("fmod", [x, y])
    dividend = x.resize("double")
    divisor = y.resize("double")
    quotient = (dividend / divisor).intrinsic("trunc")
    result = Variable((dividend - quotient * divisor).resize("float").intrinsic("copysign", x))
    with x.code.when(~((abs(quotient) < 2.0**24) & (abs(y) < math.inf)).all()):
        result.set(by_lane("fmod", [x, y]))
    return result.get()


FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "exp": lambda x: _exponential(x, base_two=False),
    "exp2": lambda x: _exponential(x, base_two=True),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _logarithm(x, 1.0, 1 / math.log(2)),
    "log10": lambda x: _logarithm(x, math.log10(2), math.log10(math.e)),
    "log1p": _log1p,
    "tanh": _tanh,
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "erf": _erf,
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
}
