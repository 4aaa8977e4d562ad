"""A kernel fits if the operands of each of its dots do."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def products_of_pairs(x, out, DEPTH: tl.constexpr):
    rows = tl.arange(0, 64)[:, None]
    first = x + rows * DEPTH + tl.arange(0, DEPTH)[None, :]
    a, b, c, d = [tl.load(first + at * 64 * DEPTH) for at in (0, 1, 2, 3)]
    total = tl.dot(c, d.T, tl.dot(a, b.T))
    total = tl.dot(c, b.T, tl.dot(a, d.T, total))
    tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], total)


@pytest.mark.parametrize(
    "backend", ["emulator", "emulator80", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_dots_that_share_more_operands_than_fit_together(backend):
    x = small_integers(4, 64, 512).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    products_of_pairs[(1,)](x, out, 512, num_warps=8)
    a, b, c, d = x.astype(np.float32)
    assert_equal(out, (a + c) @ (b + d).T)
