import itertools
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
from tegula import ops
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording
from tests.library.arrays import H100, LAYOUTS, exact, kernel_names, laid_out, planned_for, small_integers


def grid(heights, widths, dtype=np.float32, layout=lambda: "plain"):
    return [
        [laid_out(small_integers(m, n, dtype=dtype, seed=10 * i + j), layout()) for j, n in enumerate(widths)]
        for i, m in enumerate(heights)
    ]


def assert_tiles(results, a, b):
    assert [[tile.shape for tile in row] for row in results] == [[(len(r[0]), x.shape[1]) for x in b[0]] for r in a]
    assert_array_equal(np.block(results), exact(np.block(a), np.block(b)))


def test_a_grid_is_one_launch(backend):
    ms, ks, ns = (72, 8), (16, 80, 8, 40), (24, 72, 8, 16, 8)
    a, b = grid(ms, ks, np.float16), grid(ks, ns, np.float16)
    with recording() as record:
        results = ops.tiled_matmul(a, b)
    assert kernel_names(record) == ["tiled_product"]
    assert len(record.allocations) == 10
    assert_tiles(results, a, b)


def test_under_torch_compile():
    a, b = grid([3, 5], [4, 1, 2, 6]), grid([4, 1, 2, 6], [2, 3, 4, 5, 6])
    left, right = ([[torch.tensor(tile, requires_grad=True) for tile in row] for row in each] for each in (a, b))
    with host_arrays_on(interpreter(None)):
        results = torch.compile(lambda a, b: ops.tiled_matmul(a, b), backend="eager")(left, right)
    assert results[1][4].requires_grad
    assert_tiles([[tile.detach().numpy() for tile in row] for row in results], a, b)


def random_grids(seed):
    rng = random.Random(seed)
    ms, ks, ns = ([rng.choice([0, 1, 7, 16, 70]) for _ in range(rng.randint(1, 3))] for _ in range(3))
    dtype = rng.choice([np.float16, np.float32])
    return (grid(*sizes, dtype, lambda: rng.choice(LAYOUTS)) for sizes in ((ms, ks), (ks, ns), (ms, ns)))


def test_random_sizes_and_mixed_strides(quick_backend):
    for seed in range(3 if quick_backend.name == "cpu" else 15):
        a, b, out = random_grids(seed)
        for _ in range(2):
            ops.tiled_matmul_out(a, b, out)
            assert_tiles(out, a, b)


def test_a_gpu_repacks_the_tiles_that_lie_differently(monkeypatch):
    monkeypatch.setattr("tegula.library.planning.copies.WORTH_REPACKING", 1)
    with planned_for(H100) as record:
        for seed in range(20, 25):
            a, b, out = random_grids(seed)
            ops.tiled_matmul_out(a, b, out)
            assert_tiles(out, a, b)
    assert set(kernel_names(record)) == {"copy", "tiled_product"}


def test_no_depth_gives_zeros(host_backend):
    [[result]] = ops.tiled_matmul(grid([3], [0, 0]), grid([0, 0], [4]))
    assert_array_equal(result, np.zeros((3, 4)))


def test_outputs_may_be_views_of_one_array_and_of_an_input(host_backend):
    whole, b = small_integers(40, 40), grid([20, 20], [20, 20])
    a = [[whole[i : i + 20, j : j + 20] for j in (0, 20)] for i in (0, 20)]
    wanted = whole @ np.block(b)
    ops.tiled_matmul_out(a, b, a)
    assert_array_equal(whole, wanted)


def changed(tiles, i, j, tile):
    tiles[i][j] = tile
    return tiles


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (grid([2], [3, 4]), grid([3], [5]), "a has 2 columns of tiles, but b has 1 rows"),
        ([*grid([2], [3, 4]), *grid([2], [3])], grid([3, 4], [5]), "row 1 of a has 1 tiles, but row 0 has 2"),
        (grid([2], [3, 4]), grid([3, 6], [5]), r"b\[1\]\[0\] of shape \(6, 5\) does not fit a\[0\]\[1\].*6 and 4"),
        (changed(grid([2], [3, 4]), 0, 1, small_integers(9, 4)), grid([3, 4], [5]), r"a\[0\]\[1\].*numbers of rows"),
        (grid([2], [3]), changed(grid([3], [5, 5]), 0, 1, np.ones((3, 5))), r"b\[0\]\[1\] of shape .* is float64"),
        (grid([2], [3]), [[small_integers(3)]], r"b\[0\]\[0\] of shape \(3,\) is no matrix"),
        (grid([2], [3]), [[None]], r"'b\[0\]\[0\]' is a NoneType"),
        (small_integers(2, 3), grid([3], [5]), "a must be a list of lists"),
        ([[]], [], "a must be a list of lists"),
    ],
)
def test_bad_grids_are_named(a, b, message):
    with pytest.raises(tegula.TegulaError, match=message):
        ops.tiled_matmul(a, b)


def test_bad_outputs_are_named():
    a, b = grid([2], [3]), grid([3], [5, 5])
    with pytest.raises(ValueError, match="out has 1x1 tiles, not 1x2"):
        ops.tiled_matmul_out(a, b, grid([2], [5]))
    with pytest.raises(ValueError, match=r"out\[0\]\[1\] of shape \(2, 6\) cannot hold"):
        ops.tiled_matmul_out(a, b, grid([2], [5, 6]))
    with pytest.raises(tegula.LaunchError, match=r"out\[0\]\[0\] and out\[0\]\[1\] are the same memory"):
        ops.tiled_matmul_out(a, b, [list(itertools.repeat(small_integers(2, 5), 2))])


def test_outputs_may_interleave_but_not_share_an_element():
    a, whole = np.ones((4, 4), np.float32), np.zeros((4, 8), np.float32)
    for _ in range(3):
        ops.tiled_matmul_out([[a]], [[a, 2 * a]], [[whole[:, :4], whole[:, 4:]]])
    with pytest.raises(tegula.LaunchError, match="overlap"):
        ops.tiled_matmul_out([[a]], [[3 * a, 3 * a]], [[whole[:, :4], whole[:, 3:7]]])
    assert whole.tolist() == [[4] * 4 + [8] * 4] * 4
