"""Atomics through pointers.

A thread that makes one access gives it the op's order. One that makes several makes them relaxed, between a fence that
releases and one that acquires, since the order on each would cost a fence for each.
"""

from functools import partial

from tegula.backends.cuda.emit.arithmetic import c_type, constraint
from tegula.backends.cuda.emit.global_access import PREDICATED, liveness, vector_of
from tegula.backends.cuda.emit.shared_access import pack, pack_type, unpack
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import owning
from tegula.backends.cuda.legalize.atomic_orders import acquires, releases
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, U32, Scalar


def emit_atomic(tiles: TileWriter, op: Op) -> None:
    layout = tiles.layouts[op]
    element = op.result.scalar
    axis, width = vector_of(tiles, op, layout) if op.name == "atomic" else (0, 1)
    count = layout.registers // width
    result = tiles.allocate(op.result, layout) if op.result in tiles.users else None
    kind = op.attributes.get("kind", "cas")
    # `red` does not wait for an answer, but neither can it acquire.
    answers = bool(result) or kind in ("cas", "exchange") or acquires(op)
    order = op["order"] if count == 1 else "relaxed"
    call = _access(tiles, kind, element, width, f"{order}.{op['scope']}", answers)
    fence = f'asm volatile("fence.acq_rel.{op["scope"]};" ::: "memory");'

    if count > 1 and releases(op):
        tiles.line(fence)
    with tiles.each(count) as vector:
        point = layout.point(vector, vector=(axis, width))
        sources = op.operands[1:] if kind == "cas" else op.operands[2:]
        values = [pack(tiles, element, partial(tiles.read, source), point, axis, width) for source in sources]
        arguments = [tiles.read(op.operands[0], point), *values, liveness(tiles, op, point, owning(layout))]
        access = f"{call}({', '.join(arguments)})"
        if result:
            unpack(tiles, tiles.bind("old", "auto", access), result, point, axis, width)
        else:
            tiles.line(f"{access};")
    if count > 1 and acquires(op):
        tiles.line(fence)
    if result:
        tiles.publish(result)


def _operation(kind: str, element: Scalar, words: int, in_pairs: bool) -> str:
    if kind == "add" and element.is_float:
        subnormals = ".noftz" if element.bits == 16 else ""
        vector = f".v{words}" if words > 1 else ""
        pairs = "x2" if in_pairs else ""
        return f"add{subnormals}{vector}.{element}{pairs}"
    if kind in ("add", "min", "max"):
        return f"{kind}.{'s' if element.is_signed and kind != 'add' else 'u'}{element.bits}"
    return f"{kind[:4]}.b{element.bits}"


def _access(tiles: TileWriter, kind: str, element: Scalar, width: int, ordering: str, answers: bool) -> str:
    """Defines the function that updates `width` neighbours, and gives what they held if it `answers`."""
    in_pairs = width > 1 and element.bits == 16
    word = U32 if in_pairs else element
    words = width // 2 if in_pairs else width
    instruction = f"{'atom' if answers else 'red'}.{ordering}.global.{_operation(kind, element, words, in_pairs)}"
    name = f"ptx_{instruction.replace('.', '_')}_{element}"
    values = ["expected", "value"] if kind == "cas" else ["value"]
    if element == BF16 and kind == "add" and not tiles.target.has_vector_atomics:
        swap = _access(tiles, "cas", element, 1, ordering, answers=True)
        body = [f"return live ? atomic_add_bf16<{swap}>(address, value) : 0;"]
    elif element.is_float and kind in ("min", "max"):
        swap = _access(tiles, "cas", element, 1, ordering, answers=True)
        body = [f"return live ? atomic_extreme_16<{swap}, {int(kind == 'max')}>(address, value) : 0;"]
    else:
        body = _instruction(instruction, word, words, values, answers)
        body.append(f"return bit_cast<{pack_type(element, width)}>(old);")
    held = pack_type(element, width)
    parameters = ", ".join([f"{c_type(element)}* address", *(f"{held} {value}" for value in values), "bool live"])
    lines = [f"DEVICE {held} {name}({parameters}) {{", *(f"  {line}" for line in body), "}"]
    return tiles.source.define(name, "\n".join(lines))


def _instruction(instruction: str, word: Scalar, words: int, values: list[str], answers: bool) -> list[str]:
    """The statements that run it on the function's parameters, and leave the answer in `old`."""

    def slots(first: int) -> str:
        listed = ", ".join(f"%{first + at}" for at in range(words))
        return f"{{{listed}}}" if words > 1 else listed

    held = f"Pack<{c_type(word)}, {words}>"
    letter = constraint(word)
    outputs = [f'"+{letter}"(old.at[{at}])' for at in range(words)] if answers else []
    inputs = ['"l"(address)']
    operands = [slots(0)] if answers else []
    operands.append(f"[%{len(outputs)}]")
    for value in values:
        operands.append(slots(len(outputs) + len(inputs)))
        inputs += [f'"{letter}"({value}_words.at[{at}])' for at in range(words)]
    text = PREDICATED.format(len(outputs) + len(inputs), f"{instruction} {', '.join(operands)}")
    return [
        f"{held} old = {{}};",
        *(f"const {held} {value}_words = bit_cast<{held}>({value});" for value in values),
        f"asm volatile({text}",
        f'             : {", ".join(outputs)} : {", ".join(inputs)}, "r"((int)live) : "memory");',
    ]
