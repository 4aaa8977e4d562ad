"""What the micro-kernels share. Each is a function of its own, which sets C, dense, to an addend plus A times B."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.dot.instructions import Instruction
from tegula.backends.cpu.dot.outlets import Outlet
from tegula.backends.cpu.dot.prefetching import UpcomingRows, ceiling
from tegula.backends.cpu.elements.conversions import kind_of
from tegula.backends.cpu.loops.sweeps import rounded_up
from tegula.backends.cpu.machine import CACHE_WAY, Machine


class Rows(NamedTuple):
    """Runs of consecutive elements. They are the columns of a matrix that lies by columns."""

    first: Term
    stride: Term  # in bytes

    def at(self, row: Term | int, offset: Term | int = 0) -> Term:
        return self.first.at(self.stride * row).at(offset)

    def lines(self, rows: Sequence[Term], kind: str) -> list[Term]:
        """Where these rows start."""
        return [self.at(row) for row in rows]

    def words(self, lines: Sequence[Term], first: Term, step: int, kind: str) -> list[Term]:
        """Where word `first + step` of each of these rows lies."""
        return [line.at(first, kind).at(step, kind) for line in lines]


class Columns(NamedTuple):
    """A matrix of 32 bits or more that lies by columns."""

    first: Term
    stride: Term  # in bytes

    def lines(self, rows: Sequence[Term], kind: str) -> list[Term]:
        return [self.first.at(row, kind) for row in rows]

    def words(self, lines: Sequence[Term], first: Term, step: int, kind: str) -> list[Term]:
        distance = (first + step) * self.stride
        return [line.at(distance) for line in lines]


class Tables(NamedTuple):
    """A matrix that lies anywhere. Both tables have entries of 64 bits."""

    rows: Term  # each row's address
    steps: Term  # each column's distance from there, in bytes

    def lines(self, rows: Sequence[Term], kind: str) -> list[Term]:
        return [row.code.load(self.rows.at(row, "ptr"), "ptr") for row in rows]

    def words(self, lines: Sequence[Term], first: Term, step: int, kind: str) -> list[Term]:
        distance = first.code.load(self.steps.at(first, "i64").at(step, "i64"), "i64")
        return [line.at(distance) for line in lines]


class NeededSides(NamedTuple):
    """How much of each side must be computed. The rest of C may be left with anything in it."""

    m: Term
    n: Term
    k: Term


class DotArguments(NamedTuple):
    a: Rows | Columns | Tables
    b: Rows
    addend: Term
    adds: Term  # false where the addend is zero, and must not be read
    c: Term
    extent: NeededSides
    ahead: Sequence[UpcomingRows]
    outlet: Outlet | None = None  # While it is open, the sums go there, and C may be left with anything in it

    @property
    def rows_of_a(self) -> Rows:
        """For the micro-kernels that take no other form."""
        assert isinstance(self.a, Rows)
        return self.a

    def flattened(self) -> list[Term]:
        streams = [term for stream in self.ahead for term in stream.terms]
        outlet = self.outlet.flattened() if self.outlet else []
        return [*self.a, *self.b, self.addend, self.adds, self.c, *self.extent, *streams, *outlet]

    def replaced(self, terms: Sequence[Term]) -> "DotArguments":
        """Undoes `flattened`, with other terms."""
        a, a_stride, b, b_stride, addend, adds, c, m, n, k, *rest = terms
        ahead = []
        for stream in self.ahead:
            count = len(stream.terms)
            ahead.append(stream.replaced(rest[:count]))
            rest = rest[count:]
        outlet = self.outlet and self.outlet.replaced(rest)
        left = type(self.a)(a, a_stride)
        return DotArguments(left, Rows(b, b_stride), addend, adds, c, NeededSides(m, n, k), ahead, outlet)


Span = tuple[int, int, int]  # blocks of one size: where they start, where they stop, and the size


@dataclass(frozen=True)
class Product(ABC):
    machine: Machine
    instruction: Instruction
    m: int
    n: int
    k: int

    @property
    def kind(self) -> str:
        return kind_of(self.instruction.total)

    @property
    def size(self) -> int:
        """The bytes of a sum, and of a word."""
        return self.instruction.total.size

    @property
    def words(self) -> int:
        """Along K."""
        return self.k // self.instruction.depth

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.size

    def needed_words(self, extent: NeededSides, step: int) -> Term:
        """In whole steps, which divide the words."""
        depth = rounded_up(extent.k, step * self.instruction.depth)
        return depth // self.instruction.depth if depth.number is None else depth.like(self.words)

    @property
    def crowds_the_cache(self) -> bool:
        """Whether rows of A that share their sets in the first cache lose more time than a copy of them takes."""
        return False

    def read_of_a(self, extent: NeededSides) -> Sequence[Term]:
        """How many rows and columns of A it reads. It is empty if they may be all."""
        return ()

    def read_of_b(self, extent: NeededSides) -> Sequence[Term]:
        return ()

    @property
    def name(self) -> str:
        """Tells it from every other micro-kernel."""
        return f"{type(self).__name__}.{self.instruction.factor}.{self.m}x{self.n}x{self.k}"

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def write(self, code: Function, given: DotArguments) -> None: ...

    def call(self, given: DotArguments) -> None:
        """Constants among the arguments become part of the micro-kernel. A known stride, say, needs no register."""
        caller = given.c.code
        terms = given.flattened()
        name = f"{self.name}.{type(given.a).__name__}"
        name += "".join(f".{term.text}" if term.number is not None else "._" for term in terms)
        name += "".join(f".{stream.most_rows}x{stream.most_bytes}" for stream in given.ahead)
        name += f".{given.outlet.name}" if given.outlet else ""
        if name not in caller.module.functions:
            code = Function(caller.module, name, [term.kind for term in terms])
            pairs = zip(terms, code.parameters, strict=True)
            inside = [parameter if term.number is None else parameter.like(term.number) for term, parameter in pairs]
            self.write(code, given.replaced(inside))
            code.finish()
        caller.call(name, terms)


class PanelProduct(Product):
    """A is read word by word. B comes in panels, usually packed, each of which holds all of K for a few columns."""

    @property
    @abstractmethod
    def panel(self) -> int: ...

    @property
    def panel_stride(self) -> int:
        """In words. Packing writes to all panels at once, and a spare row keeps them out of one set of the cache."""
        words = self.words * self.panel
        return words + self.panel if words * self.size % (CACHE_WAY // 2) == 0 else words

    @property
    def packed_bytes(self) -> int:
        return ceiling(self.n, self.panel) * self.panel_stride * self.size

    def panel_from(self, b: Rows, column: Term) -> Term:
        """The panel that starts with that column."""
        return b.first.at(column // self.panel * self.panel_stride, self.kind)

    def packed_vectors(self, b: Rows, extent: NeededSides) -> Iterator[Term]:
        """Gives the address of each vector of B that is needed, from inside the loops over them."""
        code = b.first.code
        with code.loop(0, rounded_up(extent.n, self.lanes), self.lanes) as column:
            first = b.first.at(self.packed(column.like(0), column), self.kind)
            with code.loop(0, self.needed_words(extent, 1)) as word:
                yield first.at(word * self.panel, self.kind)

    def rearrange(self, b: Rows, extent: NeededSides) -> None:
        """Finishes packing B, for a micro-kernel that wants more than its panels."""

    def packed(self, row: Term, column: Term) -> Term:
        """Where a word of B lies."""
        return column // self.panel * self.panel_stride + row * self.panel + column % self.panel


def spans(total: int, size: int) -> list[Span]:
    """Whole blocks, then what is left over."""
    whole = total - total % size
    return [span for span in ((0, whole, size), (whole, total, total - whole)) if span[0] < span[1]]


def even_spans(total: int, size: int) -> list[Span]:
    """The same, but a very small last block would wait for its loads, so it shares with the block before it."""
    left = total % size
    if total > size and 0 < left < size / 2 and (left + size) % 2 == 0:
        cut = total - left - size
        return [*spans(cut, size), (cut, total, (left + size) // 2)]
    return spans(total, size)


def blocks(parts: Sequence[Span], needed: Term) -> Iterator[tuple[Term, int]]:
    """Gives a block's start and size, from inside a loop over each span. Blocks past what is needed are skipped.

    The start is hidden. LLVM would give each address that depends on it a counter of its own, and spill those.
    """
    for start, stop, size in parts:
        end: Term | int = stop
        if needed.number is None:
            end = (rounded_up((needed - start).at_least(0), size) + start).at_most(stop)
        with needed.code.loop(start, end, size) as first:
            yield first.hidden(), size


def covering(needed: Term, step: int, side: int) -> Term:
    """Whole steps, within the side."""
    return needed if needed.number is not None else rounded_up(needed, step).at_most(side)


def count_blocks(parts: Sequence[Span]) -> int:
    return sum((stop - start) // size for start, stop, size in parts)
