"""Float32 as three float16 products is as accurate as float32, whatever the values are."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula import ops
from tegula.library.matmul import planner
from tegula.runtime.observers import recording
from tests.library.arrays import H100, exact, kernel_names, planned_for

M, N, K = 40, 24, 272


@pytest.fixture(autouse=True)
def even_when_small(monkeypatch):
    monkeypatch.setattr(planner, "_WORTH_PARTS", 1)
    monkeypatch.setattr(planner, "_REUSED_FOR_PARTS", 1)
    monkeypatch.setattr("tegula.library.calls._plans", {})


def powers(chance, span, *shape):
    return 2.0 ** chance.integers(-span, span + 1, shape)


def softmax(x):
    return np.exp(x - x.max(1, keepdims=True))


# Each changes a normal a and b. For the first kind, the parts alone must do.
EASY = {
    "normal": lambda chance, a, b: (a, b),
    "lines of any size": lambda chance, a, b: (a * powers(chance, 50, M, 1), b * powers(chance, 50, N)),
    "tiny by huge": lambda chance, a, b: (a * 2.0**-120, b * 2.0**90),
    "tiny terms that do not count": lambda chance, a, b: (softmax(10 * a), b),
    "lines of zeros": lambda chance, a, b: (a * chance.integers(0, 2, (M, 1)), b * powers(chance, 20, K, N)),
}
HARD = {
    "tiny terms that count": lambda chance, a, b: (a * (scales := powers(chance, 40, K)), b / scales[:, None]),
    "any sizes": lambda chance, a, b: (a * powers(chance, 60, M, K), b * powers(chance, 60, K, N)),
    "subnormal by huge": lambda chance, a, b: (a * 2.0**-145, b * 2.0**125),
    "the largest meets a zero": lambda chance, a, b: (a + 2.0**40 * (np.arange(K) == 0), b * np.arange(K)[:, None]),
}


def case(name):
    chance = np.random.default_rng(0)
    a, b = (EASY | HARD)[name](chance, chance.standard_normal((M, K)), chance.standard_normal((K, N)))
    return a.astype(np.float32), b.astype(np.float32)


def assert_as_accurate_as_a_loop(product, a, b):
    """Each error counts beside the sum of its terms' magnitudes, so that small results count too."""
    sizes = exact(abs(a), abs(b)) + 1e-300
    loop = np.cumsum(a[:, :, None] * b, 1)[:, -1]
    errors = [abs(each - exact(a, b)) / sizes for each in (product, loop)]
    assert np.linalg.norm(errors[0]) <= 1.25 * np.linalg.norm(errors[1])
    assert errors[0].max() <= 2.0**-20


@pytest.mark.parametrize("name", [*EASY, *HARD])
def test_any_values_give_float32s_accuracy(quick_backend, name):
    if quick_backend.target != "sm_90a":
        pytest.skip("only Hopper uses parts")
    a, b = case(name)
    assert_as_accurate_as_a_loop(ops.matmul(a, b, split_k=1), a, b)


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("name", [*EASY, *HARD])
def test_only_hard_values_need_repair(monkeypatch, name, split_k):
    a, b = case(name)
    with planned_for(H100):
        assert_as_accurate_as_a_loop(ops.matmul(a, b, split_k=split_k), a, b)
    launch = planner._launch
    monkeypatch.setattr(planner, "_launch", lambda plan, kernel, *others, **keywords: (
        kernel.__name__ == "repair" or launch(plan, kernel, *others, **keywords)
    ))  # fmt: skip
    with planned_for(H100):
        assert np.isnan(ops.matmul(a, b, split_k=split_k)).any() == (name in HARD)


def test_a_permutation_keeps_every_bit():
    a, _ = case("normal")
    with planned_for(H100):
        assert_array_equal(ops.matmul(a, np.eye(K, dtype=np.float32)[::-1]), a[:, ::-1])


def test_relu_hides_no_overflow_on_the_way():
    a = np.full((16, 16), -(2.0**125), np.float32)
    b = np.full((16, 16), 2.0**-125, np.float32)
    with planned_for(H100):
        assert_array_equal(ops.matmul(a, b, bias=np.float32([20]), activation="relu"), np.full((16, 16), 4))


def test_a_grid_of_tiles_is_joined_and_cut(backend):
    a, b = case("lines of any size")
    left = [np.hsplit(rows, [100, 100]) for rows in np.vsplit(a, [9])]
    right = [np.hsplit(rows, [7]) for rows in np.vsplit(np.asfortranarray(b), [100, 100])]
    with recording() as record:
        assert_as_accurate_as_a_loop(np.block(ops.tiled_matmul(left, right)), a, b)
    assert ("cut_into_parts" in kernel_names(record)) == (backend.target == "sm_90a")
