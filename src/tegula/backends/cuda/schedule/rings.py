"""Feeds loads through a ring of stages in shared memory: puts in the ring's ops, and takes out the loads.

With a producer, a region only gains the ring's ops, and roles.py then moves the filling to another thread. Without one,
a `for` loop fills its own ring, some trips ahead:

    for trip in range(ahead): fill(trip)
    for trip in range(trips): wait; fill(trip + ahead); body

Equal loads that are only concatenated land side by side, as the parts of one tile, which one instruction can multiply.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.partition.clusters import cluster_size
from tegula.backends.cuda.schedule.dependences import Slice, behind, carry, operands_of
from tegula.backends.cuda.schedule.groups import Group
from tegula.backends.cuda.schedule.lookahead import concatenated
from tegula.backends.cuda.scheduled import MOST_PARTS
from tegula.backends.cuda.tma.tensor_maps import box_rows
from tegula.ir.builder import Builder, region_taking
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import types_of
from tegula.ir.types import Type
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.recompute import REARRANGING

TMA_COPIES = {"block_load": "copy_block", "window_load": "copy_window"}

Stage: TypeAlias = tuple[tuple[Type, ...], tuple[int, ...]]  # its tiles, and their contiguous axes


def multicasts(group: Group, load: Op, kernel: Kernel) -> bool:
    """Whether every block of the cluster loads the same tile, and can take an equal part of it."""
    blocks = cluster_size(kernel.body)
    if blocks == 1 or group.filler != "producer":
        return False
    # Blocks that share a loop's trips do not all make as many.
    if any(op.name == "reduce_scatter" for op in kernel.body.walk()):
        return False
    tile = SharedTile(load.result.element, load.result.shape, group.axes[group.loads.index(load)])
    return box_rows(tile, blocks) is not None and not _depends_on_rank(load, kernel)


def _depends_on_rank(load: Op, kernel: Kernel) -> bool:
    merged = merges(kernel.body)
    seen: set[Value] = set()
    pending = list(load.operands)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += merged.get(value, ())
            pending += value.op.operands if value.op else ()
    return any(value.made_by("cluster_rank") for value in seen)


def _parts_of(whole: Op) -> list[Op]:
    """The ops that a concatenation takes its operands from, and so on."""
    halves = [half.op for half in whole.operands if half.op] if whole.name == "concat" else []
    return [op for half in halves for op in (half, *_parts_of(half))]


class RingBuilder:
    """Its steps come in this order: `wait`, and then one of the two ways of filling."""

    def __init__(
        self, kernel: Kernel, group: Group, region: Region, ring_for: Callable[[Stage], Value], notes: Notes
    ) -> None:
        self.group = group
        self.region = region
        self.location = group.loads[0].location
        self.users = users_of(kernel.body)
        self.multicast = [multicasts(group, load, kernel) for load in group.loads]
        self.wholes = [self._whole_of(load) for load in group.loads]
        self.members = list(dict.fromkeys(self.wholes))  # the ops whose results are the stage's tiles
        self.axes = tuple(group.axes[self.wholes.index(member)] for member in self.members)
        self.ring = ring_for((tuple(member.result.type for member in self.members), self.axes))
        self.places = [self._place(load, whole) for load, whole in zip(group.loads, self.wholes, strict=True)]
        self.tf32 = [self._only_tf32(whole.result) for whole in self.wholes]
        # The loads as they were, since `wait` turns them into fetches.
        self.loads = [load.copy({}) for load in group.loads]
        self._explain(notes)

    def _whole_of(self, load: Op) -> Op:
        """The last concatenation that the load is a part of, if the copies can make that. Otherwise the load."""
        whole = load
        while (user := self._sole_concat(whole.result)) and (whole is load or user["axis"] == whole["axis"]):
            whole = user
        return whole if whole is not load and self._lands_in_parts(whole) else load

    def _sole_concat(self, tile: Value) -> Op | None:
        users = self.users.get(tile, [])
        return next((op for op in self.region.ops if op.name == "concat" and users == [op]), None)

    def _lands_in_parts(self, concat: Op) -> bool:
        parts = concatenated(concat.result)
        axes = {load.result: axis for load, axis in zip(self.group.loads, self.group.axes, strict=True)}
        first = parts[0]
        if first not in axes or any(part.type != first.type or axes.get(part) != axes[first] for part in parts):
            return False
        if len(parts) > MOST_PARTS or any(part.made_by("window_load") for part in parts):
            return False
        own = SharedTile(first.element, first.shape, axes[first])
        # Each part has to start a pattern of the whole's swizzle.
        is_unpadded = own.size == math.prod(first.shape) * first.element.size
        is_matrix = len(first.shape) >= 2 and math.prod(first.shape[:-2]) == 1 and first.shape[concat["axis"]] > 1
        has_no_other_use = all(self._sole_concat(op.result) for op in _parts_of(concat))
        return is_unpadded and is_matrix and has_no_other_use

    def _place(self, load: Op, whole: Op) -> dict[str, Any]:
        """The attributes that say where the load's copy goes."""
        place = {"tile": self.members.index(whole)}
        if whole is not load:
            parts = concatenated(whole.result)
            along = whole["axis"] - len(load.result.shape)
            place |= {"part": parts.index(load.result), "parts": len(parts), "along": along}
        return place

    def _explain(self, notes: Notes) -> None:
        for load, multicast, place in zip(self.loads, self.multicast, self.places, strict=True):
            how = "cp.async" if self.group.filler == "cp.async" else "TMA"
            if multicast:
                how += " multicast"
            if load.name == "window_load":
                how += " in im2col mode"
            how += f" into a ring of {self.group.stages} stages" if self.group.stages > 1 else " into shared memory"
            if self.group.filler == "producer":
                how += ", by a producer"
            if "parts" in place:
                how += f", as one of {place['parts']} parts of a tile"
            notes.add(load, f"load: {how}")

    def wait(self, first: bool = False) -> Op:
        """Puts the ring's tiles in the place of the loads: as they lie for a dot, and fetched for anything else.

        The wait comes before the first of the loads, or is the region's `first` op.
        """
        loads = self.members
        builder = Builder(Region(), self.location)
        wait = builder.emit("wait", [self.ring], types_of([load.result for load in loads]), axes=self.axes)
        self.region.ops.insert(0 if first else min(map(self.region.ops.index, self.group.loads)), wait)
        parts = {op for whole in loads for op in _parts_of(whole)}
        self.region.ops = [op for op in self.region.ops if op not in parts]
        replacements = {}
        for load, tile, axis in zip(loads, wait.results, self.axes, strict=True):
            tile.name = load.result.name
            for user in self.users.get(load.result, []):
                if isinstance(user, Op) and user.name == "stage" and user["axis"] in (-1, axis):
                    replacements[user.result] = tile
            load.name = "fetch"
            load.operands = [tile]
            load.attributes = {}
        self.region.substitute(replacements)
        self.region.ops = [op for op in self.region.ops if replacements.keys().isdisjoint(op.results)]
        users = users_of(self.region)
        self.region.ops = [op for op in self.region.ops if op not in loads or op.result in users]
        return wait

    def fill_before(self, wait: Op) -> None:
        """Fills the stage just before it is read. That is early only once a producer does it."""
        at = self.region.ops.index(wait)
        builder = Builder(Region(), self.location)
        copies: dict[Value, Value] = {}
        builder.region.ops += [op.copy(copies) for op in behind(operands_of(self.loads), self.region.ops[at:])]
        builder.emit("acquire", [self.ring])
        self._copy(builder, copies)
        self.region.ops[at:at] = builder.region.ops

    def fill_ahead(self, builder: Builder, loop: Op) -> list[Op]:
        """Emits the first trips' filling, and gives the ops with which the loop goes on."""
        trip = self.region.arguments[0]
        trips = loop.operands[1]
        ahead = self.group.ahead
        address = Slice.of(loop, operands_of(self.loads))
        state = [loop.operands[3 + at] for at in address.carried]
        with builder.inside(region_taking(types_of([trip, *state]))) as prologue:
            early, *early_state = prologue.arguments
            prologue.results = self._fill_if(builder, builder.compare("lt", early, trips), address, early, early_state)
        state = builder.loop([builder.like(bound, trip) for bound in (0, ahead, 1)], state, prologue)
        with builder.inside(Region()) as fill:
            if ahead == self.group.stages:
                builder.emit("commit", [self.ring])
            else:
                # Written so that nothing wraps, even for an unsigned counter.
                remains = builder.compare("gt", builder.binary("sub", trips, trip), ahead)
                state = [carry(loop, value) for value in state]
                self.region.results += self._fill_if(builder, remains, address, trip, state, ahead)
        return fill.ops

    def _fill_if(
        self, builder: Builder, condition: Value, address: Slice, trip: Value, state: list[Value], ahead: int = 0
    ) -> list[Value]:
        """Gives the state of the address's slice for the next filling."""
        with builder.inside(Region()) as fill:
            builder.emit("acquire", [self.ring])  # first, so that it can share the barrier of the wait
            copies = address.run(builder, builder.binary("add", trip, ahead), state)
            self._copy(builder, copies)
            fill.results = address.state_after(copies)
        state = builder.branch(condition, fill, Region([], [], list(state)))
        # Also when nothing was copied, so that `wait` always has the same number of later groups to leave pending.
        builder.emit("commit", [self.ring])
        return state

    def _copy(self, builder: Builder, copies: dict[Value, Value]) -> None:
        for number, load in enumerate(self.loads):
            operands = [copies.get(value, value) for value in load.operands]
            if self.group.filler == "cp.async":
                copy = builder.emit("copy", [*operands[:2], self.ring], **self.places[number])
            else:
                how = {**load.attributes, "multicast": self.multicast[number], "tf32": self.tf32[number]}
                copy = builder.emit(TMA_COPIES[load.name], [*operands, self.ring], **self.places[number], **how)
            copy.location = load.location

    def _only_tf32(self, tile: Value) -> bool:
        """Whether every use would round the tile to tf32, so that TMA may do it."""

        def rounds(user: Op | Region) -> bool:
            if not isinstance(user, Op):
                return False
            if user.name == "mma":
                return user["instruction"] != "fma" and user.operands[2] is not tile
            return self._only_tf32(user.result) if user.name in REARRANGING else user.attributes.get("tf32", False)

        return tile.element.name == "f32" and all(map(rounds, self.users.get(tile, [])))
