"""Computes only the first lane of a vector whose slope is known, and the test that the other lanes follow it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.elements.arithmetic import integer_arithmetic
from tegula.backends.cpu.elements.conversions import constant, kind_of
from tegula.backends.cpu.loops.schedule import Scheduler
from tegula.backends.cpu.loops.slopes import period_of
from tegula.ir.nodes import Op, Value
from tegula.passes.analysis.forms import source_axes

Element: TypeAlias = Callable[[Value, Sequence[Term]], Term]  # gives a tile's element as any other reader gets it
Elementwise: TypeAlias = Callable[[Op, Sequence[Term]], Term]


class Lead:
    def __init__(
        self, code: Function, scheduler: Scheduler, element: Element, elementwise: Elementwise, lanes: int
    ) -> None:
        self.code = code
        self.scheduler = scheduler
        self.element = element
        self.elementwise = elementwise
        self.lanes = lanes
        self.is_followed = code.constant(1, "i1")
        self._known: dict[tuple[Value, tuple[Term, ...], int], Term] = {}
        self._zero = code.constant(0)

    def first(self, value: Value, index: tuple[Term, ...], axis: int, is_kept: bool = True) -> Term:
        """The vector lies along `axis` from `index`. What a stored tile was made from is not kept for its readers."""
        if not value.shape or (is_kept and (axis < 0 or value.shape[axis] == 1)):
            return self.element(value, index)
        if (value, index, axis) not in self._known:
            assert value.op
            is_kept = is_kept and value in self.scheduler.leaves
            self._known[value, index, axis] = self._compute(value.op, index, axis, is_kept)
        return self._known[value, index, axis]

    def _compute(self, op: Op, index: tuple[Term, ...], axis: int, is_kept: bool) -> Term:
        if op.name == "constant":
            return constant(self.code, op["value"], op.result.element)
        if op.name == "arange":
            return index[0].resize(kind_of(op.result.element))
        if op.name in ("broadcast", "reshape", "transpose"):
            axes = source_axes(op) or ()
            moved = tuple(index[each] if each >= 0 else self._zero for each in axes)
            return self.first(op.operands[0], moved, axes.index(axis) if axis >= 0 and axis in axes else -1, is_kept)
        terms = [self.first(value, index, axis, is_kept) for value in op.operands]
        self._require(op, terms, axis)
        return self.elementwise(op, terms)

    def _require(self, op: Op, terms: Sequence[Term], axis: int) -> None:
        """Sums and products keep their slopes even where they wrap. These ops do not."""
        if op.name not in ("offset", "cast", "div", "rem", "shr", "and"):
            return
        number = int(op.name == "offset")
        value = op.operands[number]
        term = terms[number]
        reach = (self.scheduler.slopes.along(value, axis) or 0) * (self.lanes - 1)
        if not reach:
            return
        if op.name in ("shr", "and"):
            period = period_of(op) or 0
            self.is_followed &= (term & (period - 1)) <= period - 1 - reach
            return
        self.is_followed &= term <= value.scalar.limits[1] - reach
        if op.name in ("div", "rem"):
            divisor = terms[1]
            remainder = integer_arithmetic("rem", term, divisor, signed=False)  # it counts only if both are >= 0
            self.is_followed &= (term >= 0) & (divisor > reach) & (remainder < divisor - reach)
