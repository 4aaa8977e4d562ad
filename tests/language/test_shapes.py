import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, named, positions, record, shuffled


@tegula.jit
def rearrange(source, out, M: tl.constexpr, N: tl.constexpr):
    x = tl.load(source + positions((M, N)))
    row, column = tl.load(source + tl.arange(0, N)), tl.load(source + tl.arange(0, M) * N)
    left, right = tl.split(tl.reshape(x, (M, N // 2, 2)))
    record(out, (
        x.T, x.T.T + x, tl.ravel(x), tl.ravel(x.T), tl.reshape(x, (N, M)) + x.T, x + row,
        column[:, None] * row[None, :],
        tl.broadcast_to(column[None, :], (3, M)), left, right - left, tl.join(x, -x), tl.interleave(right, left),
        tl.cat(row, row + 1, can_reorder=True), tl.flip(x, 0), tl.flip(x, 1), x[None, :, None, :],
    ))  # fmt: skip


def check_rearranging(shape, dtype, warps):
    x = (shuffled(*shape) % 61).astype(dtype) if dtype is np.int8 else shuffled(*shape, dtype=dtype)
    row, column, left, right = x[0], x[:, 0], x[:, ::2], x[:, 1::2]
    expected = [x.T, x + x, x.ravel(), x.T.ravel(), x.reshape(x.T.shape) + x.T, x + row, np.outer(column, row)]
    expected += [[column] * 3, left, right - left, np.stack([x, -x], -1), np.stack([right, left], -1).reshape(shape)]
    expected = Record([*expected, np.concatenate([row, row + 1]), x[::-1], x[:, ::-1], x], dtype)
    rearrange[(1,)](x, expected.out, *shape, num_warps=warps)
    expected.check()


@pytest.mark.parametrize(
    "case", [((32, 32), np.int32, 4), ((7, 6), np.int64, 1), ((24, 20), np.int8, 8), ((1, 2), np.float16, 2)], ids=named
)
def test_rearranging_a_matrix(backend, case):
    check_rearranging(*case)


@pytest.mark.parametrize(
    "case", [((3, 130), np.float32, 4), ((65, 2), np.int16, 4), ((16, 16), np.float64, 4)], ids=named
)
def test_rearranging_more_matrices(host_backend, case):
    check_rearranging(*case)


@tegula.jit
def permutations(source, out, SHAPE: tl.constexpr):
    x = tl.load(source + positions(SHAPE))
    record(out, (
        tl.permute(x, (0, 2, 1)), tl.permute(x, (1, 0, 2)), tl.permute(x, (1, 2, 0)), x.permute(2, 0, 1),
        tl.trans(x, 2, 1, 0), tl.reshape(x.permute(2, 0, 1), (SHAPE[2] * SHAPE[0], SHAPE[1])),
        (x > 20).permute(1, 2, 0),
        tl.permute(tl.join(tl.join(x, x + 1), tl.join(x + 2, x + 3)), (4, 1, 3, 0, 2)), tl.sum(x.permute(2, 1, 0), 1),
    ))  # fmt: skip


@pytest.mark.parametrize("shape", [(4, 8, 16), (3, 5, 7)], ids=named)
def test_every_order_of_three_axes(backend, shape):
    x = shuffled(*shape)
    expected = [x.transpose(order) for order in [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0), (2, 0, 1)]]
    joined = x[..., None, None] + np.array([[0, 2], [1, 3]])
    expected = Record([*expected, (x > 20).transpose(1, 2, 0), joined.transpose(4, 1, 3, 0, 2), x.T.sum(1)])
    permutations[(1,)](x, expected.out, shape)
    expected.check()


@tegula.jit
def slices(source, out, SHAPE: tl.constexpr):
    x, counting = tl.load(source + positions(SHAPE)), tl.arange(0, 8)
    pointers = (source + positions(SHAPE))[1:, ::3]
    record(out, (
        counting[4:], counting[3], x[2], x[:, -1], x[3, 4], x[1:4], x[:, : SHAPE[1] // 2], x[:, SHAPE[1] // 2 :],
        x[::2, 1::3], x[::-1, 5:0:-2], x.T[2:, 1], x + x[0][None, :] * x[4, 1], x[1:] - x[:-1], tl.load(pointers),
        tl.sum(x[:, 1:6], 1), (x > 9)[1:3, 2:],
    ))  # fmt: skip


@pytest.mark.parametrize("shape", [(16, 64), (5, 11)], ids=named)
def test_slices_and_constant_indices(backend, shape):
    x, half = shuffled(*shape), shape[1] // 2
    expected = [[4, 5, 6, 7], 3, x[2], x[:, -1], x[3, 4], x[1:4], x[:, :half], x[:, half:], x[::2, 1::3]]
    expected += [x[::-1, 5:0:-2], x.T[2:, 1], x + x[0] * x[4, 1], x[1:] - x[:-1], x[1:, ::3], x[:, 1:6].sum(1)]
    expected = Record([*expected, (x > 9)[1:3, 2:]])
    slices[(1,)](x, expected.out, shape)
    expected.check()


@tegula.jit
def gathers(source, indices, out, M: tl.constexpr, N: tl.constexpr):
    x = tl.load(source + positions((M, N)))
    down, across = tl.load(indices + positions((5, N))) % M, tl.load(indices + positions((M, 2 * N))) % N
    flat, wild = tl.ravel(x), tl.load(indices + tl.arange(0, 9)).to(tl.int64) * 7 - 300
    record(out, (
        tl.gather(x, down, 0), tl.gather(x, across, 1), x.T.gather(down.T, 1), tl.gather(flat, wild, 0),
        tl.gather(flat, M * N - 1 - tl.arange(0, M * N), 0), tl.gather(tl.arange(0, M)[:, None] + 0 * x, down, 0),
    ))  # fmt: skip


@pytest.mark.parametrize(("shape", "dtype"), [((16, 32), np.float16), ((7, 3), np.int64)], ids=named)
def test_gather_on_each_axis_clamps_its_indices(backend, shape, dtype):
    (m, n), x = shape, shuffled(*shape, dtype=dtype)
    indices = shuffled(2 * m * n + 99)
    down, across = indices[: 5 * n].reshape(5, n) % m, indices[: 2 * m * n].reshape(m, -1) % n
    expected = [np.take_along_axis(x, down, 0), np.take_along_axis(x, across, 1), np.take_along_axis(x, down, 0).T]
    expected = Record([*expected, x.take(indices[:9] * 7 - 300, mode="clip"), x.ravel()[::-1], down], dtype)
    gathers[(1,)](x, indices, expected.out, m, n)
    expected.check()


@tegula.jit
def coordinates(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    out += ((z * tl.num_programs(1) + y) * tl.num_programs(0) + x) * 4
    record(out, (x, y, z, tl.num_programs(2)))


@pytest.mark.parametrize("grid", [(1, 1, 1), (5, 1, 1), (2, 3, 4), (1, 7, 1), (3, 0, 2)], ids=named)
def test_every_program_runs_and_knows_its_place(backend, grid):
    expected = Record([[[x, y, z, grid[2]] for z, y, x in np.ndindex(grid[::-1])]])
    coordinates[grid](expected.out)
    expected.check()
