"""Neighbours are added to with one exchange, beside programs that add to the same elements one at a time."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS


@tegula.jit
def count(cells, olds, WIDTH: tl.constexpr):
    program = tl.program_id(0)
    i = tl.arange(0, 64)
    at = i + program % 3  # two of three are not aligned
    inside = at < WIDTH - program % 2 * 5
    old = tl.atomic_add(cells + at, (at % 2 + 1).to(cells.dtype.element_ty), inside)
    tl.store(olds + program * WIDTH + at, old, inside)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int32", "uint64", "float16", "bfloat16", "float32", "float64"])
def test_each_addition_sees_the_one_before(target, dtype):
    programs, width = (120 if "16" in dtype else 3000), 66
    cells = np.zeros(width, dtype)
    olds = np.zeros((programs, width), dtype)
    with host_arrays_on(cpu_device(target)):
        count[(programs,)](cells, olds, width)
    program = np.arange(programs)
    for at in range(width):
        adds = (program % 3 <= at) & (at < program % 3 + 64) & (at < width - program % 2 * 5)
        step = at % 2 + 1
        assert cells[at] == step * adds.sum()
        np.testing.assert_array_equal(np.sort(olds[adds, at].astype(np.int64)), step * np.arange(adds.sum()))
