"""A CPU's convolutions: products over all the taps and channels, and depthwise ones of shifted planes."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula import Config, ops
from tegula.driver.cpu.device import cpu_device
from tegula.library.convolution.cpu import arrangements, contractions, loops
from tegula.runtime.observers import recording
from tests.library.arrays import kernel_names
from tests.library.convolution.cases import Case, far_apart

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


@pytest.fixture
def launched(monkeypatch):
    """The products and the slices of each launch that is planned."""
    launches = []
    launch = contractions._launch

    def record(plan, arithmetic, products, arrays, choice, slicing=(1, 1)):
        launches.append((products, slicing))
        launch(plan, arithmetic, products, arrays, choice, slicing)

    monkeypatch.setattr(contractions, "_launch", record)
    monkeypatch.setattr("tegula.library.calls._plans", {})
    return launches


def force(monkeypatch, cuts, turns=False, form=""):
    """The first few axes are cut. Planning fails unless that arrangement is a candidate."""
    candidates = arrangements._candidates

    def only(plan, geometry, role, arrays):
        wanted = arrangements.Arrangement(loops.phases_with_cuts(geometry, role, cuts), turns, form)
        assert wanted in candidates(plan, geometry, role, arrays)
        return [wanted]

    monkeypatch.setattr(arrangements, "_candidates", only)


# Its first and last rows of features see only padding.
BORDERED = Case(2, 3, 5, (5, 6), (2, 3), stride=(1, 2), padding=(2, 1), groups=2)
ARRANGED = {
    "every axis cut": (BORDERED, "features image filter", {"cuts": 2}),
    "one axis cut, turned": (replace(BORDERED, layouts=FIRST), "features filter", {"cuts": 1, "turns": True}),
    "by images": (replace(BORDERED, layouts=FIRST), "features", {"cuts": 1, "form": "by images"}),
    "transposed": (replace(BORDERED, stride=1, layouts=FIRST), "image", {"cuts": 0, "form": "transposed"}),
}


@pytest.mark.parametrize("name", ARRANGED)
def test_every_arrangement_gives_the_same_sums(host_backend, launched, monkeypatch, name):
    case, passes, arrangement = ARRANGED[name]
    force(monkeypatch, **arrangement)
    with recording() as record:
        case.check(passes)
    assert len(launched) == len(passes.split())
    assert ("pad" in kernel_names(record)) == (arrangement["cuts"] < 2)


def test_a_filters_sum_is_sliced_along_its_passes_and_its_steps(host_backend, launched, monkeypatch):
    force(monkeypatch, cuts=1)
    case = Case(2, 3, 4, (41,), (3,), padding=2, layouts=FIRST)
    case.check("filter", config=Config({"BLOCK_M": 8, "BLOCK_N": 3, "BLOCK_K": 12, "SPLIT_K": 6}))
    [(_, slicing)] = launched
    assert slicing == (2, 3)


@pytest.mark.parametrize("size", [70, 300])
def test_the_table_of_tasks_does_not_grow_with_the_image(host_backend, launched, monkeypatch, size):
    force(monkeypatch, cuts=1)
    monkeypatch.setattr(contractions, "_MOST_TASKS", 3)
    with recording() as record:
        Case(1, 2, 3, (size,), (3,), padding=1).check("features", config=Config({"BLOCK_M": 16}))
    [(products, _)] = launched
    tasks = record.launches[-1].arrays[-1].view
    assert tasks.shape[0] <= 3 + len(products)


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
    x = far_apart(np.arange(40, dtype=np.float32).reshape(4, 2, 5), (1 << 30, 1, 2))
    w = np.ones((3, 2, 3), np.float32)
    for padding in (0, 1):
        assert_array_equal(ops.conv(x, w, padding=padding), ops.conv(x.copy(), w, padding=padding))
