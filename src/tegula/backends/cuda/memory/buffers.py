"""Gives the tiles that lie in shared memory their shapes there, and says after which op each buffer is free.

A ring is one buffer. Each of its stages has room for all the tiles of a `wait`:

    stage 0: a, b | stage 1: a, b | stage 2: a, b
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.shared_tiles import SharedTile, round_up
from tegula.backends.cuda.partition.clusters import cluster_size
from tegula.backends.cuda.scheduled import filler_of
from tegula.backends.cuda.tma.tensor_maps import LONGEST_BOX
from tegula.errors import CompilationError
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS
from tegula.passes.analysis.recompute import REARRANGING

SWIZZLE_PERIOD = 1024  # bytes, on which a swizzled tile has to start
_BOX_ALIGNMENT = 128  # bytes


class Member(NamedTuple):
    tile: SharedTile
    offset: int  # in a stage


@dataclass(frozen=True)
class RingBuffer:
    members: list[Member]
    stage_bytes: int
    size: int  # of its own
    lender: Value | None  # an earlier ring whose memory it takes
    purpose: str  # for the error if it does not fit
    blocks: int  # of the cluster, that fill each stage together
    needs_fence: bool  # between the threads' own reads of a stage and TMA's next write, which no barrier orders
    groups_ahead: int  # of `cp.async`, that are committed before the first wait


@dataclass(frozen=True)
class Buffers:
    staged: dict[Value, SharedTile]
    rings: dict[Value, RingBuffer]
    freed_after: dict[Op, list[Value]]  # staged tiles and rings
    lingering: set[Op]  # the `stage` ops whose buffers an mma in flight may read even after a barrier


def plan_buffers(kernel: Kernel, layouts: Layouts) -> Buffers:
    ops = list(kernel.body.walk())
    stages = [op for op in ops if op.name == "stage"]
    staged = {op.result: _staged_tile(op, layouts) for op in stages}
    rings: dict[Value, RingBuffer] = {}
    for op in ops:
        if op.name == "ring":
            rings[op.result] = _plan_ring(op, kernel, rings)
    leaves_in_flight = any(op.name == "mma_wait" for op in ops)
    return Buffers(staged, rings, _lifetimes(kernel), set(stages) if leaves_in_flight else set())


def _staged_tile(stage: Op, layouts: Layouts) -> SharedTile:
    shape = stage.result.shape
    axis = stage["axis"]
    if axis < 0:
        # Any will do, so take one along which the threads hold neighbours.
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] > 1, layouts[stage].run(axis) > 1, axis))
    return SharedTile(stage.result.element, shape, axis)


# Rings


def _plan_ring(ring: Op, kernel: Kernel, earlier: dict[Value, RingBuffer]) -> RingBuffer:
    users = [op for op in kernel.body.walk() if ring.result in op.operands]
    waits = [op for op in users if op.name == "wait"]
    if len({(*(tile.type for tile in wait.results), wait["axes"]) for wait in waits}) != 1:
        raise CompilationError(ring.location.report("a ring needs waits that agree on its tiles"))
    members, stage_bytes = _stage_of(waits[0], kernel)
    for copy in users:
        if copy.attributes.get("parts", 1) > 1 and 0 <= copy["tile"] < len(members):
            # A copy fills whole slabs, so none may be wider than a part.
            tile, offset = members[copy["tile"]]
            part, _ = tile.part(0, copy["parts"], copy["along"])
            members[copy["tile"]] = Member(replace(tile, widest=part.width), offset)
    size = ring["stages"] * stage_bytes
    lender = None
    if rival := _rival(ring.result, kernel.body):
        # Of two rivals, the first takes room for either.
        other = rival.operands[0]
        assert other.op
        lender = other if other in earlier else None
        size = 0 if lender else max(size, other.op["stages"] * _stage_of(rival, kernel)[1])
    types = " and ".join(str(tile.type) for tile in waits[0].results)
    is_multicast = any(op.attributes.get("multicast") for op in users)
    uses_tma = ring["filled_by"] != "cp.async"
    return RingBuffer(
        members,
        stage_bytes,
        size,
        lender,
        purpose=f"{ring['stages']} stages of {types}",
        blocks=cluster_size(kernel.body) if is_multicast else 1,
        needs_fence=uses_tma and not all(_ends_in_wgmma(wait, kernel) for wait in waits),
        groups_ahead=0 if uses_tma else _groups_ahead(ring, kernel),
    )


def _stage_of(wait: Op, kernel: Kernel) -> tuple[list[Member], int]:
    """Where a stage's tiles lie, and its size."""
    members = []
    size = 0
    uses_tma = filler_of(wait) != "cp.async"
    for number, (value, axis) in enumerate(zip(wait.results, wait["axes"], strict=True)):
        # A swizzle would pad a single row to eight.
        is_row = math.prod(value.shape) == value.shape[axis] and value.shape[axis] * value.element.size % 16 == 0
        if is_row and uses_tma:
            is_row = _is_one_box(wait, number, kernel)
        tile = SharedTile(value.element, value.shape, axis, swizzled=not is_row)
        row_alignment = _BOX_ALIGNMENT if uses_tma else tile.alignment
        offset = round_up(size, row_alignment if is_row else SWIZZLE_PERIOD)
        members.append(Member(tile, offset))
        size = offset + tile.size
    return members, round_up(size, SWIZZLE_PERIOD)


def _is_one_box(wait: Op, number: int, kernel: Kernel) -> bool:
    """Whether TMA can fill that row of the stage in one copy."""
    copies = [
        op for op in kernel.body.walk() if wait.operands[0] in op.operands and op.attributes.get("tile") == number
    ]
    is_cut = any(op.attributes.get("multicast") or op.attributes.get("parts", 1) > 1 for op in copies)
    return not is_cut and math.prod(wait.results[number].shape) <= LONGEST_BOX


def _rival(ring: Value, body: Region) -> Op | None:
    """A wait for a ring that a block never uses if it uses this one, because they belong to the arms of one branch."""
    program = _consumers(body) or body
    declared = {op.result for op in body.ops if op.name == "ring" and op["filled_by"] != "cp.async"}
    waits = [op for op in program.walk() if op.name == "wait" and op.operands[0] in declared]
    for branch in (op for op in program.ops if op.name == "if"):
        sides = [_waits_only_in(arm, waits) for arm in branch.regions]
        for first, second in zip(*sides, strict=False):
            if ring is first.operands[0]:
                return second
            if ring is second.operands[0]:
                return first
    return None


def _waits_only_in(arm: Region, waits: list[Op]) -> list[Op]:
    """One wait for each ring that is read nowhere else."""
    inside = set(arm.walk())
    elsewhere = {wait.operands[0] for wait in waits if wait not in inside}
    by_ring = {wait.operands[0]: wait for wait in waits if wait.operands[0] not in elsewhere}
    return list(by_ring.values())


def _ends_in_wgmma(wait: Op, kernel: Kernel) -> bool:
    """Whether the wait for a `wgmma`, or the fence of a `stage`, shows that the tiles are read before their release."""
    users = users_of(kernel.body)
    ops = list(kernel.body.walk())
    later = ops[ops.index(wait) :]
    held = set(takewhile(lambda op: op.name != "release" or op.operands != wait.operands, later))

    @cache
    def is_seen_read(tile: Value) -> bool:
        return all(isinstance(user, Op) and user in held and shows_read(user) for user in users.get(tile, []))

    def shows_read(user: Op) -> bool:
        if user.name in ("fetch", "concat", *REARRANGING) or OPS[user.name].elementwise:
            return is_seen_read(user.result)
        return user.name == "stage" or user.attributes.get("instruction") == "wgmma"

    return all(map(is_seen_read, wait.results))


def _groups_ahead(ring: Op, kernel: Kernel) -> int:
    """It stays the same in the main loop, where each trip adds one group and takes one."""
    groups = 0
    for loop in (op for op in kernel.body.walk() if op.name == "for"):
        names = [op.name for op in loop.regions[0].ops if op.operands[:1] == [ring.result]]
        if "wait" not in names:
            groups += names.count("commit") * int(loop.operands[1].constant or 0)
    if not 1 <= groups <= ring["stages"]:
        raise CompilationError(ring.location.report("a ring needs a loop that fills some of its stages first"))
    return groups


# Lifetimes


def _consumers(body: Region) -> Region | None:
    return next((op.regions[1] for op in body.ops if op.name == "roles"), None)


def _lifetimes(kernel: Kernel) -> dict[Op, list[Value]]:
    freed_after: dict[Op, list[Value]] = {}
    consumers = _consumers(kernel.body)
    # Once the consumers have waited for all that a producer copied, its rings can be used again. In a persistent
    # kernel they never have, since it goes on to the next program.
    if consumers and consumers.ops and not any(op.name == "each_program" for op in consumers.walk()):
        for ring in (op.result for op in kernel.body.ops if op.name == "ring"):
            freed_after.setdefault(_last_use(ring, consumers.ops), []).append(ring)
    for region in kernel.body.regions():
        for at, op in enumerate(region.ops):
            if op.name == "stage" or (op.name == "ring" and (op["filled_by"] == "cp.async" or not consumers)):
                freed_after.setdefault(_last_use(op.result, region.ops[at:]), []).append(op.result)
    return freed_after


def _last_use(value: Value, ops: list[Op]) -> Op:
    """The last op that reads the value, or a view or a ring's tile of it, or that ends an mma of it. Else the first."""
    last = ops[0]
    aliases = {value}
    for op in ops:
        for inner in op.walk():
            if aliases.isdisjoint(inner.operands):
                continue
            if op.name not in REARRANGING:
                last = op
            if inner.name in (*REARRANGING, "wait") or inner.attributes.get("in_flight"):
                aliases.update(inner.results)
    return last
