"""At an edge, a dot leaves out what no store can show, and nothing else."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.dot.test_products import SUMS, on_x86, whole_numbers
from tests.backends.cpu.elements.test_memory import fenced
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import SimulatedCpu, Tiles, device_for


@tegula.jit
def masked_product(a, b, c, m, n, k, turned: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
        offsets = depth[:, None] + columns * k if turned else depth[:, None] * n + columns
        right = tl.load(b + offsets, (depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total + 1, (rows < tl.maximum(m, 0)) & (columns < n))


@pytest.mark.parametrize(
    ("target", "dtype", "tile", "turned"),
    [
        ("cpu", "f4", (128, 80, 128), False),
        ("cpu", "i1", (20, 48, 32), True),
        ("cpu", "f4", (16, 256, 16), False),
        ("cpu", "f4", (7, 12, 128), True),
        pytest.param("cpu:amx", "bfloat16", (48, 48, 64), False, marks=on_x86),
        pytest.param("cpu:avxvnni", "i1", (8, 16, 32), False, marks=on_x86),
    ],
)
def test_every_edge_gives_the_exact_product(target, dtype, tile, turned):
    random = np.random.default_rng(0)
    for seed in range(4):
        m, n, k = (int(random.integers(1, side + 1)) | 2 for side in tile)
        m = min(m, tile[0])
        n = min(n, tile[1])
        k += seed % 2 * tile[2]
        a = whole_numbers((m, k), dtype, seed=seed)
        b = whole_numbers((k, n), dtype, "F" if turned else "C", seed)
        c = np.zeros((m, n), SUMS.get(dtype, "f4"))
        with host_arrays_on(device_for(target)):
            masked_product[(1,)](a, b, c, m, n, k, turned, *tile)
        np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int) + 1)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "i1"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_thin_product_reads_nothing_past_the_end_of_b(target, dtype, turned):
    for n, k in (64, 32), (63, 32), (64, 31), (65, 33), (3, 3), (255, 131):
        a = whole_numbers((2, k), dtype)
        b = whole_numbers((k, n), dtype)
        c = np.zeros((2, n), SUMS.get(dtype, "f4"))
        with host_arrays_on(device_for(target)):
            masked_product[(1,)](a, fenced(b.T if turned else b, at_end=True), c, 2, n, k, turned, 2, 256, 64)
        np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int) + 1)


@tegula.jit
def strided_edge(a, b, c, sides, a_strides, b_strides, N: tl.constexpr = 128):
    m, n, k = sides
    rows = tl.arange(0, 32)[:, None]
    columns = tl.arange(0, N)[None, :]
    depth = tl.arange(0, 128)
    left = tl.load(a + rows * a_strides[0] + depth[None, :] * a_strides[1], (rows < m) & (depth[None, :] < k), 0)
    right = tl.load(b + depth[:, None] * b_strides[0] + columns * b_strides[1], (depth[:, None] < k) & (columns < n), 0)
    tl.store(c + rows * n + columns, tl.dot(left, right), (rows < m) & (columns < n))


@on_x86
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", "f4"),
        ("cpu:avx2", "i1"),
        ("cpu:avxvnni", "i1"),
        ("cpu:avx512vnni", "i1"),
        ("cpu:avx512bf16", "bfloat16"),
        ("cpu:amx", "bfloat16"),
    ],
)
def test_a_product_reads_nothing_past_an_edge(target, dtype, orders):
    """One bfloat16 factor is subnormal, so that its lost products are added too."""
    scales = [2.0**-133, 2.0**100] if dtype == "bfloat16" else [1, 1]
    for m, n, k in (32, 128, 128), (17, 64, 64), (16, 65, 68), (31, 19, 67), (2, 2, 3):
        a = whole_numbers((m, k), dtype, orders[0])
        b = whole_numbers((k, n), dtype, orders[1])
        scales.reverse()
        factors = [(each.astype("f8") * by).astype(dtype) for each, by in zip((a, b), scales, strict=True)]
        stored = [fenced(each.ravel("K"), at_end=True) for each in factors]
        strides = [tuple(stride // each.itemsize for stride in each.strides) for each in factors]
        c = np.zeros((m, n), SUMS.get(dtype, "f4"))
        with host_arrays_on(device_for(target)):
            strided_edge[(1,)](*stored, c, (m, n, k), *strides)
        np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int) * np.prod(scales))


@pytest.mark.parametrize("target", TARGETS)
def test_an_a_by_columns_is_not_read_past_its_end(target):
    for m, k in (32, 128), (17, 64), (31, 67), (2, 3):
        a = whole_numbers((m, k), "f4", "F")
        b = whole_numbers((k, 19), "f4")
        c = np.zeros((m, 19), "f4")
        with host_arrays_on(device_for(target)):
            compiled = strided_edge[(1,)](fenced(a.T, at_end=True), b, c, (m, 19, k), (1, m), (19, 1), N=32)
        assert "A read in place" in compiled.explain()
        np.testing.assert_array_equal(c, a @ b)


@on_x86
@pytest.mark.parametrize(
    ("sides", "count"), [((128, 64, 96), 96), ((20, 64, 96), 24), ((128, 20, 96), 48), ((128, 64, 20), 32)]
)
def test_a_short_side_takes_fewer_instructions(sides, count, monkeypatch):
    multiplications = []
    monkeypatch.setattr(Tiles, "_multiply", lambda *_: multiplications.append(None))
    a = np.ones((128, 128), "bfloat16")
    with host_arrays_on(SimulatedCpu("cpu:amx")):
        masked_product[(1,)](a, a, np.ones(a.shape, np.float32), *sides, False, 128, 64, 96)
    assert len(multiplications) == count


@tegula.jit
def shows_hidden_elements(a, b, c, limit, WAY: tl.constexpr):
    index = tl.arange(0, 32)
    rows = index[:, None]
    offsets = rows * 32 + index[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for trip in range(2):
        total = tl.dot(tl.load(a + offsets), tl.load(b + offsets), total)
        if WAY == "a later trip":
            tl.store(c + offsets, total, rows < limit + 31 * trip)
    if WAY == "a second store":
        tl.store(c + offsets, total, rows >= limit)
    elif WAY == "a reduction":
        total += tl.sum(total, 0)[None, :]
    elif WAY == "a transposition":
        total = total.T
    elif WAY == "another dot":
        total = tl.dot(tl.load(a + offsets), total)
    tl.store(c + offsets, total, rows < limit)


@pytest.mark.parametrize("way", ["a later trip", "a second store", "a reduction", "a transposition", "another dot"])
def test_masked_rows_that_show_in_another_way_are_computed(way):
    a = whole_numbers((32, 32), "f4")
    b = whole_numbers((32, 32), "f4", seed=1)
    c = np.zeros((32, 32), np.float32)
    shows_hidden_elements[(1,)](a, b, c, 2, way)
    total = 2 * a @ b
    first_rows = {"a reduction": total + total.sum(0), "a transposition": total.T, "another dot": a @ total}
    np.testing.assert_array_equal(c[:2], first_rows.get(way, total)[:2])
    np.testing.assert_array_equal(c[2:], 0 if way in first_rows else total[2:])


@tegula.jit
def filled_product(a, b, c, a_depth, b_depth, FILL: tl.constexpr):
    index = tl.arange(0, 32)
    offsets = index[:, None] * 32 + index[None, :]
    left = tl.load(a + offsets, index[None, :] < a_depth, FILL)
    right = tl.load(b + offsets, index[:, None] < b_depth, FILL)
    tl.store(c + offsets, tl.dot(left, right))


@pytest.mark.parametrize(("depths", "fill", "expected"), [((2, 2), 0, 2), ((2, 2), 1, 32), ((2, 31), 0, np.nan)])
def test_steps_along_k_are_left_out_only_where_both_factors_are_zero(depths, fill, expected):
    a, b, c = (np.ones((32, 32), np.float32) for _ in range(3))
    b[30] = np.inf
    filled_product[(1,)](a, b, c, *depths, fill)
    np.testing.assert_array_equal(c, expected)


@tegula.jit
def bounded_by_a_later_load(a, c, limits, written):
    rows = tl.arange(0, 64)[:, None]
    offsets = rows * 32 + tl.arange(0, 32)[None, :]
    total = tl.dot(tl.load(a + offsets), tl.full((32, 32), 1, tl.bfloat16))
    tl.store(written, 64)
    tl.store(c + offsets, total, rows < tl.load(limits))


@on_x86
@pytest.mark.parametrize(("is_written", "count"), [(False, 4), (True, 8)])
def test_a_bound_is_loaded_early_unless_the_kernel_may_change_it(is_written, count, monkeypatch):
    multiplications = []
    monkeypatch.setattr(Tiles, "_multiply", lambda *_: multiplications.append(None))
    limits = np.array([20], np.int32)
    written = limits if is_written else limits.copy()
    with host_arrays_on(SimulatedCpu("cpu:amx")):
        bounded_by_a_later_load[(1,)](np.ones((64, 32), "bfloat16"), np.ones((64, 32), np.float32), limits, written)
    assert len(multiplications) == count
