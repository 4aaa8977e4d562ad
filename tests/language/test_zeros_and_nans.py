"""No rewrite or lowering may lose the sign of a zero, an infinity or a NaN."""

import itertools

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import FLOATS, Record, assert_same, named, record

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 2.0]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tegula.jit
def negate(arrays):
    for x in arrays:
        i = tl.arange(0, 8)
        tl.store(x + 8 + i, -tl.load(x + i))
        tl.store(x + 16, -tl.load(x))
        tl.store(x + 17, -tl.zeros((), x.dtype.element_ty))


def test_negation_changes_the_sign_and_nothing_else(backend):
    arrays = tuple(np.resize(SPECIAL, 18).astype(dtype) for dtype in FLOATS)
    negate[(1,)](arrays)
    for x in arrays:
        assert_same(x[8:], [*-x[:8].astype(np.float64), -0.0, -0.0], x.dtype.name)


@tegula.jit
def with_constants(values, out):
    pointers = values + tl.arange(0, 8)
    x = tl.load(pointers)
    never = tl.arange(0, 8) < 0
    record(out, (
        x + 0.0, x + -0.0, x - 0.0, x - -0.0, 0.0 - x, -0.0 - x, x * 0.0, x * -0.0, x * 1.0, x * -1.0, x - x, 1.0 / -x,
        0.0 / x, tl.abs(-x), -tl.abs(x), tl.where(x > 0, 0.0, -0.0), tl.where(x == 0, 0.0, x), tl.where(x < 0, -x, x),
        tl.load(pointers, never, other=-0.0), tl.load(pointers, never, other=float("nan")),
        tl.fma(x, 0.0, -0.0), x % 1.0,
    ))  # fmt: skip


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=named)
def test_identities_of_real_numbers_are_not_applied_to_floats(backend, dtype):
    x = np.array(SPECIAL)
    results = [x + 0.0, x + -0.0, x - 0.0, x - -0.0, 0.0 - x, -0.0 - x, x * 0.0, x * -0.0, x, -x, x - x, 1.0 / -x]
    results += [0.0 / x, abs(x), -abs(x), np.where(x > 0, 0.0, -0.0), np.where(x == 0, 0.0, x), np.where(x < 0, -x, x)]
    results += [np.full(8, -0.0), np.full(8, np.nan), x * 0.0 + -0.0, np.fmod(x, 1.0)]
    expected = Record(results, np.float64)
    with_constants[(1,)](x.astype(dtype), expected.out)
    expected.check(assert_same)


@tegula.jit
def extremes(left, right, out):
    i = tl.arange(0, 64)
    a, b = tl.load(left + i), tl.load(right + i)
    every: tl.constexpr = tl.PropagateNan.ALL
    record(out, (tl.minimum(a, b), tl.maximum(a, b), tl.minimum(a, b, every), tl.maximum(a, b, every)))


@pytest.mark.parametrize("dtype", FLOATS[3:], ids=named)
def test_extremes_take_negative_zero_for_the_lesser(backend, dtype):
    def choose(function, pair):
        numbers = [x for x in pair if x == x] or pair
        return function(numbers, key=lambda x: (x, np.copysign(1, x)))

    pairs = list(itertools.product(SPECIAL, repeat=2))
    ignoring = [[choose(function, pair) for pair in pairs] for function in (min, max)]
    propagating = [np.where(np.isnan(pairs).any(1), np.nan, each) for each in ignoring]
    expected = Record(ignoring + propagating, np.float64)
    extremes[(1,)](*np.array(pairs, dtype).T.copy(), expected.out)
    expected.check(assert_same)


@tegula.jit
def across(values, out, N: tl.constexpr):
    x = tl.load(values + tl.arange(0, 2)[:, None] * N + tl.arange(0, N))
    record(
        out, (tl.sum(x, 1), tl.max(x, 1), tl.min(x, 1), tl.cumsum(x, 1), tl.sum(x.T, 0), tl.sort(x, 1), tl.flip(x, 1))
    )


@pytest.mark.parametrize("count", [1, 5, 64, 100])
def test_reductions_add_no_zero_or_number_of_their_own(backend, count):
    row = np.array([-0.0, np.nan])
    x = np.repeat(row[:, None], count, 1).astype(np.float32)
    expected = Record([row, row, row, x, row, x, x], np.float32)
    across[(1,)](x, expected.out, count)
    expected.check(assert_same)


@tegula.jit
def reciprocals(out, as_argument, AS_CONSTANT: tl.constexpr):
    record(out, (1.0 / as_argument, 1.0 / tl.full((), AS_CONSTANT, tl.float32)))


def test_the_two_zeros_are_different_arguments(backend):
    for zero in 0.0, -0.0, 0.0, -0.0:
        out = np.zeros(2, np.float32)
        reciprocals[(1,)](out, zero, zero)
        assert_same(out, np.copysign(np.inf, zero))
