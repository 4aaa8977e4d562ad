"""What lets a tile arrive a trip early: in L2, or in registers that the loop carries."""

from tegula.backends.cuda.emit.global_access import liveness
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers, owning
from tegula.backends.cuda.layout.layouts import blocked
from tegula.ir.nodes import Op
from tegula.ir.types import I1

_PREFETCH = """\
DEVICE void ptx_prefetch_l2(const void* address, bool live) {
  asm volatile("{\\n.reg .pred p;\\nsetp.ne.b32 p, %1, 0;\\n@p prefetch.global.L2 [%0];\\n}"
               :: "l"(address), "r"((int)live));
}"""


def emit_prefetch(tiles: TileWriter, op: Op) -> None:
    """Nothing arrives in registers, so any thread may ask for any sector."""
    pointer = op.operands[0]
    layout = blocked(pointer.shape, tiles.threads)
    name = tiles.source.define("ptx_prefetch_l2", _PREFETCH)
    with tiles.each(layout.registers) as register:
        point = layout.point(register)
        tiles.line(f"{name}({tiles.read(pointer, point)}, {liveness(tiles, op, point, owning(layout))});")


def emit_keep_packed(tiles: TileWriter, op: Op) -> None:
    home = tiles.homes.get(op.operands[0])
    if not isinstance(home, Registers):
        return
    per_word = 4 // home.type.element.size
    # Elements that were loaded one by one would have to be waited for, to be packed.
    runs = [home.layout.run(axis) for axis in range(len(home.type.shape)) if home.type.shape[axis] > 1]
    if runs and runs[-1] % per_word == 0 and home.type.element != I1:
        tiles.line(f"pin((u32(&)[{home.layout.registers // per_word}]){home.name});")
