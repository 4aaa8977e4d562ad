import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, bf16, named, positions, shuffled, small_integers


@tegula.jit
def integer_atomics(cells, operands, olds, N: tl.constexpr):
    i = tl.arange(0, N)
    for t in tl.static_range(len(cells)):
        at, x, old, mask = cells[t] + i, tl.load(operands[t] + i), olds[t] + i, i % 5 != 0
        tl.store(old, tl.atomic_add(at, x, mask), mask)
        tl.store(old + N, tl.atomic_min(at + N, x, mask, sem="relaxed"), mask)
        tl.store(old + 2 * N, tl.atomic_max(at + 2 * N, x, mask, sem="acquire"), mask)
        tl.store(old + 3 * N, tl.atomic_and(at + 3 * N, x, mask, sem="release"), mask)
        tl.store(old + 4 * N, tl.atomic_or(at + 4 * N, x, mask, scope="cta"), mask)
        tl.store(old + 5 * N, tl.atomic_xor(at + 5 * N, x, mask, scope="sys"), mask)
        tl.store(old + 6 * N, tl.atomic_xchg(at + 6 * N, x, mask), mask)


def test_each_integer_atomic_updates_and_returns_the_old_value(backend):
    rng, mask = np.random.default_rng(0), np.arange(45) % 5 != 0
    before = [rng.integers(0, 2**64, (8, 45), np.uint64).astype(dtype) for dtype in ("i4", "u4", "i8", "u8")]
    cells, olds = tuple(each[:7].copy() for each in before), tuple(np.zeros_like(each[:7]) for each in before)
    integer_atomics[(1,)](cells, tuple(each[7].copy() for each in before), olds, 45)
    updates = (np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor, lambda old, new: new)
    for start, cell, old in zip(before, cells, olds, strict=True):
        expected = [np.where(mask, update(start[row], start[7]), start[row]) for row, update in enumerate(updates)]
        np.testing.assert_array_equal(cell, expected)
        np.testing.assert_array_equal(old, start[:7] * mask)


@tegula.jit
def float_atomics(sums, extremes, values):
    x = tl.load(values + tl.program_id(0) * 33 + tl.arange(0, 33))
    for t in tl.static_range(len(sums)):
        tl.atomic_add(sums[t] + tl.arange(0, 33), x.to(sums[t].dtype.element_ty), tl.arange(0, 33) != 4)
    for t in tl.static_range(len(extremes)):
        tl.atomic_max(extremes[t] + tl.arange(0, 33), x.to(extremes[t].dtype.element_ty))
        tl.atomic_min(extremes[t] + 33 + tl.arange(0, 33), x.to(extremes[t].dtype.element_ty))


def test_float_atomics_from_many_programs(backend):
    values = small_integers(12, 33) + np.arange(33, dtype=np.float32) // 3 - 5
    sums = tuple(np.zeros(33, dtype) for dtype in (np.float16, bf16, np.float32, np.float64))
    extremes = tuple(np.array([[-np.inf] * 33, [np.inf] * 33], dtype) for dtype in (np.float32, np.float64))
    float_atomics[(12,)](sums, extremes, values)
    for each in sums:
        assert_equal(each, values.sum(0) * (np.arange(33) != 4))
    for each in extremes:
        assert_equal(each, [values.max(0), values.min(0)])


@tegula.jit
def swap_if_equal(cells, olds):
    i = tl.arange(0, 20)
    for t in tl.static_range(len(cells)):
        kind: tl.constexpr = cells[t].dtype.element_ty
        tl.store(olds[t] + i, tl.atomic_cas(cells[t] + i, (i % 3).to(kind), (i + 10).to(kind)))


def test_compare_and_swap_of_each_width(backend):
    i = np.arange(20)
    cells = tuple(
        (i % 2).astype(dtype) for dtype in (np.int16, np.float16, np.int32, np.float32, np.uint64, np.float64)
    )
    olds = tuple(map(np.zeros_like, cells))
    swap_if_equal[(1,)](cells, olds)
    for cell, old in zip(cells, olds, strict=True):
        assert_equal(cell, np.where(i % 2 == i % 3, i + 10, i % 2))
        assert_equal(old, i % 2)


@tegula.jit
def take_tickets(counters, bins, tickets, firsts, SHAPE: tl.constexpr):
    offsets = positions(SHAPE)
    offsets += tl.program_id(0) * offsets.numel
    tl.store(tickets + offsets, tl.atomic_add(counters + tl.load(bins + offsets), 1))
    # Every thread must see the one result of a scalar atomic.
    tl.store(firsts + offsets, tl.atomic_add(counters + 7, 1))
    tl.atomic_add(counters + 8 + 0 * offsets, 1)


@pytest.mark.parametrize("shape", [(3,), (10, 30)], ids=named)
def test_an_atomic_happens_once_for_each_element_however_threads_share_the_tile(backend, shape):
    bins = shuffled(6, *shape) % 7
    counters, tickets, firsts = np.zeros(9, np.int32), np.zeros_like(bins), np.zeros_like(bins)
    take_tickets[(6,)](counters, bins, tickets, firsts, shape)
    assert_equal(counters, [*np.bincount(bins.ravel()), 6, bins.size])
    for each in range(7):
        assert sorted(tickets[bins == each]) == list(range(counters[each]))
    assert_equal(np.sort(firsts.reshape(6, -1), 0), np.indices((6, bins[0].size))[0])


@tegula.jit
def locked_increment(lock, data):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    at = data + tl.arange(0, 128)
    tl.store(at, tl.load(at) + 1)
    tl.atomic_xchg(lock, 0)


def test_a_lock_orders_plain_accesses(backend):
    lock, data = np.zeros(1, np.int32), np.zeros(128, np.float32)
    locked_increment[(2000,)](lock, data)
    assert (lock[0], data.min(), data.max()) == (0, 2000, 2000)


@tegula.jit
def last_one_sums(x, partial, arrived, out):
    me, i = tl.program_id(0), tl.arange(0, 64)
    tl.store(partial + me * 64 + i, tl.sum(tl.load(x + me * 256 + positions((4, 64))), 0))
    if tl.atomic_add(arrived, 1) == tl.num_programs(0) - 1:
        total = tl.zeros((64,), tl.float32)
        for other in tl.range(tl.num_programs(0), num_stages=3):
            total += tl.load(partial + other * 64 + 63 - i)
        tl.store(out + 63 - i, total)


def test_the_last_program_to_arrive_sees_all_that_the_others_stored(backend):
    x, partial, out = small_integers(40, 64), np.full((10, 64), np.nan, np.float32), np.zeros(64, np.float32)
    last_one_sums[(10,)](x, partial, np.zeros(1, np.int32), out)
    assert_equal(out, x.sum(0))


@tegula.jit
def chained_sums(x, sums, flags):
    # The place in the chain comes from a counter, so a program only ever waits for one that has started.
    me, i = tl.atomic_add(flags, 1), tl.arange(0, 200)
    total = tl.load(x + me * 200 + i)
    if me > 0:
        while tl.atomic_add(flags + me, 0, sem="acquire") == 0:
            pass
        total += tl.load(sums + (me - 1) * 200 + i)
    tl.store(sums + me * 200 + i, total)
    tl.atomic_xchg(flags + me + 1, 1, sem="release")


def test_programs_hand_results_along_by_release_and_acquire(backend):
    x, sums = small_integers(30, 200), np.zeros((30, 200), np.float32)
    chained_sums[(30,)](x, sums, np.zeros(31, np.int32))
    assert_equal(sums, x.cumsum(0))
