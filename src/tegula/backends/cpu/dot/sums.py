"""A block of C in vector registers."""

import copy
from collections.abc import Iterator, Sequence

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.outlets import Outlet
from tegula.backends.cpu.dot.products import Product
from tegula.backends.cpu.machine import Machine

_MOST_ROWS = 8  # each takes a general register for its address


def rows_in_registers(machine: Machine, vectors: int, spare: int = 1) -> int:
    """As many as leave a register for each vector of B, and some to spare, as for a word of A."""
    return min((machine.registers - vectors - spare) // vectors, _MOST_ROWS)


class Sums:
    def __init__(self, product: Product, initial: Sequence[Term], columns: int) -> None:
        """`initial` has a number for each row."""
        self.product = product
        self.columns = columns
        self.starts = range(0, columns, product.lanes)  # each vector's first column
        self.rows = [[Variable(number.spread(product.lanes)) for _ in self.starts] for number in initial]

    def kept_in(self, rows: list[list[Variable]]) -> "Sums":
        """The same block, in other registers."""
        other = copy.copy(self)
        other.rows = rows
        return other

    def add_products(self, words: Sequence[Term], b: Sequence[Term]) -> None:
        """One step along K. `words` points at a word of A for each row. `b` may lack the last vectors."""
        instruction = self.product.instruction
        for row, pointer in zip(self.rows, words, strict=True):
            a = pointer.code.load(pointer, instruction.word)
            for total, vector in zip(row, b, strict=False):
                total.set(instruction.multiply_add(total.get(), a, vector))

    def store(self, corner: Term, addend: Term, adds: Term, c: Term) -> None:
        self.add(corner, addend, adds)
        self.keep(corner, c)

    def add(self, corner: Term, addend: Term, adds: Term) -> None:
        """The addend comes in only at the end, where the wait for it overlaps the next block's start."""
        code = corner.code
        with code.when(adds):
            for total, row, column in self._vectors():
                pointer = self._place(addend, corner, row, column)
                total.set(total.get() + code.load(pointer, self.product.kind, self.product.lanes))

    def keep(self, corner: Term, c: Term) -> None:
        code = corner.code
        for total, row, column in self._vectors():
            pointer = self._place(c, corner, row, column)
            vector = total.get()
            if (inside := self._inside(code, column)).number != 1:
                vector = inside.select(vector, code.load(pointer, vector.kind, vector.lanes))
            code.store(vector, pointer)

    def deliver(self, outlet: Outlet) -> None:
        code = outlet.first.code
        for number, totals in enumerate(self.rows):
            row = outlet.row(code.constant(number))
            for total, column in zip(totals, self.starts, strict=True):
                row.put(total.get(), code.constant(column), self._inside(code, column))

    def _vectors(self) -> Iterator[tuple[Variable, int, int]]:
        """Each with its row and its first column."""
        for row, totals in enumerate(self.rows):
            for total, column in zip(totals, self.starts, strict=True):
                yield total, row, column

    def _place(self, matrix: Term, corner: Term, row: int, column: int) -> Term:
        return matrix.at(corner, self.product.kind).at(row * self.product.n + column, self.product.kind)

    def _inside(self, code: Function, column: int) -> Term:
        inside = [column + lane < self.columns for lane in range(self.product.lanes)]
        return code.constant(1, "i1") if all(inside) else code.vector(inside, "i1")


def sum_neighbours(vectors: Sequence[Term], count: int) -> list[Term]:
    """Adds up each run of so many lanes. The sums keep their order, in as few vectors as the halving allows."""
    vectors = list(vectors)
    while count > 1:
        if len(vectors) % 2:
            vectors = [_add_pairs(vector, vector.lanes) for vector in vectors]
        else:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [_add_pairs(first, 2 * first.lanes, second) for first, second in pairs]
        count //= 2
    return vectors


def _add_pairs(first: Term, lanes: int, second: Term | None = None) -> Term:
    return first.shuffle(range(0, lanes, 2), second) + first.shuffle(range(1, lanes, 2), second)
