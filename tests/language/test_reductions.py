import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, assert_equal, bf16, named, positions, record, shuffled, small_integers


@tegula.jit
def extremes(low, high, count, other_low, other_high, other_count):
    return tl.minimum(low, other_low), tl.maximum(high, other_high), count + other_count


@tegula.jit
def then(scale, shift, next_scale, next_shift):
    """Composes two affine maps, which is associative but does not commute."""
    return scale * next_scale, shift * next_scale + next_shift


@tegula.jit
def along_each_axis(source, out, SHAPE: tl.constexpr):
    x = tl.load(source + positions(SHAPE))
    for axis in tl.static_range(len(SHAPE)):
        low, high, count = tl.reduce((x.to(tl.float16), x.to(tl.int64), (x > 0).to(tl.int32)), axis, extremes)
        _, forward = tl.associative_scan((2 * x + 1, x), axis, then)
        _, backward = tl.associative_scan((2 * x + 1, x), axis, then, reverse=True)
        results = (
            tl.sum(x, axis), tl.max(x - 9, axis), tl.min(x + 9, axis), tl.argmax(x, axis), low, high, count,
            x - tl.sum(x, axis, keep_dims=True), tl.cumsum(x, axis), tl.cumsum(x, axis, reverse=True),
            forward, backward,
        )  # fmt: skip
        record(out, results)
        out += 7 * count.numel + 5 * x.numel
    record(out, (tl.sum(x), tl.max(x - 9)))


def recurrence(x, axis):
    steps = np.moveaxis(x, axis, 0)
    states = np.zeros_like(steps)
    for i in range(len(steps)):
        states[i : i + 1] = steps[i : i + 1] + (states[i - 1 : i] * (2 * steps[i : i + 1] + 1) if i else 0)
    return np.moveaxis(states, 0, axis)


def check_each_axis(shape, warps):
    x, expected = small_integers(*shape, dtype=np.int32, most=8), []
    for axis in range(x.ndim):
        flipped = np.flip(x, axis)
        expected += [x.sum(axis), x.max(axis) - 9, x.min(axis) + 9, x.argmax(axis), x.min(axis), x.max(axis)]
        expected += [(x > 0).sum(axis), x - x.sum(axis, keepdims=True), x.cumsum(axis)]
        expected += [np.flip(flipped.cumsum(axis), axis), recurrence(x, axis), np.flip(recurrence(flipped, axis), axis)]
    expected = Record([*expected, x.sum(), x.max() - 9])
    along_each_axis[(1,)](x, expected.out, shape, num_warps=warps)
    expected.check()


CASES = [((1,), 4), ((1024,), 4), ((1000,), 8), ((32, 64), 4), ((128, 4), 8), ((3, 37), 2), ((48, 20), 12)]


@pytest.mark.parametrize("case", [*CASES, ((4, 8, 16), 1), ((5, 3, 6), 4)], ids=named)
def test_reductions_and_scans_along_each_axis(backend, case):
    check_each_axis(*case)


@pytest.mark.parametrize("shape", [(2,), (17,), (4097,), (1, 33), (33, 1), (9, 16), (2, 3, 4, 5)], ids=named)
def test_reductions_and_scans_of_more_shapes(host_backend, shape):
    check_each_axis(shape, 4)


@tegula.jit
def of_each_type(sources, outs):
    for t in tl.static_range(len(sources)):
        x = tl.load(sources[t] + positions((6, 40)))
        record(outs[t], (tl.sum(x, 1), tl.max(x, 0), tl.min(x), tl.cumsum(x, 1)))


def test_reductions_of_each_type(backend):
    x = small_integers(6, 40, dtype=np.int64)
    sources = [x > 0, (x * 42).astype(np.int8), (x * 42).astype(np.uint8), (x * 9999).astype(np.int16), x << 40]
    sources += [(abs(x) << 24).astype(np.uint32), *(x.astype(dtype) for dtype in (bf16, np.float16, "f4", "f8"))]
    wide = [each.astype(np.float64) for each in sources]
    records = [Record([each.sum(1), each.max(0), each.min(), each.cumsum(1)], np.float64) for each in wide]
    of_each_type[(1,)](tuple(sources), tuple(each.out for each in records))
    for each in records:
        each.check()


@tegula.jit
def greatest_common_divisor(a, b):
    for _ in range(12):
        if b != 0:
            a, b = b, a % b
    return a


@tegula.jit
def latest_mark(a, b):
    if b < 0:
        return a
    return b


@tegula.jit
def either(a, b):
    return a | b


@tegula.jit
def unusual(source, floats, out):
    x, f = tl.load(source + positions((6, 10))), tl.load(floats + positions((3, 5)))
    record(out, (
        tl.sum(tl.arange(0, 96)), tl.max(tl.full((96,), -1, tl.int32)), tl.sum(tl.full((7, 9), 2, tl.int32), 1),
        tl.reduce(x * 6 % 90, 0, greatest_common_divisor), tl.reduce(x > 56, 1, either), tl.xor_sum(x, 1),
        tl.associative_scan(tl.where(x % 4 == 0, x, -1), 1, latest_mark), tl.cumprod(x % 2 + 1, 0),
        tl.sum(tl.sum(x, 0)[None, :] * x, 1), tl.sum(tl.broadcast_to(tl.sum(x, 1)[:, None], (6, 3))),
        tl.max(f, 1), tl.min(f, 1), tl.sum(f, 1),
    ))  # fmt: skip


def test_padding_never_shows_and_combiners_may_branch_and_loop(backend):
    x, nan, inf = shuffled(6, 10), np.nan, np.inf
    floats = np.array([[nan, -3, nan, -1, -2], [nan] * 5, [-inf] * 5], np.float32)
    marks = np.where(x % 4 == 0, x, -1)
    for i in range(1, 10):
        marks[:, i] = np.where(marks[:, i] < 0, marks[:, i - 1], marks[:, i])
    expected = [4560, -1, [18] * 7, np.gcd.reduce(x * 6 % 90), (x > 56).any(1), np.bitwise_xor.reduce(x, 1), marks]
    expected += [(x % 2 + 1).cumprod(0), x @ x.sum(0), 3 * x.sum(), [-1, nan, -inf], [-3, nan, -inf], [nan, nan, -inf]]
    expected = Record(expected, np.float32)
    unusual[(1,)](x, floats, expected.out)
    expected.check()


@tegula.jit
def running_totals(source, out, steps):
    total = tl.zeros((8,), tl.float32)
    for step in range(steps):
        x = tl.load(source + step * 1024 + positions((8, 128))) + total[:, None]
        if tl.sum(x) % 2 == 0:
            total += tl.max(tl.cumsum(x - total[:, None], 1), 1)
        else:
            total -= tl.min(x - total[:, None], 1)
    tl.store(out + tl.arange(0, 8), total)


def test_reductions_in_loops_and_branches_reuse_their_memory_safely(backend):
    source, out, total = small_integers(9, 8, 128), np.zeros(8, np.float32), np.zeros(8)
    for x in source:
        total += x.cumsum(1).max(1) if x.sum() % 2 == 0 else -x.min(1)
    running_totals[(1,)](source, out, 9, num_warps=16)
    assert_equal(out, total)


@tegula.jit(do_not_specialize=["columns"])
def softmax(x, y, columns, BLOCK: tl.constexpr):
    offsets, mask = tl.program_id(0) * columns + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < columns
    row = tl.load(x + offsets, mask, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + offsets, weights / tl.sum(weights), mask)


@pytest.mark.parametrize("columns", [1, 2, 781, 1024])
def test_softmax(backend, columns):
    x = np.random.default_rng(0).normal(0, 5, (3, columns)).astype(np.float32)
    y, weights = np.zeros_like(x), np.exp(x.astype(float))
    softmax[(3,)](x, y, columns, 1024)
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=2e-5)


@pytest.mark.parametrize(("shape", "warps"), [((4096,), 32), ((2, 2048), 16)], ids=named)
def test_many_warps_share_out_their_partial_results(backend, shape, warps):
    @tegula.jit
    def reduced(source, out, SHAPE: tl.constexpr):
        x = tl.load(source + positions(SHAPE))
        record(out, (tl.sum(x, -1), tl.argmax(x, -1)))

    x = small_integers(*shape, dtype=np.int32, most=99)
    expected = Record([x.sum(-1), x.argmax(-1)])
    reduced[(1,)](x, expected.out, shape, num_warps=warps)
    expected.check()
