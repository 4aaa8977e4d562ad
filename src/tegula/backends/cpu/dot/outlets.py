"""Lets a micro-kernel run an epilogue on its sums, and write the result to global memory itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.dot.epilogues import Epilogue, Input
from tegula.backends.cpu.elements.arithmetic import elementwise
from tegula.backends.cpu.elements.conversions import constant, from_stored, kind_of, stored_kind, to_stored
from tegula.backends.cpu.elements.memory import store_run
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import leading_lanes, power_of_two_holding
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.backends.cpu.loops.windows import NestWindow, evaluate, holds
from tegula.backends.cpu.machine import CACHE_LINE


@dataclass(frozen=True)
class Outlet:
    """Where the rows of a result go. Every element that the dot needs to compute is stored, and no other."""

    epilogue: Epilogue
    name: str
    fuse: bool
    is_open: Term  # false before a loop's last trip, and for a store that is not plain
    first: Term
    stride: Term  # in bytes, or the address of the table
    has_table: bool  # of each row's distance from `first`, for rows that are not evenly spaced
    inputs: Sequence[Term]  # for each of the epilogue's: its number, or the address of its line

    def flattened(self) -> list[Term]:
        return [self.is_open, self.first, self.stride, *self.inputs]

    def replaced(self, terms: Sequence[Term]) -> "Outlet":
        is_open, first, stride, *inputs = terms
        return replace(self, is_open=is_open, first=first, stride=stride, inputs=inputs)

    def moved(self, row: Term, column: Term) -> "Outlet":
        """For the part that starts there."""
        inputs = [
            term.at((row, column)[each.axis], stored_kind(each.source.element)) if each.axis else term
            for each, term in zip(self.epilogue.inputs.values(), self.inputs, strict=True)
        ]
        first = self.first.at(column * self.epilogue.store.operands[0].scalar.size)
        if self.has_table:
            return replace(self, first=first, stride=self.stride.at(row, "i64"), inputs=inputs)
        return replace(self, first=first.at(row * self.stride), inputs=inputs)

    def row(self, row: Term) -> "Outlet":
        """For that row alone."""
        own = self.moved(row, row.like(0))
        if not self.has_table:
            return own
        return replace(own, first=own.first.at(row.code.load(own.stride, "i64")), stride=row.like(0), has_table=False)

    def prefetch(self, rows: Term, columns: int) -> None:
        """A store must first fetch its cache line, and few stores can wait for that at once."""
        code = rows.code
        with code.when(self.is_open), code.loop(0, rows) as row:
            first = self.row(row).first
            for offset in range(0, columns * self.epilogue.store.operands[0].scalar.size, CACHE_LINE):
                code.prefetch(first.at(offset))

    def put(self, sums: Term, column: Term, inside: Term) -> None:
        """Finishes a vector of sums, and stores it in the outlet's only row."""
        epilogue = self.epilogue
        place = self.moved(column.like(0), column)
        terms = {epilogue.sums: sums}
        for (value, each), term in zip(epilogue.inputs.items(), place.inputs, strict=True):
            if each.axis:
                line = sums.code.load(term, stored_kind(value.element), sums.lanes if each.axis == -1 else 1)
                terms[value] = from_stored(line, value.element)
            else:
                terms[value] = term
        for op in epilogue.ops[:-1]:
            operands = [terms[value] for value in op.operands]
            terms[op.result] = operands[0] if op.name == "reshape" else elementwise(op, operands, self.fuse)
        store_run(place.first, inside, to_stored(terms[epilogue.store.operands[2]]), sums.lanes)

    def drain(self, sums: Term, pitch: int, rows: Term, columns: Term) -> None:
        """Does the same for sums in memory, whose rows are `pitch` apart, in a loop that is compiled once."""
        caller = sums.code
        terms = [sums, caller.constant(pitch), rows, columns, *self.flattened()]
        if self.name not in caller.module.functions:
            code = Function(caller.module, self.name, [term.kind for term in terms])
            self.replaced(code.parameters[4:])._write_drain(*code.parameters[:4])
            code.finish()
        caller.call(self.name, terms)

    def _write_drain(self, sums: Term, pitch: Term, rows: Term, columns: Term) -> None:
        code = sums.code
        element = self.epilogue.sums.scalar
        kind = kind_of(element)
        width = self.epilogue.sums.shape[1]
        # An input of one vector lies on the stack, where nothing may be read past it.
        lanes = min(code.machine.vector_bytes // element.size, power_of_two_holding(width))
        whole = columns & -lanes

        def put_column(column: Term, inside: Term) -> None:
            with code.loop(0, rows) as row:
                vector = code.load(sums.at(row * pitch + column, kind), kind, lanes)
                self.row(row).put(vector, column, inside)

        with code.loop(0, whole, lanes) as column:
            put_column(column, code.constant(1, "i1"))
        with code.when(whole < columns):
            put_column(whole, leading_lanes(columns - whole, lanes))


def outlet_for(
    tiles: Tiles, epilogue: Epilogue, finishes: Term, rows: Term, columns: Term, take: Callable[[int], ScratchArray]
) -> Outlet | None:
    """The store's mask must be false beyond so many rows and columns. `take` lends scratch memory."""
    store = epilogue.store
    shape = store.operands[0].shape
    sides = down, across = len(shape) - 2, len(shape) - 1
    matrix = NestWindow(tiles, store, sides)
    step = matrix.stride(down)
    window = NestWindow(tiles, store, [across]) if step is None else matrix
    unit = window.stride(across)
    if matrix.bounds is None or matrix.has_remainders or unit is None or unit.constant not in (1, None):
        return None
    if unit != 1 and step == 1:  # it lies by columns
        return None
    if step is None and (window.wraps or any(atom.varies for atom in unit.atoms())):
        return None
    origin = [tiles.zero.first] * len(shape)
    bounds = [*matrix.bounds, *window.wraps, unit - 1, -unit + 1]
    is_open = finishes & holds(tiles, bounds, origin, (*shape[:-2], rows, columns), sides)
    first = window.pointer(origin)
    if step is None:
        stride = tiles.pointer(take(8 * shape[down]))
        with tiles.code.when(is_open), tiles.code.loop(0, rows) as row:
            start = window.pointer([*origin[:-2], row, origin[-1]])
            tiles.code.store(start.bits - first.bits, stride.at(row, "i64"))
    else:
        stride = evaluate(tiles, step) * store.operands[0].scalar.size
    inputs = [_term_of(tiles, each) for each in epilogue.inputs.values()]
    name = f"epilogue.{len(tiles.code.module.functions)}"
    return Outlet(epilogue, name, tiles.fuse, is_open, first, stride, step is None, inputs)


def _term_of(tiles: Tiles, given: Input) -> Term:
    source = given.source
    if given.axis:
        return tiles.pointer(tiles.buffers[source])
    if source.constant is not None:
        return constant(tiles.code, source.constant, source.element)
    return tiles.get(source, tiles.point([tiles.zero.first] * len(source.shape)))
