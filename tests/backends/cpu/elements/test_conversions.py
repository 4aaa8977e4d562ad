import ml_dtypes
import numpy as np
import pytest

from tegula.backends.interpreter.arithmetic import convert
from tegula.ir.types import BF16, F8E4, F8E5, F16, F32, F64, SCALARS
from tests.backends.cpu.running import TARGETS, apply

SMALL = (F16, BF16, F8E4, F8E5)
pytestmark = [pytest.mark.parametrize("target", TARGETS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def assert_same_bits(actual, expected, message=""):
    """Any NaN stands for any other."""
    unsigned = f"u{actual.itemsize}"
    same = (actual.view(unsigned) == expected.view(unsigned)) | ((actual != actual) & (expected != expected))
    assert same.all(), f"{message}: {actual[~same][:4]} is not {expected[~same][:4]}"


def around_every_tie():
    """Each float32 whose last twelve bits are zero, which includes every tie, and its two neighbours."""
    bits = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


def test_every_small_float_widens_exactly(target):
    patterns = [np.arange(1 << 16).astype(f"u{small.size}").view(small.numpy) for small in SMALL]
    widened = apply(lambda builder, *tiles: [builder.cast(tile, F32) for tile in tiles], target, *patterns)
    for actual, pattern in zip(widened, patterns, strict=True):
        assert_same_bits(actual, pattern.astype(np.float32), pattern.dtype)


def test_narrowing_matches_ml_dtypes_and_fp8_saturates(target):
    x = around_every_tie()
    narrowed = apply(lambda builder, tile: [builder.cast(tile, small) for small in SMALL], target, x)
    for actual, small in zip(narrowed, SMALL, strict=True):
        limit = float(ml_dtypes.finfo(small.numpy).max) if small.bits == 8 else np.inf
        assert_same_bits(actual, np.clip(x, -limit, limit).astype(small.numpy), small)


def test_narrowing_towards_zero(target):
    single = around_every_tie()[::7]
    double = single.astype(np.float64) * (1 + 2.0**-40)
    cases = [(0, small) for small in SMALL] + [(1, F32), (1, F16)]
    results = apply(lambda b, *tiles: [b.cast(tiles[i], to, "zero") for i, to in cases], target, single, double)
    for actual, (number, to) in zip(results, cases, strict=True):
        assert_same_bits(actual, convert((single, double)[number], (F32, F64)[number], to, "zero"), to)


def test_floats_saturate_to_integers(target):
    edges = [
        sign * (2.0**bits + step)
        for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
        for step in (-1, -0.5, 0, 1)
        for sign in (1, -1)
    ]
    double = np.array([*edges, np.inf, -np.inf, np.nan])
    sources = (double.astype(np.float32), double)
    cases = [(number, scalar) for number in (0, 1) for scalar in SCALARS.values() if scalar.is_integer]
    results = apply(lambda b, *tiles: [b.cast(tiles[i], to) for i, to in cases], target, *sources, block=8)
    for actual, (number, to) in zip(results, cases, strict=True):
        assert_same_bits(actual, convert(sources[number], (F32, F64)[number], to), to)
