"""A CPU's convolutions, as products over all the taps and channels."""

import pytest

from tegula.driver.cpu.device import cpu_device
from tests.library.convolution.cases import Case

FIRST = ("first",) * 3
CASES = {
    "a stem": Case(2, 3, 20, (13, 9), (5, 3), stride=2, padding=(2, 1)),
    "groups with padded pixels": Case(2, 8, 4, (7,), (3,), padding=1, groups=8),
    "pixels that no tap reaches": Case(2, 5, 6, (9,), (2,), stride=4, dilation=2, layouts=FIRST),
    "fewer pixels than channels": Case(1, 40, 7, (3, 3), (3, 3), padding=1, layouts=FIRST),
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
