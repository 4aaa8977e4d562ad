"""The blocks of a cluster share the trips of a loop that sums."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def product(a, b, bias, c, m, k, M: tl.constexpr, N: tl.constexpr, KIND: tl.constexpr = "plain"):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    inner = tl.arange(0, 64)
    total = tl.zeros((M, N), tl.float32)
    if KIND == "starts from bias":
        total += tl.load(bias + columns)
    for done in tl.range(0, k, 64, split_ctas=True):
        x = tl.load(a + rows * k + done + inner[None, :], (rows < m) & (inner[None, :] < k - done))
        y = tl.load(b + (done + inner[:, None]) * N + columns, inner[:, None] < k - done)
        if KIND == "decays":
            total = -total
        total += tl.dot(x, y)
    if KIND == "centres columns":
        total -= tl.sum(total, 0)[None, :]
    tl.store(c + rows * N + columns, tl.maximum(total + tl.load(bias + columns), 0), rows < m)


def operands(m, n, k):
    a = small_integers(m, k).astype(np.float16)
    b = small_integers(k, n).astype(np.float16)
    return a, b, small_integers(n), np.full((m, n), np.nan, np.float32)


@pytest.mark.parametrize(
    ("tile", "blocks", "k", "kind"),
    [
        ((64, 64), 2, 336, "plain"),
        ((64, 32), 4, 128, "starts from bias"),
        ((16, 64), 8, 592, "plain"),
        ((32, 16), 8, 592, "plain"),
        ((64, 32), 2, 192, "centres columns"),
    ],
)
def test_shared_trips_give_the_whole_sum(backend, tile, blocks, k, kind):
    m = tile[0] if kind == "centres columns" else tile[0] + 3
    a, b, bias, c = operands(m, tile[1], k)
    product[(tegula.cdiv(m, tile[0]),)](a, b, bias, c, m, k, *tile, kind, num_ctas=blocks, persistent=True)
    total = a.astype(np.float32) @ b.astype(np.float32) + bias * (kind == "starts from bias")
    total -= total.sum(0) * (kind == "centres columns")
    assert_equal(c, np.maximum(total + bias, 0))


def test_a_tile_that_every_trip_loads_again_reaches_blocks_with_fewer_trips(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for step in tl.range(steps, split_ctas=True):
            total = tl.dot(tl.load(a + step * 4096 + square), tl.load(b + square), total)
        tl.store(c + square, total)

    a = small_integers(5, 64, 64)
    b = small_integers(64, 64)
    c = np.zeros((64, 64), np.float32)
    kernel[(1,)](a.astype(np.float16), b.astype(np.float16), c, 5, num_ctas=2)
    assert_equal(c, a.sum(0) @ b)


def test_a_sum_that_shared_memory_cannot_hold_is_divided_instead():
    arguments = (*operands(256, 256, 128), 256, 128, 256, 256)
    explanation = product.for_target("sm_90a").compile(*arguments, num_ctas=2, num_warps=8).explain()
    assert "shared memory cannot hold a block's whole sum" in explanation
    assert "2 blocks share the" in explanation


def test_a_small_sum_is_shared_by_as_many_blocks_as_can_divide_it():
    explanation = product.for_target("sm_90a").compile(*operands(32, 16, 1024), 32, 1024, 32, 16, num_ctas=8).explain()
    assert "4 blocks share the trips, and then the rows" in explanation
    assert "not 8 blocks, because a side of 32 is not a multiple of 64" in explanation


def explained(kind, **options):
    compiled = product.for_target("sm_90a").compile(*operands(128, 128, 1024), 128, 1024, 128, 128, kind, **options)
    return compiled.explain()


def test_shared_trips_keep_tma_and_the_producer():
    explanation = explained("plain", num_ctas=4, num_warps=8)
    assert "4 blocks share the trips, and then the rows" in explanation
    assert explanation.count("TMA into a ring of 3 stages, by a producer") == 2
    assert " 0 bytes spilled" in explanation


def test_a_loop_that_reads_its_sum_is_not_shared_and_says_why():
    explanation = explained("decays", num_ctas=2)
    assert "do not share the trips, because the loop must carry nothing but sums" in explanation
    assert "2 blocks share the" in explanation
