import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula import ops
from tegula.driver.cpu.device import cpu_device
from tegula.ir.types import BF16, F32, F64, I8
from tegula.library.costs import shares
from tegula.library.costs.problems import Problem, Storage
from tegula.runtime.arithmetic import cdiv
from tests.library.arrays import exact, small_integers
from tests.library.costs.test_configurations import random_shapes


def ranked(m, n, k, threads, element=F32, slices=None, **more):
    return shares.ranked(
        Problem([m], [n], k, 1, element, F32, **more), SimpleNamespace(target="cpu", processors=threads), slices
    )


@pytest.mark.parametrize("threads", [2, 6, 8])
@pytest.mark.parametrize("sides", [(128, 640, 896), (1688, 96, 456), (3480, 136, 72), (74, 128, 91008), (7, 6080, 960)])
def test_no_thread_gets_much_more_than_its_part(sides, threads):
    share = ranked(*sides, threads)[0].keywords["share"]
    programs = math.prod(map(cdiv, sides, share))
    longest = cdiv(programs, threads) * math.prod(map(min, sides, share))
    assert longest <= 1.15 * math.prod(sides) / threads


@pytest.mark.parametrize("element", [I8, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("along_k", [False, True])
def test_every_share_fits_its_tile_and_no_slice_is_empty(element, along_k):
    for m, n, k in [(0, 5, 7), (5, 0, 7), (5, 7, 0), (2**31, 2**31, 2**31), *random_shapes(40)]:
        for wanted in None, 3:
            for keywords, slices in ranked(m, n, k, 8, element, wanted, b=Storage(along_k)):
                rows, columns, depth = keywords["share"]
                assert min(rows, m) <= keywords["BLOCK_M"] and min(columns, n) <= keywords["BLOCK_N"]
                assert (slices - 1) * depth < max(k, 1) <= slices * depth
                assert slices <= (wanted or slices)


@pytest.mark.parametrize("threads", [3, 8])
def test_the_shares_make_up_the_product(threads):
    chance = random.Random(threads)
    cpu_device().processors = threads
    try:
        for split_k in None, None, 5:
            m, n, k = (chance.randrange(130, 700) for _ in range(3))
            a, b, bias = (small_integers(*shape, dtype=np.float32) for shape in ((m, k), (k, n), (n,)))
            assert_array_equal(ops.matmul(a, b, bias=bias, split_k=split_k), exact(a, b) + bias)
    finally:
        cpu_device().processors = None
