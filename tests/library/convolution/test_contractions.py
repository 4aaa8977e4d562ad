"""A CPU's convolutions: products over all the taps and channels, and depthwise ones of shifted planes."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula import ops
from tegula.driver.cpu.device import cpu_device
from tests.library.convolution.cases import Case

_NO_RESERVE = 0x4000
FIRST = ("first",) * 3
CASES = {
    "a stem": Case(2, 3, 20, (13, 9), (5, 3), stride=2, padding=(2, 1)),
    "groups with padded pixels": Case(2, 8, 4, (7,), (3,), padding=1, groups=8),
    "pixels that no tap reaches": Case(2, 5, 6, (39,), (2,), stride=4, padding=1, dilation=2, layouts=FIRST),
    "fewer pixels than channels": Case(1, 40, 7, (3, 3), (3, 3), padding=1, layouts=FIRST),
    "turned planes": Case(3, 1, 1, (15, 12), (3, 3), stride=2, padding=1, groups=24, layouts=FIRST),
    "planes": Case(3, 1, 1, (19, 15), (3, 3), padding=(2, 1), dilation=(2, 1), groups=11, layouts=FIRST),
}


@pytest.mark.parametrize("name", CASES)
def test_every_pass_is_exact_in_native_code(name):
    CASES[name].check()


@pytest.mark.parametrize("threads", [3, 16])
def test_threads_share_the_rows_and_the_filters_pixels_in_uneven_parts(threads):
    cpu_device().processors = threads
    try:
        Case(5, 3, 8, (1501,), (3,), padding=1).check()
    finally:
        cpu_device().processors = None


def test_an_infinity_does_not_cross_the_border_of_a_plane():
    x = np.ones((1, 2, 4, 4), np.float32)
    x[0, 0, -1, -1] = np.inf
    y = ops.conv(x, np.ones((2, 1, 3, 3), np.float32), padding=1, groups=2)
    dw = ops.conv_wgrad(x, np.ones_like(x), (2, 1, 3, 3), padding=1, groups=2)
    assert_array_equal(np.argwhere(~np.isfinite(y)), [[0, 0, row, column] for row in (2, 3) for column in (2, 3)])
    assert_array_equal(
        dw[:, 0], [[[9, 12, 9], [12, np.inf, np.inf], [9, np.inf, np.inf]], np.outer([3, 4, 3], [3, 4, 3])]
    )


def test_images_that_lie_more_than_2_to_the_31_elements_apart():
    memory = np.frombuffer(mmap.mmap(-1, 13 << 30, flags=mmap.MAP_PRIVATE | _NO_RESERVE), np.float32)
    x = np.lib.stride_tricks.as_strided(memory, (4, 2, 5), (4 << 30, 4, 8))
    x[...] = np.arange(40).reshape(x.shape)
    w = np.ones((3, 2, 3), np.float32)
    for padding in (0, 1):
        assert_array_equal(ops.conv(x, w, padding=padding), ops.conv(x.copy(), w, padding=padding))
