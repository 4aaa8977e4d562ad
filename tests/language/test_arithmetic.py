import itertools
import math
import operator

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import INTEGERS, Record, assert_same, bf16, named, record

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def all_pairs(values, dtype):
    return np.array(list(itertools.product(values, values)), dtype).T.copy()


def wrapped(numbers, dtype):
    return np.array([int(each) % 2**64 for each in numbers], np.uint64).astype(dtype)


@tegula.jit
def integer_operators(pairs, outs, N: tl.constexpr):
    for t in tl.static_range(len(pairs)):
        a, b = tl.load(pairs[t] + tl.arange(0, N)), tl.load(pairs[t] + N + tl.arange(0, N))
        # Division by zero must not trap, but its value is unspecified.
        quotient, remainder = tl.where(b == 0, 0, a // b), tl.where(b == 0, 0, a % b)
        record(outs[t], (
            a + b, a - b, a * b, quotient, remainder, a & b, a | b, a ^ b, a << b, a >> b, ~a, -a, tl.abs(a),
            tl.minimum(a, b), tl.maximum(a, b), a == b, a != b, a < b, a <= b, a > b, a >= b, a + 1 > a, a * 2 // 2,
            a // 4, a % 4, a // 7, a % 7,
        ))  # fmt: skip


def expected_of_integers(pairs):
    info = np.iinfo(pairs.dtype)

    def wrap(number):
        return (number - info.min) % 2**info.bits + info.min

    def divide(a, b):
        return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    def shift(count):
        return count if 0 <= count < info.bits else info.bits

    functions = [operator.add, operator.sub, operator.mul, divide, lambda a, b: b and a - divide(a, b) * b]
    functions += [operator.and_, operator.or_, operator.xor, lambda a, b: a << shift(b), lambda a, b: a >> shift(b)]
    functions += [lambda a, b: ~a, lambda a, b: -a, lambda a, b: abs(a), min, max, *COMPARISONS]
    functions += [lambda a, b: wrap(a + 1) > a, lambda a, b: divide(wrap(a * 2), 2)]
    functions += [lambda a, b: divide(a, 4), lambda a, b: a - divide(a, 4) * 4]
    functions += [lambda a, b: divide(a, 7), lambda a, b: a - divide(a, 7) * 7]
    return [wrapped(map(function, *pairs.tolist()), pairs.dtype) for function in functions]


@pytest.mark.parametrize("dtypes", [INTEGERS[:4], INTEGERS[4:]], ids=["signed", "unsigned"])
def test_integers_wrap_truncate_and_shift_out(backend, dtypes):
    pairs = []
    for info in map(np.iinfo, dtypes):
        edges = [0, 1, 2, 7, -1, -7, info.bits - 1, info.bits, info.min + 3, info.max, info.max // 2 + 1, info.max + 1]
        pairs.append(all_pairs(wrapped(edges, info.dtype), info.dtype))
    records = [Record(expected_of_integers(each), each.dtype) for each in pairs]
    integer_operators[(1,)](tuple(pairs), tuple(each.out for each in records), N=144)
    for each in records:
        each.check(assert_same)


@tegula.jit
def truth_tables(pairs, out):
    a, b = tl.load(pairs + tl.arange(0, 4)), tl.load(pairs + 4 + tl.arange(0, 4))
    record(out, (a & b, a | b, a ^ b, ~a, not a, a and b, a or b, a + b, a * b, a == b, a < b, tl.where(a, b, ~b)))


def test_booleans_are_one_bit_integers(backend):
    a, b = pairs = all_pairs([False, True], bool)
    expected = Record([a & b, a | b, a ^ b, ~a, ~a, a & b, a | b, a ^ b, a & b, a == b, a < b, a == b])
    truth_tables[(1,)](pairs, expected.out)
    expected.check()


@tegula.jit
def float_operators(pairs, outs, N: tl.constexpr):
    for t in tl.static_range(len(pairs)):
        a, b = tl.load(pairs[t] + tl.arange(0, N)), tl.load(pairs[t] + N + tl.arange(0, N))
        low, high = tl.minimum(a, b), tl.maximum(a, b)
        least, most = tl.minimum(a, b, tl.PropagateNan.ALL), tl.maximum(a, b, tl.PropagateNan.ALL)
        record(outs[t], (
            a + b, a - b, a * b, -a, tl.abs(a), a == b, a != b, a < b, a <= b, a > b, a >= b, a + 0.0, a * 0.0, a - a,
            a != a, ~(a < b), tl.where(a < b, a, b), a + b - b, tl.abs(low), tl.abs(high), tl.abs(least), tl.abs(most),
        ))  # fmt: skip


def test_floats_keep_nans_infinities_zeros_and_their_own_rounding(backend):
    edges = [0.0, -0.0, 1.0, 2.0, 2.5, -7.0, 0.1, 3e-7, 1e-39, 257.0, 60000.0, math.inf, -math.inf, math.nan]
    pairs = [all_pairs(edges, dtype) for dtype in (bf16, np.float16, np.float32, np.float64)]
    records = []
    with np.errstate(all="ignore"):
        for a, b in pairs:
            zero, (x, y) = np.zeros_like(a), (each.astype(np.float64) for each in (a, b))
            expected = [a + b, a - b, a * b, -a, abs(a), *(compare(x, y) for compare in COMPARISONS)]
            expected += [a + zero, a * zero, a - a, x != x, ~(x < y), np.where(x < y, a, b), a + b - b]
            expected += [abs(choose(x, y)) for choose in (np.fmin, np.fmax, np.minimum, np.maximum)]
            records.append(Record(expected, a.dtype))
    float_operators[(1,)](tuple(pairs), tuple(each.out for each in records), N=len(edges) ** 2)
    for each in records:
        each.check(assert_same)


@tegula.jit
def scalar_facts(out, halves, seven, big, half, flag):
    two_and_a_half, two = tl.load(halves), tl.load(halves + 1)
    MINUS: tl.constexpr = -7
    record(out, (
        -seven // 2, -seven % 2, tl.full((), MINUS // 2, tl.int32), tl.full((), MINUS % 2, tl.int32),
        two_and_a_half + two, seven / 2, -seven % 2.5, tl.cdiv(seven, 2), big >> 33, half * seven, flag.to(tl.int32),
        min(seven, 3), max(seven, 3, 9), seven.to(tl.int64) << 40, tl.clamp(half, 1.0, 2.0), tl.fma(half, half, half),
    ))  # fmt: skip


def test_scalars(backend):
    expected = Record([-3, -1, -4, 1, 4.5, 3.5, -2, 4, 5, 3.5, 1, 3, 9, 7 << 40, 1, 0.75], np.float64)
    scalar_facts[(1,)](expected.out, np.array([2.5, 2.0], bf16), 7, 5 << 33, 0.5, True)
    expected.check()


@tegula.jit
def divide_both_ways(out, n, N: tl.constexpr):
    for place, value in enumerate((n // 2, n % 2, N // 2, N % 2)):
        tl.store(out + place, value)


def test_division_truncates_at_run_time_and_floors_on_constexprs(quick_backend):
    divide_both_ways[(1,)](out := np.zeros(4, np.int32), -7, -7)
    assert out.tolist() == [-3, -1, -4, 1]


@tegula.jit
def widen(out, n):
    tl.store(out, n.to(tl.int64) * 2**32)


@pytest.mark.parametrize("n", [42, 1, 0, 16, -1])
def test_specialising_an_integer_does_not_change_its_type(quick_backend, n):
    out = np.zeros(1, np.int64)
    widen[(1,)](out, n)
    assert out[0] == n << 32


@tegula.jit
def mixed_sum(a, b, out, EXPECTED: tl.constexpr):
    total = tl.load(a + tl.arange(0, 2)) + tl.load(b + tl.arange(0, 2))
    tl.static_assert(total.dtype == EXPECTED)
    tl.store(out + tl.arange(0, 2), total)


@pytest.mark.parametrize(
    ("left", "right", "result", "values"),
    [
        (np.int8, np.int8, tl.int8, [-56, -2]),
        (np.int8, np.uint8, tl.uint8, [200, 254]),
        (np.int8, np.uint16, tl.uint16, [200, 65534]),
        (np.uint8, np.int16, tl.int16, [200, 254]),
        (np.int32, np.uint32, tl.uint32, [200, 2**32 - 2]),
        (np.uint32, np.int64, tl.int64, [200, 2**32 - 2]),
        (bool, np.int8, tl.int8, [101, 0]),
        (np.float16, bf16, tl.float16, [200, -2]),
        (bf16, np.int32, tl.float32, [200, -2]),
        (np.float16, np.int64, tl.float16, [200, -2]),
        (np.float32, np.float64, tl.float64, [200, -2]),
    ],
    ids=named,
)
def test_promotion(host_backend, left, right, result, values):
    out = np.zeros(2)
    mixed_sum[(1,)](np.array([100, -1]).astype(left), np.array([100, -1]).astype(right), out, result)
    assert out.tolist() == values


@tegula.jit
def functions(inputs, outs, N: tl.constexpr):
    for t in tl.static_range(len(inputs)):
        x = tl.load(inputs[t] + tl.arange(0, N))
        y = tl.abs(x) + 0.25
        record(outs[t], (
            tl.exp(x), tl.exp2(x), tl.log(y), tl.log2(y), tl.sin(x), tl.cos(x), tl.sqrt(y), tl.rsqrt(y), tl.erf(x),
            tl.floor(x), tl.ceil(x), tl.sigmoid(x), x / y, x % y, tl.fma(x, y, x), tl.exp(x - float("inf")),
        ))  # fmt: skip


def test_common_functions_are_accurate(backend):
    inputs, records = [], []
    for dtype in (np.float32, np.float64):
        inputs.append(np.linspace(-9, 9, 101, dtype=dtype))
        x, y = inputs[-1].astype(float), (abs(inputs[-1]) + 0.25).astype(float)
        expected = [np.exp(x), np.exp2(x), np.log(y), np.log2(y), np.sin(x), np.cos(x), np.sqrt(y), y**-0.5]
        expected += [list(map(math.erf, x)), np.floor(x), np.ceil(x), 1 / (1 + np.exp(-x)), x / y, np.fmod(x, y)]
        records.append(Record([*expected, x * y + x, 0 * x], dtype))
    functions[(1,)](tuple(inputs), tuple(each.out for each in records), N=101)
    records[0].check(lambda actual, wanted, label: np.testing.assert_allclose(actual, wanted, 2e-6, 2e-7, True, label))
    records[1].check(
        lambda actual, wanted, label: np.testing.assert_allclose(actual, wanted, 1e-14, 1e-15, True, label)
    )


@tegula.jit
def rounded_once(x, out):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(x + 64 + tl.arange(0, 64))
    product = a * b
    record(out, (tl.div_rn(a, b), tl.sqrt_rn(a), a * a - b, tl.fma(a, b, -product)))


def test_without_fusion_each_operation_rounds_correctly(backend):
    a, b = x = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype(np.float32)
    expected = Record([a / b, np.sqrt(a), a * a - b, a.astype(float) * b - a * b], np.float32)
    rounded_once[(1,)](x, expected.out, enable_fp_fusion=False)
    expected.check()


@tegula.jit
def high_products(pairs, outs):
    for t in tl.static_range(len(pairs)):
        a, b = tl.load(pairs[t] + tl.arange(0, 25)), tl.load(pairs[t] + 25 + tl.arange(0, 25))
        tl.store(outs[t] + tl.arange(0, 25), tl.umulhi(a, b))


def test_the_high_half_of_a_product(backend):
    pairs = [all_pairs(wrapped([0, 3, -1, 0xD2511F53, -(2**31)], dtype), dtype) for dtype in (np.uint32, np.uint64)]
    outs = tuple(np.zeros(25, each.dtype) for each in pairs)
    high_products[(1,)](tuple(pairs), outs)
    for out, each in zip(outs, pairs, strict=True):
        assert out.tolist() == [a * b >> 8 * out.itemsize for a, b in each.T.tolist()]


def test_a_wide_label_equals_no_index_with_the_same_low_bits(backend):
    @tegula.jit
    def one_hot(labels, out):
        index = tl.arange(0, 8)
        tl.store(out + 8 * tl.program_id(0) + index, index - 4 == tl.load(labels + tl.program_id(0)))

    labels, out = np.array([2, -3, 2**32 + 2, 2**32 - 3, -(2**32), 2**63 - 1]), np.zeros((6, 8), np.int32)
    one_hot[(6,)](labels, out)
    assert out.tolist() == (np.arange(-4, 4) == labels[:, None]).tolist()
