"""`device_print` and `device_assert`. Of the threads that hold an element, only its owner speaks."""

from tegula.backends.cuda.emit.arithmetic import is_short_float
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.source import quoted, tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import all_of, inside, owning
from tegula.ir.nodes import Op, Value
from tegula.ir.types import I1, Pointer

_PROGRAM = "program.id[0], program.id[1], program.id[2]"


def emit_print(tiles: TileWriter, op: Op) -> None:
    if not op.operands:
        tiles.line(f'if (thread == 0) printf("pid (%d, %d, %d) %s\\n", {_PROGRAM}, {quoted(op["text"])});')
    for number, value in enumerate(op.operands):
        tile = in_registers(tiles, value)
        label = op["text"] + f"(operand {number}) " * (len(op.operands) > 1)
        with tiles.each(tile.layout.registers) as register:
            point = tile.layout.point(register)
            pattern, shown = _shown(tile[register], value, op["hex"])
            pattern = f"pid (%d, %d, %d) idx ({', '.join(['%d'] * len(point))}) %s{pattern}\\n"
            with tiles.only_if(all_of(owning(tile.layout), inside(point, value.shape))):
                tiles.line(f'printf("{pattern}", {", ".join([_PROGRAM, *map(str, point), quoted(label), shown])});')


def _shown(text: str, value: Value, in_hex: bool) -> tuple[str, str]:
    element = value.element
    if in_hex or isinstance(element, Pointer):
        return f"0x%0{2 * element.size}llx", f"(u64)bit_cast<u{8 * element.size}>({text})"
    if element.is_float:
        return "%f", f"(double){f'widen_{element}({text})' if is_short_float(element) else text}"
    return ("%lld", f"(i64){text}") if element.is_signed or element == I1 else ("%llu", f"(u64){text}")


def emit_assert(tiles: TileWriter, op: Op) -> None:
    layout = tiles.layouts[op]
    message = quoted(op.location.report(f"device-side assertion failed: {op['message']}"))
    with tiles.each(layout.registers) as register:
        point = layout.point(register)
        failed = f"!{tight(tiles.read(op.operands[0], point))}"
        with tiles.only_if(all_of(owning(layout), inside(point, op.operands[0].shape), failed)):
            tiles.line(f'printf("%s\\nin program (%d, %d, %d)\\n", {message}, {_PROGRAM});')
            tiles.line("__trap();")
