"""LLVM's values, with Python's operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tegula.ir.types import Number

if TYPE_CHECKING:
    from tegula.backends.cpu.code.functions import Function

BITS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 128)} | {"half": 16, "float": 32, "double": 64, "ptr": 64}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_ORDERED = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}

Operand: TypeAlias = "Term | Number"


def type_text(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _operator(integer: str, real: str = "", *, reflected: bool = False) -> "Callable[[Term, Operand], Term]":
    def apply(self: "Term", other: Operand) -> "Term":
        instruction = real if self.is_float else integer
        if reflected:
            return self.like(other).apply(instruction, self)
        return self.apply(instruction, other)

    return apply


def _comparison(predicate: str) -> "Callable[[Term, Operand], Term]":
    return lambda self, other: self.compare(predicate, other)


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """An LLVM value. Operators read integers as signed, except that `>>` brings in zeros."""

    code: "Function"
    kind: str  # the element type
    lanes: int
    text: str
    number: Number | None = None  # what every lane holds, if that is a constant

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return type_text(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells the type."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.kind, self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in ("half", "float", "double")

    def like(self, other: Operand) -> "Term":
        return other if isinstance(other, Term) else self.code.constant(other, self.kind)

    def spread(self, lanes: int) -> "Term":
        if self.lanes == lanes:
            return self
        if self.number is not None:
            return Term(self.code, self.kind, lanes, f"splat ({self})", self.number)
        first = self.code.pure(self.kind, lanes, f"insertelement <{lanes} x {self.kind}> poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def together(self, *others: Operand) -> "list[Term]":
        """This term and the others, all with one number of lanes."""
        terms = [self, *map(self.like, others)]
        lanes = max(term.lanes for term in terms)
        return [term.spread(lanes) for term in terms]

    def apply(self, instruction: str, other: Operand) -> "Term":
        left, right = self.together(other)
        neutral = {"add": 0, "or": 0, "mul": 1, "and": 1 if self.kind == "i1" else -1}.get(instruction)
        for kept, dropped in ((left, right), (right, left)):
            if neutral is not None and dropped.number == neutral:
                return kept
        return self.code.pure(left.kind, left.lanes, f"{instruction} {left}, {right.text}")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("udiv")  # of what is never negative, as is the remainder
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    equals = _comparison("eq")
    differs = _comparison("ne")

    def __neg__(self) -> "Term":
        return self.code.pure(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> "Term":
        return self ^ -1

    def __abs__(self) -> "Term":
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def compare(self, predicate: str, other: Operand, signed: bool = True) -> "Term":
        left, right = self.together(other)
        if self.is_float:
            return self.code.pure("i1", left.lanes, f"fcmp {_ORDERED[predicate]} {left}, {right.text}")
        if predicate not in ("eq", "ne"):
            predicate = ("s" if signed else "u") + predicate
        return self.code.pure("i1", left.lanes, f"icmp {predicate} {left}, {right.text}")

    def select(self, chosen: Operand, other: Operand) -> "Term":
        """At least one side must be a term, or else both are taken for i64."""
        model = next((side for side in (chosen, other) if isinstance(side, Term)), self.code.constant(0))
        if self.number is not None:
            return model.like(chosen if self.number else other)
        condition, first, second = self.together(model.like(chosen), model.like(other))
        return self.code.pure(model.kind, first.lanes, f"select {condition}, {first}, {second}")

    def at_most(self, limit: Operand) -> "Term":
        """A NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> "Term":
        return (self < limit).select(limit, self)

    def convert(self, instruction: str, kind: str) -> "Term":
        if kind == self.kind:
            return self
        return self.code.pure(kind, self.lanes, f"{instruction} {self} to {type_text(kind, self.lanes)}")

    def resize(self, kind: str, signed: bool = True) -> "Term":
        """To another width of integer, or of float."""
        wider = BITS[kind] > BITS[self.kind]
        if self.is_float:
            return self.convert("fpext" if wider else "fptrunc", kind)
        if not wider:
            return self.convert("trunc", kind)
        return self.convert("sext" if signed else "zext", kind)

    def view(self, kind: str) -> "Term":
        if kind == "ptr":
            return self.convert("inttoptr", kind)
        return self.convert("ptrtoint" if self.kind == "ptr" else "bitcast", kind)

    @property
    def bits(self) -> "Term":
        return self.view(f"i{BITS[self.kind]}")

    def intrinsic(self, name: str, *others: Operand, flags: Sequence["Term"] = ()) -> "Term":
        terms = self.together(*others)
        name = f"llvm.{name}.{terms[0].suffix}"
        return self.code.call(name, [*terms, *flags], self.kind, terms[0].lanes, pure=True)

    def hidden(self) -> "Term":
        """The same integer, of which LLVM's loop passes know nothing."""
        return self if self.number is not None else self.intrinsic("expect", 0)

    def fma(self, factor: Operand, addend: Operand) -> "Term":
        """With one rounding where the machine has the instruction."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def lane(self, index: "Term | int") -> "Term":
        if self.number is not None:
            return self.like(self.number)
        if self.lanes == 1:
            return self
        return self.code.pure(self.kind, 1, f"extractelement {self}, {self.code.index(index)}")

    def shuffle(self, picks: Sequence[int], other: "Term | None" = None) -> "Term":
        """Lanes of this vector followed by the other."""
        if len(picks) == 1:
            return self.lane(picks[0])
        if self.lanes == 1 and not other:
            return self.spread(len(picks))
        order = self.code.vector(picks, "i32")
        return self.code.pure(self.kind, len(picks), f"shufflevector {self}, {other or self}, {order}")

    def split(self, lanes: int) -> "list[Term]":
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def padded(self, lanes: int) -> "Term":
        """With zeros in the further lanes."""
        if self.lanes == 1:
            return self.code.vector([lane == 0 for lane in range(lanes)], "i1").select(self, 0)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], self.like(0).spread(self.lanes))

    def sum(self) -> "Term":
        """Of a vector of integers."""
        return self.code.call(f"llvm.vector.reduce.add.{self.suffix}", [self], self.kind)

    def any(self) -> "Term":
        return self if self.lanes == 1 else self.code.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "i1")

    def all(self) -> "Term":
        return ~(~self).any()

    def at(self, index: "Term | int", kind: str = "i8") -> "Term":
        """A pointer moved by a number of elements."""
        index = self.code.index(index)
        lanes = max(self.lanes, index.lanes)
        return self if index.number == 0 else self.code.pure("ptr", lanes, f"getelementptr {kind}, {self}, {index}")


def joined(parts: Sequence[Term]) -> Term:
    """Undoes `split`."""
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    left = joined(parts[:middle])
    right = joined(parts[middle:])
    return left.shuffle(range(2 * left.lanes), right)


class Variable:
    """A term that may change across control flow. LLVM keeps it in a register."""

    def __init__(self, initial: Term, slot: Term | None = None) -> None:
        self.initial = initial
        self.slot = slot or initial.code.stack(initial.type)
        if not slot:
            self.set(initial)

    def get(self) -> Term:
        return self.slot.code.effect(self.initial.kind, self.initial.lanes, f"load {self.initial.type}, {self.slot}")

    def set(self, term: Operand) -> None:
        self.slot.code.write(f"store {self.initial.like(term).spread(self.initial.lanes)}, {self.slot}")
