# mypy: ignore-errors
"""The functions of CUDA's math library, on every back end.

Operands are broadcast. They are computed in float64 if any has that type, and otherwise in float32. Names with `fast_`
may use the hardware's approximations. A suffix is a rounding: to nearest (`_rn`), to zero, down or up.
"""

import tegula.language as tl
from tegula.language import dtypes
from tegula.language.source import SourceFunction, library_function

_INFINITY = float("inf")


@library_function
def _real(x, other=0):
    """`x` in the type that it and `other` are computed in."""
    mine = tl.to_tensor(x).dtype
    theirs = tl.to_tensor(other).dtype
    tl.static_assert(mine.is_floating() or theirs.is_floating(), "this function takes floats. Convert with .to()")
    dtype: tl.constexpr = tl.float64 if mine.is_fp64() or theirs.is_fp64() else tl.float32
    return x.to(dtype) if isinstance(x, tl.tensor) else tl.full((), x, dtype)  # a cast would round 0.1 to float32 first


def _define(name, fn):
    fn.__name__ = fn.__qualname__ = name
    fn.__doc__ = f"`{name}` of CUDA's math library, for each element."
    globals()[name] = library_function(fn)


# Functions that are one `math` op


def _unary(function):
    def apply(x):
        return tl.math.apply(function, _real(x))

    return apply


def _binary(function):
    def apply(x, y):
        return tl.math.apply(function, _real(x, y), _real(y, x))

    return apply


_UNARY = (
    "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv erfcx "
    "erfinv exp10 expm1 floor ilogb j0 j1 lgamma log log10 log1p log2 logb normcdf normcdfinv rint round sin sinh "
    "sinpi sqrt_rn tan tanh tgamma trunc y0 y1 nearbyint=rint sqrt=sqrt_rn exp=precise_exp exp2=precise_exp2 "
    "rsqrt=precise_rsqrt rsqrt_rn=precise_rsqrt fast_expf=exp fast_cosf=fast_cos fast_sinf=fast_sin "
    "fast_log2f=fast_log2 fast_tanhf=fast_tanh"
)
_BINARY = "add_rn atan2 copysign div_rn fdim hypot mul_rn nextafter pow remainder"
for _make, _entries in ((_unary, _UNARY), (_binary, _BINARY)):
    for _entry in _entries.split():
        _define(_entry.partition("=")[0], _make(_entry.rpartition("=")[2]))


# Functions made of those


@library_function
def abs(x):
    """The absolute value."""
    return tl.abs(x)


@library_function
def fma(x, y, z):
    """`x * y + z`, rounded once."""
    first = _real(_real(x, y), z)
    return tl.fma(first, _real(y, first), _real(z, first))


@library_function
def ldexp(x, exponent):
    """`x` times 2 to the power `exponent`."""
    return tl.math.apply("ldexp", _real(x), tl.cast(exponent, tl.int32))


fma_rn = fma
scalbn = ldexp


@library_function
def fmod(x, y):
    """The remainder of `x / y`, with the sign of `x`."""
    return _real(x, y) % _real(y, x)


@library_function
def sub_rn(x, y):
    """`x - y`, never fused with a product."""
    return tl.math.apply("add_rn", _real(x, y), _real(y, x) * -1.0)


@library_function
def rcp_rn(x):
    """The correctly rounded `1 / x`."""
    return tl.math.apply("div_rn", _real(1.0, x), _real(x))


@library_function
def rcbrt(x):
    """1 over the cube root."""
    return rcp_rn(tl.math.apply("cbrt", _real(x)))


@library_function
def rhypot(x, y):
    """`1 / sqrt(x * x + y * y)`."""
    return rcp_rn(_length(x, y))


@library_function
def _length(x, y):
    return tl.math.apply("hypot", _real(x, y), _real(y, x))


@library_function
def norm3d(x, y, z):
    """The length of a vector, without overflow on the way."""
    return _length(_length(_real(_real(x, y), z), y), z)


@library_function
def norm4d(x, y, z, w):
    """The length of a vector, without overflow on the way."""
    return _length(norm3d(_real(x, w), y, z), w)


@library_function
def rnorm3d(x, y, z):
    """1 over the length of a vector."""
    return rcp_rn(norm3d(x, y, z))


@library_function
def rnorm4d(x, y, z, w):
    """1 over the length of a vector."""
    return rcp_rn(norm4d(x, y, z, w))


@library_function
def saturatef(x):
    """`x` clamped to the range from 0 to 1."""
    return tl.minimum(tl.maximum(_real(x), 0.0), 1.0)


@library_function
def _directed_quotient(x, y, direction):
    """Rounds to nearest, and steps once towards `direction` if the exact remainder shows that it went the other way."""
    x = _real(x, y)
    y = _real(y, x)
    quotient = tl.math.apply("div_rn", x, y)
    shortfall = tl.fma(quotient * -1.0, y, x) * tl.where(y < 0, -1.0, 1.0)
    step = tl.where(quotient < direction, shortfall > 0, shortfall < 0)
    return tl.where(step, tl.math.apply("nextafter", quotient, _real(direction, quotient)), quotient)


@library_function
def div_rz(x, y):
    """`x / y`, rounded towards zero."""
    return _directed_quotient(x, y, 0.0)


@library_function
def div_rd(x, y):
    """`x / y`, rounded down."""
    return _directed_quotient(x, y, -_INFINITY)


@library_function
def div_ru(x, y):
    """`x / y`, rounded up."""
    return _directed_quotient(x, y, _INFINITY)


@library_function
def fast_dividef(x, y):
    """An approximate `x / y`."""
    return _real(x, y) / _real(y, x)


@library_function
def fast_logf(x):
    """An approximate natural logarithm."""
    return tl.math.apply("fast_log2", _real(x)) * 0.6931471805599453


@library_function
def fast_log10f(x):
    """An approximate logarithm to base 10."""
    return tl.math.apply("fast_log2", _real(x)) * 0.3010299956639812


@library_function
def fast_exp10f(x):
    """An approximate 10 to the power `x`."""
    return tl.exp2(_real(x) * 3.321928094887362)


@library_function
def fast_powf(x, y):
    """An approximate `x` to the power `y`."""
    return tl.exp2(_real(y, x) * tl.math.apply("fast_log2", _real(x, y)))


@library_function
def fast_tanf(x):
    """An approximate tangent."""
    return tl.math.apply("fast_sin", _real(x)) / tl.math.apply("fast_cos", _real(x))


# Classifying


@library_function
def isnan(x):
    """Whether `x` is NaN."""
    return _real(x) != _real(x)


@library_function
def isinf(x):
    """Whether `x` is an infinity."""
    return tl.abs(_real(x)) == _INFINITY


@library_function
def finitef(x):
    """Whether `x` is neither an infinity nor NaN."""
    return tl.abs(_real(x)) < _INFINITY


isfinited = finitef


@library_function
def signbit(x):
    """The sign bit, as int32."""
    x = _real(x)
    return (x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True) < 0).to(tl.int32)


# Converting


def _rounded(function, dtype):
    def convert(x):
        return tl.math.apply(function, _real(x)).to(dtype)

    return convert


def _cast(dtype, bitcast=False):
    def convert(x):
        return tl.cast(x, dtype, bitcast=bitcast)

    return convert


_INTEGERS = {"int": dtypes.int32, "uint": dtypes.uint32, "ll": dtypes.int64, "ull": dtypes.uint64}
for _float, _float_type in {"float": dtypes.float32, "double": dtypes.float64}.items():
    for _integer, _integer_type in _INTEGERS.items():
        _define(f"{_integer}2{_float}_rn", _cast(_float_type))
        for _suffix, _function in {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}.items():
            _define(f"{_float}2{_integer}_{_suffix}", _rounded(_function, _integer_type))
_define("double2float_rn", _cast(dtypes.float32))
_define("llrint", _rounded("rint", dtypes.int64))
_define("llround", _rounded("round", dtypes.int64))
_define("int_as_float", _cast(dtypes.float32, bitcast=True))
_define("uint_as_float", _cast(dtypes.float32, bitcast=True))
_define("longlong_as_double", _cast(dtypes.float64, bitcast=True))
_define("float_as_int", _cast(dtypes.int32, bitcast=True))
_define("float_as_uint", _cast(dtypes.uint32, bitcast=True))
_define("double_as_longlong", _cast(dtypes.int64, bitcast=True))


@library_function
def double2loint(x):
    """The low 32 bits of a float64."""
    return tl.cast(x, tl.int64, bitcast=True).to(tl.int32)


@library_function
def double2hiint(x):
    """The high 32 bits of a float64."""
    return (tl.cast(x, tl.int64, bitcast=True) >> 32).to(tl.int32)


@library_function
def _joined(high, low):
    return tl.cast(high, tl.uint32).to(tl.uint64) << 32 | tl.cast(low, tl.uint32).to(tl.uint64)


@library_function
def hiloint2double(high, low):
    """The float64 with these halves."""
    return _joined(high, low).to(tl.float64, bitcast=True)


# Bits of integers of 32 and 64 bits


@library_function
def byte_perm(x, y, selectors):
    """Four of the eight bytes of `x` and `y`, each chosen by the low three bits of a hexadecimal digit."""
    both = _joined(y, x)
    result = 0
    for place in tl.static_range(4):
        chosen = (tl.cast(selectors, tl.uint64) >> 4 * place) & 7
        byte = (both >> 8 * chosen) & 0xFF
        result |= byte.to(tl.int32) << 8 * place
    return result


@library_function
def mul24(x, y):
    """The low 32 bits of the product of the low 24 bits of each."""
    return (tl.to_tensor(x) << 8 >> 8) * (tl.to_tensor(y) << 8 >> 8)


@library_function
def sad(x, y, z):
    """`abs(x - y) + z`."""
    difference = tl.maximum(x, y) - tl.minimum(x, y)
    return difference + tl.cast(z, difference.dtype)


@library_function
def brev(x):
    """The bits in reverse order."""
    return tl.math.apply("brev", x)


@library_function
def clz(x):
    """The number of leading zero bits."""
    return tl.math.apply("clz", x).to(tl.int32)


@library_function
def popc(x):
    """The number of bits that are set."""
    return tl.math.apply("popc", x).to(tl.int32)


@library_function
def ffs(x):
    """The position of the lowest set bit, counted from 1, or 0 if there is none."""
    return tl.where(x == 0, 0, popc(x ^ (x - 1)))


@library_function
def mulhi(x, y):
    """The high half of the product."""
    return tl.math.apply("mulhi", x, y)


@library_function
def hadd(x, y):
    """The mean rounded down, without overflow."""
    return (x & y) + ((x ^ y) >> 1)


@library_function
def rhadd(x, y):
    """The mean rounded up, without overflow."""
    return (x | y) - ((x ^ y) >> 1)


__all__ = [name for name, value in globals().items() if isinstance(value, SourceFunction) and name[0] != "_"]
