"""libdevice's names, types and composed functions. The kernel suite checks each `math` op's accuracy."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tegula
import tegula.language as tl
from tegula.language.extra import libdevice


@tegula.jit
def apply_each(x, y, out, N: tl.constexpr, UNARY: tl.constexpr, BINARY: tl.constexpr):
    index = tl.arange(0, N)
    for each in tl.static_range(len(UNARY)):
        tl.store(out + each * N + index, UNARY[each](tl.load(x + index)))
    for each in tl.static_range(len(BINARY)):
        tl.store(out + (len(UNARY) + each) * N + index, BINARY[each](tl.load(x + index), tl.load(y + index)))


def results(x, y, unary, binary, dtype=np.float64):
    """Each named function's values."""
    out = np.zeros((len(unary) + len(binary), len(x)), dtype)
    apply_each[(1,)](x, y, out, len(x), *(tuple(getattr(libdevice, n) for n in names) for names in (unary, binary)))
    return dict(zip([*unary, *binary], out, strict=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_real_functions(quick_backend, dtype, tolerance):
    unary = {
        "tanh": np.tanh, "exp": np.exp, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "nearbyint": np.rint,
        "fast_expf": np.exp, "fast_logf": np.log, "fast_log10f": np.log10, "fast_exp10f": lambda x: 10**x,
        "fast_tanf": np.tan, "rcp_rn": np.reciprocal, "rcbrt": lambda x: 1 / np.cbrt(x), "abs": np.abs,
        "saturatef": lambda x: x.clip(0, 1), "ilogb": lambda x: np.frexp(x)[1] - 1,
    }  # fmt: skip
    binary = {
        "pow": np.power, "fast_powf": np.power, "atan2": np.arctan2, "fmod": np.fmod, "sub_rn": np.subtract,
        "fast_dividef": np.divide, "rhypot": lambda x, y: 1 / np.hypot(x, y),
    }  # fmt: skip
    x, y = np.array([0.3, 0.75, 2.5, 3.9], dtype), np.array([-1.25, 0.5, 2, -3], dtype)
    for name, values in results(x, y, unary, binary).items():
        assert_allclose(values, unary[name](x) if name in unary else binary[name](x, y), rtol=tolerance, err_msg=name)


def test_classifying_and_converting(backend):
    x = np.array([-0.0, 2.5, -3.5, np.inf, -np.inf, np.nan], np.float32)
    names = ["isnan", "isinf", "finitef", "signbit", "float_as_int", "llrint", "llround", "float2int_rd"]
    found = results(x, x, names, [], np.int64)
    for name, wanted in zip(
        names, [np.isnan(x), np.isinf(x), np.isfinite(x), np.signbit(x), x.view(np.int32)], strict=False
    ):
        assert_array_equal(found[name], wanted, err_msg=name)
    assert_array_equal([found[name][:3] for name in names[5:]], [[0, 2, -4], [0, 3, -4], [0, 2, -4]])


def test_bits(backend):
    x, y = np.array([0, 12, -8, 2**31 - 1], np.int32), np.array([-1, 3, 5, 2**31 - 1], np.int32)
    found = results(x, y, ["clz", "popc", "ffs", "brev"], ["mulhi", "hadd", "rhadd"], np.int64)
    total, product = x.astype(np.int64) + y, x.astype(np.int64) * y
    wanted = [[32, 28, 0, 1], [0, 2, 29, 31], [0, 3, 4, 1], [0, 3 << 28, 2**29 - 1, -2]]
    assert_array_equal(list(found.values()), [*wanted, product >> 32, total >> 1, total + 1 >> 1])


def test_bytes_halves_and_lengths(backend):
    @tegula.jit
    def kernel(words, doubles):
        x = tl.load(words)
        y = tl.load(words + 1)
        double = tl.load(doubles)
        high = libdevice.double2hiint(double)
        low = libdevice.double2loint(double)
        integers = libdevice.byte_perm(x, y, 0x7F14), libdevice.mul24(x, -2), libdevice.sad(x, y, 5), high, low
        lengths = libdevice.norm3d(double * 0 + 1, 2, 2), libdevice.rnorm4d(1.0, 1.0, 1.0, double * 0 + 1)
        for place, value in enumerate(integers):
            tl.store(words + place, value)
        for place, value in enumerate((libdevice.hiloint2double(high, low), *lengths)):
            tl.store(doubles + place, value)

    words = np.array([0x04030201, 0x88070605, 0, 0, 0], np.uint32).view(np.int32)
    doubles = np.full(3, -0.1)
    kernel[(1,)](words, doubles)
    distance = 0x04030201 - (0x88070605 - 2**32) + 5
    assert words.view(np.uint32).tolist() == [0x88880205, 2**32 - 2 * 0x030201, distance, 0xBFB99999, 0x9999999A]
    assert doubles[0] == -0.1
    assert_allclose(doubles[1:], [3, 0.5], rtol=1e-15)


def test_directed_division_brackets_the_exact_quotient(backend):
    x, y = np.random.default_rng(0).integers(1, 40, (2, 64)).astype(np.float32) * np.float32(
        [[1, -1] * 32, [1, 1, -1, -1] * 16]
    )
    down, up, towards_zero = results(x, y, [], ["div_rd", "div_ru", "div_rz"], np.float32).values()
    for a, b, low, high in zip(x.tolist(), y.tolist(), down, up, strict=True):
        exact = Fraction(a) / Fraction(b)
        assert float(low) == exact == float(high) or (
            float(low) < exact < float(high) and np.nextafter(low, high) == high
        )
    assert_array_equal(towards_zero, np.where(up > 0, down, up))


def test_operands_are_broadcast_and_widened(host_backend):
    @tegula.jit
    def kernel(halves, doubles):
        half, double = tl.load(halves + tl.arange(0, 3)), tl.load(doubles)
        tl.static_assert(libdevice.tanh(half).dtype == tl.float32 and libdevice.isnan(half).dtype == tl.int1)
        tl.extra.cuda.gdc_wait()
        total = tl.extra.cuda.libdevice.fma(libdevice.pow(half, 2), libdevice.ldexp(half, 3), double)
        tl.store(doubles + tl.arange(0, 3), total + libdevice.pow(2, half))
        tl.extra.cuda.gdc_launch_dependents()

    doubles = np.full(3, 2.0**-40)
    kernel[(1,)](np.array([1, -2, 3], np.float16), doubles)
    assert_array_equal(doubles, np.array([10, -63.75, 224]) + 2.0**-40)


def test_a_literal_beside_float64_keeps_all_its_digits(host_backend):
    @tegula.jit
    def kernel(x):
        one = tl.load(x)
        for place, value in enumerate(
            (libdevice.pow(0.1, one), libdevice.fmod(one, 0.3), libdevice.fma(one, 0.1, 0.7))
        ):
            tl.store(x + place, value)

    kernel[(1,)](x := np.ones(3))
    assert x.tolist() == [0.1, 1 % 0.3, 0.1 + 0.7]


def test_integers_are_refused():
    with pytest.raises(tegula.CompilationError, match="takes floats"):
        results(np.arange(3), np.arange(3), ["tanh"], [])
