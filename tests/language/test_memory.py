import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import (
    FLOATS,
    INTEGERS,
    UNTOUCHED,
    Record,
    assert_equal,
    bf16,
    named,
    positions,
    record,
    shuffled,
    small_integers,
)


@tegula.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)


@pytest.mark.parametrize(("n", "start", "block"), [(2064, 0, 1024), (0, 0, 1024), (2051, 0, 1024), (1, 1, 96)])
def test_vector_add_touches_nothing_past_the_end(backend, n, start, block):
    x, y = (small_integers(n + start + 1, seed=seed)[start:-1] for seed in (0, 1))
    out = np.full(n + 40, UNTOUCHED, np.float32)
    add[(tegula.cdiv(n, block) + 1,)](x, y, out[start:], n, block)
    assert_equal(out, [UNTOUCHED] * start + list(x + y) + [UNTOUCHED] * (40 - start))


@tegula.jit
def copy_each(sources, targets, n):
    offsets = tl.arange(0, 2048)
    for t in tl.static_range(len(sources)):
        tl.store(targets[t] + offsets, tl.load(sources[t] + offsets, offsets < n, other=1), offsets < n + 16)


@pytest.mark.parametrize("n", [1008, 1003])
def test_each_type_is_copied_and_filled(backend, n):
    sources = tuple((shuffled(n) % 7).astype(dtype) for dtype in (bool, *INTEGERS, *FLOATS))
    targets = tuple(np.zeros(2048, each.dtype) for each in sources)
    copy_each[(1,)](sources, targets, n)
    for source, target in zip(sources, targets, strict=True):
        assert_equal(target, np.concatenate([source.astype(float), np.ones(16), np.zeros(2032 - n)]), source.dtype.name)


@tegula.jit
def narrowing_tails(x, targets):
    for t in tl.static_range(len(targets)):
        for side in tl.static_range(3):
            SHAPE: tl.constexpr = ((5, 5), (1, 17), (2, 9))[side]
            tl.store(targets[t] + side * 32 + positions(SHAPE), tl.cumsum(tl.load(x + positions(SHAPE)), 0))


def test_a_narrowing_store_of_a_tile_with_one_odd_element_stops_at_its_end(backend):
    x, expected = shuffled(25), np.full((3, 32), UNTOUCHED)
    targets = tuple(expected.astype(dtype) for dtype in (np.int8, np.int16, np.float16, bf16))
    for row, (m, n) in zip(expected, [(5, 5), (1, 17), (2, 9)], strict=True):
        row[: m * n] = x[: m * n].reshape(m, n).cumsum(0).ravel()
    narrowing_tails[(1,)](x, targets)
    for target in targets:
        assert_equal(target, expected, target.dtype.name)


@tegula.jit
def patterns(x, y, table, out, n, stride):
    i, rows, columns = tl.arange(0, 64), tl.arange(0, 6)[:, None], tl.arange(0, 16)[None, :]
    chosen = tl.load(table + i)
    record(out, (
        tl.load(x + 63 - i), tl.load(x + i * stride), tl.load(x + 200 + i * -stride), tl.load(x + i * 0),
        tl.load(x + i // 4), tl.load(x + (i + 5) % n), tl.load(x + (i ^ 5)), tl.load(x + tl.minimum(i, n)),
        tl.load(x + i // 8 * 32 + i % 8), tl.load(x + chosen), tl.load(x + i + 1), tl.load(x + i - 3, i >= 3),
        tl.load(x + i, i % 3 == 0, other=-i), tl.load(x + i, chosen < 30), tl.load(x + i, n < 0, other=5),
        tl.load(x + i, (i < 7) | (i > n)), tl.load(x + i * 2, i * 2 <= n), tl.load(x + n, i < 9, other=2),
        tl.load(x + n), tl.load(x - 2**40, n < 0, other=8), tl.load(tl.where(i % 2 == 0, x + i, y + 2 * i)),
        tl.load(x + (i + 150).to(tl.uint8)), tl.load(x + 128 + (i + 100).to(tl.int8)), tl.load(x + (i > 9)),
        tl.load(x + rows + columns * stride), tl.load(x + rows * 16 + columns, columns <= rows),
        tl.load(x + tl.load(table + rows) * 2 + columns, (rows < 5) & (columns < 13), other=-1),
        tl.load(x + tl.max_contiguous(tl.multiple_of(i + 16, 16), 16), cache_modifier=".cg"),
        tl.load(x + i, eviction_policy="evict_first") + tl.load(x + i, volatile=True),
    ))  # fmt: skip


def test_addresses_and_masks_of_every_form(backend):
    x, y, table, n = shuffled(256), -shuffled(128), shuffled(64), 37
    i, rows, columns, where = np.arange(64), np.arange(6)[:, None], np.arange(16), np.where
    expected = [x[63 - i], x[i * 3], x[200 - 3 * i], x[i * 0], x[i // 4], x[(i + 5) % n], x[i ^ 5], x[i.clip(0, n)]]
    expected += [x[i // 8 * 32 + i % 8], x[table], x[i + 1], x[i - 3] * (i >= 3), where(i % 3 == 0, x[i], -i)]
    expected += [x[i] * (table < 30), [5] * 64, x[i] * ((i < 7) | (i > n)), x[i * 2] * (i * 2 <= n)]
    expected += [where(i < 9, x[n], 2), x[n], 8, where(i % 2 == 0, x[i], y[2 * i]), x[i + 150], x[(i + 228) % 256]]
    expected += [x[(i > 9) * 1], x[rows + columns * 3], x[rows * 16 + columns] * (columns <= rows)]
    expected += [where((rows < 5) & (columns < 13), x[table[rows] * 2 + columns], -1), x[i + 16], 2 * x[i]]
    expected = Record(expected)
    patterns[(1,)](x, y, table, expected.out, n, 3)
    expected.check()


@tegula.jit
def scatter(out, table, n):
    i = tl.arange(0, 50)
    tl.store(out + tl.load(table + i), i, i != 7)
    tl.store(out + 50 + 2 * i, 4.9, cache_modifier=".cs")
    tl.store(out + 199 - i, i, i % 3 != 0, eviction_policy="evict_last")
    tl.store(out + 200 + i * 0, n)
    tl.store(out + 201, 1, n < 0)
    tl.store(out + 202 + positions((3, 5)).T, tl.arange(0, 3))


def test_scattered_and_broadcast_stores(backend):
    out, expected, table, i = np.full(220, -1, np.int16), np.full(220, -1), shuffled(50), np.arange(50)
    expected[table[i != 7]], expected[50:150:2], expected[199 - i[i % 3 != 0]] = i[i != 7], 4, i[i % 3 != 0]
    expected[200], expected[202:217] = 9, np.arange(15) // 5
    scatter[(1,)](out, table, 9)
    assert_equal(out, expected)


@tegula.jit
def reverse(scratch, out):
    i = tl.arange(0, 1024)
    scratch += tl.program_id(0) * 1024
    tl.store(scratch + i, i)
    tl.store(out + tl.program_id(0) * 1024 + i, tl.load(scratch + 1023 - i))


def test_a_program_sees_its_own_stores(backend):
    scratch, out = np.zeros((2, 8, 1024), np.int32)
    reverse[(8,)](scratch, out, num_warps=8)
    assert_equal(out, [np.arange(1023, -1, -1)] * 8)


@tegula.jit
def hazards(x, alias, out, steps):
    i = tl.arange(0, 512)
    before = tl.load(x + i)
    tl.store(alias + 511 - i, before + 1)
    tl.store(x + i, tl.load(x + (i + 1) % 512))
    for _ in range(steps):
        tl.store(x + 1 + i, tl.load(alias + i), i < 511)
    tl.store(x + 3, tl.load(x + 400) + 1000)
    tl.store(out + i, i)
    tl.store(out + 511 - i, tl.load(x + i) + before)
    tl.debug_barrier()
    tl.store(out + 512, tl.load(out + 77))


def test_a_whole_tile_is_read_before_any_of_it_is_written_even_through_an_alias(backend):
    x, out = shuffled(512), np.zeros(513, np.int32)
    expected, before = np.roll(x[::-1] + 1, -1), x.copy()
    for _ in range(3):
        expected[1:] = expected[:-1].copy()
    expected[3] = expected[400] + 1000
    hazards[(1,)](x, x, out, 3)
    assert_equal(x, expected)
    assert_equal(out, [*(expected + before)[::-1], (expected + before)[434]])


@tegula.jit
def store_then_load(blocks, differences, steps):
    for i in tl.range(steps, num_stages=2):
        offsets = i * 256 + tl.arange(0, 256)
        tl.store(blocks + offsets, i + 1)
        tl.store(differences + offsets, tl.load(blocks + offsets) - (i + 1))


def test_pipelining_never_moves_a_load_above_a_store_that_it_needs(backend):
    blocks, differences = np.full((5, 256), -9, np.float32), np.ones((5, 256), np.float32)
    store_then_load[(1,)](blocks, differences, 5, num_stages=2)
    assert not differences.any()


@tegula.jit
def through_addresses(addresses, first, second, out):
    i = tl.arange(0, 16)
    tl.store(addresses, first.to(tl.int64))
    tl.store(addresses + 1, (second + 2).to(tl.int64))
    one = tl.load(addresses + 1).to(tl.pointer_type(tl.int32))
    both = tl.load(addresses + i % 2).to(tl.pointer_type(tl.int32))
    tl.store(first.to(tl.pointer_type(tl.int16)) + 1, 1)
    tl.store(one + 20, -5)
    record(
        out,
        (tl.load(one + i), tl.load(both + i), tl.load(first.to(tl.pointer_type(tl.uint8)) + i), tl.load(second + 22)),
    )


def test_pointers_convert_to_integers_and_to_other_pointers(backend):
    first, second, i = shuffled(32), -shuffled(33), np.arange(16)
    changed = first + 65536 * (np.arange(32) == 0).astype(np.int32)
    expected = Record([second[2:18], np.where(i % 2, second[i + 2], changed[i]), changed.view(np.uint8)[:16], -5])
    through_addresses[(1,)](np.zeros(2, np.int64), first, second, expected.out)
    expected.check()


@tegula.jit
def increment(x, STEP: tl.constexpr):
    offsets = tl.program_id(0) * STEP + tl.arange(0, 1024)
    tl.store(x + offsets, tl.load(x + offsets) + 1)


def test_offsets_past_two_to_the_31(backend):
    # Untouched pages of zeros cost nothing, so the back ends that are slow visit only a few blocks.
    step = 1024 if backend.name in ("cpu", "gpu", "gpu80") else 2**27
    x = np.zeros(2**31 + 1024, np.int8)
    increment[(2**31 // step + 1,)](x, step)
    blocks = np.lib.stride_tricks.as_strided(x, (2**31 // step + 1, 1024), (step, 1))
    assert blocks.min() == blocks.max() == 1


@tegula.jit
def strided_copy(source, target, rows, columns, from_row, from_column, to_row, to_column):
    i, j = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 24 + tl.arange(0, 24)[None, :]
    mask = (i < rows) & (j < columns)
    tl.store(target + i * to_row + j * to_column, tl.load(source + i * from_row + j * from_column, mask), mask)


VIEWS = {
    "plain": lambda x: x[:37, :50],
    "transposed": lambda x: x.T[:37, :50],
    "stepped": lambda x: x[1:75:2, 3:53],
    "reversed": lambda x: x[36::-1, 49::-1],
    "repeated": lambda x: np.broadcast_to(x[0, :50], (37, 50)),
}


@pytest.mark.parametrize("view", VIEWS, ids=named)
def test_any_strides(host_backend, view):
    source, target = VIEWS[view](shuffled(80, 80)), np.zeros((37, 50), np.int32)
    strided_copy[(3, 3)](source, target, 37, 50, *(stride // 4 for stride in source.strides + target.strides))
    assert_equal(target, source)


@tegula.jit
def keep_by_hash(out, seed, FACTOR: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(out + i, 1, (i + seed) * FACTOR > 0)


@pytest.mark.parametrize("factor", [1103515245, 1 << 28])
def test_a_mask_made_from_a_hash_sees_it_wrap(backend, factor):
    out = np.zeros(64, np.int32)
    keep_by_hash[(1,)](out, 5, factor)
    assert np.array_equal(out, np.arange(5, 69, dtype=np.int32) * factor > 0)


def test_a_divisor_elsewhere_may_be_negative_in_an_address(backend):
    @tegula.jit
    def wrapped(x, out, quotient, d):
        tl.store(quotient, 100 // d)
        index = tl.arange(0, 1024)
        tl.store(out + index, tl.load(x + 64 + (d + index) % 16))

    out = np.zeros(1024, np.int32)
    wrapped[(1,)](np.arange(128, dtype=np.int32), out, np.zeros(1, np.int32), -32)
    assert out[:4].tolist() == [64, 49, 50, 51]


def test_a_long_chain_of_offsets_is_widened(host_backend):
    @tegula.jit
    def far(x, step):
        offset = 0
        for _ in tl.static_range(600):
            offset += step
        tl.store(x + offset, 1)

    x = np.zeros(1201, np.int32)
    far[(1,)](x, 2, wide_offsets=True)
    assert x.nonzero()[0].tolist() == [1200]
