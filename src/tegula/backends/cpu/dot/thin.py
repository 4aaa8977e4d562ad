"""Micro-kernels for an A of a few rows. They take as long as reading B does, so they read it once, where it lies.

Both follow B's long runs, a few at a time, and prefetch the few that come next. B is widened in registers. At
an edge they take masked vectors, and so read nothing beyond it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.products import (
    DotArguments,
    NeededSides,
    Product,
    Rows,
    blocks,
    even_spans,
    spans,
)
from tegula.backends.cpu.dot.sums import Sums, rows_in_registers, sum_neighbours
from tegula.backends.cpu.elements.conversions import cast, kind_of
from tegula.backends.cpu.elements.memory import load_run
from tegula.backends.cpu.loops.sweeps import leading_lanes, rounded_up
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.ir.types import Scalar

_RUNS = 8  # that are read side by side. With a stride of a power of two, more would not fit one set of a cache
_SHORT_RUN = 256  # bytes
_LONG_RUN = 4096  # which the processor's own prefetcher follows better


@dataclass(frozen=True)
class ThinProduct(Product):
    stored: Scalar  # B's element

    @property
    def name(self) -> str:
        return f"{super().name}.{self.stored}"

    def read_of_b(self, extent: NeededSides) -> tuple[Term, Term]:
        return extent.k, extent.n

    def _load(self, pointer: Term, count: Term | None = None) -> Term:
        """With a count, the lanes from there on are zero."""
        code = pointer.code
        kind = kind_of(self.stored)
        if count is None:
            vector = code.load(pointer, kind, self.lanes)
        else:
            vector = load_run(pointer, leading_lanes(count, self.lanes), code.constant(0, kind), self.lanes)
        return cast(vector, self.stored, self.instruction.total)

    def _following(self, given: DotArguments, start: Term, total: Term) -> Rows | None:
        """B's runs from `start` on. After the last come the first of the next dot."""
        if not given.ahead or given.ahead[0].most_bytes >= _LONG_RUN:
            return None
        return Rows((start < total).select(given.b.at(start), given.ahead[0].first), given.b.stride)


@dataclass(frozen=True)
class RowProduct(ThinProduct):
    """For a B that lies by rows. Each slab of a few rows adds its part to all of C, which stays in the cache."""

    @property
    def vectors(self) -> int:
        """In a block."""
        most = 4 if rows_in_registers(self.machine, 4) >= self.m else self.machine.registers // 8
        return min(most, self.n // self.lanes)

    @property
    def rows(self) -> int:
        return min(rows_in_registers(self.machine, self.vectors), self.m)

    @property
    def slab(self) -> int:
        return self.k if self.n * self.stored.size <= _SHORT_RUN else min(_RUNS, self.k)

    def describe(self) -> str:
        return f"{self.rows} rows by {self.vectors * self.lanes} columns in registers, {self.slab} rows of B at a time"

    def write(self, code: Function, given: DotArguments) -> None:
        _, n, k = given.extent
        # It always takes one slab, to bring the addend to C.
        for start, depth in blocks(spans(self.k, self.slab), k if k.number else k.at_least(1)):
            following = self._following(given, start + depth, k)
            addend = (start > 0).select(given.c, given.addend)
            adds = given.adds | (start > 0)
            for left, columns in blocks(spans(self.n, self.vectors * self.lanes), n):
                offset = left * self.stored.size
                if following:
                    with code.loop(0, depth) as run:
                        for line in range(0, columns * self.stored.size, CACHE_LINE):
                            code.prefetch(following.at(run, offset).at(line))
                for top, rows in blocks(even_spans(self.m, self.rows), given.extent.m):
                    sums = Sums(self, [code.constant(0, self.kind)] * rows, columns)
                    lines = [given.rows_of_a.at(top + row).at(start, self.kind) for row in range(rows)]
                    b = Rows(given.b.at(start, offset), given.b.stride)
                    whole = partial(self._multiply, sums, lines, b, depth)
                    if k.number and n.number:
                        whole()
                    else:
                        at_edge = partial(self._multiply_at_edge, sums, lines, b, (k - start).at_most(depth), n - left)
                        code.branch((start + depth <= k) & (left + columns <= n), whole, at_edge)
                    sums.store(top * self.n + left, addend, adds, given.c)

    def _multiply_at_edge(self, sums: Sums, lines: Sequence[Term], b: Rows, depth: Term, width: Term) -> None:
        with depth.code.loop(0, depth) as step:
            vectors = [self._load(b.at(step, column * self.stored.size), width - column) for column in sums.starts]
            sums.add_products([line.at(step, self.kind) for line in lines], vectors)

    def _multiply(self, sums: Sums, lines: Sequence[Term], b: Rows, depth: int) -> None:
        together = math.gcd(depth, self.machine.unroll)
        with b.first.code.loop(0, depth, together) as first:
            for step in range(together):
                run = b.at(first).at(b.stride * step)
                vectors = [self._load(run.at(column * self.stored.size)) for column in sums.starts]
                sums.add_products([line.at(first, self.kind).at(step, self.kind) for line in lines], vectors)


@dataclass(frozen=True)
class ColumnProduct(ThinProduct):
    """For a B that lies by columns. Vectors run along K, so each element of C has a vector of partial sums."""

    @property
    def rows(self) -> int:
        return min(self.m, 4)

    @property
    def columns(self) -> int:
        fitting = (self.machine.registers - 2) // (self.rows + 1)
        return math.gcd(self.n, self.lanes, 1 << (fitting.bit_length() - 1), _RUNS)

    @property
    def step(self) -> int:
        """Along K. It is a cache line of B, if that divides K."""
        return math.gcd(self.k, max(CACHE_LINE // self.stored.size, self.lanes))

    def describe(self) -> str:
        return f"{self.rows} rows by {self.columns} columns in registers, with vectors along K"

    def write(self, code: Function, given: DotArguments) -> None:
        n = given.extent.n
        with code.loop(0, rounded_up(n, self.columns), self.columns) as left:
            following = self._following(given, left + self.columns, n)
            for top, rows in blocks(spans(self.m, self.rows), given.extent.m):
                for i, partials in enumerate(self._partial_sums(given, top, rows, left, following)):
                    self._store(given, (top + i) * self.n + left, sum_neighbours(partials, self.lanes)[0])

    def _partial_sums(
        self, given: DotArguments, top: Term, rows: int, left: Term, following: Rows | None
    ) -> list[list[Term]]:
        code = top.code
        size = self.stored.size
        zeros = code.constant(0, self.kind).spread(self.lanes)
        sums = [[Variable(zeros) for _ in range(self.columns)] for _ in range(rows)]
        _, n, k = given.extent
        # The last column that is needed stands in for those after it.
        runs = [given.b.at(left + j if n.number else (left + j).at_most(n - 1)) for j in range(self.columns)]

        def add_products(first: Term, within: int, count: Term | None = None) -> None:
            b = [self._load(run.at(first * size).at(within * size), count) for run in runs]
            for i, row in enumerate(sums):
                pointer = given.rows_of_a.at(top + i).at(first, self.kind).at(within, self.kind)
                a = code.load(pointer, self.kind, self.lanes)
                for total, vector in zip(row, b, strict=True):
                    total.set(vector.fma(a, total.get()))

        whole = k if k.number else k & -self.step
        with code.loop(0, whole, self.step) as first:
            for within in range(0, self.step, self.lanes):
                add_products(first, within)
            if following:
                for j in range(self.columns):
                    code.prefetch(following.at(j, first * size))
        if not k.number:
            with code.loop(whole, rounded_up(k, self.lanes), self.lanes) as first:
                add_products(first, 0, k - first)
        return [[total.get() for total in row] for row in sums]

    def _store(self, given: DotArguments, place: Term, products: Term) -> None:
        code = place.code

        def added() -> Term:
            return products + code.load(given.addend.at(place, self.kind), self.kind, self.columns)

        code.store(code.choose(given.adds, added, lambda: products, products), given.c.at(place, self.kind))
