"""The loop scheduler: each kind of loop keeps its rings, and gives the same result as it would without them."""

import numpy as np
import pytest

import tegula
import tegula.language as tl

pytestmark = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def times(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def remarks(compiled, *expected):
    explanation = compiled.explain()
    assert all(remark in explanation for remark in expected), explanation
    assert "serialized" not in explanation


@tegula.jit
def square(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@tegula.jit
def step_product(a, b, step, total):
    return tl.dot(tl.load(square(a + step * 4096, 64, 64)), tl.load(square(b + step * 4096, 64, 64)), total)


@pytest.mark.parametrize("warps", [2, 4])
@pytest.mark.parametrize(("kind", "taken"), [("while", range(7)), ("break", range(2)), ("if", [0, 1, 3, 4, 6])])
def test_irregular_loops_have_a_producer_or_at_least_tma(backend, kind, taken, warps):
    @tegula.jit
    def kernel(a, b, c, wanted, steps, KIND: tl.constexpr):
        total = tl.zeros((64, 64), tl.float32)
        if KIND == "while":
            step = 0
            while step < steps:
                total = step_product(a, b, step, total)
                step += 1
        else:
            for step in range(steps):
                if KIND == "break":
                    if tl.load(wanted + step) == 0:
                        break
                    total = step_product(a, b, step, total)
                elif tl.load(wanted + step) != 0:
                    total = step_product(a, b, step, total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(7, 64, 64), integers(8, 64, 64), np.zeros((64, 64), np.float32)
    options = {"num_warps": warps, "binding_hints": True}
    compiled = kernel[(1,)](a, b, c, np.array([1, 1, 0, 1, 1, 0, 1], np.int32), 7, kind, **options)
    remarks(compiled, "ring of 3 stages, by a producer" if warps == 4 else "no producer, because no dot uses wgmma")
    np.testing.assert_array_equal(c, sum(times(a[step], b[step]) for step in taken))


@pytest.mark.parametrize("options", [{}, {"persistent": True}, {"num_warps": 2, "binding_hints": True}])
def test_gathered_rows_do_not_cost_the_other_factor_its_tma(backend, options):
    @tegula.jit
    def kernel(a, b, c, tokens, experts, k):
        rows, inner = tl.load(tokens + tl.program_id(0) * 64 + tl.arange(0, 64)), tl.arange(0, 64)
        b += tl.load(experts + tl.program_id(0)) * k * 64
        total = tl.zeros((64, 64), tl.float32)
        for done in range(0, k, 64):
            x = tl.load(a + rows[:, None] * k + done + inner[None, :], inner[None, :] < k - done)
            total = tl.dot(x, tl.load(square(b + done * 64, 64, 64), inner[:, None] < k - done), total)
        tl.store(square(c + tl.program_id(0) * 4096, 64, 64), total)

    a, b, c = integers(50, 272), integers(3, 272, 64), np.zeros((9, 64, 64), np.float32)
    tokens, experts = np.abs(integers(9, 64, dtype=np.int32)) * 16, np.arange(9, dtype=np.int32) % 3
    remarks(kernel[(9,)](a, b, c, tokens, experts, 272, **options), "cp.async into a ring", "TMA into a ring")
    np.testing.assert_array_equal(c, times(a[tokens], b[experts]))


@pytest.mark.parametrize("backwards", [False, True])
def test_tma_serves_sequences_whose_lengths_are_loaded(backend, backwards):
    @tegula.jit
    def kernel(a, c, ends, width):
        begin, end = tl.load(ends + tl.program_id(0)), tl.load(ends + tl.program_id(0) + 1)
        total, columns = tl.zeros((64, 64), tl.float32), tl.arange(0, 64)[None, :]
        for step in range(4):
            rows = (step * 32 + tl.arange(0, 32))[:, None]
            x = tl.load(a + (begin + rows) * width + columns, (rows < end - begin) & (columns < width))
            total = tl.dot(tl.trans(x), x, total)
        tl.store(square(c + tl.program_id(0) * 4096, 64, 64), total)

    a, c, ends = integers(200, 48), np.zeros((4, 64, 64), np.float32), np.array([0, 1, 1, 97, 200], np.int32)
    # The argument of an array that runs backwards points to its last row.
    first, shift = (a[::-1], 199) if backwards else (a, 0)
    remarks(kernel[(4,)](first, c, ends - shift, 48), "TMA into a ring")
    for sums, begin, end in zip(c, ends, ends[1:], strict=False):
        np.testing.assert_array_equal(sums, np.pad(times(a[begin:end].T, a[begin:end]), (0, 16)))


@pytest.mark.parametrize("steps", [0, 6])
@pytest.mark.parametrize(("warps", "how"), [(4, "TMA"), (2, "TMA"), (4, "cp.async")])
def test_a_ring_follows_pointers_that_jump_by_loaded_amounts(backend, warps, how, steps):
    @tegula.jit
    def kernel(a, c, jumps, steps, HOW: tl.constexpr):
        pointers, total = square(a, 64, 64), tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            x = tl.load(pointers, tl.arange(0, 64)[:, None] != 64 + steps if HOW == "cp.async" else True)
            total = tl.dot(x, x, total)
            pointers += tl.load(jumps + step) * 4096
        tl.store(square(c, 64, 64), total + tl.load(pointers))

    a, c, jumps = integers(6, 64, 64), np.zeros((64, 64), np.float32), np.array([3, -2, 4, -1, 0, -3], np.int32)
    remarks(kernel[(1,)](a, c, jumps, steps, how, num_warps=warps, binding_hints=True), f"{how} into a ring of 3")
    *visited, last = np.cumsum([0, *jumps[:steps]])
    np.testing.assert_array_equal(c, sum(times(a[at], a[at]) for at in visited) + a[last])


@pytest.mark.parametrize("steps", [0, 5])
def test_pages_scales_and_long_rows_start_early(backend, steps):
    @tegula.jit
    def kernel(a, c, pages, scales, steps):
        at, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            rows = tl.load(pages + step * 4 + at // 16) * 16 + at % 16
            x = tl.load(a + rows[:, None] * 64 + at[None, :])
            down = tl.load(scales + step * 64 + at, at < 60, -2.0)
            total += tl.dot(x, x) * down[:, None] * tl.load(scales + step * 64 + at)[None, :] * tl.load(scales + step)
        tl.store(square(c, 64, 64), total)

    a, c, scales = integers(4, 16, 64), np.zeros((64, 64), np.float32), integers(5, 64, dtype=np.float32)
    pages = np.abs(integers(5, 4, dtype=np.int32))
    compiled = kernel[(1,)](a, c, pages, scales, steps)
    assert compiled.explain().count("one trip ahead") == 3
    assert compiled.explain().count("cp.async into a ring") == 2
    assert compiled.metadata.shared < 3 * (8192 + 2048)
    expected = np.zeros_like(c)
    for step in range(steps):
        x, down = a[pages[step]].reshape(64, 64), np.where(np.arange(64) < 60, scales[step], -2)
        expected += times(x, x) * down[:, None] * scales[step] * scales[0, step]
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_loop_over_rows_loads_the_next_one_while_it_reduces(backend, stages):
    @tegula.jit
    def kernel(x, out, rows):
        at = tl.arange(0, 512)
        for row in range(rows):
            values = tl.load(x + row * 500 + at, at < 500, -float("inf"))
            tl.store(out + row * 500 + at, values - tl.max(values), at < 500)

    x, out = integers(5, 500, dtype=np.float32) - 9, np.zeros((5, 500), np.float32)
    remarks(kernel[(1,)](x, out, 5, num_stages=stages), "one trip ahead")
    np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))


@pytest.mark.parametrize("polls", [False, True])
def test_an_atomic_holds_back_other_arrays_only_where_the_program_looks_at_it(backend, polls):
    @tegula.jit
    def kernel(a, b, c, count, steps, POLLS: tl.constexpr):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            seen = tl.atomic_add(count, 1, scope="sys")
            if POLLS and seen < 0:
                total += 1
            total = step_product(a, b, step, total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(4, 64, 64), integers(5, 64, 64), np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, np.zeros(1, np.int32), 4, polls)
    remarks(compiled, "not started early, because the atomic" if polls else "ring of 3 stages, by a producer")
    np.testing.assert_array_equal(c, times(a, b[:4]).sum(0))


@pytest.mark.parametrize(("steps", "stages"), [(1, 1), (2, 2), (3, 3), (9, 5)])
def test_a_short_loop_has_no_more_stages_than_trips(backend, steps, stages):
    @tegula.jit
    def kernel(a, b, c, STEPS: tl.constexpr):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(STEPS):
            total = step_product(a, b, step, total)
        tl.store(square(c, 64, 64), total)

    a, c = integers(steps, 64, 64), np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, a, c, steps, num_stages=5)
    assert compiled.metadata.shared // 16384 == stages
    np.testing.assert_array_equal(c, times(a, a).sum(0))


@pytest.mark.parametrize("waits", ["never", "by a load", "in PTX"])
def test_programs_that_may_wait_for_each_other_keep_their_own_blocks(backend, waits):
    @tegula.jit
    def kernel(q, k, c, flags, steps, WAITS: tl.constexpr):
        x = tl.load(square(q, 128, 64))
        total = tl.zeros((128, 64), tl.float32)
        for step in range(steps):
            y = tl.load(square(k + step * 4096, 64, 64))
            total = tl.dot(tl.dot(x, y).to(tl.float16), y, total)
        flag = flags + tl.program_id(0) + 1
        if WAITS == "by a load":
            while tl.load(flag, cache_modifier=".cv") == 0:
                pass
        elif WAITS == "in PTX":
            spin = "{ .reg .pred p; again: ld.acquire.gpu.u32 $0, [$1]; setp.eq.u32 p, $0, 0; @p bra again; }"
            tl.inline_asm_elementwise(spin, "=r,l", [flag], dtype=tl.int32, is_pure=False, pack=1)
        tl.store(square(c, 128, 64), total)

    arrays = integers(128, 64), integers(3, 64, 64), np.zeros((128, 64), np.float32), np.ones(2, np.int32)
    compiled = kernel.warmup(*arrays, 3, waits, num_warps=8, grid=(1,))
    remarks(compiled, "the groups of warps take turns")
    assert compiled.artifact.cuda.persistent == (waits == "never")


def test_a_row_that_is_changed_in_place_is_only_asked_into_l2(backend):
    @tegula.jit
    def kernel(x, rows, stride):
        at = tl.arange(0, 1024)
        for row in range(rows):
            values = tl.load(x + row * stride + at, at < 1008, 0.0)
            tl.store(x + row * stride + at, values + tl.max(values), at < 1008)

    x = integers(4 * 512 + 1008, dtype=np.float32)
    expected = x.copy()
    for row in range(5):
        expected[row * 512 :][:1008] += expected[row * 512 :][:1008].max()
    remarks(kernel[(1,)](x, 5, 512), "into L2 two trips ahead", "may write what it reads")
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("grid", [(3, 1), (7, 9), (8, 70)])
def test_a_persistent_block_pairs_long_programs_with_short_ones(backend, grid):
    @tegula.jit
    def kernel(a, c):
        total = tl.zeros((16, 16), tl.float32)
        for step in range(tl.program_id(0) + 1):
            x = tl.load(square(a + step * 256, 16, 16))
            total = tl.dot(x, x, total)
        tl.atomic_add(square(c + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 256, 16, 16), total)

    a, c = integers(grid[0], 16, 16), np.zeros((*grid[::-1], 16, 16), np.float32)
    assert "from_both_ends" in kernel[grid](a, c, persistent=True, num_warps=1).asm["cuda"]
    np.testing.assert_array_equal(c, np.broadcast_to(times(a, a).cumsum(0), c.shape))


def test_a_branch_that_only_chooses_a_mask_keeps_the_ring_even_with_a_hint_of_one_stage(backend):
    @tegula.jit
    def kernel(a, c, rows):
        total = tl.zeros((64, 64), tl.float32)
        for first in range(0, rows, 32):
            if first + 32 > rows:
                x = tl.load(square(a + first * 64, 32, 64), first + tl.arange(0, 32)[:, None] < rows, 0.0)
            else:
                x = tl.load(square(a + first * 64, 32, 64))
            total = tl.dot(tl.trans(x), x, total)
        tl.store(square(c, 64, 64), total)

    a, c = integers(100, 64), np.zeros((64, 64), np.float32)
    remarks(kernel[(1,)](a, c, 100, num_stages=1), "into a ring of 2 stages")
    np.testing.assert_array_equal(c, times(a.T, a))


@pytest.mark.parametrize("warps", [2, 4])
def test_the_rings_of_a_branchs_two_arms_share_their_memory(backend, warps):
    @tegula.jit
    def kernel(a, b, c, steps):
        total = tl.zeros((64, 64), tl.float32)
        if tl.program_id(0) == 0:
            for step in range(steps):
                x = tl.load(square(a + step * 4096, 64, 64))
                total = tl.dot(x, x, total)
        else:
            for step in range(steps):
                total = step_product(a, b, step, total)
        tl.store(square(c + tl.program_id(0) * 4096, 64, 64), total)

    a, b, c = integers(5, 64, 64), integers(6, 64, 64)[:5], np.zeros((2, 64, 64), np.float32)
    compiled = kernel[(2,)](a, b, c, 5, num_warps=warps, binding_hints=True)
    assert compiled.metadata.shared < 4 * 16384
    np.testing.assert_array_equal(c, [times(a, a).sum(0), times(a, b).sum(0)])


def test_an_index_under_a_branch_is_loaded_after_the_store_to_it(backend):
    @tegula.jit
    def kernel(a, c, index, steps):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            if step != 1:
                x = tl.load(square(a + step * 4096, 64, 64))
                tl.store(index, step)
                total = tl.dot(x, tl.load(square(a + tl.load(index) * 4096, 64, 64)), total)
        tl.store(square(c, 64, 64), total)

    a, c = integers(4, 64, 64), np.zeros((64, 64), np.float32)
    kernel[(1,)](a, c, np.array([1], np.int32), 4)
    np.testing.assert_array_equal(c, times(a, a)[[0, 2, 3]].sum(0))


@pytest.mark.parametrize("columns", [64, 128])
def test_a_strided_row_is_loaded_once_by_each_warp(backend, columns):
    @tegula.jit
    def kernel(a, b, c, scales, steps, N: tl.constexpr):
        total, at = tl.zeros((64, N), tl.float32), tl.arange(0, N)
        for step in range(steps):
            sums = tl.dot(tl.load(square(a + step * 4096, 64, 64)), tl.load(square(b + step * 64 * N, 64, N)))
            total += sums * (tl.load(scales + (step * N + at) * 3, at < 61, 1.0) + 1)[None, :]
        tl.store(square(c, 64, N), total)

    a, b, c = integers(4, 64, 64), integers(4, 64, columns), np.zeros((64, columns), np.float32)
    scales = integers(4, 1, columns, 3, dtype=np.float32)
    compiled = kernel[(1,)](a, b, c, scales, 4, columns)
    assert compiled.asm["ptx"].count("ld.global") <= 2 * columns // 32  # before the loop, and in it
    assert compiled.asm["ptx"].count("shfl.sync.idx") >= columns // 4
    factors = np.where(np.arange(columns) < 61, scales[..., 0], 1) + 1
    np.testing.assert_array_equal(c, (times(a, b) * factors).sum(0))


@pytest.mark.parametrize("steps", [0, 2, 4])
def test_rows_of_any_length_come_a_trip_ahead_where_the_place_jumps(backend, steps):
    @tegula.jit
    def kernel(a, scales, c, jumps, length, steps):
        side = tl.arange(0, 64)
        square = side[:, None] * 64 + side[None, :]
        total = tl.zeros((64, 64), tl.float32)
        start = 0
        for step in range(steps):
            x = tl.load(a + start * 64 + square)
            scale = tl.load(scales + 1 + start + side, start + side < length, 5.0)
            total += tl.dot(x, x) * scale[None, :]
            start += tl.load(jumps + step) * 64
        tl.store(c + square, total + start)

    a, scales, c = integers(4, 64, 64), integers(240, dtype=np.float32), np.zeros((64, 64), np.float32)
    jumps = np.array([3, -2, 1, -1], np.int32)
    remarks(kernel[(1,)](a, scales, c, jumps, 239, steps), "one trip ahead")
    *visited, last = np.cumsum([0, *jumps[:steps]])
    padded = np.concatenate([scales[1:], np.full(17, 5.0)]).reshape(4, 64)
    np.testing.assert_array_equal(
        c, sum(times(a[at], a[at]) * padded[at] for at in visited) + np.full((64, 64), last * 64)
    )
