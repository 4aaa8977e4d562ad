"""Combiners that spell out an extreme become one instruction, and keep their meaning for NaN."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import shuffled


@tegula.jit
def greatest_or_nan(a, b):
    return tl.where((a > b) | (a != a), a, b)


@tegula.jit
def least_number(a, b):
    return tl.where((b < a) | (a != a), b, a)


@tegula.jit
def later_unless_greater(a, b):
    return tl.where(a > b, a, b)


@tegula.jit
def fold_rows(x, out, COMBINE: tl.constexpr):
    rows = tl.arange(0, 2)
    tl.store(out + rows, tl.reduce(tl.load(x + rows[:, None] * 256 + tl.arange(0, 256)), 1, COMBINE))


@pytest.mark.parametrize(("combine", "reference"), [(greatest_or_nan, np.max), (least_number, np.nanmin)])
def test_an_extreme_keeps_its_meaning(backend, combine, reference):
    x = shuffled(512).astype(np.float32).reshape(2, 256)
    x[1, 77] = np.nan
    out = np.zeros(2, np.float32)
    fold_rows[(1,)](x, out, combine)
    np.testing.assert_array_equal(out, reference(x, axis=1))


@pytest.mark.parametrize(
    ("combine", "compares"), [(greatest_or_nan, False), (least_number, False), (later_unless_greater, True)]
)
def test_only_a_combiner_that_treats_both_sides_alike_loses_its_comparisons(combine, compares):
    x = np.zeros(512, np.float32)
    ptx = fold_rows.for_target("sm_90a").compile(x, x.copy(), combine).asm["ptx"]
    assert ("setp.gt.f32" in ptx or "setp.lt.f32" in ptx) == compares
