"""PTX's registers and literals. A register is a tile of unsigned bits, with an element for each run of the text."""

import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

from tegula.ir.builder import Builder
from tegula.ir.nodes import Value
from tegula.ir.types import BF16, F8E4, F8E5, F16, F32, F64, I1, SCALARS, Scalar, Shape

# The element type of each of PTX's types. Those that end in x2 hold two of it.
TYPES = {
    **{f"{letter}{bits}": SCALARS[f"u{bits}"] for letter in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": SCALARS[f"i{bits}"] for bits in (8, 16, 32, 64)},
    **{"pred": I1, "f16": F16, "bf16": BF16, "tf32": F32, "f32": F32, "f64": F64},
    **{"f16x2": F16, "bf16x2": BF16, "e4m3x2": F8E4, "e5m2x2": F8E5},
}


class Untranslatable(Exception):
    """A statement is malformed, or is not among those that a CPU runs."""


def unsigned(bits: int) -> Scalar:
    return I1 if bits == 1 else SCALARS[f"u{bits}"]


def count_of(type: str) -> int:
    return 2 if type.endswith("x2") else 1


def split(emit: Builder, word: Value, element: Scalar, count: int) -> list[Value]:
    """The word's lowest fields of the element's width, from the lowest up."""
    fields = [emit.binary("shr", word, place * element.bits) if place else word for place in range(count)]
    return [emit.bitcast(emit.cast(field, unsigned(element.bits)), element) for field in fields]


def merge(emit: Builder, fields: Sequence[Value], bits: int) -> Value:
    """Undoes `split`."""
    word = emit.constant(0, unsigned(bits), fields[0].shape)
    for place, field in enumerate(fields):
        wide = emit.cast(emit.bitcast(field, unsigned(field.element.bits)), unsigned(bits))
        word = emit.binary("or", word, emit.binary("shl", wide, place * field.element.bits)) if place else wide
    return word


@dataclass
class _Register:
    bits: Value


class RegisterFile:
    def __init__(self, emit: Builder, shape: Shape) -> None:
        self.emit = emit
        self.shape = shape
        self.scopes: ChainMap[str, _Register] = ChainMap()
        self.guard: Value | None = None  # the current statement's predicate

    def declare(self, name: str, bits: int) -> None:
        self.hold(name, self.emit.constant(0, unsigned(bits), self.shape))

    def hold(self, name: str, word: Value) -> None:
        self.scopes[name] = _Register(word)

    def word(self, name: str) -> Value:
        if name not in self.scopes:
            raise Untranslatable(f"{name} is not a declared register")
        return self.scopes[name].bits

    def read(self, operand: str, type: str) -> list[Value]:
        """The one or two numbers that a register, a vector of registers or a literal holds."""
        element = TYPES[type]
        count = count_of(type)
        if operand.startswith("!"):
            return [self.emit.binary("xor", self.read(operand[1:], "pred")[0], 1)]
        if operand.startswith("{"):
            names = _names_in(operand)
            fields = [field for name in names for field in self.read(name, f"b{element.bits // len(names)}")]
            return split(self.emit, merge(self.emit, fields, element.bits), element, count)
        word = self._literal(operand, type) if re.match(r"[-+.\d]", operand) else self.word(operand)
        if word.element.bits < count * element.bits:
            raise Untranslatable(f"{operand} is too narrow for .{type}")
        return split(self.emit, word, element, count)

    def _literal(self, text: str, type: str) -> Value:
        emit = self.emit
        element = TYPES[type]
        bits = unsigned(element.bits * count_of(type))
        if exact := re.fullmatch(r"0([fFdD])([0-9a-fA-F]{8}|[0-9a-fA-F]{16})", text):
            written = F32 if exact[1] in "fF" else F64
            number = emit.bitcast(emit.constant(int(exact[2], 16), unsigned(written.bits), self.shape), written)
            return emit.bitcast(emit.cast(number, element if element in (F32, F64) else written), bits)
        try:
            if element in (F32, F64):
                return emit.bitcast(emit.constant(float(text), element, self.shape), bits)
            digits = re.sub(r"^(-?)0(?=\d)", r"\g<1>0o", text.removesuffix("U"))  # a leading zero means octal
            return emit.constant(int(digits, 0), bits, self.shape)
        except ValueError:
            raise Untranslatable(f"{text} is no number of the type .{type}") from None

    def write(self, operand: str, numbers: Sequence[Value]) -> None:
        emit = self.emit
        if operand.startswith("{"):
            names = _names_in(operand)
            [whole] = numbers
            word = emit.bitcast(whole, unsigned(whole.element.bits))
            fields = split(emit, word, unsigned(whole.element.bits // len(names)), len(names))
            for name, field in zip(names, fields, strict=True):
                self.write(name, [field])
        elif operand != "_":
            old = self.word(operand)
            if old.element.bits < sum(number.element.bits for number in numbers):
                raise Untranslatable(f"{operand} is too narrow for the result")
            is_extended = numbers[0].element.is_signed
            new = emit.cast(numbers[0], old.scalar) if is_extended else merge(emit, numbers, old.element.bits)
            self.scopes[operand].bits = emit.select(self.guard, new, old) if self.guard else new


def _names_in(vector: str) -> list[str]:
    return [name.strip() for name in vector.strip("{}").split(",")]
