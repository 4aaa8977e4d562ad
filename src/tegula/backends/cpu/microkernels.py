"""The two routines under a dot: the register-blocked product, and the transposition of a square of vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.code import BITS, Function, Module, Term, Variable
from tegula.backends.cpu.machine import Machine

_LINE = 64
_CHUNK = 16  # steps along K between prefetches


class Stream(NamedTuple):
    """The shape of a tile in global memory that the next dot will read."""

    rows: int
    row_bytes: int

    @property
    def lines(self) -> int:
        """In a row, which need not start on a line."""
        return -(-self.row_bytes // _LINE) + 1


@dataclass(frozen=True)
class Product:
    """C (m by n, dense) plus A (m by k, with any row stride) times B, which lies in panels of k rows of `panel`."""

    machine: Machine
    kind: str
    m: int
    n: int
    k: int
    from_zero: bool = False
    streams: tuple[Stream, ...] = ()

    @property
    def size(self) -> int:
        return BITS[self.kind] // 8

    @property
    def lanes(self) -> int:
        return min(self.machine.vector_bytes // self.size, 1 << (self.n - 1).bit_length())

    @property
    def panel(self) -> int:
        return self.lanes * min(self.machine.registers // 8, -(-self.n // self.lanes))

    @property
    def rows(self) -> int:
        """As many as leave a register for each vector of B and one for an element of A."""
        vectors = self.panel // self.lanes
        return min((self.machine.registers - vectors - 1) // vectors, 8, self.m)

    @property
    def packed_bytes(self) -> int:
        return -(-self.n // self.panel) * self.panel * self.k * self.size

    def packed(self, row: Term, column: Term) -> Term:
        """Where an element of B lies."""
        return column // self.panel * (self.k * self.panel) + row * self.panel + column % self.panel

    def call(self, a: Term, stride: Term, b: Term, addend: Term, result: Term, ahead: Sequence[Term]) -> None:
        """`ahead` has a pointer and a row stride in bytes for each stream."""
        arguments = [a, stride, b, addend, result, *ahead]
        streams = "".join(f".{rows}x{row_bytes}" for rows, row_bytes in self.streams)
        name = f"product.{self.kind}.{self.m}x{self.n}x{self.k}{'.fresh' * self.from_zero}{streams}"
        if name not in a.code.module.functions:
            self._define(Function(a.code.module, name, [argument.kind for argument in arguments]))
        a.code.call(name, arguments)

    def _define(self, code: Function) -> None:
        # A few rows of A stay in the first cache while all of B streams past them from the second.
        chunks = Variable(code.constant(0))
        for first_row, last_row, rows in _spans(self.m, self.rows):
            with code.loop(first_row, last_row, rows) as row:
                for first_column, last_column, columns in _spans(self.n, self.panel):
                    with code.loop(first_column, last_column, columns) as column:
                        self._block(code, row, rows, column, columns, chunks)
        code.write("ret void")

    def _block(self, code: Function, row: Term, rows: int, column: Term, columns: int, chunks: Variable) -> None:
        (a, stride, b, addend, result), kind, lanes = code.parameters[:5], self.kind, self.lanes
        starts, corner = range(0, columns, lanes), row * self.n + column
        places = [(i, j) for i in range(rows) for j in starts]
        addend, result, b = addend.at(corner, kind), result.at(corner, kind), b.at(column * self.k, kind)
        zero = code.constant(0, kind).spread(lanes)
        sums = {
            (i, j): Variable(zero if self.from_zero else code.load(addend.at(i * self.n + j, kind), kind, lanes))
            for i, j in places
        }
        lines = [a.at((row + i) * stride, kind) for i in range(rows)]
        chunk = _CHUNK if self.streams and self.k % _CHUNK == 0 else self.k
        with code.loop(0, self.k, chunk) as start:
            self._prefetch(code, chunks, self.k // chunk)
            with code.loop(0, chunk) as offset:
                step = start + offset
                vectors = [code.load(b.at(step * self.panel, kind).at(j, kind), kind, lanes) for j in starts]
                for i, line in enumerate(lines):
                    element = code.load(line.at(step, kind), kind)
                    for j, vector in zip(starts, vectors, strict=True):
                        sums[i, j].set(vector.fma(element, sums[i, j].get()))
        for i, j in places:
            total, pointer = sums[i, j].get(), result.at(i * self.n + j, kind)
            if j + lanes > columns:
                inside = code.vector([j + lane < columns for lane in range(lanes)], "i1")
                total = inside.select(total, code.load(pointer, kind, lanes))
            code.store(total, pointer)

    def _prefetch(self, code: Function, chunks: Variable, per_block: int) -> None:
        """Spreads the next operands' cache lines evenly over the whole product, so that no load ever waits."""
        done, total = chunks.get(), -(-self.m // self.rows) * -(-self.n // self.panel) * per_block
        chunks.set(done + 1)
        for stream, base, stride in zip(self.streams, code.parameters[5::2], code.parameters[6::2], strict=True):
            visits = max(total // stream.rows, 1)  # to each row
            rows, lines = -(-stream.rows // total), -(-stream.lines // visits)
            visits = -(-stream.lines // lines)
            with code.when(done < -(-stream.rows // rows) * visits), code.loop(0, rows) as row:
                first = base.at((done // visits * rows + row) * stride + done % visits * (lines * _LINE))
                for line in range(min(lines, 32)):
                    code.prefetch(first.at(line * _LINE))


def _spans(total: int, size: int) -> list[tuple[int, int, int]]:
    """Whole blocks, then what is left over: each as (start, stop, size)."""
    whole = total - total % size
    return [span for span in ((0, whole, size), (whole, total, total - whole)) if span[0] < span[1]]


def transpose_square(source: Term, source_stride: Term, result: Term, stride: int, kind: str, lanes: int) -> None:
    """Strides count elements."""
    name = f"transpose.{kind}.{lanes}.{stride}"
    if name not in source.code.module.functions:
        _define_transpose(source.code.module, name, stride, kind, lanes)
    source.code.call(name, [source, source_stride, result])


def _define_transpose(module: Module, name: str, stride: int, kind: str, lanes: int) -> None:
    code = Function(module, name, ["ptr", "i64", "ptr"])
    source, source_stride, result = code.parameters
    rows = [code.load(source.at(source_stride * row, kind), kind, lanes) for row in range(lanes)]
    distance = lanes
    while distance := distance // 2:  # exchanges the off-diagonal quarters of ever smaller squares
        low = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
        high = [lane + distance for lane in low]
        for row in range(lanes):
            if not row & distance:
                upper, lower = rows[row], rows[row + distance]
                rows[row], rows[row + distance] = upper.shuffle(low, lower), upper.shuffle(high, lower)
    for row, vector in enumerate(rows):
        code.store(vector, result.at(row * stride, kind))
    code.write("ret void")
