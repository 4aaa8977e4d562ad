"""`dot_scaled`, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, bf16, e4m3, e5m2, named, positions, small_integers

TYPES = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": e4m3, "e5m2": e5m2, "bf16": bf16, "fp16": np.float16}


@tegula.jit
def loaded(pointer, SHAPE: tl.constexpr):
    return None if pointer is None else tl.load(pointer + positions(SHAPE))


@tegula.jit
def product(a, a_scale, b, b_scale, c, SHAPES: tl.constexpr, FORMATS: tl.constexpr, OPTIONS: tl.constexpr):
    left = loaded(a, SHAPES[0]), loaded(a_scale, SHAPES[1]), FORMATS[0]
    right = loaded(b, SHAPES[2]), loaded(b_scale, SHAPES[3]), FORMATS[1]
    tl.store(c + positions(SHAPES[4]), tl.dot_scaled(*left, *right, loaded(c, SHAPES[4]), *OPTIONS))


def stored(values, format, axis):
    narrow = values.astype(TYPES[format])
    if format != "e2m1":
        return narrow
    codes = np.moveaxis(narrow.view(np.uint8), axis, 0)
    return np.ascontiguousarray(np.moveaxis(codes[::2] | codes[1::2] << 4, 0, axis))


def factors(scale, depth):
    if scale is None:
        return 1.0
    numbers = scale if scale.dtype == e4m3 else scale.view(ml_dtypes.float8_e8m0fnu)
    return numbers.astype(np.float64).repeat(depth // scale.shape[-1], -1)


def check(a, a_scale, b, b_scale, formats, fast_math=False, k_pack=(True, True), start=1):
    """`b` is [N, K]."""
    depth = a.shape[-1]
    expected = start + (a * factors(a_scale, depth)) @ (b * factors(b_scale, depth)).swapaxes(-1, -2)
    c = np.full(expected.shape, start, np.float32)
    left = stored(a, formats[0], -1 if k_pack[0] else -2)
    right = stored(np.ascontiguousarray(b.swapaxes(-1, -2)), formats[1], -2 if k_pack[1] else -1)
    arrays = left, a_scale, right, b_scale, c
    product[(1,)](*arrays, tuple(np.shape(each) for each in arrays), formats, (fast_math, *k_pack))
    assert_equal(c, expected)


def numbers(*shape, seed):
    """Every number of e2m1, which all formats hold."""
    codes = np.random.default_rng(seed).integers(0, 16, shape, np.uint8)
    return codes.view(TYPES["e2m1"]).astype(np.float64)


def exponents(*shape, seed):
    return (127 + small_integers(*shape, most=2, seed=seed)).astype(np.uint8)


@pytest.mark.parametrize("right", TYPES)
@pytest.mark.parametrize("left", TYPES)
def test_every_pair_of_formats(quick_backend, left, right):
    a, b = numbers(16, 64, seed=1), numbers(32, 64, seed=2)
    check(a, exponents(16, 2, seed=3), b, exponents(32, 2, seed=4), (left, right))


@pytest.mark.parametrize(("formats", "fast_math"), [(("bf16", "e2m1"), False), (("fp16", "e2m1"), True)], ids=named)
def test_weights_in_mxfp4(backend, formats, fast_math):
    check(numbers(64, 64, seed=1), None, numbers(32, 64, seed=2), exponents(32, 2, seed=4), formats, fast_math)


def test_packing_along_the_other_axes_with_batches(backend):
    a, b = numbers(2, 16, 32, seed=1), numbers(2, 16, 32, seed=2)
    check(a, exponents(2, 16, 1, seed=3), b, exponents(16, 1, seed=4), ("e2m1", "e2m1"), k_pack=(False, False))


def test_nvfp4_has_fp8_scales_for_groups_of_16(backend):
    scales = [(small_integers(16, 4, most=7, seed=seed) / 4).astype(e4m3) for seed in (3, 4)]
    check(numbers(16, 64, seed=1), scales[0], numbers(16, 64, seed=2), scales[1], ("e2m1", "e2m1"))


@pytest.mark.parametrize("left", ["bf16", "fp16"])
def test_scales_keep_their_whole_range(backend, left):
    b_scale = np.array([0, 1, 20, 90, 160, 220, 250, 255] * 2, np.uint8)[:, None]
    check(np.eye(32), None, np.full((16, 32), -4.0), b_scale, (left, "e2m1"), start=0)


def test_large_tiles_of_float16_fit_a_gpu(backend):
    check(numbers(64, 512, seed=1), None, numbers(64, 512, seed=2), exponents(64, 16, seed=4), ("fp16", "e5m2"))
