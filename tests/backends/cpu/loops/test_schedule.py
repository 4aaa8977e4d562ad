"""A load shares a nest with a store to the same array only where each element meets no other."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for


@tegula.jit(do_not_specialize=["n"])
def grow(x, n, ROWS: tl.constexpr, PITCH: tl.constexpr, SHIFT: tl.constexpr = 0):
    columns = tl.arange(0, 128)[None, :]
    source = x + PITCH * tl.arange(0, ROWS)[:, None] + columns
    destination = source + SHIFT if SHIFT else source
    tl.store(destination, 2 * tl.load(source, columns < n) + 1, columns < n)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rows", "pitch", "shift", "is_one_nest"),
    [(1, 0, 0, True), (4, 128, 0, True), (4, 127, 0, False), (4, 0, 0, False), (1, 0, 1, False)],
)
def test_an_update_in_place_stores_no_tile_and_sees_only_old_values(target, rows, pitch, shift, is_one_nest):
    for n in (128, 101, 3):  # a last vector that overlapped the one before would update some elements twice
        x = np.arange(600, dtype=np.float32)
        places = pitch * np.arange(rows)[:, None] + np.arange(n)
        expected = x.copy()
        expected[places + shift] = 2 * x[places] + 1
        with host_arrays_on(device_for(target)):
            compiled = grow[(1,)](x, n, rows, pitch, shift)
        assert_array_equal(x, expected)
    assert (compiled.artifact.resources["scratch"] == 0) == is_one_nest


@tegula.jit
def exchange(x, old):
    index = tl.arange(0, 128)
    before = tl.load(x + index)
    tl.store(x + index, index)
    tl.debug_barrier()
    tl.store(old + index, before)


@tegula.jit
def exchange_and_total(x, old):
    index = tl.arange(0, 128)
    before = tl.load(x + index)
    tl.store(x + index, index)
    tl.store(old + index, before + tl.sum(tl.load(x + index)) - 127 * 64)


@pytest.mark.parametrize("kernel", [exchange, exchange_and_total])
def test_a_load_whose_user_comes_later_does_not_pass_the_store(kernel):
    x = np.full(128, 7, np.int32)
    old = np.zeros_like(x)
    with host_arrays_on(device_for("cpu")):
        kernel[(1,)](x, old)
    assert_array_equal(x, np.arange(128))
    assert_array_equal(old, 7)
