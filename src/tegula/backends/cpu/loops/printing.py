"""Printing: one write to the process's standard output for each line, so that threads do not mix theirs."""

from collections.abc import Sequence

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.elements.conversions import widen
from tegula.backends.cpu.loops.sweeps import Sweep
from tegula.backends.cpu.loops.tiles import Point, Tiles
from tegula.ir.nodes import Op, Value
from tegula.ir.templates import Cell, pieces
from tegula.ir.types import Pointer


def print_values(tiles: Tiles, op: Op, program: Sequence[Term]) -> None:
    if op["template"] is not None:
        return _print_template(tiles, op, program)
    if not op.operands:
        _line(tiles, "%s", program, [tiles.code.string(op["text"])])
    for number, value in enumerate(op.operands):
        label = op["text"] + (f"(operand {number}) " if len(op.operands) > 1 else "")
        _print_value(tiles, value, tiles.code.string(label), op["hex"], program)


def _print_template(tiles: Tiles, op: Op, program: Sequence[Term]) -> None:
    code = tiles.code
    parts = pieces(op)
    numbers = {cell: _number(tiles, op.operands[cell.operand], cell) for cell in parts if isinstance(cell, Cell)}
    widths = [code.constant(0, "i32")] * len(op.operands)
    for cell, number in numbers.items():
        if cell.is_aligned:
            widths[cell.operand] = widths[cell.operand].at_least(_width(tiles, _in_c(cell), number))
    pattern = ""
    terms = []
    for part in parts:
        if isinstance(part, str):
            pattern += "%s"
            terms.append(code.string(part))
        elif part.is_aligned:
            pattern += _in_c(part, "*")
            terms += [widths[part.operand], numbers[part]]
        else:
            pattern += _in_c(part)
            terms.append(numbers[part])
    _line(tiles, pattern, program, terms)


def _number(tiles: Tiles, value: Value, cell: Cell) -> Term:
    element = value.element
    term = tiles.get(value, tiles.point([tiles.code.constant(each) for each in cell.position]))
    return widen(term, element).resize("double") if element.is_float else term.resize("i64", element.is_signed)


def _in_c(cell: Cell, width: str = "") -> str:
    """The cell's conversion for a double or a 64-bit integer."""
    flags, dot, precision = cell.conversion[:-1].partition(".")
    letter = cell.conversion[-1]
    length = "ll" if letter in "duxX" else ""
    return f"{flags}{width}{dot}{precision}{length}{letter}"


def _width(tiles: Tiles, conversion: str, number: Term) -> Term:
    code = tiles.code
    code.module.globals["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    arguments = f"ptr null, i64 0, {code.string(conversion)}, {number}"
    return code.effect("i32", 1, f"call i32 (ptr, i64, ptr, ...) @snprintf({arguments})")


def _print_value(tiles: Tiles, value: Value, label: Term, in_hex: bool, program: Sequence[Term]) -> None:
    element = value.element

    def body(point: Point) -> None:
        term = tiles.get(value, point)
        if in_hex or isinstance(element, Pointer):
            pattern = f"0x%0{2 * element.size}llx"
            term = term.bits.resize("i64", signed=False)
        elif element.is_float:
            pattern = "%f"
            term = widen(term, element).resize("double")
        else:
            pattern = "%lld" if element.is_signed else "%llu"
            term = term.resize("i64", element.is_signed)
        index = [each.first for each in point.index]
        _line(tiles, f"idx ({', '.join(['%lld'] * len(index))}) %s{pattern}", program, [*index, label, term])

    if value.shape:
        Sweep(tiles, value.shape, axis=len(value.shape) - 1, lanes=1).run(body)
    else:
        body(tiles.point())


def _line(tiles: Tiles, pattern: str, program: Sequence[Term], terms: Sequence[Term]) -> None:
    code = tiles.code
    code.module.globals["dprintf"] = "declare i32 @dprintf(i32, ptr, ...)"
    arguments = [code.constant(1, "i32"), code.string(f"pid (%d, %d, %d) {pattern}\n"), *program, *terms]
    code.write(f"call i32 (i32, ptr, ...) @dprintf({', '.join(map(str, arguments))})")
