"""The part of `tl` that is written in the language itself. It works on tiles of any size, on every back end."""

from tegula.language.library.elementary import cdiv, interleave, sigmoid, swizzle2d, zeros_like
from tegula.language.library.exchanges import atomic_poll
from tegula.language.library.microscaling import dot_scaled
from tegula.language.library.ordering import bitonic_merge, flip, sort, topk
from tegula.language.library.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from tegula.language.library.reductions import (
    argmax,
    argmin,
    cumprod,
    cumsum,
    histogram,
    max,
    min,
    reduce_or,
    softmax,
    sum,
    xor_sum,
)

__all__ = [
    "argmax", "argmin", "atomic_poll", "bitonic_merge", "cdiv", "cumprod", "cumsum", "dot_scaled", "flip", "histogram",
    "interleave", "max", "min", "pair_uniform_to_normal", "philox", "philox_impl", "rand", "rand4x", "randint",
    "randint4x", "randn", "randn4x", "reduce_or", "sigmoid", "softmax", "sort", "sum", "swizzle2d", "topk",
    "uint_to_uniform_float", "xor_sum", "zeros_like",
]  # fmt: skip
