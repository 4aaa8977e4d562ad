"""Writes LLVM IR as text, from Python expressions and structured control flow.

A term is a scalar or a vector, and an operation on both repeats the scalar. So one piece of Python serves scalar code
and vector code, and what is the same in every lane stays scalar:

    with code.loop(0, count, 16) as index:
        code.store(code.load(source.at(index, "float"), "float", 16) * 2.0 + bias, result.at(index, "float"))
"""

import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tegula.backends.cpu.machine import Machine
from tegula.ir.types import F32, Number

BITS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 128)} | {"half": 16, "float": 32, "double": 64, "ptr": 64}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_ORDERED = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}

Operand: TypeAlias = "Term | Number"


def type_text(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _operator(integer: str, real: str = "", *, reflected: bool = False) -> "Callable[[Term, Operand], Term]":
    def apply(self: "Term", other: Operand) -> "Term":
        left, right = (self.like(other), self) if reflected else (self, other)
        return left.apply(real if self.is_float else integer, right)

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
        for kept, dropped in ((left, right), (right, left)):
            neutral = {"add": 0, "or": 0, "mul": 1, "and": 1 if self.kind == "i1" else -1}.get(instruction)
            if neutral is not None and dropped.number == neutral:
                return kept
        return self.code.pure(left.kind, left.lanes, f"{instruction} {left}, {right.text}")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of what is never negative
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    equals, differs = _comparison("eq"), _comparison("ne")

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
        sign = "" if predicate in ("eq", "ne") else "s" if signed else "u"
        return self.code.pure("i1", left.lanes, f"icmp {sign}{predicate} {left}, {right.text}")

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
        return self.convert(("sext" if signed else "zext") if wider else "trunc", kind)

    def view(self, kind: str) -> "Term":
        return self.convert("inttoptr" if kind == "ptr" else "ptrtoint" if self.kind == "ptr" else "bitcast", kind)

    @property
    def bits(self) -> "Term":
        return self.view(f"i{BITS[self.kind]}")

    def intrinsic(self, name: str, *others: Operand, flags: Sequence["Term"] = ()) -> "Term":
        terms = self.together(*others)
        name = f"llvm.{name}.{terms[0].suffix}"
        return self.code.call(name, [*terms, *flags], self.kind, terms[0].lanes, pure=True)

    def fma(self, factor: Operand, addend: Operand) -> "Term":
        """With one rounding where the machine has the instruction."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def lane(self, index: "Term | int") -> "Term":
        if self.lanes == 1 or self.number is not None:
            return self if self.number is None else self.like(self.number)
        return self.code.pure(self.kind, 1, f"extractelement {self}, {self.code.index(index)}")

    def shuffle(self, picks: Sequence[int], other: "Term | None" = None) -> "Term":
        """Lanes of this vector followed by the other."""
        if len(picks) == 1:
            return self.lane(picks[0])
        order = self.code.vector(picks, "i32")
        return self.code.pure(self.kind, len(picks), f"shufflevector {self}, {other or self}, {order}")

    def split(self, lanes: int) -> "list[Term]":
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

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
    left, right = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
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


class Module:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.globals: dict[str, str] = {}
        self.functions: dict[str, Function] = {}

    def text(self) -> str:
        # Without the width, LLVM would split 512-bit vectors in two.
        attributes = (
            f'attributes #0 = {{ nounwind noinline "min-legal-vector-width"="{self.machine.vector_bytes * 8}" }}'
        )
        parts = [*(function.text() for function in self.functions.values()), *self.globals.values(), attributes]
        return "\n".join(parts) + "\n"


class Function:
    def __init__(self, module: Module, name: str, kinds: Sequence[str], result: str = "void", public: bool = False):
        self.module, self.machine = module, module.machine
        self.parameters = [Term(self, kind, 1, f"%p{number}") for number, kind in enumerate(kinds)]
        listed = ", ".join(map(str, self.parameters))
        self._head = [f"define {'' if public else 'internal '}{result} @{name}({listed}) #0 {{", "entry:"]
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[str, Term] = {}  # the pure instructions that dominate this place
        self._terms = {term.text: term for term in self.parameters}
        self.name = name
        self.block = "entry"
        module.functions[name] = self

    def text(self) -> str:
        return "\n".join([*self._head, *self._lines, "}\n"])

    # Values

    def write(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def effect(self, kind: str, lanes: int, instruction: str) -> Term:
        term = Term(self, kind, lanes, f"%v{next(self._numbers)}")
        self._terms[term.text] = term
        self.write(f"{term.text} = {instruction}")
        return term

    def pure(self, kind: str, lanes: int, instruction: str) -> Term:
        if instruction not in self._known:
            self._known[instruction] = self.effect(kind, lanes, instruction)
        return self._known[instruction]

    def constant(self, number: Number, kind: str = "i64") -> Term:
        if kind in ("float", "double"):
            number = F32.wrap(number) if kind == "float" else float(number)
            return Term(self, kind, 1, "0x" + struct.pack(">d", number).hex(), number)
        if kind == "i1":
            return Term(self, kind, 1, "true" if int(number) & 1 else "false", int(number) & 1)
        half = 1 << BITS[kind] - 1
        number = (int(number) + half) % (2 * half) - half
        return Term(self, kind, 1, str(number), number)

    def index(self, number: "Term | int") -> Term:
        return number if isinstance(number, Term) else self.constant(number)

    def vector(self, numbers: Sequence[int], kind: str = "i64") -> Term:
        if len(numbers) == 1:
            return self.constant(numbers[0], kind)
        return Term(self, kind, len(numbers), f"<{', '.join(f'{kind} {int(number)}' for number in numbers)}>")

    def string(self, text: str) -> Term:
        data = text.encode(errors="replace") + b"\0"
        name, escaped = f"@text.{len(self.module.globals)}", "".join(f"\\{byte:02x}" for byte in data)
        self.module.globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
        return Term(self, "ptr", 1, name)

    def call(
        self, name: str, arguments: Sequence[Term], kind: str = "void", lanes: int = 1, pure: bool = False
    ) -> Term:
        result = type_text(kind, lanes)
        if name not in self.module.functions and name not in self.module.globals:
            self.module.globals[name] = f"declare {result} @{name}({', '.join(term.type for term in arguments)})"
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind == "void":
            self.write(instruction)
            return Term(self, kind, 1, "")
        return (self.pure if pure else self.effect)(kind, lanes, instruction)

    # Memory. Nothing is taken to be aligned.

    def stack(self, type: str) -> Term:
        term = Term(self, "ptr", 1, f"%v{next(self._numbers)}")
        self._terms[term.text] = term
        self._head.append(f"  {term.text} = alloca {type}")
        return term

    def lasting(self, kind: str) -> Variable:
        """A variable that is 0 when the function starts, and not each time that control comes here."""
        zero, slot = self.constant(0, kind), self.stack(kind)
        self._head.append(f"  store {zero}, {slot}")
        return Variable(zero, slot)

    def load(self, pointer: Term, kind: str, lanes: int = 1, volatile: bool = False) -> Term:
        return self.effect(kind, lanes, f"load {'volatile ' * volatile}{type_text(kind, lanes)}, {pointer}, align 1")

    def store(self, term: Term, pointer: Term) -> None:
        self.write(f"store {term}, {pointer}, align 1")

    def prefetch(self, pointer: Term, level: int = 2) -> None:
        self.call("llvm.prefetch.p0", [pointer, *(self.constant(each, "i32") for each in (0, 4 - level, 1))])

    # Control flow

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def leave_if(self, condition: Term, label: str, likely: bool = False) -> None:
        onward = self.label()
        weights = ', !prof !{!"branch_weights", i32 100000, i32 1}' if likely else ""
        self.write(f"br {condition}, label %{label}, label %{onward}{weights}")
        self.place(onward)

    @contextmanager
    def scope(self) -> Iterator[str]:
        """Code that may be left early, by a jump to the label that this gives."""
        known, end = len(self._known), self.label()
        yield end
        self.jump(end)
        self.place(end)
        while len(self._known) > known:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Term, unlikely: bool = False) -> Iterator[None]:
        skipped = ~condition
        with self.scope() as end:
            self.leave_if(skipped, end, likely=unlikely)
            yield

    def branch(self, condition: Term, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        if condition.number is not None:
            (then if condition.number else otherwise)()
            return
        with self.scope() as end:
            with self.when(condition):
                then()
                self.jump(end)
                self.place(self.label())
            otherwise()

    def choose(self, condition: Term, then: Callable[[], Term], otherwise: Callable[[], Term], model: Term) -> Term:
        """Like `select`, but only one side runs. The result has the model's type."""
        result = Variable(model)
        self.branch(condition, lambda: result.set(then()), lambda: result.set(otherwise()))
        return result.get()

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeats until a jump to the label that this gives."""
        top = self.label()
        with self.scope() as end:
            self.jump(top)
            self.place(top)
            yield end
            self.jump(top)
            self.place(self.label())

    @contextmanager
    def loop(self, start: "Term | int", stop: "Term | int", step: int = 1) -> Iterator[Term]:
        """The step must divide the range."""
        start, stop = self.index(start), self.index(stop)
        if start.number is not None and stop.number is not None and 0 < stop.number - start.number <= step:
            yield start
            return
        counter = Variable(start)
        with self.when(start < stop), self.forever() as end:
            index = counter.get()
            yield index
            following = index.apply("add nsw", step)
            counter.set(following)
            self.leave_if(following.equals(stop), end)

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Code that becomes a function of its own. It cannot jump out, and only `Variable`s carry its results."""
        outer = self._head, self._lines, self._known, self._terms, self.block
        self._head, self._lines, self._known, self._terms, self.block = [], [], {}, {}, "entry"
        yield
        body = "\n".join(["entry:", *self._head, *self._lines, "  ret void"])
        self._head, self._lines, self._known, self._terms, self.block = outer
        used = dict.fromkeys(re.findall(r"%[pv]\d+", body))
        listed = ", ".join(str(self._terms[text]) for text in used if text in self._terms)
        name = f"{self.name}.part{next(self._numbers)}"
        self.module.globals[name] = f"define internal void @{name}({listed}) #0 {{\n{body}\n}}"
        self.write(f"call void @{name}({listed})")

    def each_lane(
        self,
        action: Callable[..., Term | None],
        terms: Sequence[Term],
        mask: Term | None = None,
        other: Term | None = None,
    ) -> Term:
        """Runs scalar code on each lane in turn, where the mask holds. Its results replace those lanes of `other`."""
        mask = mask or self.constant(1, "i1")
        other = other or self.constant(0)
        lanes = max(term.lanes for term in (*terms, mask, other))
        results = self.stack(type_text(other.kind, lanes))
        self.store(other.spread(lanes), results)
        flags = mask.resize("i8", signed=False) if mask.number is None else mask
        with self.loop(0, lanes) as lane, self.when(flags.lane(lane).differs(0)):
            if result := action(*(term.lane(lane) for term in terms)):
                self.store(result, results.at(lane, other.kind))
        return self.load(results, other.kind, lanes)
