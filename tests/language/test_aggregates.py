"""Users' structures of tiles and constants."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, record

SCALE = 2


@tegula.aggregate
class Sum:
    total: tl.tensor
    WIDTH: tl.constexpr = 4

    @tegula.jit
    def plus(self, x):
        return tl.aggregate_replace(self, total=self.total + x)

    @tegula.jit
    def __getitem__(self, index):
        return self.total[index]

    @staticmethod
    @tegula.jit
    def zero():
        return Sum(tl.zeros([4], tl.int32))


@tegula.aggregate
class Counted(Sum):
    count: "tl.tensor"

    @tegula.constexpr_function
    def __init__(self, total, width):
        self.count = 0
        self.WIDTH = tl.constexpr(width * SCALE)
        self.total = total


@tegula.aggregate
class Shape:
    side: tl.constexpr


@tegula.jit
def accumulate(out, n):
    running = Sum.zero()
    counted = Counted(n, 3)
    for i in range(n):
        if i % 2:
            running = running.plus(tl.arange(0, running.WIDTH) * i)
            counted = tl.aggregate_replace(counted.plus(i), count=counted.count + 1)
    record(out, (running.total, running[2], counted.total, counted.count, tl.arange(0, counted.WIDTH)))


def test_an_aggregate_crosses_calls_loops_and_branches(backend):
    results = Record([np.arange(4) * 9, 18, 15, 3, np.arange(6)])
    accumulate[(1,)](results.out, 6)
    results.check()


def test_what_a_constructor_reads_is_watched(monkeypatch):
    for scale in (2, 2, 2, 1):
        monkeypatch.setitem(globals(), "SCALE", scale)
        results = Record([np.zeros(4), 0, 0, 0, np.arange(3 * scale)])
        accumulate[(1,)](results.out, 0)
        results.check()


@tegula.jit
def count_to(out, SHAPE: tl.constexpr):
    record(out, (tl.arange(0, SHAPE.side),))


def test_an_aggregate_of_constants_is_an_argument():
    for side in (3, 3, 3, 5):
        results = Record([np.arange(side)])
        count_to[(1,)](results.out, Shape(side))
        results.check()
    with pytest.raises(tegula.CompilationError, match="cannot be changed"):
        Shape(1).side = 2


def test_on_the_host_an_aggregates_constants_are_wrapped():
    @tegula.aggregate
    class Layout:
        strides: tl.tuple
        side: tl.constexpr = 4

    layout = tl.aggregate_replace(Layout((8, tl.constexpr(1))), side=5)
    assert layout.side.value == 5 and [stride.value for stride in layout.strides] == [8, 1]
