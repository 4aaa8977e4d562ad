"""The two routines under a dot: the register-blocked product, and the transposition of a square of vectors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.code import BITS, Function, Module, Term, Variable
from tegula.backends.cpu.machine import CACHE_LINE, Machine

_CHUNK = 16  # steps along K between prefetches


class Rows(NamedTuple):
    first: Term
    stride: Term  # in elements


class Stream(NamedTuple):
    """Rows of global memory that will be read soon."""

    first: Term
    stride: Term  # in bytes
    rows: int
    row_bytes: int


@dataclass(frozen=True)
class Product:
    """C (m by n, dense) plus A (m by k, with any row stride) times B, which lies in panels of k rows of `panel`."""

    machine: Machine
    kind: str
    m: int
    n: int
    k: int
    packs: bool = True  # or else B too lies in rows of any stride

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

    def call(self, a: Rows, b: Rows, addend: Term, adds: Term, c: Term, ahead: Sequence[Stream]) -> None:
        """Sets c to the product, plus the addend if `adds`. The streams are prefetched meanwhile."""
        arguments = [*a, *b, addend, adds, c, *(term for stream in ahead for term in stream[:2])]
        name = f"product.{self.kind}.{self.m}x{self.n}x{self.k}{'.packed' * self.packs}"
        name += "".join(f".{stream.rows}x{stream.row_bytes}" for stream in ahead)
        if name not in c.code.module.functions:
            code = Function(c.code.module, name, [argument.kind for argument in arguments])
            given = zip(code.parameters[7::2], code.parameters[8::2], ahead, strict=True)
            self._define(code, [Stream(first, pitch, *stream[2:]) for first, pitch, stream in given])
        c.code.call(name, arguments)

    def _row_spans(self) -> list[tuple[int, int, int]]:
        """A block of very few rows would wait for B, so it shares with the block before it."""
        left = self.m % self.rows
        if 0 < left < self.rows / 2 and (left + self.rows) % 2 == 0:
            cut = self.m - left - self.rows
            return [*_spans(cut, self.rows), (cut, self.m, (left + self.rows) // 2)]
        return _spans(self.m, self.rows)

    def _define(self, code: Function, ahead: Sequence[Stream]) -> None:
        # A few rows of A stay in the first cache while all of B streams past them from the second.
        chunk = _CHUNK if self.k % _CHUNK == 0 else self.k
        blocks = sum((stop - start) // rows for start, stop, rows in self._row_spans()) * -(-self.n // self.panel)
        prefetcher = _Prefetcher(code, ahead, blocks * self.k // chunk)
        for first_row, last_row, rows in self._row_spans():
            with code.loop(first_row, last_row, rows) as row:
                for first_column, last_column, columns in _spans(self.n, self.panel):
                    with code.loop(first_column, last_column, columns) as column:
                        self._block(row, rows, column, columns, chunk, prefetcher)
        code.write("ret void")

    def _block(self, row: Term, rows: int, column: Term, columns: int, chunk: int, prefetcher: "_Prefetcher") -> None:
        code, kind, lanes, corner = row.code, self.kind, self.lanes, row * self.n + column
        a, stride, b, pitch, addend, adds, c = code.parameters[:7]
        addend, c = addend.at(corner, kind), c.at(corner, kind)
        b, pitch = (b.at(column * self.k, kind), pitch.like(self.panel)) if self.packs else (b.at(column, kind), pitch)
        starts, lines = range(0, columns, lanes), [a.at((row + i) * stride, kind) for i in range(rows)]
        # The addend comes in at the end, where the wait for it overlaps the next block's start.
        sums = {(i, j): Variable(code.constant(0, kind).spread(lanes)) for i in range(rows) for j in starts}
        with code.loop(0, self.k, chunk) as start:
            prefetcher.step()
            together = math.gcd(chunk, self.machine.unroll)
            with code.loop(start, start + chunk, together) as first:
                totals = {place: total.get() for place, total in sums.items()}
                for step in range(together):
                    b_row = b.at(first * pitch, kind).at(pitch * step, kind)
                    vectors = [code.load(b_row.at(j, kind), kind, lanes) for j in starts]
                    for i, line in enumerate(lines):
                        element = code.load(line.at(first, kind).at(step, kind), kind)
                        for j, vector in zip(starts, vectors, strict=True):
                            totals[i, j] = vector.fma(element, totals[i, j])
                for place, total in sums.items():
                    total.set(totals[place])
        with code.when(adds):
            for (i, j), total in sums.items():
                total.set(total.get() + code.load(addend.at(i * self.n + j, kind), kind, lanes))
        for (i, j), total in sums.items():
            pointer, inside = c.at(i * self.n + j, kind), [j + lane < columns for lane in range(lanes)]
            if not all(inside):
                total.set(code.vector(inside, "i1").select(total.get(), code.load(pointer, kind, lanes)))
            code.store(total.get(), pointer)


class _Prefetcher:
    """Spreads the cache lines of some streams evenly over a known number of steps."""

    def __init__(self, code: Function, streams: Sequence[Stream], steps: int) -> None:
        self.code, self.streams, self.steps, self.done = code, streams, steps, Variable(code.constant(0))

    def step(self) -> None:
        code, done = self.code, self.done.get()
        self.done.set(done + 1)
        for stream in self.streams:
            length = -(-stream.row_bytes // CACHE_LINE) + 1  # a row need not start on a line
            rows, lines = -(-stream.rows // self.steps), -(-length // max(self.steps // stream.rows, 1))
            visits = -(-length // lines)  # to each row
            with code.when(done < -(-stream.rows // rows) * visits), code.loop(0, rows) as row:
                offset = (done // visits * rows + row) * stream.stride + done % visits * lines * CACHE_LINE
                first = stream.first.at(offset)
                for line in range(min(lines, 32)):
                    code.prefetch(first.at(line * CACHE_LINE))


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
