"""Micro-kernels for a B of few columns, which would leave lanes empty or need a load of A for every product.

They load a few neighbours in A at once, and repeat that group across a vector. Each column then has a lane for each
neighbour. With four columns and four neighbours along K:

    A   k0 k1 k2 k3   k0 k1 k2 k3   k0 k1 k2 k3   k0 k1 k2 k3
    B   column 0      column 1      column 2      column 3          whose four lanes are added up in the end

Where the neighbours are rows, B's element is repeated instead, and each lane is an element of C.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tegula.backends.cpu.code import Term, Variable, joined
from tegula.backends.cpu.dot.blocked import Block, BlockedProduct, Stretch
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.prefetching import ceiling
from tegula.backends.cpu.dot.products import DotArguments, NeededSides, Product, Rows, Span, covering, spans
from tegula.backends.cpu.dot.sums import rows_in_registers, sum_neighbours
from tegula.backends.cpu.dot.tables import run_along
from tegula.backends.cpu.loops.sweeps import power_of_two_holding

_FOLDS = (2, 4, 8, 16)
_LEAST_ROWS = 32  # which repay rearranging B
_LEAST_DEPTH = 32  # which repays adding up the lanes


def folded(product: Product, a: Multiplicand, by_tables: bool) -> Product:
    """The same product with a folding micro-kernel, if one suits it."""
    if not isinstance(product, BlockedProduct) or product.instruction.depth > 1:
        return product
    if product.m < _LEAST_ROWS or product.k < _LEAST_DEPTH:
        return product
    down, along = a.sides
    shape = product.machine, product.instruction, product.m, product.n, product.k
    if fold := _fold(product, run_along(a, along) if by_tables else product.k):
        return DepthFolding(*shape, fold)
    if by_tables and (fold := _fold(product, run_along(a, down))):
        a.read_by_columns()
        return RowFolding(*shape, fold)
    return product


def _fold(product: BlockedProduct, run: int) -> int:
    """The fewest neighbours that fill two vectors, or else the most that fit one. It is 0 if the columns need none."""
    lanes = product.machine.vector_bytes // product.size
    if product.n % lanes == 0 and product.n > lanes:
        return 0
    most = lanes * (3 if product.machine.registers == 32 else 2)
    folds = [fold for fold in _FOLDS if run % fold == lanes % fold == 0 and product.n * fold <= most]
    fitting = [fold for fold in folds if product.n * fold % lanes == 0 or lanes % (product.n * fold) == 0]
    return next((fold for fold in fitting if product.n * fold > lanes), max(fitting, default=0))


def _picked(vectors: list[Term], lanes: range) -> Term:
    """Some lanes of the vectors, which are counted end to end."""
    missing = power_of_two_holding(len(vectors)) - len(vectors)  # since only equal halves can be joined
    return joined(vectors + [vectors[-1]] * missing).shuffle(lanes)


@dataclass(frozen=True)
class _Folding(BlockedProduct):
    fold: int

    @property
    def name(self) -> str:
        return f"{super().name}.{self.fold}"

    @property
    def width(self) -> int:
        """The lanes of a vector."""
        return min(self.machine.vector_bytes // self.size, self.n * self.fold)

    @property
    def vectors(self) -> int:
        """For each group of neighbours."""
        return self.n * self.fold // self.width

    def read_of_b(self, extent: NeededSides) -> Sequence[Term]:
        return extent.k, extent.n.like(self.n)

    def _zeros(self, block: Block) -> list[list[Variable]]:
        zeros = block.panel.code.constant(0, self.kind).spread(self.width)
        return [[Variable(zeros) for _ in range(self.vectors)] for _ in block.lines]

    def _add_groups(self, sums: list[list[Variable]], groups: Sequence[Term], b: Sequence[Term]) -> None:
        """`groups` points at some neighbours in A for each row of sums."""
        for totals, pointer in zip(sums, groups, strict=True):
            a = pointer.code.load(pointer, self.kind, self.fold)
            repeated = a.shuffle([lane % self.fold for lane in range(self.width)])
            for total, vector in zip(totals, b, strict=True):
                total.set(vector.fma(repeated, total.get()))

    def _add_row(self, totals: Sequence[Variable], row: Term) -> None:
        parts = row.padded(len(totals) * self.lanes).split(self.lanes)
        for total, part in zip(totals, parts, strict=True):
            total.set(total.get() + part)


@dataclass(frozen=True)
class DepthFolding(_Folding):
    """The neighbours are steps along K."""

    @property
    def rows(self) -> int:
        return min(rows_in_registers(self.machine, self.vectors), super().rows)

    def describe(self) -> str:
        return f"{self.rows} rows by {self.n} columns in registers, with {self.fold} steps along K in their lanes"

    def rearrange(self, b: Rows, extent: NeededSides) -> None:
        """Each whole group of rows is transposed where it lies."""
        code = b.first.code
        order = [step * self.panel + column for column in range(self.n) for step in range(self.fold)]
        with code.loop(0, self.needed_words(extent, 1) & -self.fold, self.fold) as step:
            group = b.first.at(step * self.panel, self.kind)
            code.store(code.load(group, self.kind, self.fold * self.panel).shuffle(order), group)

    def _multiply(self, given: DotArguments, block: Block, stretches: Iterable[Stretch]) -> None:
        code = block.panel.code
        sums = self._zeros(block)
        for stretch in stretches:
            with code.loop(stretch.start, self._whole_groups(given, stretch, self.fold), self.fold) as counter:
                step = counter.hidden()
                group = block.panel.at(step * self.panel, self.kind)
                starts = (group.at(number * self.width, self.kind) for number in range(self.vectors))
                b = [code.load(start, self.kind, self.width, volatile=True) for start in starts]
                self._add_groups(sums, given.a.words(block.lines, step, 0, self.kind), b)
        reduced = sum_neighbours([total.get() for totals in sums for total in totals], self.fold)
        size = reduced[0].lanes
        for number, totals in enumerate(block.sums.rows):
            first, start = divmod(number * self.n, size)
            stop = ceiling((number + 1) * self.n, size)
            self._add_row(totals, _picked(reduced[first:stop], range(start, start + self.n)))
        words = self.needed_words(given.extent, 1)
        with code.loop(words & -self.fold, words) as step:
            self._add_products(given, block, step, 0, len(block.sums.starts))


@dataclass(frozen=True)
class RowFolding(_Folding):
    """The neighbours are rows."""

    @property
    def rows(self) -> int:
        return min(self.fold * (9 if self.vectors == 1 else 6), self.m)

    def describe(self) -> str:
        return f"{self.rows} rows by {self.n} columns in registers, with {self.fold} rows in their lanes"

    def read_of_a(self, extent: NeededSides) -> Sequence[Term]:
        return covering(extent.m, self.fold, self.m), extent.k

    def _down(self) -> list[Span]:
        return spans(self.m, self.rows)

    def _lines(self, given: DotArguments, top: Term, rows: int, is_inside: bool = True) -> list[Term]:
        last = (given.extent.m - 1) & -self.fold
        return given.a.lines([(top + row).at_most(last) for row in range(0, rows, self.fold)], self.kind)

    def _multiply(self, given: DotArguments, block: Block, stretches: Iterable[Stretch]) -> None:
        code = block.panel.code
        sums = self._zeros(block)
        for stretch in stretches:
            with code.loop(stretch.start, stretch.stop) as counter:
                step = counter.hidden()
                row = code.load(block.panel.at(step * self.panel, self.kind), self.kind, self.panel, volatile=True)
                b = row.shuffle([lane // self.fold for lane in range(self.n * self.fold)]).split(self.width)
                self._add_groups(sums, given.a.words(block.lines, step, 0, self.kind), b)
        for number, totals in enumerate(block.sums.rows):
            group, member = divmod(number, self.fold)
            parts = [total.get() for total in sums[group]]
            self._add_row(totals, _picked(parts, range(member, self.n * self.fold, self.fold)))
