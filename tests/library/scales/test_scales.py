"""`ops.matmul` with scales, beside float64."""

import numpy as np
import pytest
import torch

import tegula
from tegula import ops
from tegula.runtime.observers import recording
from tests.library.arrays import H100, planned_for
from tests.library.differentiating import assert_near, compare, normal
from tests.library.references import scaled

on_interpreter = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
FP8 = torch.float8_e4m3fn


def check(dtype, shapes, device="cpu", **options):
    """Small integers multiply exactly, so only the scales round."""
    rng = np.random.default_rng(0)
    a = torch.tensor(rng.integers(-2, 3, shapes[0]), device=device).to(dtype)
    b = torch.tensor(rng.integers(-2, 3, shapes[1][::-1]), device=device).to(dtype).T
    scale_a, scale_b = (normal(rng, x, torch.float32, device) if isinstance(x, tuple) else x for x in shapes[2:])
    found = ops.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype="float32", **options)
    assert_near(found, scaled(a.double(), scale_a) @ scaled(b.double(), scale_b), 1e-5)


KINDS = {
    "tensors": ((70, 256), (256, 80), (), 0.25),
    "rows and columns": ((70, 256), (256, 80), (70, 1), (1, 80)),
    "blocks with ragged ends": ((259, 301), (301, 259), (259, 3), (3, 3)),
    "blocks of two depths": ((64, 192), (192, 64), (2, 6), (2, 64)),
    "blocks that no step fits": ((20, 30), (30, 9), None, (6, 3)),
    "batches that join": ((3, 1, 2, 64), (64, 8), (3, 1, 2, 2), (1, 8)),
    "batches that do not join": ((4, 6, 32), (32, 8), (2, 1, 1), -3),
}


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_scales_as_planned_for_hopper(kind, dtype):
    with planned_for(H100):
        check(dtype, KINDS[kind])


@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("kind", "dtype"), [("rows and columns", FP8), ("blocks of two depths", torch.int8)], ids=str)
def test_compiled(backend, kind, dtype):
    check(dtype, KINDS[kind])


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_wide_tile_spans_two_scales_and_those_stored_by_columns_wait_in_the_ring(backend):
    torch.manual_seed(0)
    a, b = (torch.randint(-2, 3, (rows, 384)).to(FP8) for rows in (144, 304))
    scale_a = torch.rand(3, 160).T[:144]
    scale_b = torch.rand(3, 3)
    config = tegula.Config({"BLOCK_M": 256, "BLOCK_N": 256, "BLOCK_K": 128}, num_warps=8, num_stages=2, num_ctas=2)
    with recording() as record:
        found = ops.matmul(a, b.T, scale_a=scale_a, scale_b=scale_b, out_dtype="float32", split_k=1, config=config)
    assert_near(found, scaled(a.double(), scale_a) @ scaled(b.T.double(), scale_b), 1e-5)
    if (compiled := record.launches[-1].compiled).target == "sm_90a":
        assert compiled.explain().count("by a producer") == 3
        assert "scaled and added in pieces" in compiled.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        *KINDS.values(),
        ((2000, 1024), (1024, 3072), (2000, 8), (8, 24)),
        ((4096, 1024), (1024, 4096), (4096, 8), (8, 32)),
        ((2000, 1024), (1024, 3001), (2000, 1), (1, 3001)),
        ((8, 8192), (8192, 512), (8, 64), (64, 4)),
    ],
    ids=str,
)
def test_on_a_gpu(shapes, dtype):
    check(dtype, shapes, "cuda")


@on_interpreter
@pytest.mark.parametrize(
    ("shapes", "split_k"),
    [
        (((2, 5, 257), (257, 6), (2, 5, 3), (3, 2), (6,)), 2),
        (((8,), (2, 8, 6), (2,), (2, 1, 6), (2, 6)), None),
        (((131, 2, 4), (4, 3), (2, 1, 1), (), (3,)), None),
        (((5, 8), (8,), (), (4,), ()), None),
    ],
    ids=str,
)
def test_gradients_reach_the_operands_their_scales_and_the_bias(backend, shapes, split_k):
    rng = np.random.default_rng(0)

    def ours(a, b, scale_a, scale_b, bias):
        return ops.matmul(a, b, bias=bias, activation="silu", scale_a=scale_a, scale_b=scale_b, split_k=split_k)

    def reference(a, b, scale_a, scale_b, bias):
        return torch.nn.functional.silu(scaled(a, scale_a) @ scaled(b, scale_b) + bias)

    compare(rng, ours, reference, [normal(rng, shape, torch.float32) for shape in shapes], 1e-5)


@on_interpreter
def test_int8_with_scales_gives_floats_and_trains_its_scales(backend):
    a = torch.full((2, 3), 100, dtype=torch.int8)
    scale = torch.tensor([[1.0], [2.0]], requires_grad=True)
    found = ops.matmul(a, a.T, scale_a=scale, scale_b=0.5)
    found.sum().backward()
    torch.testing.assert_close(found, torch.tensor([[15000.0] * 2, [30000.0] * 2]))
    assert scale.grad.tolist() == [[30000], [30000]]


@on_interpreter
def test_out_and_an_empty_sum(backend):
    out = np.ones((3, 2), np.float16).T
    assert ops.matmul(np.ones((2, 0)), np.ones((0, 3)), scale_a=np.ones((2, 0), np.float32), out=out) is out
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale_a": np.ones((6, 1))}, tegula.DtypeError, r"scale_a of shape \(6, 1\) is float64, not float32"),
        ({"scale_a": np.ones(6, np.float32)}, tegula.ShapeError, r"as many axes as a of shape \(6, 300\)"),
        (
            {"scale_b": np.ones((7, 1), np.float32)},
            tegula.ShapeError,
            "An axis of 300 .* or 3 for blocks of 128, not 7",
        ),
        ({"scale_b": np.ones((1, 0), np.float32)}, tegula.ShapeError, "An axis of 5 .*, not 0"),
        ({"scale_a": 2, "out_dtype": "int32"}, tegula.DtypeError, "scales need a floating result, not int32"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=f"matmul with scales: .*{message}"):
        ops.matmul(np.ones((6, 300), np.int8), np.ones((300, 5), np.int8), **options)
