"""Emits a kernel's function: the loop over programs, their control flow, and each step of their regions.

This is also where stored tiles get their buffers. A result takes over the buffer of an operand that dies in making it,
and a value that a loop will carry is made in the loop's own buffer, so an accumulator is never copied.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from tegula.backends.cpu import abi, work
from tegula.backends.cpu.code import Function, MemoryCell, Module, Term, Variable
from tegula.backends.cpu.dot import Epilogue, Extents, Trip, dot, with_epilogues
from tegula.backends.cpu.elements import memory
from tegula.backends.cpu.elements.conversions import kind_of, narrow
from tegula.backends.cpu.guards import write_guards
from tegula.backends.cpu.loops.copies import concatenate, copy, copy_flat
from tegula.backends.cpu.loops.nests import Nest, scan
from tegula.backends.cpu.loops.printing import print_values
from tegula.backends.cpu.loops.schedule import NestStep
from tegula.backends.cpu.loops.scratch import ScratchArray, size_of
from tegula.backends.cpu.loops.streams import Streams
from tegula.backends.cpu.loops.tiles import Point, Tiles
from tegula.backends.cpu.loops.transposition import turned_for
from tegula.backends.cpu.pool.system import nanoseconds
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of

Slot = ScratchArray | Variable  # where a loop or a branch keeps one of its results
_POLL = "tegula_poll"
_MOST_NESTS = 48  # in one function. LLVM's time grows with the square of a function's loops
_SHARE_OF_A_VECTOR = 0.25  # as which a nest of one vector counts, since it has no loop
_LIGHT_TRIP = 1024  # the work up to which counting each trip would show


class ProgramWriter:
    def __init__(self, kernel: Kernel, module: Module, symbol: str) -> None:
        self.code = code = Function(module, symbol, ["ptr", "i64", "i64", "ptr"], public=True)
        self.block, first, last, scratch = code.parameters
        self.tiles = Tiles(kernel, code, scratch)
        self.extents = Extents(self.tiles, kernel)
        self.messages: list[str] = []
        self.nests = 0.0
        self.asserts = any(op.name == "assert" for op in kernel.body.walk())
        self.loop: Op | None = None  # the innermost `for`
        self.started: dict[Value, Term] = {}  # for an accumulator that is not zeroed: whether it holds anything yet
        self.is_last_trip: dict[Op, Term] = {}  # for each `for`
        self.epilogues: dict[Op, tuple[Epilogue, Variable]] = {}  # for some dots, with whether the dot has run it
        self.rare: set[NestStep] = set()  # the nests that a dot nearly always replaces
        self.exit = code.label()
        self.failure = self.block.at(abi.FAILURE)
        self.grid = [code.load(self.block.at(axis, "i32"), "i32") for axis in range(3)]
        for number, value in enumerate(kernel.parameters):
            self.tiles.scalars[value] = self._argument(number, value)
        guards = Function(module, f"{symbol}_guards", ["ptr"], "i1")
        self._leave_unless(code.call(f"{symbol}_guards", [self.block], "i1"))
        self._programs(kernel.body, first, last)
        code.jump(self.exit)
        code.place(self.exit)
        code.finish()
        write_guards(guards, kernel)  # only now are they all known

    def _argument(self, number: int, parameter: Value) -> Term:
        slot = self.block.at(abi.ARGUMENTS + 8 * number)
        if parameter.element.is_float:
            return narrow(self.code.load(slot, "double"), parameter.element)
        return self.code.load(slot, "i64").resize(kind_of(parameter.element))

    def _programs(self, body: Region, first: Term, last: Term) -> None:
        """The place in the grid counts on like an odometer, since a division would cost a small program too much."""
        code = self.code
        x, y, _ = (side.resize("i64") for side in self.grid)
        place = [Variable(each.resize("i32")) for each in (first % x, first // x % y, first // x // y)]
        self.until_poll = Variable(code.constant(work.BETWEEN_POLLS))
        with code.loop(first, last) as self.number:
            self._stop_if_failed()
            self.place = [each.get() for each in place]
            self.region(body)
            self._count_work(work.work_outside_long_loops(body))
            carry = self.tiles.true
            for variable, now, side in zip(place, self.place, self.grid, strict=True):
                following = now + carry.resize("i32", signed=False)
                carry = following.equals(side)
                variable.set(carry.select(0, following))

    def _leave_unless(self, admitted: Term) -> None:
        """Every thread comes to the same verdict before it runs a program, so a refused launch has done nothing."""
        with self.code.when(~admitted):
            self.code.store(self.code.constant(abi.GUARD_BROKEN, "i32"), self.failure)
            self.code.leave(self.exit)

    # Regions and buffers

    def region(self, region: Region, slots: Sequence[Slot] = ()) -> None:
        """Emits the steps, and leaves the region's results in the slots, if there are any."""
        tiles = self.tiles
        steps, epilogues = with_epilogues(tiles.scheduler, region)
        own = [*region.arguments, *(value for step in steps for op in step.ops for value in op.results)]
        yielded = set(tiles.scheduler.sources(region.results))
        last_use: dict[Value, NestStep | None] = dict.fromkeys(region.arguments)
        for step in steps:
            last_use |= dict.fromkeys([*step.reads, *(value for op in step.ops for value in op.results)], step)
        dying: dict[NestStep | None, list[Value]] = {}
        for value in own:
            if value.shape and value not in yielded:
                dying.setdefault(last_use[value], []).append(value)
        homes = _homes(region.results, slots)
        streams = Streams(tiles, steps)
        self._release(dying.get(None, []))
        self.epilogues |= {each.dot: (each, Variable(tiles.true.like(0))) for each in epilogues}
        has_run = {step: self.epilogues[each.dot][1] for each in epilogues for step in each.steps}
        for step in steps:
            with self.code.when(~has_run[step].get()) if step in has_run else nullcontext():
                self._step(step, homes, dying.get(step, []), streams)
            self._release(dying.get(step, []))
        if slots:
            self._deliver(region.results, slots)
        self._release([value for value in own if value in yielded])

    def _release(self, values: Sequence[Value]) -> None:
        for value in values:
            buffer = self.tiles.buffers.get(value)
            if buffer and buffer.holder is value:
                buffer.holder = None
                if not buffer.reserved:
                    self.tiles.arena.give_back(buffer)

    def _claim(self, value: Value, home: ScratchArray | None, spare: Sequence[Value]) -> ScratchArray:
        """A buffer for a result. The spare values are those that it may overwrite as it is made."""
        held = [(each, self.tiles.buffers.get(each)) for each in spare if self._may_share(each, value)]
        free = [buffer for each, buffer in held if buffer and buffer.holder is each]
        if home and (home.holder is None or home in free):
            buffer = home
        else:
            buffer = next((each for each in free if not each.reserved), None) or self.tiles.allocate(value.type)
        buffer.holder = value
        self.tiles.buffers[value] = buffer
        return buffer

    def _may_share(self, one: Value, other: Value) -> bool:
        if any(self.tiles.scheduler.is_one_vector(each.shape) for each in (one, other)):
            return one.type == other.type
        return size_of(one.type) == size_of(other.type)

    def _deliver(self, values: Sequence[Value], slots: Sequence[Slot]) -> None:
        """Moves values into slots as if all at once: one that reads a slot about to be written is copied aside."""
        tiles = self.tiles
        moves = []
        aside = []
        for value, slot in zip(values, slots, strict=True):
            if isinstance(slot, Variable):
                slot.set(tiles.scalars[value])
            elif tiles.buffers.get(value) is not slot:
                moves.append((value, slot))
        overwritten = [slot for _, slot in moves]
        for number, (value, slot) in enumerate(moves):
            if any(tiles.buffers.get(source) in overwritten for source in tiles.scheduler.sources([value])):
                aside.append(Value(value.type))
                copy(tiles, value, self._claim(aside[-1], None, []))
                moves[number] = (aside[-1], slot)
        for value, slot in moves:
            copy(tiles, value, slot)
        self._release(aside)

    def _step(
        self, step: NestStep, homes: Mapping[Value, ScratchArray], dying: Sequence[Value], streams: Streams
    ) -> None:
        tiles = self.tiles
        op = step.ops[0]
        spare = [value for value in dying if step.reads.get(value)]
        if op.name in ("for", "while", "if"):
            self._control(op, homes, spare)
            return
        outputs = {}
        for each in step.ops:
            in_order = each.name not in ("reduce", "reshape", "scan", "concat")
            for value in each.results:
                stays_in_registers = step.shape and in_order and value in dying
                if value.shape and not stays_in_registers:
                    outputs[value] = self._claim(value, homes.get(value), spare if in_order else [])
        if step.shape:
            needed = self.extents.of_nest(step, outputs)
            with turned_for(tiles, step, outputs, needed) as written:
                self._nest(step, written, needed, streams)
        elif op.name == "dot":
            self._dot(op, outputs[op.result])
        elif op.name == "scan":
            scan(tiles, op, outputs, self._combine)
        elif op.name == "concat":
            concatenate(tiles, op, outputs[op.result])
        elif op.name == "reshape" and op.result.shape:  # of a concatenation, since any other is lazy or in a nest
            copy_flat(tiles, op.operands[0], outputs[op.result])
        else:
            self._execute(op, tiles.point())

    def _dot(self, op: Op, result: ScratchArray) -> None:
        tiles = self.tiles
        epilogue, has_run = self.epilogues.get(op, (None, None))
        finishes = tiles.true
        for loop in epilogue.loops if epilogue else ():
            finishes &= self.is_last_trip[loop]
        is_last = self.is_last_trip[self.loop] if self.loop else tiles.true
        trip = Trip(self.loop, self.started.get(op.operands[2], tiles.true), is_last, finishes)
        runs_epilogue = dot(tiles, op, result, trip, self.extents, epilogue)
        if epilogue and has_run and runs_epilogue.number != 0:
            has_run.set(runs_epilogue)
            self.rare.update(epilogue.steps)

    def _nest(
        self, step: NestStep, outputs: Mapping[Value, ScratchArray], needed: list[Term], streams: Streams
    ) -> None:
        tiles = self.tiles
        assert step.shape
        self.nests += _SHARE_OF_A_VECTOR if tiles.scheduler.is_one_vector(step.shape) else 1
        may_leave = any(inner.name in ("assert", "for") for op in step.ops for inner in op.walk())

        def emit() -> None:
            Nest(tiles, step, outputs, self._combine, needed, step in self.rare).emit(self._execute, streams)

        if self.nests <= _MOST_NESTS or may_leave:
            emit()
            return
        scalars = [value for op in step.ops for value in op.results if not value.shape]
        totals = {value: Variable(self.code.constant(0, kind_of(value.element))) for value in scalars}
        with self.code.outlined():
            emit()
            for value, total in totals.items():
                total.set(tiles.scalars[value])
        tiles.scalars |= {value: total.get() for value, total in totals.items()}

    # Ops on one vector, or on scalars

    def _execute(self, op: Op, point: Point) -> None:
        tiles = self.tiles
        result = None
        match op.name:
            case "program_id" | "num_programs":
                result = (self.place if op.name == "program_id" else self.grid)[op["axis"]]
            case "store":
                tiles.store(op, point)
            case "atomic" | "compare_exchange":
                addresses, second, value = (tiles.get(value, point) for value in op.operands)
                if op.name == "atomic":
                    result = memory.atomic(op, addresses.view("ptr"), second & point.live, value, point.lanes)
                else:
                    result = memory.compare_exchange(op, addresses.view("ptr"), point.live, second, value, point.lanes)
            case "assert":
                self._assert(op, (~tiles.get(op.operands[0], point) & point.live).any())
            case "print":
                print_values(tiles, op, self.place)
            case "barrier":
                pass  # a program is one thread
            case "inline_asm":  # the clock, since all other PTX has been expanded
                result = nanoseconds(self.code, time.CLOCK_MONOTONIC)
            case _:
                result = tiles.compute(op, point, point.index)
        if result and op.result.shape:
            point.define(op.result, result)
        elif result:
            tiles.scalars[op.result] = result

    def _combine(self, op: Op, earlier: Sequence[Term], later: Sequence[Term]) -> list[Term]:
        """The region is written for scalars, and its code serves vectors as well."""
        (region,) = op.regions
        self.tiles.scalars.update(zip(region.arguments, [*earlier, *later], strict=True))
        self.region(region)
        return [self.tiles.scalars[value] for value in region.results]

    def _assert(self, op: Op, fails: Term) -> None:
        code = self.code
        message = op.location.report(f"device-side assertion failed: {op['message']}".removesuffix(": "))
        if message not in self.messages:
            self.messages.append(message)
        with code.when(fails):
            number = code.constant(self.messages.index(message) + 1, "i32")
            earlier = MemoryCell(self.failure, "i32").compare_exchange(0, number, "monotonic")
            with code.when(earlier.equals(0)):  # only the first failure is reported
                code.store(self.number, self.block.at(abi.FAILED_PROGRAM))
            code.leave(self.exit)

    def _stop_if_failed(self) -> None:
        if self.asserts:
            self.code.leave_if(self.code.load(self.failure, "i32", volatile=True).differs(0), self.exit)

    def _count_work(self, amount: Term | int, waiting: bool = False) -> None:
        """Polls once enough work is done, and stops if the launch has failed or was interrupted."""
        code = self.code
        code.module.globals[_POLL] = f"declare extern_weak i32 @{_POLL}(ptr, i32) cold"
        left = self.until_poll.get() - amount
        self.until_poll.set(left)
        with code.when(left < 0, unlikely=True):
            self.until_poll.set(work.BETWEEN_POLLS)
            with code.when(code.effect("i1", 1, f"icmp ne ptr @{_POLL}, null")):
                failure = code.call(_POLL, [self.block, code.constant(waiting, "i32")], "i32")
                code.leave_if(failure.differs(0), self.exit)

    def _count_trip(self, loop: Op) -> None:
        if work.is_long(loop):
            self._count_work(work.work_of_trip(loop), work.may_wait(loop))

    # Control flow

    def _control(self, op: Op, homes: Mapping[Value, ScratchArray], spare: Sequence[Value]) -> None:
        tiles = self.tiles
        code = self.code
        initial = [] if op.name == "if" else op.operands[len(op.operands) - len(op.results) :]
        slots: list[Slot] = []
        for number, value in enumerate(op.results):
            if value.shape:
                reusable = [initial[number]] if initial and initial[number] in spare else []
                slots.append(self._claim(value, homes.get(value), reusable))
            else:
                slots.append(Variable(code.constant(0, kind_of(value.element))))
        unzeroed = _unzeroed(op) if op.name == "for" else []
        given = [number for number in range(len(initial)) if number not in unzeroed]
        self._deliver([initial[number] for number in given], [slots[number] for number in given])
        reserved = [(slot, slot.holder, slot.reserved) for slot in slots if isinstance(slot, ScratchArray)]
        for buffer, _, _ in reserved:
            buffer.holder = None
            buffer.reserved = True
        if op.name == "for":
            self._for(op, slots, unzeroed)
        elif op.name == "while":
            self._while(op, slots)
        else:
            then, otherwise = op.regions
            condition = tiles.scalars[op.operands[0]]
            code.branch(condition, lambda: self.region(then, slots), lambda: self.region(otherwise, slots))
        self._bind(op.results, slots, holding=False)
        for buffer, holder, before in reserved:
            buffer.holder = holder
            buffer.reserved = before

    def _bind(self, values: Sequence[Value], slots: Sequence[Slot], holding: bool = True) -> None:
        for value, slot in zip(values, slots, strict=True):
            if isinstance(slot, Variable):
                self.tiles.scalars[value] = slot.get()
            else:
                self.tiles.buffers[value] = slot
                slot.holder = value if holding else None

    def _while(self, op: Op, slots: Sequence[Slot]) -> None:
        test, body = op.regions
        with self.code.forever() as end:
            self._bind(test.arguments, slots, holding=False)
            self.region(test)
            self.code.leave_if(~self.tiles.scalars[test.results[0]], end)
            self._bind(body.arguments, slots)
            self.region(body, slots)
            self._count_trip(op)

    def _for(self, op: Op, slots: Sequence[Slot], unzeroed: Sequence[int]) -> None:
        code = self.code
        (body,) = op.regions
        signed = op.operands[0].element.is_signed
        start, stop, step = (self.tiles.scalars[value] for value in op.operands[:3])
        counter = Variable(start)
        outer = self.loop
        self.loop = op
        runs = start.compare("lt", stop, signed) & step.compare("gt", 0, signed)
        with code.when(~runs):
            self._deliver([op.operands[3 + number] for number in unzeroed], [slots[number] for number in unzeroed])
        with code.when(runs), self._stretches(op, counter, stop) as limit, code.forever() as end:
            if limit is stop:  # first, or LLVM would sink the trip's arithmetic past the poll, far from its loads
                self._count_trip(op)
            now = counter.get()
            self.tiles.scalars[body.arguments[0]] = now
            self.started |= {body.arguments[1 + number]: now.differs(start) for number in unzeroed}
            self.is_last_trip[op] = (stop - now).compare("le", step, signed=False)  # unlike a sum, it cannot overflow
            self._bind(body.arguments[1:], slots)
            self.region(body, slots)
            following = now + step
            counter.set(following)
            code.leave_if(self.is_last_trip[op] if limit is stop else following.equals(limit), end)
        self.loop = outer

    @contextmanager
    def _stretches(self, loop: Op, counter: Variable, stop: Term) -> Iterator[Term]:
        """Gives where the counter must stop next. A loop of light trips runs in stretches, and counts work between."""
        trip_work = work.work_of_trip(loop) if work.is_long(loop) else None
        steps_by_one = loop.operands[2].constant == 1 and loop.operands[0].element.bits >= 32
        if trip_work is None or trip_work > _LIGHT_TRIP or not steps_by_one:
            yield stop
            return
        with self.code.forever() as end:
            first = counter.get()
            left = stop - first
            most = work.BETWEEN_POLLS // trip_work
            trips = left.compare("lt", most, signed=False).select(left, most)
            yield first + trips
            self._count_work(trips.resize("i64") * trip_work)
            self.code.leave_if(trips.equals(left), end)


def _unzeroed(loop: Op) -> list[int]:
    """The carried tiles that start as zeros and that only a dot reads. Its first run can simply not read them."""
    (body,) = loop.regions
    users = users_of(body)
    summed = [op.operands[2] for op in body.ops if op.name == "dot" and len(users[op.operands[2]]) == 1]
    carried = enumerate(zip(loop.operands[3:], body.arguments[1:], strict=True))
    return [number for number, (initial, value) in carried if initial.constant == 0 and value in summed]


def _homes(results: Sequence[Value], slots: Sequence[Slot]) -> dict[Value, ScratchArray]:
    """The slot that each tile will end up in, as a result or as what a result is accumulated onto."""
    homes: dict[Value, ScratchArray] = {}
    for value, slot in zip(results, slots, strict=False):
        while isinstance(slot, ScratchArray) and value not in homes:
            homes[value] = slot
            if op := value.made_by("dot", "for", "while"):
                value = op.operands[op.results.index(value) - len(op.results)]
    return homes
