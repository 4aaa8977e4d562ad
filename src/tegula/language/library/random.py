# mypy: ignore-errors
"""Counter-based random numbers: Philox 4x32 (Salmon and others, 2011), with the same streams as Triton.

A number depends only on its seed and offset, so it is the same on every back end and for every tile size.
"""

import tegula.language as tl
from tegula.language.source import library_function


@library_function
def philox_impl(c0, c1, c2, c3, k0, k1, n_rounds=10):
    """Scrambles four counter words under two key words. All are uint32, or all uint64."""
    tl.static_assert(c0.dtype == tl.uint32 or c0.dtype == tl.uint64, "Philox works on uint32 or uint64 words")
    wide: tl.constexpr = c0.dtype == tl.uint64
    first = tl.full((), 0xD2E7470EE14C6C93 if wide else 0xD2511F53, c0.dtype)
    second = tl.full((), 0xCA5A826395121157 if wide else 0xCD9E8D57, c0.dtype)
    for _ in tl.static_range(n_rounds):
        c0, c1, c2, c3 = tl.umulhi(second, c2) ^ c1 ^ k0, second * c2, tl.umulhi(first, c0) ^ c3 ^ k1, first * c0
        k0 += tl.full((), 0x9E3779B97F4A7C15 if wide else 0x9E3779B9, c0.dtype)
        k1 += tl.full((), 0xBB67AE8584CAA73B if wide else 0xBB67AE85, c0.dtype)
    return c0, c1, c2, c3


@library_function
def _as_word(value, word):
    return tl.cast(value, word, bitcast=True)


@library_function
def philox(seed, c0, c1, c2, c3, n_rounds=10):
    """Four random words for an integer seed and four counters of 32 or 64 bits."""
    tl.static_assert(tl.to_tensor(seed).dtype.is_int(), "the seed must be an integer")
    key = tl.cast(seed, tl.uint64)
    if tl.to_tensor(c0).dtype.primitive_bitwidth == 64:
        word = tl.uint64
        k0 = key
        k1 = tl.full((), 0, tl.uint64)
    else:
        word = tl.uint32
        k0 = key.to(tl.uint32)
        k1 = (key >> 32).to(tl.uint32)
    return philox_impl(_as_word(c0, word), _as_word(c1, word), _as_word(c2, word), _as_word(c3, word), k0, k1, n_rounds)


@library_function
def randint4x(seed, offset, n_rounds=10):
    """Four independent uint32 tiles in the shape of `offset`, for the cost of one."""
    offset = tl.to_tensor(offset)
    tl.static_assert(offset.dtype.is_int(), "the offsets must be integers")
    zero = tl.full(offset.shape, 0, tl.uint32)
    high = (offset >> 32).to(tl.uint32) if offset.dtype.primitive_bitwidth == 64 else zero
    return philox(seed, offset.to(tl.uint32), high, zero, zero, n_rounds)


@library_function
def randint(seed, offset, n_rounds=10):
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


@library_function
def uint_to_uniform_float(x):
    """Maps random 32-bit or 64-bit words to float32 in [0, 1)."""
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    tl.static_assert(x.dtype.is_int() and bits >= 32, "uint_to_uniform_float takes integers of 32 or 64 bits")
    signed = x.to(tl.int32 if bits == 32 else tl.int64, bitcast=True)
    # The scale is just under 2^(1 - bits), because the largest words round up to a power of two in float32.
    return tl.where(signed < 0, ~signed, signed) * (4.6566127342e-10 if bits == 32 else 1.0842020432385337e-19)


@library_function
def rand(seed, offset, n_rounds=10):
    """A float32 in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@library_function
def rand4x(seed, offsets, n_rounds=10):
    """Four independent tiles of float32 in [0, 1)."""
    a, b, c, d = randint4x(seed, offsets, n_rounds)
    return uint_to_uniform_float(a), uint_to_uniform_float(b), uint_to_uniform_float(c), uint_to_uniform_float(d)


@library_function
def pair_uniform_to_normal(u1, u2):
    """Two independent normal numbers from two uniform ones, by Box and Muller's transform."""
    radius = tl.sqrt(-2.0 * tl.log(tl.maximum(u1, 1.0e-7)))
    angle = 6.283185307179586 * u2
    return radius * tl.cos(angle), radius * tl.sin(angle)


@library_function
def randn4x(seed, offset, n_rounds=10):
    """Four independent tiles of standard normal float32."""
    a, b, c, d = rand4x(seed, offset, n_rounds)
    a, b = pair_uniform_to_normal(a, b)
    c, d = pair_uniform_to_normal(c, d)
    return a, b, c, d


@library_function
def randn(seed, offset, n_rounds=10):
    """A standard normal float32 for each offset."""
    a, b, _, _ = rand4x(seed, offset, n_rounds)
    return pair_uniform_to_normal(a, b)[0]
