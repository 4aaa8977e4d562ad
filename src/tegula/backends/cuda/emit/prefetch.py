"""Asks L2 for the sectors of a tile. Nothing arrives in registers, so any thread may ask for any of them."""

from tegula.backends.cuda.emit.global_access import liveness
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import owning
from tegula.backends.cuda.layouts import blocked
from tegula.ir.nodes import Op

_PREFETCH = """\
DEVICE void ptx_prefetch_l2(const void* address, bool live) {
  asm volatile("{\\n.reg .pred p;\\nsetp.ne.b32 p, %1, 0;\\n@p prefetch.global.L2 [%0];\\n}"
               :: "l"(address), "r"((int)live));
}"""


def emit_prefetch(tiles: Tiles, op: Op) -> None:
    pointer = op.operands[0]
    layout = blocked(pointer.shape, tiles.threads)
    name = tiles.source.define("ptx_prefetch_l2", _PREFETCH)
    with tiles.each(layout.registers) as register:
        point = layout.point(register)
        tiles.line(f"{name}({tiles.read(pointer, point)}, {liveness(tiles, op, point, owning(layout))});")
