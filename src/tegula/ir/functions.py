"""The functions that the `math` op applies to each element, with C's names and meanings.

A signature has a letter for each operand, then the result: `f` is float32 or float64 throughout, `n` any one integer
or float type, `w` any one integer type of 32 or 64 bits, and `i` int32.

In float32, `exp`, `exp2`, `sqrt` and `rsqrt` may be the hardware's approximations, as may the `div` op.
Their `precise_` twins and the rest are good to a few units in the last place; `_rn` ones round correctly.
"""

_BY_SIGNATURE = {
    "n:n": "abs",
    "f:f": "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv "
    "erfcx erfinv exp exp10 exp2 expm1 floor j0 j1 lgamma log log10 log1p log2 logb normcdf normcdfinv "
    "precise_exp precise_exp2 precise_rsqrt rint round rsqrt sin sinh sinpi sqrt sqrt_rn tan tanh tgamma trunc y0 y1 "
    "fast_cos fast_log2 fast_sin fast_tanh",
    "ff:f": "add_rn atan2 copysign div_rn fdim hypot mul_rn nextafter pow remainder",
    "fff:f": "fma",
    "fi:f": "ldexp",
    "f:i": "ilogb",
    "w:w": "brev clz popc",
    "ww:w": "mulhi",
}
SIGNATURES = {name: signature for signature, names in _BY_SIGNATURE.items() for name in names.split()}
