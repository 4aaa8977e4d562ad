"""Ops that make each element of a tile from single elements of others, or show elements to the user."""

import re

from tegula.backends.cuda.emit.arithmetic import TYPES_BY_CONSTRAINT, c_type, is_short_float
from tegula.backends.cuda.emit.source import quoted, tight
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import Registers, all_of, inside, owning
from tegula.backends.cuda.layout.indices import Index, Point, moved, opaque, placed
from tegula.backends.cuda.layout.layouts import blocked
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Value
from tegula.ir.types import F32, I1, Pointer

_SIZES = {"h": 2, "r": 4, "l": 8, "f": 4, "d": 8}


def in_registers(tiles: Tiles, value: Value, model: Value | None = None) -> Registers:
    """The value in an array: its own, or a copy laid out like `model`."""
    home = tiles.homes.get(value)
    layout = model and tiles.layout_of(model)
    if isinstance(home, Registers) and layout in (None, home.layout):
        return home
    copy = tiles.declare(value.name, value.type, layout or blocked(value.shape, tiles.threads))
    tiles.assign(copy, value)
    return copy


def works_in_pairs(tiles: Tiles, op: Op) -> bool:
    """Whether one instruction makes two elements of the op's tile."""
    narrows = op.name == "cast" and op.operands[0].element == F32 and op["rounding"] == "nearest"
    narrows = narrows and tiles.arithmetic.narrows_pairs(op.result.element)
    return (narrows or tiles.arithmetic.is_native_in_16_bits(op)) and tiles.layout_of(op.result).registers % 2 == 0


def emit_elementwise(tiles: Tiles, op: Op) -> None:
    value = op.result
    if not value.shape:
        tiles.name_scalar(value, tiles.bind(value.name, value.element, tiles.compute(value, ())))
        return
    result = tiles.declare(value.name, value.type, tiles.layout_of(value))
    if works_in_pairs(tiles, op):
        _emit_pairs(tiles, op, result)
    else:
        with tiles.each(result.layout.registers) as register:
            tiles.line(f"{result[register]} = {tiles.compute(value, result.layout.point(register))};")
    tiles.homes[value] = result


def _emit_pairs(tiles: Tiles, op: Op, result: Registers) -> None:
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


def emit_fetch(tiles: Tiles, op: Op) -> None:
    tiles.assign(tiles.allocate(op.result), op.operands[0])


def emit_concat(tiles: Tiles, op: Op) -> None:
    result = tiles.allocate(op.result)
    axis = op["axis"]
    first, second = (part.shape[axis] for part in op.operands)
    with tiles.each(result.layout.registers) as register:
        point = result.layout.point(register)
        # Both are read, each at a place that exists, so that what has to cross threads does so before the choice.
        left = tiles.read(op.operands[0], placed(point, axis, point[axis] % first))
        right = tiles.read(op.operands[1], placed(point, axis, (point[axis] + -first % second) % second))
        tiles.line(f"{result[register]} = {point[axis]} < {first} ? {tight(left)} : {tight(right)};")


def emit_gather(tiles: Tiles, op: Op) -> None:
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


_PLACEHOLDER = re.compile(r"%|\$\$|\$(\d+)|\$\{(\d+)(?::\w)?\}")


def _in_cuda_syntax(match: re.Match[str]) -> str:
    """Triton writes operands as LLVM does, as $0 or ${0}, and a dollar sign as $$. CUDA writes %0, and %% for %."""
    return {"%": "%%", "$$": "$"}.get(match[0]) or f"%{match[1] or match[2]}"


def emit_inline_asm(tiles: Tiles, op: Op) -> None:
    """As in Triton, `pack` elements of each operand fill as many registers as they need, in order."""
    sources = [in_registers(tiles, value, op.results[0]) for value in op.operands]
    pack = op["pack"]
    results = [tiles.allocate(value, tiles.layout_of(op.results[0])) for value in op.results]
    count = results[0].layout.registers
    letters = [each.strip().lstrip("=&") for each in op["constraints"].split(",")]
    letters = [letter for letter in letters if not letter.startswith("~")]
    slots: list[str] = []
    endings = []
    with tiles.each(-(-count // pack)) as group:
        for tile in results + sources:
            element = tile.type.element
            name = tiles.source.name("operand")
            needed = -(-pack * element.size // max(element.size, 4))
            mine = letters[len(slots) : len(slots) + needed]
            if len(mine) < needed or len(set(mine)) != 1 or _SIZES.get(mine[0], 0) * needed < pack * element.size:
                message = f"the constraints {op['constraints']!r} do not fit {pack} elements of {element}"
                raise CompilationError(op.location.report(message))
            word = TYPES_BY_CONSTRAINT[mine[0]]
            tiles.line(f"union {{ {word} words[{needed}]; {c_type(element)} at[{pack}]; }} {name} = {{}};")
            slots += [f'"{"=" * (tile in results)}{letter}"({name}.words[{at}])' for at, letter in enumerate(mine)]
            for at in range(pack):
                held = tile[(group * pack + at) % count]
                if tile in results:
                    endings.append(f"if ({group * pack + at} < {count}) {held} = {name}.at[{at}];")
                else:
                    tiles.line(f"{name}.at[{at}] = {held};")
        if len(slots) != len(letters):
            raise CompilationError(
                op.location.report(f"the operands need {len(slots)} constraints, not {len(letters)}")
            )
        text = _PLACEHOLDER.sub(_in_cuda_syntax, op["text"])
        outputs, inputs = (", ".join(slot for slot in slots if slot.startswith('"=') == out) for out in (True, False))
        tiles.line(f"asm{' volatile' * (not op['pure'])}({quoted(text)} : {outputs} : {inputs});")
        for ending in endings:
            tiles.line(ending)


_PROGRAM = "program.id[0], program.id[1], program.id[2]"


def emit_print(tiles: Tiles, op: Op) -> None:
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


def emit_assert(tiles: Tiles, op: Op) -> None:
    layout = tiles.layouts[op]
    message = quoted(op.location.report(f"assertion failed: {op['message']}"))
    with tiles.each(layout.registers) as register:
        point = layout.point(register)
        failed = f"!{tight(tiles.read(op.operands[0], point))}"
        with tiles.only_if(all_of(owning(layout), inside(point, op.operands[0].shape), failed)):
            tiles.line(f'printf("%s\\nin program (%d, %d, %d)\\n", {message}, {_PROGRAM});')
            tiles.line("__trap();")
