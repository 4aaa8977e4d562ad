import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS


@tegula.jit
def weave(x, y, ROWS: tl.constexpr, SIDE: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    first = tl.load(x + rows * SIDE + tl.arange(0, SIDE)[None, :])
    second = tl.load(x + rows + tl.arange(0, SIDE)[None, :] * ROWS)
    pairs = tl.interleave(first, second)
    marks = tl.interleave(first > 5, tl.broadcast_to(rows > 0, (ROWS, SIDE)))
    fours = tl.interleave(pairs, marks.to(pairs.dtype))
    tl.store(y + rows * 4 * SIDE + tl.arange(0, 4 * SIDE)[None, :], fours)


def interleaved(*parts):
    return np.stack(parts, -1).reshape(len(parts[0]), -1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "rows", "side"),
    [("int8", 3, 37), ("float16", 1, 1), ("float32", 1, 2), ("float32", 16, 64), ("int64", 5, 1), ("float64", 2, 19)],
)
def test_interleaving_takes_whole_vectors(target, dtype, rows, side):
    x = np.random.default_rng(0).integers(0, 12, (rows, side)).astype(dtype)
    y = np.zeros((rows, 4 * side), dtype)
    with host_arrays_on(cpu_device(target)):
        compiled = weave[(1,)](x, y, rows, side)
    marks = interleaved(x > 5, np.broadcast_to(np.arange(rows)[:, None] > 0, x.shape))
    np.testing.assert_array_equal(y, interleaved(interleaved(x, x.reshape(side, rows).T), marks))
    assert side == 1 or "scatter" not in compiled.asm["llvm"]


@tegula.jit
def one_of_a_pair(x, y):
    values = tl.load(x + tl.arange(0, 8))
    tl.store(y, tl.interleave(values, -values)[5])


def test_a_reshape_to_a_scalar_is_no_copy():
    y = np.zeros(1, np.int32)
    with host_arrays_on(cpu_device()):
        one_of_a_pair[(1,)](np.arange(8, dtype=np.int32), y)
    assert y[0] == -2
