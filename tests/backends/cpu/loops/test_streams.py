"""An access prefetches what later programs will reach."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.dot.test_lookahead import FETCHED, WatchedCpu, lines_of


def levels(compiled):
    """The caches that it prefetches into."""
    return {
        4 - int(locality)
        for locality in re.findall(r"@llvm.prefetch.p0\(ptr %\w+, i32 0, i32 (\d)", compiled.asm["llvm"])
    }


@tegula.jit
def doubled(x, y, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, 2 * tl.load(x + index))


@pytest.mark.parametrize("block", [64, 1024, 8192])
def test_a_stream_is_prefetched_into_the_first_cache(block):
    x = np.arange(1 << 14, dtype=np.float32)
    y = np.zeros_like(x)
    FETCHED.clear()
    with host_arrays_on(WatchedCpu("cpu")):
        compiled = doubled[(x.size // block,)](x, y, block)
    assert_array_equal(y, 2 * x)
    assert lines_of(x[None, 2064:]) | lines_of(y[None, 2064:]) <= FETCHED
    assert levels(compiled) == {1}


@tegula.jit
def column_sums(x, sums, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, 256, ROWS):
        total += tl.load(x + 2048 * (first + tl.arange(0, ROWS)[:, None]) + columns)
    tl.store(sums + tl.arange(0, WIDTH), tl.sum(total, 0))


@pytest.mark.parametrize(("width", "rows", "level"), [(512, 1, 1), (32, 32, 1), (128, 64, 2)])
def test_rows_that_lie_apart_prefetch_the_next_tile_and_not_their_neighbours(width, rows, level):
    x = np.ones((256, 2048), np.float32)
    sums = np.zeros(width, np.float32)
    FETCHED.clear()
    with host_arrays_on(WatchedCpu("cpu")):
        compiled = column_sums[(1,)](x, sums, width, rows)
    assert_array_equal(sums, 256)
    assert lines_of(x[2 * rows :, 16:width]) <= FETCHED
    assert FETCHED.isdisjoint(lines_of(x[:, width + 16 : -16]))
    assert levels(compiled) == {level}


@tegula.jit
def doubled_in_squares(x, y):
    index = 1000 * tl.arange(0, 32)[:, None] + 32 * tl.program_id(0) + tl.arange(0, 32)[None, :]
    tl.store(y + index, 2 * tl.load(x + index))


def test_the_last_line_of_an_unaligned_row_is_prefetched():
    x = np.ones((32, 1000), np.float32)
    y = np.zeros_like(x)
    FETCHED.clear()
    with host_arrays_on(WatchedCpu("cpu")):
        doubled_in_squares[(2,)](x, y)
    assert_array_equal(y[:, :64], 2)
    assert lines_of(x[:, 80:96]) <= FETCHED  # what a third program would read
