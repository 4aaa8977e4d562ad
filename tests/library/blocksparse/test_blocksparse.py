import copy
import ctypes
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
from tegula.driver import Buffer
from tegula.ops import blocksparse
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording
from tests.emulator.device import EmulatedDevice
from tests.library.arrays import H100, LAYOUTS, kernel_names, laid_out, planned_for, small_integers
from tests.library.blocksparse.arrays import dense_product, dense_softmax, operand_shapes

MODES, PLAIN = ("sdd", "dsd", "dds"), (False, False, False)
FORMS = list(itertools.product(MODES, itertools.product([False, True], repeat=3)))
# Two heads, with an empty row, an empty column and a full row.
UNEVEN = np.array([[[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]], [[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]]])


@pytest.fixture
def interpreted():
    with host_arrays_on(interpreter(None)):
        yield


def random_layout(rng, longest=3):
    shape, density = (rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, longest)), rng.choice([0.3, 0.6, 1])
    return np.reshape([rng.random() < density for _ in range(np.prod(shape))], shape)


def wide(array):
    return torch.tensor(array.astype(np.float64))


def check_product(layout, block, mode, flags, batch, free, dtype=np.float32, strides=lambda: "plain", **keywords):
    shapes = operand_shapes(layout, block, mode, flags, batch, free)
    a, b = (laid_out(small_integers(*shape, dtype=dtype, seed=seed), strides()) for seed, shape in enumerate(shapes))
    op = blocksparse.matmul(layout, block, mode, None, *flags, **keywords)
    assert_array_equal(op(a, b), dense_product(layout, block, mode, flags, wide(a), wide(b)).numpy())
    return op, a, b


@pytest.mark.parametrize(("mode", "block"), [("dsd", 64), ("dsd", 16), ("sdd", 64), ("sdd", 16)])
def test_products(backend, mode, block):
    config = tegula.Config({"GROUP": 3}, persistent=True) if block == 64 else None
    op, a, b = check_product(UNEVEN, block, mode, PLAIN, 2, 80, np.float16, config=config)
    assert_array_equal(op(-a, b), -op(a, b))  # the plan runs again, with new addresses


def test_sdd_with_an_empty_block_row_stores_the_depth(backend):
    op = blocksparse.matmul(UNEVEN, 16, "sdd", config=tegula.Config({"BLOCK_K": 32, "GROUP": 2}))
    for depth in (16, 48):
        c = op(np.ones((1, 2, 48, depth), np.float16), np.ones((1, 2, depth, 64), np.float16))
        assert_array_equal(c, np.full((1, 12, 16, 16), depth))


def test_every_mode_and_transpose_with_random_layouts_and_strides(host_backend):
    for seed, (mode, flags) in list(enumerate(FORMS))[:: 1 if host_backend.name == "interpreter" else 7]:
        rng = random.Random(seed)
        sizes = rng.randint(1, 2), rng.choice([1, 7, 40, 300])
        block, dtype = rng.choice([16, 32, 64, 128]), rng.choice([np.float16, np.float32, np.float64])
        check_product(random_layout(rng), block, mode, flags, *sizes, dtype, lambda rng=rng: rng.choice(LAYOUTS))


def test_hoppers_plans_for_random_layouts_and_strides(monkeypatch):
    monkeypatch.setattr("tegula.library.planning.copies.WORTH_REPACKING", 1)
    with planned_for(H100) as record:
        for seed, (mode, flags) in list(enumerate(FORMS))[::3]:
            rng = random.Random(seed)
            layout, block, free = random_layout(rng, 7), rng.choice([16, 32, 64]), rng.choice([7, 40, 300])
            check_product(layout, block, mode, flags, 2, free, np.float16, lambda rng=rng: rng.choice(LAYOUTS))
    assert set(kernel_names(record)) == {"copy", "product_with_sparse", "sampled_product"}


@pytest.mark.parametrize(
    ("mode", "flags"), [("dds", PLAIN), ("dsd", (False, True, False)), ("sdd", (True, False, False))]
)
def test_hopper_transposes_an_operand_that_it_would_often_read_in_short_rows(monkeypatch, mode, flags):
    monkeypatch.setattr("tegula.library.blocksparse.products._READS_FOR_A_LAUNCH", 1)
    for density, copies in (1, 1), (0.3, 0):
        layout = np.random.default_rng(0).random((1, 8, 8)) < density
        with planned_for(H100) as record:
            check_product(layout, 16, mode, flags, 1, 24, np.float16)
        assert kernel_names(record).count("copy") == copies


def values_and_gradients(function, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    return [result, *torch.autograd.grad(result, tensors, torch.tensor(small_integers(*result.shape)).to(result.dtype))]


@pytest.mark.parametrize(("mode", "flags"), FORMS)
def test_gradients_of_products(interpreted, mode, flags):
    rng = random.Random(FORMS.index((mode, flags)))
    layout = random_layout(rng)
    shapes = operand_shapes(layout, 16, mode, flags, 2, 24)
    arrays = [small_integers(*shape, dtype=np.float64, seed=seed) for seed, shape in enumerate(shapes)]
    found = values_and_gradients(blocksparse.matmul(layout, 16, mode, None, *flags), *arrays)
    wanted = values_and_gradients(lambda a, b: dense_product(layout, 16, mode, flags, a, b), *arrays)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_shared_weights_a_broadcast_gradient_and_a_second_derivative(interpreted):
    def derivatives(product):
        weights, x = (wide(small_integers(*shape)).requires_grad_() for shape in ((1, 12, 16, 16), (3, 2, 64, 5)))
        [slope] = torch.autograd.grad(product(weights.expand(3, -1, -1, -1), x).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), weights)

    wanted = derivatives(lambda a, b: dense_product(UNEVEN, 16, "dsd", PLAIN, a, b))
    torch.testing.assert_close(derivatives(blocksparse.matmul(UNEVEN, 16, "dsd")), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_empty_batches_sides_and_layouts(host_backend, mode):
    for layout, batch, free in (UNEVEN, 0, 8), (UNEVEN, 1, 0), (0 * UNEVEN, 1, 8), (UNEVEN[:, :0], 1, 8):
        check_product(layout, 16, mode, PLAIN, batch, free)
        empty = small_integers(0, layout.sum(), 16, 16)
        assert blocksparse.softmax(layout, 16)(empty).shape == empty.shape


def test_what_an_absent_block_would_meet_is_never_read(interpreted):
    dense = np.ones((1, 1, 32, 8), np.float32)
    dense[:, :, 16:] = np.nan
    product = blocksparse.matmul([[1, 0]], 16, "dsd")(np.ones((1, 1, 16, 16), np.float32), dense)
    assert_array_equal(product, np.full((1, 1, 16, 8), 16))


def test_softmax_of_rows_longer_than_a_chunk(backend):
    a = np.random.default_rng(0).normal(0, 4, (2, 12, 16, 16)).astype(np.float32)
    op = blocksparse.softmax(UNEVEN, 16, config=tegula.Config({"CHUNK": 2, "ROWS": 8}))
    found = values_and_gradients(lambda a: op(a, scale=0.5, is_causal=True), a)
    wanted = values_and_gradients(lambda a: dense_softmax(UNEVEN, 16, a, 0.5, True), a.astype(np.float64))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("seed", range(8))
def test_softmax_and_its_gradient_on_random_layouts(interpreted, seed):
    rng = random.Random(seed)
    layout, block = random_layout(rng, 6), rng.choice([16, 32, 64, 128])
    scale, is_causal, strides = rng.choice([1, -0.3, 0, 1 / 3]), rng.random() < 0.5, rng.choice(LAYOUTS)
    a = np.random.default_rng(seed).normal(0, 30, (rng.randint(1, 2), layout.sum(), block, block))
    op = blocksparse.softmax(layout, block)
    wanted = values_and_gradients(lambda a: dense_softmax(layout, block, a, scale, is_causal), a)
    found = values_and_gradients(lambda a: op(a, scale=scale, is_causal=is_causal), a)
    with planned_for(H100):
        found.append(torch.tensor(op(laid_out(a, strides), scale=scale, is_causal=is_causal)))
    torch.testing.assert_close(found, [*wanted, wanted[0]], rtol=1e-11, atol=1e-13)


def test_softmax_of_infinities_and_nans(host_backend):
    a = np.zeros((1, 2, 16, 16), np.float32)
    a[0, :, 0], a[0, 0, 1], a[0, 1, 2, 5], a[0, :, 3] = -np.inf, -np.inf, np.nan, -3e38
    rows = np.hstack(blocksparse.softmax([[1, 1]], 16)(a)[0])
    assert_array_equal(rows[:4], [[0] * 32, [0] * 16 + [1 / 16] * 16, [np.nan] * 32, [1 / 32] * 32])


def test_an_op_can_be_copied_and_its_options_are_plain_data(interpreted):
    op, a, b = check_product(UNEVEN, 16, "dds", PLAIN, 1, 8)
    assert {type(field) for field in op.options[0]} == {int, str}
    with recording() as record:
        for twin in op, copy.deepcopy(op), pickle.loads(pickle.dumps(op)):
            assert_array_equal(twin(a, b), op(a, b))
    assert len({launch.arrays[-1].view.address for launch in record.launches}) == 1  # one table serves them all


def test_tables_go_to_the_operands_gpu_once_and_never_inside_a_capture(monkeypatch):
    gpu, config = EmulatedDevice("sm_90a"), tegula.Config({"BLOCK_K": 32, "GROUP": 2})
    gpu.needs_arrays = False  # as on hardware, a warm call launches with bare addresses
    a, b = (Buffer.from_numpy(np.ones(shape, np.float16), gpu) for shape in ((1, 2, 48, 16), (1, 2, 16, 64)))
    op = blocksparse.matmul(UNEVEN, 16, "sdd", config=config)
    op(a, b)
    monkeypatch.setattr(gpu, "is_capturing", lambda stream: True)
    assert_array_equal(op(a, b).numpy(), np.full((1, 12, 16, 16), 16))
    with pytest.raises(tegula.LaunchError, match="Call the op once before"):
        blocksparse.matmul(1 - UNEVEN, 16, "sdd", config=config)(a, b)


def test_an_exported_op_carries_its_tables(tmp_path):
    op, a, b = check_product(UNEVEN, 16, "dsd", PLAIN, 1, 8)
    tegula.export(lambda a, b: op(a, b), (a, b), tmp_path, "sparse")
    c = np.empty((1, 2, 48, 8), np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (a, b, c))
    assert ctypes.CDLL(str(tmp_path / "libsparse.so")).sparse(*pointers, None) == 0
    assert_array_equal(c, op(a, b))


def test_a_layout_may_be_a_tensor_and_is_read_once(interpreted):
    layout = torch.tensor(UNEVEN)
    op = blocksparse.softmax(layout, 16, "cpu")
    layout.zero_()
    assert op(small_integers(1, 12, 16, 16)).sum() == pytest.approx(5 * 16)


def test_tuning_gives_the_same_product():
    check_product(UNEVEN, 16, "sdd", PLAIN, 1, 8, config="tune")


@pytest.mark.parametrize(
    ("mode", "a", "b", "message"),
    [
        ("dsd", (1, 11, 16, 16), (1, 2, 64, 8), r"a of shape \(1, 11, 16, 16\) does not fit .*\(batch, 12, 16, 16\)"),
        ("dsd", (1, 12, 16, 16), (1, 3, 64, 8), r"b of shape \(1, 3, 64, 8\) does not fit .*\(batch, 2, rows, columns"),
        ("dsd", (1, 12, 16, 16), (64, 8), r"b of shape \(64, 8\) does not fit the layout of shape \(2, 3, 4\)"),
        ("dsd", (1, 12, 16, 16), (1, 2, 48, 8), "The inner sizes, 64 and 48, must match"),
        ("dds", (2, 2, 8, 48), (1, 12, 16, 16), "The batches, 2 and 1, must match"),
        ("sdd", (1, 2, 48, 8), (1, 2, 8, 60), "The result is 48x60, but the layout covers 48x64"),
    ],
)
def test_operands_that_do_not_fit_are_named(mode, a, b, message):
    with pytest.raises(ValueError, match=message):
        blocksparse.matmul(UNEVEN, 16, mode)(small_integers(*a), small_integers(*b))


SPARSE, DENSE = small_integers(1, 12, 16, 16), small_integers(1, 2, 64, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: blocksparse.matmul(UNEVEN, 16, "ssd"), "mode must be 'sdd', 'dsd' or 'dds', not 'ssd'"),
        (lambda: blocksparse.matmul(UNEVEN, 24, "sdd"), "block must be 16, 32, 64 or 128, not 24"),
        (lambda: blocksparse.softmax([1, 0], 16), r"block columns\], not \(2,\)"),
        (lambda: blocksparse.softmax([[1], [1, 0]], 16), "must be an array of zeros and ones"),
        (lambda: blocksparse.softmax(2 * UNEVEN, 16), "only zeros and ones, not 2"),
        (lambda: blocksparse.softmax([["a"]], 16), "only zeros and ones, not 'a'"),
        (lambda: blocksparse.softmax(UNEVEN, 32)(SPARSE), r"must be shaped \(batch, 12, 32, 32\)"),
        (lambda: blocksparse.softmax(UNEVEN, 16)(SPARSE.astype(int)), "is int64, not float16"),
        (lambda: blocksparse.softmax(UNEVEN, 16)(SPARSE, scale="1"), "scale must be a number, not a str"),
        (lambda: blocksparse.softmax(UNEVEN, 16)(SPARSE, config=tegula.Config({"ROWS": 3})), "ROWS, 3, must divide"),
        (lambda: blocksparse.matmul(UNEVEN, 16, "dsd")(SPARSE, DENSE.astype(float)), "float32, but b .* is float64"),
        (lambda: blocksparse.matmul(UNEVEN, 16, "dsd")(SPARSE, None), "'b' is a NoneType"),
        (
            lambda: blocksparse.matmul(UNEVEN, 16, "dsd")(SPARSE, DENSE, config=tegula.Config({"BLOCK_M": 16})),
            "sets STRIP, BLOCK_K, GROUP or persistent, not BLOCK_M",
        ),
        (
            lambda: blocksparse.matmul(UNEVEN, 16, "dsd", config=tegula.Config({"BLOCK_K": 32}))(SPARSE, DENSE),
            "BLOCK_K, 32, must divide the block, 16",
        ),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(tegula.TegulaError, match=message):
        call()
