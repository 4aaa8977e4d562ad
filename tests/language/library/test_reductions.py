"""Reductions, scans and the small functions, on tiles whose sides are not powers of two."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2
from numpy.testing import assert_allclose, assert_array_equal

import tegula
import tegula.language as tl


@tegula.jit
def read(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@tegula.jit
def write(pointer, tile):
    tl.store(pointer + tl.arange(0, tile.numel), tl.reshape(tile, (tile.numel,)))


def test_integer_reductions_and_scans(backend):
    @tegula.jit
    def kernel(source, out):
        x = read(source, 3, 7)
        results = (
            tl.sum(x), tl.sum(x, 0), x.sum(-1, keep_dims=True), tl.max(x), tl.min(x, 1), tl.xor_sum(x, 1),
            tl.reduce_or(x, 0), tl.cumsum(x), tl.cumsum(x, 1, reverse=True), tl.cumprod(x, 0), tl.zeros_like(x),
        )  # fmt: skip
        for index in tl.static_range(len(results)):
            write(out + index * 21, results[index])

    x, out = np.random.default_rng(0).integers(-50, -1, (3, 7), np.int32), np.ones((11, 21), np.int32)
    kernel[(1,)](x, out)
    wanted = (
        x.sum(), x.sum(0), x.sum(1), x.max(), x.min(1), np.bitwise_xor.reduce(x, 1), np.bitwise_or.reduce(x, 0),
        x.cumsum(0), x[:, ::-1].cumsum(1)[:, ::-1], x.cumprod(0), x * 0,
    )  # fmt: skip
    for row, values in zip(out, wanted, strict=True):
        assert_array_equal(row[: values.size], values.ravel())


@pytest.mark.parametrize(
    ("source", "summed", "scanned", "largest", "with_index"),
    [
        (np.float16, tl.float16, tl.float16, tl.float32, tl.float16),
        (bfloat16, tl.bfloat16, tl.float32, tl.float32, tl.float32),
        (np.int8, tl.int32, tl.int32, tl.int32, tl.int8),
        (np.uint16, tl.uint32, tl.uint32, tl.int32, tl.uint16),
        (np.bool_, tl.uint32, tl.uint32, tl.int32, tl.int1),
        (np.int64, tl.int64, tl.int64, tl.int64, tl.int64),
    ],
)
def test_narrow_types_widen_as_in_triton(source, summed, scanned, largest, with_index):
    @tegula.jit
    def kernel(pointer, out, WANTED: tl.constexpr):
        x = tl.load(pointer + tl.arange(0, 300))
        tl.static_assert(tl.sum(x).dtype == WANTED[0] and tl.cumsum(x).dtype == WANTED[1])
        tl.static_assert(tl.max(x).dtype == WANTED[2] and tl.min(x, 0, return_indices=True)[0].dtype == WANTED[3])
        tl.static_assert(tl.argmax(x, 0).dtype == tl.int32)
        tl.store(out, tl.sum(x, dtype=tl.float64))

    out = np.zeros(1)
    kernel[(1,)](np.ones(300, source), out, (summed, scanned, largest, with_index))
    assert out[0] == 300


def test_indices_prefer_the_lowest_and_ignore_nan(backend):
    @tegula.jit
    def kernel(source, values, indices):
        x = read(source, 4, 5)
        largest, where = tl.max(x, 1, return_indices=True)
        write(values, largest)
        write(indices, where)
        write(indices + 4, tl.argmin(x, -1, keep_dims=True))
        write(indices + 8, x.argmax(0))

    nan, inf = np.nan, np.inf
    x = np.array([[1, 7, 7, 0, 0], [nan, -2, nan, -1, nan], [-inf] * 5, [nan] * 5], np.float32)
    values, indices = np.zeros(4, np.float32), np.zeros(13, np.int32)
    kernel[(1,)](x, values, indices)
    assert_array_equal(values, [7, -1, -inf, nan])
    assert_array_equal(indices, [1, 3, 0, 0, 3, 1, 0, 0, 0, 0, 0, 0, 0])


def test_an_extreme_with_its_index_keeps_the_infinity_of_fp8(backend):
    @tegula.jit
    def kernel(source, out):
        smallest, where = tl.min(tl.load(source + tl.arange(0, 4)), 0, return_indices=True)
        tl.store(out, smallest.to(tl.float32))
        tl.store(out + 1, where)

    out = np.zeros(2, np.float32)
    kernel[(1,)](np.array([1, np.nan, -np.inf, 3], float8_e5m2), out)
    assert_array_equal(out, [-np.inf, 2])


def test_softmax_and_sigmoid(backend):
    @tegula.jit
    def kernel(source, out):
        x = read(source, 5, 5)
        write(out, tl.softmax(x))
        write(out + 25, tl.softmax(x + 200, 1))
        write(out + 50, tl.sigmoid(x * 40))

    x, out = np.random.default_rng(0).integers(-24, 24, (5, 5)).astype(np.float32) / 8, np.zeros((3, 5, 5), np.float32)
    kernel[(1,)](x, out)
    e = np.exp(x.astype(np.float64))
    assert_allclose(out, [e / e.sum(0), e / e.sum(1, keepdims=True), 1 / (1 + e**-40)], rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize(("length", "bins"), [(50, 5), (200, 21)])
def test_histogram_skips_masked_and_outside_values(backend, length, bins):
    @tegula.jit
    def kernel(source, out, LENGTH: tl.constexpr, BINS: tl.constexpr):
        index = tl.arange(0, LENGTH)
        write(out, tl.histogram(tl.load(source + index), BINS, mask=index % 3 != 0))

    x, out = np.random.default_rng(0).integers(-2, bins + 3, length, np.int32), np.zeros(bins, np.int32)
    kernel[(1,)](x, out, length, bins)
    assert_array_equal(out, (x[np.arange(length) % 3 != 0] == np.arange(bins)[:, None]).sum(1))


def test_cdiv_swizzle_and_interleave(backend):
    @tegula.jit
    def kernel(out):
        index = tl.arange(0, 10)
        write(out, tl.cdiv(index, 4))
        row, column = tl.swizzle2d(index // 2, index % 2, 5, 2, 3)
        write(out + 10, tl.interleave(row, column))

    out = np.zeros(30, np.int32)
    kernel[(1,)](out)
    assert_array_equal(out[:10], [0, 1, 1, 1, 1, 2, 2, 2, 2, 3])
    assert_array_equal(out[10::2], [0, 1, 2, 0, 1, 2, 3, 4, 3, 4])
    assert_array_equal(out[11::2], [0, 0, 0, 1, 1, 1, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (tl.xor_sum, (), "takes integers"),
        (tl.argmax, (None,), "needs an axis"),
        (tl.argmin, (2,), "axis"),
        (tl.sum, (2,), "axis"),
        (tl.histogram, (4,), "one row of integers"),
        (tl.topk, (7,), "k must be"),
        (tl.sort, (3,), "no axis"),
        (tl.flip, (-3,), "no axis"),
        (tl.uint_to_uniform_float, (), "takes integers"),
    ],
)
def test_mistakes_are_reported_at_the_callers_line(function, arguments, message):
    @tegula.jit
    def kernel(source, FUNCTION: tl.constexpr, ARGUMENTS: tl.constexpr):
        FUNCTION(read(source, 2, 3), *ARGUMENTS)

    with pytest.raises(tegula.CompilationError, match=rf"^\S*test_reductions.py:\d+.*{message}"):
        kernel[(1,)](np.zeros(6, np.float32), function, arguments)
