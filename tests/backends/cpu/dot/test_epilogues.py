"""A dot stores its own result only where nobody could tell."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends import Backend
from tests.backends.cpu.dot.test_products import SUMS, on_x86, whole_numbers
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for

BY_THE_DOT = "store: done by the dot"


@tegula.jit
def sums_of(a, b, m, n, k, total, K: tl.constexpr):
    rows = tl.arange(0, total.shape[0])[:, None]
    columns = tl.arange(0, total.shape[1])[None, :]
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    return total


@tegula.jit
def layer(a, b, c, bias, scales, m, n, k, strides, floor, M: tl.constexpr, N: tl.constexpr):
    total = sums_of(a, b, m, n, k, tl.zeros((M, N), bias.dtype.element_ty), 32)
    rows = tl.arange(0, M)
    columns = tl.arange(0, N)
    total = total * tl.load(scales + rows, rows < m)[:, None] + tl.load(bias + columns, columns < n)[None, :]
    pointers = c + rows[:, None] * strides[0] + columns[None, :] * strides[1]
    tl.store(pointers, tl.where(total < floor, 0, total), (rows[:, None] < m) & (columns[None, :] < n))


@pytest.mark.parametrize(
    ("target", "dtype", "result", "tile"),
    [
        *((target, "f4", "bfloat16", (128, 128)) for target in TARGETS),
        ("cpu", "f8", "f8", (32, 24)),
        ("cpu", "f4", "f4", (20, 88)),
        ("cpu", "i1", "i4", (32, 128)),
        pytest.param("cpu:avx512bf16", "bfloat16", "f2", (20, 64), marks=on_x86),
        pytest.param("cpu:amx", "bfloat16", "bfloat16", (48, 80), marks=on_x86),
        pytest.param("cpu:amx", "i1", "i4", (128, 64), marks=on_x86),
    ],
)
def test_every_edge_is_stored_and_nothing_beside_it(target, dtype, result, tile):
    random = np.random.default_rng(0)
    sides = [tile, *((random.integers(2, tile[0]), width) for width in range(3, tile[1], 13))]
    for (m, n), k in zip(sides, [66, 0, 31, 2, 32, 70] * 2, strict=False):
        a = whole_numbers((m, 70), dtype)[:, :k].copy()
        b = whole_numbers((70, n), dtype, seed=1)[:k]
        bias, scales = (whole_numbers((2, side), SUMS.get(dtype, "f4"))[1] for side in (n, m))
        frame = np.full((m + 8, n + 20), 7, result)
        expected = frame.copy()
        exact = a.astype(int) @ b.astype(int) * scales[:, None] + bias
        expected[:m, :n] = np.where(exact < -5, 0, exact)
        with host_arrays_on(device_for(target)):
            compiled = layer[(1,)](a, b, frame, bias, scales, int(m), n, k, (n + 20, 1), -5, *tile)
        assert BY_THE_DOT in compiled.explain()
        np.testing.assert_array_equal(frame, expected)


def test_a_stride_that_is_not_1_is_left_to_the_loops():
    a = whole_numbers((32, 40), "f4")
    b = whole_numbers((40, 64), "f4", seed=1)
    c = np.zeros((64, 32), "f4")
    layer[(1,)](a, b, c, np.zeros(64, "f4"), np.ones(32, "f4"), 32, 64, 40, (1, 32), -1e9, 32, 64)
    np.testing.assert_array_equal(c.T, a @ b)


@tegula.jit
def watched(a, b, c, other, WAY: tl.constexpr):
    offsets = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    trips = 0.0
    for _ in range(2):
        total = tl.dot(tl.load(a + offsets), tl.load(b + offsets), total)
        trips += 1
        if WAY == "read in the loop":
            trips += tl.load(c + 200)
        if WAY == "written in the loop":
            tl.store(c + 200, 5.0)
        if WAY == "summed in the loop":
            trips += tl.max(total)
    if WAY == "read between":
        total += tl.load(c + tl.arange(0, 128))[None, :]
    if WAY == "written between":
        tl.store(c + 200, 5.0)
    if WAY == "times the trips":
        total *= trips
    if WAY == "stored twice":
        tl.store(other + offsets, total)
    tl.store(a + offsets if WAY == "over a factor" else c + offsets, total, WAY != "masked" or offsets % 3 > 0)
    tl.store(other, trips)


@pytest.mark.parametrize(
    "way",
    [
        *("plain", "read in the loop", "written in the loop", "summed in the loop", "read between"),
        *("written between", "times the trips", "stored twice", "over a factor", "masked"),
    ],
)
def test_a_store_keeps_its_place_wherever_that_shows(way):
    arrays = [whole_numbers((128, 128), "f4", seed=seed) for seed in range(4)]
    expected = [each.copy() for each in arrays]
    compiled = watched[(1,)](*arrays, way)
    with host_arrays_on(Backend("interpreter").device):
        watched[(1,)](*expected, way)
    np.testing.assert_array_equal(arrays, expected)
    assert (BY_THE_DOT in compiled.explain()) == (way == "plain")


def test_a_result_that_is_also_a_factor_is_stored_last():
    a, b, other = (whole_numbers((128, 128), "f4", seed=seed) for seed in range(3))
    expected = 2 * a @ b
    watched[(1,)](a, b, b, other, "plain")
    np.testing.assert_array_equal(b, expected)


@tegula.jit
def capped_product(a, b, c, CAP: tl.constexpr):
    rows = tl.arange(0, 32)[:, None]
    columns = tl.arange(0, 128)[None, :]
    right = tl.load(b + tl.arange(0, 128)[:, None] * 128 + columns)
    total = tl.dot(tl.load(a + rows * 128 + columns), right)
    tl.store(c + rows * 128 + columns, tl.minimum(total, CAP))


def test_a_dot_outside_a_loop_does_not_overwrite_the_factor_that_it_reads_in_place():
    a = whole_numbers((32, 128), "f4")
    b = whole_numbers((128, 128), "f4", seed=1)
    expected = np.minimum(a @ b, 100)
    capped_product[(1,)](a, b, a, 100.0)
    np.testing.assert_array_equal(a, expected)


def test_an_epilogue_takes_a_huge_constant():
    a = whole_numbers((32, 128), "f4") * np.float32(2**60)
    b = whole_numbers((128, 128), "f4", seed=1)
    c = np.zeros_like(a)
    compiled = capped_product[(1,)](a, b, c, 2.0**66)
    assert BY_THE_DOT in compiled.explain()
    np.testing.assert_array_equal(c, np.minimum(a @ b, 2.0**66))
