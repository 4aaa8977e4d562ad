"""Places in memory that have a type: globals, and the fields of a record. Other threads may share them.

    class Queue(StructPointer):
        length = Field("i64")

    before = Queue(pointer).length.add(1, "monotonic")

An `order` is one of LLVM's memory orders, and makes the access atomic.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from tegula.backends.cpu.code.functions import Function
from tegula.backends.cpu.code.terms import BITS, Operand, Term


@dataclass(frozen=True)
class MemoryCell:
    pointer: Term
    kind: str

    def _term(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else self.pointer.code.constant(value, self.kind)

    def get(self, order: str = "") -> Term:
        code = self.pointer.code
        if not order:
            return code.load(self.pointer, self.kind)
        size = BITS[self.kind] // 8
        return code.effect(self.kind, 1, f"load atomic {self.kind}, {self.pointer} {order}, align {size}")

    def set(self, value: Operand, order: str = "") -> None:
        code = self.pointer.code
        if not order:
            code.store(self._term(value), self.pointer)
            return
        size = BITS[self.kind] // 8
        code.write(f"store atomic {self._term(value)}, {self.pointer} {order}, align {size}")

    def update(self, operation: str, value: Operand, order: str) -> Term:
        """Gives what was there before, as do the methods below."""
        instruction = f"atomicrmw {operation} {self.pointer}, {self._term(value)} {order}"
        return self.pointer.code.effect(self.kind, 1, instruction)

    def add(self, amount: Operand, order: str) -> Term:
        return self.update("add", amount, order)

    def compare_exchange(self, expected: Operand, value: Operand, order: str) -> Term:
        code = self.pointer.code
        failure = "monotonic" if order == "release" else order  # a failed exchange writes nothing that it could release
        instruction = f"cmpxchg {self.pointer}, {self._term(expected)}, {self._term(value)} {order} {failure}"
        pair = code.effect(f"{{{self.kind}, i1}}", 1, instruction)
        return code.pure(self.kind, 1, f"extractvalue {pair}, 0")

    def replaces(self, expected: Operand, value: Operand, order: str) -> Term:
        """Whether the cell held what was expected, and now holds the value."""
        return self.compare_exchange(expected, value, order).equals(expected)


@dataclass(frozen=True)
class Global:
    """A variable of the module. Call it with the function that uses it."""

    name: str
    kind: str
    initial: str = "zeroinitializer"
    public: bool = False
    alignment: int = 8

    def __call__(self, code: Function) -> MemoryCell:
        linkage = "" if self.public else "internal "
        definition = f"@{self.name} = {linkage}global {self.kind} {self.initial}, align {self.alignment}"
        code.module.globals[self.name] = definition
        return MemoryCell(Term(code, "ptr", 1, f"@{self.name}"), self.kind)


class StructPointer:
    """A pointer to fields, which lie in the order of their declaration."""

    size: ClassVar[int] = 0

    def __init__(self, pointer: Term) -> None:
        self.pointer = pointer

    @classmethod
    def on_stack(cls, code: Function) -> Self:
        """All zeros at first."""
        return cls(code.zeros_on_stack(cls.size))


class Field:
    def __init__(self, kind: str, size: int = 8) -> None:
        self.kind = kind
        self.size = size

    def __set_name__(self, record: type[StructPointer], name: str) -> None:
        self.offset = record.size
        record.size += self.size

    def __get__(self, record: StructPointer, _: type) -> MemoryCell:
        return MemoryCell(record.pointer.at(self.offset), self.kind)
