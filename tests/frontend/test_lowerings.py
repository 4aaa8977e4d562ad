"""What the front end builds out of simpler ops gives the right values."""

import numpy as np
import pytest

import tegula
import tegula.language as tl

pytestmark = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def test_a_descriptor_gathers_scatters_and_adds_inside_its_array(backend):
    @tegula.jit
    def kernel(source, target, gathered):
        rows = tl.arange(0, 3) * 2 - 1
        tile = tl.make_tensor_descriptor(source, [3, 3], [3, 1], [1, 4]).gather(rows, 1)
        tl.store(gathered + tl.arange(0, 12).reshape(3, 4), tile)
        tl.make_tensor_descriptor(target, [3, 3], [3, 1], [1, 4]).scatter(tile, rows, 0)
        tl.make_tensor_descriptor(target, [3, 3], [3, 1], [2, 2]).atomic_add([2, -1], 10)

    target, gathered = np.ones((3, 3), np.int32), np.ones((3, 4), np.int32)
    kernel[(1,)](np.arange(9, dtype=np.int32), target, gathered)
    assert gathered.tolist() == [[0, 0, 0, 0], [4, 5, 0, 0], [0, 0, 0, 0]]
    assert target.tolist() == [[1, 1, 1], [4, 5, 0], [11, 1, 1]]


def test_float_atomics_order_both_signs(backend):
    @tegula.jit
    def kernel(high, low, values, old):
        i = tl.arange(0, 6)
        tl.store(old + i, tl.atomic_max(high + i, tl.load(values + i)))
        tl.atomic_min(low + i, tl.load(values + i))

    before, values = np.float32([1, 1, -1, -1, -1, -np.inf]), np.float32([2, -2, 2, -2, -0.5, -0.0])
    high, low, old = before.copy(), before.copy(), np.zeros(6, np.float32)
    kernel[(1,)](high, low, values, old)
    np.testing.assert_array_equal([high, low, old], [np.maximum(before, values), np.minimum(before, values), before])


def test_a_run_time_index_past_a_tuple_gives_its_last_item(backend):
    @tegula.jit
    def kernel(out):
        i = tl.program_id(0)
        tl.store(out + i, (7, -1, 2**31)[i])

    out = np.zeros(4, np.int64)
    kernel[(4,)](out)
    assert out.tolist() == [7, -1, 2**31, 2**31]


def test_a_loop_that_may_break_stops_before_its_counter_wraps(backend):
    @tegula.jit
    def kernel(out, stop):
        count = 0
        for _ in range(stop - 5, stop, 4):
            if count == 9:
                break
            count += 1
        tl.store(out, count)

    out = np.zeros(1, np.int32)
    kernel[(1,)](out, 2**31 - 1)
    assert out[0] == 2


def test_pythons_own_constructs_give_pythons_values(backend):
    bonus = tl.constexpr(7)

    @tegula.jit
    def kernel(out, n, NOTHING: tl.constexpr):
        digits, total = 0, 0
        for digit in reversed(range(1, 4)):
            digits = 10 * digits + digit
        for _ in range(n):
            total += sum([3 - bonus for bonus in (1, 2)])
        first, *middle, last = n, 4, 5, 6
        extremes = max((-5, 3), key=abs), min((), default=2), max(1, 2, propagate_nan=tl.PropagateNan.ALL)
        values = digits, total + bonus, first + last, sum(middle), 2 < 1 < NOTHING.size, *extremes
        for place, value in enumerate(values):
            tl.store(out + place, value)

    kernel[(1,)](out := np.ones(8, np.int32), 3, None)
    assert out.tolist() == [321, 16, 9, 9, 0, -5, 2, 2]
