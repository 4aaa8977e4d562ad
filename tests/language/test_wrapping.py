"""Integers wrap on the way to masks and addresses, as they do anywhere else."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
ROWS, COLUMNS = 8, 128
MULTIPLIER = 1103515245
R, J = np.arange(ROWS, dtype=np.int32)[:, None], np.arange(COLUMNS, dtype=np.int32)
TABLE = np.arange(1, 4097, dtype=np.float32)


@tegula.jit
def look_up(table, out, loaded, a, b, HOW: tl.constexpr):
    r, j = tl.program_id(0), tl.arange(0, 128)
    index, mask = j, j >= 0
    if HOW == "dropout":
        mask = (r * 128 + j) * a + b > 0
    elif HOW == "narrowed":
        mask = (r.to(tl.int64) * a + j).to(tl.int32) >= 0
    elif HOW == "across the limit":
        mask = a + j > b
    elif HOW == "loaded, across the limit":
        mask = tl.load(loaded + r) + j > b
    elif HOW == "probe":
        index = b + (r * a + j) % b
    elif HOW == "negative divisor":
        index = 64 + (r // a * 16 + j) % 32
    elif HOW == "long division":
        h = (r + 42) * a + 12345
        index = (h - h // b * b + b) * 128 + j
    elif HOW == "wraps back":
        index = r * a * 4 + j
    tl.store(out + r * 128 + j, tl.load(table + index, mask, other=0.0))


NEAR_LIMIT = 2**31 - 1 - 16 * np.arange(ROWS, dtype=np.int32) - 15
CASES = {
    "dropout": (MULTIPLIER, 12345, TABLE[J] * ((R * 128 + J) * MULTIPLIER + 12345 > 0)),
    "narrowed": (MULTIPLIER, 0, TABLE[J] * ((R.astype(np.int64) * MULTIPLIER + J).astype(np.int32) >= 0)),
    "across the limit": (2**31 - 48, 0, TABLE[J] * (J < 48)),
    "loaded, across the limit": (0, 0, TABLE[J] * (NEAR_LIMIT[:, None] + J > 0)),
    "probe": (MULTIPLIER + 3, 1024, TABLE[1024 + np.fmod(R * (MULTIPLIER + 3) + J, 1024)]),
    "negative divisor": (-1, 0, TABLE[64 + np.fmod(-R * 16 + J, 32)]),
    "long division": (MULTIPLIER, 10, TABLE[(np.fmod((R + 42) * MULTIPLIER + 12345, 10) + 10) * 128 + J]),
    "wraps back": (2**30 + 32, 0, TABLE[R * 128 + J]),
}


@pytest.mark.parametrize("how", CASES)
def test_int32_wraps_in_masks_and_addresses(backend, how):
    a, b, expected = CASES[how]
    out = np.zeros((ROWS, COLUMNS), np.float32)
    look_up[(ROWS,)](TABLE, out, NEAR_LIMIT, a, b, how)
    assert_equal(out, np.broadcast_to(expected, out.shape))


@pytest.mark.parametrize("how", [how for how in CASES if how != "wraps back"])
def test_a_hash_still_wraps_where_offsets_are_wide(host_backend, how):
    a, b, expected = CASES[how]
    out = np.zeros((ROWS, COLUMNS), np.float32)
    look_up[(ROWS,)](TABLE, out, NEAR_LIMIT, a, b, how, wide_offsets=True)
    assert_equal(out, np.broadcast_to(expected, out.shape))


def test_one_kernel_serves_launches_that_wrap_and_those_that_do_not(quick_backend):
    for a in (3, MULTIPLIER, 5, -MULTIPLIER, 7):
        out = np.zeros((ROWS, COLUMNS), np.float32)
        look_up[(ROWS,)](TABLE, out, NEAR_LIMIT, a, -1001, "dropout")
        assert_equal(out, TABLE[J] * ((R * 128 + J) * a - 1001 > 0))


@tegula.jit
def copy_rows(keys, out, least, ADDED: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, 64)
    tl.store(out + row * 64 + j, 1.0, tl.load(keys + row) + ADDED * j >= least)


@pytest.mark.parametrize("added", [0, 1])
@pytest.mark.parametrize("least", [5 * 10**18, -(5 * 10**18), 2**63 - 1])
def test_a_mask_compares_any_two_int64(backend, least, added):
    keys = np.array([-(2**63), -(2**62), -1, 0, least - 9, least, 2**63 - 9, 2**63 - 1])
    out = np.zeros((len(keys), 64), np.float32)
    copy_rows[(len(keys),)](keys, out, least, added)
    assert_equal(out, keys[:, None] + added * np.arange(64) >= least)


@tegula.jit
def hashed_rows(ids, table, out, n):
    row, j = tl.program_id(0), tl.arange(0, 64)
    h = tl.load(ids + row) * 1103515245 + 12345
    tl.store(out + row * 64 + j, tl.load(table + ((h % n + n) % n).to(tl.int64) * 64 + j))


def test_a_hash_picks_the_same_rows_in_a_table_of_two_to_the_31(host_backend):
    n, ids = 1000003, np.arange(100, 108, dtype=np.int32)
    table = np.zeros((1 << 25, 64), np.int8)  # pages that are never touched take no memory
    table[(ids * MULTIPLIER + 12345) % n] = np.arange(1, 9)[:, None]
    out = np.zeros((8, 64), np.int8)
    hashed_rows[(8,)](ids, table, out, n)
    assert out[:, 0].tolist() == list(range(1, 9))


def test_a_count_of_elements_does_not_wrap_in_an_array_of_two_to_the_31(host_backend):
    @tegula.jit
    def mark(x, n, width):
        for block in range(2**21 - 1, 2**21 + 1):
            at = block * 1024 + tl.arange(0, 1024)
            tl.store(x + at // width * width + at % width, 1, at < n)

    x = np.zeros(2**31 + 1024, np.int8)
    mark[(1,)](x, len(x) - 24, 1000)
    assert x[-2048:].tolist() == [1] * 2024 + [0] * 24


@pytest.mark.parametrize("step", [2**18, -(2**18)])
def test_a_loop_with_a_run_time_step_may_cross_two_to_the_31(host_backend, step):
    @tegula.jit
    def mark(x, first_row, last_row, width, step):
        for at in range(first_row * width, last_row * width, step):
            tl.store(x + at, 1)

    x = np.zeros(2**31 + 2**21, np.int8)
    first_row, last_row = (2047, 2049) if step > 0 else (2049, 2047)
    mark[(1,)](x, first_row, last_row, 2**20, step)
    start = 2**31 - 2**21
    assert (start + np.flatnonzero(x[start:])).tolist() == sorted(range(first_row << 20, last_row << 20, step))


@tegula.jit
def offset_product(a, b, c, skip, times, k):
    """The offset of `a` is `skip * times`, which may wrap."""
    r, inner = tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for done in range(0, k, 64):
        x = tl.load(a + (skip * times + r[:, None] * k + done + inner[None, :]))
        total += tl.dot(x, tl.load(b + (done + inner[:, None]) * 64 + r[None, :]))
    tl.store(c + r[:, None] * 64 + r[None, :], total)


@pytest.mark.parametrize("skip", [32, 2**28 + 32])
def test_a_product_whose_offset_wraps_reads_what_pointers_would(backend, skip):
    a, b = small_integers(68, 128, dtype=np.float16), small_integers(128, 64, dtype=np.float16)
    c = np.zeros((64, 64), np.float32)
    offset_product[(1,)](a, b, c, skip, 16, 128)
    assert_equal(c, a[4:].astype(np.float32) @ b)


@tegula.jit
def last_of(out, start, stop):
    last = 0
    for counter in range(start, stop):
        last = counter
    tl.store(out, last)


def test_an_int32_loop_may_make_two_to_the_31_trips():
    out = np.zeros(1, np.int32)
    last_of[(1,)](out, -(2**30) - 8, 2**30)
    assert out[0] == 2**30 - 1
