"""The functions of the `math` op. Floats are computed in float64 and rounded, so float32 results are the best ones."""

import ctypes
import ctypes.util
import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from statistics import NormalDist

import numpy as np

from tegula.backends.interpreter.values import Array, bits_of, dtype_of
from tegula.ir.functions import SIGNATURES
from tegula.ir.types import F32, Scalar

Function = Callable[..., Array]


def _each(function: Function, dtype: object = np.float64) -> Function:
    """Applies a function of Python numbers to each element."""
    return lambda *tiles: np.array(np.frompyfunc(function, len(tiles), 1)(*tiles), dtype=object).astype(dtype)  # type: ignore[call-overload]


@cache
def _from_c(name: str, count: int = 1) -> Function:
    """C's own function, which NumPy lacks. Python's would raise where this gives an infinity or a NaN."""
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), name)
    function.argtypes = [ctypes.c_double] * count
    function.restype = ctypes.c_double
    return function


def _bessel_i(order: int, x: Array) -> Array:
    """The power series, whose terms all have one sign."""
    total = term = (x / 2) ** order
    for k in range(1, 30 + int(np.fmin(np.max(np.abs(x)), 720))):
        term = term * (x * x / (4 * k * (k + order)))
        total = total + term
    return total


def _erfcx(x: float) -> float:
    if x < 25:
        return float(np.exp(x * x)) * math.erfc(x)
    step = -0.5 / (x * x)
    return sum(math.prod(range(1, 2 * k, 2)) * step**k for k in range(8)) / (x * math.sqrt(math.pi))


def _normcdfinv(p: float) -> float:
    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _erfcinv(y: float) -> float:
    return 0.0 - _normcdfinv(y / 2) / math.sqrt(2)


def _erfinv(y: float) -> float:
    x = math.copysign(_erfcinv(1 - abs(y)), y)
    if 0 < abs(y) < 0.5:  # 1 - y has lost the low bits, which a Newton step brings back
        x -= (math.erf(x) - y) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return x


def _sinpi(x: Array) -> Array:
    whole = np.rint(x)
    return np.where(x - whole == 0, x * 0, np.sin(np.pi * (x - whole)) * (1 - 2 * np.mod(whole, 2)))


def _logb(x: Array) -> Array:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1.0, np.log2(np.abs(x)))


def _fma64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma32(a: Array, b: Array, c: Array) -> Array:
    """The product is exact. The sum is rounded to an odd last bit, after which rounding it again does no harm."""
    product = a * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact = np.isfinite(total) & (error != 0) & (bits_of(total) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


_IN_C = ("erf", "erfc", "j0", "j1", "lgamma", "tgamma", "y0", "y1", "remainder")
_FLOAT: dict[str, Function] = {
    "add_rn": np.add,
    "cospi": lambda x: _sinpi(0.5 - np.mod(np.abs(x), 2)) + 0.0,
    "cyl_bessel_i0": partial(_bessel_i, 0),
    "cyl_bessel_i1": partial(_bessel_i, 1),
    "div_rn": np.divide,
    "erfcinv": _each(_erfcinv),
    "erfcx": _each(_erfcx),
    "erfinv": _each(_erfinv),
    "exp10": lambda x: np.power(10.0, x),
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "fma": _each(_fma64),
    "logb": _logb,
    "mul_rn": np.multiply,
    "normcdf": _each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _each(_normcdfinv),
    "round": lambda x: np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": _sinpi,
    "sqrt_rn": np.sqrt,
}


def _of_integers(name: str, element: Scalar) -> Function:
    width = element.bits
    ones = (1 << element.bits) - 1
    functions: dict[str, Callable[..., int]] = {
        "brev": lambda x: int(f"{x & ones:0{width}b}"[::-1], 2),
        "clz": lambda x: width - (x & ones).bit_length(),
        "popc": lambda x: (x & ones).bit_count(),
        "mulhi": lambda x, y: x * y >> width,
    }
    if name == "mulhi" and width == 32:  # random numbers lean on this one
        wide = np.int64 if element.is_signed else np.uint64
        return lambda x, y: (x.astype(wide) * y.astype(wide) >> 32).astype(dtype_of(element))
    return _each(lambda *numbers: element.wrap(functions[name](*map(int, numbers))), dtype_of(element))


def function_named(name: str, element: Scalar) -> Function:
    """The function for tiles whose first holds `element`."""
    dtype = dtype_of(element)
    if name == "abs":
        magnitude = (1 << element.bits - 1) - 1
        return (lambda x: np.asarray(bits_of(x) & magnitude).view(dtype)) if element.is_float else np.abs
    if SIGNATURES[name].startswith("w"):
        return _of_integers(name, element)
    if name in ("ldexp", "nextafter"):
        return getattr(np, name)
    if name == "ilogb":  # CUDA's values for zero, infinity and NaN
        return lambda x: np.fmax(np.minimum(_logb(x.astype(np.float64)), 2**31 - 1), -(2**31)).astype(np.int32)
    if name in _IN_C:
        apply = _each(_from_c(name, SIGNATURES[name].index(":")))
    elif name == "fma" and element == F32:
        apply = _fma32
    else:
        name = name.removeprefix("precise_").removeprefix("fast_")
        apply = _FLOAT.get(name) or getattr(np, name)
    return lambda *tiles: apply(*(tile.astype(np.float64) for tile in tiles)).astype(dtype)
