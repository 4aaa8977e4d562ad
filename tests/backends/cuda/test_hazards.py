"""Unusual kernels in which a shortcut of the back end would race, hang, or give a wrong result."""

import numpy as np
import pytest

import tegula
import tegula.language as tl

pytestmark = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def times(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


@tegula.jit
def square(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


def test_a_dot_in_a_loops_condition_leaves_the_accumulator_alone(backend):
    @tegula.jit
    def kernel(a, c):
        x, total = tl.load(square(a, 16, 16)), tl.zeros((16, 16), tl.float32)
        while tl.max(tl.dot(x, x, total)) < 20:
            total += 1
        tl.store(square(c, 16, 16), total)

    c = np.zeros((16, 16), np.float32)
    kernel[(1,)](np.ones((16, 16), np.float16), c)
    np.testing.assert_array_equal(c, 4)


def test_a_loops_body_sees_the_sum_that_its_condition_has_not(backend):
    @tegula.jit
    def kernel(a, c):
        x, total = tl.load(square(a, 16, 16)), tl.zeros((16, 16), tl.float32)
        last = total
        while tl.max(total + tl.trans(total)) < 40:
            total = tl.dot(x, x, total)
            last = total + tl.trans(total)
        tl.store(square(c, 16, 16), last)

    c = np.zeros((16, 16), np.float32)
    kernel[(1,)](np.ones((16, 16), np.float16), c)
    np.testing.assert_array_equal(c, 64)


def test_a_product_in_flight_may_start_from_a_sum_in_another_layout(backend):
    @tegula.jit
    def kernel(u, v, a, b, c, steps):
        total = tl.dot(tl.load(square(u, 64, 8)), tl.load(square(v, 8, 64)))
        for step in range(steps):
            total = tl.dot(tl.load(square(a + step * 4096, 64, 64)), tl.load(square(b + step * 4096, 64, 64)), total)
        tl.store(square(c, 64, 64), total)

    u, v, a, c = integers(64, 8), integers(8, 64), integers(3, 64, 64), np.zeros((64, 64), np.float32)
    kernel[(1,)](u, v, a, a, c, 3)
    np.testing.assert_array_equal(c, times(u, v) + times(a, a).sum(0))


def test_a_product_in_flight_keeps_its_operands_memory(backend):
    @tegula.jit
    def kernel(a, b, c):
        x, y = tl.load(square(a, 64, 64)), tl.load(square(b, 64, 64))
        first = tl.dot(x, y)
        turned = (first * 0 + tl.trans(first)).to(tl.float16)
        narrow = tl.dot(tl.load(square(a, 64, 8)), tl.load(square(b, 8, 64))).to(tl.float16)
        tl.store(square(c, 64, 64), tl.dot(narrow, y, tl.dot(turned, x)))

    a, b, c = integers(64, 64), integers(64, 64).T.copy(), np.zeros((64, 64), np.float32)
    kernel[(1,)](a, b, c)
    narrow = times(a.ravel()[:512].reshape(64, 8), b[:8])
    np.testing.assert_array_equal(c, times(narrow, b) + times(times(a, b).T, a))


@pytest.mark.parametrize("steps", [0, 1])
def test_a_ring_stops_at_an_unsigned_bound(backend, steps):
    @tegula.jit
    def kernel(a, c, count):
        total, steps = tl.zeros((16, 16), tl.float32), tl.load(count)
        for step in range(steps - steps, steps, steps - steps + 1):
            x = tl.load(square(a + step.to(tl.int32) * 256, 16, 16))
            total = tl.dot(x, x, total)
        tl.store(square(c, 16, 16), total)

    a, c = integers(16, 16), np.ones((16, 16), np.float32)
    compiled = kernel[(1,)](a, c, np.array([steps], np.uint32), num_stages=4)
    assert "ring of 4" in compiled.explain()
    np.testing.assert_array_equal(c, times(a, a) * steps)


@pytest.mark.parametrize("loaded", [False, True])
def test_narrowing_an_index_drops_its_high_bits(backend, loaded):
    @tegula.jit
    def kernel(a, c, packed, steps, LOADED: tl.constexpr):
        row = (tl.load(packed) if LOADED else packed).to(tl.int32)
        rows = tl.make_tensor_descriptor(a, [192 if LOADED else 64 + row, 128], [128, 1], [64, 64])
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            x = rows.load([row, step * 64])
            total = tl.dot(x, x, total)
        tl.store(square(c, 64, 64), total)

    a, c, packed = integers(192, 128), np.zeros((64, 64), np.float32), 7 << 32 | 64
    compiled = kernel[(1,)](a, c, np.array([packed]) if loaded else packed, 2, loaded)
    assert "load: TMA" in compiled.explain()
    np.testing.assert_array_equal(c, sum(times(x, x) for x in np.split(a[64:128], 2, 1)))


def test_a_load_waits_for_a_store_from_an_earlier_iterations_branch(backend):
    @tegula.jit
    def kernel(p, out, steps):
        at, total = tl.program_id(0) * 256 + tl.arange(0, 128), tl.zeros((128,), tl.int32)
        for step in range(steps):
            if step > 0:
                total += 1
            else:
                tl.store(p + step * 33 + at, at + 1)
            total += tl.load(p + step * 33 + at)
        tl.store(out + at, total)

    p, out = np.zeros((2, 16, 256), np.int32)
    kernel[(16,)](p, out, 3)
    np.testing.assert_array_equal(out[:, :128], p[:, :128] + p[:, 33:161] + p[:, 66:194] + 2)


def test_a_load_waits_for_a_store_of_rows_that_it_overlaps(backend):
    @tegula.jit
    def kernel(p, out, width):
        rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 64)[None, :]
        at = p + tl.program_id(0) * 256 + rows * width + columns
        tl.store(at, rows + columns + 1, columns < width)
        tl.store(out + tl.program_id(0) * 256 + rows * width + columns, tl.sum(tl.load(at), 1)[:, None], columns < 1)

    p, out = np.zeros((2, 16, 256), np.int32)
    kernel[(16,)](p, out, 21)
    np.testing.assert_array_equal(out[:, :84:21].T, [p[:, 21 * row :][:, :64].sum(1) for row in range(4)])


def test_a_load_waits_for_an_exchange_whose_answer_is_unused(backend):
    @tegula.jit
    def kernel(p, out):
        at = tl.arange(0, 128)
        tl.store(p + at, 1)
        tl.atomic_cas(p, 1, 2)
        tl.store(out + at, tl.load(p + at // 128))

    p, out = np.zeros(128, np.int32), np.zeros(128, np.int32)
    kernel[(1,)](p, out)
    np.testing.assert_array_equal(out, 2)


def test_a_program_that_spins_on_a_relaxed_atomic_is_not_made_persistent(backend):
    @tegula.jit
    def kernel(arrived):
        tl.atomic_add(arrived, 1, sem="relaxed")
        while tl.atomic_add(arrived, 0, sem="relaxed") < tl.num_programs(0):
            pass

    arrived = np.zeros(1, np.int32)
    kernel[(12,)](arrived, persistent=True)
    assert arrived[0] == 12


def test_a_scan_across_warps_is_read_after_it_is_done(backend):
    @tegula.jit
    def kernel(p, out):
        sums = tl.cumsum(tl.load(square(p, 4, 128)), 0)
        tl.store(out, tl.sum(sums[:, None, :] * tl.arange(0, 4)[None, :, None]))

    p, out = integers(4, 128, dtype=np.int32), np.zeros(1, np.int32)
    kernel[(1,)](p, out)
    assert out[0] == 6 * p.cumsum(0).sum()


@tegula.jit
def product(a, b, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(square(a + step * M * K, M, K)), tl.load(square(b + step * K * N, K, N)), total)
    tl.store(square(c, M, N), total)


def multiply(m, n, **options):
    a, b, c = integers(2, m, 16), integers(2, 16, n), np.zeros((m, n), np.float32)
    compiled = product[(1,)](a, b, c, 2, m, n, 16, **options)
    np.testing.assert_array_equal(c, times(a, b).sum(0))
    return compiled


@pytest.mark.parametrize(
    ("m", "n", "warps", "limit"), [(256, 256, 16, None), (256, 256, 32, None), (192, 208, 12, None), (64, 64, 4, 16)]
)
def test_a_product_fits_the_registers_that_a_thread_may_have(backend, m, n, warps, limit):
    multiply(m, n, num_warps=warps, maxnreg=limit)


@pytest.mark.parametrize(("m", "fences"), [(32, 1), (64, 0)])
def test_tma_refills_a_stage_that_threads_read_only_after_a_fence(backend, m, fences):
    compiled = multiply(m, 16)
    assert "load: TMA" in compiled.explain()
    loop = compiled.asm["cuda"].partition("barrier_wait(full")[2].partition("store_shared")[0].partition("stmatrix")[0]
    assert loop.count("fence_async_proxy();") == fences


@pytest.mark.parametrize(("chain", "length"), [("mask", 600), ("least", 30), ("greatest", 300)])
def test_a_long_unrolled_chain_may_lead_to_a_dots_load(backend, chain, length):
    @tegula.jit
    def kernel(a, c, n, CHAIN: tl.constexpr, LENGTH: tl.constexpr):
        first, mask, total = n - 2, tl.arange(0, 16)[:, None] < 16 * n, tl.zeros((16, 16), tl.float32)
        for index in tl.static_range(LENGTH):
            if CHAIN == "mask":
                mask &= mask & (n > 0)
            else:
                first = min(first, max(first, index)) if CHAIN == "least" else max(first - index, first)
        for step in range(n):
            x = tl.load(square(a + (first + step) * 256, 16, 16), mask)
            total = tl.dot(x, x, total)
        tl.store(square(c, 16, 16), total)

    a, c = integers(2, 16, 16), np.zeros((16, 16), np.float32)
    kernel[(1,)](a, c, 2, chain, length)
    np.testing.assert_array_equal(c, times(a, a).sum(0))


@pytest.mark.parametrize(("by", "shared"), [(16, "columns"), (128, "rows")])
def test_blocks_of_a_cluster_do_not_overwrite_each_other(backend, by, shared):
    @tegula.jit
    def kernel(a, b, c, steps, BY: tl.constexpr):
        for step in range(steps):
            sums = tl.dot(tl.load(square(a + step * 2048, 128, 16)), tl.load(square(b, 16, 64)))
            tl.store(square(c + step * BY * 64, 128, 64), sums)

    a, b, (c, expected) = integers(3, 128, 16), integers(16, 64), np.zeros((2, 384, 64), np.float32)
    assert f"2 blocks share the {shared}" in kernel[(1,)](a, b, c, 3, by, num_ctas=2).explain()
    for step in range(3):
        expected[step * by :][:128] = times(a[step], b)
    np.testing.assert_array_equal(c, expected)
