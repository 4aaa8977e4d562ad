"""No operand of an op is narrowed on its way to a result that could hold it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
from tegula import ops

A, B = np.full((3, 64), 100, np.int8), np.full((64, 2), -100, np.int8)
SUM = -640000


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize(
    "bias", [np.array([2**40 + 1, -(2**62)]), np.full((3, 2), 2**32 - 1, np.uint32)], ids=["int64", "uint32"]
)
def test_a_bias_wider_than_int32_gives_int64(quick_backend, bias, split_k):
    wanted = np.full((3, 2), SUM) + bias
    config = tegula.Config({"BLOCK_K": 32})
    assert_array_equal(ops.matmul(A, B, bias=bias, split_k=split_k, config=config), wanted, strict=True)


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_wide_bias_after_tensor_cores(backend):
    a, bias = np.full((128, 128), 100, np.int8), 2**40 + np.arange(128)
    assert_array_equal(ops.matmul(a, a.T, bias=bias), np.full((128, 128), 1280000) + bias, strict=True)


def test_a_convolution_takes_a_wide_bias(backend):
    bias = np.array([2**40 + 1, -5])
    assert_array_equal(ops.conv(A[..., None], B.T[..., None], bias)[..., 0], np.full((3, 2), SUM) + bias, strict=True)


@pytest.mark.parametrize(
    ("dtype", "bias"), [(np.int8, [2**40 + 1, 1]), (np.int8, [1e300, 0.1]), (np.float32, [1e300, 0.1])]
)
def test_a_float64_result_keeps_all_of_the_bias(quick_backend, dtype, bias):
    result = ops.matmul(A.astype(dtype), B.astype(dtype), bias=np.array(bias), out_dtype=np.float64)
    assert_array_equal(result, np.full((3, 2), float(SUM)) + bias)


def test_a_float64_result_keeps_all_of_an_integer_sum(quick_backend):
    a = np.full((1, 2001), 127, np.int8)
    assert ops.matmul(a, a.T, out_dtype=np.float64) == 2001 * 127 * 127


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [(np.int64, {"out_dtype": np.int32}), (np.uint32, {"out": np.zeros((3, 2), np.int32)}), (np.uint64, {})],
)
def test_a_bias_that_the_result_may_not_hold_is_refused(dtype, keywords):
    with pytest.raises(tegula.DtypeError, match=f"the bias is {dtype.__name__}, whose values may not fit"):
        ops.matmul(A, B, bias=np.ones(2, dtype), **keywords)
