"""The micro-kernels that put neighbours of A side by side give exact products, and stay inside their arrays."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu import machine_for
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.dot.test_products import whole_numbers
from tests.backends.cpu.elements.test_memory import fenced
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for


@tegula.jit(do_not_specialize=["m", "n", "k"])
def narrow_product(a, b, c, m, n, k, gap, N: tl.constexpr, RUNS: tl.constexpr):
    """A lies by rows, or else by columns in runs of rows that start `gap` apart."""
    rows = tl.program_id(0) * 48 + tl.arange(0, 48)[:, None]
    columns = tl.arange(0, N)[None, :]
    total = tl.zeros((48, N), c.dtype.element_ty)
    for start in range(0, k, 32):
        depth = start + tl.arange(0, 32)
        offsets = (rows // 16 * gap + rows % 16) + depth[None, :] * m if RUNS else rows * k + depth[None, :]
        left = tl.load(a + offsets, (rows < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def multiply(target, a, b, width, by_columns):
    """Every array ends where its last page does. It gives the product and the explanation."""
    m, k = a.shape
    n = b.shape[1]
    c = fenced(np.full((m, n), 7, a.dtype), at_end=True)
    factors = [fenced(each, at_end=True) for each in (a.T if by_columns else a, b)]
    with host_arrays_on(device_for(target)):
        compiled = narrow_product[(tegula.cdiv(m, 48),)](*factors, c, m, n, k, 16, width, by_columns)
    return c, compiled.explain()


def lanes_of(target, dtype):
    return machine_for(target).vector_bytes // np.dtype(dtype).itemsize


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("by_columns", "how"), [(False, "steps along K in their lanes"), (True, "rows in their lanes")]
)
@pytest.mark.parametrize(("dtype", "share"), [("f4", 0.25), ("f4", 1), ("f8", 0.5)])
def test_every_edge_gives_the_exact_product(target, by_columns, how, dtype, share):
    width = int(lanes_of(target, dtype) * share)
    for m, n, k in [(96, width, 64), (53, width, 39), (3, max(width - 1, 1), 3), (47, width, 33), (64, width, 31)]:
        a = whole_numbers((m, k), dtype)
        b = whole_numbers((k, n), dtype, seed=1)
        product, explanation = multiply(target, a, b, width, by_columns)
        assert how in explanation
        np.testing.assert_array_equal(product, a @ b)


@pytest.mark.skipif("cpu:avx512" not in TARGETS, reason="only 32 registers hold three vectors for each row")
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("width", [3, 24])
def test_columns_that_fill_three_vectors(by_columns, width):
    a = whole_numbers((53, 39), "f4")
    b = whole_numbers((39, width), "f4", seed=1)
    product, explanation = multiply("cpu:avx512", a, b, width, by_columns)
    assert "in their lanes" in explanation
    np.testing.assert_array_equal(product, a @ b)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_row_gives_the_same_bits_wherever_it_lies(target, by_columns):
    random = np.random.default_rng(0)
    width = lanes_of(target, "f4")
    a = np.tile(random.standard_normal(39, "f4"), (53, 1))
    product, _ = multiply(target, a, random.standard_normal((39, width), "f4"), width, by_columns)
    np.testing.assert_array_equal(product, np.tile(product[0], (53, 1)))
