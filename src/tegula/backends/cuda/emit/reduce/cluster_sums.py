"""Adds up the partial sums of a cluster's blocks. Each block shows its own, and reads its share of all the others'."""

import math

from tegula.backends.cuda.emit.shared_access import element_of, pack_type, store_tile
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.layout.indices import moved, opaque
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.ir.nodes import Op


def emit_reduce_scatter(tiles: TileWriter, op: Op) -> None:
    (part,) = op.operands
    element = part.scalar
    share = op.result.shape[op["axis"]]
    blocks = part.shape[op["axis"]] // share
    layout = tiles.layout_of(op.result)
    axis = max(range(len(part.shape)), key=lambda axis: (layout.run(axis), axis))
    width = math.gcd(layout.run(axis), 16 // element.size)
    tile = tiles.scratch_buffer(SharedTile(element, part.shape, axis))
    store_tile(tiles, tile, tiles.layout_of(part), lambda point: tiles.read(part, point))
    tiles.line("order_cluster();")
    result = tiles.allocate(op.result)
    with tiles.each(layout.registers // width) as vector, tiles.each(blocks) as block:
        point = layout.point(vector, vector=(axis, width))
        address = tile.address(moved(point, op["axis"], opaque("cluster_rank", blocks) * share))
        kind = pack_type(element, width)
        packed = tiles.bind("part", kind, f"load_from_block<{kind}>(shared + {address}, {block})")
        with tiles.each(width) as within:
            total = result.at(moved(point, axis, within))
            addend = element_of(packed, within, width)
            added = f"{total} + {addend}" if element.is_float else f"add<int>({total}, {addend})"
            tiles.line(f"{total} = {block} == 0 ? {addend} : {added};")
    # No block may end, or use the buffer again, while another still reads it.
    tiles.line("order_cluster();")
    tiles.notes.add(op, "sum: finished through the shared memory of the cluster's blocks")
