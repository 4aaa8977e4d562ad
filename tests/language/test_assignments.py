"""Assigning to items, `:=`, unpacked constants, and what helpers return."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, positions, record, shuffled


@tegula.jit
def assign_items(x, out, INDICES: tl.constexpr):
    tile = tl.load(x + positions((6, 8)))
    results = ()
    for index in INDICES:
        filled, copied = tile, tile
        filled[index] = 1.5
        copied[index] += 100 * tile[index]
        results += (filled, copied)
    tile[1:3] = tl.arange(0, 8)
    record(out, (*results, tile))


def test_a_tiles_items_are_replaced_as_in_numpy(backend):
    x, at = shuffled(6, 8), np.s_
    indices = (3, at[4:], at[-1, 2], at[:, 2:5], at[::2, 6:0:-3], at[None, ..., 7], at[:])
    expected = []
    for index in indices:
        filled, copied = x.copy(), x.copy()
        filled[index] = 1
        copied[index] *= 101
        expected += [filled, copied]
    expected.append(x.copy())
    expected[-1][1:3] = np.arange(8)
    results = Record(expected)
    assign_items[(1,)](x, results.out, indices)
    results.check()


@tegula.jit
def assign_parts(out, n):
    row = tl.arange(0, 4)
    parts = [row, row * 2, row * 3]
    before = parts
    if n > 2:
        parts[1] = row + 10
    for i in range(n):
        parts[2][0] += i
    parts[n % 2] = -row
    record(out, parts + before)


@pytest.mark.parametrize("n", [2, 4, 5])
def test_a_lists_items_are_replaced_in_branches_and_loops(backend, n):
    row = np.arange(4)
    parts = [row, row + 10 if n > 2 else row * 2, row * 3]
    parts[2][0] += sum(range(n))
    parts[n % 2] = -row
    results = Record([*parts, row, row * 2, row * 3])
    assign_parts[(1,)](results.out, n)
    results.check()


@tegula.jit
def walrus(out, n):
    twice = (y := 2) + y
    total = 0
    while (rest := n - total) > 3:
        total += rest // 2
    last = 0
    doubles = [(last := n + i) * 2 for i in tl.static_range(3)]
    record(out, (twice, total, last, doubles[1]))


def test_a_named_expression_assigns(backend):
    results = Record([4, 17, 22, 42])
    walrus[(1,)](results.out, 20)
    results.check()


@tegula.jit
def width():
    return 8


@tegula.jit
def positive(a):
    if a > 0:
        return a


@tegula.jit
def sign(a):
    for _ in range(a):
        return 1
    return -1


@tegula.jit
def unpack(out, n, SHAPE: tl.constexpr):
    rows, columns, step = SHAPE
    tile = tl.full((rows, columns // 2), 127, tl.int8) + step  # int32, as in Triton
    row = tl.arange(0, rows * 2 + 1) if rows < columns else tl.arange(0, 1)
    quotient = (rows - columns) // step  # truncated, as at run time
    for _ in range(n):
        step += 1
    count: tl.constexpr
    count, _ = width(), 0
    record(out, (tile, row, quotient, step, tl.arange(0, count), positive(n), sign(n), sign(-n)))


def test_unpacked_and_returned_constants_serve_as_constants(backend):
    results = Record([np.full((2, 4), 130), np.arange(5), -2, 7, np.arange(8), 4, 1, -1])
    unpack[(1,)](results.out, 4, (2, 9, 3))
    results.check()
