"""Gives any elements of any value as a term: from a register, from scratch memory, or by computing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from tegula.backends.cpu.code import Function, Term, type_text
from tegula.backends.cpu.elements import memory
from tegula.backends.cpu.elements.arithmetic import elementwise, integer_arithmetic
from tegula.backends.cpu.elements.conversions import constant, from_stored, kind_of, stored_kind, to_stored
from tegula.backends.cpu.loops.leads import Lead
from tegula.backends.cpu.loops.schedule import Scheduler
from tegula.backends.cpu.loops.scratch import Arena, ScratchArray, size_of
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.ir.location import Location
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import Element, Shape, Type
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.forms import INDICES, source_axes

_SHORT_STEP = 4
_STREAM_AHEAD = 4096  # bytes


class Coordinate(NamedTuple):
    """Lane i is at `first + i * step` along an axis. After a gather, `first` is itself a vector."""

    first: Term
    step: int = 0

    def term(self, lanes: int) -> Term:
        if not self.step:
            return self.first
        return self.first + self.first.code.vector([lane * self.step for lane in range(lanes)])


Index: TypeAlias = tuple[Coordinate, ...]


class Ahead(NamedTuple):
    """What an access prefetches."""

    distance: Term  # in bytes from its own address
    level: int  # of the cache


@dataclass
class Point:
    """One vector of a nest."""

    index: Index
    lanes: int
    live: Term  # the lanes that are inside the tile
    known: dict[tuple[Value, Index], Term] = field(default_factory=dict)
    runs: dict[Op, Term] = field(default_factory=dict)  # for accesses known to be consecutive, their first pointer
    unmasked: set[Op] = field(default_factory=set)  # the loads whose runs hold the right values in every lane
    ahead: dict[Op, Ahead] = field(default_factory=dict)  # for the accesses that prefetch for themselves

    def define(self, value: Value, term: Term) -> None:
        self.known[value, self.index] = term


class Run(NamedTuple):
    """One vector of an access."""

    first: Term  # its first pointer
    follows: Term  # whether the other lanes follow that
    repeats: bool = False  # they follow by having the same address, and not the next ones


class Tiles:
    def __init__(self, kernel: Kernel, code: Function, scratch: Term) -> None:
        self.code = code
        self.scratch = scratch
        self.arena = Arena()
        self.addresses = Addresses(kernel)
        self.scheduler = Scheduler(kernel, self.addresses, code.machine.lanes)
        self.fuse = kernel.options.enable_fp_fusion
        self.parameters = kernel.parameters
        self.has_dot = any(op.name == "dot" for op in kernel.body.walk())
        self.scalars: dict[Value, Term] = {}
        self.buffers: dict[Value, ScratchArray] = {}
        self.notes: list[tuple[Location, str]] = []
        self.zero = Coordinate(code.constant(0))
        self.true = code.constant(1, "i1")

    def is_lazy(self, value: Value) -> bool:
        return value in self.scheduler.leaves

    def point(self, index: Sequence[Term] = ()) -> Point:
        """A single element."""
        return Point(tuple(map(Coordinate, index)), 1, self.true)

    def pointer(self, buffer: ScratchArray) -> Term:
        return buffer.local or self.scratch.at(buffer.offset)

    def allocate(self, type: Type) -> ScratchArray:
        size = size_of(type)
        if self.scheduler.is_one_vector(type.shape):
            return ScratchArray(0, size, local=self.code.stack(type_text(stored_kind(type.element), max(type.shape))))
        return self.arena.take(size)

    def position(self, index: Index, shape: Shape) -> Coordinate:
        """An element's place in a stored tile."""
        innermost = self.scheduler.innermost(shape)
        order = sorted(range(len(shape)), key=lambda axis: axis == innermost)
        sides = [self.scheduler.pitch(shape) if axis == innermost else side for axis, side in enumerate(shape)]
        strides = {axis: math.prod(sides[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
        parts = [(each, strides[axis]) for axis, each in enumerate(index)]
        first = sum((each.first * stride for each, stride in parts if each.first.number != 0), self.zero.first)
        return Coordinate(first, sum(each.step * stride for each, stride in parts))

    def get(self, value: Value, point: Point, index: Index | None = None) -> Term:
        if not value.shape:
            return self.scalars[value]
        index = point.index if index is None else index
        if (value, index) not in point.known:
            if value.op and self.is_lazy(value):
                point.known[value, index] = self.compute(value.op, point, index)
            else:
                place = self.position(index, value.shape)
                point.known[value, index] = self.read(self.buffers[value], value.element, place, point)
        return point.known[value, index]

    def compute(self, op: Op, point: Point, index: Index) -> Term:
        """The result of an op that has no effect but to read."""
        match op.name:
            case "constant":
                return constant(self.code, op["value"], op.result.element)
            case "arange":
                first, step = index[0]
                kind = kind_of(op.result.element)
                steps = self.code.vector([lane * step for lane in range(point.lanes if step else 1)], kind)
                return first.resize(kind) + steps
            case "broadcast" | "reshape" | "transpose":
                axes = source_axes(op) or ()
                return self.get(op.operands[0], point, tuple(index[axis] if axis >= 0 else self.zero for axis in axes))
            case "slice":
                moves = zip(index, op["starts"], op["steps"], strict=True)
                moved = tuple(Coordinate(each.first * step + start, each.step * step) for each, start, step in moves)
                return self.get(op.operands[0], point, moved)
            case "gather":
                source, indices = op.operands
                axis = op["axis"]
                signed = indices.element.is_signed
                chosen = self.get(indices, point, index).resize("i64", signed)
                if signed:
                    chosen = chosen.at_least(0)
                chosen = chosen.intrinsic("umin", source.shape[axis] - 1)  # a bad index must not leave the buffer
                return self.get(source, point, (*index[:axis], Coordinate(chosen), *index[axis + 1 :]))
            case "load":
                return self._load(op, point, index)
        return self._elementwise(op, [self.get(value, point, index) for value in op.operands])

    def _elementwise(self, op: Op, terms: Sequence[Term]) -> Term:
        if self._divides_an_index(op):  # without a sign to round by, a power of two takes one instruction and not four
            return integer_arithmetic(op.name, terms[0], terms[1], signed=False)
        return elementwise(op, terms, self.fuse)

    def _divides_an_index(self, op: Op) -> bool:
        """Whether it divides an integer that is never negative by a positive constant."""
        if op.name not in ("div", "rem") or op.result.element not in INDICES:
            return False
        dividend, divisor = op.operands
        return (divisor.constant or 0) > 0 and self.addresses.range_of(dividend).is_nonnegative

    # Scratch memory

    def read(self, buffer: ScratchArray, element: Element, place: Coordinate, point: Point) -> Term:
        code = self.code
        kind = stored_kind(element)
        first, step = place
        if first.lanes > 1 or abs(step) > _SHORT_STEP:
            offsets = point.live.select(place.term(point.lanes).resize("i32"), 0)
            pointers = self.pointer(buffer).at(offsets, kind)
            return from_stored(memory.gather(*pointers.together(self.true, code.constant(0, kind))), element)
        if step in (0, 1):
            run = code.load(self.pointer(buffer).at(first, kind), kind, point.lanes if step else 1)
            return from_stored(run, element)
        # For a short step, loading the whole span and picking from it is faster than a gather.
        lowest = min(step * (point.lanes - 1), 0)
        span = code.load(self.pointer(buffer).at(first + lowest, kind), kind, abs(step) * point.lanes)
        return from_stored(span.shuffle([lane * step - lowest for lane in range(point.lanes)]), element)

    def write(self, buffer: ScratchArray, place: Coordinate, term: Term, point: Point) -> None:
        term = to_stored(term).spread(point.lanes)
        live = point.live.spread(point.lanes)
        first, step = place
        if abs(step) > 1:
            memory.scatter(self.pointer(buffer).at(place.term(point.lanes), term.kind), live, term)
            return
        if step < 0:
            backwards = range(point.lanes)[::-1]
            first -= point.lanes - 1
            term = term.shuffle(backwards)
            live = live.shuffle(backwards)
        pointer = self.pointer(buffer).at(first, term.kind)
        if live.number != 1:  # the memory is this thread's own, so writing back what was there is as good as a mask
            term = live.select(term, self.code.load(pointer, term.kind, point.lanes))
        # LLVM would make a masked store of a choice between a new value and the old one. AMD's are very slow.
        self.code.store(term, pointer, volatile=not buffer.local)

    # Global memory

    def _run(self, op: Op, point: Point, index: Index, mask: Term) -> Run:
        """Proof is best. Next comes a test of the first lane, and last a test of them all."""
        if op in point.runs:
            return Run(point.runs[op], self.true)
        pointer = op.operands[0]
        axis = next((axis for axis, each in enumerate(index) if each.step), None)
        if axis is None or op.attributes.get("volatile"):
            return Run(self.code.null, self.true.like(0))
        runs = self.addresses.contiguity(pointer, axis)
        is_proven = runs == pointer.shape[axis] or runs % point.lanes == 0
        if is_proven and self.is_lazy(pointer):
            first = self.get(pointer, point, tuple(Coordinate(each.first) for each in index))
            return Run(first.view("ptr"), self.true)
        if (slope := self.usable_slope(op, axis)) is not None:
            lead = Lead(self.code, self.scheduler, self._element, self._elementwise, point.lanes)
            first = lead.first(pointer, tuple(each.first for each in index), axis)
            return Run(first.view("ptr"), lead.is_followed, repeats=slope == 0)
        addresses = self.get(pointer, point, index)
        stride = self.addresses.stride(pointer, axis)
        follows = self.true.like(is_proven and addresses.lanes > 1)
        if not is_proven and addresses.lanes > 1 and (stride is None or stride.constant in (None, 1)):
            follows = memory.is_run(addresses, mask, pointer.scalar.size)
        return Run(addresses.lane(0).view("ptr"), follows)

    def _prefetch(self, op: Op, point: Point, run: Run) -> None:
        # Single vectors may come in any order, which hides from the processor that they make up a stream.
        if self.scheduler.is_one_vector(op.operands[0].shape) and op.attributes.get("eviction") == "evict_first":
            self.code.prefetch(run.first.at(_STREAM_AHEAD))
        if op in point.ahead:
            distance, level = point.ahead[op]
            # From the end, since an unaligned run's first line has come with the tile beside it, and its last has not.
            for offset in reversed(range(point.lanes * op.operands[0].scalar.size - 1, -1, -CACHE_LINE)):
                self.code.prefetch(run.first.at(distance).at(offset), level)

    def usable_slope(self, op: Op, axis: int) -> int | None:
        """The slope of an access's addresses, if its lanes are consecutive or all load one element."""
        pointer = op.operands[0]
        slope = self.scheduler.slopes.along(pointer, axis)
        return slope if slope == pointer.scalar.size or (slope == 0 and op.name == "load") else None

    def short_step(self, op: Op, axis: int) -> int:
        """The elements between a load's lanes, if picking them from their whole span is faster than a gather, or 0."""
        pointer = op.operands[0]
        if op.name != "load" or op["volatile"] or not self.is_lazy(pointer):
            return 0
        stride = self.addresses.stride(pointer, axis)
        step = 0 if stride is None else stride.constant or 0
        return step if 1 < step <= _SHORT_STEP else 0

    def _element(self, value: Value, index: Sequence[Term]) -> Term:
        return self.get(value, self.point(index))

    def _pointers(self, op: Op, point: Point, index: Index) -> Term:
        """For use inside a branch, so what it computes is not remembered."""
        return self.get(op.operands[0], replace(point, known=dict(point.known)), index).view("ptr")

    def _load(self, op: Op, point: Point, index: Index) -> Term:
        mask = self.true if op in point.unmasked else self.get(op.operands[1], point, index) & point.live
        other = to_stored(self.get(op.operands[2], point, index))
        axis = next((axis for axis, each in enumerate(index) if each.step), None)
        if mask.number == 1 and axis is not None and (step := self.short_step(op, axis)):
            first = self.get(op.operands[0], point, tuple(Coordinate(each.first) for each in index)).view("ptr")
            span = self.code.load(first, other.kind, step * (point.lanes - 1) + 1)
            return from_stored(span.shuffle(range(0, span.lanes, step)), op.result.element)
        run = self._run(op, point, index, mask)
        self._prefetch(op, point, run)

        def together() -> Term:
            if run.repeats:
                return mask.select(memory.load_each(run.first, mask.any(), other.like(0)), other)
            return memory.load_run(run.first, mask, other, point.lanes)

        def apart() -> Term:
            return memory.load_each(self._pointers(op, point, index), mask, other, op["volatile"])

        if run.follows.number is None:
            loaded = self.code.choose(run.follows, together, apart, other.spread(point.lanes))
        else:
            loaded = together() if run.follows.number else apart()
        return from_stored(loaded, op.result.element)

    def store(self, op: Op, point: Point) -> None:
        mask = self.get(op.operands[1], point) & point.live
        data = to_stored(self.get(op.operands[2], point))
        run = self._run(op, point, point.index, mask)
        self._prefetch(op, point, run)
        self.code.branch(
            run.follows,
            lambda: memory.store_run(run.first, mask, data, point.lanes),
            lambda: memory.store_each(self._pointers(op, point, point.index), mask, data),
        )
