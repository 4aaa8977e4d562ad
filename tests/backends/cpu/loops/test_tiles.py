"""A tile of one vector lies in a slot on the stack, which has no margin for a vector that hangs over its end."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends import Backend
from tests.backends.cpu.dot.test_epilogues import BY_THE_DOT, layer
from tests.backends.cpu.dot.test_products import whole_numbers
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for


@tegula.jit(do_not_specialize=["n"])
def shuffled_about(x, y, n, SIDE: tl.constexpr):
    index = tl.arange(0, SIDE)
    first = tl.load(x + index, index < n, 1)
    second = tl.cumsum(first, 0, reverse=True).to(first.dtype)
    for _ in range(n):
        first, second = tl.gather(second, (index * 3 + n) % SIDE, 0), first - second
    while tl.max(first) > 5:
        first -= 2
    if n % 2:
        second = tl.sum(first[:, None] * tl.load(x + tl.arange(0, 5))[None, :], 1).to(first.dtype)
    tl.store(y + index, first)
    tl.store(y + SIDE + index.reshape(1, SIDE), second.reshape(SIDE, 1).T, n > 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("side", "dtype"), [(1, "f4"), (4, "i1"), (8, "f8"), (16, "i4")])
def test_a_single_vector_passes_through_loops_scans_and_gathers(target, side, dtype):
    x = whole_numbers((2, 16), dtype)[1] % 5
    for n in (0, 2, 3, 6):
        found = np.full(2 * side + 1, 9, dtype)
        expected = found.copy()
        with host_arrays_on(device_for(target)):
            shuffled_about[(1,)](x, found, n, side)
        with host_arrays_on(Backend("interpreter").device):
            shuffled_about[(1,)](x, expected, n, side)
        assert_array_equal(found, expected)


@tegula.jit
def end_to_end(x, y):
    tl.store(y + tl.arange(0, 4), tl.cat(tl.load(x + 5 + tl.arange(0, 1)), tl.load(x + tl.arange(0, 3))))


def test_a_concatenation_is_not_written_on_the_stack():
    """The second part's last vector would cover elements 3 and 4 of the four."""
    y = np.zeros(4, np.float32)
    compiled = end_to_end[(1,)](np.arange(6, dtype=np.float32), y)
    assert_array_equal(y, [5, 0, 1, 2])
    assert "alloca <4 x float>" not in compiled.asm["llvm"]


def test_an_epilogue_reads_no_more_than_the_one_vector_of_its_bias():
    a = whole_numbers((19, 32), "f4")
    b = whole_numbers((32, 2), "f4", seed=1)
    c = np.zeros((19, 2), "f4")
    bias = np.array([3, -5], "f4")
    compiled = layer[(1,)](a, b, c, bias, np.ones(19, "f4"), 19, 2, 32, (2, 1), -1e9, 20, 2)
    assert_array_equal(c, a @ b + bias)
    assert BY_THE_DOT in compiled.explain()
    (drain,) = re.findall(r"define internal void @epilogue.*?\n}", compiled.asm["llvm"], re.DOTALL)
    assert set(re.findall(r"load <(\d+) x float>", drain)) == {"2"}
