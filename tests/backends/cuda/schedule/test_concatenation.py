"""Loads that are only concatenated land side by side, as the parts of one tile of a ring."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.backends.cuda.schedule import test_loops
from tests.backends.cuda.schedule.test_loops import integers, remarks, square, times

pytestmark = test_loops.pytestmark


@pytest.mark.parametrize(("axis", "target"), [(0, "TMA"), (1, "TMA"), (1, "cp.async")])
def test_concatenated_loads_land_in_one_tile(backend, axis, target):
    @tegula.jit
    def kernel(a, b, c, places, steps, AXIS: tl.constexpr, TMA: tl.constexpr):
        """The parts are 16 rows of two slabs each, or 16 columns, which are narrower than a slab."""
        total = tl.zeros((64, 64), tl.float32)
        parts = tl.make_tensor_descriptor(a, (512, 512), (512, 1), (16, 128) if AXIS == 0 else (128, 16))
        for step in range(steps):
            tiles = ()
            for part in tl.static_range(4):
                place = tl.load(places + part) * 16
                if TMA:
                    tiles += (parts.load((place, step * 128) if AXIS == 0 else (step * 128, place)),)
                else:
                    rows = (step * 128 + tl.arange(0, 128)[:, None]) ^ tl.load(places + 4)
                    tiles += (tl.load(a + rows * 512 + place + tl.arange(0, 16)[None, :]),)
            whole = tl.cat(tl.cat(tiles[0], tiles[1], dim=AXIS), tl.cat(tiles[2], tiles[3], dim=AXIS), dim=AXIS)
            total = tl.dot(whole if AXIS == 0 else whole.T, tl.load(square(b + step * 8192, 128, 64)), total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(512, 512), integers(512, 64), np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, np.array([7, 2, 31, 2, 0], np.int32), 4, axis, target == "TMA")
    remarks(compiled, f"{target} into a ring", "as one of 4 parts of a tile")
    assert "= stage" not in compiled.asm["scheduled"]
    lines = (a if axis == 0 else a.T).reshape(32, 16, 512)[[7, 2, 31, 2]]
    np.testing.assert_array_equal(c, times(lines.reshape(64, 512), b))


def test_loops_with_like_loads_may_concatenate_them_differently(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        total = tl.zeros((64, 64), tl.float32)
        for negated in tl.static_range(2):
            for step in range(steps):
                left = tl.load(square(a + step * 8192, 64, 64))
                right = tl.load(square(a + step * 8192 + 4096, 64, 64))
                whole = tl.cat(left, -right if negated else right, dim=1)
                total = tl.dot(whole, tl.load(square(b + step * 8192, 128, 64)), total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(3, 2, 64, 64), integers(3, 2, 64, 64), np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, 3)
    assert "as one of 2 parts of a tile" in compiled.explain()
    np.testing.assert_array_equal(c, 2 * times(a[:, 0], b[:, 0]).sum(0))


def test_a_tile_of_a_shared_ring_may_come_whole_in_one_loop_and_in_parts_in_another(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        total = tl.zeros((64, 64), tl.float32)
        for crossed in tl.static_range(2):
            for step in range(steps):
                first = tl.load(square(a + step * 4096, 64, 16))
                second = tl.load(square(a + step * 4096 + 1024, 64, 16))
                whole = tl.load(square(b + step * 2048, 64, 32))
                third = tl.load(square(a + step * 4096 + 2048, 64, 16))
                fourth = tl.load(square(a + step * 4096 + 3072, 64, 16))
                total = tl.dot(tl.cat(first, third if crossed else second, dim=1), whole.T, total)
                total = tl.dot(tl.cat(second if crossed else third, fourth, dim=1), whole.T, total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(3, 4, 64, 16), integers(3, 64, 32), np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, 3)
    assert compiled.asm["scheduled"].count("= ring") == 1
    joined = sum(np.concatenate([a[:, left], a[:, right]], -1) for left, right in ((0, 1), (2, 3), (0, 2), (1, 3)))
    np.testing.assert_array_equal(c, times(joined, b.transpose(0, 2, 1)).sum(0))
