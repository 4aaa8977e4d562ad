"""The micro-kernel for vector registers. A block of C, such as 6 rows by 2 vectors, stays in them for all of K.

At each step it loads a row of B's panel, and multiplies that by one word from each of A's rows. A few rows of A stay in
the first cache while all of B streams past them from the second.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.instructions import SIGN_BITS
from tegula.backends.cpu.dot.prefetching import Prefetcher, ceiling
from tegula.backends.cpu.dot.products import (
    DotArguments,
    NeededSides,
    PanelProduct,
    Tables,
    blocks,
    count_blocks,
    covering,
    even_spans,
    spans,
)
from tegula.backends.cpu.dot.sums import Sums, rows_in_registers
from tegula.backends.cpu.elements.memory import load_run
from tegula.backends.cpu.loops.sweeps import leading_lanes, rounded_up

_CHUNKS = (16, 32, 64)  # steps along K between prefetches
_MOST_LINES = 4  # that are prefetched at once. More would stall the loads behind them
_WAYS = 8
_MANY_COLUMNS = 256
_MINOR_SHARE = 8
_ROWS_AHEAD = 32


class _Block(NamedTuple):
    sums: Sums
    lines: Sequence[Term]  # of A
    panel: Term
    width: Term  # the columns that are needed, from its first on


@dataclass(frozen=True)
class BlockedProduct(PanelProduct):
    @property
    def lanes(self) -> int:
        return min(super().lanes, 1 << (self.n - 1).bit_length())

    @property
    def panel(self) -> int:
        vectors = ceiling(self.n, self.lanes)
        # A last panel of one vector would have too few sums to keep the multipliers busy.
        return self.lanes * (3 if vectors == 3 else min(self.machine.registers // 8, vectors))

    @property
    def rows(self) -> int:
        spare = 2 if self.instruction.name == "pmaddwd" else 1  # its products need a register before they are added
        return min(rows_in_registers(self.machine, self.panel // self.lanes, spare), self.m)

    @property
    def together(self) -> int:
        """Steps along K that are unrolled."""
        return math.gcd(self.words, self.machine.unroll)

    @property
    def crowds_the_cache(self) -> bool:
        # A set has eight ways on most processors without AVX-512, and B streams through it too.
        return self.machine.vector_bytes < 64 and (self.n >= _MANY_COLUMNS or self.rows >= _WAYS)

    def read_of_a(self, extent: NeededSides) -> Sequence[Term]:
        """No more words than are needed, so that even a tile at an edge is read in place."""
        return covering(extent.m, 1, self.m), self._read_of_k(extent)

    def read_of_b(self, extent: NeededSides) -> Sequence[Term]:
        return self._read_of_k(extent), covering(extent.n, self.lanes, self.n)

    def _read_of_k(self, extent: NeededSides) -> Term:
        return rounded_up(extent.k, self.instruction.depth) if self.instruction.depth > 1 else extent.k

    def describe(self) -> str:
        return f"{self.rows} rows by {self.panel} columns in registers"

    def write(self, code: Function, given: DotArguments) -> None:
        down = even_spans(self.m, self.rows)
        across = spans(self.n, self.panel)
        # A few rows that are left over get a plain loop, which takes less time to compile.
        main = [(start, stop, rows) for start, stop, rows in down if _MINOR_SHARE * (stop - start) > self.m]
        steps = count_blocks(main) * count_blocks(across) * self.words
        chunk = self._chunk(steps, sum(stream.rows * stream.row_lines for stream in given.ahead))
        prefetcher = Prefetcher(code, given.ahead, steps // chunk)
        for span in down:
            for top, rows in blocks([span], given.extent.m):
                lines = [self._line(given, top + row) for row in range(rows)]
                # Neither the processor nor the caller can tell where the rows of a table lead.
                later = self._line(given, top + _ROWS_AHEAD, is_inside=False) if isinstance(given.a, Tables) else None
                starts = self._starts_of_sums(lines, given.extent)
                for left, columns in blocks(across, given.extent.n):
                    panel = self.panel_from(given.b, left)
                    block = _Block(Sums(self, starts, columns), lines, panel, given.extent.n - left)
                    words = self.needed_words(given.extent, 1)
                    if span in main:
                        self._in_chunks(given, block, later, chunk, prefetcher)
                    else:
                        with self._unless_narrow(given, block, top.like(0), words):
                            self._plain(given, block, top.like(0), words, len(block.sums.starts))
                    self._finish(given, block.sums, top, left, span in main)

    def _finish(self, given: DotArguments, sums: Sums, top: Term, left: Term, is_main: bool) -> None:
        code = top.code
        corner = top * self.n + left
        sums.add(corner, given.addend, given.adds)
        if not given.outlet:
            sums.keep(corner, given.c)
            return
        outlet = given.outlet.moved(top, left)
        rows = (given.extent.m - top).at_most(len(sums.rows))
        columns = (given.extent.n - left).at_most(sums.columns)
        with code.scope() as done:
            if is_main:
                with code.when(outlet.is_open & rows.equals(len(sums.rows)) & columns.equals(sums.columns)):
                    sums.deliver(outlet)
                    code.leave(done)
            sums.keep(corner, given.c)
            with code.when(outlet.is_open):
                outlet.drain(given.c.at(corner, self.kind), rows, columns)

    def _line(self, given: DotArguments, row: Term, is_inside: bool = True) -> Term:
        """The last row that is needed stands in for those after it."""
        needed = given.extent.m
        return given.a.at(row if is_inside and needed.number else row.at_most(needed - 1))

    def _chunk(self, steps: int, lines: int) -> int:
        """Long ones have the least overhead, but gather the lines into bursts."""
        shortest, *longer = [chunk for chunk in _CHUNKS if self.words % chunk == 0] or [self.words]
        return max((chunk for chunk in longer if lines * chunk <= _MOST_LINES * steps), default=shortest)

    def _starts_of_sums(self, lines: Sequence[Term], extent: NeededSides) -> list[Term]:
        """Where B is packed with 128 added, each sum starts at minus 128 times the sum of A's row."""
        code = extent.k.code
        zero = code.constant(0, self.kind)
        if not self.instruction.unsigned_b:
            return [zero] * len(lines)
        offsets = code.constant(SIGN_BITS, "i32").spread(self.lanes)
        excesses = [Variable(zero.spread(self.lanes)) for _ in lines]
        needed = self.needed_words(extent, 1)
        with code.loop(0, rounded_up(needed, self.lanes), self.lanes) as word:
            inside = leading_lanes(needed - word, self.lanes)
            for line, excess in zip(lines, excesses, strict=True):
                words = load_run(line.at(word, "i32"), inside, zero, self.lanes)
                excess.set(self.instruction.multiply_add(excess.get(), words, offsets))
        return [-excess.get().sum() for excess in excesses]

    def _in_chunks(
        self, given: DotArguments, block: _Block, later: Term | None, chunk: int, prefetcher: Prefetcher
    ) -> None:
        code = block.panel.code
        words = self.needed_words(given.extent, 1)
        vectors = len(block.sums.starts)
        with code.loop(0, rounded_up(words, chunk), chunk) as start:
            prefetcher.step()
            stop = start + chunk if words.number else (start + chunk).at_most(words)
            with self._unless_narrow(given, block, start, stop):
                whole = stop if words.number else stop & -self.together
                with code.loop(start, whole, self.together) as first:
                    if later:
                        code.prefetch(given.a.words([later], first.hidden(), 0, self.instruction.word)[0])
                    for step in range(self.together):
                        self._add_products(given, block, first, step, vectors)
                if words.number is None and self.together > 1:
                    self._plain(given, block, whole, stop, vectors)

    @contextmanager
    def _unless_narrow(self, given: DotArguments, block: _Block, start: Term, stop: Term) -> Iterator[None]:
        """A block at the edge takes those steps here, with only the vectors that it needs."""
        code = start.code
        with code.scope() as done:
            for count in range(1, len(block.sums.starts)) if given.extent.n.number is None else ():
                with code.when(block.width <= count * self.lanes):
                    first = self._in_pairs(given, block, start, stop) if count == 1 else start
                    self._plain(given, block, first, stop, count)
                    code.leave(done)
            yield

    def _in_pairs(self, given: DotArguments, block: _Block, start: Term, stop: Term) -> Term:
        """For a single vector, whose few sums would each wait for their last product. It gives where it has stopped."""
        code = start.code
        odd = block._replace(sums=Sums(self, [code.constant(0, self.kind)] * len(block.lines), self.lanes))
        end = stop - (stop - start) % 2
        with code.loop(start, end, 2) as first:
            self._add_products(given, block, first, 0, 1)
            self._add_products(given, odd, first, 1, 1)
        for (total, *_), (other,) in zip(block.sums.rows, odd.sums.rows, strict=True):
            total.set(total.get() + other.get())
        return end

    def _plain(self, given: DotArguments, block: _Block, start: Term, stop: Term, vectors: int) -> None:
        with start.code.loop(start, stop) as word:
            self._add_products(given, block, word, 0, vectors)

    def _add_products(self, given: DotArguments, block: _Block, first: Term, step: int, vectors: int) -> None:
        word = self.instruction.word
        first = first.hidden()
        row = block.panel.at(first * self.panel, word).at(step * self.panel, word)
        b = [row.code.load(row.at(column, word), word, self.lanes) for column in block.sums.starts[:vectors]]
        block.sums.add_products(given.a.words(block.lines, first, step, word), b)
