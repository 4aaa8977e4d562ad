"""Each integer and pointer tile as a polynomial, and each mask as bounds.

        a + (pid * 64 + arange(64))[:, None] * stride + arange(32)[None, :]
    is  a + 64 pid stride + stride axis0 + axis1

Pointers count in elements. Whatever is not a polynomial, such as a remainder or a loaded index, is an opaque atom, of
which addresses.py works out what it can.

Integers wrap, so a value and its polynomial may differ by a multiple of 2^32 or 2^64. That is harmless within sums and
products, but not where the value is widened, compared or divided. There it is its polynomial only if ranges.py shows
that nothing wraps, and otherwise an atom of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import I32, I64, U32, U64, Pointer, Scalar, Shape
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.polynomials import Atom, Polynomial, coordinate
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import defined_in

DEEPEST = 48  # of opaque values within each other; past it, nothing is known
_Answer = TypeVar("_Answer")
INDICES = (I32, I64, U32, U64)  # the types whose arithmetic is followed
_MOST_TERMS = 32
_SEEN_THROUGH = ("constant", "arange", *REARRANGING, "add", "offset", "sub", "mul", "shl", "cast", "hint")


def source_axes(op: Op) -> list[int] | None:
    """For an op that only renames axes, the result's axis for each of the source's, or -1 for a side of 1."""
    old = op.operands[0].shape
    new = op.result.shape
    if op.name == "transpose":
        axes: Sequence[int] = [op["order"].index(axis) for axis in range(len(old))]
    elif op.name == "broadcast":
        axes = range(len(old))
    elif op.name == "reshape" and [side for side in old if side > 1] == [side for side in new if side > 1]:
        long = (axis for axis, side in enumerate(new) if side > 1)
        axes = [next(long) if side > 1 else -1 for side in old]
    else:
        return None
    return [axis if side > 1 else -1 for axis, side in zip(axes, old, strict=True)]


class Forms:
    """Values as polynomials."""

    def __init__(self, kernel: Kernel) -> None:
        self.merges = merges(kernel.body)
        self.counters = {op.regions[0].arguments[0]: op for op in kernel.body.walk() if op.name == "for"}
        self._forms: dict[Value, Polynomial] = {}
        self._atoms: dict[Value, Polynomial] = {}
        self._answers: dict[tuple[str, Value], Any] = {}
        self._depth = 0

    def form(self, value: Value) -> Polynomial:
        """What the value equals. For a pointer, that is modulo 2^64, as addresses are."""
        if isinstance(value.element, Pointer) or self.is_exact(value):
            return self.congruent(value)
        view = value.made_by("broadcast", "reshape", "transpose")
        if view and (axes := source_axes(view)) is not None:
            return self.form(view.operands[0]).renamed(axes)
        return self.opaque(value)

    def congruent(self, value: Value) -> Polynomial:
        """What the value equals before it is wrapped into its type."""
        pending = [value]  # not recursive, since an unrolled loop makes chains of any length
        while pending:
            top = pending[-1]
            linear = top.op and top.op.name in _SEEN_THROUGH and not top.element.is_float
            if top.op and linear and (missing := [each for each in top.op.operands if each not in self._forms]):
                pending += missing
            elif pending.pop() not in self._forms:
                form = self._algebra(top.op) if top.op and linear else None
                form = form if form is not None and len(form.terms) <= _MOST_TERMS else self.opaque(top)
                self._forms.setdefault(top, form)
        return self._forms[value]

    def is_arithmetic(self, value: Value) -> bool:
        """Whether it is made by arithmetic that polynomials follow. If such a value is an atom, it may wrap."""
        return self.congruent(value) is not self.opaque(value)

    def before_wrapping(self, atom: Atom) -> Polynomial | None:
        """The polynomial behind an atom that is one only because its arithmetic may wrap."""
        return self.congruent(atom.value).renamed(atom.axes) if atom.value and self.is_arithmetic(atom.value) else None

    def usual_form(self, value: Value) -> Polynomial:
        """What the value would be if nothing wrapped. It may guide a choice between ways that are all right."""
        return self.answer(self._usual_form, value, self.congruent(value))

    def _usual_form(self, value: Value) -> Polynomial:
        def unwrapped(atom: Atom) -> Polynomial | Atom:
            if atom.value and self.is_arithmetic(atom.value):
                return self.usual_form(atom.value).renamed(atom.axes)
            return atom

        form = self.congruent(value)
        return form.replace(unwrapped) if any(a.value and self.is_arithmetic(a.value) for a in form.atoms()) else form

    def is_exact(self, value: Value) -> bool:
        """Whether the value equals its congruent polynomial."""
        raise NotImplementedError

    def opaque(self, value: Value) -> Polynomial:
        if value not in self._atoms:
            axes = tuple(axis if side > 1 else -1 for axis, side in enumerate(value.shape))
            self._atoms[value] = Polynomial.of(Atom(len(self._atoms), axes, value))
        return self._atoms[value]

    def adds_nothing(self, hint: Op) -> bool:
        """Whether a hint can be seen through. One that says something new must stay an atom, to carry it."""
        raise NotImplementedError

    def _algebra(self, op: Op) -> Polynomial | None:
        parts = [self._forms[value] for value in op.operands]
        element = op.result.element
        if op.name == "constant":
            return Polynomial.of(op["value"])
        if op.name in ("broadcast", "reshape", "transpose"):
            return self._rearranged(op, parts[0])
        if not (element in INDICES or isinstance(element, Pointer)):
            return None
        match op.name:
            case "arange":
                return Polynomial.of(coordinate(0) if op.result.shape != (1,) else 0)
            case "add":
                return parts[0] + parts[1]
            case "offset":
                return parts[0] + self._widened(op.operands[1])
            case "sub":
                return parts[0] - parts[1]
            case "mul":
                return parts[0] * parts[1]
            case "shl" if (count := parts[1].constant) is not None and 0 <= count < 31:
                return parts[0] * (1 << count)
            case "cast" if op.operands[0].element in INDICES:
                return self._widened(op.operands[0]) if element.bits == 64 else parts[0]
            case "hint" if self.adds_nothing(op):
                return parts[0]
            case "slice" if not any(atom.value and atom.varies for atom in parts[0].atoms()):
                sides = zip(op["starts"], op["steps"], op.result.shape, strict=True)
                moved = [_along(axis, side) * step + start for axis, (start, step, side) in enumerate(sides)]
                return parts[0].replace(lambda atom: atom if atom.value else moved[atom.axes[0]])
        return None

    def _widened(self, value: Value) -> Polynomial:
        """Congruent modulo 2^64."""
        return self.congruent(value) if value.element.bits == 64 else self.form(value)

    def _rearranged(self, op: Op, source: Polynomial) -> Polynomial | None:
        if (axes := source_axes(op)) is not None:
            return source.renamed(axes)
        # Any reshape keeps a form that is linear in the row-major position.
        old = _position(op.operands[0].shape)
        new = _position(op.result.shape)
        varying = source.part(lambda atom: atom.varies)
        innermost = max(axis for axis, side in enumerate(op.operands[0].shape) if side > 1)
        scale, _ = varying.divide(Polynomial.of(coordinate(innermost)))
        linear = varying == old * scale and not any(atom.varies for atom in scale.atoms())
        return source - varying + new * scale if linear else None

    def stride(self, value: Value, axis: int) -> Polynomial | None:
        """How much the value grows along the axis, except where it wraps."""
        return self.usual_form(value).slope(axis)

    def advance(self, value: Value, loop: Op) -> Polynomial | None:
        """How much the value grows with each iteration of a `for`, if that is the same except where it wraps."""
        slope, rest = self.usual_form(value).divide(self.form(loop.regions[0].arguments[0]))
        inside = defined_in(loop)
        if any(atom.value in inside for part in (slope, rest) for atom in part.atoms()):
            return None
        return slope * self.form(loop.operands[2])

    def answer(self, rule: Callable[[Value], _Answer], value: Value, unknown: _Answer) -> _Answer:
        """Applies a recursive rule once for each value, since an unrolled loop makes long chains that fork and meet."""
        if (key := (rule.__name__, value)) not in self._answers and self._depth <= DEEPEST:
            self._answers[key] = unknown  # what a rule gets that comes back to its own question
            self._depth += 1
            self._answers[key] = rule(value)
            self._depth -= 1
        answer: _Answer = self._answers.get(key, unknown)
        return answer

    def bounds(self, mask: Value) -> list[Polynomial] | None:
        """Polynomials that are all at least 0 exactly where the mask is true."""
        return self.answer(self._bounds, mask, None)

    def _bounds(self, mask: Value) -> list[Polynomial] | None:
        op = mask.op
        if mask.constant is not None:
            return [] if mask.constant else [Polynomial.of(-1)]
        if op and op.name == "and":
            left, right = map(self.bounds, op.operands)
            return None if left is None or right is None else list(dict.fromkeys(left + right))
        if op and op.name in ("broadcast", "reshape", "transpose"):
            inner = self.bounds(op.operands[0])
            moved = [self._rearranged(op, bound) for bound in inner or ()]
            return None if inner is None or None in moved else [bound for bound in moved if bound is not None]
        if op and op.name == "compare" and op.operands[0].element in INDICES and op["predicate"] != "ne":
            excess = self.form(op.operands[0]) - self.form(op.operands[1])
            by_predicate = {"ge": [excess], "gt": [excess - 1], "le": [-excess], "lt": [-excess - 1]}
            return by_predicate.get(op["predicate"], [excess, -excess])
        return None if mask.shape else [self.opaque(mask) - 1]


def _along(axis: int, side: int) -> Polynomial:
    return Polynomial.of(coordinate(axis) if side > 1 else 0)


def _position(shape: Shape) -> Polynomial:
    return sum((_along(axis, side) * math.prod(shape[axis + 1 :]) for axis, side in enumerate(shape)), Polynomial())


def materialize(builder: Builder, form: Polynomial, element: Scalar = I64) -> Value:
    """Emits a polynomial in scalars. One that holds a pointer gives a pointer."""
    total = builder.constant(form.terms.get((), 0), element)
    base = None
    for monomial, coefficient in form.terms.items():
        factors = [builder.reshape(atom.value, ()) for atom in monomial if atom.value]
        if factors and isinstance(factors[0].element, Pointer):
            base = factors[0]
        elif factors:
            product = builder.cast(factors[0], element)
            for factor in factors[1:]:
                product = builder.binary("mul", product, builder.cast(factor, element))
            product = product if coefficient == 1 else builder.binary("mul", product, coefficient)
            total = product if total.constant == 0 else builder.binary("add", total, product)
    return builder.offset(base, total) if base else total
