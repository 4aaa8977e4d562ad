"""How tensor cores spread their operands over threads. `wgmma` and `mma.sync` agree on it.

A warp holds 16 rows. Lane l has rows l / 4 and l / 4 + 8, and the (l % 4)-th part of each group of columns: two of
every 8 in the accumulator, and 4 bytes of every 16 in A. B is like A with N for the rows, 8 at a time.

In float64, a lane has two of every 8 along K. The hardware's are 4 apart, but any order will do that A and B share, so
ours are neighbours.
"""

import math
from dataclasses import dataclass

from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.backends.cuda.layout.views import beneath
from tegula.ir.nodes import Op, Value
from tegula.ir.types import F64, Element, Shape

STEP_BYTES = 32  # of K in one instruction
WIDEST = 256  # columns of one wgmma
# Elements of one tile in one thread, up to which ptxas is left to spill what it must. It takes minutes over more.
MOST_BESIDE_PRODUCTS = 1024
_EIGHT_IN_TURN = (Factor(8, 4),)
# A quarter of a warp reads 64 bytes from each of two rows. In a swizzled tile, rows 4 apart use different banks for it.
_EIGHT_BY_HALVES = (Factor(2, 4), Factor(4, 8))


def step_depth(element: Element) -> int:
    """How much of K one instruction takes."""
    return 8 if element == F64 else STEP_BYTES // element.size


@dataclass(frozen=True)
class Fragments:
    """The factors of a product's batch, rows and columns, from which its three layouts follow."""

    batch: tuple[tuple[Factor, ...], ...]
    rows: tuple[Factor, ...]
    columns: tuple[Factor, ...]
    threads: int
    neighbours: int  # along K that a lane holds of an operand, or 0 without tensor cores
    b_lanes: tuple[Factor, ...] = _EIGHT_IN_TURN  # over 8 columns of B

    @property
    def accumulator(self) -> Layout:
        return Layout.build((*self.batch, self.rows, self.columns), self.threads)

    def a(self, depth: int) -> Layout:
        return Layout.build((*self.batch, self.rows, self._depth(depth)), self.threads)

    def b(self, depth: int) -> Layout:
        columns = (*self.columns[:-2], *self.b_lanes) if self.neighbours else self.columns
        return Layout.build((*self.batch, self._depth(depth), columns), self.threads)

    def _depth(self, depth: int) -> tuple[Factor, ...]:
        if not self.neighbours:
            return (Factor(depth),)
        return Factor(depth // (4 * self.neighbours)), Factor(4, 1), Factor(self.neighbours)


def fragments_of(product: Op, threads: int) -> Fragments:
    *batches, m, n = product.result.shape
    if product["instruction"] == "fma":
        has_column_runs = _is_contiguous(product.operands[0], -2) is True
        has_row_runs = _is_contiguous(product.operands[1], -1) is not False
        return _outer_products(tuple(batches), m, n, threads, (has_column_runs, has_row_runs))
    down, across = product["warps"]
    rows = [Factor(-(-m // (16 * down))), Factor(down, WARP), Factor(2), Factor(8, 4)]
    if product["interleaved"]:
        # With A in registers, which row a fragment row stands for is free. In this order, lanes that gather A from a
        # swizzled tile whose rows are contiguous read 8 bytes each, with no bank conflict.
        rows[1:] = [Factor(down // 2, 2 * WARP), Factor(2, 8), Factor(2, WARP), Factor(2, 16), Factor(2, 4), Factor(2)]
    columns = (Factor(across, down * WARP), Factor(-(-n // (8 * across))), Factor(4, 1), Factor(2))
    batch = _batch(tuple(batches), threads, down * across * WARP)
    a, b = product.operands[:2]
    if a.element != F64:
        return Fragments(batch, tuple(rows), columns, threads, 4 // a.element.size)
    # Which row or column a fragment's stands for is free too, and matters where K is contiguous.
    if _is_contiguous(a, -1) is not False:
        rows[-1:] = _EIGHT_BY_HALVES
    if _is_contiguous(b, -2):
        return Fragments(batch, tuple(rows), (*columns[:2], Factor(2), Factor(4, 1)), threads, 2, _EIGHT_BY_HALVES)
    return Fragments(batch, tuple(rows), columns, threads, 2)


def _batch(batches: Shape, threads: int, used: int) -> tuple[tuple[Factor, ...], ...]:
    spreads = (math.gcd(side, threads // used) for side in batches)
    return tuple((Factor(side // spread), Factor(spread, used)) for side, spread in zip(batches, spreads, strict=True))


def _is_contiguous(operand: Value, axis: int) -> bool | None:
    """Whether the operand lies along that axis in a ring. None if it is in no ring."""
    tile, axes = beneath(operand)
    wait = tile.made_by("wait")
    return wait["axes"][wait.results.index(tile)] == axes[axis] if wait else None


def _outer_products(batches: Shape, m: int, n: int, threads: int, runs: tuple[bool, bool]) -> Fragments:
    """Gives each thread as square a part as it can, since it loads the part's two edges for every step of K.

    `runs` says which edges are contiguous, and so come four elements at a time. On any other, neighbouring lanes take
    neighbouring rows of the shared tile, which lie in different banks.
    """
    down = across = 1
    while down * across < threads & -threads and (down < m or across < n):
        if m / down > n / across:
            down *= 2
        else:
            across *= 2
    height = math.gcd(4 if runs[0] else 1, -(-m // down))
    run = math.gcd(4 if runs[1] else 1, -(-n // across))
    rows = (Factor(-(-m // (down * height))), Factor(down, across), Factor(height))
    columns = (Factor(-(-n // (across * run))), Factor(across, 1), Factor(run))
    return Fragments(_batch(batches, threads, down * across), rows, columns, threads, 0)
