import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS


@tegula.jit
def mixed_orders(by_rows, by_columns, row_sums, column_sums, M: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    x = tl.load(by_rows + rows * N + columns)
    y = tl.load(by_columns + rows + columns * M)
    tl.store(column_sums + rows + columns * M, x + y, x > y)
    tl.store(row_sums + rows * N + columns, x + y + tl.max(y, 1)[:, None])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "dtype"), [((32, 48), "f4"), ((12, 20), "i2"), ((16, 8), "f8"), ((16, 7), "f4")])
def test_tiles_pass_between_nests_of_different_axes(target, shape, dtype):
    x, y = np.random.default_rng(0).integers(0, 99, (2, *shape)).astype(dtype)
    row_sums = np.zeros(shape, dtype)
    column_sums = np.zeros(shape, dtype, "F")
    with host_arrays_on(cpu_device(target)):
        compiled = mixed_orders[(1,)](x, np.asfortranarray(y), row_sums, column_sums, *shape)
    np.testing.assert_array_equal(column_sums, np.where(x > y, x + y, 0))
    np.testing.assert_array_equal(row_sums, x + y + y.max(1, keepdims=True))
    assert ("@transpose" in compiled.asm["llvm"]) == (shape[1] % 4 == 0)


@tegula.jit
def look_up(table, indices, by_columns, m, n, M: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    index = tl.load(indices + rows * N + columns)
    values = tl.load(table + index)
    tl.store(by_columns + rows + columns * M, values + tl.max(index), (rows < m) & (columns < n) & (index >= 0))


@tegula.jit
def select(table, indices, by_columns, m, n, M: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    index = tl.load(indices + rows * N + columns)
    mask = (rows < m) & (columns < n) & (index >= 0)
    values = tl.load(table + index, mask, 0)
    tl.store(by_columns + rows + columns * M, values + tl.max(tl.where(mask, 15, index)), mask)


@tegula.jit
def fill_scratch(x, y):
    places = tl.arange(0, 8192)
    values = tl.load(x + places)
    tl.store(y + places, values + tl.min(values))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kernel", [select, look_up])
def test_masks_and_addresses_hold_beyond_the_edge_of_a_store(target, kernel):
    rng = np.random.default_rng(0)
    table = rng.random(16, np.float32)
    indices = rng.integers(0, 16, (32, 32))
    result = np.zeros((32, 32), np.float32, "F")
    litter = np.full(8192, 0x0101010101010101)
    with host_arrays_on(cpu_device(target)):
        fill_scratch[(1,)](litter, np.empty_like(litter))
        kernel[(1,)](table, indices, result, 3, 3, 32, 32)
    expected = np.zeros_like(result)
    expected[:3, :3] = table[indices[:3, :3]] + 15
    np.testing.assert_array_equal(result, expected)


@tegula.jit
def symmetrize(x, by_columns, m, n, SIDE: tl.constexpr):
    rows = tl.arange(0, SIDE)[:, None]
    columns = tl.arange(0, SIDE)[None, :]
    values = tl.load(x + rows * SIDE + columns)
    square = tl.dot(values, values, input_precision="ieee")
    tl.store(by_columns + rows + columns * SIDE, square + tl.trans(square), (rows < m) & (columns < n))


@pytest.mark.parametrize("target", TARGETS)
def test_a_view_reads_beyond_the_edge_of_a_store(target):
    x = np.random.default_rng(0).integers(1, 9, (32, 32)).astype(np.float32)
    result = np.zeros_like(x, order="F")
    with host_arrays_on(cpu_device(target)):
        symmetrize[(1,)](x, result, 30, 3, 32)
    expected = np.zeros_like(x)
    expected[:30, :3] = (x @ x + x.T @ x.T)[:30, :3]
    np.testing.assert_array_equal(result, expected)
