"""Hopper's tensor cores keep 14 bits of a sum of fp8 products. No sum is that narrow unless the kernel says so."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import ops
from tests.language.tiles import assert_equal, e4m3, small_integers


@tegula.jit
def product(a, b, c, k, HOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr = 128):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for done in range(0, k, K):
        x = tl.load(a + rows * k + done + inner[None, :])
        y = tl.load(b + columns * k + done + inner[:, None])
        if HOW == "added":
            total += tl.dot(x, y)
        else:
            total = tl.dot(x, y, total, max_num_imprecise_acc=HOW)
    tl.store(c + rows * N + columns, total)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32).astype(e4m3)


def error(result, a, b):
    exact = a.astype(np.float64) @ b.astype(np.float64)
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("how", ["added", 0, 128, 4096])
def test_a_long_sum_is_kept_in_float32(backend, how):
    a, b, c = uniform(64, 4096), uniform(32, 4096), np.zeros((64, 32), np.float32)
    product[(1,)](a, b, c, 4096, how, 64, 32)
    assert error(c, a, b.T) < 1e-3


@pytest.mark.parametrize(
    ("m", "n", "k", "warps", "most"), [(128, 256, 128, 8, 128), (256, 128, 64, 8, 32), (64, 48, 96, 4, 64)]
)
def test_narrow_sums_cover_every_tile_once(backend, m, n, k, warps, most):
    a, b = small_integers(m, 3 * k, dtype=e4m3), small_integers(n, 3 * k, dtype=e4m3, seed=1)
    c = np.zeros((m, n), np.float32)
    product[(1,)](a, b, c, 3 * k, most, m, n, k, num_warps=warps)
    assert_equal(c, a.astype(np.float32) @ b.T.astype(np.float32))


def test_an_accumulator_with_no_limit_stays_in_the_tensor_cores():
    a, c = uniform(64, 256), np.zeros((64, 64), np.float32)
    notes = {how: product.for_target("sm_90a").compile(a, a, c, 256, how, 64, 64).explain() for how in (None, 64)}
    assert "added in float32" not in notes[None]
    assert "added in float32 after every 64 of K" in notes[64]


@pytest.mark.parametrize("most", [-1, 1.5, "all"])
def test_a_bad_limit_is_named(most):
    a, c = uniform(64, 256), np.zeros((64, 64), np.float32)
    with pytest.raises(tegula.CompilationError, match="max_num_imprecise_acc must be"):
        product.for_target("cpu").compile(a, a, c, 256, most, 64, 64)


def test_the_ops_sum_in_float32_unless_they_may_be_fast(backend):
    a, b = uniform(64, 4096), uniform(32, 4096).T
    assert error(ops.matmul(a, b, out_dtype=np.float32, split_k=1), a, b) < 1e-3
    fast = error(ops.matmul(a, b, out_dtype=np.float32, split_k=1, precision="fast"), a, b)
    assert 0.01 < fast < 0.1 if backend.target == "sm_90a" else fast < 1e-3


def test_a_tiled_product_sums_in_float32(backend):
    a, b = uniform(64, 2048), uniform(32, 2048).T
    [[c]] = ops.tiled_matmul([[a, a]], [[b], [b]])
    assert error(c / 2, a, b) < 1e-3


def test_a_convolution_sums_in_float32(backend):
    x, w = uniform(1, 64, 4096).swapaxes(1, 2), uniform(32, 4096, 1)
    assert error(ops.conv(x, w)[0], w[:, :, 0], x[0]) < 1e-3
