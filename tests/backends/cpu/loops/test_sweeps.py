"""The ways in which a row avoids its masks give what the masks would."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.elements.test_memory import fenced
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for


@tegula.jit
def gathered_rows(x, y, indices, m, n, OTHER: tl.constexpr):
    rows = tl.arange(0, 32)[:, None]
    columns = tl.arange(0, 96)[None, :]
    index = tl.load(indices + rows)
    mask = (index >= 0) & (columns < n)
    values = tl.load(x + index * n + columns, mask, OTHER)
    tl.store(y + rows * n + columns, tl.where(mask, values + 1, values), (rows < m) & (columns < n))


@pytest.mark.parametrize(("target", "other"), [*((target, 0.0) for target in TARGETS), ("cpu", -0.0)])
def test_hidden_rows_and_rows_that_end_inside_a_vector(target, other):
    indices = np.where(np.arange(32) % 3, np.arange(32) % 5, -(1 << 20)).astype(np.int32)
    for m, n in [(32, 96), (19, 45), (1, 3), (7, 33)]:
        x = np.arange(5 * n, dtype=np.float32).reshape(5, n)
        y = fenced(np.ones((m, n), np.float32), at_end=True)
        with host_arrays_on(device_for(target)):
            gathered_rows[(1,)](fenced(x, at_end=True), y, indices, m, n, other)
        expected = np.where(indices[:m, None] >= 0, x[indices[:m] % 5] + 1, np.float32(other))
        assert_array_equal(y.view(np.int32), expected.view(np.int32))


@tegula.jit
def add_one(x, n):
    offsets = tl.arange(0, 4)[:, None] * n + tl.arange(0, 64)[None, :]
    mask = tl.arange(0, 64)[None, :] < n
    tl.store(x + offsets, tl.load(x + offsets, mask) + 1, mask)


def test_an_update_in_place_visits_no_element_twice():
    x = np.zeros((4, 45), np.float32)
    add_one[(1,)](x, 45)
    assert_array_equal(x, 1)


@tegula.jit
def every_third(x, y):
    index = tl.arange(0, 64)
    tl.store(y + index, tl.load(x + 3 * index))


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_a_short_stride_reads_nothing_past_its_last_element(dtype):
    x = np.arange(190).astype(dtype)
    y = np.zeros(64, dtype)
    compiled = every_third[(1,)](fenced(x, at_end=True), y)
    assert_array_equal(y, x[::3])
    assert "picked from a span" in compiled.explain()


@tegula.jit
def long_chain_of_pointers(x, y, indices, step):
    rows = tl.arange(0, 4)[:, None]
    columns = tl.arange(0, 16)[None, :]
    pointers = x + tl.load(indices + rows) + columns
    for _ in tl.static_range(30):
        pointers += step
    tl.store(y + rows * 16 + columns, tl.load(pointers))


def test_pointers_that_are_made_in_the_same_nest():
    x = np.arange(200, dtype=np.float32)
    y = np.zeros((4, 16), np.float32)
    indices = np.array([5, 90, 0, 33], np.int32)
    long_chain_of_pointers[(1,)](x, y, indices, 2)
    assert_array_equal(y, indices[:, None] + 60 + np.arange(16))


@tegula.jit
def paged_copy(x, y, pages, n, WAY: tl.constexpr):
    rows = tl.arange(0, 4)[:, None]
    columns = tl.arange(0, 128)[None, :]
    paged = rows * 512 + columns // 32 * 100 + columns % 32
    if WAY == "load through a table":
        paged = rows * 512 + tl.load(pages + columns // 32) + columns % 32
    dense = rows * 512 + columns
    source, target = (dense, paged) if WAY == "store" else (paged, dense)
    tl.store(y + target, tl.load(x + source, columns < n), columns < n)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("way", ["load", "load through a table", "store"])
def test_a_last_vector_does_not_run_on_past_the_end_of_a_page(target, way):
    x = np.arange(4 * 512, dtype=np.float32).reshape(4, 512)
    y = np.zeros_like(x)
    with host_arrays_on(device_for(target)):
        paged_copy[(1,)](x, y, np.arange(0, 400, 100), 35, way)
    dense = np.arange(35)
    paged = dense // 32 * 100 + dense % 32
    read, written = (dense, paged) if way == "store" else (paged, dense)
    expected = np.zeros_like(x)
    expected[:, written] = x[:, read]
    assert_array_equal(y, expected)
