"""A CPU's depthwise convolutions with sums in registers: along lines of channels-last images, and over planes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula import ops
from tegula.library.convolution import depthwise
from tegula.library.convolution.cpu import lines, planes
from tegula.runtime.observers import recording
from tests.library.arrays import kernel_names, small_integers
from tests.library.convolution.cases import Case, far_apart, stored

FIRST = ("first",) * 3


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    """Small layers are copied and divided as large ones are."""
    monkeypatch.setattr(depthwise, "_WORTH_TURNING", 0)
    monkeypatch.setattr(lines, "_FILTER_BYTES", 256)
    monkeypatch.setattr(lines, "_LONGEST_SLICE", 4)
    monkeypatch.setattr(planes, "_PART", 48)
    monkeypatch.setattr(planes, "_SLICE", 48)
    monkeypatch.setattr("tegula.library.calls._plans", {})


def kernels_of(case):
    with recording() as record:
        case.check()
    return set(kernel_names(record))


@pytest.mark.parametrize(
    "case",
    [
        Case(2, 1, 1, (5, 21), (3, 3), stride=2, padding=(4, 1), groups=37),
        Case(1, 1, 1, (3, 4, 11), (2, 3, 2), (1, 2, 1), (1, 1, 3), (2, 1, 3), groups=3, dtype=ml_dtypes.bfloat16),
    ],
)
def test_lines_with_ragged_channels_and_runs(case):
    assert kernels_of(case) >= {"line_product", "line_filter_product"}


def test_planes_with_ragged_channels_and_parts():
    case = Case(2, 1, 1, (3, 5, 7), (3, 1, 3), padding=(1, 0, 2), dilation=(1, 1, 2), groups=9, layouts=FIRST)
    assert kernels_of(case) >= {"plane_product", "plane_filter_product"}


@pytest.mark.parametrize("layout", ["first", "last"])
def test_integers_keep_a_wide_bias(layout):
    x = stored(np.full((1, 3, 17), 100, np.int8), layout)
    y = ops.conv(x, np.full((3, 1, 3), 100, np.int8), np.full(3, 1 << 40), padding=1, groups=3)
    assert_array_equal(y - (1 << 40), [[[20000, *[30000] * 15, 20000]] * 3])


def test_a_run_past_the_last_feature_multiplies_nothing():
    x = np.ones((1, 3, 24), np.float32)
    x[..., -1] = np.inf  # which no window of stride 2 reaches, but a twelfth would
    dy = np.ones((1, 3, 11), np.float32)
    assert_array_equal(ops.conv_wgrad(stored(x, "last"), stored(dy, "last"), (3, 1, 3), 2, groups=3), 11)


def test_padding_that_lies_2_to_the_31_elements_before_a_smaller_image():
    values = small_integers(1, 4, 2)
    w = small_integers(4, 1, 7)
    x = far_apart(values, (0, 1, 1 << 30))
    options = {"padding": 3, "groups": 4}
    # The pixels meet the filter's three middle taps.
    y = values[..., :1] * w[:, 0, [3, 2]] + values[..., 1:] * w[:, 0, [4, 3]]
    dw = np.pad([np.correlate(each, each, "full") for each in values[0]], ((0, 0), (2, 2)))
    assert_array_equal(ops.conv(x, w, **options), y)
    assert_array_equal(ops.conv_wgrad(x, x, w.shape, **options)[:, 0], dw)


def test_no_table_is_kept_for_a_very_tall_image(monkeypatch):
    monkeypatch.setattr(lines, "_MOST_PLACES", 4)
    with recording() as record:
        Case(1, 1, 1, (5, 2), (2, 1), groups=2).check("features")
    assert kernel_names(record)[-1] == "depthwise_product"
