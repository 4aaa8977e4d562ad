"""Sorting and reversing, for lengths of every kind."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tests.language.library.test_reductions import read, write


@tegula.jit
def order(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    x = read(source, ROWS, COLUMNS)
    write(out, tl.sort(x))
    write(out + x.numel, tl.sort(x, 0, descending=True))
    write(out + 2 * x.numel, tl.flip(x))
    write(out + 3 * x.numel, tl.flip(x, 0))
    write(out + 4 * x.numel, tl.topk(x, (COLUMNS + 1) // 2))


def check_order(x):
    out = np.zeros((5, *x.shape), x.dtype)
    order[(1,)](x, out, *x.shape)
    assert_array_equal(out[:4], [np.sort(x), np.sort(x, 0)[::-1], x[:, ::-1], x[::-1]])
    top = np.sort(x)[:, ::-1][:, : (x.shape[1] + 1) // 2]
    assert_array_equal(out[4].ravel()[: top.size], top.ravel())


def test_floats_with_nans_and_infinities(backend):
    x = np.random.default_rng(0).standard_normal((6, 37)).astype(np.float32)
    x[1, 3] = x[1, 30] = x[4, 3] = np.nan
    x[1, 5], x[2, 36] = np.inf, -np.inf
    check_order(x)


@pytest.mark.parametrize("shape", [(1, 1), (2, 64), (3, 129)])
def test_integers_with_ties(host_backend, shape):
    check_order(np.random.default_rng(1).integers(0, 20, shape, np.int8))


@pytest.mark.parametrize("length", [16, 11])
def test_bitonic_merge(host_backend, length):
    @tegula.jit
    def kernel(x, LENGTH: tl.constexpr):
        write(x, tl.bitonic_merge(read(x, 2, LENGTH), descending=True))

    peak = np.concatenate([np.arange(0, 14, 2), np.arange(length - 7)[::-1] + 1]).astype(np.int32)
    x = np.stack([peak, np.roll(peak, 5)])
    kernel[(1,)](x, length)
    assert_array_equal(x, [np.sort(peak)[::-1]] * 2)
