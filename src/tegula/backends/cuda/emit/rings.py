"""The ring's ops, for each way of filling it.

             acquire                        wait                          release
cp.async     a barrier of the block         its group, then a barrier     nothing
tma          a barrier of the block         the stage's `full` mbarrier   nothing
producer     the stage's `empty` mbarrier   the stage's `full` mbarrier   each warp arrives on `empty`
"""

import math

from tegula.backends.cuda.emit.global_access import vector_of
from tegula.backends.cuda.emit.shared_access import shifted
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.tma.boxes import Transfers
from tegula.backends.cuda.emit.tma.windows import load_window
from tegula.backends.cuda.emit.writer import all_of, inside, owning
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import SharedTile, plus
from tegula.backends.cuda.memory.buffers import SWIZZLE_PERIOD
from tegula.errors import CompilationError
from tegula.ir.nodes import Op

_LONG_ROW = 64  # bytes


class Ring:
    """Has a method for each of the ring's ops. Three cursors go round: for filling, for reading and for releasing."""

    def __init__(self, tiles: TileWriter, transfers: Transfers, op: Op) -> None:
        self.tiles = tiles
        self.transfers = transfers
        self.stages = op["stages"]
        self.filler = op["filled_by"]
        self.buffer = tiles.buffers.rings[op.result]
        self.blocks = self.buffer.blocks
        allocation = tiles.memory.allocate(self.buffer.size, SWIZZLE_PERIOD, self.buffer.purpose, op.location)
        tiles.allocations[op.result] = allocation
        self.start = tiles.allocations[self.buffer.lender or op.result].start
        self.stage = ""  # of the last acquire
        self.barrier = ""  # that it signals

        self.filling = tiles.source.name("filling")
        self.reading = tiles.source.name("reading")
        self.releasing = tiles.source.name("releasing")
        cursors = [self.filling, self.reading]
        if self.filler == "producer":
            cursors.append(self.releasing)
        tiles.line(f"Cursor<{self.stages}> {', '.join(cursors)};")
        if self.filler != "cp.async":
            self._set_up_barriers(op)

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
        return self.tiles.bind("stage", "u32", plus(self.start, f"{cursor}.slot * {self.buffer.stage_bytes}"))

    def _tile(self, op: Op) -> SharedTile:
        if not (0 <= op["tile"] < len(self.buffer.members) and self.stage):
            raise CompilationError(op.location.report(f"no acquired stage has a tile {op['tile']}"))
        member = self.buffer.members[op["tile"]]
        if op.name != "copy_window" and (op["part"] >= op["parts"] or member.tile.shape[op["along"]] % op["parts"]):
            raise CompilationError(op.location.report(f"the tile has no part {op['part']} of {op['parts']}"))
        return member.tile.at(plus(self.stage, member.offset))

    @property
    def _issuer(self) -> str:
        return "thread == 0" if self.filler == "tma" else "true"

    def _wait_until_empty(self) -> None:
        self.tiles.line(f"barrier_wait({self.empty} + 8 * {self.filling}.slot, {self.filling}.phase ^ 1);")

    def _wait_until_full(self) -> None:
        tiles = self.tiles
        if self.filler == "cp.async":
            tiles.line(f"cp_async_wait<{self.buffer.groups_ahead - 1}>();")
            if tiles.uses_wgmma:
                tiles.line("fence_async_proxy();")
            tiles.barrier()
        else:
            tiles.line(f"barrier_wait({self.full} + 8 * {self.reading}.slot, {self.reading}.phase);")

    def acquire(self, op: Op) -> None:
        tiles = self.tiles
        if self.filler == "producer":
            self._wait_until_empty()
        elif self.buffer.needs_fence:
            tiles.line("fence_async_proxy();")
            tiles.barrier()
        elif not op["follows_barrier"]:
            tiles.barrier()
        self.stage = self._stage_at(self.filling)
        if self.filler != "cp.async":
            self.barrier = tiles.bind("filled", "u32", f"{self.full} + 8 * {self.filling}.slot")
            expected = sum(math.prod(member.tile.shape) * member.tile.element.size for member in self.buffer.members)
            with tiles.only_if(self._issuer):
                tiles.line(f"barrier_expect({self.barrier}, {expected});")
        tiles.line(f"{self.filling}.advance();")

    def copy_block(self, op: Op) -> None:
        part, _ = self._tile(op).part(op["part"], op["parts"], op["along"])
        with self.tiles.only_if(self._issuer):
            self.transfers.load(op, part, self.barrier, self.blocks if op["multicast"] else 1)

    def copy_window(self, op: Op) -> None:
        blocks = self.blocks if op["multicast"] else 1
        with self.tiles.only_if(self._issuer):
            load_window(self.tiles, self.transfers.maps, op, self._tile(op), self.barrier, blocks)

    def copy(self, op: Op) -> None:
        tiles = self.tiles
        tile = self._tile(op)
        part, corner = tile.part(op["part"], op["parts"], op["along"])
        layout = self.tiles.layouts[op]
        pointer, mask, _ = op.operands
        axis, width = vector_of(tiles, op, layout)
        size = width * tile.element.size
        if size < 4 or (width > 1 and axis != tile.axis) or pointer.shape != part.shape:
            raise CompilationError(
                op.location.report("cp.async needs 4 aligned bytes along the tile's contiguous axis")
            )
        tiles.copied_bytes[size] += math.prod(part.shape) * tile.element.size
        # A warp's narrow copies cover only a part of a row's line, whose rest the next ones will need.
        has_lines = size < 16 and tiles.addresses.usual_contiguity(pointer, axis) * tile.element.size >= _LONG_ROW
        prefetch = ".L2::128B" if has_lines else ""
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{prefetch} [%0], [%1], {size}, %2;"
        body = f'  asm volatile("{text}" :: "r"(to), "l"(from), "r"(live ? {size} : 0) : "memory");'
        name = f"ptx_cp_async_{size}{'_by_lines' * has_lines}"
        tiles.source.define(name, f"DEVICE void {name}(u32 to, const void* from, bool live) {{\n{body}\n}}")
        with tiles.each(layout.registers // width) as vector:
            point = layout.point(vector, vector=(axis, width))
            address = tiles.read(pointer, point)
            live = tiles.read(mask, point)
            with tiles.only_if(all_of(owning(layout), inside(point, part.shape))):
                tiles.line(f"{name}(shared_base + {tile.address(shifted(point, corner))}, {address}, {live});")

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
        for value, member in zip(op.results, self.buffer.members, strict=True):
            tiles.homes[value] = member.tile.at(plus(stage, member.offset))

    def release(self, op: Op) -> None:
        if self.filler != "producer":
            return
        tiles = self.tiles
        barrier = f"{self.empty} + 8 * {self.releasing}.slot"
        if self.buffer.needs_fence:
            tiles.line("fence_async_proxy();")
        tiles.line("__syncwarp();")  # one lane arrives for its whole warp
        if self.blocks > 1:
            tiles.line(f"if (thread % 32 < {self.blocks}) barrier_arrive_on({barrier}, thread % 32);")
        else:
            tiles.line(f"if (thread % 32 == 0) barrier_arrive({barrier});")
        tiles.line(f"{self.releasing}.advance();")

    def drain(self, op: Op) -> None:
        with self.tiles.each(self.stages if self.filler == "producer" else 0):
            self._wait_until_empty()
            self.tiles.line(f"{self.filling}.advance();")
