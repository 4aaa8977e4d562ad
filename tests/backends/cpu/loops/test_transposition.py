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
