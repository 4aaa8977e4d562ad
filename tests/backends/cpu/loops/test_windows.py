import numpy as np
import pytest

import tegula
import tegula.language as tl


@tegula.jit
def gather_rows(table, indices, out, width):
    rows = tl.arange(0, 8)[:, None]
    columns = tl.arange(0, 64)[None, :]
    chosen = tl.load(indices + rows)
    is_wanted = (chosen >= 0) & (chosen % 3 != 1)
    tl.store(out + rows * 64 + columns, tl.load(table + chosen * width + columns, is_wanted & (columns < width), -1))


def test_a_mask_of_gathered_rows_is_tested_once_for_each_row():
    table = np.arange(10 * 41, dtype=np.float32).reshape(10, 41)
    indices = np.array([9, -1, 4, 0, -(2**20), 3, 7, 2], np.int32)
    out = np.zeros((8, 64), np.float32)
    compiled = gather_rows[(1,)](table, indices, out, 41)
    expected = np.full((8, 64), -1, np.float32)
    expected[[0, 3, 5, 7], :41] = table[[9, 0, 3, 2]]
    np.testing.assert_array_equal(out, expected)
    assert "masked throughout" not in compiled.explain()


@tegula.jit
def strided_by_one_element(x, y, halves, IN_A_DOT: tl.constexpr):
    stride = tl.load(halves + tl.arange(0, 1)) * 2 - 1
    index = tl.arange(0, 16)
    values = tl.load(x + index[:, None] * 64 + (index * stride)[None, :])
    if IN_A_DOT:
        values = tl.dot(values, (index[:, None] == index[None, :]).to(tl.float32))
    tl.store(y + index[:, None] * 16 + index[None, :], values)


@pytest.mark.parametrize("in_a_dot", [False, True])
def test_a_stride_may_be_computed_from_a_tile_of_one_element(in_a_dot):
    x = np.arange(16 * 64, dtype=np.float32).reshape(16, 64)
    y = np.zeros((16, 16), np.float32)
    for half, stride in [(1, 1), (2, 3)]:
        strided_by_one_element[(1,)](x, y, np.array([half], np.int64), in_a_dot)
        np.testing.assert_array_equal(y, x[:, : 16 * stride : stride])
