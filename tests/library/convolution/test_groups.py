"""Depthwise convolutions, and small groups that are multiplied as one."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn import functional

import tegula
from tegula import ops
from tegula.runtime.devices import host_arrays_on, interpreter
from tests.library.arrays import H100, kernel_names, planned_for
from tests.library.convolution.cases import Case, stored
from tests.library.costs.test_hopper import compiled_product, unset

BF16 = ml_dtypes.bfloat16


def depthwise(seed):
    """The first axis is long enough for several runs, and its filter or its steps may be too long to unroll."""
    draw = random.Random(seed)
    case = Case.drawn(seed, rank=draw.randint(1, 2))
    taps, stride, dilation = draw.choice([1, 2, 3, 7, 14]), draw.choice([1, 2, 3, 5]), draw.choice([1, 1, 2, 3])
    padding = draw.randint(0, 9)
    size = max((taps - 1) * dilation + 1 - 2 * padding, 1) + draw.randint(0, 20)
    first = {"sizes": size, "taps": taps, "stride": stride, "padding": padding, "dilation": dilation}
    changes = {name: (value, *getattr(case, name)[1:]) for name, value in first.items()}
    return replace(case, channels=1, features=1, groups=draw.choice([2, 5, 24]), **changes)


@pytest.mark.parametrize("seed", range(16))
def test_random_depthwise_layers(copies_pay, seed):
    with planned_for(H100) if seed % 2 else host_arrays_on(interpreter(None)):
        depthwise(seed).check()


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_depthwise_layer_on_every_back_end(backend, layout):
    Case(2, 1, 1, (11, 6), (3, 3), (1, 2), 1, groups=24, layouts=(layout,) * 3, dtype=BF16).check()


def test_a_depthwise_layer_takes_a_config_and_integers():
    config = tegula.Config({"BLOCK_M": 8, "BLOCK_N": 4, "BLOCK_K": 16})
    with host_arrays_on(interpreter(None)):
        Case(2, 1, 1, (9, 4), (3, 2), 2, 1, groups=6).check(config=config)
        x, w = np.full((1, 2, 4), 100, np.int8), np.full((2, 1, 3), 100, np.int8)
        y = ops.conv(x, w, np.full(2, 1 << 40), groups=2)
    assert_array_equal(y, np.full((1, 2, 2), 30000 + (1 << 40)), strict=True)


def test_a_run_past_the_last_feature_multiplies_nothing():
    x = np.ones((1, 2, 20), np.float32)
    x[..., -1] = np.inf  # which no window of stride 2 reaches, but the tenth of two runs of five would
    with host_arrays_on(interpreter(None)):
        found = ops.conv_wgrad(
            stored(x, "last"), stored(np.ones((1, 2, 9), np.float32), "last"), (2, 1, 3), 2, groups=2
        )
    assert_array_equal(found, 9)


@pytest.mark.parametrize("seed", range(8))
def test_random_joined_groups(copies_pay, seed):
    draw = random.Random(seed)
    channels, features = draw.choice([(1, 2), (3, 5), (4, 4), (8, 2)])
    case = replace(
        Case.drawn(seed, draw.randint(1, 2)), channels=channels, features=features, groups=draw.choice([4, 6])
    )
    with planned_for(H100) as record:
        replace(case, dtype=np.float16 if seed % 2 else np.float32).check()
    assert "join_groups" in kernel_names(record)


def test_joined_groups_on_every_back_end(backend, copies_pay):
    Case(2, 8, 8, (7, 6), (3, 3), padding=1, groups=16, dtype=BF16).check()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_infinity_stays_in_its_group_when_groups_are_joined(backend, copies_pay, is_transposed):
    x, w, bias = np.ones((2, 64, 5, 6), np.float16), np.ones((64, 8, 3, 3), np.float16), np.arange(64, dtype=np.float16)
    ours, theirs = (ops.conv_transpose, functional.conv_transpose2d) if is_transposed else (ops.conv, functional.conv2d)
    for value in np.inf, 1:  # the second call must not see the flag of the first
        x[1, 9, 2, 2] = value
        wanted = theirs(*(torch.from_numpy(each).double() for each in (x, w, bias)), stride=2, groups=8)
        assert_array_equal(ours(stored(x, "last"), w, bias, stride=2, groups=8), wanted.numpy())


@pytest.mark.parametrize("which", ["forward", "input", "filter"])
def test_resnexts_groups_get_wgmma_and_im2col_mode(which):
    x, w = (unset(*shape).transpose(0, 3, 1, 2) for shape in ((64, 56, 56, 256), (256, 3, 3, 8)))
    op, *arguments = {
        "forward": (ops.conv, x, w, None),
        "input": (ops.conv_bprop, x, w, x.shape),
        "filter": (ops.conv_wgrad, x, x, w.shape),
    }[which]
    compiled, broken_guards = compiled_product(lambda: op(*arguments, 1, 1, 1, 32))
    assert not broken_guards
    for words in "dot: wgmma", "in im2col mode", "by a producer", ", 0 bytes spilled":
        assert words in compiled.explain()
