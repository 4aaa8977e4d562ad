"""`ops.grouped_matmul` and its gradients, beside float64."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import tegula
from tegula import ops
from tegula.library.grouped import planner
from tests.library import references
from tests.library.arrays import H100, planned_for
from tests.library.differentiating import TOLERANCES, assert_near, compare, normal

on_interpreter = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def check(rng, ends, rows, k, n, dtype, device="cpu", config=None):
    ends = torch.tensor(ends, dtype=torch.int32, device=device)
    a = normal(rng, (rows, k), dtype, device)
    b = normal(rng, (len(ends), k, n), dtype, device)
    a[max([0, *ends.tolist()]) :] = math.nan  # as padding may be
    ours = partial(ops.grouped_matmul, ends=ends, config=config)
    compare(rng, ours, partial(references.grouped_matmul, ends=ends), (a, b), TOLERANCES[dtype])


def check_random(seed, largest, dtypes, device="cpu"):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(1, 3 * largest))
    k, n = (rng.integers(1, largest, 2) // 16 * 16 + 16 if seed % 3 else rng.integers(1, largest, 2)).tolist()
    ends = np.sort(rng.integers(0, rows + 1, rng.integers(1, 7))).repeat(rng.integers(1, 3))
    check(rng, ends, rows, k, n, dtypes[seed % len(dtypes)], device)


@on_interpreter
@pytest.mark.parametrize("seed", range(4))
def test_random_calls(backend, seed):
    check_random(seed, 100, list(TOLERANCES))


@pytest.mark.parametrize("seed", [6, 7])
def test_random_calls_as_planned_for_hopper(seed):
    with planned_for(H100):
        check_random(seed, 400, [torch.float16, torch.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_on_a_gpu(seed):
    check_random(seed, 2000, [torch.bfloat16, torch.float16, torch.bfloat16, *TOLERANCES], "cuda")


def test_ends_that_fall_or_pass_the_rows_stay_in_bounds(backend):
    check(np.random.default_rng(3), [-(2**31), 70, 9, 71, 2**31 - 1, 100], 150, 32, 48, torch.float16)


def test_rows_are_counted_in_64_bits_where_there_are_many(quick_backend, monkeypatch):
    monkeypatch.setattr(planner, "_MANY_ROWS", 0)
    check(np.random.default_rng(3), [-(2**31), 33, 9, 2**31 - 1], 77, 24, 40, torch.float16)


@on_interpreter
def test_more_groups_and_tiles_than_are_dealt_out_at_once(backend):
    ends = np.zeros(260, np.int32)
    ends[[3, 255, 256, 258]] = 2, 5, 4, 265
    config = tegula.Config({"BLOCK_M": 1, "BLOCK_N": 2, "BLOCK_K": 2, "GROUP_M": 7})
    a = torch.arange(534.0).reshape(267, 2)
    b = torch.arange(1040.0).reshape(260, 2, 2)
    found = ops.grouped_matmul(a.numpy(), b.numpy(), ends, config=config)
    np.testing.assert_array_equal(found, references.grouped_matmul(a, b, ends))


@on_interpreter
@pytest.mark.parametrize(
    ("ends", "rows", "k", "n"), [([0], 0, 3, 4), ([2], 3, 0, 4), ([2], 3, 4, 0), ([0, 0], 3, 2, 2)]
)
def test_empty_operands(backend, ends, rows, k, n):
    check(np.random.default_rng(0), ends, rows, k, n, torch.float32)


@on_interpreter
def test_without_groups_all_rows_are_zero(backend):
    found = ops.grouped_matmul(np.ones((3, 2)), np.ones((0, 2, 5)), np.ones(0, np.int32))
    np.testing.assert_array_equal(found, np.zeros((3, 5)))


@on_interpreter
@pytest.mark.parametrize(("a_scales", "b_scales"), [((150, 1), (3, 1, 130)), ((150, 2), (3, 2, 2)), ((2, 8), ())])
def test_scales(backend, a_scales, b_scales):
    rng = np.random.default_rng(0)
    ends = torch.tensor([40, 40, 141], dtype=torch.int32)
    arrays = [normal(rng, shape, torch.float32) for shape in ((150, 64), (3, 64, 130), a_scales, b_scales)]

    def reference(a, b, scale_a, scale_b):
        return references.grouped_matmul(references.scaled(a, scale_a), references.scaled(b, scale_b), ends)

    compare(rng, lambda a, b, s, t: ops.grouped_matmul(a, b, ends, scale_a=s, scale_b=t), reference, arrays, 1e-5)


@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_fp8_in_blocks_ignores_the_scales_of_rows_that_no_group_has(backend):
    torch.manual_seed(0)
    ends = torch.tensor([30, 101], dtype=torch.int32)
    a, b = (torch.randint(-2, 3, shape).to(torch.float8_e4m3fn) for shape in ((120, 256), (2, 64, 256)))
    scale_a = torch.rand(120, 1)
    scale_b = torch.rand(2, 2, 1)
    scale_a[101:] = math.nan
    found = ops.grouped_matmul(a, b.mT, ends, scale_a=scale_a, scale_b=scale_b, out_dtype="float32")
    factors = references.scaled(a.double(), scale_a), references.scaled(b.mT.double(), scale_b)
    assert_near(found, references.grouped_matmul(*factors, ends), 1e-5)


def test_no_derivative_sees_what_no_group_reads(quick_backend):
    """That is the rows after the last group, an empty group's matrix, and the scales of both."""
    torch.manual_seed(0)
    ends = torch.tensor([5, 5, 9], dtype=torch.int32)
    shapes = (12, 4), (3, 4, 6), (12, 1), (3, 1, 6)
    clean = [torch.rand(shape) for shape in shapes]
    spoilt = [each.clone() for each in clean]
    for a, b in spoilt[:2], spoilt[2:]:
        a[9:] = math.nan
        b[1] = math.inf

    def derivatives(product, arrays):
        leaves = [each.requires_grad_() for each in arrays]
        first = torch.autograd.grad(product(*leaves).square().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.sum() for each in first), leaves)

    found = derivatives(lambda a, b, s, t: ops.grouped_matmul(a, b, ends, scale_a=s, scale_b=t), spoilt)
    wanted = derivatives(lambda a, b, s, t: references.grouped_matmul(a * s, b * t, ends), [x.double() for x in clean])
    for each, exact in zip(found, wanted, strict=True):
        assert_near(each.detach(), exact.detach(), 1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": (1, 6, 4)}, tegula.ShapeError, r"a of shape \(1, 6, 4\) needs two axes"),
        ({"b": (4, 5)}, tegula.ShapeError, r"b of shape \(4, 5\) needs three axes"),
        ({"b": (2, 3, 5)}, tegula.ShapeError, "The inner sizes, 4 and 3, must match"),
        ({"b": (3, 4, 5)}, tegula.ShapeError, r"ends of shape \(2,\) needs one value for each of the 3 groups"),
        ({"b": np.ones((2, 4, 5))}, tegula.DtypeError, "a of shape .* is float32, but b of shape .* is float64"),
        ({"ends": np.ones(2, np.int64)}, tegula.DtypeError, "ends of shape .* is int64, not int32"),
        ({"scale_b": (4, 5)}, tegula.ShapeError, "scale_b of shape .* as many axes as b of shape"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"a": (6, 4), "b": (2, 4, 5), "ends": np.ones(2, np.int32)} | changes
    with pytest.raises(error, match=f"grouped_matmul: .*{message}"):
        ops.grouped_matmul(**{name: np.ones(x, np.float32) if isinstance(x, tuple) else x for name, x in given.items()})
