import math

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import FLOATS, INTEGERS, Record, assert_same, bf16, e4m3, e5m2, named, record

TYPES = (np.bool_, *INTEGERS, *FLOATS)
# Ties and near ties of each narrow float, the ends of each range, and denormals. All are exact in float32.
NUMBERS = [0.0, 0.5, 1.0, 1.5, 2.5, 0.9990234375, 17.0, 19.0, 127.5, 128.0, 255.5, 257.0, 259.0, 448.0, 464.0, 465.0]
NUMBERS += [2049.0, 2051.0, 32768.0, 57344.0, 61440.0, 65504.0, 65519.0, 65520.0, 65536.0, 2.0**31, 2.0**32, 2.0**63]
NUMBERS += [2.0**64, 1 + 2.0**-8 + 2.0**-20, 1 + 2.0**-4 + 2.0**-20, 2.0**-10, 3 * 2.0**-10, 2.0**-17, 3 * 2.0**-25]
NUMBERS += [2.0**-133, 2.0**-149, float(np.finfo(np.float32).max), math.inf, math.nan]
NUMBERS += [-number for number in NUMBERS]
N = len(NUMBERS)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype):
    if dtype in FLOATS:
        return np.array(NUMBERS).astype(dtype)
    whole = [int(number) for number in NUMBERS if abs(number) <= 2**64] + [2**31 - 1, 2**63 - 1, 2**24 + 1, 2**24 + 3]
    return np.resize(np.array([number % 2**64 for number in whole], np.uint64), N).astype(dtype)


def converted(source, target):
    if source.dtype == target:
        return source
    is_float = source.dtype.type in FLOATS
    source = source.astype(np.float64) if is_float else source
    if target in INTEGERS and is_float:
        info = np.iinfo(target)
        return np.array([0 if x != x else int(min(max(x, info.min), info.max)) for x in source.tolist()], target)
    if target in (e4m3, e5m2):
        largest = float(ml_dtypes.finfo(target).max)
        return source.astype(np.float32).clip(-largest, largest).astype(target)
    return (source.astype(np.float32) if target is bf16 else source).astype(target)


@tegula.jit
def convert(sources, targets, N: tl.constexpr):
    for s in tl.static_range(len(sources)):
        x = tl.load(sources[s] + tl.arange(0, N))
        for t in tl.static_range(len(targets)):
            tl.store(targets[t] + s * N + tl.arange(0, N), x.to(targets[t].dtype.element_ty))


@pytest.mark.parametrize("kinds", [TYPES[:5], TYPES[5:9], TYPES[9:12], TYPES[12:]], ids=named)
def test_every_type_converts_to_every_other(backend, kinds):
    sources = tuple(map(samples, kinds))
    targets = tuple(np.zeros((len(kinds), N), dtype) for dtype in TYPES)
    convert[(1,)](sources, targets, N)
    for target in targets:
        for source, row in zip(sources, target, strict=True):
            assert_same(row, converted(source, target.dtype.type), f"{source.dtype} to {target.dtype}")


@tegula.jit
def convert_blocks(sources, targets, count):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    for s in tl.static_range(len(sources)):
        x = tl.load(sources[s] + offsets)
        for t in tl.static_range(len(targets)):
            tl.store(targets[t] + s * count + offsets, x)


def test_every_narrow_float_converts_to_the_other_floats(backend):
    patterns = np.arange(1 << 16).astype(np.uint16)
    sources = (patterns.view(np.float16), patterns.view(bf16), *(patterns.astype(np.uint8).view(t) for t in FLOATS[:2]))
    targets = tuple(np.zeros((4, 1 << 16), dtype) for dtype in FLOATS[:5])
    convert_blocks[(64,)](sources, targets, 1 << 16)
    for target in targets:
        for source, row in zip(sources, target, strict=True):
            assert_same(row, converted(source, target.dtype.type), f"{source.dtype} to {target.dtype}")


@tegula.jit
def truncate(sources, targets, N: tl.constexpr):
    for i in tl.static_range(len(targets)):
        x = tl.load(sources[i] + tl.arange(0, N))
        tl.store(targets[i] + tl.arange(0, N), x.to(targets[i].dtype.element_ty, fp_downcast_rounding="rtz"))


def toward_zero(numbers, dtype):
    """The nearest value that is no larger, found among all of the type's values."""
    values = np.arange(1 << 8 * np.dtype(dtype).itemsize - 1).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    values = values.astype(np.float64)
    values = values[np.isfinite(values) if np.dtype(dtype).itemsize == 1 else ~np.isnan(values)]
    magnitudes = values[np.searchsorted(values, np.abs(numbers), "right") - 1]
    return np.where(np.isnan(numbers), np.nan, np.copysign(magnitudes, numbers))


def test_rounding_toward_zero(backend):
    numbers, wide = samples(np.float32), np.resize([1 - 2.0**-40, -1 - 2.0**-23 + 2.0**-50, 1e300, -1e-300, np.inf], N)
    targets = tuple(np.zeros(N, dtype) for dtype in FLOATS[:5])
    truncate[(1,)]((numbers,) * 4 + (wide,), targets, N)
    for target in targets[:4]:
        assert_same(target, toward_zero(numbers, target.dtype), target.dtype.name)
    assert_same(targets[4][:5], [1 - 2.0**-24, -1, np.finfo(np.float32).max, -0.0, np.inf])


@tegula.jit
def reinterpret(sources, targets):
    for i in tl.static_range(len(sources)):
        x = tl.load(sources[i] + tl.arange(0, 256))
        tl.store(targets[i] + tl.arange(0, 256), x.to(targets[i].dtype.element_ty, bitcast=True))


def test_bitcasts_keep_every_bit_even_of_nans(backend):
    kinds = [(e4m3, np.int8), (np.uint8, e5m2), (bf16, np.float16), (np.int16, bf16), (np.float16, np.uint16)]
    kinds += [(np.float32, np.int32), (np.uint32, np.float32), (np.float64, np.uint64), (np.int64, np.float64)]
    noise = np.random.default_rng(0).integers(0, 256, 2048).astype(np.uint8) | np.resize(
        np.uint8([0, 0x7F, 0xF0]), 2048
    )
    sources = tuple(noise.view(source)[:256].copy() for source, _ in kinds)
    targets = tuple(np.zeros(256, target) for _, target in kinds)
    reinterpret[(1,)](sources, targets)
    assert [each.tobytes() for each in targets] == [each.tobytes() for each in sources]


@tegula.jit
def constants(out):
    record(out, (
        tl.full((2,), 0.1, tl.float16), tl.full((2,), 0.1, tl.bfloat16), tl.full((2,), 0.3, tl.float8e4nv),
        tl.full((2,), -0.0, tl.float32), tl.full((2,), 0.1, tl.float64), tl.full((2,), float("-inf"), tl.float16),
        tl.full((2,), float("nan"), tl.bfloat16), tl.full((2,), -(2**63), tl.int64), tl.full((2,), 2**63, tl.uint64),
        tl.full((2,), -(2**31), tl.int32), tl.full((2,), 300, tl.int32).to(tl.int8),
        tl.full((2,), 1000.0, tl.float32).to(tl.float8e4nv), tl.full((2,), 2049.0, tl.float32).to(tl.float16),
        tl.full((2,), -3.9, tl.float32).to(tl.int32), tl.full((2,), 2048.0, tl.float16) + 1.0 + 1.0,
        tl.full((2,), -1, tl.int8).to(tl.uint32), tl.full((2,), 2, tl.int32).to(tl.int1),
    ))  # fmt: skip


def test_constants_round_as_run_time_values_do(backend):
    values = [np.float16(0.1), bf16(0.1), e4m3(0.3), -0.0, 0.1, -np.inf, np.nan, -(2**63), 2**63, -(2**31), 44, 448]
    values += [2048, -3, 2048, 2**32 - 1, 1]
    expected = Record([[float(value)] * 2 for value in values], np.float64)
    constants[(1,)](expected.out)
    expected.check(assert_same)
