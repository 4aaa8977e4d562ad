import gc
import math
import random
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tegula
import tegula.language as tl
from tegula import ops
from tegula.driver import Buffer, devices
from tegula.frameworks.torch import ADAPTER
from tegula.library import calls
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording
from tests.library.arrays import H100, LAYOUTS, exact, kernel_names, laid_out, planned_for, small_integers

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SMALL = tegula.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32})


@pytest.fixture
def interpreted():
    with host_arrays_on(interpreter(None)):
        yield


@pytest.mark.parametrize(("m", "n", "k"), [(200, 136, 328), (70, 72, 8), (33, 47, 61)])
def test_ragged_products(backend, m, n, k):
    a, b = small_integers(m, k, dtype=np.float16), small_integers(k, n, dtype=np.float16)
    assert_array_equal(ops.matmul(a, b), exact(a, b))


@pytest.mark.parametrize("order", ["a bT", "aT b", "aT bT"])
def test_every_operand_order(backend, order):
    a, b = small_integers(80, 144, dtype=BF16), small_integers(144, 96, dtype=BF16)
    a, b = (laid_out(x, "by columns" if name in order else "plain") for x, name in ((a, "aT"), (b, "bT")))
    assert_array_equal(ops.matmul(a, b, out_dtype="float32"), exact(a, b))


def test_broadcast_batches_with_a_bias_and_an_activation(backend):
    a, b = small_integers(2, 1, 70, 48, dtype=np.float16), small_integers(3, 48, 80, dtype=np.float16)
    bias = small_integers(80, dtype=np.float16)
    assert_array_equal(ops.matmul(a, b, bias=bias, activation="relu"), np.maximum(exact(a, b) + bias, 0))


def test_slices_that_do_not_divide_k_give_the_same_bits_every_time(backend):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((40, 1000)).astype(np.float16), rng.standard_normal((24, 1000)).astype(np.float16).T
    with recording() as record:
        first = ops.matmul(a, b, out_dtype=np.float32, split_k=3)
    assert kernel_names(record) == ["product", "add_slices"]
    assert record.launches[0].grid[2] == 3
    assert_allclose(first, exact(a, b), atol=1e-3)
    for _ in range(3):
        assert ops.matmul(a, b, out_dtype=np.float32, split_k=3).tobytes() == first.tobytes()


def test_empty_sizes(backend):
    assert ops.matmul(np.ones((0, 5), np.float16), np.ones((5, 7), np.float16)).shape == (0, 7)
    assert ops.matmul(np.ones((0, 3, 5), np.float16), np.ones((5, 7), np.float16)).shape == (0, 3, 7)
    out = np.full((3, 7), np.nan, np.float16)
    assert_array_equal(ops.matmul(np.ones((3, 0), np.float16), np.ones((0, 7), np.float16), out=out), np.zeros((3, 7)))


def test_tf32_rounds_to_nearest_on_a_gpu(backend):
    a = np.full((64, 64), 1 + 3 * 2**-12, np.float32)
    product = ops.matmul(a, np.eye(64, dtype=np.float32), precision="tf32")
    assert set(product.flat) <= ({1.0009765625} if backend.is_cuda else {1.0009765625, a[0, 0]})


@pytest.mark.parametrize(("setting", "permitted"), [("high", True), ("highest", False)])
def test_cuda_tensors_follow_pytorchs_precision(setting, permitted):
    torch.set_float32_matmul_precision(setting)
    try:
        assert ADAPTER.tf32(SimpleNamespace(is_cuda=True, dtype=torch.float32)).products == permitted
        assert not ADAPTER.tf32(torch.ones(1)).products
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def parts(monkeypatch):
    """Lets Hopper multiply even small float32 operands as float16 parts."""
    monkeypatch.setattr("tegula.library.matmul.planner._WORTH_PARTS", 1)
    monkeypatch.setattr("tegula.library.matmul.planner._REUSED_FOR_PARTS", 1)
    monkeypatch.setattr(calls, "_plans", {})


def test_float32_is_as_accurate_as_a_plain_loop(backend, parts):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((96, 512), np.float32), rng.random((512, 80), np.float32)
    with recording() as record:
        product = ops.matmul(a, b, split_k=1)
    assert ("cut_into_parts" in kernel_names(record)) == (backend.target == "sm_90a")
    loop = np.cumsum(a[:, :, None] * b, 1)[:, -1]
    assert np.linalg.norm(product - exact(a, b)) <= 1.05 * np.linalg.norm(loop - exact(a, b))


def test_special_float32_values_are_those_of_a_plain_product(backend, parts):
    largest, tiny = np.finfo(np.float32).max, np.float32(1e-44)
    for value in np.inf, -np.inf, np.nan, tiny, 2**-120 + 2**-143, largest, 3e38, 1 + 2**-23:
        a, b = np.zeros((96, 32), np.float32), np.zeros((32, 80), np.float32)
        a[70, :2], b[0, :4], b[1, 3] = value, [1, 0, 0.5, 1], 1
        with np.errstate(all="ignore"):
            assert_array_equal(ops.matmul(a, b, split_k=1), (a[:, :, None] * b).sum(1), str(value))


@pytest.mark.parametrize(
    ("left", "right", "result"), [(np.float64,) * 3, (np.int8, np.int8, np.int32), (E4M3, E5M2, np.float16)]
)
def test_other_types(backend, left, right, result):
    a, b = small_integers(70, 160, dtype=left), small_integers(48, 160, dtype=right).T
    product = ops.matmul(a, b)
    assert product.dtype == result
    assert_array_equal(product, exact(a, b))


def test_any_strides_give_what_a_contiguous_copy_gives(quick_backend):
    a, b = small_integers(37, 50), small_integers(50, 29)
    for layout in LAYOUTS:
        out = laid_out(np.zeros((37, 29), np.float32), layout)
        assert ops.matmul(laid_out(a, layout), laid_out(b, layout), out=out) is out
        assert_array_equal(out, a @ b)
    rows, columns = np.broadcast_to(a[:1], a.shape), np.broadcast_to(b[:, :1], b.shape)
    assert_array_equal(ops.matmul(rows, columns), exact(rows, columns))


def random_case(rng, sides):
    m, n, k = (rng.choice(sides) for _ in range(3))
    batch = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2, 4]))]
    own = [[rng.choice([1, side]) for side in batch[rng.randint(0, len(batch)) :]] for _ in range(2)]
    shapes = [(k,) if rng.random() < 0.15 else shape for shape in ((*own[0], m, k), (*own[1], k, n))]
    dtype = rng.choice([np.float16, BF16, np.float32, np.float64, np.int8, E4M3])
    a, b = (
        laid_out(small_integers(*shape, dtype=dtype, seed=rng.getrandbits(9)), rng.choice(LAYOUTS)) for shape in shapes
    )
    wanted, keywords = exact(a, b), {"split_k": rng.choice([None, None, 1, 2, 100])}
    if rng.random() < 0.5:
        shape = [rng.choice([1, side, side]) for side in wanted.shape[rng.randint(0, wanted.ndim) :]]
        keywords["bias"] = laid_out(small_integers(*shape), rng.choice(LAYOUTS))
        wanted = wanted + keywords["bias"]
    if rng.random() < 0.3:
        keywords["activation"], wanted = "relu", np.maximum(wanted, 0)
    if rng.random() < 0.5:
        keywords["out"] = laid_out(np.full(wanted.shape, np.nan, np.float32), rng.choice(LAYOUTS))
    return a, b, {**keywords, "out_dtype": np.float32}, wanted


def test_random_shapes_strides_and_types(quick_backend):
    for seed in range(10 if quick_backend.name == "cpu" else 60):
        a, b, keywords, wanted = random_case(random.Random(seed), [0, 1, 1, 2, 5, 16, 17, 40, 70])
        for _ in range(2):  # the second call replays the first one's plan
            assert_array_equal(ops.matmul(a, b, **keywords), wanted, f"seed {seed}", strict=False)


def test_random_cases_as_a_gpu_plans_them(monkeypatch, parts):
    monkeypatch.setattr("tegula.library.planning.copies.WORTH_REPACKING", 1)
    with planned_for(H100) as record:
        for seed in range(100, 125):
            a, b, keywords, wanted = random_case(random.Random(seed), [1, 16, 17, 40, 64, 131])
            assert_array_equal(ops.matmul(a, b, **keywords), wanted, f"seed {seed}")
    assert set(kernel_names(record)) == {"product", "copy", "add_slices", "measure_lines", "cut_into_parts", "repair"}


def test_rows_that_tma_cannot_reach_are_repacked(backend, monkeypatch):
    monkeypatch.setattr("tegula.library.matmul.repacking._COPY_CLOCKS", -(10**6))
    a, b = small_integers(259, 257, dtype=np.float16), small_integers(257, 261, dtype=np.float16)
    with recording() as record:
        assert_array_equal(ops.matmul(a, b, split_k=1), exact(a, b))
    assert kernel_names(record) == (["copy", "copy", "product"] if backend.is_cuda else ["product"])


@pytest.mark.parametrize(("dtype", "n", "k"), [(np.float16, 64, 3080), (np.float16, 45, 3080), (np.float32, 24, 1560)])
def test_a_cluster_shares_a_long_k_in_one_launch(backend, dtype, n, k):
    a, b = small_integers(12, k, dtype=dtype), small_integers(n, k, dtype=dtype).T
    bias = small_integers(n, dtype=dtype)
    with recording() as record:
        assert_array_equal(ops.matmul(a, b, bias=bias, activation="relu"), np.maximum(exact(a, b) + bias, 0))
    if backend.target == "sm_90a":
        [launch] = record.launches
        assert "blocks share the trips" in launch.compiled.explain()


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "order", "gap"),
    [
        (np.float16, 2, 75, 531, "nt", 0),
        (np.float16, 75, 2, 531, "nt", 0),
        (np.float16, 34, 70, 114, "nt", 0),
        (np.float16, 36, 44, 52, "tn", 0),
        (np.float16, 36, 44, 52, "nn", 2),  # the strides allow less than the sides
        (np.float16, 34, 38, 50, "tt", 2),  # and here more
        (np.float32, 18, 22, 70, "tn", 0),
        (np.int8, 20, 24, 68, "nt", 0),
    ],
)
def test_threads_move_unaligned_rows_as_far_as_their_sides_and_strides_allow(backend, dtype, m, n, k, order, gap):
    def stored(rows, columns, is_turned):
        outer, inner = (columns, rows) if is_turned else (rows, columns)
        array = small_integers(outer, inner + gap, dtype=dtype)[:, :inner]
        return array.T if is_turned else array

    a, b = stored(m, k, order[0] == "t"), stored(k, n, order[1] == "t")
    assert_array_equal(ops.matmul(a, b, precision="tf32" if dtype is np.float32 else None), exact(a, b))


def test_an_aligned_16_bit_product_takes_one_launch_and_no_memory():
    a, b = small_integers(264, 256, dtype=BF16), small_integers(256, 280, dtype=BF16)
    with planned_for(H100) as record:
        ops.matmul(a, b, out=np.empty((264, 280), BF16))
    assert (kernel_names(record), record.allocations) == (["product"], [])


def test_batches_that_share_b_are_one_tall_product(interpreted):
    a, b = small_integers(5, 6, 1, 9), small_integers(9, 7)
    with recording() as record:
        assert_array_equal(ops.matmul(a, b, config=SMALL), a @ b)
    assert record.launches[0].grid == (1, 1, 1)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_activations_are_pytorchs(interpreted, activation, dtype, tolerance):
    a, b, bias = (torch.from_numpy(small_integers(*shape)).to(dtype) / 2 for shape in ((9, 11), (11, 13), (13,)))
    wanted = getattr(torch.nn.functional, activation)(a @ b + bias)
    assert_allclose(ops.matmul(a, b, bias=bias, activation=activation), wanted, atol=tolerance, rtol=0)


def test_relu_keeps_a_nan(interpreted):
    assert np.isnan(ops.matmul(np.full((1, 1), np.nan), np.ones((1, 1)), activation="relu")).all()


def test_an_output_may_overlap_an_input(quick_backend):
    a, b = small_integers(150, 150), small_integers(150, 150, seed=1)
    wanted = a @ b
    ops.matmul(a, b, out=np.empty_like(a), config=SMALL)  # leaves a plan for these very shapes
    assert_array_equal(ops.matmul(a, b, out=a, config=SMALL), wanted)
    whole = small_integers(150, 151)
    wanted = b @ whole[:, 1:]
    assert_array_equal(ops.matmul(b, whole[:, 1:], out=whole[:, :-1], config=SMALL), wanted)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_warm_call_sees_whether_its_output_overlaps_an_input(kind):
    b = small_integers(40, 40)
    for start in [80, 80, 4, 4, 40, 40, 36, 0, 80, 4]:  # the first row of the output, where the input has rows 0 to 39
        rows = small_integers(120, 40, seed=start)
        wanted = rows[:40] @ b
        ops.matmul(kind(rows[:40]), kind(b), out=kind(rows[start : start + 40]), config=SMALL)
        assert_array_equal(rows[start : start + 40], wanted)


def test_the_result_is_of_the_operands_kind():
    a, b = small_integers(5, 6), small_integers(6, 7)
    buffers = [Buffer.from_numpy(x, devices()[-1]) for x in (a, b)]
    for operands in (a, b), (torch.from_numpy(a), torch.from_numpy(b)), buffers:
        for _ in range(3):
            product = ops.matmul(*operands)
            assert type(product) is type(operands[0])
            assert_array_equal(product.numpy() if hasattr(product, "numpy") else product, a @ b)


@pytest.mark.parametrize("name", [np.float16, np.dtype("float16"), "float16", torch.float16, tl.float16])
def test_out_dtype_has_many_spellings(interpreted, name):
    assert ops.matmul(small_integers(2, 2), small_integers(2, 2), out_dtype=name).dtype == np.float16


def test_a_warm_call_plans_nothing_and_keeps_nothing_alive(monkeypatch):
    for _ in range(2):
        ops.matmul(small_integers(5, 6), small_integers(6, 7))
    monkeypatch.setattr(calls, "_make_plan", None)
    a, b = small_integers(5, 6, seed=1).copy(), small_integers(6, 7, seed=1).copy()
    assert_array_equal(ops.matmul(a, b), a @ b)
    monkeypatch.undo()
    a = small_integers(5, 6).T.copy().T
    references = [weakref.ref(a), weakref.ref(ops.matmul(a, b))]
    del a
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_config_sets_the_tile_and_the_slices(interpreted):
    a, b = small_integers(50, 100), small_integers(100, 48)
    config = tegula.Config({"BLOCK_M": 24, "BLOCK_N": 20, "BLOCK_K": 16, "SPLIT_K": 4})
    with recording() as record:
        assert_array_equal(ops.matmul(a, b, config=config), a @ b)
    assert record.launches[0].grid == (9, 1, 4)


def test_tuning_is_remembered_on_disk_and_spares_the_inputs(monkeypatch):
    monkeypatch.setattr("tegula.library.planning.tuning.CANDIDATES", 2)
    a, b = small_integers(48, 48), small_integers(48, 48, seed=1)
    wanted = a @ b
    with recording() as record:
        assert_array_equal(ops.matmul(a, b, out=a, config="tune"), wanted)
    assert kernel_names(record) == ["product", "copy"]
    monkeypatch.setattr(calls, "_plans", {})
    monkeypatch.setattr("tegula.runtime.tuning.tuner.race", None)
    assert_array_equal(ops.matmul(b, b, config="tune", out=a), b @ b)


def test_dot_transposes_and_times():
    a, b = small_integers(6, 5), small_integers(7, 6)
    product = ops.dot(a, b, True, True, 3)
    assert_array_equal(product, a.T @ b.T)
    assert 0 < tegula.bench_registry[product] < math.inf
    assert product.copy() not in tegula.bench_registry
    assert ops.dot(a, b, True, True) not in tegula.bench_registry
    count = len(tegula.bench_registry)
    del product
    assert len(tegula.bench_registry) == count - 1


A, B = np.ones((3, 5), np.float32), np.ones((5, 7), np.float32)
OUT = np.empty((3, 7), np.float32)
BYTES = A.astype(np.int8), B.astype(np.int8)


@pytest.mark.parametrize(
    ("operands", "keywords", "kind", "message"),
    [
        ((A, A), {}, ValueError, r"a of shape \(3, 5\) by b of shape \(3, 5\). The inner sizes, 5 and 3"),
        ((np.ones((2, 3, 5)), np.ones((3, 5, 7))), {}, ValueError, "batch axes do not broadcast"),
        ((np.ones(()), np.ones(3)), {}, ValueError, r"a of shape \(\) needs an axis"),
        ((A, B.astype(np.float16)), {}, TypeError, r"is float32, but b of shape \(5, 7\) is float16"),
        ((A.astype(np.int64), B), {}, TypeError, "is int64, but a product takes"),
        ((A.astype(np.complex64), B), {}, TypeError, "'a'.*complex64"),
        ((A, [[1.0]]), {}, Exception, "'b' is a list"),
        ((None, B), {}, Exception, "'a' is a NoneType"),
        ((A, B), {"bias": A[0]}, ValueError, r"bias of shape \(5,\) does not broadcast to .* \(3, 7\)"),
        ((A, B), {"out": OUT.T}, ValueError, r"out of shape \(7, 3\) cannot hold a result of shape \(3, 7\)"),
        ((A, B), {"out": OUT, "out_dtype": "float16"}, TypeError, "out is float32, but the result is float16"),
        ((A, B), {"out": np.broadcast_to(OUT, (3, 7))}, Exception, "out is read-only"),
        ((torch.tensor(A), torch.tensor(B)), {"out": torch.ones(7).expand(3, 7)}, ValueError, "its elements overlap"),
        ((A, B), {"out_dtype": np.int32}, TypeError, "a product of float32 gives .*, not int32"),
        ((A, B), {"out_dtype": ["real"]}, TypeError, "out_dtype is"),
        ((A, B), {"activation": "tanh"}, ValueError, "activation must be"),
        ((A, B), {"precision": "high"}, ValueError, "precision must be"),
        ((A, B), {"split_k": 0}, ValueError, "split_k must be"),
        ((A, B), {"split_k": 2.5}, ValueError, "split_k must be"),
        ((A, B), {"config": {"BLOCK_M": 16}}, ValueError, "config must be"),
        ((A, B), {"config": tegula.Config({"TILE": 16})}, ValueError, "not TILE"),
        ((A, B), {"config": tegula.Config({"BLOCK_K": 0})}, ValueError, "BLOCK_K must be a positive integer"),
        (BYTES, {"activation": "gelu"}, TypeError, "gelu needs a floating out_dtype"),
        (BYTES, {"bias": B[0]}, TypeError, "bias needs a floating out_dtype"),
    ],
)
def test_bad_input_is_named(operands, keywords, kind, message):
    with pytest.raises(tegula.TegulaError, match=message) as caught:
        ops.matmul(*operands, **keywords)
    assert isinstance(caught.value, kind)


def test_dot_names_its_transposes_and_checks_bench():
    with pytest.raises(tegula.ShapeError, match=r"dot: cannot multiply a of shape \(3, 5\), transposed, by b"):
        ops.dot(A, B, True)
    with pytest.raises(ValueError, match="bench must be"):
        ops.dot(A, B, bench=-1)


@pytest.mark.parametrize("keywords", [{"split_k": 8}, {"config": tegula.Config({"BLOCK_K": 2048})}])
def test_a_side_just_under_the_greatest_int32_is_covered(keywords):
    a = np.zeros(2**31 - 10, np.int8)  # pages that nothing writes take no memory
    a[[0, -1]] = 1, 2
    assert ops.matmul(a, a, **keywords) == 5
