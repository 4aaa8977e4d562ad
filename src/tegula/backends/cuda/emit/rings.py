"""The ring's ops, for each way of filling it.

             acquire                        wait                          release
cp.async     a barrier of the block         its group, then a barrier     nothing
tma          a barrier of the block         the stage's `full` mbarrier   nothing
producer     the stage's `empty` mbarrier   the stage's `full` mbarrier   each warp arrives on `empty`
"""

import math
from dataclasses import dataclass
from itertools import takewhile

from tegula.backends.cuda.emit.global_access import vector_of
from tegula.backends.cuda.emit.mma.products import uses_wgmma
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.tma.boxes import Transfers
from tegula.backends.cuda.emit.tma.windows import load_window
from tegula.backends.cuda.emit.writer import Registers, all_of, inside, owning
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import SharedTile, plus, round_up
from tegula.backends.cuda.partition.clusters import cluster_size
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Region, Value
from tegula.passes.analysis.recompute import REARRANGING


@dataclass
class _Member:
    tile: SharedTile
    offset: int  # in a stage


def _stage_of(wait: Op) -> tuple[list[_Member], int]:
    """Where a stage's tiles lie, and its size."""
    ring = wait.operands[0].op
    assert ring
    members = []
    size = 0
    for value, axis in zip(wait.results, wait["axes"], strict=True):
        # A swizzle would pad a single row to eight.
        is_row = math.prod(value.shape) == value.shape[axis] and value.shape[axis] * value.element.size % 16 == 0
        tile = SharedTile(value.element, value.shape, axis, swizzled=not (is_row and ring["filled_by"] == "cp.async"))
        members.append(_Member(tile, round_up(size, 1024 if tile.swizzled else tile.alignment)))
        size = members[-1].offset + tile.size
    return members, round_up(size, 1024)


def _rival(ring: Value, body: Region) -> Op | None:
    """A wait for a ring that a block never uses if it uses this one, because they belong to the arms of one branch."""
    program = next((op.regions[1] for op in body.ops if op.name == "roles"), body)
    declared = {op.result for op in body.ops if op.name == "ring" and op["filled_by"] != "cp.async"}
    waits = [op for op in program.walk() if op.name == "wait" and op.operands[0] in declared]
    for branch in (op for op in program.ops if op.name == "if"):
        sides = []
        for arm in branch.regions:
            inside = set(arm.walk())
            elsewhere = {wait.operands[0] for wait in waits if wait not in inside}
            sides.append({wait.operands[0]: wait for wait in waits if wait.operands[0] not in elsewhere})
        for first, second in zip(*(side.values() for side in sides), strict=False):
            if ring in (first.operands[0], second.operands[0]):
                return second if ring is first.operands[0] else first
    return None


class Ring:
    def __init__(self, tiles: Tiles, transfers: Transfers, op: Op) -> None:
        self.tiles = tiles
        self.transfers = transfers
        self.op = op
        self.stages = op["stages"]
        self.filler = op["filled_by"]
        users = [user for user in tiles.users.get(op.result, []) if isinstance(user, Op)]
        waits = [user for user in users if user.name == "wait"]
        if len({(*(tile.type for tile in wait.results), wait["axes"]) for wait in waits}) != 1:
            raise CompilationError(op.location.report("a ring needs waits that agree on its tiles"))
        self.blocks = cluster_size(tiles.kernel.body) if any(user.attributes.get("multicast") for user in users) else 1
        self.members, self.stage_bytes = _stage_of(waits[0])
        self._allocate(op, waits[0])
        self.filling, self.reading, self.releasing = map(tiles.source.name, ("filling", "reading", "releasing"))
        cursors = [self.filling, self.reading] + [self.releasing] * (self.filler == "producer")
        tiles.line(f"Cursor<{self.stages}> {', '.join(cursors)};")
        self.stage = self.barrier = ""  # of the last acquire
        # Neither a barrier nor an arrival keeps TMA's next write behind a thread's own read of the stage.
        self.fences = self.filler != "cp.async" and not all(map(self._ends_in_wgmma, waits))
        if self.filler != "cp.async":
            self._set_up_barriers(op)

    def _allocate(self, op: Op, wait: Op) -> None:
        """Of two rivals, the first takes room for either."""
        tiles = self.tiles
        size = self.stages * self.stage_bytes
        taken = None
        if (rival := _rival(op.result, tiles.kernel.body)) and (other := rival.operands[0].op):
            taken = tiles.homes.get(other.result)
            size = 0 if taken else max(size, other["stages"] * _stage_of(rival)[1])
        purpose = f"{self.stages} stages of {' and '.join(str(value.type) for value in wait.results)}"
        self.allocation = tiles.memory.allocate(size, 1024, purpose, op.location)
        self.start = taken.name if isinstance(taken, Registers) else str(self.allocation.start)
        tiles.name_scalar(op.result, self.start)

    def _ends_in_wgmma(self, wait: Op) -> bool:
        """Whether the wait for a `wgmma` shows that the tiles have been read, before their stage is given up."""
        ops = list(self.tiles.kernel.body.walk())
        later = ops[ops.index(wait) :]
        held = set(takewhile(lambda op: op.name != "release" or op.operands != wait.operands, later))

        def is_seen_read(tile: Value) -> bool:
            for user in self.tiles.users.get(tile, []):
                if user not in held or not isinstance(user, Op):
                    return False
                passes_on = user.name in ("fetch", *REARRANGING)
                if not (is_seen_read(user.result) if passes_on else user.attributes.get("instruction") == "wgmma"):
                    return False
            return True

        return all(map(is_seen_read, wait.results))

    def _set_up_barriers(self, op: Op) -> None:
        tiles = self.tiles
        start = tiles.memory.allocate(16 * self.stages, 8, "a ring's barriers", op.location).start
        self.full = tiles.bind("full", "u32", f"shared_base + {start}")
        self.empty = tiles.bind("empty", "u32", f"{self.full} + {8 * self.stages}")
        with tiles.only_if("thread == 0"):
            with tiles.each(self.stages) as slot:
                tiles.line(f"barrier_init({self.full} + {slot * 8}, 1);")
                tiles.line(f"barrier_init({self.empty} + {slot * 8}, {tiles.threads // WARP * self.blocks});")
            tiles.line("fence_barrier_init();")
        tiles.line("sync_cluster();" if self.blocks > 1 else "__syncthreads();")

    def _stage_at(self, cursor: str) -> str:
        return self.tiles.bind("stage", "u32", plus(self.start, f"{cursor}.slot * {self.stage_bytes}"))

    def _tile(self, op: Op) -> SharedTile:
        if not (0 <= op["tile"] < len(self.members) and self.stage):
            raise CompilationError(op.location.report(f"no acquired stage has a tile {op['tile']}"))
        member = self.members[op["tile"]]
        return member.tile.at(plus(self.stage, member.offset))

    @property
    def _issuer(self) -> str:
        return "thread == 0" if self.filler == "tma" else "true"

    def _wait_until_empty(self) -> None:
        self.tiles.line(f"barrier_wait({self.empty} + 8 * {self.filling}.slot, {self.filling}.phase ^ 1);")

    def _groups_ahead(self) -> int:
        """The groups of copies that are committed before the first wait. Each trip adds one and takes one."""
        groups = 0
        for loop in (op for op in self.tiles.kernel.body.walk() if op.name == "for"):
            names = [op.name for op in loop.regions[0].ops if op.operands[:1] == [self.op.result]]
            if "wait" not in names:
                groups += names.count("commit") * int(loop.operands[1].constant or 0)
        if not 1 <= groups <= self.stages:
            raise CompilationError(self.op.location.report("a ring needs a loop that fills some of its stages first"))
        return groups

    def _wait_until_full(self) -> None:
        tiles = self.tiles
        if self.filler == "cp.async":
            tiles.line(f"cp_async_wait<{self._groups_ahead() - 1}>();")
            if uses_wgmma(tiles):
                tiles.line("fence_async_proxy();")
            tiles.barrier()
        else:
            tiles.line(f"barrier_wait({self.full} + 8 * {self.reading}.slot, {self.reading}.phase);")

    def acquire(self, op: Op) -> None:
        tiles = self.tiles
        if self.filler == "producer":
            self._wait_until_empty()
        else:
            if self.fences:
                tiles.line("fence_async_proxy();")
            tiles.barrier(needed=self.fences)
        self.stage = self._stage_at(self.filling)
        if self.filler != "cp.async":
            self.barrier = tiles.bind("filled", "u32", f"{self.full} + 8 * {self.filling}.slot")
            expected = sum(math.prod(member.tile.shape) * member.tile.element.size for member in self.members)
            with tiles.only_if(self._issuer):
                tiles.line(f"barrier_expect({self.barrier}, {expected});")
        tiles.line(f"{self.filling}.advance();")

    def copy_block(self, op: Op) -> None:
        with self.tiles.only_if(self._issuer):
            self.transfers.load(op, self._tile(op), self.barrier, self.blocks if op["multicast"] else 1)

    def copy_window(self, op: Op) -> None:
        blocks = self.blocks if op["multicast"] else 1
        with self.tiles.only_if(self._issuer):
            load_window(self.tiles, self.transfers.maps, op, self._tile(op), self.barrier, blocks)

    def copy(self, op: Op) -> None:
        tiles = self.tiles
        tile = self._tile(op)
        layout = self.tiles.layouts[op]
        pointer, mask, _ = op.operands
        axis, width = vector_of(tiles, op, layout)
        size = width * tile.element.size
        if size < 4 or (width > 1 and axis != tile.axis) or pointer.shape != tile.shape:
            raise CompilationError(
                op.location.report("cp.async needs 4 aligned bytes along the tile's contiguous axis")
            )
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, %2;"
        body = f'  asm volatile("{text}" :: "r"(to), "l"(from), "r"(live ? {size} : 0) : "memory");'
        name = f"ptx_cp_async_{size}"
        tiles.source.define(name, f"DEVICE void {name}(u32 to, const void* from, bool live) {{\n{body}\n}}")
        with tiles.each(layout.registers // width) as vector:
            point = layout.point(vector, vector=(axis, width))
            address = tiles.read(pointer, point)
            live = tiles.read(mask, point)
            with tiles.only_if(all_of(owning(layout), inside(point, tile.shape))):
                tiles.line(f"{name}(shared_base + {tile.address(point)}, {address}, {live});")

    def commit(self, op: Op) -> None:
        if self.filler == "cp.async":
            self.tiles.line("cp_async_commit();")

    def wait(self, op: Op) -> None:
        tiles = self.tiles
        if op["again"]:
            stage = self._stage_at(self.releasing)
        else:
            self._wait_until_full()
            stage = self._stage_at(self.reading)
            tiles.line(f"{self.reading}.advance();")
        for value, member in zip(op.results, self.members, strict=True):
            tiles.homes[value] = member.tile.at(plus(stage, member.offset))

    def release(self, op: Op) -> None:
        if self.filler == "producer":
            barrier = f"{self.empty} + 8 * {self.releasing}.slot"
            line = self.tiles.line
            if self.fences:
                line("fence_async_proxy();")
            line("__syncwarp();")
            if self.blocks > 1:
                line(f"if (thread % 32 < {self.blocks}) barrier_arrive_on({barrier}, thread % 32);")
            else:
                line(f"if (thread % 32 == 0) barrier_arrive({barrier});")
            line(f"{self.releasing}.advance();")

    def drain(self, op: Op) -> None:
        with self.tiles.each(self.stages if self.filler == "producer" else 0):
            self._wait_until_empty()
            self.tiles.line(f"{self.filling}.advance();")
