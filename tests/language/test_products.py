"""Whole matrix products: dots in loops, fed by pointers and by descriptors, under every option that shapes the code."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import TensorDescriptor
from tests.language.tiles import (
    UNTOUCHED,
    assert_equal,
    bf16,
    e4m3,
    named,
    positions,
    shuffled,
    small_integers,
    surrounded,
)

# Down to 1, with K tails, and with loops shorter than, as long as and longer than the ring.
RAGGED = [(130, 70, 200), (1, 1, 1), (129, 257, 65), (5, 3, 128), (70, 130, 449)]


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def operands(sizes, dtype, order):
    """Both operands as they are stored, in buffers of NaN, where "t" means transposed. Then their product."""
    m, n, k = sizes
    a, b = small_integers(m, k, dtype=dtype, most=2), small_integers(k, n, dtype=dtype, most=2, seed=1)
    filler = 99 if dtype is np.int8 else np.nan
    stored = [surrounded(each.T if letter == "t" else each, filler) for each, letter in zip((a, b), order, strict=True)]
    return *stored, product(a, b)


def result_like(expected, dtype):
    """An array for the result, and what its whole buffer must hold afterwards."""
    return surrounded(np.full(expected.shape, 5, dtype), UNTOUCHED), surrounded(expected.astype(dtype), UNTOUCHED).base


def row_stride(array):
    return (array.shape[1] + 16) // 16 * 16


@tegula.jit(do_not_specialize=["m", "n", "k"])
def by_descriptors(a, b, c, m, n, k, a_stride, b_stride, c_stride, BLOCK: tl.constexpr, ORDER: tl.constexpr):
    M: tl.constexpr = BLOCK[0]
    N: tl.constexpr = BLOCK[1]
    K: tl.constexpr = BLOCK[2]
    if ORDER[0] == "t":
        left = tl.make_tensor_descriptor(a, [k, m], [a_stride, 1], [K, M])
    else:
        left = tl.make_tensor_descriptor(a, [m, k], [a_stride, 1], [M, K])
    if ORDER[1] == "t":
        right = tl.make_tensor_descriptor(b, [n, k], [b_stride, 1], [N, K])
    else:
        right = tl.make_tensor_descriptor(b, [k, n], [b_stride, 1], [K, N])
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for inner in range(0, k, K):
        x = left.load([inner, row]).T if ORDER[0] == "t" else left.load([row, inner])
        y = right.load([column, inner]).T if ORDER[1] == "t" else right.load([inner, column])
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.make_tensor_descriptor(c, [m, n], [c_stride, 1], [M, N]).store([row, column], total.to(c.dtype.element_ty))


@tegula.jit(do_not_specialize=["m", "n", "k"])
def by_pointers(a, b, c, m, n, k, a_stride, b_stride, c_stride, BLOCK: tl.constexpr, ORDER: tl.constexpr):
    rows = (tl.program_id(0) * BLOCK[0] + tl.arange(0, BLOCK[0]))[:, None]
    columns = (tl.program_id(1) * BLOCK[1] + tl.arange(0, BLOCK[1]))[None, :]
    inner = tl.arange(0, BLOCK[2])
    a += rows + inner[None, :] * a_stride if ORDER[0] == "t" else rows * a_stride + inner[None, :]
    b += inner[:, None] + columns * b_stride if ORDER[1] == "t" else inner[:, None] * b_stride + columns
    total = tl.zeros((BLOCK[0], BLOCK[1]), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for done in range(0, k, BLOCK[2]):
        x = tl.load(a, (rows < m) & (inner[None, :] < k - done))
        y = tl.load(b, (inner[:, None] < k - done) & (columns < n))
        total += tl.dot(x, y)
        a += BLOCK[2] * a_stride if ORDER[0] == "t" else BLOCK[2]
        b += BLOCK[2] if ORDER[1] == "t" else BLOCK[2] * b_stride
    tl.store(c + rows * c_stride + columns, total, (rows < m) & (columns < n))


def check_product(kernel, sizes, dtype, order, block, options):
    a, b, expected = operands(sizes, dtype, order)
    c, buffer = result_like(expected, {np.int8: np.int32, e4m3: np.float16}.get(dtype, dtype))
    grid = (tegula.cdiv(sizes[0], block[0]), tegula.cdiv(sizes[1], block[1]))
    kernel[grid](a, b, c, *sizes, *map(row_stride, (a, b, c)), block, order, **options)
    assert_equal(c.base, buffer, named(sizes))


DESCRIPTOR_CASES = [
    (np.float16, "nt", (64, 64, 64), {"num_stages": 4}),
    (np.float16, "nn", (128, 128, 64), {"num_warps": 8}),
    (bf16, "tn", (128, 64, 32), {"num_stages": 2}),
    (bf16, "tt", (64, 128, 64), {"num_stages": 1}),
    (np.float16, "nn", (128, 256, 64), {"num_warps": 8, "num_ctas": 2, "persistent": True}),
    (np.float16, "nt", (128, 64, 64), {"num_ctas": 2}),
    (bf16, "nt", (64, 64, 128), {"persistent": True}),
    (np.float16, "nt", (192, 144, 48), {"num_warps": 12}),
    (bf16, "nn", (80, 256, 64), {"num_warps": 8, "num_ctas": 2, "persistent": True}),
    (np.float16, "nn", (16, 24, 16), {"num_warps": 2}),
    (np.float32, "nt", (64, 64, 32), {}),
    (np.float32, "nn", (128, 64, 32), {"num_warps": 8}),
    (np.float32, "tn", (64, 64, 16), {}),
    (e4m3, "nt", (64, 64, 128), {}),
    (np.int8, "nn", (64, 64, 64), {}),
]


@pytest.mark.parametrize("case", DESCRIPTOR_CASES, ids=named)
def test_ragged_products_by_descriptors(backend, case):
    for sizes in RAGGED:
        check_product(by_descriptors, sizes, *case)


POINTER_CASES = [
    (np.float16, "nn", (64, 64, 32), {}),
    (bf16, "tt", (32, 64, 64), {"num_warps": 2, "num_stages": 4}),
    (np.float32, "nn", (64, 32, 16), {"persistent": True}),
    (np.float16, "nt", (40, 72, 24), {"num_warps": 8, "num_ctas": 2}),
    (np.int8, "nt", (64, 64, 64), {"num_stages": 2}),
]


@pytest.mark.parametrize("case", POINTER_CASES, ids=named)
def test_ragged_products_by_pointers(backend, case):
    for sizes in RAGGED:
        check_product(by_pointers, sizes, *case)


@pytest.mark.parametrize("sizes", [(70, 64, 0), (0, 9, 9), (9, 0, 9)], ids=named)
def test_products_with_a_side_of_zero(backend, sizes):
    check_product(by_descriptors, sizes, *DESCRIPTOR_CASES[0])
    check_product(by_pointers, sizes, *POINTER_CASES[0])


def test_masks_without_other_give_zeros_and_not_the_nans_around(backend):
    m, n, k = (1000, 999, 1001) if backend.name in ("cpu", "gpu", "gpu80") else (100, 99, 1001)
    a, b = surrounded(np.ones((m, k), np.float16), np.nan), surrounded(np.ones((k, n), np.float16), np.nan)
    c, buffer = result_like(np.full((m, n), 1001), np.float16)
    grid = (tegula.cdiv(m, 64), tegula.cdiv(n, 64))
    by_pointers[grid](a, b, c, m, n, k, *map(row_stride, (a, b, c)), (64, 64, 32), "nn")
    assert_equal(c.base, buffer)


@tegula.jit
def wrapping(a, b, c, m, n, k, a_row, a_column, b_row, b_column):
    """The usual first matmul, whose rows and columns wrap around so that its loads need no mask for them."""
    row, column = tl.swizzle2d(tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.num_programs(1), 2)
    rows, columns, inner = row * 64 + tl.arange(0, 64), column * 64 + tl.arange(0, 64), tl.arange(0, 64)
    a += (rows % m)[:, None] * a_row + inner[None, :] * a_column
    b += inner[:, None] * b_row + (columns % n)[None, :] * b_column
    total = tl.zeros((64, 64), tl.float32)
    for step in range(tl.cdiv(k, 64)):
        x = tl.load(a, inner[None, :] < k - step * 64, other=0.0)
        total = tl.dot(x, tl.load(b, inner[:, None] < k - step * 64, other=0.0), total)
        a += 64 * a_column
        b += 64 * b_row
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


@pytest.mark.parametrize("layout", ["aligned", "long rows", "one element in"])
def test_products_of_awkwardly_placed_operands(backend, layout):
    wide = (3, 1953, 2048) if backend.name in ("cpu", "gpu", "gpu80") else (3, 161, 256)
    m, n, k = {"aligned": (144, 80, 208), "long rows": wide, "one element in": (80, 80, 96)}[layout]
    a = surrounded(small_integers(m, k, dtype=np.float16), np.nan, before=int(layout == "one element in"))
    b = surrounded(
        small_integers(k, n, dtype=np.float16, seed=1), np.nan, stride=7920 if layout == "long rows" else None
    )
    c = np.zeros((m, n), np.float32)
    wrapping[(tegula.cdiv(m, 64), tegula.cdiv(n, 64))](a, b, c, m, n, k, a.strides[0] // 2, 1, b.strides[0] // 2, 1)
    assert_equal(c, product(a, b))


@tegula.jit
def filled_with_ones(a, b, c, k):
    i, inner, total = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    for done in range(0, k, 32):
        x = tl.load(a + i[:, None] * k + (done + inner)[None, :], (done + inner < k)[None, :], other=1.0)
        y = tl.load(b + (done + inner)[:, None] * 64 + i[None, :], (done + inner < k)[:, None], other=1.0)
        total = tl.dot(x, y, total)
    tl.store(c + positions((64, 64)), total)


@pytest.mark.parametrize("k", [40, 48])
def test_a_pipelined_load_keeps_its_fill_value(backend, k):
    c = np.zeros((64, 64), np.float32)
    filled_with_ones[(1,)](np.ones((64, k), np.float16), np.ones((k, 64), np.float16), c, k, num_stages=3)
    assert c.min() == c.max() == 64


@tegula.jit(do_not_specialize=["steps"])
def sparse_product(a, b, table, c, steps, DESCRIPTORS: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        block = tl.load(table + step)
        if DESCRIPTORS:
            total = tl.dot(a.load([block * 64, 0]), b.load([step * 64, 0]), total)
        else:
            offsets = positions((64, 64))
            total = tl.dot(tl.load(a + block.to(tl.int64) * 4096 + offsets), tl.load(b + step * 4096 + offsets), total)
    tl.store(c + positions((64, 64)), total)


@pytest.mark.parametrize("steps", [0, 1, 2, 4, 7])
@pytest.mark.parametrize("descriptors", [False, True], ids=["pointers", "descriptors"])
def test_a_ring_never_runs_past_the_table_that_names_its_blocks(backend, descriptors, steps):
    a, b = (small_integers(7, 64, 64, dtype=np.float16, seed=seed) for seed in (0, 1))
    table, c = np.int32([*shuffled(7)[:steps], *[2**24] * 8]), np.ones((64, 64), np.float32)
    arrays = [TensorDescriptor.from_tensor(x.reshape(-1, 64), (64, 64)) if descriptors else x for x in (a, b)]
    sparse_product[(1,)](*arrays, table, c, steps, descriptors, num_stages=4)
    assert_equal(c, product(a[table[:steps]], b[:steps]).sum(0))


@tegula.jit
def looping_over_tiles(a, b, gate, bias, c, sums, m, k):
    """Two dots share an operand, the inner loop's length varies, and the epilogue has a bias and a reduction."""
    for tile in range(tl.program_id(0), tl.cdiv(m, 64), tl.num_programs(0)):
        first, second = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
        for inner in range(0, min(k, tile * 32), 32):
            x = a.load([tile * 64, inner])
            first = tl.dot(x, b.load([inner, 0]), first)
            second = tl.dot(x, gate.load([inner, 0]), second)
        result = tl.where(second > 0, first, 0.0) + tl.load(bias + tl.arange(0, 64))[None, :]
        c.store([tile * 64, 0], result.to(tl.float16))
        rows = tile * 64 + tl.arange(0, 64)
        tl.store(sums + rows, tl.sum(result, 1), rows < m)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_ring_runs_on_across_an_outer_loop(backend, stages):
    m, k = 440, 160
    a, b, gate = (
        small_integers(*shape, dtype=np.float16, seed=i) for i, shape in enumerate([(m, k), (k, 64), (k, 64)])
    )
    bias, c, sums = small_integers(64), np.zeros((m, 64), np.float16), np.zeros(m, np.float32)
    used = a * (np.arange(k) < np.arange(m)[:, None] // 64 * 32)
    expected = np.where(product(used, gate) > 0, product(used, b), 0) + bias
    inputs = [TensorDescriptor.from_tensor(x, block) for x, block in [(a, (64, 32)), (b, (32, 64)), (gate, (32, 64))]]
    looping_over_tiles[(2,)](*inputs, bias, TensorDescriptor.from_tensor(c, (64, 64)), sums, m, k, num_stages=stages)
    assert_equal(c, expected)
    assert_equal(sums, expected.sum(1))


@tegula.jit
def split_and_dequantised(a, packed, scales, c, k):
    total = tl.zeros((32, 64), tl.float32)
    for inner in range(tl.program_id(0) * 32, k, tl.num_programs(0) * 32):
        x = tl.load(a + tl.arange(0, 32)[:, None] * k + inner + tl.arange(0, 32))
        nibbles = tl.load(packed + (inner + tl.arange(0, 32))[:, None] // 2 * 64 + tl.arange(0, 64))
        y = (nibbles >> (tl.arange(0, 32) % 2 * 4)[:, None] & 15).to(tl.float16) - 8
        if inner != 64:
            total += tl.dot(x * 2, y) * tl.load(scales + inner // 32)
    tl.atomic_add(c + positions((32, 64)), total)


def test_operands_may_pass_through_arithmetic_and_a_dot_may_be_skipped(backend):
    a, weights, scales = (
        small_integers(32, 224, dtype=np.float16),
        shuffled(224, 64) % 16,
        shuffled(7, dtype=np.float32),
    )
    c, factors = np.zeros((32, 64), np.float32), np.repeat(scales * (np.arange(7) != 2), 32)[:, None]
    split_and_dequantised[(2,)](a, (weights[::2] | weights[1::2] << 4).astype(np.uint8), scales, c, 224)
    assert_equal(c, product(2 * a, (weights - 8) * factors))


@tegula.jit
def powers(x, w, steps):
    whole = tl.make_tensor_descriptor(x, [64 * (steps + 1), 64], [64, 1], [64, 64])
    weights = tl.load(w + positions((64, 64)))
    for step in range(steps):
        whole.store([64 * step + 64, 0], tl.dot(whole.load([64 * step, 0]), weights).to(tl.float16))


def test_a_dot_may_read_what_the_last_iteration_stored(backend):
    x, order = np.zeros((5, 64, 64), np.float16), shuffled(64)
    x[0] = small_integers(64, 64)
    powers[(1,)](x, np.eye(64, dtype=np.float16)[:, order].copy(), 4)
    assert_equal(x[1:], x[:-1, :, order])
    assert x[4].any()
