import itertools

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, assert_equal, positions, record, shuffled, small_integers


@tegula.jit
def counting(bounds, out):
    bounds += tl.program_id(0) * 3
    start, stop, step = tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + 2)
    count, last, down, triangle = 0, start * 0 - 1, start * 0, 0
    for i in range(start, stop, step):
        count += 1
        last = i
    if stop - start < 100 and start - stop < 100 and start < 1000:
        for i in range(stop, start, -3):
            down = down * 2 + i
        for i in range(start, stop):
            for _ in range(start, i):
                triangle += 1
            i += 100
    record(out + tl.program_id(0) * 4, (count, last, down, triangle))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ranges_count_as_python_does_even_at_the_end_of_the_type(backend, dtype):
    top = int(np.iinfo(dtype).max)
    bounds = [
        (0, 0, 1),
        (0, 1, 1),
        (5, 2, 1),
        (-7, 9, 4),
        (0, 12, 4),
        (3, 4, 100),
        (top - 5, top, 4),
        (0, top, top // 2),
    ]
    expected = []
    for start, stop, step in bounds:
        steps, down, small = range(start, stop, step), 0, abs(stop - start) < 100 and start < 1000
        for i in range(stop, start, -3) if small else ():
            down = down * 2 + i
        expected += [len(steps), steps[-1] if steps else -1, down, sum(range(stop - start)) if small else 0]
    expected = Record([np.array(expected, np.int64)], np.int64)
    counting[(len(bounds),)](np.array(bounds, dtype), expected.out)
    expected.check(np.testing.assert_array_equal)


@tegula.jit
def stepping(ends, steps, out, MOST: tl.constexpr):
    row = tl.program_id(0)
    start, stop, step = tl.load(ends + 2 * row), tl.load(ends + 2 * row + 1), tl.load(steps + row)
    visited = out + row * 8
    for i in range(start, stop, step):
        tl.store(visited, i)
        visited += 1
        if MOST is not None and visited == out + row * 8 + MOST:
            break


def spans_of(dtype, step_type):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    least, most = int(np.iinfo(step_type).min), int(np.iinfo(step_type).max)
    spans = [(20, 2, -3), (2, 20, -3), (2, 20, 3), (20, 2, 3), (20, 2, 0), (2, 20, 0), (5, 5, -1), (6, 5, least)]
    spans += [(low + 7, low, -3), (high, high - 4, -1), (high - 7, high, 3), (high, low, least), (low, high, most)]
    spans += [(high, high + least + more, least) for more in (-1, 0, 1)]
    spans += [(low, high, least), (low, low, least), (high, high, least), (high, low, -most), (high, low, least // 2)]
    spans = [span for span in spans if low <= span[1] <= high and least <= span[2]]
    return [(start, stop, step) for start, stop, step in spans if not step or not range(start, stop, step)[8:]]


@pytest.mark.parametrize("most", [None, 4])
@pytest.mark.parametrize(
    ("dtype", "step_type"),
    [("i4", "i4"), ("i8", "i8"), ("u4", "i4"), ("u8", "i8"), ("u4", "u4"), ("i8", "i4"), ("u8", "i1"), ("i1", "i1")],
)
def test_a_step_may_have_either_sign_at_run_time(backend, dtype, step_type, most):
    spans = spans_of(dtype, step_type)
    expected = np.full((len(spans), 8), 99, dtype)
    out = expected.copy()
    for row, span in zip(expected, spans, strict=True):
        visited = list(range(*span)[:most]) if span[2] else []
        row[: len(visited)] = visited
    ends = np.array([span[:2] for span in spans], dtype)
    steps = np.array([span[2] for span in spans], step_type)
    stepping[(len(spans),)](ends, steps, out, most)
    np.testing.assert_array_equal(out, expected)


@tegula.jit
def summing(out, start, stop, step, STEP: tl.constexpr):
    by_argument, by_constant = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for i in range(start, stop, step):
        by_argument += i
    for i in range(start, stop, STEP):
        by_constant += i
    record(out, (by_argument, by_constant))


@pytest.mark.parametrize("span", [(20, 2, -3), (2**31 - 1, -(2**31), -(2**31)), (2**40, 0, -(2**39) + 5)], ids=str)
def test_an_argument_steps_as_a_constant_does(backend, span):
    out = np.zeros(2, np.int64)
    summing[(1,)](out, *span, span[2])
    assert out.tolist() == [sum(range(*span))] * 2


@tegula.jit
def leaving_loops(out):
    n = tl.program_id(0)
    until_four, odd, nested, steps, value = 0, 0, 0, 0, n + 1
    tile = tl.zeros((5,), tl.int32)
    for i in range(10):
        if i == 4:
            break
        until_four += i
    for i in range(n):
        if i % 2 == 0:
            continue
        odd += i
        tile += tl.arange(0, 5) * i
        if odd > 8:
            break
        tile += 1
    for i in range(n):
        for j in range(n):
            if j > i:
                break
            nested += j
        nested += 100
    while True:
        if value == 1:
            break
        steps += 1
        if value % 2 == 0:
            value //= 2
            continue
        value = 3 * value + 1
    record(out + n * 9, (until_four, odd, nested, steps, tile))


def test_break_and_continue(backend):
    expected = []
    for n, steps in enumerate([0, 1, 7, 2, 5, 8, 16, 3, 19, 6]):
        taken = [i for i in (1, 3, 5) if i < n]
        expected += [6, sum(taken), sum(100 + sum(range(i + 1)) for i in range(n)), steps]
        expected += [np.arange(5) * sum(taken) + min(len(taken), 2)]
    expected = Record(expected)
    leaving_loops[(10,)](expected.out)
    expected.check()


@tegula.jit
def carrying(x, out):
    steps = tl.program_id(0)
    a, b, c = tl.load(x + positions((12, 12))), tl.zeros((12, 12), tl.int32), positions((12, 12))
    pointers, mask, previous, turned = x + tl.arange(0, 12), tl.arange(0, 12) < 0, tl.zeros((12,), tl.int32), a
    first, second, offsets = 0, 1, tl.arange(0, 12)
    for step in range(steps):
        a, b, c = b, c, a + b
        first, second = second, first + second
        previous = tl.load(pointers, mask, other=7) - previous
        pointers += 12
        offsets += step
        mask = previous & 1 == 1
        turned = turned.T + tl.arange(0, 12)
    record(out + steps * 625, (a, b, c, turned, first, previous, tl.load(pointers), mask, offsets))


def test_carried_values_all_change_at_once(backend):
    x, expected = shuffled(12, 12), []
    a, b, c, turned = x, 0 * x, np.arange(144).reshape(12, 12), x
    first, second, previous, mask, offsets = 0, 1, np.zeros(12, int), np.zeros(12, bool), np.arange(12)
    for step in range(6):
        expected += [a, b, c, turned, first, previous, x[step], mask, offsets]
        a, b, c, first, second, turned = b, c, a + b, second, first + second, turned.T + np.arange(12)
        previous, offsets = np.where(mask, x[step], 7) - previous, offsets + step
        mask = previous & 1 == 1
    expected = Record(expected)
    carrying[(6,)](x, expected.out)
    expected.check()


@tegula.jit
def classify(n, tile):
    if n < 2:
        return tile, -1
    if n % 2 == 0:
        if n == 4:
            return tile * 0, 40
        tile += 1
    return -tile, n


@tegula.jit
def branching(x, y, out):
    n, i = tl.program_id(0), tl.arange(0, 40)
    if n == 7:
        return
    if n % 3 == 0:
        tile, source = tl.load(x + i), x
    elif n % 3 == 1:
        tile, source = i, y
    else:
        tile, source = tl.cumsum(tl.load(y + i), 0), y + 1
    classified, kind = classify(n, tile)
    if n > 100:
        tile = tl.load(x + 2**40 + i)
    while tl.max(tile) > 5:
        tile //= 2
    record(out + n * 123, (classified, kind, tl.load(source + n), tile, i if n > 3 else -i, 1 if not n else 2))


def test_branches_returns_and_loops_that_depend_on_data(backend):
    x, y, i, expected = shuffled(40), shuffled(41), np.arange(40), []
    for n in range(7):
        tile, source = [(x, x), (i, y), (y[:40].cumsum(), y[1:])][n % 3]
        expected += [tile, -1] if n < 2 else [tile * 0, 40] if n == 4 else [-tile - (n % 2 == 0), n]
        while tile.max() > 5:
            tile = tile // 2
        expected += [source[n], tile, i if n > 3 else -i, 2 if n else 1]
    expected = Record(expected)
    branching[(8,)](x, y, expected.out)
    expected.check()


@tegula.jit
def double(x):
    return x * 2


@tegula.jit
def apply(function, x, TIMES: tl.constexpr = 2):
    for _ in tl.static_range(TIMES):
        x = function(x)
    return x


@tegula.jit
def at_compile_time(out, bias, MODE: tl.constexpr, FUNCTION: tl.constexpr):
    x = tl.arange(0, 4)
    if bias is not None:
        x += tl.load(bias)
    if MODE == "twice":
        x = apply(FUNCTION, x)
    elif MODE == "thrice":
        x = apply(FUNCTION, x, TIMES=3)
    else:
        raise ValueError(MODE)
    tl.store(out + tl.arange(0, 4), x)


@pytest.mark.parametrize(("bias", "mode"), list(itertools.product([0, 5], ["twice", "thrice"])))
def test_constants_choose_code(host_backend, bias, mode):
    out = np.zeros(4, np.int32)
    at_compile_time[(1,)](out, np.int32([bias]) if bias else None, mode, double)
    assert_equal(out, (np.arange(4) + bias) * {"twice": 4, "thrice": 8}[mode])


@tegula.jit(do_not_specialize=["steps"])
def sum_of_named_blocks(x, table, out, steps):
    total = tl.zeros((256,), tl.float32)
    for step in tl.range(steps, num_stages=4):
        total += tl.load(x + tl.load(table + step) * 256 + tl.arange(0, 256))
    tl.store(out + tl.arange(0, 256), total)


@pytest.mark.parametrize("steps", [0, 1, 2, 5, 9])
def test_a_pipelined_loop_reads_nothing_past_its_table(backend, steps):
    x, out = small_integers(9, 256), np.ones(256, np.float32)
    table = np.concatenate([shuffled(9)[:steps], [2**40] * 8]).astype(np.int64)
    sum_of_named_blocks[(1,)](x, table, out, steps)
    assert_equal(out, x[table[:steps]].sum(0))


@tegula.jit
def running_means(x, out, n, N: tl.constexpr):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 8)[None, :]
    mean = tl.zeros((16, 8), tl.float32)
    count = tl.zeros((16, 8), tl.float32)
    halved = tl.broadcast_to(tl.load(x + tl.zeros((1, 1), tl.int32)), (16, 8))
    late = tl.zeros((16, 8), tl.float32)
    for start in range(0, N, 8):
        inside = start + columns < N
        count = tl.where(inside, count + 1, count)
        late = halved if start < n else mean  # it repeats only until the last trips
        mean = tl.where(inside, mean + (tl.load(x + rows * N + start + columns, inside) - mean) / count, mean)
        if start > 0:
            halved *= 0.5
    at = out + rows * 8 + columns
    tl.store(at, mean)
    tl.store(at + 128, count + halved)
    tl.store(at + 256, late)


@pytest.mark.parametrize("length", [32, 29])
def test_carried_tiles_that_repeat_along_an_axis(backend, length):
    x = np.arange(64, 64 + 16 * length, dtype=np.float32).reshape(16, length)
    out = np.zeros((3, 16, 8), np.float32)
    running_means[(1,)](x, out, 16, length)
    means = np.stack([x[:, column::8].mean(1) for column in range(8)], 1)
    counts = np.broadcast_to([len(range(column, length, 8)) + 8 for column in range(8)], (16, 8))
    np.testing.assert_allclose(out, [means, counts, x[:, 8:16]], rtol=1e-6)
