"""A kernel compiles although its dots, as they are written, overfill shared memory or the registers."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers

ON_EACH_TARGET = pytest.mark.parametrize(
    "backend", ["emulator", "emulator80", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@tegula.jit
def products_of_pairs(x, out, DEPTH: tl.constexpr):
    rows = tl.arange(0, 64)[:, None]
    first = x + rows * DEPTH + tl.arange(0, DEPTH)[None, :]
    a, b, c, d = [tl.load(first + at * 64 * DEPTH) for at in (0, 1, 2, 3)]
    total = tl.dot(c, d.T, tl.dot(a, b.T))
    total = tl.dot(c, b.T, tl.dot(a, d.T, total))
    tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], total)


@ON_EACH_TARGET
def test_dots_that_share_more_operands_than_fit_together(backend):
    x = small_integers(4, 64, 512).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    products_of_pairs[(1,)](x, out, 512, num_warps=8)
    a, b, c, d = x.astype(np.float32)
    assert_equal(out, (a + c) @ (b + d).T)


@tegula.jit
def one_product(x, y, out, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    side = tl.arange(0, SIDE)
    depth = tl.arange(0, DEPTH)
    a = tl.load(x + side[:, None] * DEPTH + depth[None, :])
    b = tl.load(y + depth[:, None] * SIDE + side[None, :])
    tl.store(out + side[:, None] * SIDE + side[None, :], tl.dot(a, b))


@ON_EACH_TARGET
@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 512), (np.float16, 1024)])
def test_a_dot_whose_own_operands_do_not_fit(backend, dtype, depth):
    x = small_integers(64, depth).astype(dtype)
    y = x[::-1].T.copy()
    out = np.zeros((64, 64), np.float32)
    one_product[(1,)](x, y, out, 64, depth, num_warps=8)
    assert_equal(out, x.astype(np.float32) @ y)


def test_a_sum_that_leaves_wgmma_no_registers_takes_mma_sync():
    x = np.zeros((256, 256), np.float32)
    compiled = one_product.for_target("sm_90a").compile(x, x.copy(), x.copy(), 256, 128, num_warps=8)
    assert "mma.sync" in compiled.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_a_sum_of_all_the_registers(backend):
    x = small_integers(256, 128).astype(np.float32)
    y = x[::-1].T.copy()
    out = np.zeros((256, 256), np.float32)
    one_product[(1,)](x, y, out, 256, 128, num_warps=8)
    assert_equal(out, x @ y)
