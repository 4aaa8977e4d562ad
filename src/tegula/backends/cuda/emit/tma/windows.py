"""Gathers a window's tile into shared memory through TMA's im2col mode.

The instruction takes the image coordinates at which the window lies for the box's first pixel, and the tap. The
hardware then moves the window on from pixel to pixel, across rows and images, between the corners that the map gives.
"""

from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.layout.indices import Index, IndexVariable
from tegula.backends.cuda.layout.shared_tiles import SharedTile, plus
from tegula.backends.cuda.tma.tensor_maps import MOST_AXES, NotOnHost, TensorMaps, box_rows
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Value
from tegula.ir.ops import Window
from tegula.ir.types import I64

# A float division cannot trap, so the compiler takes it out of every loop, which it never does with an integer one.
_QUOTIENT = """\
DEVICE u32 ptx_window_quotient(u32 pixel, u32 side) {
  const u32 estimate = (u64)pixel * (u32)(4294967295.0 / side) >> 32;  // right, or one too small
  return estimate + (pixel - estimate * side >= side);
}"""


def load_window(tiles: TileWriter, maps: TensorMaps, op: Op, tile: SharedTile, barrier: str, blocks: int) -> None:
    """With several `blocks`, each loads its share of the boxes for all of them."""
    window = Window.of(op.operands)
    rows = box_rows(tile, blocks)
    columns = tile.width // tile.element.size
    try:
        fits = len(window.shape) <= MOST_AXES and len(tile.shape) == 2 and tile.axis == 1
        if not (rows and fits and tiles.target.has_tma):
            raise NotOnHost
        pointer = maps.pointer(window, tile, rows, tiles.read, op.attributes)
    except NotOnHost:
        raise CompilationError(op.location.report("TMA cannot serve this window on this target")) from None
    name = _wrapper(tiles, len(window.tap), blocks)
    unsigned = "u64" if any(value.element == I64 for value in (window.starts[0], *window.tap)) else "u32"

    def read(value: Value) -> str:
        return tight(tiles.read(value))

    pairs = zip(window.tap, window.extents, strict=True)
    inside = tiles.bind("inside", "bool", " && ".join(f"({unsigned}){read(t)} < (u32){read(e)}" for t, e in pairs))
    taps = [f"{inside} ? {read(tap)} : 0" for tap in reversed(window.tap)]
    channel = read(window.starts[1])
    batch = read(window.shape[0])
    bands = tile.shape[0] // rows
    if window.starts[1].element == I64:
        channel = f"tma_coordinate({channel})"
    with tiles.each(bands * tile.shape[1] // columns // blocks) as box:
        slab, band = divmod(box * blocks + Index.of(IndexVariable("cluster_rank", blocks)), bands)
        rest = tiles.bind("pixel", unsigned, plus(f"({unsigned}){read(window.starts[0])}", band * rows))
        place = [f"add<int>({channel}, {slab * columns})"]
        for side, step, padding in reversed(list(zip(window.sides, window.steps, window.padding, strict=True))):
            quotient = f"{rest} / {read(side)}" if unsigned == "u64" else f"{_divider(tiles)}({rest}, {read(side)})"
            whole = rest
            rest = tiles.bind("pixel", unsigned, quotient)
            position = f"(int)({whole} - {rest} * {read(side)})"
            place.append(tiles.bind("at", "int", f"{position} * {read(step)} - {read(padding)}"))
        # The image after the last one is all zeros, which is what a tap outside the window reads.
        place.append(f"{inside} && {rest} < ({unsigned}){batch} ? (int){rest} : (int){batch}")
        to = plus("shared_base", tile.start, tile.unswizzled((band * rows, slab * columns)))
        tiles.line(f"{name}({', '.join([pointer, to, barrier, *place, *taps])});")


def _divider(tiles: TileWriter) -> str:
    """One thread issues every copy, and an integer division in its loop would take longer than a step's product."""
    return tiles.source.define("ptx_window_quotient", _QUOTIENT)


def _wrapper(tiles: TileWriter, rank: int, blocks: int) -> str:
    places = [f"x{axis}" for axis in range(rank + 2)]
    taps = [f"tap{axis}" for axis in range(rank)]
    inputs = ['"r"(to)', '"l"(map)', '"r"(barrier)', *(f'"r"({x})' for x in places), *(f'"h"({x})' for x in taps)]
    slots = [f"%{number}" for number in range(3, len(inputs))]
    instruction = f"cp.async.bulk.tensor.{rank + 2}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {{{', '.join(slots[:-rank])}}}], [%2], {{{', '.join(slots[-rank:])}}}"
    name = f"ptx_tma_load_window_{rank}d"
    if blocks > 1:
        name = f"{name}_multicast"
        instruction = f"{instruction}.multicast::cluster"
        operands += f", %{len(inputs)}"
        inputs.append(f'"h"((u16){(1 << blocks) - 1})')
    parameters = ", ".join([*(f"int {x}" for x in places), *(f"u16 {x}" for x in taps)])
    body = f'  asm volatile("{instruction} {operands};"\n               :: {", ".join(inputs)} : "memory");'
    header = f"DEVICE void {name}(const TensorMap* map, u32 to, u32 barrier, {parameters})"
    return tiles.source.define(name, f"{header} {{\n{body}\n}}")
