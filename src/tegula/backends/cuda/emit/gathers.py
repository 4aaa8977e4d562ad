"""Gathers. One from the element whose index differs in constant bits knows its partner's register, lane or warp.

Any other puts the whole tile in shared memory.
"""

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, opaque, placed
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.legalize.butterflies import flipped_bits
from tegula.ir.nodes import Op


def emit_gather(tiles: TileWriter, op: Op) -> None:
    layout = tiles.layout_of(op.result)
    element = op.result.element
    flipped = flipped_bits(op)
    bits = flipped.constant if flipped else None
    buffer = SharedTile(element, (layout.registers, tiles.threads), 1, swizzled=False)
    # Only where all digits are binary does a flipped bit of an index flip one of a register's or a thread's number.
    is_binary = layout.extents == op.result.shape and (layout.registers * tiles.threads).bit_count() == 1
    if bits is None or not 0 <= bits < op.result.shape[op["axis"]] or not is_binary or buffer.size > tiles.memory.room:
        _emit_any_gather(tiles, op)
        return
    corner = placed((ZERO,) * len(layout.axes), op["axis"], ZERO + int(bits))
    registers, threads = (index.constant for index in layout.locate(corner))
    source = in_registers(tiles, op.operands[0], op.result)
    result = tiles.allocate(op.result)
    if threads >= WARP:
        buffer = tiles.scratch_buffer(buffer)
        with tiles.each(layout.registers) as register:
            tiles.line(f"store_shared(shared + {buffer.address((register, layout.thread))}, {source[register]});")
        tiles.barrier()
    with tiles.each(layout.registers) as register:
        other = opaque(f"({register} ^ {registers})", layout.registers, static=True)
        if threads >= WARP:
            partner = opaque(f"(thread ^ {threads})", tiles.threads)
            taken = f"load_shared<{c_type(element)}>(shared + {buffer.address((other, partner))})"
        else:
            taken = f"shuffle_xor({source[other]}, {threads})" if threads else source[other]
        tiles.line(f"{result[register]} = {taken};")


def _emit_any_gather(tiles: TileWriter, op: Op) -> None:
    source, indices = op.operands
    axis = op["axis"]
    side = source.shape[axis]
    held = in_registers(tiles, source)
    result = tiles.allocate(op.result)
    wide = "i64" if indices.element.is_signed else "u64"

    def wanted(register: Index) -> Point:
        point = result.layout.point(register)
        clamped = f"least<{wide}>(greatest<{wide}>({tiles.read(indices, point)}, 0), {side - 1})"
        return placed(point, axis, opaque(tiles.bind("index", "int", clamped), side))

    whole = SharedTile(source.element, source.shape, len(source.shape) - 1, swizzled=False)
    if whole.size <= tiles.memory.room:
        with tiles.each(result.layout.registers) as register:
            tiles.line(f"{result[register]} = {tiles.read_from(held, wanted(register))};")
        return
    tiles.notes.add(op, "gather: in several rounds, because shared memory cannot hold the tile")
    with (
        tiles.in_rounds(held, whole, tiles.memory.room // 2) as (part, window),
        tiles.each(result.layout.registers) as register,
    ):
        there, present = window(wanted(register))
        with tiles.only_if(present):
            tiles.line(f"{result[register]} = load_shared<{c_type(source.element)}>(shared + {part.address(there)});")
