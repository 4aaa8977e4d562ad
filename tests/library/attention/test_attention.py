"""`ops.attention` and its gradients, beside float64."""

import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import tegula
from tegula import ops
from tegula.library import calls
from tegula.library.attention import configurations, planner
from tests.library import references
from tests.library.arrays import H100, kernel_names, planned_for, recording
from tests.library.differentiating import TOLERANCES, assert_near, compare, normal

on_interpreter = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def operands(rng, batches, heads, shared, queries, keys, dim, v_dim, dtype, device="cpu"):
    shapes = (batches, heads, queries, dim), (batches, shared, keys, dim), (batches, shared, keys, v_dim)
    return [normal(rng, shape, dtype, device) for shape in shapes]


def check(rng, q, k, v, config=None, **options):
    if (lengths := options.get("lengths")) is not None:
        for batch, length in enumerate(lengths.tolist()):  # what a cache may hold there
            k[batch, :, max(length, 0) :] = v[batch, :, max(length, 0) :] = math.nan
    ours = partial(ops.attention, config=config, **options)
    return compare(rng, ours, partial(references.attention, **options), (q, k, v), TOLERANCES[q.dtype])


def check_random(seed, longest, dtypes, device="cpu", dim=None):
    rng = np.random.default_rng(seed)
    batches, shared, group = rng.integers(1, 3, 3).tolist()
    queries = int(rng.integers(1, rng.choice([5, longest])))
    keys = int(rng.integers(1, longest))
    dim = dim or int(rng.choice([rng.integers(1, 257), 64, 128]))
    v_dim = int(rng.choice([rng.integers(1, 257), dim, dim]))
    options = {"is_causal": bool(rng.integers(2)), "scale": [None, None, -0.1, 0.05][rng.integers(4)]}
    if rng.integers(2):
        options["window"] = tuple(None if side < 0 else side for side in rng.integers(-40, 150, 2).tolist())
    if rng.integers(2):
        options["lengths"] = torch.tensor(rng.integers(-5, keys + 9, batches), dtype=torch.int32, device=device)
    dtype = dtypes[seed % len(dtypes)]
    check(rng, *operands(rng, batches, shared * group, shared, queries, keys, dim, v_dim, dtype, device), **options)


@on_interpreter
@pytest.mark.parametrize("seed", range(1, 5))
def test_random_calls(backend, seed):
    check_random(seed, 200, list(TOLERANCES))


@pytest.mark.parametrize("seed", range(8, 12))
def test_random_calls_as_planned_for_hopper(seed):
    with planned_for(H100):
        check_random(seed, 400, [torch.float16, torch.bfloat16])


@pytest.mark.parametrize("seed", [20, 21])
def test_random_calls_on_the_cpu(seed):
    check_random(seed, 300, [torch.float32, torch.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_on_a_gpu(seed):
    check_random(seed, 1500, [torch.bfloat16, torch.float16, *TOLERANCES], "cuda")


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_window_over_sequences_with_grouped_heads(backend):
    rng = np.random.default_rng(0)
    q, k, v = (each.contiguous() for each in operands(rng, 1, 2, 1, 140, 200, 32, 32, torch.float16))
    check(rng, q, k, v, is_causal=True, window=(70, None), lengths=torch.tensor([135], dtype=torch.int32))


@contextmanager
def in_one_kernel():
    """Has even short sequences take the backward pass of long ones, if they may."""
    always = mock.patch.object(configurations, "_pays_in_one_kernel", return_value=True)
    with always, mock.patch.object(calls, "_plans", {}):
        yield


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_one_kernel_has_a_producer_and_adds_dq_through_tma(backend):
    rng = np.random.default_rng(0)
    q, k, v = (each.contiguous() for each in operands(rng, 1, 2, 1, 70, 150, 128, 128, torch.float16))
    with in_one_kernel(), recording() as record:
        check(rng, q, k, v, is_causal=True, window=(100, None), lengths=torch.tensor([140], dtype=torch.int32))
    assert "query_gradients" not in kernel_names(record)
    compiled = record.launches[kernel_names(record).index("key_gradients")].compiled
    assert "keep_order" in compiled.asm["scheduled"]
    explanation = compiled.explain()
    assert "by a producer" in explanation and "atomic: TMA" in explanation


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(9))
def test_random_calls_in_one_kernel_on_a_gpu(seed):
    with in_one_kernel():
        check_random(seed, 1500, [torch.bfloat16, torch.float16], "cuda", dim=[64, 120][seed % 2])


def test_pytorchs_switch_keeps_atomics_out_of_the_gradients():
    q = torch.ones(1, 1, 8, 64, dtype=torch.float16, requires_grad=True)
    with planned_for(H100) as record, in_one_kernel():
        out = ops.attention(q, q, q)
        torch.use_deterministic_algorithms(True)
        try:
            out.sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
    assert kernel_names(record)[-2:] == ["key_gradients", "query_gradients"]


@pytest.mark.parametrize("window", [(None, 0), (3, None)])
def test_heads_that_go_together_each_get_all_their_blocks(window):
    rng = np.random.default_rng(0)
    with planned_for(H100):
        check(rng, *operands(rng, 1, 6, 2, 150, 150, 16, 16, torch.float32), window=window)


@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_slices_of_the_keys_may_be_empty(backend):
    q, k, v = (each.contiguous() for each in operands(np.random.default_rng(0), 3, 2, 1, 2, 150, 32, 32, torch.float16))
    options = {"is_causal": True, "lengths": torch.tensor([2**31 - 1, 1, -(2**31)], dtype=torch.int32)}
    found = ops.attention(q, k, v, config=tegula.Config({"SPLIT_K": 3}), **options)
    assert_near(found, references.attention(q.double(), k.double(), v.double(), **options), 3e-3)
    assert not found[2].any() and not found[1, :, 0].any()


def test_one_query_over_many_keys_is_spread_over_a_gpu():
    q, k, v = operands(np.random.default_rng(0), 1, 4, 1, 1, 1024, 16, 16, torch.float16)
    with planned_for(H100) as record:
        found = ops.attention(q, k, v)
    assert kernel_names(record) == ["decode", "merge_slices"]
    assert_near(found, references.attention(q.double(), k.double(), v.double()), 3e-3)


@on_interpreter
@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_the_causal_mask_is_aligned_as_pytorchs(backend, queries, keys):
    q, k, v = operands(np.random.default_rng(0), 1, 4, 2, queries, keys, 8, 8, torch.float64)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    found = ops.attention(q.numpy(), k.numpy(), v.numpy(), is_causal=True, window=[2**70, None])
    np.testing.assert_allclose(found, wanted, atol=1e-12)


@on_interpreter
@pytest.mark.parametrize(("batches", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_operands(backend, batches, queries, keys):
    rng = np.random.default_rng(0)
    assert not check(rng, *operands(rng, batches, 2, 1, queries, keys, 8, 4, torch.float32)).any()


@pytest.mark.parametrize("scale", [0, 1e15])
def test_extreme_scales(scale):
    q, k, v = operands(np.random.default_rng(1), 1, 1, 1, 8, 200, 16, 16, torch.float32)
    wanted = references.attention(q.double(), k.double(), v.double(), True, scale)
    assert_near(ops.attention(q, k, v, is_causal=True, scale=scale), wanted, 1e-5)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_one_key(backend, sign):
    """The products are exact integers, and the scale takes them to where float32's steps are over 1000."""
    rng = np.random.default_rng(0)
    q = torch.full((1, 1, 200, 16), 60.0 * sign, dtype=torch.float16)
    k = torch.tensor(rng.permutation(200) + 900.0).half().reshape(1, 1, 200, 1).repeat(1, 1, 1, 16)
    v = normal(rng, (1, 1, 200, 16), torch.float16).contiguous()
    options = {"is_causal": True, "scale": 1e5}
    ours = partial(ops.attention, q, k, **options)
    with mock.patch.object(planner, "_fuses", return_value=True), mock.patch.object(calls, "_plans", {}):
        compare(rng, ours, partial(references.attention, q.double(), k.double(), **options), [v], 3e-3)


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_the_tangent_of_some_operands(backend, dtype):
    rng = np.random.default_rng(0)
    q, k, v = operands(rng, 1, 2, 1, 70, 90, 24, 40, dtype)
    tangents = normal(rng, q.shape, dtype), normal(rng, v.shape, dtype)
    _, found = torch.func.jvp(lambda q, v: ops.attention(q, k, v, window=(9, 30)), (q, v), tangents)
    wide = [tuple(each.double() for each in pair) for pair in ((q, v), tangents)]
    _, wanted = torch.func.jvp(lambda q, v: references.attention(q, k.double(), v, window=(9, 30)), *wide)
    assert_near(found, wanted, TOLERANCES[dtype])


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_the_jacobian_of_a_single_sequence(jacobian):
    """Its rows share one lse, which then has a stride of 0."""
    given = operands(np.random.default_rng(0), 1, 2, 1, 3, 4, 2, 2, torch.float64)
    with planned_for(H100):
        found = jacobian(ops.attention, (0, 1, 2))(*given)
    torch.testing.assert_close(found, jacobian(references.attention, (0, 1, 2))(*given))


@on_interpreter
def test_hooks_may_give_the_saved_tensors_another_layout(backend):
    q, k, v = operands(np.random.default_rng(0), 2, 2, 1, 3, 4, 2, 2, torch.float64)
    q.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        out = ops.attention(q, k, v)
    wanted = torch.autograd.grad(references.attention(q, k, v).sum(), q)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), wanted)


def test_vmap_over_no_queries_with_shared_keys():
    k = torch.ones(2, 1, 3, 4)
    assert torch.vmap(lambda q: ops.attention(q, k, k))(torch.ones(0, 2, 1, 5, 4)).shape == (0, 2, 1, 5, 4)


@on_interpreter
@pytest.mark.parametrize("slices", [1, 2])
def test_a_query_with_no_keys_gives_zeros_beside_an_infinite_value(backend, slices):
    q = torch.ones(1, 1, 3, 8)
    options = {"is_causal": True, "lengths": torch.tensor([1], dtype=torch.int32)}
    found = ops.attention(q, q, q * math.inf, config=tegula.Config({"SPLIT_K": slices}), **options)
    assert found[0, 0, :, 0].tolist() == [0, 0, math.inf]


@on_interpreter
def test_the_result_is_stored_as_q_is(backend):
    q = torch.ones(2, 5, 3, 8).transpose(1, 2)
    assert ops.attention(q, q, q).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": (2, 4, 8)}, tegula.ShapeError, r"q of shape \(2, 4, 8\) needs four axes"),
        ({"q": (2, 3, 5, 8)}, tegula.ShapeError, "The 3 heads of q must be a multiple of the 2 of k"),
        ({"q": (1, 4, 5, 8)}, tegula.ShapeError, "Their batches, 1 and 2, must match"),
        ({"k": (2, 2, 7, 9)}, tegula.ShapeError, r"q of shape .* k of shape \(2, 2, 7, 9\). Their dims, 8 and 9"),
        ({"v": (2, 2, 6, 8)}, tegula.ShapeError, "Their lengths, 7 and 6, must match"),
        ({"v": (2, 2, 7, 257)}, tegula.ShapeError, "v of shape .* has a dim of 257, outside 1 to 256"),
        ({"v": np.ones((2, 2, 7, 8))}, tegula.DtypeError, "q of shape .* is float32, but v of shape .* is float64"),
        ({"q": np.ones((2, 4, 5, 8), np.int8)}, tegula.DtypeError, "is int8, not float16"),
        ({"lengths": np.ones(2, np.int64)}, tegula.DtypeError, r"lengths of shape \(2,\) is int64, not int32"),
        ({"lengths": np.ones(3, np.int32)}, tegula.ShapeError, "needs one value for each of the 2 batches"),
        ({"window": [-1, 0]}, ValueError, r"window must be .*, not \(-1, 0\)"),
        ({"window": 5}, ValueError, "window must be .*, not 5"),
        ({"scale": math.nan}, ValueError, "scale must be None or a finite number .*, not nan"),
        ({"scale": 1e300}, ValueError, "scale must be None or a finite number of at most 2.127"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8)} | changes
    with pytest.raises(error, match=f"attention: .*{message}"):
        ops.attention(**{name: np.ones(x, np.float32) if isinstance(x, tuple) else x for name, x in given.items()})


def test_a_window_may_reach_past_the_greatest_int32():
    keys = 3 * 2**29
    k = np.broadcast_to(np.float32(1), (1, 1, keys, 1))
    out = ops.attention(k[:, :, :1], k, k, window=(3, 2**30), lengths=np.array([keys], np.int32))
    assert out.item() == 1
