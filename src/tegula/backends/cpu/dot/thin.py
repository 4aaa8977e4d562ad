"""Micro-kernels for an A of a few rows. They take as long as reading B does, so they read it once, where it lies.

Both follow B's long runs, a few at a time, and prefetch the few that come next. B is widened in registers.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.products import (
    DotArguments,
    NeededSides,
    Product,
    Rows,
    blocks,
    covering,
    even_spans,
    spans,
)
from tegula.backends.cpu.dot.sums import Sums, rows_in_registers
from tegula.backends.cpu.elements.conversions import cast, kind_of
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

    @property
    @abstractmethod
    def block(self) -> tuple[int, int]:
        """The rows and columns of B that it reads at a time."""

    def read_of_b(self, extent: NeededSides) -> tuple[Term, Term]:
        """It always takes one step along K, to bring the addend to C."""
        rows, columns = self.block
        return _covering(extent.k, rows, self.k), _covering(extent.n, columns, self.n)

    def _load(self, pointer: Term) -> Term:
        return cast(pointer.code.load(pointer, kind_of(self.stored), self.lanes), self.stored, self.instruction.total)

    def _following(self, given: DotArguments, start: Term, total: Term) -> Rows | None:
        """B's runs from `start` on. After the last come the first of the next dot."""
        if not given.ahead or given.ahead[0].row_bytes >= _LONG_RUN:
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

    @property
    def block(self) -> tuple[int, int]:
        return self.slab, self.vectors * self.lanes

    def describe(self) -> str:
        return f"{self.rows} rows by {self.vectors * self.lanes} columns in registers, {self.slab} rows of B at a time"

    def write(self, code: Function, given: DotArguments) -> None:
        k, n = self.read_of_b(given.extent)
        for start, depth in blocks(spans(self.k, self.slab), k):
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
                    lines = [given.a.at(top + row).at(start, self.kind) for row in range(rows)]
                    self._multiply(sums, lines, Rows(given.b.at(start, offset), given.b.stride), depth)
                    sums.store(top * self.n + left, addend, adds, given.c)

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

    @property
    def block(self) -> tuple[int, int]:
        return self.step, self.columns

    def describe(self) -> str:
        return f"{self.rows} rows by {self.columns} columns in registers, with vectors along K"

    def write(self, code: Function, given: DotArguments) -> None:
        _, n = self.read_of_b(given.extent)
        with code.loop(0, n, self.columns) as left:
            following = self._following(given, left + self.columns, n)
            for top, rows in blocks(spans(self.m, self.rows), given.extent.m):
                for i, partials in enumerate(self._partial_sums(given, top, rows, left, following)):
                    self._store(given, (top + i) * self.n + left, _sum_each(partials))

    def _partial_sums(
        self, given: DotArguments, top: Term, rows: int, left: Term, following: Rows | None
    ) -> list[list[Term]]:
        code = top.code
        size = self.stored.size
        zeros = code.constant(0, self.kind).spread(self.lanes)
        sums = [[Variable(zeros) for _ in range(self.columns)] for _ in range(rows)]
        k, _ = self.read_of_b(given.extent)
        with code.loop(0, k, self.step) as first:
            for within in range(0, self.step, self.lanes):
                b = [self._load(given.b.at(left + j, first * size).at(within * size)) for j in range(self.columns)]
                for i, row in enumerate(sums):
                    pointer = given.a.at(top + i).at(first, self.kind).at(within, self.kind)
                    a = code.load(pointer, self.kind, self.lanes)
                    for total, vector in zip(row, b, strict=True):
                        total.set(vector.fma(a, total.get()))
            if following:
                for j in range(self.columns):
                    code.prefetch(following.at(j, first * size))
        return [[total.get() for total in row] for row in sums]

    def _store(self, given: DotArguments, place: Term, products: Term) -> None:
        code = place.code

        def added() -> Term:
            return products + code.load(given.addend.at(place, self.kind), self.kind, self.columns)

        code.store(code.choose(given.adds, added, lambda: products, products), given.c.at(place, self.kind))


def _covering(needed: Term, step: int, side: int) -> Term:
    return needed if needed.number is not None else covering(needed.at_least(1), step, side)


def _sum_each(vectors: list[Term]) -> Term:
    """A vector whose lane i is the sum of vector i. Each step adds neighbouring lanes, of two vectors at once."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_add_neighbours(first, 2 * first.lanes, second) for first, second in pairs]
    (sums,) = vectors
    while sums.lanes > count:
        sums = _add_neighbours(sums, sums.lanes)
    return sums


def _add_neighbours(first: Term, lanes: int, second: Term | None = None) -> Term:
    return first.shuffle(range(0, lanes, 2), second) + first.shuffle(range(1, lanes, 2), second)
