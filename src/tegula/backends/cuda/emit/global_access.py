"""Loads and stores through pointers. Each is one predicated instruction, so that none needs a branch."""

import math
from functools import partial

from tegula.backends.cuda.emit.indexing import run_start
from tegula.backends.cuda.emit.shared_access import pack, pack_type, unpack
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import all_of, inside, owning
from tegula.backends.cuda.layout.access_widths import widest_access
from tegula.backends.cuda.layout.assignment import best_vector
from tegula.backends.cuda.layout.indices import ZERO, Point, placed
from tegula.backends.cuda.layout.layouts import Layout
from tegula.ir.nodes import Op

_LOAD_CACHES = ".ca", ".cg", ".cs", ".cv"
_STORE_CACHES = ".wb", ".cg", ".cs", ".wt"
PREDICATED = '"{{\\n.reg .pred p;\\nsetp.ne.b32 p, %{}, 0;\\n@p {};\\n}}"'


def vector_of(tiles: TileWriter, op: Op, layout: Layout) -> tuple[int, int]:
    """The axis and the width of the access's vectors in a layout."""
    pointer, mask = op.operands[:2]
    most = widest_access(op, tiles.target)
    runs = [math.gcd(most, layout.run(axis)) for axis in range(len(layout.axes))]
    widths = [tiles.addresses.vector_width(pointer, axis, run, mask) for axis, run in enumerate(runs)]
    width = max(widths, default=1)
    if math.prod(pointer.shape) > 1 and op.name != "copy":
        reason = _why_not_wider(tiles, op, width)
        tiles.notes.add(op, f"{op.name}: {width * pointer.scalar.size} bytes at a time{reason}")
    return widths.index(width) if widths else 0, width


def _why_not_wider(tiles: TileWriter, op: Op, width: int) -> str:
    pointer, mask = op.operands[:2]
    if width * pointer.scalar.size == 16:
        return ""
    if width == widest_access(op, tiles.target):
        return f", because {tiles.target.name} has no wider atomic of this kind"
    axis, possible = best_vector(op, tiles.addresses, tiles.target)
    if possible > width or math.prod(pointer.shape) <= tiles.threads:
        return ", because a thread holds no more neighbours"
    if tiles.addresses.contiguity(pointer, axis) % (2 * width):
        return ", because longer runs are not known to be contiguous"
    if tiles.addresses.constancy(mask, axis) % (2 * width):
        return ", because the mask may change within a longer run"
    return ", because longer runs are not known to be aligned"


def liveness(tiles: TileWriter, op: Op, point: Point, *conditions: str) -> str:
    mask = "true" if op.name == "compare_exchange" else tight(tiles.read(op.operands[1], point))
    return all_of(*conditions, inside(point, op.operands[0].shape), mask)


def _instruction(tiles: TileWriter, op: Op, count: int, bits: int) -> str:
    """The PTX that moves `count` words with the op's hints."""
    loads = op.name == "load"
    hint = ""
    if op["cache"] in (_LOAD_CACHES if loads else _STORE_CACHES):
        hint = op["cache"]
    elif op["eviction"]:
        hint = f".L1::{op['eviction']}"
    if op in tiles.unchanging:
        hint = f"{hint}.nc" if hint in _LOAD_CACHES else f".nc{hint}"
    space = ".volatile.global" if op.attributes.get("volatile") else f".global{hint}"
    vector = f".v{count}" if count > 1 else ""
    word = ".u8" if bits == 8 else f".b{bits}"
    return ("ld" if loads else "st") + space + vector + word


def _mover(tiles: TileWriter, op: Op, size: int) -> str:
    """Defines the function that loads or stores `size` bytes."""
    loads = op.name == "load"
    count = max(size // 4, 1)
    bits = min(size, 4) * 8
    instruction = _instruction(tiles, op, count, bits)
    name = "ptx_" + instruction.replace(".L1::", "_").replace(".", "_")
    slots = ", ".join(f"%{at}" for at in range(count))
    if count > 1:
        slots = f"{{{slots}}}"
    # A byte travels in a register of 16 bits. What is not loaded keeps its value.
    held = f"Pack<u{max(bits, 16)}, {count}>"
    letter = "r" if bits == 32 else "h"
    constraint = f"+{letter}" if loads else letter
    words = ", ".join(f'"{constraint}"(words.at[{at}])' for at in range(count))
    rest = '"l"(address), "r"((int)live)'
    if loads:
        text = PREDICATED.format(count + 1, f"{instruction} {slots}, [%{count}]")
        operands = f": {words} : {rest}"
    else:
        text = PREDICATED.format(count + 1, f"{instruction} [%{count}], {slots}")
        operands = f':: {words}, {rest} : "memory"'
    initial = "{{bit_cast<u8>(value)}}" if bits == 8 else f"bit_cast<{held}>(value)"
    lines = [
        f"template <class T> DEVICE void {name}({'T&' if loads else 'T'} value, const void* address, bool live) {{",
        f"  {held} words = {initial};",
        f"  asm volatile({text}",
        f"               {operands});",
    ]
    if loads:
        lines.append(f"  value = bit_cast<T>({'(u8)words.at[0]' if bits == 8 else 'words'});")
    return tiles.source.define(name, "\n".join([*lines, "}"]))


def emit_load(tiles: TileWriter, op: Op) -> None:
    layout = tiles.layouts[op]
    pointer, _, other = op.operands
    element = op.result.element
    axis, width = vector_of(tiles, op, layout)
    result = tiles.allocate(op.result, layout)
    load = _mover(tiles, op, width * element.size)
    with tiles.each(layout.registers // width) as vector:
        point = layout.point(vector, vector=(axis, width))
        address = tiles.read(pointer, point)
        # Threads that read a changing value each for themselves could disagree, and part ways at a branch.
        live = liveness(tiles, op, point, owning(layout) if op["volatile"] else "true")
        if width == 1:
            filler = tiles.read(other, point)
            first, is_first = _first_alike(tiles, op, point)
            with tiles.only_if(is_first):
                tiles.line(f"{result.at(point)} = {filler};")
                tiles.line(f"{load}({result.at(point)}, {address}, {live});")
            if first != point:
                tiles.line(f"else {result.at(point)} = {result.at(first)};")
        else:
            if other.is_zero:
                packed = tiles.source.name("pack")
                tiles.line(f"{pack_type(element, width)} {packed} = {{}};")
            else:
                packed = pack(tiles, element, partial(tiles.read, other), point, axis, width)
            tiles.line(f"{load}({packed}, {address}, {live});")
            unpack(tiles, packed, result, point, axis, width)
    if op["volatile"]:
        tiles.publish(result)


def _first_alike(tiles: TileWriter, load: Op, point: Point) -> tuple[Point, str]:
    """The first of this thread's elements that loads the same, as in a block's scale, and whether this is it."""
    conditions = []
    for axis, index in enumerate(point if not load["volatile"] else ()):
        first, step = run_start(index, tiles.addresses.proven.constancy(load.result, axis))
        if step != ZERO:
            point = placed(point, axis, first)
            conditions.append(f"{step} == 0")
    return point, all_of(*conditions)


def emit_store(tiles: TileWriter, op: Op) -> None:
    layout = tiles.layouts[op]
    pointer, _, value = op.operands
    axis, width = vector_of(tiles, op, layout)
    store = _mover(tiles, op, width * value.element.size)
    with tiles.each(layout.registers // width) as vector:
        point = layout.point(vector, vector=(axis, width))
        packed = pack(tiles, value.element, partial(tiles.read, value), point, axis, width)
        tiles.line(f"{store}({packed}, {tiles.read(pointer, point)}, {liveness(tiles, op, point, owning(layout))});")
