"""`map_elementwise`."""

import numpy as np

import tegula
import tegula.language as tl
from tests.language.tiles import Record, positions, record, shuffled


@tegula.jit
def collatz(x, table, limit):
    """Branches, both kinds of loop, and a load that only some elements may make."""
    if x == 0:
        return -1, -1
    tl.device_assert(x != 0)
    extra = tl.load(table + x) if x < 4 else 0
    for i in range(x % 5):
        extra += i
    steps = 0
    while x != 1 and steps < limit:
        x = x // 2 if x % 2 == 0 else 3 * x + 1
        steps += 1
    return steps, extra


@tegula.jit
def swap_and_add(a, b, c, d):
    return b, a, a + c, b + d


@tegula.jit
def mapped(x, table, out):
    tile = tl.load(x + positions((6, 8)))
    steps, extra = tl.map_elementwise(collatz, tile, table, 20)
    record(out, (steps, extra, *tl.map_elementwise(swap_and_add, tile, tl.arange(0, 8), pack=2)))


def steps_of(x):
    return 0 if x == 1 else 1 + steps_of(x // 2 if x % 2 == 0 else 3 * x + 1)


def test_each_element_takes_its_own_path(backend):
    x, table = shuffled(6, 8), np.array([50, 60, 70, 80], np.int32)
    steps = np.vectorize(lambda each: min(steps_of(each), 20) if each else -1)(x)
    extra = np.vectorize(lambda each: sum(range(each % 5)) + (table[each] if each < 4 else 0) if each else -1)(x)
    results = Record([steps, extra, x.reshape(-1, 2)[:, ::-1].reshape(6, 8), x + np.arange(8)])
    mapped[(1,)](x, table, results.out, debug=True)
    results.check()
