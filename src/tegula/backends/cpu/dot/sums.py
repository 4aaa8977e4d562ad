"""A block of C in vector registers."""

from collections.abc import Sequence

from tegula.backends.cpu.code import Term, Variable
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

    def add_products(self, words: Sequence[Term], b: Sequence[Term]) -> None:
        """One step along K. `words` points at a word of A for each row."""
        instruction = self.product.instruction
        for row, pointer in zip(self.rows, words, strict=True):
            a = pointer.code.load(pointer, instruction.word)
            for total, vector in zip(row, b, strict=False):
                total.set(instruction.multiply_add(total.get(), a, vector))

    def store(self, corner: Term, addend: Term, adds: Term, c: Term) -> None:
        """The addend comes in only now, where the wait for it overlaps the next block's start."""
        code = corner.code
        kind = self.product.kind
        lanes = self.product.lanes
        vectors = [
            (total, number * self.product.n + column, column)
            for number, row in enumerate(self.rows)
            for total, column in zip(row, self.starts, strict=True)
        ]
        with code.when(adds):
            for total, offset, _ in vectors:
                total.set(total.get() + code.load(addend.at(corner, kind).at(offset, kind), kind, lanes))
        for total, offset, column in vectors:
            pointer = c.at(corner, kind).at(offset, kind)
            inside = [column + lane < self.columns for lane in range(lanes)]
            if not all(inside):
                total.set(code.vector(inside, "i1").select(total.get(), code.load(pointer, kind, lanes)))
            code.store(total.get(), pointer)
