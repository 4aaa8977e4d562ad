"""Starts the loads that no ring serves early too, into registers.

A scale, a gate or a page's number is loaded one trip ahead, and the loop carries it:

    x = load(0)
    for t in range(n): next = load(t + 1); body(x); x = next

Where there are few programs, a long row is also asked into L2 before that. This takes no registers, and is right
whatever the loop stores.

A short trip that only streams is left alone: NVRTC unrolls it, and ptxas then starts several trips' loads together.
"""

import math
from functools import cached_property

from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import Slice, behind, carry, has_dots, operands_of
from tegula.backends.cuda.schedule.groups import Group
from tegula.backends.cuda.schedule.lookahead import obstacle, spread_down_columns
from tegula.backends.cuda.schedule.ordering import Ordering
from tegula.backends.cuda.schedule.registers import BESIDE_TILES, Liveness, registers_of
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import effects_of
from tegula.ir.types import I32, I64, Type
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.recompute import recomputable

_BESIDE_DOTS = 16  # registers for loads in flight
_WITHOUT_DOTS = 32  # likewise
_SECTOR = 32  # bytes
_LONG_ROW = 2048  # bytes
_FEW_PROGRAMS = 288  # two for each multiprocessor of a large GPU
_SHORT_TRIP = 64  # ops
_LIGHT_TRIP = 40  # registers for tiles
_MANY_WARPS = 8
_LONGEST_CHAIN = 3  # of loads that give each other's addresses


class EarlyLoads:
    def __init__(self, kernel: Kernel, notes: Notes, liveness: Liveness) -> None:
        self.kernel = kernel
        self.notes = notes
        self.ordering = Ordering(kernel)
        self.liveness = liveness
        self.recomputed = recomputable(kernel)

    @cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.kernel)

    def start_early(self, builder: Builder, loop: Op, groups: list[Group], registers: int) -> None:
        """Emits what has to come before an innermost `for`, in which a thread may have that many registers."""
        body = loop.regions[0]
        trips = loop.operands[1].constant
        if trips is not None and trips < 3:
            return
        served = {load for group in groups for load in group.loads}
        # A producer is ahead anyway.
        produced = [load for group in groups if group.filler == "producer" for load in group.loads]
        served.update(Slice.of(loop, operands_of(produced)).ops)
        loads = [op for op in body.ops if op.name == "load" and op not in served]
        free = [load for load in loads if self._can_start_early(load, loop)]
        peak = self.liveness.peak(body)
        room = registers - peak - BESIDE_TILES
        # A scattered row takes fewer registers a trip ahead than it does where it is.
        scattered = [
            load for load in free if load.result in self.liveness.rows and _is_scattered_row(load, self.addresses)
        ]
        room = max(room, sum(map(self._registers_of, scattered)))
        if groups or has_dots(loop):
            self._prefetch(builder, loop, free, min(room, _BESIDE_DOTS))
            return
        if free == loads and len(body.ops) <= _SHORT_TRIP and not any(op.regions for op in body.ops):
            return
        self._warm_cache(builder, loop)
        # So many light warps hide each other's loads, and a few more registers would cost a multiprocessor a block.
        if self.kernel.options.num_warps >= _MANY_WARPS and peak <= _LIGHT_TRIP:
            return
        # A trip that waits for one load may as well wait for all.
        if free == loads and sum(map(self._registers_of, loads)) <= min(room, _WITHOUT_DOTS):
            self._prefetch(builder, loop, loads, room)

    def _warm_cache(self, builder: Builder, loop: Op) -> None:
        body = loop.regions[0]
        trip = body.arguments[0]
        loads = [op for op in body.ops if op.name == "load" and self._streams_rows(op, loop)]
        registers = sum(registers_of(load.result, self.kernel) for load in loads)
        if not loads or registers > 2 * _WITHOUT_DOTS:
            return
        head = Builder(Region(), loop.location)
        distance = 2 if 2 * registers <= _WITHOUT_DOTS else 1
        remains = head.compare("gt", head.binary("sub", loop.operands[1], trip), distance)
        remains = head.binary("and", remains, _has_few_programs(builder))
        copies = Slice.of(loop, operands_of(loads)).run(head, head.binary("add", trip, distance))
        for load in loads:
            pointer, mask = (copies.get(value, value) for value in load.operands[:2])
            mask = head.binary("and", mask, head.broadcast(remains, mask.shape))
            *rows, columns = pointer.shape
            step = _SECTOR // pointer.scalar.size
            sectors = (0,) * len(pointer.shape), (*rows, columns // step), (*(1 for _ in rows), step)
            head.location = load.location
            head.emit("prefetch", [head.slice(pointer, *sectors), head.slice(mask, *sectors)])
            self.notes.add(load, f"load: into L2 {'two trips' if distance == 2 else 'one trip'} ahead, in a small grid")
        body.ops[:0] = head.region.ops

    def _streams_rows(self, load: Op, loop: Op) -> bool:
        """Whether each trip reads many new contiguous bytes, at an address that is only arithmetic on its number."""
        pointer, mask, _ = load.operands
        size = pointer.scalar.size
        if math.prod(pointer.shape) * size < _LONG_ROW or load["volatile"]:
            return False
        address = Slice.of(loop, load.operands)
        moves = loop.regions[0].arguments[0] in operands_of(address.ops)
        is_plain = not address.carried and not any(effects_of(op) or op.regions for op in address.ops)
        if not (moves and is_plain and {pointer, mask} <= self.recomputed):
            return False
        return self.addresses.usual_contiguity(pointer, len(pointer.shape) - 1) * size % _SECTOR == 0

    def _can_start_early(self, load: Op, loop: Op) -> bool:
        address = Slice.of(loop, load.operands)
        # Only a load has a mask, which keeps it from running past the last trip.
        is_maskable = all(op.name == "load" or not effects_of(op) for op in address.ops)
        carries_tiles = any(loop.results[at].shape for at in address.carried)
        if carries_tiles or not is_maskable:
            return False
        if reason := obstacle(load, loop, self.ordering, self.kernel):
            self.notes.add(load, f"load: not started early, because {reason}")
        return not reason

    def _registers_of(self, load: Op) -> int:
        tile = load.result
        if tile not in self.liveness.rows or not tile.shape:
            return self.liveness.registers_of(tile)
        if _is_scattered_row(load, self.addresses):
            return tile.shape[0] // WARP
        distinct = math.prod(tile.shape) // self.addresses.constancy(tile, len(tile.shape) - 1)
        return min(self.liveness.registers_of(tile), distinct)

    def _is_packed(self, load: Op) -> bool:
        """Whether its elements come several to a word. Those that come one by one would be waited for, to be packed."""
        pointer = load.operands[0]
        widths = [self.addresses.vector_width(pointer, axis, 2) for axis in range(len(pointer.shape))]
        return load.result.element.size < 4 and 2 in widths

    def _prefetch(self, builder: Builder, loop: Op, loads: list[Op], room: int) -> None:
        body = loop.regions[0]
        # The load at the end of a chain goes one trip ahead, the one that gives its address two, and so on.
        for _ in range(_LONGEST_CHAIN):
            addressing = set(behind(operands_of(loads), body.ops))
            chosen = []
            costs = {load: self._registers_of(load) for load in loads if load not in addressing}
            for load in sorted(costs, key=costs.__getitem__):
                if costs[load] <= room:
                    room -= costs[load]
                    chosen.append(load)
                    self.notes.add(load, "load: one trip ahead, in registers")
                else:
                    self.notes.add(load, "load: not started early, because there are no registers to spare")
            if not chosen:
                return
            loads = _one_trip_ahead(builder, loop, chosen, packed=list(filter(self._is_packed, chosen)))


def _is_scattered_row(load: Op, addresses: Addresses) -> bool:
    """Whether a vector's elements each need a load of their own, and a warp can share them out in pairs."""
    pointer = load.operands[0]
    if pointer.shape not in ((64,), (128,)) or pointer.scalar.size != 4:
        return False
    # Contiguous ones too, where the row may start or end anywhere, as in a sequence of any length.
    return addresses.vector_width(pointer, 0, 2, load.operands[1]) == addresses.constancy(pointer, 0) == 1


def rows_across_lanes(program: Region, threads: int, addresses: Addresses) -> list[tuple[Value, Layout]]:
    """Layouts for the scattered rows that a loop loads a trip ahead of its dots.

    Each warp loads such a row once, and hands it out by shuffles. In the sum's layout, each lane would load a quarter.
    """
    seeds = []
    for loop in (op for op in program.walk() if op.name == "for" and has_dots(op)):
        body = loop.regions[0]
        for argument, value in zip(body.arguments[1:], body.results, strict=True):
            load = value.made_by("load")
            if load and _is_scattered_row(load, addresses) and argument in spread_down_columns(body):
                pairs = Factor(value.shape[0] // (2 * WARP)), Factor(WARP, 1), Factor(2)
                seeds.append((argument, Layout.build((pairs,), threads)))
    return seeds


def _has_few_programs(builder: Builder) -> Value:
    """More of them hide each other's waits, and what they asked for early would only crowd L2."""
    programs = builder.constant(1, I64)
    for axis in range(3):
        side = builder.value("num_programs", [], Type(I32), axis=axis)
        programs = builder.binary("mul", programs, builder.cast(side, I64))
    return builder.compare("le", programs, _FEW_PROGRAMS)


def _one_trip_ahead(builder: Builder, loop: Op, loads: list[Op], packed: list[Op]) -> list[Op]:
    """Makes the loop carry the loads' values. Gives the loads that their addresses now wait for."""
    body = loop.regions[0]
    trip = body.arguments[0]
    start, trips = loop.operands[:2]
    fetch = Slice.of(loop, [load.result for load in loads])
    initial = [loop.operands[3 + at] for at in fetch.carried]
    first = _run_if(builder, fetch, start, initial, builder.compare("gt", trips, start))
    # What the addresses take from the trip before is carried a second time, one trip further on.
    state = [carry(loop, value) for value in fetch.state_after(first)]
    head = Builder(Region(), loop.location)
    following = head.binary("add", trip, 1)
    ahead = _run_if(head, fetch, following, state, head.compare("lt", following, trips))
    body.results += fetch.state_after(ahead)
    arguments = {load.result: carry(loop, first[load.result]) for load in loads}
    body.substitute(arguments)
    for load in packed:
        head.emit("keep_packed", [arguments[load.result]])
    body.results += [ahead[load.result] for load in loads]
    body.ops = [*head.region.ops, *(op for op in body.ops if op not in loads)]
    carried = {ahead[load.result] for load in loads}
    return [op for op in head.region.ops if op.name == "load" and op.result not in carried]


def _run_if(builder: Builder, fetch: Slice, trip: Value, state: list[Value], condition: Value) -> dict[Value, Value]:
    """Runs the slice with the condition in every mask. A branch would have to wait for the loads at its end."""
    with builder.inside(Region()) as unmasked:
        copies = fetch.run(builder, trip, state)
    for op in unmasked.ops:
        if op.name == "load":
            op.operands[1] = builder.binary("and", op.operands[1], builder.broadcast(condition, op.result.shape))
        builder.region.ops.append(op)
    return copies
