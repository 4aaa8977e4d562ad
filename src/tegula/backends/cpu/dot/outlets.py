"""Lets a micro-kernel run an epilogue on its sums, and write the result to global memory itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.dot.epilogues import Epilogue, Input
from tegula.backends.cpu.elements.arithmetic import elementwise
from tegula.backends.cpu.elements.conversions import constant, from_stored, kind_of, stored_kind, to_stored
from tegula.backends.cpu.elements.memory import store_run
from tegula.backends.cpu.loops.sweeps import leading_lanes
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.backends.cpu.loops.windows import NestWindow, evaluate, holds


@dataclass(frozen=True)
class Outlet:
    """Where the rows of a result go. Every element that the dot needs to compute is stored, and no other."""

    epilogue: Epilogue
    name: str
    fuse: bool
    is_open: Term  # false before a loop's last trip, and for a store that is not plain
    first: Term
    stride: Term  # in bytes
    inputs: Sequence[Term]  # for each of the epilogue's: its number, or the address of its line

    def flattened(self) -> list[Term]:
        return [self.is_open, self.first, self.stride, *self.inputs]

    def replaced(self, terms: Sequence[Term]) -> "Outlet":
        is_open, first, stride, *inputs = terms
        return replace(self, is_open=is_open, first=first, stride=stride, inputs=inputs)

    def moved(self, row: Term, column: Term) -> "Outlet":
        """For the part that starts there."""
        first = self.first.at(row * self.stride).at(column * self.epilogue.store.operands[0].scalar.size)
        inputs = [
            term.at((row, column)[each.axis], stored_kind(each.source.element)) if each.axis else term
            for each, term in zip(self.epilogue.inputs.values(), self.inputs, strict=True)
        ]
        return replace(self, first=first, inputs=inputs)

    def put(self, sums: Term, inside: Term) -> None:
        """Finishes a vector of sums, and stores it at the outlet's start."""
        epilogue = self.epilogue
        terms = {epilogue.sums: sums}
        for (value, each), term in zip(epilogue.inputs.items(), self.inputs, strict=True):
            if each.axis:
                line = sums.code.load(term, stored_kind(value.element), sums.lanes if each.axis == -1 else 1)
                terms[value] = from_stored(line, value.element)
            else:
                terms[value] = term
        for op in epilogue.ops[:-1]:
            operands = [terms[value] for value in op.operands]
            terms[op.result] = operands[0] if op.name == "reshape" else elementwise(op, operands, self.fuse)
        store_run(self.first, inside, to_stored(terms[epilogue.store.operands[2]]), sums.lanes)

    def drain(self, sums: Term, rows: Term, columns: Term) -> None:
        """Does the same for sums in scratch memory, in a loop that is compiled once."""
        caller = sums.code
        terms = [sums, rows, columns, *self.flattened()]
        if self.name not in caller.module.functions:
            code = Function(caller.module, self.name, [term.kind for term in terms])
            self.replaced(code.parameters[3:])._write_drain(*code.parameters[:3])
            code.finish()
        caller.call(self.name, terms)

    def _write_drain(self, sums: Term, rows: Term, columns: Term) -> None:
        code = sums.code
        element = self.epilogue.sums.scalar
        kind = kind_of(element)
        lanes = code.machine.vector_bytes // element.size
        whole = columns & -lanes

        def put_column(column: Term, inside: Term) -> None:
            with code.loop(0, rows) as row:
                vector = code.load(sums.at(row * self.epilogue.sums.shape[1] + column, kind), kind, lanes)
                self.moved(row, column).put(vector, inside)

        with code.loop(0, whole, lanes) as column:
            put_column(column, code.constant(1, "i1"))
        with code.when(whole < columns):
            put_column(whole, leading_lanes(columns - whole, lanes))


def outlet_for(tiles: Tiles, epilogue: Epilogue, is_last: Term, rows: Term, columns: Term) -> Outlet | None:
    """The store's mask must be false beyond so many rows and columns."""
    store = epilogue.store
    shape = store.operands[0].shape
    sides = down, across = len(shape) - 2, len(shape) - 1
    window = NestWindow(tiles, store, sides)
    unit = window.stride(across)
    step = window.stride(down)
    if window.bounds is None or step is None or unit is None or unit.constant not in (1, None):
        return None
    origin = [tiles.zero.first] * len(shape)
    bounds = [*window.bounds, *window.wraps, unit - 1, -unit + 1]
    is_plain = holds(tiles, bounds, origin, (*shape[:-2], rows, columns), sides)
    stride = evaluate(tiles, step) * store.operands[0].scalar.size
    inputs = [_term_of(tiles, each) for each in epilogue.inputs.values()]
    name = f"epilogue.{len(tiles.code.module.functions)}"
    return Outlet(epilogue, name, tiles.fuse, is_last & is_plain, window.pointer(origin), stride, inputs)


def _term_of(tiles: Tiles, given: Input) -> Term:
    source = given.source
    if given.axis:
        return tiles.pointer(tiles.buffers[source])
    if source.constant is not None:
        return constant(tiles.code, source.constant, source.element)
    return tiles.get(source, tiles.point([tiles.zero.first] * len(source.shape)))
