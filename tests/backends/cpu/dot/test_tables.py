"""An A whose address is a term for the row plus a term for the column is read where it lies."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.dot.test_products import whole_numbers
from tests.backends.cpu.elements.test_memory import fenced
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for

_FAR = 1 << 30  # no page lies there


@tegula.jit
def gathered_product(a, b, c, starts, steps, m, stored, k, MIXED: tl.constexpr):
    """A has zeros from row m on, and `stored` rows of the result are kept."""
    rows = tl.arange(0, 32)[:, None]
    columns = tl.arange(0, 24)[None, :]
    total = tl.zeros((32, 24), c.dtype.element_ty)
    for first in range(0, k, 16):
        depth = first + tl.arange(0, 16)
        pointers = a + tl.load(starts + rows) + tl.load(steps + depth)[None, :]
        if MIXED:
            pointers += rows * depth[None, :] % 2
        left = tl.load(pointers, (rows < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * 24 + columns, depth[:, None] < k, 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * 24 + columns, total, rows < stored)


def check(target, dtype, mixed=False):
    random = np.random.default_rng(0)
    a = whole_numbers((1, 101), dtype)[0]
    for m, stored, k in [(32, 32, 32), (29, 29, 39), (1, 1, 1), (9, 14, 18), (20, 7, 3)]:
        starts = np.full(32, _FAR, np.int32)
        steps = np.full(48, _FAR, np.int32)
        starts[:m] = random.integers(10, 60, m)
        steps[:k] = random.integers(-10, 40, k)
        b = whole_numbers((k, 24), dtype)
        c = np.ones((32, 24), dtype)
        with host_arrays_on(device_for(target)):
            compiled = gathered_product[(1,)](a, fenced(b, at_end=True), c, starts, steps, m, stored, k, mixed)
        expected = np.zeros_like(c)
        expected[:m] = a[starts[:m, None] + steps[:k] + np.outer(range(m), range(k)) % 2 * mixed] @ b
        expected[stored:] = 1
        np.testing.assert_array_equal(c, expected)
    return compiled.explain()


@pytest.mark.parametrize("target", TARGETS)
def test_gathered_rows_and_columns_are_read_in_place_and_no_masked_one_is_touched(target):
    assert "A read in place through tables" in check(target, "f4")


def test_float64_takes_tables_too():
    assert "A read in place through tables" in check("cpu", "f8")


def test_a_term_of_both_the_row_and_the_column_needs_a_copy():
    assert "A copied" in check("cpu", "f4", mixed=True)
