"""Runs the text of an `inline_asm` op on whole tiles, one statement at a time."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial, reduce

from tegula.backends.ptx.arithmetic import INSTRUCTIONS, finished, flushed, take
from tegula.backends.ptx.conversions import convert
from tegula.backends.ptx.registers import TYPES, RegisterFile, Untranslatable, count_of, merge, split, unsigned
from tegula.errors import CompilationError
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import CLOCK, OPS, IllFormed
from tegula.ir.types import I1, U8
from tegula.passes.rewriting import rewrite

_WIDTHS = {"c": 8, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}  # of the register that each constraint names
_STATEMENT = re.compile(r"[{}]|[^;{}\s][^;]*")
_INSTRUCTION = re.compile(r"(?:@\s*(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
_MOST_DECLARED = 1024


def expand_inline_ptx(kernel: Kernel) -> None:
    """Replaces all inline PTX but the clock, or raises a CompilationError that names a statement."""
    rewrite(kernel.body, _expand)


def _expand(emit: Builder, op: Op) -> list[Value] | None:
    if op.name != "inline_asm" or (op["text"] == CLOCK and not op.results[0].shape):
        return None
    pack = op["pack"]
    shape = op.results[0].shape
    registers = RegisterFile(emit, shape if pack == 1 else (-(-math.prod(shape) // pack),))
    slots = _slots(op)
    for _, names in slots[: len(op.results)]:
        for name, bits in names:
            registers.declare(name, bits)
    for value, names in slots[len(op.results) :]:
        lanes = _lanes(emit, emit.cast(value, U8) if value.element == I1 else value, pack)
        together = max(4 // value.element.size, 1)
        for place, (name, bits) in enumerate(names):
            registers.hold(name, merge(emit, lanes[place * together : (place + 1) * together], bits))

    text = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", re.sub(r"\$\{(\d+)\}", r"$\1", op["text"]))
    for statement in _STATEMENT.findall(text):
        try:
            _run_checked(registers, statement.strip())
        except (Untranslatable, IllFormed) as reason:
            message = f"a CPU cannot run the inline PTX `{' '.join(statement.split())}`: {reason}"
            advice = "Write this step with the language's own functions, or run the kernel on a GPU."
            raise CompilationError(op.location.report(message, advice)) from None

    results = []
    for value, names in slots[: len(op.results)]:
        field = unsigned(8 * value.element.size)
        together = min(max(4 // field.size, 1), pack)
        lanes = [lane for name, _ in names for lane in split(emit, registers.word(name), field, together)]
        tile = _interleaved(emit, lanes[:pack], shape)
        results.append(emit.cast(tile, I1) if value.element == I1 else emit.bitcast(tile, value.element))
    return results


def _slots(op: Op) -> list[tuple[Value, list[tuple[str, int]]]]:
    """For each result and then each operand, the names and widths of the registers that hold `pack` of its elements."""
    letters = [each.strip().lstrip("=&") for each in op["constraints"].split(",")]
    widths = [_WIDTHS.get(letter, 0) for letter in letters if not letter.startswith("~")]
    slots = []
    used = 0
    fits = True
    for value in (*op.results, *op.operands):
        size = op["pack"] * value.element.size
        count = -(-size // max(value.element.size, 4))
        mine = widths[used : used + count]
        fits &= len(mine) == count and len(set(mine)) == 1 and sum(mine) >= 8 * size
        slots.append((value, [(f"${used + place}", bits) for place, bits in enumerate(mine)]))
        used += count
    if not fits or used != len(widths):
        message = f"the constraints {op['constraints']!r} do not fit the results and operands, {op['pack']} at a time"
        raise CompilationError(op.location.report(message))
    return slots


def _lanes(emit: Builder, tile: Value, pack: int) -> list[Value]:
    """The first element of every run of `pack`, then the second, and so on. The last run is filled up with zeros."""
    if pack == 1:
        return [tile]
    row = emit.reshape(emit.bitcast(tile, unsigned(tile.element.bits)), (math.prod(tile.shape),))
    if missing := -row.shape[0] % pack:
        row = emit.concat(row, emit.constant(0, row.scalar, (missing,)), 0)
    return [emit.slice(row, (first,), (row.shape[0] // pack,), (pack,)) for first in range(pack)]


def _interleaved(emit: Builder, lanes: list[Value], shape: tuple[int, ...]) -> Value:
    """Undoes `_lanes`."""
    if len(lanes) == 1:
        return lanes[0]
    table = reduce(partial(emit.concat, axis=1), [emit.reshape(lane, (*lane.shape, 1)) for lane in lanes])
    row = emit.reshape(table, (math.prod(table.shape),))
    return emit.reshape(emit.slice(row, (0,), (math.prod(shape),)), shape)


def _run_checked(registers: RegisterFile, statement: str) -> None:
    """An instruction on a type that it does not take gives ops that break their own rules."""
    emit = registers.emit
    with emit.inside(Region()) as made:
        _run(registers, statement)
    for op in made.ops:
        OPS[op.name].check(op)
    emit.region.ops += made.ops


def _run(registers: RegisterFile, statement: str) -> None:
    if statement in ("{", "}"):
        scopes = registers.scopes
        if statement == "}" and len(scopes.maps) == 1:
            raise Untranslatable("it closes no block")
        registers.scopes = scopes.new_child() if statement == "{" else scopes.parents
    elif declaration := re.fullmatch(r"(?s)\.reg\s*\.(\w+)\s+(.*)", statement):
        if (type := declaration[1]) not in TYPES:
            raise Untranslatable(f"there is no type .{type}")
        for name in _declared(declaration[2]):
            registers.declare(name, TYPES[type].bits * count_of(type))
    elif instruction := _INSTRUCTION.fullmatch(statement):
        registers.guard = registers.read(instruction[1], "pred")[0] if instruction[1] else None
        _execute(registers, instruction[2].split("."), _OPERAND.findall(instruction[3]))
    else:
        raise Untranslatable("it is no instruction")


def _declared(text: str) -> Iterator[str]:
    """`a<2>` declares a0 and a1."""
    for name, count in re.findall(r"([%\w$]+)\s*(?:<(\d{1,9})>)?", text):
        yield from [f"{name}{number}" for number in range(min(int(count), _MOST_DECLARED))] if count else [name]


def _execute(registers: RegisterFile, words: list[str], operands: list[str]) -> None:
    emit = registers.emit
    name = words[0]
    if name == "griddepcontrol":  # launches on a CPU do not overlap
        return
    types = [word for word in words[1:] if word in TYPES]
    if (name not in INSTRUCTIONS and name != "cvt") or len(types) != 1 + (name == "cvt"):
        raise Untranslatable("only arithmetic, comparisons and conversions are translated")
    modifiers = set(words[1:]) - set(types)
    flush = partial(flushed, emit) if take(modifiers, "ftz") else lambda x: x

    function: Callable[..., Value]
    if name == "cvt":
        function = partial(convert, type=types[0])
        wanted = types[1:] * (count_of(types[0]) // count_of(types[1]))
    else:
        function, letters = INSTRUCTIONS[name]
        wanted = [types[0] if letter == "t" else letter for letter in letters.split()]
    if name == "mad" and "wide" in modifiers:
        wanted[2] = f"{types[0][0]}{min(2 * TYPES[types[0]].bits, 64)}"
    if not wanted or len(operands) != 1 + len(wanted):
        raise Untranslatable(f"it is translated only with {1 + len(wanted)} operands")
    sources = [list(map(flush, registers.read(*pair))) for pair in zip(operands[1:], wanted, strict=True)]
    if name == "cvt":  # the first of two sources goes to the upper half
        sources = [[number for source in reversed(sources) for number in source]]

    results = []
    for numbers in zip(*sources, strict=False):
        left = set(modifiers)
        results.append(flush(finished(emit, left, function(emit, left, *numbers))))
        if left:
            raise Untranslatable(f".{min(left)} is not translated here")
    if "|" not in operands[0]:
        return registers.write(operands[0], results)
    if name != "setp":
        raise Untranslatable("only setp has two destinations")
    first, _, second = operands[0].partition("|")
    registers.write(first, results[:1])
    registers.write(second, results[1:] or [emit.binary("xor", results[0], 1)])
