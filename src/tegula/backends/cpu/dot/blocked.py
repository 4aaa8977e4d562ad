"""The micro-kernel for vector registers. A block of C, such as 6 rows by 2 vectors, stays in them for all of K.

At each step it loads a row of B's panel, and multiplies that by one word from each of A's rows. A few rows of A stay in
the first cache while all of B streams past them from the second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tegula.backends.cpu.code import Function, Term, Variable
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
from tegula.backends.cpu.loops.sweeps import rounded_up

_CHUNKS = (16, 32, 64)  # steps along K between prefetches
_MOST_LINES = 4  # that are prefetched at once. More would stall the loads behind them
_WAYS = 8
_MANY_COLUMNS = 256
_ROWS_AHEAD = 32
_SIGN_BITS = 0x80808080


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
    def stops_at_edge(self) -> bool:
        """Whether it reads no element of A that is not needed, so that even a tile at an edge is read in place."""
        return self.instruction.depth == 1

    @property
    def crowds_the_cache(self) -> bool:
        # A set has eight ways on most processors without AVX-512, and B streams through it too.
        return self.machine.vector_bytes < 64 and (self.n >= _MANY_COLUMNS or self.rows >= _WAYS)

    def read_of_a(self, extent: NeededSides) -> Sequence[Term]:
        return (covering(extent.m, 1, self.m), extent.k) if self.stops_at_edge else ()

    def read_of_b(self, extent: NeededSides) -> Sequence[Term]:
        return (extent.k, covering(extent.n, self.panel, self.n)) if self.stops_at_edge else ()

    def describe(self) -> str:
        return f"{self.rows} rows by {self.panel} columns in registers"

    def write(self, code: Function, given: DotArguments) -> None:
        down = even_spans(self.m, self.rows)
        across = spans(self.n, self.panel)
        steps = count_blocks(down) * count_blocks(across) * self.words
        chunk = self._chunk(steps, sum(stream.rows * stream.row_lines for stream in given.ahead))
        prefetcher = Prefetcher(code, given.ahead, steps // chunk)
        for top, rows in blocks(down, given.extent.m):
            numbers = [top + row for row in range(rows)]
            if given.extent.m.number is None:
                numbers = [number.at_most(given.extent.m - 1) for number in numbers]
            lines = [given.a.at(number) for number in numbers]
            # Neither the processor nor the caller can tell where the rows of a table lead.
            is_table = isinstance(given.a, Tables)
            later = given.a.at((top + _ROWS_AHEAD).at_most(given.extent.m - 1)) if is_table else None
            starts = [self._start_of_sums(line) for line in lines]
            for left, columns in blocks(across, given.extent.n):
                sums = Sums(self, starts, columns)
                self._multiply(sums, given, lines, later, self.panel_from(given.b, left), chunk, prefetcher)
                sums.store(top * self.n + left, given.addend, given.adds, given.c)

    def _chunk(self, steps: int, lines: int) -> int:
        """Long ones have the least overhead, but gather the lines into bursts."""
        shortest, *longer = [chunk for chunk in _CHUNKS if self.words % chunk == 0] or [self.words]
        return max((chunk for chunk in longer if lines * chunk <= _MOST_LINES * steps), default=shortest)

    def _start_of_sums(self, line: Term) -> Term:
        """Where B is packed with 128 added, each sum starts at minus 128 times the sum of A's row."""
        code = line.code
        if not self.instruction.unsigned_b:
            return code.constant(0, self.kind)
        lanes = math.gcd(self.words, self.lanes)
        offsets = code.constant(_SIGN_BITS, "i32").spread(self.lanes)
        excess = Variable(offsets.like(0).spread(self.lanes))
        with code.loop(0, self.words, lanes) as word:
            words = code.load(line.at(word, "i32"), "i32", lanes).spread(lanes)
            excess.set(self.instruction.multiply_add(excess.get(), words.padded(self.lanes), offsets))
        return -excess.get().sum()

    def _multiply(
        self, sums: Sums, given: DotArguments, lines: Sequence[Term], later: Term | None, panel: Term, chunk: int,
        prefetcher: Prefetcher,
    ) -> None:  # fmt: skip
        code = panel.code
        word = self.instruction.word
        depth = given.extent.k
        has_rest = self.stops_at_edge and depth.number is None and self.together > 1
        words = depth & -self.together if has_rest else self.needed_words(given.extent, self.together)

        def add_products(first: Term, step: int) -> None:
            row = panel.at(first * self.panel, word).at(step * self.panel, word)
            b = [code.load(row.at(column, word), word, self.lanes) for column in sums.starts]
            sums.add_products(given.a.words(lines, first, step, word), b)

        with code.loop(0, rounded_up(words, chunk), chunk) as start:
            prefetcher.step()
            stop = start + chunk
            with code.loop(start, stop if words.number else stop.at_most(words), self.together) as first:
                if later:
                    code.prefetch(given.a.words([later], first, 0, word)[0])
                for step in range(self.together):
                    add_products(first, step)
        if has_rest:
            with code.loop(words, depth) as first:
                add_products(first, 0)
