"""Sorts whose steps are unrolled, and take their partners from registers and lanes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tests.language.tiles import named, positions


@tegula.jit
def sorting(source, out, SHAPE: tl.constexpr, AXIS: tl.constexpr, DESCENDING: tl.constexpr):
    tl.store(out + positions(SHAPE), tl.sort(tl.load(source + positions(SHAPE)), AXIS, DESCENDING))


@pytest.mark.parametrize(
    "case",
    [((512,), 0, np.uint32), ((16, 32), 0, np.float32), ((8, 16), 1, np.int64), ((3, 16), 1, np.int8)],
    ids=named,
)
def test_an_unrolled_sort_orders_each_line(backend, case):
    shape, axis, dtype = case
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    if dtype == np.float32:
        x[::5, ::3] = np.nan
    out = np.zeros_like(x)
    sorting[(1,)](x, out, shape, axis, axis == 1)
    assert_array_equal(np.flip(out, 1) if axis == 1 else out, np.sort(x, axis))


def test_only_the_steps_that_cross_warps_use_shared_memory():
    x = np.zeros(128, np.int32)
    ptx = sorting.for_target("sm_90a").compile(x, x.copy(), (128,), 0, False, binding_hints=True).asm["ptx"]
    # Of 28 steps, one in the sixth stage and two in the seventh leave a warp.
    assert (ptx.count("bar.sync"), ptx.count("shfl.sync")) == (3, 25)


def test_a_gather_that_flips_bits_beyond_its_axis_is_clamped(backend):
    @tegula.jit
    def kernel(source, out):
        i = tl.arange(0, 64)
        tl.store(out + i, tl.gather(tl.load(source + i), i ^ 65, 0))

    out = np.zeros(64, np.int32)
    kernel[(1,)](np.arange(64, dtype=np.int32), out)
    assert_array_equal(out, 63)
