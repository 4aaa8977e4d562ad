"""Convolutions against PyTorch in float64."""

import ctypes
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn import functional

import tegula
from tegula import ops
from tegula.bench.suites.convolutions import PASSES, RESNET
from tegula.driver import Buffer
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording
from tests.emulator.device import EmulatedDevice
from tests.export.mock_driver import MockDriver
from tests.library.arrays import H100, kernel_names, planned_for, small_integers
from tests.library.convolution.cases import Case, stored
from tests.library.costs.test_hopper import compiled_product, unset

BF16 = ml_dtypes.bfloat16
SMALL = Case(2, 3, 5, (8, 6), (3, 3), stride=2, padding=1)
WIDE = Case(2, 64, 64, (9, 7), (3, 3), stride=2, padding=1, dtype=BF16)


@pytest.fixture
def interpreted():
    with host_arrays_on(interpreter(None)):
        yield


def tile(m, n, k, split=None, **options):
    return tegula.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k} | ({"SPLIT_K": split} if split else {}), **options)


@pytest.mark.parametrize("seed", range(14))
def test_random_geometry_and_layouts(interpreted, seed):
    Case.drawn(seed).check()


@pytest.mark.parametrize("seed", range(14, 22))
def test_random_geometry_with_the_copies_and_tiles_of_a_gpu(copies_pay, seed):
    with planned_for(H100):
        replace(Case.drawn(seed), dtype=np.float16).check()


def test_the_copies_of_a_cpu(host_backend, copies_pay):
    replace(SMALL, layouts=("first",) * 3).check("features filter")


@pytest.mark.parametrize("case", [SMALL, WIDE], ids=["three channels", "whole tiles"])
def test_every_back_end(backend, case):
    case.check("features image filter" if case is WIDE else "image")


def test_three_channels_with_a_stride_and_an_even_side_in_every_pass(quick_backend):
    SMALL.check()


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_a_cluster_multicasts_the_windows(backend):
    replace(WIDE, features=128, dilation=(2, 1)).check("filter", config=tile(128, 64, 64, num_ctas=2))


def test_a_stem_is_folded_without_a_buffer_of_windows(copies_pay):
    with planned_for(H100) as record:
        Case(1, 3, 16, (12, 10), (7, 7), 2, 3, layouts=("first",) * 3, dtype=BF16).check("features filter")
    assert kernel_names(record)[:3] == ["copy_padded", "copy", "window_product"]
    assert record.launches[0].arrays[1].view.shape == (1, 12, 16, 4)


def tensors(*shapes):
    return [torch.from_numpy(small_integers(*each, dtype=np.float64)).requires_grad_() for each in shapes]


def assert_same_with_gradients(ours, theirs, inputs, orders=1):
    results = [ours(*inputs)], [theirs(*inputs)]
    for order in range(orders + 1):
        torch.testing.assert_close(*results, rtol=0, atol=0)
        if order < orders:
            losses = (sum((each * each).sum() for each in found) for found in results)
            results = [torch.autograd.grad(loss, inputs, create_graph=True) for loss in losses]


@pytest.mark.parametrize("seed", range(5))
def test_autograd_to_the_second_order(interpreted, seed):
    case = Case.drawn(seed, rank=1)
    features = case.groups * case.features
    inputs = tensors((2, case.groups * case.channels, *case.sizes), (features, case.channels, *case.taps), (features,))
    assert_same_with_gradients(lambda *each: ops.conv(*each, **case.options), case.reference, inputs, orders=2)


@pytest.mark.parametrize(
    ("stride", "padding", "extra", "groups", "dilation"), [(2, 1, 1, 1, 1), (3, 0, 0, 2, 2), (1, 2, 2, 1, 3)]
)
def test_the_transposed_convolution(interpreted, stride, padding, extra, groups, dilation):
    options, inputs = (stride, padding, extra, groups, dilation), tensors((2, 4, 5), (4, 3, 3), (3 * groups,))
    ours, theirs = (
        lambda *each, op=op: op(*each, *options) for op in (ops.conv_transpose, functional.conv_transpose1d)
    )
    assert_same_with_gradients(ours, theirs, inputs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(interpreted, padding):
    ours, theirs = (lambda *each, op=op: op(*each, padding=padding) for op in (ops.conv, functional.conv1d))
    assert_same_with_gradients(ours, theirs, tensors((2, 3, 7), (5, 3, 4)))


def test_channels_stay_last_and_the_result_may_change_in_place(interpreted):
    x, w = tensors((2, 3, 8, 6), (5, 3, 3, 3))
    assert ops.conv(x, w).is_contiguous()
    y = ops.conv(x.contiguous(memory_format=torch.channels_last), w)
    assert y.is_contiguous(memory_format=torch.channels_last)
    gradients = [torch.autograd.grad(each.relu_().sum(), x) for each in (y, functional.conv2d(x, w))]
    torch.testing.assert_close(*gradients)


def test_an_infinity_stays_in_its_group(interpreted):
    x = np.ones((1, 6, 5), np.float32)
    x[:, 3:] = np.inf
    y = ops.conv(x, np.ones((4, 3, 2), np.float32), groups=2)
    assert_array_equal(y[0, :, 0], [6, 6, np.inf, np.inf])


def test_eight_bit_integers_are_summed_in_32_bits(interpreted):
    y = ops.conv(np.full((1, 3, 4), 100, np.int8), np.full((2, 3, 3), 100, np.int8))
    assert_array_equal(y, np.full((1, 2, 2), 90000, np.int32), strict=True)


def test_a_strided_input_gradient_multiplies_no_inserted_zero(interpreted):
    w = np.array([[[1, np.inf, 1]]], np.float32)
    assert_array_equal(
        ops.conv_bprop(np.ones((1, 1, 2), np.float32), w, (None, 1, 5), 2), [[[1, np.inf, 2, np.inf, 1]]]
    )


def test_an_input_gradient_of_nearly_all_empty_phases_is_refused():
    dy, w = np.ones((1, 1, 3), np.float32), np.ones((1, 1, 1), np.float32)
    with pytest.raises(tegula.TegulaError, match=r"stride of \(268435456,\) has more offsets than an image of \(5,\)"):
        ops.conv_bprop(dy, w, (1, 1, 5), stride=2**28, padding=2**28)


def test_slices_that_do_not_divide_the_pixels(interpreted):
    Case(3, 3, 5, (37,), (3,)).check("filter", config=tile(16, 16, 16, split=4))


def test_tuning(interpreted):
    SMALL.check(config="tune")


def test_empty_batches_and_channels(host_backend):
    x, w, dy = (np.ones(shape, np.float32) for shape in ((0, 3, 8), (5, 3, 3), (0, 5, 6)))
    assert ops.conv(x, w).shape == dy.shape
    assert ops.conv_bprop(dy, w, x.shape).shape == ops.conv_transpose(dy, w).shape == x.shape
    assert_array_equal(ops.conv_wgrad(x, dy, w.shape), 0 * w)
    assert_array_equal(ops.conv(np.ones((1, 0, 4), np.float32), w[:, :0], w[:, 0, 0]), np.ones((1, 5, 2)))


X, W, DY = (np.ones(shape, np.float32) for shape in ((2, 4, 8, 8), (6, 4, 3, 3), (2, 6, 6, 6)))
MISTAKES = {
    r"x of shape \(8, 8\) needs a batch axis": lambda: ops.conv(X[0, 0], W),
    r"w of shape \(4, 3, 3\) needs as many axes": lambda: ops.conv(X, W[0]),
    r"has 4 channels, but w of shape \(6, 4, 3, 3\) takes 4 in each of 2 groups": lambda: ops.conv(X, W, groups=2),
    "6 filters, which do not divide into 4 groups": lambda: ops.conv(X, W[:, :1], groups=4),
    "On spatial axis 1 it spans 9, and the image has 8": lambda: ops.conv(X, W, dilation=[1, 4]),
    "has no taps": lambda: ops.conv(X, W[..., :0]),
    "one value for each of the result's 6 channels": lambda: ops.conv(X, W, X[0, 0, 0]),
    "stride must be an integer from 1": lambda: ops.conv(X, W, stride=0),
    r"each of the 2 spatial axes, not \(1, 1, 1\)": lambda: ops.conv(X, W, padding=(1, 1, 1)),
    "groups must be an integer": lambda: ops.conv(X, W, groups=1.5),
    "'same' needs a stride of 1": lambda: ops.conv(X, W, None, 2, "same"),
    "'same', 'valid' or integers": lambda: ops.conv(X, W, padding="full"),
    "is float32, but w .* is float64": lambda: ops.conv(X, W.astype(np.float64)),
    "precision must be": lambda: ops.conv(X, W, precision="low"),
    "not SPLIT_K": lambda: ops.conv(X, W, config=tile(16, 16, 16, split=2)),
    r"give a result of shape \(2, 6, 7, 6\), which is not dy": lambda: ops.conv_bprop(DY, W, (2, 4, 9, 8)),
    "the shape of the filter must be a sequence of sizes, not None": lambda: ops.conv_wgrad(X, DY, None),
    r"has 4 channels, but w of shape \(6, 4, 3, 3\) takes 6": lambda: ops.conv_transpose(X, W),
    "output_padding of 2 must be less than the stride of 2": lambda: ops.conv_transpose(DY, W, None, 2, 0, 2),
    "leave no result on spatial axis 0": lambda: ops.conv_transpose(DY, W, padding=4),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_name_the_sizes(words):
    with pytest.raises((ValueError, TypeError), match=words) as caught:
        MISTAKES[words]()
    assert isinstance(caught.value, tegula.TegulaError)


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("layer", RESNET, ids=str)
def test_resnet_gets_wgmma_and_im2col_mode_with_no_spills(layer, which):
    channels, features, size, taps, stride = layer
    shapes = (128, size, size, channels), (features, taps, taps, channels), (128, *[size // stride] * 2, features)
    x, w, dy = (unset(*shape).transpose(0, 3, 1, 2) for shape in shapes)
    op, *arguments = {
        "forward": (ops.conv, x, w, None),
        "input": (ops.conv_bprop, dy, w, x.shape),
        "filter": (ops.conv_wgrad, x, dy, w.shape),
    }[which]
    compiled, broken_guards = compiled_product(lambda: op(*arguments, stride, taps // 2))
    assert not broken_guards
    for words in "dot: wgmma", "in im2col mode", "by a producer", ", 0 bytes spilled":
        assert words in compiled.explain()


def test_an_exported_library_encodes_im2col_maps(tmp_path, monkeypatch):
    device = EmulatedDevice("sm_90a")
    mock = MockDriver(device, tmp_path)
    monkeypatch.setenv("CFLAGS", f"'-DTEGULA_LIBCUDA=\"{mock.path}\"'")
    values = [small_integers(*shape, dtype=BF16) for shape in ((2, 64, 9, 7), (64, 64, 3, 3), (64,))]
    x, w = (Buffer.from_numpy(stored(each, "last").transpose(0, 2, 3, 1), device) for each in values[:2])
    bias, y = Buffer.from_numpy(values[2], device), Buffer((2, 5, 9, 64), BF16, device)

    def layer(x, w, bias):
        return ops.conv(x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), bias, (2, 1), (1, 2))

    with recording() as record:
        tegula.export(layer, [x, w, bias], tmp_path, "layer")
    device.provide(record.launches[0].compiled.variant(general=True, aligned=False).artifact)
    before = device.driver.encodings
    assert (
        ctypes.CDLL(str(tmp_path / "liblayer.so")).layer(
            *(ctypes.c_void_p(each.address) for each in (x, w, bias, y)), None
        )
        == 0
    )
    assert device.driver.encodings == before + 3
    exact = functional.conv2d(*(torch.from_numpy(each.astype(np.float64)) for each in values), (2, 1), (1, 2))
    assert_array_equal(y.numpy().transpose(0, 3, 1, 2), exact.numpy().astype(BF16))


@pytest.mark.parametrize("layout", ["first", "last", "turned", "stepped"])
def test_a_filter_of_one_tap_in_any_layout(interpreted, layout):
    Case(3, 5, 7, (4, 1, 6), (1, 1, 1), layouts=(layout,) * 3).check("features image")


def test_output_padding_lengthens_the_image_under_one_tap(interpreted):
    x, w, bias = (torch.from_numpy(small_integers(*shape)) for shape in ((2, 3, 4, 5), (3, 2, 1, 1), (2,)))
    options = {"output_padding": (1, 2), "dilation": 3}
    wanted = torch.nn.functional.conv_transpose2d(x, w, bias, **options)
    assert_array_equal(ops.conv_transpose(x, w, bias, **options), wanted)


def test_a_filter_of_one_tap_reads_a_channels_first_image_in_place(backend, copies_pay):
    with recording() as record:
        Case(3, 64, 128, (8, 9), (1, 1), layouts=("first",) * 3, dtype=BF16).check("features image")
    assert kernel_names(record) == ["product"] * 2
