"""Atomic loads, stores and polls, and the atomics that are built from compare-and-swap."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, assert_same, bf16, named, positions, shuffled, small_integers


@tegula.jit
def column_sums(x, sums, rows):
    values = tl.load(x + positions((8, 32)))
    tl.atomic_add(sums + tl.arange(0, 32)[None, :], values, tl.arange(0, 8)[:, None] < rows)


def test_pointers_are_broadcast_to_the_values(backend):
    x, sums = small_integers(8, 32), np.zeros(32, np.float32)
    column_sums[(1,)](x, sums, 5)
    assert_equal(sums, x[:5].sum(0))


@tegula.jit
def extremes(x, largest, least, old, n):
    column = tl.arange(0, 16)[None, :]
    values = tl.load(x + tl.program_id(0) * 64 + positions((4, 16)))
    tl.atomic_max(largest + tl.where(column < n, column, 1 << 30), values, column < n)
    tl.make_tensor_descriptor(least, [n], [1], [16]).atomic_min([0], tl.min(values, 0))
    if tl.program_id(0) == 0:
        tl.store(old + 1, tl.atomic_max(old, 2.5))


@pytest.mark.parametrize("dtype", [np.float16, bf16], ids=named)
def test_extremes_of_16_bit_floats(backend, dtype):
    x = (shuffled(12, 16) - 96).astype(dtype)
    largest, least, old = np.full(13, -np.inf, dtype), np.full(13, np.inf, dtype), np.array([-1, 0], dtype)
    extremes[(3,)](x, largest, least, old, 13)
    assert_same(largest, x.max(0)[:13])
    assert_same(least, x.min(0)[:13])
    assert_same(old, [2.5, -1])


@tegula.jit
def meet(low, high, values, olds):
    at = tl.arange(0, 64)
    tl.store(olds + at, tl.atomic_min(low + at, tl.load(values + at)))
    tl.atomic_max(high + at, tl.load(values + at))


@pytest.mark.parametrize("dtype", [np.float16, bf16], ids=named)
def test_extremes_of_16_bit_floats_go_by_sign_and_magnitude(backend, dtype):
    ascending = np.array([-np.inf, -2, -0.0, 0.0, 0.5, 2, np.inf, np.nan], dtype)
    first, second = np.indices((8, 8)).reshape(2, 64)
    low, high, olds = ascending[first], ascending[first], np.zeros(64, dtype)
    meet[(1,)](low, high, ascending[second], olds)
    for found, places in (low, np.minimum(first, second)), (high, np.maximum(first, second)), (olds, first):
        assert found.tobytes() == ascending[places].tobytes()


def test_an_extreme_loops_for_each_element_and_not_for_the_tile():
    ptx = meet.for_target("sm_90a").compile(*(np.zeros(64, np.float16) for _ in range(4))).asm["ptx"]
    assert "cas.b16" in ptx
    assert "shfl" not in ptx


@tegula.jit
def move(x, y, n, SEM: tl.constexpr):
    index = tl.arange(0, 16)
    values = tl.atomic_load(x + index, index < n, SEM)
    (y + index).atomic_store(values, (index < n) & (index % 3 != 1), SEM)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64], ids=named)
@pytest.mark.parametrize("sem", [None, "relaxed"])
def test_loads_and_stores_of_every_width(quick_backend, dtype, sem):
    x, y = small_integers(12, dtype=dtype, most=2), np.ones(12, dtype)
    before = x.copy()
    move[(1,)](x, y, 12, sem)
    assert_same(x, before)
    assert_same(y, np.where(np.arange(12) % 3 == 1, 1, x))


@tegula.jit
def relay(flags, data, found):
    """Each program waits for the one before it. The last flag never comes."""
    me = tl.program_id(0)
    tl.atomic_poll(flags + me, 1)
    tl.store(data + me + 1, tl.load(data + me) * 2)
    tl.atomic_store(flags + me + 1, 1)
    if me == 2:
        index = tl.arange(0, 2)
        tl.store(found + index, tl.atomic_poll(flags + 3 + index, 1, timeout_ns=2000))


@pytest.mark.parametrize(("dtype", "warps"), [(np.int16, 4), (np.int32, 12)], ids=named)
def test_polling_waits_for_a_store_or_for_the_time(backend, dtype, warps):
    flags, data, found = np.array([1, 0, 0, 0, 0], dtype), np.array([3, 0, 0, 0], np.int32), np.zeros(2, bool)
    relay[(3,)](flags, data, found, num_warps=warps)
    assert data.tolist() == [3, 6, 12, 24]
    assert found.tolist() == [True, False]
