import math

import numpy as np
import pytest

from tegula.backends.cpu import lower
from tegula.backends.cpu.elements.vector_math import FUNCTIONS
from tegula.backends.interpreter.functions import function_named
from tegula.ir.functions import SIGNATURES
from tegula.ir.types import F32
from tests.backends.cpu.running import ELEMENTS, TARGETS, apply, elementwise_kernel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EXACT = {"erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf, np.nan]


def arguments(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    anything = random.integers(0, 256, 20_000 * limits.bits // 8, dtype=np.uint8).view(dtype)
    spans = [random.uniform(-span, span, 20_000) for span in (1, 6, 130, 1100, 2e6)]
    edges = [limits.max, -limits.max, limits.tiny, limits.smallest_subnormal, *(np.arange(1, 2000) * np.pi / 2)]
    return np.concatenate([anything, *spans, edges, SPECIAL]).astype(dtype)


def assert_within(ulps, actual, exact, x, name):
    rounded = exact.astype(actual.dtype)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    errors = np.where(same, 0, np.nan_to_num(np.abs(actual - exact) / np.spacing(np.abs(rounded)), nan=np.inf))
    worst = errors.argmax()
    assert errors[worst] <= ulps, f"{name}({x[worst]!r}) is {actual[worst]!r}, not {rounded[worst]!r}"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_functions_are_good_to_a_few_units(target, dtype):
    x = arguments(dtype)
    results = apply(lambda builder, tile: [builder.math(name, tile) for name in FUNCTIONS], target, x, block=16)
    for name, actual in zip(FUNCTIONS, results, strict=True):
        exact = (EXACT.get(name) or getattr(np, name))(x.astype(np.float64))
        assert_within(4, actual, exact, x, name)
        assert (np.signbit(actual) == np.signbit(exact))[exact == 0].all(), name


@pytest.mark.parametrize("target", TARGETS)
def test_a_float_remainder_is_exact(target):
    x = arguments(np.float32)
    divisors = [np.roll(x, 1), np.full_like(x, 0.3), np.nextafter(x / 7, 0), x / np.float32(2**23 + 5)]
    results = apply(lambda builder, x, *ys: [builder.binary("rem", x, y) for y in ys], target, x, *divisors, block=16)
    for actual, y in zip(results, divisors, strict=True):
        np.testing.assert_array_equal(actual, np.fmod(x, y))
        assert (np.signbit(actual) == np.signbit(x))[actual == 0].all()


def test_common_functions_call_no_library():
    names = [name for name in FUNCTIONS if name not in ("sin", "cos")]  # which do, for huge arguments
    kernel = elementwise_kernel(lambda builder, tile: [builder.math(name, tile) for name in [*names, "sqrt"]], [F32])
    declared = [line for line in lower(kernel, "cpu:avx2").asm["llvm"].splitlines() if line.startswith("declare")]
    assert declared
    assert all("@llvm." in line or "@tegula_poll" in line for line in declared)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_of_floats_agrees_with_the_interpreter(dtype):
    random = np.random.default_rng(1)
    x = np.concatenate([SPECIAL, random.uniform(-1, 2, 60), random.uniform(-30, 30, 60), [1e-30, 1e-5, 80]]).astype(
        dtype
    )
    inputs = {"f": [x, np.roll(x, 3), np.roll(x, 50)], "i": [None, np.arange(len(x), dtype=np.int32) - 60]}
    names = [name for name, signature in SIGNATURES.items() if signature[0] == "f"]

    def operands(name, floats, integers):
        return [(floats if letter == "f" else integers)[i] for i, letter in enumerate(SIGNATURES[name][:-2])]

    def build(builder, *tiles):
        return [builder.math(name, *operands(name, tiles, [None, tiles[3]])) for name in names]

    for name, actual in zip(names, apply(build, "cpu", *inputs["f"], inputs["i"][1], block=4), strict=True):
        expected = function_named(name, ELEMENTS[x.dtype.name])(*operands(name, inputs["f"], inputs["i"]))
        tolerance = 1e-6 if dtype == np.float32 else 1e-12
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * (name[0] in "jy"), err_msg=name)


@pytest.mark.parametrize("block", [1, 16])
def test_no_integer_division_traps(block):
    dtypes = [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64]
    operands = []
    for dtype in dtypes:
        limits = np.iinfo(dtype)
        edges = np.array(
            [limits.min, limits.max, limits.max - 1, 0, 1, 7, -1 if limits.min else 3, limits.min + 9], dtype
        )
        operands += [np.repeat(edges, 8), np.tile(edges, 8)]

    def build(builder, *tiles):
        return [builder.binary(name, *tiles[i : i + 2]) for i in range(0, len(tiles), 2) for name in ("div", "rem")]

    results = apply(build, "cpu", *operands, block=block)
    for i in range(0, len(operands), 2):
        for a, b, quotient, remainder in zip(
            *(each.tolist() for each in operands[i : i + 2] + results[i : i + 2]), strict=True
        ):
            if b:
                exact = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
                assert ((quotient - exact) % 256 ** operands[i].itemsize, remainder) == (0, a - exact * b)
