"""The loop scheduler. For each loop, in this order:

1. The loads that suit shared memory are put in groups, and each group gets a ring (rings.py).
2. The other loads start a trip ahead, in registers (prefetch.py).
3. Products are left in flight (overlap.py), or the loop is rotated (rotation.py).
4. Each stage is released after its last reader (waits.py).
"""

from dataclasses import replace
from functools import partial

from tegula.backends.cuda.mma.warpgroups import most_registers
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import LOOPS, Nesting, is_innermost
from tegula.backends.cuda.schedule.groups import Group, group_loads
from tegula.backends.cuda.schedule.held_factors import hold_factors
from tegula.backends.cuda.schedule.lookahead import depth_of
from tegula.backends.cuda.schedule.overlap import keep_in_flight, only_accumulates, overlap_within_trip
from tegula.backends.cuda.schedule.persistence import may_wait_for_others, shares_out_evenly
from tegula.backends.cuda.schedule.prefetch import EarlyLoads
from tegula.backends.cuda.schedule.registers import BESIDE_TILES, Liveness, consumer_budget
from tegula.backends.cuda.schedule.rings import RingBuilder, Stage, multicasts
from tegula.backends.cuda.schedule.roles import BESIDE_PRODUCED_TILES
from tegula.backends.cuda.schedule.rotation import (
    NotRotated,
    Rotation,
    is_chained,
    plan_rotation,
    registers_when_overlapped,
    rotate,
)
from tegula.backends.cuda.schedule.waits import hold_waits_back, release_after_readers
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.types import I32, Type

_ROOM_FOR_RINGS = 200 * 1024  # bytes


def schedule_loops(kernel: Kernel, notes: Notes, thrifty: bool) -> None:
    """A `thrifty` schedule does nothing that would hold more in registers."""
    if any(op.name in LOOPS for op in kernel.body.walk()):
        _LoopScheduler(kernel, notes, thrifty).run()


class _LoopScheduler:
    def __init__(self, kernel: Kernel, notes: Notes, thrifty: bool) -> None:
        self.kernel = kernel
        self.notes = notes
        self.nesting = Nesting(kernel.body)
        self.liveness = Liveness(kernel)
        self.groups = group_loads(kernel, notes, self.liveness, thrifty)
        self.early_loads = EarlyLoads(kernel, notes, self.liveness)
        self.is_produced = any(group.filler == "producer" for groups in self.groups.values() for group in groups)
        available = consumer_budget(kernel) if self.is_produced else most_registers(kernel)
        self.registers = 0 if thrifty else available
        self.budget = self.registers - BESIDE_PRODUCED_TILES
        self.rings: dict[object, Value] = {}  # filled by TMA, by their kind
        self.released: set[Op] = set()  # the waits whose stages something else releases

    def run(self) -> None:
        loops = [op for op in self.nesting.region_of if op.name == "for" and is_innermost(op)]
        loops = [loop for loop in loops if depth_of(loop, self.kernel) >= 2 or loop.regions[0] in self.groups]
        rotations = {loop: rotation for loop in loops if (rotation := self._plan_rotation(loop))}
        self._hold_factors(loops)
        if rotations:
            self._ask_for_persistence(next(iter(rotations)))
        self._fill_in_place(self.groups.keys() - {loop.regions[0] for loop in loops})
        for loop in loops:
            self._schedule(loop, rotations.get(loop))
        self.kernel.body.ops[:0] = [ring.op for ring in self.rings.values() if ring.op]
        self._release_stages()
        for loop in loops:
            # In other loops, no gain has been measured.
            if any(op.name == "block_reduce" for op in loop.regions[0].ops):
                hold_waits_back(loop.regions[0])

    def _fill_in_place(self, regions: set[Region]) -> None:
        """For the loads outside `for` loops, or under their branches. Each group has a ring to itself."""
        groups = [(region, group) for region in self.groups if region in regions for group in self.groups[region]]
        for number, (region, group) in enumerate(groups):
            ring = RingBuilder(self.kernel, group, region, partial(self._ring, group, ("alone", number)), self.notes)
            ring.fill_before(ring.wait())

    def _release_stages(self) -> None:
        for region in self.kernel.body.regions():
            for wait in [op for op in region.ops if op.name == "wait" and op not in self.released]:
                if _is_produced(wait):
                    release_after_readers(wait, region)

    def _hold_factors(self, loops: list[Op]) -> None:
        """Only where a block has its multiprocessor to itself, so that more registers cost nothing."""
        if self.kernel.options.num_warps < 8 or not self.is_produced:
            return
        bodies = [loop.regions[0] for loop in loops if is_chained(loop.regions[0])]
        # It gains less than an overlap, so it leaves a wider margin.
        spare = {
            body: self.registers - BESIDE_TILES - registers_when_overlapped(body, self.liveness) for body in bodies
        }
        if not spare:
            return
        for stage in hold_factors(self.kernel, self.nesting, spare):
            self.notes.add(stage, "load: held in registers for the loop's products")

    def _ask_for_persistence(self, loop: Op) -> None:
        """Groups that take turns have their multiprocessor to themselves, so no other block hides a program's ends."""
        options = self.kernel.options
        if options.persistent or options.binding_hints or options.launch_cooperative_grid:
            return
        if may_wait_for_others(self.kernel.body):
            return
        # The rings cannot be used again for the stores, which need a little room of their own.
        sizes = [sum(group.size for group in groups) for groups in self.groups.values()]
        lasting = sum(group.size for group in self.groups.get(self.kernel.body, ()))
        if lasting + max(sizes) <= _ROOM_FOR_RINGS and shares_out_evenly(self.kernel.body):
            self.kernel.options = replace(options, persistent=True)
            self.notes.add(loop, "programs: one after another in each block, so that the producer loads for the next")

    def _plan_rotation(self, loop: Op) -> Rotation | None:
        """Also gives the trailing products' loads a group of their own."""
        body = loop.regions[0]
        groups = self.groups.get(body, [])
        if not (groups and is_chained(body)):
            return None
        product = next(op for op in reversed(body.ops) if op.name == "mma")
        try:
            if [group.filler for group in groups] != ["producer"] or groups[0].stages < 2:
                raise NotRotated("a producer does not fill all of the loop's rings")
            rotation = plan_rotation(loop, groups[0], self.kernel, self.liveness, self.budget)
        except NotRotated as reason:
            if product["instruction"] == "wgmma":
                self.notes.add(product, f"dot: not put off to the next trip, because {reason}")
            return None
        self.notes.add(product, "dot: put off to the next trip, and the groups of warps take turns")
        groups[:] = groups[0].split(rotation.trailing_loads)
        return rotation

    def _ring(self, group: Group, kind: object, stage: Stage) -> Value:
        """Barriers are set up once, at the start. Groups of one kind, with like tiles, take turns in one ring."""
        tiles = [(load.result.type, multicasts(group, load, self.kernel)) for load in group.loads]
        # Like loads make other tiles where they are concatenated otherwise.
        key = (kind, group.stages, group.filler, group.axes, stage, *tiles)
        builder = Builder(Region(), group.loads[0].location)
        ring = builder.value("ring", [], Type(I32), stages=group.stages, filled_by=group.filler)
        ring.name = "ring"
        return ring if group.filler == "cp.async" else self.rings.setdefault(key, ring)

    def _schedule(self, loop: Op, rotation: Rotation | None) -> None:
        body = loop.regions[0]
        groups = self.groups.get(body, [])
        before = Builder(Region(), loop.location)
        after = Builder(Region(), loop.location)
        if depth_of(loop, self.kernel) >= 2:
            self.early_loads.start_early(before, loop, groups, self.registers)
        rings = [
            RingBuilder(self.kernel, group, body, partial(self._ring, group, number), self.notes)
            for number, group in enumerate(groups)
        ]
        before.region.ops += [ring.ring.op for ring in rings if ring.group.filler == "cp.async" and ring.ring.op]
        waits = [ring.wait(first=bool(ring.group.ahead)) for ring in rings]
        fills: list[Op] = []
        for ring, wait in zip(rings, waits, strict=True):
            if ring.group.ahead:
                fills += ring.fill_ahead(before, loop)
            else:
                ring.fill_before(wait)
        if rings and all(group.stages > 1 for group in groups) and only_accumulates(body):
            keep_in_flight(after, loop, [wait.operands[0] for wait in waits if _is_produced(wait)])
            self.released.update(waits)
            body.ops += fills  # into the stage of the trip before, whose products are now done
        else:
            if not rotation and any(map(_is_produced, waits)):
                overlap_within_trip(body, self.liveness, self.budget)
            at = sum(bool(group.ahead) for group in groups)
            body.ops[at:at] = fills
        if rotation:
            self.released.update(rotate(before, loop, rotation))
        else:
            before.region.ops.append(loop)
        ops = self.nesting.region_of[loop].ops
        at = ops.index(loop)
        ops[at : at + 1] = [*before.region.ops, *after.region.ops]


def _is_produced(wait: Op) -> bool:
    ring = wait.operands[0].made_by("ring")
    return bool(ring and ring["filled_by"] == "producer")
