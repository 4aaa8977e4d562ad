"""The one analysis of addresses: what is known about runs of neighbouring elements, on top of their polynomials.

A run of n along an axis starts at a multiple of n, and n divides the side. For `(pid * 64 + arange(64)) % M`, with M a
multiple of 16, the contiguity is 16 and each run of 16 starts at a multiple of 16: enough for 16-byte loads.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS
from tegula.ir.types import Pointer
from tegula.passes.analysis.forms import DEEPEST, INDICES
from tegula.passes.analysis.polynomials import Atom, Polynomial
from tegula.passes.analysis.ranges import Ranges


def _divisors(number: int) -> list[int]:
    """Greatest first."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)}, reverse=True)


class Addresses(Ranges):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._kernel = kernel
        self._promised = {value: facts.divisor for value, facts in zip(kernel.parameters, kernel.facts, strict=True)}
        self._known: dict[Hashable, int] = {}
        self._supposed: dict[Hashable, int] | None = None  # of carried values, while a nest is being settled
        self._weakened = False
        for op in kernel.body.ops:
            if op.name == "assume":
                self._note_assumption(op.operands[0])

    @cached_property
    def proven(self) -> "Addresses":
        """The same analysis without the kernel's hints, for whatever reaches further than one vector.

        Triton relies on a hint for 16 bytes at most, so working kernels promise a block what holds only for those.
        """
        relies = any(op.name == "hint" and not self.is_arithmetic(op.result) for op in self._kernel.body.walk())
        return _WithoutHints(self._kernel) if relies else self

    def _note_assumption(self, condition: Value) -> None:
        """Takes in `x % n == 0`."""
        test = condition.made_by("compare")
        remainder = test and test["predicate"] == "eq" and test.operands[1].constant == 0 and test.operands[0].op
        if remainder and remainder.name == "rem" and remainder.result.element.is_integer:
            value = remainder.operands[0]
            divisor = int(remainder.operands[1].constant or 1)
            self._promised[value] = math.lcm(self._promised.get(value, 1), divisor)

    def contiguity(self, value: Value, axis: int) -> int:
        """The length of the runs in which each element is one more than the last."""
        return self._contiguity(self.form(value), axis, value.shape[axis])

    def usual_contiguity(self, value: Value, axis: int) -> int:
        """The same, if nothing wrapped."""
        return self._contiguity(self.usual_form(value), axis, value.shape[axis])

    def constancy(self, value: Value, axis: int) -> int:
        """The length of the runs in which all elements are equal."""
        return self._constancy(self.congruent(value).atoms(), axis, value.shape[axis])

    def divisor(self, value: Value, axis: int = -1, run: int = 1) -> int:
        """What divides the first element of each run, or with no axis every element. 0 stands for everything."""
        return self.form_divisor(self.form(value), axis, run)

    def vector_width(self, pointer: Value, axis: int, most: int, *masks: Value) -> int:
        """The most elements, a power of two up to `most`, that one aligned access along the axis can take."""
        width = math.gcd(most, self.contiguity(pointer, axis), *(self.constancy(mask, axis) for mask in masks))
        while self.divisor(pointer, axis, width) % width:
            width //= 2
        return width

    def form_divisor(self, form: Polynomial, axis: int = -1, run: int = 1) -> int:
        def of_atom(atom: Atom) -> int:
            own = atom.axes.index(axis) if axis >= 0 and axis in atom.axes else -1
            if atom.value is None:
                return run if own >= 0 else 1
            return self._fact(self._opaque_divisor, atom.value, own, run if own >= 0 else 1)

        return math.gcd(*(count * math.prod(map(of_atom, atoms)) for atoms, count in form.terms.items()))

    def _constancy(self, atoms: Iterable[Atom], axis: int, side: int) -> int:
        along = [atom for atom in atoms if axis in atom.axes]
        runs = (self._fact(self._opaque_constancy, a.value, a.axes.index(axis)) if a.value else 1 for a in along)
        return math.gcd(side, *runs)

    def _contiguity(self, form: Polynomial, axis: int, side: int) -> int:
        best = 1
        for (atom, *others), count in form.part(lambda atom: axis in atom.axes).terms.items():
            if count == 1 and not others:
                own = self._fact(self._opaque_contiguity, atom.value, atom.axes.index(axis)) if atom.value else side
                best = max(best, math.gcd(own, self._constancy((form - atom).atoms(), axis, side)))
        return best

    def _aligned_run(self, form: Polynomial, axis: int, side: int) -> int:
        """The longest runs that count up from a multiple of their length."""
        runs = _divisors(self._contiguity(form, axis, side))
        return next(run for run in runs if self.form_divisor(form, axis, run) % run == 0)

    # Facts about opaque values

    def _fact(self, rule: Callable[..., int], value: Value, *where: int) -> int:
        key = (rule.__name__, value, where)
        if key not in self._known:
            if self._depth > DEEPEST:
                return 1
            self._depth += 1
            self._known[key] = self._merged(rule, key, value, where) if value in self.merges else rule(value, *where)
            self._depth -= 1
        return self._known[key]

    def _merged(self, rule: Callable[..., int], key: Hashable, value: Value, where: tuple[int, ...]) -> int:
        """Supposes that each carried value keeps what its initial one has, and weakens that until all loops agree.

        The loops of a nest are weakened together. To settle each inner one anew would take exponential time.
        """
        if self._supposed is not None:
            return self._suppose(self._supposed, rule, key, value, where)
        supposed: dict[Hashable, int] = {}
        self._supposed = supposed
        settled = len(self._known)
        while True:
            self._weakened = False
            found = self._suppose(supposed, rule, key, value, where)
            if not self._weakened:
                self._supposed = None
                return found
            while len(self._known) > settled:
                self._known.popitem()

    def _suppose(
        self,
        supposed: dict[Hashable, int],
        rule: Callable[..., int],
        key: Hashable,
        value: Value,
        where: tuple[int, ...],
    ) -> int:
        ask = getattr(self, rule.__name__.removeprefix("_opaque_"))
        first, second = self.merges[value]
        self._known[key] = guess = math.gcd(supposed.get(key, 0), ask(first, *where))
        supposed[key] = found = math.gcd(guess, ask(second, *where))
        self._weakened |= found != guess
        return found

    def _division(self, op: Op, axis: int) -> int:
        """The runs of a dividend that lie between two multiples of the divisor."""
        dividend, other = op.operands
        if op.name in ("div", "rem"):
            period = self.divisor(other)
        elif (bits := other.constant) is None or not 0 <= bits < 1 << 31:
            period = 1
        elif op.name == "shr":
            period = 1 << min(int(bits), 30)
        else:
            period = _power_of_two(int(bits) + 1)  # an `and` keeps so many low bits
        run = self._aligned_run(self.form(dividend), axis, dividend.shape[axis])
        run = math.gcd(run, period, self.constancy(other, axis))
        # Division rounds towards 0, so below 0 the runs start one past a multiple.
        if run > 1 and op.name in ("div", "rem") and not self.is_nonnegative(self.form(dividend)):
            return 1
        return run

    def _opaque_contiguity(self, value: Value, axis: int) -> int:
        if not (op := value.op) or value.element.is_float:
            return 1
        if self.is_arithmetic(value):
            # A value wraps only at a multiple of a power of two, which an aligned run never straddles.
            return _power_of_two(self._aligned_run(self.congruent(value), axis, value.shape[axis]))
        if op.name in ("rem", "and") and value.element in INDICES:
            return self._division(op, axis)
        if op.name == "select":
            arms = (self.contiguity(arm, axis) for arm in op.operands[1:])
            return math.gcd(self.constancy(op.operands[0], axis), *arms)
        if op.name == "hint":
            said = math.gcd(op["values"][axis], value.shape[axis]) if op["kind"] == "max_contiguous" else 1
            return max(said, self.contiguity(op.operands[0], axis))
        if _retypes_pointer(op) and op.operands[0].scalar.size == value.scalar.size:
            return self.contiguity(op.operands[0], axis)
        return 1

    def _opaque_constancy(self, value: Value, axis: int) -> int:
        op = value.op
        side = value.shape[axis]
        if op and op.name == "constant":
            return side
        if self.is_arithmetic(value):
            return self.constancy(value, axis)
        if op and op.name == "broadcast":
            return self.constancy(op.operands[0], axis) if op.operands[0].shape[axis : axis + 1] == (side,) else side
        if not op or not (OPS[op.name].elementwise or op.name == "load"):
            return 1
        run = math.gcd(*(self.constancy(operand, axis) for operand in op.operands))
        if op.name in ("div", "shr") and value.element in INDICES:
            return max(run, self._division(op, axis))
        if op.name == "hint" and op["kind"] == "max_constancy":
            return max(run, math.gcd(op["values"][axis], side))
        bounds = self.bounds(value) if op.name == "compare" else None
        if bounds and len(bounds) == 1:
            # A bound changes sign between -1 and 0, which an aligned run never straddles.
            return max(run, *(self._aligned_run(form, axis, side) for form in (bounds[0], -bounds[0] - 1)))
        return run

    def _opaque_divisor(self, value: Value, axis: int, run: int) -> int:
        size = value.scalar.size if isinstance(value.element, Pointer) else 1
        return math.lcm(_in_elements(self._promised.get(value, 1), size), self._derived_divisor(value, axis, run, size))

    def _derived_divisor(self, value: Value, axis: int, run: int, size: int) -> int:
        if loop := self.counters.get(value):
            return math.gcd(self.divisor(loop.operands[0]), self.divisor(loop.operands[2]))
        if not (op := value.op) or value.element.is_float:
            return 1
        if self.is_arithmetic(value):
            return _power_of_two(self.form_divisor(self.congruent(value), axis, run))
        if op.name in ("rem", "min", "max", "select"):
            return math.gcd(*(self.divisor(operand, axis, run) for operand in op.operands[-2:]))
        if op.name == "and":
            return max(_power_of_two(self.divisor(each, axis, run)) for each in op.operands)
        if op.name == "div" and (by := int(op.operands[1].constant or 0)) > 0:
            whole = self.divisor(op.operands[0], axis, run)
            return whole // by if whole % by == 0 else 1
        if _retypes_pointer(op):
            return _in_elements(self.divisor(op.operands[0], axis, run) * op.operands[0].scalar.size, size)
        return self._hinted_divisor(value, axis, run, size) if op.name == "hint" else 1

    def _hinted_divisor(self, value: Value, axis: int, run: int, size: int) -> int:
        """`multiple_of` speaks of the first element of each contiguous run, whichever hint in a chain gives those."""
        source = value
        said = 1
        while hint := source.made_by("hint"):
            source = hint.operands[0]
            if hint["kind"] == "multiple_of":
                said = math.lcm(said, _in_elements(hint["values"][axis] if axis >= 0 else min(hint["values"]), size))
        for each in range(len(value.shape)):
            contiguity = self._fact(self._opaque_contiguity, value, each)
            if contiguity > 1 and each != axis:
                said = 1
            elif run % contiguity:
                said = math.gcd(said, run)
        return math.lcm(said, self.divisor(source, axis, run))

    def adds_nothing(self, hint: Op) -> bool:
        source = hint.operands[0]
        if hint["kind"] != "multiple_of":
            known = self.contiguity if hint["kind"] == "max_contiguous" else self.constancy
            sides = zip(source.shape, hint["values"], strict=False)
            return all(known(source, axis) % math.gcd(*pair) == 0 for axis, pair in enumerate(sides))
        size = source.scalar.size if isinstance(source.element, Pointer) else 1
        runs = [(axis, self.contiguity(source, axis)) for axis in range(len(source.shape))] or [(-1, 1)]
        return all(self.divisor(source, axis, run) * size % hint["values"][axis] == 0 for axis, run in runs)


class _WithoutHints(Addresses):
    def adds_nothing(self, hint: Op) -> bool:
        return True


def _power_of_two(number: int) -> int:
    """The greatest that divides it."""
    return number & -number


def _retypes_pointer(op: Op) -> bool:
    return op.name == "bitcast" and all(isinstance(value.element, Pointer) for value in (op.operands[0], op.result))


def _in_elements(divisor: int, size: int) -> int:
    return divisor // size if divisor % size == 0 else 1
