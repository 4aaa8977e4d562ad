"""The values that each integer can take, and so whether its arithmetic wraps.

Ranges start from `arange`, program ids, loop bounds, arguments and types, and are narrowed by comparisons and by
`tl.assume`. Where they show that nothing wraps unless the launch is huge, that becomes a *guard* of the kernel:

    program_id(0) * stride + arange(64)    is exact where    (grid[0] - 1) * stride    is from -2^31 to 2^31 - 64

A launch that breaks a guard runs the general variant, which is compiled with none. A guard that even a small launch
would break is never made, so a hash or a loaded index simply stays opaque.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.recipes import Recipe
from tegula.ir.types import I1, I64, U64, Scalar, Shape
from tegula.passes.analysis import intervals
from tegula.passes.analysis.forms import Forms
from tegula.passes.analysis.intervals import ONE, ZERO, Interval, IntervalEnd, greater, lesser
from tegula.passes.analysis.polynomials import Atom, Polynomial
from tegula.passes.analysis.recompute import REARRANGING

_LONGEST_GRID = (1 << 31) - 1
_NO_WRAP = "no index wraps around"
_NOT_NEGATIVE = "no divisor, start or step is negative"

_Condition = tuple[Value, bool]  # one i1, and what it is known to be


class Ranges(Forms):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._guards = kernel.guards
        self._is_general = kernel.options.general
        self._places = {value: index for index, value in enumerate(kernel.parameters)}
        self._conditions = dict(_conditions_of_values(kernel.body, ()))

    def is_exact(self, value: Value) -> bool:
        while (view := value.made_by("broadcast", "reshape", "transpose")) and self.is_arithmetic(value):
            value = view.operands[0]
        if value.constant is not None or not self.is_arithmetic(value):
            return True
        return self.answer(self._is_exact, value, False)

    def _is_exact(self, value: Value) -> bool:
        form = self.congruent(value)
        if self.fits(form, value.scalar, value.shape):
            return True
        return self._within(self._range_of_form(form, value.shape, self._known_bounds(value)), value.scalar)

    def fits(self, form: Polynomial, element: Scalar, shape: Shape = ()) -> bool:
        """Whether the type holds the polynomial, and also any sum of some of its terms."""
        terms = (intervals.hull(term, Interval(ZERO, ZERO)) for term in self._terms(form, shape))
        return self._within(self._sum(terms), element)

    def is_nonnegative(self, form: Polynomial) -> bool:
        atoms = dict.fromkeys(atom.value for atom in form.atoms() if atom.value and atom.value.element.is_signed)
        if any(coefficient < 0 for coefficient in form.terms.values()):
            return False
        lows = [self.range_of(value).low for value in atoms]
        return self._require([(low, 0, None) for low in lows], _NOT_NEGATIVE)

    def range_of(self, value: Value) -> Interval:
        """Holds every element of an integer."""
        return self.answer(self._range_of, value, Interval.of_type(value.scalar))

    # Guards

    def _require(self, limits: Sequence[tuple[IntervalEnd, int | None, int | None]], meaning: str) -> bool:
        """Whether each end stays from its least to its most: always, or under guards that this adds."""
        conditions: list[tuple[Recipe, bool]] = []  # each with whether a small launch meets it
        for end, least, most in limits:
            if least is not None and end.least < least:
                conditions.append((("le", least, end.recipe), not end.is_constant and end.small >= least))
            if most is not None and end.most > most:
                conditions.append((("le", end.recipe, most), not end.is_constant and end.small <= most))
        if not conditions:
            return True
        if self._guards is None or not all(likely for _, likely in conditions):
            return False
        if self._is_general:  # it has only the guards that its scheduled text came with
            return all(condition in self._guards for condition, _ in conditions)
        for condition, _ in conditions:
            self._guards.setdefault(condition, meaning)
        return True

    def _within(self, interval: Interval, element: Scalar) -> bool:
        least, most = element.limits
        return self._require([(interval.low, least, None), (interval.high, None, most)], _NO_WRAP)

    def _clamped(self, interval: Interval, least: int | None, most: int | None, meaning: str) -> Interval:
        """The same interval, known to lie within those limits if a guard can see to that."""
        if not self._require([(interval.low, least, None), (interval.high, None, most)], meaning):
            return interval

        def limited(end: IntervalEnd) -> IntervalEnd:
            if least is not None and end.least < least < end.most:
                end = end._replace(least=least)
            if most is not None and end.least < most < end.most:
                end = end._replace(most=most)
            return end

        return Interval(*map(limited, interval))

    def _divisor(self, interval: Interval) -> Interval:
        """Hardly any is negative, even one that the grid could make so, such as the tiles left for a last group."""
        low, high = interval
        if low.most <= 0 or math.isinf(low.small):
            return interval
        return self._clamped(Interval(low._replace(small=max(low.small, 1)), high), 0, None, _NOT_NEGATIVE)

    def _modest(self, interval: Interval, most: int) -> Interval:
        return self._clamped(interval, -most, most, _NO_WRAP)

    # Polynomials

    def _terms(self, form: Polynomial, shape: Shape, known: Sequence[Polynomial] = ()) -> Iterator[Interval]:
        for atoms, coefficient in form.terms.items():
            factors = [self._range_of_atom(atom, shape, known) for atom in atoms]
            factors.append(Interval.between(coefficient, coefficient))
            # What the host knows exactly goes first, since such a product needs no case for each sign.
            yield reduce(self._product, sorted(factors, key=lambda factor: not factor.is_point))

    def _range_of_atom(self, atom: Atom, shape: Shape, known: Sequence[Polynomial]) -> Interval:
        if atom.value is None:
            return Interval.between(0, shape[atom.axes[0]] - 1)
        return self._bounded(self.range_of(atom.value), Polynomial.of(atom), shape, known)

    def _product(self, a: Interval, b: Interval) -> Interval:
        """The host has only 64 bits, so large factors need a guard of their own."""
        if _magnitude(a) < _magnitude(b):
            a, b = b, a
        if _magnitude(a) * _magnitude(b) > I64.limits[1]:
            b = self._modest(b, 1 << 31)
            a = self._modest(a, (1 << 62) // max(_magnitude(b), 1))
        return intervals.product(a, b).computable()

    def _sum(self, terms: Iterable[Interval]) -> Interval:
        total = Interval(ZERO, ZERO)
        for term in terms:
            if _magnitude(total) + _magnitude(term) > I64.limits[1]:
                total = self._modest(total, 1 << 61)
                term = self._modest(term, 1 << 61)
            total = intervals.total(total, term).computable()
        return total

    def _range_of_form(self, form: Polynomial, shape: Shape, known: Sequence[Polynomial]) -> Interval:
        """Where the known polynomials are at least 0."""
        interval = self._sum(self._terms(form, shape, known))
        if (last := self._in_last_trip(form)) is not None:
            interval = Interval(interval.low, self._range_of_form(last, shape, known).high)
        return self._bounded(interval, form, shape, known)

    def _in_last_trip(self, form: Polynomial) -> Polynomial | None:
        """An upper bound without a loop's counter: `start + step * trip` is at most `stop - 1`, wherever it starts."""
        for atom in form.atoms():
            loop = self.counters.get(atom.value) if atom.value else None
            if not (trips := loop and loop.operands[1].made_by("trips")):
                continue
            start, stop, step = map(self.form, self._bounds_of(trips))
            if len(step.terms) != 1:
                continue
            scale, rest = form.divide(step * atom)
            if (scale.constant or 0) > 0 and atom not in rest.atoms() and self.is_nonnegative(step):
                return rest + scale * (stop - 1 - start)
        return None

    def _bounded(self, interval: Interval, form: Polynomial, shape: Shape, known: Sequence[Polynomial]) -> Interval:
        """A known bound helps where it holds all that varies of the polynomial, as `n - 1 - i` does for `i`."""
        low, high = interval
        variables = [monomial for monomial in form.terms if monomial]
        if not variables:
            return interval.computable()
        for bound in known:
            if all(monomial not in (form - bound).terms for monomial in variables):
                low = greater(low, self._sum(self._terms(form - bound, shape)).low)
            if all(monomial not in (form + bound).terms for monomial in variables):
                high = lesser(high, self._sum(self._terms(form + bound, shape)).high)
        return Interval(low, high).computable()

    def _known_bounds(self, value: Value) -> list[Polynomial]:
        """What is at least 0 wherever the value exists."""
        return [bound for condition in self._conditions.get(value, ()) for bound in self._implied(*condition)]

    def _implied(self, condition: Value, holds: bool) -> list[Polynomial]:
        bounds = self.bounds(condition) or []
        if holds:
            return bounds
        return [-bounds[0] - 1] if len(bounds) == 1 else []

    # Values

    def _range_of(self, value: Value) -> Interval:
        form = self.form(value)
        known = self._known_bounds(value)
        if form is self.opaque(value):
            interval = self._bounded(self._range_of_opaque(value), form, value.shape, known)
        else:
            interval = self._range_of_form(form, value.shape, known)
        return _in_type(interval.computable(), value.scalar)

    def range_at(self, operand: Value, user: Op) -> Interval:
        """The user may lie in a branch that says more than is known where the operand is made."""
        if self._conditions.get(user.result) == self._conditions.get(operand):
            return self.range_of(operand)
        known = self._known_bounds(user.result)
        return _in_type(self._range_of_form(self.form(operand), operand.shape, known), operand.scalar)

    def _range_of_opaque(self, value: Value) -> Interval:
        anything = Interval.of_type(value.scalar)
        if value in self._places and value.element not in (I1, U64):
            argument = IntervalEnd.given(("argument", self._places[value]), *value.scalar.limits)
            return Interval(argument, argument)
        if loop := self.counters.get(value):
            return self._range_of_counter(*loop.operands[:3]) or anything
        if not (op := value.op) or value.element == I1 or self.is_arithmetic(value):
            return anything
        if op.name == "if":
            return intervals.hull(*map(self.range_of, self.merges[value]))
        if op.name in ("program_id", "num_programs"):
            side = IntervalEnd.given(("grid", op["axis"]), 1, _LONGEST_GRID)
            return Interval(side, side) if op.name == "num_programs" else Interval(ZERO, intervals.minus(side, ONE))
        if op.name in ("hint", "gather", "concat", *REARRANGING):
            sources = op.operands if op.name == "concat" else op.operands[:1]
            return reduce(intervals.hull, map(self.range_of, sources))
        if op.name == "trips":
            return self._range_of_trips(op)
        if op.name == "select":
            return self._range_of_choice(op)
        ideal = self._range_before_wrapping(op)
        if ideal is None:
            return anything
        ideal = ideal.computable()
        return ideal if self._within(ideal, value.scalar) else anything

    def _range_of_counter(self, start: Value, stop: Value, step: Value) -> Interval | None:
        if (step.constant or 0) <= 0:
            return None
        first = self.range_of(start).low
        return Interval(first, greater(intervals.minus(self.range_of(stop).high, ONE), first))

    def _bounds_of(self, trips: Op) -> list[Value]:
        """Where the sign of a step chooses a loop's bounds, those for going up, as nearly all such loops do."""
        bounds = trips.operands[1:]
        choice = bounds[-1].made_by("select")
        test = choice and choice.operands[0].made_by("compare")
        if not (test and test["predicate"] == "lt" and test.operands[1].constant == 0):
            return bounds
        if not self.is_nonnegative(self.form(test.operands[0])):
            return bounds

        def going_up(bound: Value) -> Value:
            select = bound.made_by("select")
            return select.operands[2] if select and select.operands[0].op is test else bound

        return [going_up(bound) for bound in bounds]

    def _range_of_trips(self, trips: Op) -> Interval:
        start, stop, step = self._bounds_of(trips)
        distance = self._range_of_form(self.form(stop) - self.form(start), (), self._known_bounds(trips.result))
        steps = self._divisor(self.range_of(step))
        longest = greater(distance.high, ZERO) if steps.is_nonnegative else distance.magnitude
        later = intervals.quotient(Interval(ZERO, greater(intervals.minus(longest, ONE), ZERO)), steps)
        count = Interval(ZERO, intervals.plus(later.high, ONE)).computable()
        return count if self._within(count, trips.result.scalar) else Interval.of_type(trips.result.scalar)

    def _range_of_choice(self, select: Op) -> Interval:
        condition, chosen, other = select.operands
        return intervals.hull(self._range_if(chosen, (condition, True)), self._range_if(other, (condition, False)))

    def _range_if(self, value: Value, condition: _Condition) -> Interval:
        """Of the elements at which the condition holds."""
        if value.constant is not None:
            return self.range_of(value)
        known = self._implied(*condition)
        ideal = self._range_of_form(self.congruent(value), value.shape, known)
        if self._within(ideal, value.scalar):
            return ideal
        return self._bounded(self.range_of(value), self.form(value), value.shape, known)

    def _range_before_wrapping(self, op: Op) -> Interval | None:
        """Of arithmetic that is no polynomial, or is in a type that polynomials leave alone."""
        if not (op.operands and all(operand.element.is_integer for operand in op.operands)):
            return None
        if op.name == "cast":
            return self.range_of(op.operands[0])
        if op.name not in ("add", "sub", "mul", "div", "rem", "shr", "min", "max", "and", "or", "xor"):
            return None
        a, b = (self.range_at(operand, op) for operand in op.operands)
        match op.name:
            case "add":
                return self._sum([a, b])
            case "sub":
                return self._sum([a, intervals.negation(b).computable()])
            case "mul":
                return self._product(a, b)
            case "div":
                return intervals.quotient(a, self._divisor(b))
            case "rem":
                return intervals.remainder(a, self._divisor(b))
            case "shr" if b.is_point and b.low.is_constant and 0 <= b.low.least < 62:
                low, high = intervals.quotient(a, Interval.between(1 << b.low.least, 1 << b.low.least))
                # A shift rounds down, where a division rounds towards 0.
                return Interval(low if a.is_nonnegative else intervals.minus(low, ONE), high)
            case "shr":
                return intervals.hull(a, Interval(ZERO, ZERO))
            case "min":
                return Interval(lesser(a.low, b.low), lesser(a.high, b.high))
            case "max":
                return Interval(greater(a.low, b.low), greater(a.high, b.high))
            case "and" if highs := [each.high for each in (a, b) if each.is_nonnegative]:
                return Interval(ZERO, reduce(lesser, highs))
            case "or" | "xor" if a.is_nonnegative and b.is_nonnegative:
                return Interval(ZERO, self._sum([a, b]).high)
        return None


def _magnitude(interval: Interval) -> int:
    return max(interval.low.magnitude, interval.high.magnitude)


def _in_type(interval: Interval, element: Scalar) -> Interval:
    """The same ends, with the type's limits as their own. Guards or the arithmetic itself keep them there."""
    least, most = element.limits

    def limited(end: IntervalEnd) -> IntervalEnd:
        low, high = (min(max(limit, least), most) for limit in (end.least, end.most))
        return IntervalEnd.constant(low, end.small) if low == high else end._replace(least=low, most=high)

    return Interval(*map(limited, interval))


def _conditions_of_values(
    region: Region, outer: tuple[_Condition, ...]
) -> Iterator[tuple[Value, Sequence[_Condition]]]:
    """For each value, what the branches around it have tested, and what its regions assume."""
    assumed = [(op.operands[0], True) for op in region.ops if op.name == "assume" and not op.operands[0].shape]
    conditions = (*outer, *assumed)
    if conditions:
        yield from ((value, conditions) for value in region.arguments)
    for op in region.ops:
        if conditions:
            yield from ((value, conditions) for value in op.results)
        for number, inner in enumerate(op.regions):
            tested = [(op.operands[0], number == 0)] if op.name == "if" else []
            yield from _conditions_of_values(inner, (*conditions, *tested))
