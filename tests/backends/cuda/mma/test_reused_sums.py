"""Two sums in the same registers stay two. The emulator does not go through ptxas, so the PTX is read too."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def running_sums(x, out, scale, TRIPS: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b, c = [tl.load(x + at * 4096 + places) for at in (0, 1, 2)]
    total = tl.dot(a, b)
    before = total * scale
    if TRIPS is None:
        total = tl.dot(a, c, total)
    else:
        for _ in range(TRIPS):
            total = tl.dot(a, c, total)
    after = total * scale
    tl.store(out + places, before)
    tl.store(out + 4096 + places, after)


@tegula.jit
def growth(x, out, trips, ADDS: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a = tl.load(x + places)
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        b = tl.load(x + trip * 4096 + places)
        before = tl.max(total, 1)
        total = tl.dot(a, b, total) if ADDS else tl.dot(a, b)
        tl.store(out + trip * 64 + tl.arange(0, 64), tl.max(total, 1) - before)


@tegula.jit
def decayed(x, out, decay):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b, c = [tl.load(x + at * 4096 + places) for at in (0, 1, 2)]
    first = tl.dot(a, b)
    before = tl.max(first, 1)
    second = tl.dot(a, c, first * decay)
    tl.store(out + tl.arange(0, 64), tl.max(second, 1) - before)


@tegula.jit
def narrow_sums(x, out, scale):
    rows = tl.arange(0, 128)
    factor = tl.load(x + rows[:, None] * 64 + tl.arange(0, 64)[None, :]).to(tl.float8e4nv)
    total = tl.dot(factor, factor.T, tl.full((128, 128), scale, tl.float32), max_num_imprecise_acc=64)
    tl.store(out + rows[:, None] * 128 + rows[None, :], total)


@tegula.jit
def factor_at(x, at, places):
    return tl.load(x + at * 4096 + places)


@tegula.jit
def plain_sum(x, out, trips):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        factor = factor_at(x, trip, places)
        total = tl.dot(factor, factor, total)
    for trip in range(tl.program_id(0)):
        scores = tl.dot(factor_at(x, trip, places), factor_at(x, trip + 1, places))
        total = tl.dot(tl.exp(scores - tl.max(scores, 1)[:, None]).to(tl.float16), factor_at(x, 0, places), total)
    tl.store(out + places, total)


X = small_integers(3, 64, 64).astype(np.float16)
HINTS = {"num_warps": 4, "num_stages": 1, "binding_hints": True}
OUT = np.zeros((128, 128), np.float32)


def on_hopper(kernel, *arguments):
    return kernel.for_target("sm_90a").compile(X, OUT, *arguments, **HINTS).asm


@pytest.mark.parametrize("trips", [None, 1, 2])
def test_a_sum_is_scaled_before_and_after_another_dot(backend, trips):
    out = np.zeros((2, 64, 64), np.float32)
    running_sums[(1,)](X, out, 3.0, trips, **HINTS)
    a, b, c = X.astype(np.float32)
    assert_equal(out, 3 * np.stack([a @ b, a @ (b + (trips or 1) * c)]))


@pytest.mark.parametrize("adds", [False, True])
def test_a_carried_sum_is_read_before_and_after_its_dot(backend, adds):
    out = np.zeros((3, 64), np.float32)
    growth[(1,)](X, out, 3, adds, **HINTS)
    sums = X[0].astype(np.float32) @ X.astype(np.float32)
    assert_equal(out, np.diff((sums.cumsum(0) if adds else sums).max(2), axis=0, prepend=np.float32(0)))


def test_a_sum_is_multiplied_by_one_between_two_dots(backend):
    out = np.zeros(64, np.float32)
    decayed[(1,)](X, out, 1, **HINTS)
    a, b, c = X.astype(np.float32)
    assert_equal(out, (a @ (b + c)).max(1) - (a @ b).max(1))


def test_each_narrow_sum_is_added_to_the_same_start(backend):
    out = OUT.copy()
    narrow_sums[(1,)](X, out, 3.0, **HINTS)
    factor = X.reshape(-1, 64)[:128].astype(np.float32)
    assert_equal(out, 3 + factor @ factor.T)


@pytest.mark.parametrize("trips", [None, 1, 2])
def test_a_block_ends_between_the_dots(trips):
    ptx = on_hopper(running_sums, 3.0, trips)["ptx"]
    assert re.search(r"wgmma\.wait_group.*mul\.f32.*pmevent.*wgmma\.mma_async", ptx, re.DOTALL)


@pytest.mark.parametrize(("kernel", "arguments"), [(growth, (3, False)), (growth, (3, True)), (decayed, (1,))])
def test_a_block_ends_between_the_reductions(kernel, arguments):
    ptx = on_hopper(kernel, *arguments)["ptx"]
    assert re.search(r"max\.\S*f32.*pmevent.*wgmma\.mma_async.*max\.\S*f32", ptx, re.DOTALL)


def test_a_block_ends_between_narrow_sums():
    ptx = on_hopper(narrow_sums, 3.0)["ptx"]
    assert ptx.count("pmevent") == ptx.count("wgmma.commit_group") > 1


def test_a_sum_that_nothing_reads_early_is_left_alone():
    ptx = plain_sum.for_target("sm_90a").compile(X, OUT, 3).asm["ptx"]
    assert "wgmma" in ptx
    assert "pmevent" not in ptx
