"""`device_print`: one write to the process's standard output for each line, so that threads do not mix theirs."""

from collections.abc import Sequence

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.conversions import widen
from tegula.backends.cpu.sweeps import Sweep
from tegula.backends.cpu.tiles import Point, Tiles
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Pointer


def print_values(tiles: Tiles, op: Op, program: Sequence[Term]) -> None:
    if not op.operands:
        _line(tiles, "%s", program, [tiles.code.string(op["text"])])
    for number, value in enumerate(op.operands):
        label = op["text"] + (f"(operand {number}) " if len(op.operands) > 1 else "")
        _print_value(tiles, value, tiles.code.string(label), op["hex"], program)


def _print_value(tiles: Tiles, value: Value, label: Term, in_hex: bool, program: Sequence[Term]) -> None:
    element = value.element

    def body(point: Point) -> None:
        term = tiles.get(value, point)
        if in_hex or isinstance(element, Pointer):
            pattern, term = f"0x%0{2 * element.size}llx", term.bits.resize("i64", signed=False)
        elif element.is_float:
            pattern, term = "%f", widen(term, element).resize("double")
        else:
            pattern, term = "%lld" if element.is_signed else "%llu", term.resize("i64", element.is_signed)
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
