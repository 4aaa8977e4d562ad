"""Emits a nest of fused ops, with the reductions among them, and scans."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tegula.backends.cpu.code import Term, Variable
from tegula.backends.cpu.elements.conversions import kind_of
from tegula.backends.cpu.loops.schedule import NestStep
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.streams import Streams
from tegula.backends.cpu.loops.sweeps import Sweep, may_read_zeros, power_of_two_within
from tegula.backends.cpu.loops.tiles import Coordinate, Index, Point, Tiles
from tegula.backends.cpu.loops.windows import NestWindow
from tegula.ir.nodes import Op, Value

# Runs an op's combining function on what came earlier and what came later.
Combine: TypeAlias = Callable[[Op, Sequence[Term], Sequence[Term]], list[Term]]
_FEW_OPS = 8  # of a nest that is worth compiling twice


def _branches(ops: Sequence[Op]) -> bool:
    """Whether a combining function has control flow, which lanes cannot share."""
    return any(inner.regions for op in ops for region in op.regions for inner in region.ops)


def _either(condition: Term, chosen: Sequence[Term], others: Sequence[Term]) -> list[Term]:
    return [condition.select(*pair) for pair in zip(chosen, others, strict=True)]


def _set(variables: Sequence[Variable], terms: Sequence[Term]) -> None:
    for variable, term in zip(variables, terms, strict=True):
        variable.set(term)


def _variables(tiles: Tiles, values: Sequence[Value], lanes: int) -> list[Variable]:
    return [Variable(tiles.code.constant(0, kind_of(value.element)).spread(lanes)) for value in values]


def _window(tiles: Tiles, op: Op, axis: int) -> NestWindow:
    """An index is usually less than a size that it is divided by, but seldom less than a constant.

    If that failed, the whole row would lose its plain part. So where it can, such an access tests each vector instead.
    """
    unwraps_constants = tiles.usable_slope(op, axis) is None
    return NestWindow(tiles, op, [axis], None, unwraps_constants, skips_rows=may_read_zeros(tiles, op, axis))


def _gains_nothing(window: NestWindow, axis: int) -> bool:
    """Whether a single vector of the access is as quick without a test of its bounds."""
    pointer, mask = window.op.operands[:2]
    spread = mask.made_by("broadcast")
    is_uniform = mask.constant is not None or (spread is not None and not spread.operands[0].shape)
    return window.tiles.addresses.stride(pointer, axis) == 1 and (is_uniform or window.bounds is None)


class Nest:
    def __init__(
        self,
        tiles: Tiles,
        step: NestStep,
        outputs: Mapping[Value, ScratchArray],
        combine: Combine,
        needed: Sequence[Term],
        is_rare: bool,
    ) -> None:
        """A nest that seldom runs is written to compile quickly."""
        assert step.shape
        self.tiles = tiles
        self.step = step
        self.outputs = outputs
        self.combine = combine
        axis = tiles.scheduler.innermost(step.shape) if step.axis is None else step.axis
        windows = [_window(tiles, op, axis) for op in step.ops if op.name in ("load", "store")]
        is_direct = tiles.scheduler.is_one_vector(step.shape) and all(_gains_nothing(each, axis) for each in windows)
        is_direct |= is_rare
        lanes = 1 if _branches(step.ops) else 0
        if is_rare:
            lanes = min(tiles.code.machine.lanes, power_of_two_within(step.shape[axis]))
        may_repeat = bool(needed) and not outputs and not step.updated()
        self.sweep = Sweep(tiles, step.shape, axis, lanes, () if is_direct else windows, needed, may_repeat)
        if any(op.name == "reduce" for op in step.ops):  # whose totals have a fixed number of lanes
            self.sweep.edge_lanes = self.sweep.lanes
        for window in () if is_rare else windows:
            tiles.notes.append((window.op.location, f"{window.op.name}: {self.sweep.describe(window)}"))
        # A reduction along the vectors keeps a total in each lane. Any other keeps its totals in its result.
        along = [op for op in step.ops if op.name == "reduce" and op["axis"] == axis]
        self.totals = {op: _variables(tiles, op.operands, self.sweep.lanes) for op in along}

    def emit(self, execute: Callable[[Op, Point], None], streams: Streams) -> None:
        updated = self.step.updated()  # whose loads prefetch for their stores too
        windows = [each for each in self.sweep.windows if each.op.name == "load" or each.op.operands[0] not in updated]
        ahead = {window.op: found for window in windows if (found := streams.ahead(window))}

        def body(point: Point) -> None:
            point.ahead = ahead
            pending: list[tuple[Value, Coordinate, Term]] = []
            place = self.tiles.position(point.index, self.sweep.shape)
            streams.prefetch(self.step, place.first, point.lanes)
            for op in self.step.ops:
                if op.name == "reduce":
                    pending += self._accumulate(op, point)
                elif op.name == "reshape":
                    pending.append((op.result, place, self.tiles.get(op.operands[0], point)))
                else:
                    execute(op, point)
                    stored = [value for value in op.results if value in self.outputs]
                    pending += [(value, place, self.tiles.get(value, point)) for value in stored]
            # A result may have taken over an operand's buffer, so writes wait for all the reads.
            for value, at, term in pending:
                self.tiles.write(self.outputs[value], at, term, point)

        is_light = len(self.step.ops) <= _FEW_OPS and all(op.name not in ("math", "reduce") for op in self.step.ops)
        for sweep in self.sweep.versions() if is_light else [self.sweep]:
            with sweep.rows() as row:
                for window in sweep.runs:
                    streams.record(window.op, window.pointer(row))
                sweep.across(row, body)
                for op in self.totals:
                    self._finish(op, self.tiles.point(row))

    def _place(self, op: Op, index: Index) -> Coordinate:
        return self.tiles.position(index[: op["axis"]] + index[op["axis"] + 1 :], op.results[0].shape)

    def _accumulate(self, op: Op, point: Point) -> list[tuple[Value, Coordinate, Term]]:
        tiles = self.tiles
        first = point.index[op["axis"]].first.equals(0)
        terms = [tiles.get(value, point) for value in op.operands]
        if op in self.totals:
            before = [total.get() for total in self.totals[op]]
            _set(self.totals[op], _either(point.live, self._joined(op, first, before, terms), before))
            return []
        place = self._place(op, point.index)
        before = [tiles.read(self.outputs[value], value.element, place, point) for value in op.results]
        after = self._joined(op, first, before, terms)
        return [(value, place, term) for value, term in zip(op.results, after, strict=True)]

    def _joined(self, op: Op, first: Term, before: Sequence[Term], terms: Sequence[Term]) -> list[Term]:
        """A combining function has no known identity, so the first elements start the totals."""
        totals = _variables(self.tiles, op.operands, self.sweep.lanes)
        self.tiles.code.branch(
            first, lambda: _set(totals, terms), lambda: _set(totals, self.combine(op, before, terms))
        )
        return [total.get() for total in totals]

    def _finish(self, op: Op, row: Point) -> None:
        """Combines the lanes' totals, by halving the vector until one is left."""
        terms = [total.get() for total in self.totals[op]]
        lanes = self.sweep.lanes
        while lanes > 1:
            lower = [term.spread(lanes).shuffle(range(lanes // 2)) for term in terms]
            upper = [term.spread(lanes).shuffle(range(lanes // 2, lanes)) for term in terms]
            terms = self.combine(op, lower, upper)
            lanes //= 2
        for value, term in zip(op.results, terms, strict=True):
            if value.shape:
                self.tiles.write(self.outputs[value], self._place(op, row.index), term, row)
            else:
                self.tiles.scalars[value] = term


def scan(tiles: Tiles, op: Op, outputs: Mapping[Value, ScratchArray], combine: Combine) -> None:
    code = tiles.code
    shape = op.operands[0].shape
    axis = op["axis"]
    direction = -1 if op["reverse"] else 1
    start = shape[axis] - 1 if op["reverse"] else 0
    sweep = Sweep(tiles, shape, lanes=int(_branches([op])))
    carried = _variables(tiles, op.operands, 1)

    def place(index: Index, back: int = 0) -> tuple[Index, Coordinate]:
        first = (index[axis].first - back) * direction + start
        moved = (*index[:axis], Coordinate(first, index[axis].step * direction), *index[axis + 1 :])
        return moved, tiles.position(moved, shape)

    def body(point: Point) -> None:
        index, at = place(point.index)
        terms = [tiles.get(value, point, index).spread(point.lanes) for value in op.operands]
        distance = 1
        while axis == sweep.axis and distance < point.lanes:  # a vector scans itself by doubling
            earlier = [term.shuffle([max(lane - distance, 0) for lane in range(point.lanes)]) for term in terms]
            reached = code.vector([lane >= distance for lane in range(point.lanes)], "i1")
            terms = _either(reached, combine(op, earlier, terms), terms)
            distance *= 2
        prefixes = [Variable(term) for term in terms]
        with code.when(point.index[axis].first > 0):
            if axis == sweep.axis:
                earlier = [variable.get() for variable in carried]
            else:
                _, behind = place(point.index, back=1)
                earlier = [tiles.read(outputs[value], value.element, behind, point) for value in op.results]
            _set(prefixes, combine(op, earlier, terms))
        for value, prefix, last in zip(op.results, prefixes, carried, strict=True):
            tiles.write(outputs[value], at, prefix.get(), point)
            last.set(prefix.get().lane(point.lanes - 1))

    sweep.run(body)
