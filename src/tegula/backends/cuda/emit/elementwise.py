"""Ops that make each element of a tile from single elements of others."""

from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.indices import moved, placed
from tegula.backends.cuda.layout.layouts import blocked
from tegula.backends.cuda.layout.pairs import works_in_pairs
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.types import I32, U16, U32


def in_registers(tiles: TileWriter, value: Value, model: Value | None = None) -> Registers:
    """The value in an array: its own, or a copy laid out like `model`."""
    home = tiles.homes.get(value)
    layout = model and tiles.layout_of(model)
    if isinstance(home, Registers) and layout in (None, home.layout):
        return home
    copy = tiles.declare(value.name, value.type, layout or blocked(value.shape, tiles.threads))
    tiles.assign(copy, value)
    return copy


def emit_elementwise(tiles: TileWriter, op: Op) -> None:
    value = op.result
    if not value.shape:
        tiles.name_scalar(value, tiles.bind(value.name, value.element, tiles.compute(value, ())))
        return
    result = tiles.declare(value.name, value.type, tiles.layout_of(value))
    if works_in_pairs(op, result.layout, tiles.target):
        _emit_pairs(tiles, op, result)
    elif half := _half_of_word(tiles, op):
        function, word = half
        with tiles.each(result.layout.registers) as register:
            tiles.line(f"{result[register]} = {function}({tiles.read(word, result.layout.point(register))});")
    else:
        with tiles.each(result.layout.registers) as register:
            tiles.line(f"{result[register]} = {tiles.compute(value, result.layout.point(register))};")
    tiles.homes[value] = result


def _half_of_word(tiles: TileWriter, op: Op) -> tuple[str, Value] | None:
    """For a cast that is one of the two which take a word apart: the function that takes its half, and the word."""

    def takes_upper_half(shift: Op | Region | None) -> bool:
        return isinstance(shift, Op) and shift.name == "shr" and shift.operands[1].constant == 16

    source = op.operands[0] if op.name == "cast" else None
    if source is None or source.element not in (I32, U32) or op.result.element != U16:
        return None
    if source.op and takes_upper_half(source.op) and source not in tiles.homes:
        return "upper_half", source.op.operands[0]
    return ("lower_half", source) if any(map(takes_upper_half, tiles.users[source])) else None


def _emit_pairs(tiles: TileWriter, op: Op, result: Registers) -> None:
    value = op.result
    layout = result.layout
    sources = [in_registers(tiles, operand, value) for operand in op.operands]
    # Neighbours stay together, since they will be stored or multiplied as one word.
    axes = [axis for axis in range(len(value.shape)) if layout.run(axis) % 2 == 0]
    with tiles.each(layout.registers // 2) as pair:
        low = pair * 2
        high = pair * 2 + 1
        if axes:
            point = layout.point(pair, vector=(axes[-1], 2))
            low, high = (layout.locate(moved(point, axes[-1], at))[0] for at in (0, 1))
        if op.name == "cast":
            both = tiles.arithmetic.narrow_pair(sources[0][low], sources[0][high], value.scalar)
        else:
            words = [("r", f"join({source[low]}, {source[high]})") for source in sources]
            both = tiles.arithmetic.instruction(f"{op.name}.rn.{value.element}x2", "r", *words)
        tiles.line(f"split({tiles.bind('pair', 'u32', both)}, {result[low]}, {result[high]});")


def emit_fetch(tiles: TileWriter, op: Op) -> None:
    tiles.assign(tiles.allocate(op.result), op.operands[0])


def emit_concat(tiles: TileWriter, op: Op) -> None:
    result = tiles.allocate(op.result)
    axis = op["axis"]
    first, second = (part.shape[axis] for part in op.operands)
    with tiles.each(result.layout.registers) as register:
        point = result.layout.point(register)
        # Both are read, each at a place that exists, so that what has to cross threads does so before the choice.
        left = tiles.read(op.operands[0], placed(point, axis, point[axis] % first))
        right = tiles.read(op.operands[1], placed(point, axis, (point[axis] + -first % second) % second))
        tiles.line(f"{result[register]} = {point[axis]} < {first} ? {tight(left)} : {tight(right)};")
