"""Copies between shared memory and arrays through TMA, one box at a time.

A box is at most 256 rows of one slab. A row of 128 bf16 is two slabs, so a tile of 128x128 is two boxes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.layout.indices import ZERO, Index, IndexVariable, Point, placed
from tegula.backends.cuda.layout.shared_tiles import SharedTile, plus
from tegula.backends.cuda.tma.tensor_maps import MOST_AXES, NotOnHost, TensorMaps, box_rows, driver_order
from tegula.errors import CompilationError
from tegula.ir.nodes import Op
from tegula.ir.ops import Block
from tegula.ir.types import I64
from tegula.passes.analysis.aliasing import writes

# What `createpolicy.fractional` gives for the whole of an access.
_POLICIES = {"evict_first": 0x12F0 << 48, "evict_last": 0x14F0 << 48}


@dataclass
class Transfers:
    tiles: TileWriter
    maps: TensorMaps

    def boxes(
        self, op: Op, tile: SharedTile, origin: Point, copy: Callable[[str, str, str], str], parts: int = 1
    ) -> None:
        """Emits `copy(map, shared address, coordinates)` for each box, or for this block's share of them."""
        tiles = self.tiles
        block = Block.of(op.operands)
        order = driver_order(tile)
        rows = box_rows(tile, parts)
        columns = tile.width // tile.element.size
        try:
            if not (rows and tiles.target.has_tma and len(order) == len(block.starts) <= MOST_AXES):
                raise NotOnHost
            pointer = self.maps.pointer(block, tile, rows, tiles.read, {} if writes(op) else op.attributes)
        except NotOnHost:
            raise CompilationError(op.location.report("TMA cannot serve this block on this target")) from None
        bands = math.prod(tile.shape) // tile.shape[tile.axis] // rows
        with tiles.each(bands * tile.shape[tile.axis] // columns // parts) as box:
            slab, band = divmod(box * parts + Index.of(IndexVariable("cluster_rank", parts)), bands)
            corner = placed((ZERO,) * len(order), tile.axis, slab * columns)
            corner = placed(corner, order[1], band * rows) if bands > 1 else corner
            coordinates = []
            for axis in order:
                start = tiles.read(block.starts[axis])
                within = corner[axis] + origin[axis]
                start = f"tma_coordinate({start})" if block.starts[axis].element == I64 else start
                coordinates.append(start if within == ZERO else f"add<int>({tight(start)}, {within})")
            tiles.line(copy(pointer, plus("shared_base", tile.start, tile.unswizzled(corner)), ", ".join(coordinates)))

    def _wrapper(self, name: str, rank: int, parameters: str, instruction: str, inputs: list[str]) -> str:
        """`{map}` in the instruction stands for the map with its coordinates, which follow the other inputs."""
        slots = ", ".join(f"%{len(inputs) + 1 + axis}" for axis in range(rank))
        text = instruction.replace("{map}", f"[%{len(inputs)}, {{{slots}}}]")
        listed = ", ".join([*inputs, '"l"(map)', *(f'"r"(x{axis})' for axis in range(rank))])
        coordinates = ", ".join(f"int x{axis}" for axis in range(rank))
        header = f"DEVICE void {name}(const TensorMap* map, {parameters}, {coordinates})"
        return self.tiles.source.define(
            name, f'{header} {{\n  asm volatile("{text};"\n               :: {listed} : "memory");\n}}'
        )

    def load(self, op: Op, tile: SharedTile, barrier: str, blocks: int) -> None:
        """With several `blocks`, each loads its share of the boxes for all of them."""
        rank = len(tile.shape)
        name = f"ptx_tma_load_{rank}d"
        instruction = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = "[%0], {map}, [%1]"
        inputs = ['"r"(to)', '"r"(barrier)']
        if blocks > 1:
            name += "_multicast"
            instruction += ".multicast::cluster"
            operands += ", %2"
            inputs.append(f'"h"((u16){(1 << blocks) - 1})')
        if eviction := op["eviction"]:
            name += f"_{eviction}"
            instruction += ".L2::cache_hint"
            operands += f", %{len(inputs)}"
            inputs.append(f'"l"({_POLICIES[eviction]:#x}ull)')
        self._wrapper(name, rank, "u32 to, u32 barrier", f"{instruction} {operands}", inputs)
        self.boxes(op, tile, (ZERO,) * rank, lambda map, to, at: f"{name}({map}, {to}, {barrier}, {at});", blocks)

    def store(self, op: Op, part: SharedTile, origin: Point) -> None:
        rank = len(origin)
        kind = op.attributes.get("kind")
        copy = "cp.reduce" if kind else "cp"
        operation = f".{kind}" if kind else ""
        instruction = f"{copy}.async.bulk.tensor.{rank}d.global.shared::cta{operation}.bulk_group {{map}}, [%0]"
        name = self._wrapper(f"ptx_tma_{kind or 'store'}_{rank}d", rank, "u32 from", instruction, ['"r"(from)'])
        self.boxes(op, part, origin, lambda map, source, at: f"{name}({map}, {source}, {at});")
