"""Copies between shared memory and arrays through TMA, one box at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tegula.backends.cuda.emit.shared_access import shifted, store_tile
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.indices import ZERO, Index, Point, Variable, placed
from tegula.backends.cuda.layouts import Layout
from tegula.backends.cuda.products import contiguous_axis
from tegula.backends.cuda.shared_tiles import SharedTile, plus, round_up
from tegula.backends.cuda.tensor_maps import MOST_AXES, NotOnHost, TensorMaps, box_rows, driver_order
from tegula.errors import CompilationError
from tegula.ir.nodes import Op
from tegula.ir.ops import Block
from tegula.ir.types import I64

_STAGING_BYTES = 32 * 1024


@dataclass
class Transfers:
    tiles: Tiles
    maps: TensorMaps
    staging: int | None = None  # where stores pass through. All share it, as one thread waits for all of them
    staging_bytes: int = 0

    def boxes(
        self, op: Op, tile: SharedTile, origin: Point, copy: Callable[[str, str, str], str], parts: int = 1
    ) -> None:
        """Emits `copy(map, shared address, coordinates)` for each box, or for this block's share of them."""
        tiles, block, order = self.tiles, Block.of(op.operands), driver_order(tile)
        rows, columns = box_rows(tile, parts), tile.width // tile.element.size
        try:
            if not (rows and tiles.target.is_hopper and len(order) == len(block.starts) <= MOST_AXES):
                raise NotOnHost
            pointer = self.maps.pointer(block, tile, rows, tiles.read, op.attributes)
        except NotOnHost:
            raise CompilationError(op.location.report("TMA cannot serve this block on this target")) from None
        bands = math.prod(tile.shape) // tile.shape[tile.axis] // rows
        with tiles.each(bands * tile.shape[tile.axis] // columns // parts) as box:
            slab, band = divmod(box * parts + Index.of(Variable("cluster_rank", parts)), bands)
            corner = placed((ZERO,) * len(order), tile.axis, slab * columns)
            corner = placed(corner, order[1], band * rows) if bands > 1 else corner
            coordinates = []
            for axis in order:
                start, within = tiles.read(block.starts[axis]), corner[axis] + origin[axis]
                start = f"tma_coordinate({start})" if block.starts[axis].element == I64 else start
                coordinates.append(start if within == ZERO else f"add<int>({tight(start)}, {within})")
            tiles.line(copy(pointer, plus("shared_base", tile.start, tile.unswizzled(corner)), ", ".join(coordinates)))

    def _wrapper(self, name: str, rank: int, parameters: str, instruction: str, inputs: list[str]) -> str:
        """`{map}` in the instruction stands for the map with its coordinates, which follow the other inputs."""
        slots = ", ".join(f"%{len(inputs) + 1 + axis}" for axis in range(rank))
        text = f"cp.async.bulk.tensor.{rank}d." + instruction.replace("{map}", f"[%{len(inputs)}, {{{slots}}}]")
        listed = ", ".join([*inputs, '"l"(map)', *(f'"r"(x{axis})' for axis in range(rank))])
        coordinates = ", ".join(f"int x{axis}" for axis in range(rank))
        header = f"DEVICE void {name}(const TensorMap* map, {parameters}, {coordinates})"
        return self.tiles.source.define(
            name, f'{header} {{\n  asm volatile("{text};"\n               :: {listed} : "memory");\n}}'
        )

    def load(self, op: Op, tile: SharedTile, barrier: str, blocks: int) -> None:
        rank, everyone = len(tile.shape), [f'"h"((u16){(1 << blocks) - 1})'] * (blocks > 1)
        instruction = "shared::cluster.global.mbarrier::complete_tx::bytes"
        instruction += ".multicast::cluster [%0], {map}, [%1], %2" if everyone else " [%0], {map}, [%1]"
        name = f"ptx_tma_load_{rank}d{'_multicast' * bool(everyone)}"
        self._wrapper(name, rank, "u32 to, u32 barrier", instruction, ['"r"(to)', '"r"(barrier)', *everyone])
        self.boxes(op, tile, (ZERO,) * rank, lambda map, to, at: f"{name}({map}, {to}, {barrier}, {at});", blocks)

    def store(self, op: Op) -> None:
        """The tile leaves in parts through two buffers, so that one is filled while TMA reads the other."""
        tiles, value = self.tiles, op.operands[-1]
        rank, layout = len(value.shape), tiles.layouts[op]
        tile = SharedTile(value.element, value.shape, max(contiguous_axis(op, tiles.addresses), 0))
        axis, part, part_layout = _cut(tile, layout)
        turns = value.shape[axis] // part.shape[axis]
        buffers, size = min(turns, 2), round_up(part.size, 1024)
        shares = self.staging is not None
        if self.staging is None or self.staging_bytes < buffers * size:
            self.staging_bytes = buffers * size
            self.staging = tiles.memory.allocate(
                buffers * size, 1024, "a store's staging", op.location, untouched=True
            ).start
        name = self._wrapper(
            f"ptx_tma_store_{rank}d", rank, "u32 from", "global.shared::cta.bulk_group {map}, [%0]", ['"r"(from)']
        )
        tiles.notes.add(op, "store: TMA" + f", in {turns} parts" * (turns > 1))
        if self._may_overwrite_itself(op):
            tiles.line(
                "if (thread == 0) tma_store_wait_all();  // an earlier iteration may have stored to the same place"
            )
        elif shares or tiles.loops:
            tiles.line("if (thread == 0) tma_store_wait_read<0>();")
        with tiles.steps(turns) as turn:
            origin = placed((ZERO,) * rank, axis, turn * part.shape[axis])
            buffer = part.at(str(turn % 2 * size + self.staging))
            if turns > 2:
                tiles.line(f"if ({turn} >= 2 && thread == 0) tma_store_wait_read<1>();")
            if turns > 2 or shares or tiles.loops:
                with tiles.only_if(f"{turn} != 1" if turns > 1 else "true"):
                    tiles.barrier()
            store_tile(tiles, buffer, part_layout, lambda point: tiles.read(value, shifted(point, origin)))
            tiles.line("fence_async_proxy();")
            tiles.barrier()
            with tiles.only_if("thread == 0"):
                self.boxes(op, buffer, origin, lambda map, source, at: f"{name}({map}, {source}, {at});")
                tiles.line("tma_store_commit();")

    def _may_overwrite_itself(self, store: Op) -> bool:
        """Whether two iterations may store to one place. TMA's stores complete in any order."""
        loops = [loop for loop in self.tiles.loops if loop.name != "each_program"]
        if len(loops) != 1 or loops[0].name != "for":
            return bool(loops)
        block, advance = Block.of(store.operands), partial(self.tiles.addresses.advance, loop=loops[0])
        steps = zip(map(advance, block.starts), store.operands[-1].shape, strict=True)
        moves_on = any(step is not None and abs(step.constant or 0) >= side for step, side in steps)
        return not (moves_on and advance(block.base) == 0)

    def finish(self) -> None:
        if self.staging is not None:
            self.tiles.line("if (thread == 0) tma_store_wait_read<0>();  // shared memory must outlive TMA's reads")


def _cut(tile: SharedTile, layout: Layout) -> tuple[int, SharedTile, Layout]:
    """The axis to cut along, with the largest part that fits a buffer and holds the same registers of every thread."""
    cuts = [(tile.axis, tile, layout)]
    for axis, side in enumerate(tile.shape) if layout.extents == tile.shape and tile.size > _STAGING_BYTES // 2 else ():
        unit = tile.width // tile.element.size if axis == tile.axis else 8
        for part in range(unit, side, unit):
            if side % part == 0 and (smaller := layout.resized(axis, part)):
                cuts.append((axis, replace(tile, shape=(*tile.shape[:axis], part, *tile.shape[axis + 1 :])), smaller))
    cuts = [cut for cut in cuts if box_rows(cut[1])]
    fitting = [cut for cut in cuts if cut[1].size <= _STAGING_BYTES // 2]
    return max(fitting, key=lambda cut: cut[1].size) if fitting else min(cuts, key=lambda cut: cut[1].size)
