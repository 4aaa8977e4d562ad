"""The ways that a convolution takes only on a GPU: shared launches, clusters along K, and float32 in parts."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn import functional

from tegula import ops
from tegula.library.convolution import filters, packing, tiles
from tests.library.arrays import H100, kernel_names, planned_for
from tests.library.convolution.cases import Case, stored
from tests.library.costs.test_hopper import compiled_product, planned_steps, unset

BF16 = ml_dtypes.bfloat16
FIRST = ("first",) * 3


@pytest.fixture
def parts_pay(monkeypatch, copies_pay):
    monkeypatch.setattr(tiles, "WORTH_PARTS", {"window": 0, "filter": 0})


@pytest.fixture
def sliding_pays(monkeypatch, copies_pay):
    monkeypatch.setattr(filters, "WORTH_SLIDING", 0)


def test_a_channels_first_layer_has_one_launch_for_its_copies(copies_pay):
    with planned_for(H100) as record:
        Case(2, 24, 20, (5, 4), (3, 3), padding=1, layouts=FIRST, dtype=BF16).check()
    assert kernel_names(record) == ["copy_each", "window_product"] * 2 + ["copy_each", "filter_product"]


def test_a_copy_turns_whole_vectors_in_registers():
    x, w = unset(8, 256, 56, 56), unset(64, 3, 3, 256).transpose(0, 3, 1, 2)
    explained = compiled_product(lambda: ops.conv(x, w), "copy_each")[0].explain()
    for words in "load: 16 bytes at a time", "store: 16 bytes at a time", " 0 bytes of shared memory":
        assert words in explained


@pytest.mark.parametrize("which", ["forward", "filter"])
def test_a_result_with_odd_rows_leaves_the_loads_to_tma(which):
    shapes = (9, 16, 16, 27), (43, 3, 3, 27), (9, 14, 14, 43)
    x, w, dy = (unset(*shape).transpose(0, 3, 1, 2) for shape in shapes)
    call = {"forward": lambda: ops.conv(x, w), "filter": lambda: ops.conv_wgrad(x, dy, w.shape)}
    compiled, broken_guards = compiled_product(call[which])
    assert not broken_guards
    assert "in im2col mode" in compiled.explain()


@pytest.mark.parametrize("which", ["forward", "input", "filter"])
def test_a_small_layer_of_four_channels_fills_a_ring_and_breaks_no_guard(which):
    x, w, dy = (unset(*shape).transpose(0, 3, 1, 2) for shape in ((2, 40, 40, 4), (72, 3, 3, 4), (2, 38, 38, 72)))
    call = {
        "forward": lambda: ops.conv(x, w),
        "input": lambda: ops.conv_bprop(dy, w, x.shape),
        "filter": lambda: ops.conv_wgrad(x, dy, w.shape),
    }
    compiled, broken_guards = compiled_product(call[which])
    assert not broken_guards
    assert "cp.async into a ring" in compiled.explain()


@pytest.mark.parametrize(("channels", "features", "groups"), [(2, 6, 1), (4, 12, 1), (6, 4, 3), (12, 10, 2)])
def test_threads_move_several_of_a_few_channels_at_once(backend, channels, features, groups):
    Case(2, channels, features, (6, 5), (3, 2), (2, 1), padding=1, groups=groups, dtype=np.float16).check()


@pytest.mark.parametrize(("taps", "together"), [(3, 3), (5, 5), (2, 1)])
def test_a_narrow_filter_gradient_in_tf32_reads_dy_as_it_lies(taps, together):
    with planned_for(H100):
        Case(1, 8, 8, (35, 35), (taps, taps), padding=1, groups=2).check(precision="tf32")
    x, dy = (unset(8, side, side, 256, dtype=np.float32).transpose(0, 3, 1, 2) for side in (28, 29 - taps))
    product, _ = planned_steps(lambda: ops.conv_wgrad(x, dy, (256, 8, taps, taps), groups=32, precision="tf32"))
    assert (product.keywords["BLOCK_M"], product.keywords["TAPS"]) == (32, together)
    assert product.grid[2] > 1


@pytest.mark.parametrize(("channels", "taps", "is_copied"), [(632, 3, True), (640, 3, False), (632, 1, False)])
def test_pixels_at_odd_multiples_of_16_bytes_are_copied_if_they_are_read_often(channels, taps, is_copied):
    x, w = (unset(*shape, channels).transpose(0, 3, 1, 2) for shape in ((144, 14, 14), (640, taps, taps)))
    assert (len(planned_steps(lambda: ops.conv(x, w))) == 2) == is_copied


def test_a_folded_image_is_not_copied_again():
    x, w = (unset(*shape, 24).transpose(0, 3, 1, 2) for shape in ((32, 56, 56), (640, 7, 7)))
    steps = planned_steps(lambda: ops.conv(x, w, padding=3))
    assert [step.kernel.__name__ for step in steps] == ["copy_padded", "copy", "window_product"]


@pytest.mark.parametrize("channels", [17, 24])
def test_a_wide_filter_folds_its_rows_over_more_channels(monkeypatch, copies_pay, channels):
    monkeypatch.setattr(packing, "_WORTH_WIDE_FOLDS", 0)
    with planned_for(H100) as record:
        Case(2, channels, 8, (4, 9), (2, 5), (1, 2), padding=2, dtype=BF16).check()
    assert kernel_names(record).count("copy_padded") == 2


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_in_tf32(copies_pay, seed):
    with planned_for(H100):
        Case.drawn(30 + seed, rank=2).check(precision="tf32")


def test_one_tap_takes_its_filter_gradient_image_by_image(copies_pay):
    with planned_for(H100) as record:
        Case(3, 10, 12, (4, 6), (1, 1), layouts=FIRST, dtype=BF16).check("filter")
    assert kernel_names(record) == ["product", "add_slices"]


@pytest.mark.parametrize("layouts", [("last",) * 3, FIRST])
@pytest.mark.parametrize(("padding", "dilation", "groups"), [(0, 1, 1), (1, 2, 2), (4, 1, 1)])
def test_the_filter_gradient_slides_over_few_features(sliding_pays, layouts, padding, dilation, groups):
    with planned_for(H100):
        Case(2, 64, 17, (7, 6), (3, 2), 1, padding, dilation, groups, layouts, BF16).check("filter")


def test_the_window_goes_over_the_operand_with_fewer_channels(backend, sliding_pays):
    Case(2, 72, 24, (9, 8), (3, 3), padding=1, dtype=BF16).check("filter")
    x, dy = (unset(8, 32, 32, channels).transpose(0, 3, 1, 2) for channels in (512, 24))
    source = compiled_product(lambda: ops.conv_wgrad(x, dy, (24, 512, 3, 3), padding=1))[0]
    assert {each.box[0] for each in source.artifact.cuda.tensor_maps if each.window} == {32}


def test_the_window_stays_on_an_image_that_has_many_more_pixels():
    x = unset(512, 8, 8, 512).transpose(0, 3, 1, 2)
    dy = unset(512, 2, 2, 24).transpose(0, 3, 1, 2)
    source = compiled_product(lambda: ops.conv_wgrad(x, dy, (24, 512, 7, 7)))[0]
    assert {each.box[0] for each in source.artifact.cuda.tensor_maps if each.window} == {64}


@pytest.mark.parametrize("padding", [0, 1])
def test_an_infinity_in_the_image_reaches_only_the_taps_that_read_it(backend, sliding_pays, padding):
    x = stored(np.ones((1, 64, 10, 10), np.float16), "last")
    x[0, 0, 0, 0] = np.inf
    side = 8 + 2 * padding
    dw = ops.conv_wgrad(x, stored(np.ones((1, 16, side, side), np.float16), "last"), (16, 64, 3, 3), padding=padding)
    expected = np.broadcast_to(dw[0, 1], dw.shape).copy()
    expected[:, 0, : padding + 1, : padding + 1] = np.inf
    assert_array_equal(dw, expected)


def test_few_tiles_share_k_in_a_cluster():
    with planned_for(H100) as record:
        Case(1, 128, 16, (6, 6), (3, 3), dtype=BF16).check("features")
        Case(1, 16, 16, (1200,), (2,), dtype=BF16).check("filter")
    assert kernel_names(record) == ["window_product", "filter_product"]
    x, w = (unset(*shape).transpose(0, 3, 1, 2) for shape in ((2, 9, 9, 512), (48, 3, 3, 512)))
    assert "8 blocks share the trips" in compiled_product(lambda: ops.conv(x, w))[0].explain()


def test_parts_on_every_back_end(backend, parts_pay):
    Case(1, 32, 16, (7, 6), (2, 2), layouts=FIRST).check("features filter")


def test_parts_with_groups_and_a_stride(parts_pay):
    with planned_for(H100) as record:
        Case(2, 17, 18, (5, 4), (2, 3), 2, 1, groups=2).check()
    assert kernel_names(record).count("repair_windows") == 2


def _passes(x, w, dy):
    return ops.conv(x, w), ops.conv_bprop(dy, w, x.shape), ops.conv_wgrad(x, dy, w.shape)


def _exact_passes(*arrays):
    x, w, dy = (torch.from_numpy(each.astype(np.float64)).requires_grad_() for each in arrays)
    y = functional.conv1d(x, w)
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, (x, w), dy))]


@pytest.mark.parametrize(
    ("scales", "infinite"),
    [((1, 1, 1), False), ((1e-40, 1e30, 1e3), False), ((1e30, 1e-40, 1e3), False), ((1, 1, 1), True)],
    ids=["plain", "a subnormal image", "a subnormal filter", "an infinity"],
)
def test_parts_are_as_accurate_as_float32(parts_pay, scales, infinite):
    random = np.random.default_rng(0)
    shapes = (2, 16, 12), (20, 16, 3), (2, 20, 10)
    arrays = [(random.uniform(1, 2, shape) * by).astype(np.float32) for shape, by in zip(shapes, scales, strict=True)]
    if infinite:
        arrays[0][1, 2, 5] = np.inf
    with planned_for(H100):
        found = _passes(*arrays)
    for ours, exact in zip(found, _exact_passes(*arrays), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-6)


@pytest.mark.parametrize(("power", "expected"), [(100, np.inf), (64, 2.0**128 - 2.0**118)], ids=["far", "nearly"])
def test_parts_overflow_only_as_float32_does(parts_pay, power, expected):
    """The high part of x is rounded up, so the middle one is negative."""
    x = np.zeros((1, 16, 2), np.float32)
    w = np.zeros((16, 16, 2), np.float32)
    dy = np.zeros((1, 16, 1), np.float32)
    x[0, 0, 0] = 2.0**power * (1 - 2.0**-10)
    w[0, 0, 0] = dy[0, 0, 0] = 2.0**power
    with planned_for(H100):
        assert ops.conv(x, w)[0, 0, 0] == expected
        assert ops.conv_wgrad(x, dy, w.shape)[0, 0, 0] == expected


def test_parts_keep_every_bit_under_the_identity(parts_pay):
    x = stored(np.random.default_rng(0).standard_normal((2, 16, 9), np.float32), "last")
    w = np.zeros((16, 16, 3), np.float32)
    w[:, :, 1] = np.eye(16)
    with planned_for(H100):
        assert_array_equal(ops.conv(x, w, padding=1), x)


@pytest.mark.parametrize("which", ["forward", "filter"])
def test_float32_is_cut_in_registers_with_no_spills(which):
    x, w = (unset(*shape, dtype=np.float32) for shape in ((32, 128, 28, 28), (128, 128, 3, 3)))
    call = {"forward": lambda: ops.conv(x, w, padding=1), "filter": lambda: ops.conv_wgrad(x, x, w.shape, padding=1)}
    compiled, broken_guards = compiled_product(call[which])
    assert not broken_guards
    for words in "wgmma, with A from registers", "in im2col mode", "by a producer", ", 0 bytes spilled":
        assert words in compiled.explain()
