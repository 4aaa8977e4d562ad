"""The micro-kernel for AMX, whose eight tile registers each hold up to 16 rows of 16 words.

A block of C takes four of them for all of K. Each step loads two tiles of A and two of B, and uses each twice:

              B6  B7
        A4    C0  C1
        A5    C2  C3

The registers are configured on entry and released on return, so other code on the thread may use them its own way.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.dot.outlets import Outlet
from tegula.backends.cpu.dot.prefetching import Prefetcher, steps_over
from tegula.backends.cpu.dot.products import DotArguments, NeededSides, PanelProduct, blocks, covering, spans
from tegula.backends.cpu.machine import CACHE_LINE

_SIDE = 16
_LEAST_SIDE = 4  # under this, vectors are as fast
_A = 4  # the first register of each operand
_B = 6


def _tile_side(total: int) -> int:
    return max(side for side in range(1, _SIDE + 1) if total % side == 0)


@dataclass(frozen=True)
class AmxProduct(PanelProduct):
    @property
    def panel(self) -> int:
        return min(2 * _SIDE, self.n)

    @property
    def tile_rows(self) -> int:
        return _tile_side(self.m)

    @property
    def tile_words(self) -> int:
        return _tile_side(self.words)

    @property
    def is_worthwhile(self) -> bool:
        return min(self.tile_rows, self.tile_words) >= _LEAST_SIDE

    def read_of_a(self, extent: NeededSides) -> Sequence[Term]:
        return covering(extent.m, 2 * self.tile_rows, self.m), self._read_of_k(extent)

    def read_of_b(self, extent: NeededSides) -> Sequence[Term]:
        return self._read_of_k(extent), covering(extent.n, _SIDE, self.n)

    def _read_of_k(self, extent: NeededSides) -> Term:
        return covering(extent.k, self.tile_words * self.instruction.depth, self.k)

    def describe(self) -> str:
        return f"{min(2 * self.tile_rows, self.m)} rows by {self.panel} columns in tile registers"

    def _configuration(self) -> bytes:
        """The palette, then the bytes in a row of each of 16 registers, then their rows."""
        row_bytes = [4 * _SIDE] * 4 + [4 * self.tile_words] * 2 + [4 * _SIDE] * 2
        rows = [self.tile_rows] * 6 + [self.tile_words] * 2
        return struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows)

    def write(self, code: Function, given: DotArguments) -> None:
        down = spans(self.m, 2 * self.tile_rows)
        across = spans(self.n, self.panel)
        m, n, _ = given.extent
        steps = self.needed_words(given.extent, self.tile_words) // self.tile_words
        prefetcher = Prefetcher(given.ahead, steps_over(m, 2 * self.tile_rows) * steps_over(n, self.panel) * steps)
        code.call("llvm.x86.ldtilecfg", [code.data(self._configuration())])
        for top, rows in blocks(down, m):
            for left, columns in blocks(across, n):
                self._block(given, top, rows // self.tile_rows, left, columns // _SIDE, prefetcher)
        code.call("llvm.x86.tilerelease", [])

    def _block(self, given: DotArguments, top: Term, high: int, left: Term, wide: int, prefetcher: Prefetcher) -> None:
        code = top.code
        a = given.rows_of_a
        b_stride = code.constant(4 * self.panel)
        spare = code.stack(f"<{2 * _SIDE * self.panel} x i32>, align {CACHE_LINE}")  # for sums on their way out
        corner = top * self.n + left
        registers = {2 * i + j: (i * self.tile_rows, j * _SIDE) for i in range(high) for j in range(wide)}

        def run(intrinsic: str, *operands: int | Term) -> None:
            """An integer names a register."""
            code.call(intrinsic, [code.constant(each, "i8") if isinstance(each, int) else each for each in operands])

        def move_sums(intrinsic: str, block: Term, pitch: int) -> None:
            for register, (row, column) in registers.items():
                run(intrinsic, register, block.at(row * pitch + column, "i32"), code.constant(4 * pitch))

        def load_sums() -> None:
            move_sums("llvm.x86.tileloadd64", given.addend.at(corner, "i32"), self.n)

        def zero_sums() -> None:
            for register in registers:
                run("llvm.x86.tilezero", register)

        code.branch(given.adds, load_sums, zero_sums)
        with code.loop(0, self.needed_words(given.extent, self.tile_words), self.tile_words) as word:
            b = self.panel_from(given.b, left).at(word * self.panel, "i32")
            for i in range(high):
                run("llvm.x86.tileloadd64", _A + i, a.at(top + i * self.tile_rows, word * 4), a.stride)
                for j in range(wide):
                    if i == 0:  # B only streams past, and the hint keeps it from pushing A out of the first cache
                        run("llvm.x86.tileloaddt164", _B + j, b.at(j * _SIDE, "i32"), b_stride)
                    run(self.instruction.intrinsic, 2 * i + j, _A + i, _B + j)
            prefetcher.step()
        with code.scope() as done:
            if given.outlet:
                with code.when(given.outlet.is_open):
                    move_sums("llvm.x86.tilestored64", spare, self.panel)
                    rows = (given.extent.m - top).at_most(high * self.tile_rows)
                    columns = (given.extent.n - left).at_most(wide * _SIDE)
                    self._deliver(given.outlet.moved(top, left), spare, rows, columns)
                    code.leave(done)
            move_sums("llvm.x86.tilestored64", given.c.at(corner, "i32"), self.n)

    def _deliver(self, outlet: Outlet, sums: Term, rows: Term, columns: Term) -> None:
        """Whole rows go one by one, since a column's lines may all fall into one set of the cache."""
        code = sums.code

        def by_rows() -> None:
            with code.loop(0, rows) as row:
                for column in range(0, self.panel, _SIDE):
                    vector = code.load(sums.at(row * self.panel + column, self.kind), self.kind, _SIDE)
                    outlet.row(row).put(vector, code.constant(column), code.constant(1, "i1"))

        code.branch(columns.equals(self.panel), by_rows, lambda: outlet.drain(sums, self.panel, rows, columns))
