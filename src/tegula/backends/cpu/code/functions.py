"""LLVM's modules and functions, with control flow as Python's `with` blocks."""

import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tegula.backends.cpu.code.terms import BITS, Term, Variable, type_text
from tegula.backends.cpu.machine import CACHE_LINE, Machine
from tegula.ir.types import F32, Number


class Module:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.features: set[str] = set()  # the extensions of the instruction set that its code uses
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
        self.module = module
        self.machine = module.machine
        self.parameters = [Term(self, kind, 1, f"%p{number}") for number, kind in enumerate(kinds)]
        listed = ", ".join(map(str, self.parameters))
        linkage = "" if public else "internal "
        self._head = [f"define {linkage}{result} @{name}({listed}) #0 {{", "entry:"]
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[str, Term] = {}  # the pure instructions that dominate this place
        self._terms = {term.text: term for term in self.parameters}
        self.name = name
        self.null = Term(self, "ptr", 1, "null", 0)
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
        if kind == "ptr" and number == 0:
            return self.null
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
        return self.data(text.encode(errors="replace") + b"\0")

    def data(self, data: bytes) -> Term:
        name = f"@text.{len(self.module.globals)}"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.module.globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
        return Term(self, "ptr", 1, name)

    def call(
        self, callee: str | Term, arguments: Sequence[Term], kind: str = "void", lanes: int = 1, pure: bool = False
    ) -> Term:
        """Calls a function by its name, or through a pointer."""
        result = type_text(kind, lanes)
        if isinstance(callee, str) and callee not in self.module.functions:
            declaration = f"declare {result} @{callee}({', '.join(term.type for term in arguments)})"
            self.module.globals.setdefault(callee, declaration)
        address = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {result} {address}({', '.join(map(str, arguments))})"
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

    def zeros_on_stack(self, size: Term | int) -> Term:
        """Bytes that start on a cache line. They last until the function returns, so this has no place in a loop."""
        size = self.index(size)
        pointer = self.effect("ptr", 1, f"alloca i8, {size}, align {CACHE_LINE}")
        self.call("llvm.memset.p0.i64", [pointer, self.constant(0, "i8"), size, self.constant(0, "i1")])
        return pointer

    def lasting(self, kind: str) -> Variable:
        """A variable that is 0 when the function starts, and not each time that control comes here."""
        zero = self.constant(0, kind)
        slot = self.stack(kind)
        self._head.append(f"  store {zero}, {slot}")
        return Variable(zero, slot)

    def load(self, pointer: Term, kind: str, lanes: int = 1, volatile: bool = False) -> Term:
        instruction = "load volatile" if volatile else "load"
        return self.effect(kind, lanes, f"{instruction} {type_text(kind, lanes)}, {pointer}, align 1")

    def store(self, term: Term, pointer: Term, volatile: bool = False) -> None:
        instruction = "store volatile" if volatile else "store"
        self.write(f"{instruction} {term}, {pointer}, align 1")

    def prefetch(self, pointer: Term, level: int = 2) -> None:
        flags = (0, 4 - level, 1)  # for reading, how close to keep it, and as data
        self.call("llvm.prefetch.p0", [pointer, *(self.constant(flag, "i32") for flag in flags)])

    # Control flow

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def leave(self, label: str) -> None:
        """Jumps from the end of a `when`."""
        self.jump(label)
        self.place(self.label())

    def finish(self, result: Term | None = None) -> None:
        self.write(f"ret {result or 'void'}")

    def return_early(self) -> None:
        self.finish()
        self.place(self.label())

    def leave_if(self, condition: Term, label: str, likely: bool = False) -> None:
        onward = self.label()
        weights = ', !prof !{!"branch_weights", i32 100000, i32 1}' if likely else ""
        self.write(f"br {condition}, label %{label}, label %{onward}{weights}")
        self.place(onward)

    @contextmanager
    def scope(self) -> Iterator[str]:
        """Code that may be left early, by a jump to the label that this gives."""
        known = len(self._known)
        end = self.label()
        yield end
        self.jump(end)
        self.place(end)
        while len(self._known) > known:  # what may have been skipped cannot be reused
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
                self.leave(end)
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
            self.leave(top)

    @contextmanager
    def loop(self, start: "Term | int", stop: "Term | int", step: int = 1) -> Iterator[Term]:
        """The step must divide the range."""
        start = self.index(start)
        stop = self.index(stop)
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
        outer = self._head, self._lines, self._known, self._terms
        self._head, self._lines, self._known, self._terms = [], [], {}, {}
        yield
        body = "\n".join(["entry:", *self._head, *self._lines, "  ret void"])
        self._head, self._lines, self._known, self._terms = outer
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
        readers = [self._lanes_of(term) for term in (flags, *terms)]
        with self.loop(0, lanes) as lane:
            flag, *elements = (read(lane) for read in readers)
            with self.when(flag.differs(0)):
                if result := action(*elements):
                    self.store(result, results.at(lane, other.kind))
        return self.load(results, other.kind, lanes)

    def _lanes_of(self, term: Term) -> Callable[[Term], Term]:
        """Gives a lane by its number. LLVM would write the whole vector to the stack again for each."""
        if term.lanes == 1 or term.number is not None or term.kind == "i1":
            return term.lane
        copy = self.stack(term.type)
        self.store(term, copy)
        return lambda lane: self.load(copy.at(lane, term.kind), term.kind)
