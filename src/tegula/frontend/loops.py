"""Builds `for` and `while` ops around a translated body, carrying only the scalars and tiles that it changes."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from tegula.frontend.branches import BROKE, FLAGS, RESULT, RETURNED, end_iteration
from tegula.frontend.structures import (
    Carried,
    Mismatch,
    Unavailable,
    common_form,
    conform,
    leaves,
    placeholders,
    read,
    rebuild,
)
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.types import I1, I32, Type
from tegula.language.builtins import directives
from tegula.language.context import builder, mistake
from tegula.language.promotion import fits, integer_type, promote
from tegula.language.tensors import convert, element_of, number_type, shape_of, tensor, to_tensor

_LOCAL = Unavailable("exists only inside the loop that assigns it", "Give it a value before the loop.")
_COUNTER = Unavailable("is the counter of a loop that has ended", "Copy it to a variable defined before the loop.")


@lru_cache(maxsize=4096)
def _assigned(node: ast.AST) -> tuple[str, ...]:
    """The variables that a statement assigns. Those of a comprehension are its own."""
    inside = list(ast.walk(node))
    private = {name for each in inside if isinstance(each, ast.comprehension) for name in ast.walk(each.target)}
    stored = (_root(each) for each in inside if isinstance(getattr(each, "ctx", None), ast.Store))
    return tuple(dict.fromkeys(each.id for each in stored if isinstance(each, ast.Name) and each not in private))


def _root(target: ast.AST) -> ast.AST:
    """Assigning to `x[i][j]` assigns `x`."""
    return _root(target.value) if isinstance(target, ast.Subscript) else target


@dataclass
class _Carry:
    initial: Value
    argument: Value
    following: Value
    result: Value


class _Position(NamedTuple):
    """The user's counter, where the loop carries it."""

    argument: Value
    start: Value
    step: Value


class Bounds(NamedTuple):
    start: Value
    stop: Value
    step: Value
    position: _Position | None = None


class Loop:
    """One loop. Translate its body into `body` with the scope `inner`, call `close`, then emit it."""

    def __init__(self, node: ast.For | ast.While, outer: dict[str, Any], counter: str = "") -> None:
        self.outer = outer
        self.inner = dict(outer)
        self.after = dict(outer)
        self.body = Region()
        self.carries: list[_Carry] = []
        self.unchanged: dict[Value, Value] = {}
        self.entries: dict[str, Carried] = {}
        for name in _assigned(node):
            if name == counter or name not in outer or isinstance(outer[name], Unavailable):
                self.after[name] = _COUNTER if name == counter else _LOCAL
            else:
                value = read(outer[name])
                arguments = [Value(leaf.type, name) for leaf in leaves(value)]
                self.inner[name] = self.entries[name] = Carried(rebuild(value, iter(arguments)))

    def carry(self, initial: Value, argument: Value, following: Value) -> Value:
        """Gives the value after the loop."""
        if following is argument:
            self.unchanged[argument] = initial
            return initial
        self.carries.append(_Carry(initial, argument, following, Value(argument.type, argument.name)))
        return self.carries[-1].result

    def carry_out(self, initial: Value, following: Value, name: str) -> Value:
        """The same for a value that the body does not read."""
        return self.carry(initial, Value(initial.type, name), following)

    def close(self, scope: dict[str, Any]) -> None:
        """Takes the scope at the end of the body, and works out the one after the loop."""
        emit = builder()
        end_iteration(scope)
        for name, entry in self.entries.items():
            before = read(self.outer[name])
            final = scope.get(name, entry)
            final = entry.value if final is entry or scope[RETURNED] is True else final
            if problem := _cannot_carry(entry.value, final):
                if entry.was_read:
                    raise mistake(f"`{name}` {problem.reason}", problem.advice)
                self.after[name] = problem
                continue
            with emit.inside(self.body):
                following = conform(final, entry.value)
            triples = zip(leaves(before), leaves(entry.value), following, strict=True)
            self.after[name] = rebuild(before, iter([self.carry(*each) for each in triples]))
        with emit.inside(self.body):
            self.broke = None if scope[BROKE] is False else convert(scope[BROKE], I1)
            returned = None if scope[RETURNED] is False else convert(scope[RETURNED], I1)
        if returned:
            self.after |= dict.fromkeys(FLAGS, tensor(self.carry_out(emit.constant(0, I1), returned, "returned")))
            pairs = zip(placeholders(scope[RESULT]), leaves(scope[RESULT]), strict=True)
            self.after[RESULT] = rebuild(scope[RESULT], iter([self.carry_out(*pair, "result") for pair in pairs]))

    def _emit(self, name: str, bounds: list[Value], regions: list[Region], **attributes: Any) -> None:
        self.body.arguments += [each.argument for each in self.carries]
        self.body.results = [each.following for each in self.carries]
        if self.unchanged:
            for region in regions:
                region.substitute(self.unchanged)
        operands = bounds + [each.initial for each in self.carries]
        results = [each.result for each in self.carries]
        builder().region.ops.append(Op(name, operands, results, attributes, regions, builder().location))

    def emit_while(self, test: Region) -> None:
        """`test` reads the body's arguments. It gets its own here, and is not run again after a `break`."""
        emit = builder()
        if self.broke:
            self.carry_out(emit.constant(0, I1), self.broke, "broke")
            with emit.inside(Region()) as stop:
                stop.results = [emit.constant(0, I1)]
            with emit.inside(Region()) as guarded:
                guarded.results = emit.branch(self.carries[-1].argument, stop, test)
            test = guarded
        test.arguments = [each.argument for each in self.carries]
        self._emit("while", [], [test.copy({}), self.body])

    def emit_for(self, bounds: Bounds, counter: Value, hints: Mapping[str, Any]) -> None:
        """A loop that may break becomes a `while`."""
        if position := bounds.position:
            with builder().inside(self.body):
                self.carry(position.start, position.argument, builder().binary("add", position.argument, position.step))
        if not self.broke:
            self.body.arguments = [counter]
            return self._emit("for", list(bounds[:3]), [self.body], **hints)
        start, stop, step = map(tensor, bounds[:3])
        with builder().inside(self.body):
            following = tensor(counter) + step
            going = ~tensor(self.broke) & (following < stop) & (following > tensor(counter))  # it may have wrapped
        self.carry(start.handle, counter, following.handle)
        self.carry_out(((start < stop) & (step > 0)).handle, going.handle, "going")
        self.broke = None
        self.emit_while(Region(results=[self.carries[-1].argument]))


def _cannot_carry(before: Any, after: Any) -> Unavailable | None:
    if isinstance(after, Unavailable):
        return after
    try:
        if [leaf.type for leaf in leaves(common_form(before, after))] == [leaf.type for leaf in leaves(before)]:
            return None
    except Mismatch:
        pass
    if not leaves(before):
        advice = "Copy it to another variable before the loop, or unroll the loop with `tl.static_range`."
        return Unavailable(f"is the constant {before!r}, which a run-time loop cannot change", advice)
    advice = "A loop cannot change a variable's type or shape. Start it with `tl.zeros` or `tl.full`, or use `.to`."
    return Unavailable(f"is {before!r} before the loop, but {after!r} at the end of its body", advice)


def counting(span: directives.range) -> tuple[Bounds, Value, Callable[[], tensor]]:
    """The IR's bounds and counter, which go up, and a function that emits the user's counter inside the body."""
    bounds = (span.start, span.end, span.step)
    for bound in bounds:
        if shape_of(bound) or not element_of(bound).is_integer:
            raise mistake(f"a range takes scalar integers, not {bound}")
    element = reduce(promote, map(number_type, bounds), I32)
    start, stop = (convert(bound, element) for bound in bounds[:2])
    counter = Value(Type(element))
    step = span.step.handle.constant if isinstance(span.step, tensor) else span.step
    goes_up = _is_never_negative(to_tensor(span.step).handle) if step is None else step >= 0
    if goes_up:
        return Bounds(start, stop, convert(span.step, element)), counter, lambda: tensor(counter)
    if step is not None and fits(-step, element):
        downwards = Bounds(stop, start, convert(-step, element))
        return downwards, counter, lambda: tensor(start) - (tensor(counter) - tensor(stop))
    position = Value(Type(element))
    signed_step = convert(span.step, integer_type(element.bits, signed=True))
    return _either_way(start, stop, signed_step, position), counter, lambda: tensor(position)


def _is_never_negative(value: Value) -> bool:
    if value.constant is not None:
        return value.constant >= 0
    if not value.element.is_signed or value.made_by("program_id", "num_programs"):
        return True
    if cast := value.made_by("cast"):
        source = cast.operands[0]
        return source.element.is_integer and source.element.bits < value.element.bits and _is_never_negative(source)
    if greater := value.made_by("max"):
        return any(map(_is_never_negative, greater.operands))
    op = value.made_by("div", "min", "hint")
    return op is not None and all(map(_is_never_negative, op.operands))


def _either_way(start: Value, stop: Value, step: Value, position: Value) -> Bounds:
    """For a step whose sign is not known. The bounds only count the trips, and the loop carries the user's counter, so
    that it has the same closed form, `start + trip * step`, in both directions."""
    emit = builder()
    downwards = emit.compare("lt", step, 0)
    least, most = step.scalar.limits
    top = start
    if start.element.is_signed:
        # The least step has no negation. One less goes as many times into a distance that is one less.
        is_longer = emit.compare("lt", emit.binary("add", stop, 1), start)
        is_shortened = emit.binary("and", emit.compare("eq", step, least), is_longer)
        top = emit.select(is_shortened, emit.binary("sub", start, 1), start)
        fall = emit.binary("sub", emit.like(0, step), emit.binary("max", step, -most))
    else:
        fall = emit.cast(emit.math("abs", step), start.scalar)
    low = emit.select(downwards, stop, start)
    high = emit.select(downwards, top, stop)
    size = emit.select(downwards, fall, emit.cast(step, start.scalar))
    return Bounds(low, high, size, _Position(position, start, emit.cast(step, start.scalar)))
