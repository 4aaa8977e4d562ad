"""Block pointers and tensor descriptors."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import TensorDescriptor
from tests.language.tiles import UNTOUCHED, Record, assert_equal, bf16, named, record, shuffled, surrounded


def window(array, starts, shape, padding=0):
    margin = 80
    padded = np.pad(array.astype(np.float64), margin, constant_values=padding)
    return padded[
        tuple(slice(start + margin, start + margin + side) for start, side in zip(starts, shape, strict=True))
    ]


@tegula.jit
def block_pointers(x, y, out, rows, columns, stride):
    block = tl.make_block_ptr(x, (rows, columns), (stride, 1), (0, 0), (8, 16), (1, 0))
    turned = tl.make_block_ptr(x, (columns, rows), (1, stride), (16, 3), (12, 5), (0, 1))
    corner = tl.advance(block, (rows - 3, columns - 5))
    total = tl.zeros((8, 16), tl.float32)
    moving = block
    for _ in range(0, columns, 16):
        total += tl.load(moving, boundary_check=(1,))
        moving = moving.advance((0, 16))
    record(out, (
        tl.load(block), tl.load(turned, boundary_check=(0, 1)), tl.load(corner, boundary_check=(0, 1)),
        tl.load(corner, boundary_check=(0, 1), padding_option="nan"), total,
        tl.load(tl.advance(block, (-2, -3)), boundary_check=(0, 1)),
        tl.load(tl.advance(block, (rows - 7, columns - 15)), boundary_check=(0,)),
    ))  # fmt: skip
    target = tl.make_block_ptr(y, (rows, columns), (stride, 1), (rows - 3, -4), (8, 16), (1, 0))
    tl.store(target, tl.load(block), boundary_check=(0, 1))


def test_block_pointers_check_only_the_axes_that_they_are_told_to(backend):
    wide = shuffled(13, 32, dtype=np.float32)
    x, y, stored = wide[:, :27], np.zeros((16, 32), np.float32), np.zeros((16, 32))
    expected = [x[:8, :16], window(x.T, (16, 3), (12, 5)), window(x, (10, 22), (8, 16))]
    expected += [window(x, (10, 22), (8, 16), np.nan), x[:8, :16] + window(x, (0, 16), (8, 16))]
    expected = Record([*expected, window(x, (-2, -3), (8, 16)), window(wide, (6, 12), (8, 16))], np.float32)
    stored[10:13, :12] = x[:3, 4:16]
    block_pointers[(1,)](wide, y, expected.out, 13, 27, 32)
    expected.check()
    assert_equal(y, stored)


@tegula.jit(do_not_specialize=["i", "j"])
def read_and_write(source, target, out, i, j):
    tile = source.load([i, j])
    record(out, (tile,))
    target.store([i, j], tile + 1)


def check_window(dtype, block, start, padding="zero", before=0, stride=None):
    x = surrounded((shuffled(21, 43) % 100).astype(dtype), 101, before, stride)
    y = surrounded(np.zeros_like(x), UNTOUCHED, before, stride)
    expected = Record([window(x, start, block, np.nan if padding == "nan" else 0)], dtype)
    stored = surrounded(np.zeros_like(x), UNTOUCHED, before, stride)
    inside = tuple(slice(max(first, 0), max(first + side, 0)) for first, side in zip(start, block, strict=True))
    stored[inside] = x[inside].astype(float) + 1
    source, target = TensorDescriptor.from_tensor(x, block, padding), TensorDescriptor.from_tensor(y, block)
    read_and_write[(1,)](source, target, expected.out, *start)
    expected.check()
    assert_equal(y.base, stored.base)


@pytest.mark.parametrize("start", [(0, 0), (16, 32), (-3, -16), (5, 3), (-20, 0), (21, 48)], ids=named)
@pytest.mark.parametrize("kind", [(np.float16, (16, 32), "zero"), (np.float32, (7, 12), "nan")], ids=named)
def test_a_descriptor_pads_loads_and_clips_stores_on_every_side(backend, kind, start):
    check_window(kind[0], kind[1], start, kind[2])


def test_a_descriptor_needs_no_alignment(backend):
    check_window(np.float16, (16, 32), (16, 32), before=1, stride=45)


@pytest.mark.parametrize("dtype", [np.int8, bf16, np.int32, np.float64], ids=named)
def test_descriptors_of_more_types(host_backend, dtype):
    check_window(dtype, (5, 33), (18, 11))


@tegula.jit
def ranks(x, out, a, b, c):
    row = tl.make_tensor_descriptor(x, [c], [1], [32])
    cube = tl.make_tensor_descriptor(x, [a, b, c], [b * c, c, 1], [2, 4, 16])
    five = tl.make_tensor_descriptor(x, [a, 2, b // 2, 2, c // 2], [b * c, b // 2 * c, c, c // 2, 1], [1, 2, 2, 1, 8])
    plane = tl.make_tensor_descriptor(x + tl.program_id(0) * b * c, [b, c], [c, 1], [4, 16])
    record(out + tl.program_id(0) * 320, (
        row.load([32]), cube.load([2, 4, 32]), five.load([1, 0, 2, 1, 16]), tl.load_tensor_descriptor(plane, [4, 0]),
        cube.load([tl.program_id(0), 0, 0]).reshape(8, 16)[:4],
    ))  # fmt: skip


def test_descriptors_of_each_rank_made_in_the_kernel(backend):
    x, expected = shuffled(3, 6, 40, dtype=np.float32), []
    five = np.zeros((1, 2, 2, 1, 8))
    five[0, :, 0, 0, :4] = x.reshape(3, 2, 3, 2, 20)[1, :, 2, 1, 16:]
    for plane in x:
        expected += [window(x[0, 0], (32,), (32,)), window(x, (2, 4, 32), (2, 4, 16)), five]
        expected += [window(plane, (4, 0), (4, 16)), plane[:4, :16]]
    expected = Record(expected, np.float32)
    ranks[(3,)](x, expected.out, *x.shape)
    expected.check()


@tegula.jit(do_not_specialize=["steps"])
def pipelined_copy(source, target, steps):
    for step in tl.range(steps, num_stages=3):
        target.store([step * source.block_shape[0], 0], source.load([step * source.block_shape[0], 0]))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 10])
@pytest.mark.parametrize("block", [(1, 32), (2, 16), (32, 64)], ids=named)
def test_pipelined_descriptor_loads_copy_exactly_even_in_tiles_of_64_bytes(backend, block, steps):
    x = (shuffled(10 * block[0], block[1]) % 2048).astype(np.float16)
    y, expected = np.zeros_like(x), np.where(np.arange(len(x))[:, None] < steps * block[0], x, 0)
    pipelined_copy[(1,)](TensorDescriptor.from_tensor(x, block), TensorDescriptor.from_tensor(y, block), steps)
    assert_equal(y, expected)


@tegula.jit
def round_trips(x, out, steps):
    whole = tl.make_tensor_descriptor(x, [16 * (steps + 1), 32], [32, 1], [16, 32])
    for step in tl.range(steps, num_stages=3):
        whole.store([16 * step + 16, 0], whole.load([16 * step, 0]) + 1)
    last = x + 512 * steps + tl.arange(0, 512)
    tl.store(last, tl.load(last) * 2)
    record(out, (whole.load([16 * steps, 0]),))


def test_descriptor_and_pointer_accesses_see_each_other(backend):
    x = np.zeros((5, 16, 32), np.float32)
    x[0] = shuffled(16, 32)
    expected = Record([(x[0] + 4) * 2], np.float32)
    round_trips[(1,)](x, expected.out, 4)
    expected.check()


@tegula.jit
def pick(descriptors, pointers, numbers, out):
    which = tl.program_id(0)
    tile = descriptors[which].load([0, 0]) + tl.load(pointers[which] + tl.arange(0, 16)) * numbers[which]
    record(out + which * 64, (tile,))


def test_tuples_are_indexed_at_run_time(backend):
    arrays, numbers = tuple(shuffled(rows, 16, dtype=np.float32) for rows in (4, 2, 7)), (2, 3, 5)
    expected = [window(x, (0, 0), (4, 16)) + x[0] * n for x, n in zip(arrays, numbers, strict=True)]
    expected = Record(expected, np.float32)
    pick[(3,)](tuple(TensorDescriptor.from_tensor(x, (4, 16)) for x in arrays), arrays, numbers, expected.out)
    expected.check()
