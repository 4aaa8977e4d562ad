"""Indices and layouts are checked by evaluating the C++ that they print, which is Python too once `/` is `//`."""

import itertools
import math
import random

import numpy as np
import pytest

from tegula.backends.cuda.layout.indices import Index, IndexVariable
from tegula.backends.cuda.layout.layouts import Factor, Layout, blocked
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.ir.types import BF16, F32, I8


def evaluated(expression, **variables):
    return eval(str(expression).replace("/", "//"), variables)


def test_index_arithmetic_is_integer_arithmetic():
    chance, (x, y) = random.Random(0), np.indices((48, 7))
    for _ in range(600):
        pool = [(Index.of(IndexVariable("x", 48)), x), (Index.of(IndexVariable("y", 7)), y)]
        for _ in range(6):
            (index, value), (other, other_value) = chance.choices(pool, k=2)
            number = chance.choice([1, 2, 3, 4, 6, 8, 16])
            results = [
                (index + other, value + other_value),
                (index + number, value + number),
                (index * number, value * number),
            ]
            index, value = chance.choice([*results, *zip(divmod(index, number), divmod(value, number), strict=True)])
            assert (evaluated(index, x=x, y=y) == value).all()
            assert value.max() < index.limit
            pool.append((index, value))


def test_aligned_digits_stay_simple():
    thread, register = Index.of(IndexVariable("thread", 128)), Index.of(IndexVariable("i", 16, static=True))
    assert str((thread * 8 + register % 8) // 64) == "thread / 8"
    assert thread // 4 * 4 + thread % 4 == thread


@pytest.mark.parametrize("threads", [32, 128, 384])
@pytest.mark.parametrize("shape", [(1,), (96,), (1000,), (3, 5), (144, 192), (7, 1, 33), (2, 64, 2)])
def test_each_element_has_one_owner_and_is_found_there(shape, threads):
    layout = blocked(shape, threads, width=math.gcd(shape[-1], 4))
    thread, register = np.indices((threads, layout.registers))
    point = layout.any_point()
    place = [evaluated(index, thread=thread, register=register) + 0 * thread for index in point]
    owns = evaluated(layout.owner, thread=thread) == thread
    held = sorted(zip(*(axis[owns].tolist() for axis in place), strict=True))
    assert held == list(itertools.product(*map(range, layout.extents)))
    assert all(extent >= side for extent, side in zip(layout.extents, shape, strict=True))
    assert (evaluated(layout.locate(point)[0], register=register) == register).all()
    assert Layout.visiting(point, threads) == layout


def test_a_row_sum_is_local_where_its_tile_is():
    tile = Layout.build([[Factor(4, 32), Factor(2), Factor(8, 4)], [Factor(2), Factor(4, 1), Factor(2)]], 128)
    assert str(tile) == "(4 warps x 2 registers x 8 lanes) by (2 registers x 4 lanes x 2 registers)"
    sums, dealt, row = tile.with_axis(1), blocked((64,), 128), tile.any_point()[:1]
    register, owner = sums.locate(row)
    assert (str(register), owner) == ("register / 4", sums.owner)
    assert dealt.locate(row)[1] != dealt.owner


@pytest.mark.parametrize(("element", "columns", "width"), [(BF16, 128, 128), (F32, 48, 64), (I8, 96, 32)])
def test_a_shared_tile_lies_as_tma_puts_it(element, columns, width):
    tile, (row, column) = SharedTile(element, (24, columns), 1), np.indices((24, columns))
    point = (Index.of(IndexVariable("row", 24)), Index.of(IndexVariable("column", columns)))
    byte = column * element.size
    plain = byte // width * 24 * width + row * width + byte % width
    assert tile.width == width
    assert (evaluated(tile.offset(point), row=row, column=column) == plain ^ (plain >> 3 & (width - 16))).all()
