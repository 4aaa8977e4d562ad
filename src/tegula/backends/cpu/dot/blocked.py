"""The micro-kernel for vector registers. A block of C, such as 6 rows by 2 vectors, stays in them for all of K.

At each step it loads a row of B's panel, and multiplies that by one word from each of A's rows. A few rows of A stay in
the first cache while all of B streams past them from the second.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.prefetching import Prefetcher, ceiling, steps_over
from tegula.backends.cpu.dot.products import (
    DotArguments,
    NeededSides,
    PanelProduct,
    Rows,
    Span,
    Tables,
    blocks,
    count_blocks,
    covering,
    even_spans,
    spans,
)
from tegula.backends.cpu.dot.sums import Sums, rows_in_registers
from tegula.backends.cpu.elements.memory import load_run
from tegula.backends.cpu.loops.sweeps import leading_lanes, power_of_two_holding, rounded_up
from tegula.backends.cpu.machine import CACHE_LINE

_CHUNKS = (16, 32, 64)  # steps along K between prefetches
_MOST_LINES = 4  # that are prefetched at once. More would stall the loads behind them
_WAYS = 8
_MANY_COLUMNS = 256
_MINOR_SHARE = 8
_ROWS_AHEAD = 32
_SIGN_BITS = 0x80808080


class Block(NamedTuple):
    sums: Sums
    lines: Sequence[Term]  # of A
    panel: Term
    width: Term  # the columns that are needed, from its first on


class Stretch(NamedTuple):
    """Of steps along K. It starts at a multiple of 16."""

    start: Term
    stop: Term
    together: int  # how many of them are unrolled


@dataclass(frozen=True)
class BlockedProduct(PanelProduct):
    @property
    def lanes(self) -> int:
        return min(super().lanes, power_of_two_holding(self.n))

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
        """Steps along K that are unrolled. With 32 registers, one step has enough work to hide the loop's own."""
        return math.gcd(self.words, self.machine.unroll) if self.machine.registers < 32 else 1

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

    def rearrange(self, b: Rows, extent: NeededSides) -> None:
        code = b.first.code
        for pointer in self.packed_vectors(b, extent) if self.instruction.unsigned_b else ():
            code.store(code.load(pointer, "i32", self.lanes) ^ _SIGN_BITS, pointer)  # which adds 128

    def write(self, code: Function, given: DotArguments) -> None:
        down = self._down()
        across = spans(self.n, self.panel)
        # A few rows that are left over get a plain loop, which takes less time to compile.
        main = [(start, stop, rows) for start, stop, rows in down if _MINOR_SHARE * (stop - start) > self.m]
        steps = count_blocks(main) * count_blocks(across) * self.words
        chunk = self._chunk(steps, sum(stream.most_lines for stream in given.ahead))
        words = self.needed_words(given.extent, 1)
        main_blocks = (given.extent.m.at_most(main[-1][1]) // self.rows).at_least(1)
        chunks = main_blocks * steps_over(given.extent.n, self.panel) * steps_over(words, chunk)
        prefetcher = Prefetcher(given.ahead, chunks)

        def in_chunks(top: Term) -> Iterator[Stretch]:
            with code.loop(0, rounded_up(words, chunk), chunk) as start:
                prefetcher.step()
                stop = start + chunk if words.number else (start + chunk).at_most(words)
                if isinstance(given.a, Tables):
                    self._prefetch_rows(given, top + max(_ROWS_AHEAD, self.rows), start, stop)
                yield Stretch(start, stop, self.together)

        for span in down:
            for top, rows in blocks([span], given.extent.m):
                lines = self._lines(given, top, rows)
                starts = self._starts_of_sums(lines, rows, given.extent)
                for left, columns in blocks(across, given.extent.n):
                    if given.outlet:
                        given.outlet.moved(top, left).prefetch((given.extent.m - top).at_most(rows), columns)
                    panel = self.panel_from(given.b, left)
                    block = Block(Sums(self, starts, columns), lines, panel, given.extent.n - left)
                    self._multiply(given, block, in_chunks(top) if span in main else [Stretch(top.like(0), words, 1)])
                    self._finish(given, block.sums, top, left, span in main)

    def _down(self) -> list[Span]:
        return even_spans(self.m, self.rows)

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
                outlet.drain(given.c.at(corner, self.kind), self.n, rows, columns)

    def _lines(self, given: DotArguments, top: Term, rows: int, is_inside: bool = True) -> list[Term]:
        """Where a block's rows of A start. The last row that is needed stands in for those after it."""
        needed = given.extent.m
        if is_inside and needed.number:
            return given.a.lines([top + row for row in range(rows)], self.kind)
        return given.a.lines([(top + row).at_most(needed - 1) for row in range(rows)], self.kind)

    def _chunk(self, steps: int, lines: int) -> int:
        """Long ones have the least overhead, but gather the lines into bursts."""
        shortest, *longer = [chunk for chunk in _CHUNKS if self.words % chunk == 0] or [self.words]
        return max((chunk for chunk in longer if lines * chunk <= _MOST_LINES * steps), default=shortest)

    def _starts_of_sums(self, lines: Sequence[Term], rows: int, extent: NeededSides) -> list[Term]:
        """Where B is packed with 128 added, each sum starts at minus 128 times the sum of A's row."""
        code = extent.k.code
        zero = code.constant(0, self.kind)
        if not self.instruction.unsigned_b:
            return [zero] * rows
        offsets = code.constant(_SIGN_BITS, "i32").spread(self.lanes)
        excesses = [Variable(zero.spread(self.lanes)) for _ in lines]
        needed = self.needed_words(extent, 1)
        with code.loop(0, rounded_up(needed, self.lanes), self.lanes) as word:
            inside = leading_lanes(needed - word, self.lanes)
            for line, excess in zip(lines, excesses, strict=True):
                words = load_run(line.at(word, "i32"), inside, zero, self.lanes)
                excess.set(self.instruction.multiply_add(excess.get(), words, offsets))
        return [-excess.get().sum() for excess in excesses]

    def _prefetch_rows(self, given: DotArguments, top: Term, start: Term, stop: Term) -> None:
        """Neither the processor nor the caller can tell where the rows of a table lead."""
        code = top.code
        lines = self._lines(given, top, self.rows, is_inside=False)
        step = CACHE_LINE // self.size
        with code.loop(start, rounded_up(stop, step), step) as word:
            for pointer in given.a.words(lines, word.hidden(), 0, self.instruction.word):
                code.prefetch(pointer)

    def _multiply(self, given: DotArguments, block: Block, stretches: Iterable[Stretch]) -> None:
        """A block at the edge has loops of its own, with only the vectors that it needs.

        The few sums of a single vector would each wait for their last product, so every other step has others. They
        are those of the second vector, where the block has one.
        """
        code = block.panel.code
        vectors = len(block.sums.starts)
        edge_counts = range(1, vectors) if given.extent.n.number is None else ()
        if vectors > 1 and not edge_counts:
            for stretch in stretches:
                self._steps(given, [block], stretch, vectors)
            return
        spare = [row[1] if vectors > 1 else Variable(row[0].initial) for row in block.sums.rows]
        odd = block._replace(sums=block.sums.kept_in([[total] for total in spare]))

        def turns(count: int) -> list[Block]:
            return [block, odd] if count == 1 else [block]

        for stretch in stretches:
            with code.scope() as done:
                for count in edge_counts:
                    with code.when(block.width <= count * self.lanes):
                        self._steps(given, turns(count), stretch._replace(together=1), count)
                        code.leave(done)
                self._steps(given, turns(vectors), stretch, vectors)
        with code.when(block.width <= self.lanes):
            for (total, *_), other in zip(block.sums.rows, spare, strict=True):
                total.set(total.get() + (other.get() - other.initial))

    def _steps(self, given: DotArguments, turns: list[Block], stretch: Stretch, vectors: int) -> None:
        """The blocks take a step each in turn."""
        code = stretch.start.code
        count = len(turns) if len(turns) > 1 else stretch.together
        whole = self._whole_groups(given, stretch, count)
        with code.loop(stretch.start, whole, count) as first:
            for step in range(count):
                self._add_products(given, turns[step % len(turns)], first, step, vectors)
        if whole is not stretch.stop:
            with code.loop(whole, stretch.stop) as first:
                self._add_products(given, turns[0], first, 0, vectors)

    def _whole_groups(self, given: DotArguments, stretch: Stretch, count: int) -> Term:
        """Where the last whole group of so many steps ends."""
        if count == 1 or (given.extent.k.number is not None and self.words % count == 0):
            return stretch.stop
        return stretch.stop & -count

    def _add_products(self, given: DotArguments, block: Block, first: Term, step: int, vectors: int) -> None:
        word = self.instruction.word
        first = first.hidden()
        row = block.panel.at(first * given.b.stride).at(given.b.stride * step)
        # No load moves across a volatile one. LLVM would otherwise load A for several steps at once, and spill it.
        b = [row.code.load(row.at(at, word), word, self.lanes, volatile=True) for at in block.sums.starts[:vectors]]
        block.sums.add_products(given.a.words(block.lines, first, step, word), b)


@dataclass(frozen=True)
class UnpackedProduct(BlockedProduct):
    """For an A of too few rows to repay packing B. A panel is then some columns of B, where it lies."""

    def panel_from(self, b: Rows, column: Term) -> Term:
        return b.first.at(column, self.kind)
