"""Evaluates a kernel's expressions. Constants are Python values and compute as Python does; tensors emit IR."""

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial, reduce
from itertools import pairwise
from types import FunctionType, ModuleType, NoneType
from typing import Any

import tegula.language as tl
from tegula.frontend.advice import advice_for_attribute, suggestion
from tegula.frontend.operators import METHODS, OPERATORS, OVERFLOWING, check_size
from tegula.frontend.purity import is_ours
from tegula.frontend.python_builtins import BUILTINS
from tegula.frontend.reads import ABSENT, Reads
from tegula.frontend.structures import Mismatch, Unavailable, at_run_time, common_form, conform, leaves, read, rebuild
from tegula.ir.location import Location
from tegula.ir.nodes import Region
from tegula.ir.types import I1
from tegula.language.aggregates import Aggregate
from tegula.language.builtins.blocks import block_pointer
from tegula.language.builtins.items import with_items
from tegula.language.builtins.printing import Text, show, text_of
from tegula.language.builtins.shapes import item
from tegula.language.constants import constexpr_type, like_tuple, tuple_type, unwrap
from tegula.language.context import compilation, mistake
from tegula.language.known import decided, known
from tegula.language.overflow import check_overflow
from tegula.language.source import SourceFunction
from tegula.language.tensors import NUMBERS, convert, spread, tensor, to_tensor, truth

MOST_STEPS = 100_000
_IN_ONE_ARM = Unavailable("is assigned in an arm of a run-time `a if c else b`", "Write an `if` statement.")


def _pairs(keywords: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple({**keywords}.items())


def _type_of(value: Any) -> Any:
    if not leaves(value):
        return constexpr_type(value)
    if isinstance(value, tuple):
        return tuple_type([_type_of(each) for each in value], getattr(value, "_fields", None))
    return getattr(value, "type", type(value))


def assigned_inside(node: ast.expr) -> list[str]:
    """The names that `:=` assigns in an expression."""
    return [each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)]


class Evaluator:
    """The expressions of one call of one function."""

    def __init__(self, function: SourceFunction, scope: dict[str, Any], caller: Location | None) -> None:
        self.function = function
        self.scope = scope
        self.caller = caller
        self.compilation = compilation()
        self.builder = self.compilation.builder
        self.reads: Reads = self.compilation.reads
        self.constexprs: set[str] = set()  # names that `name: tl.constexpr` has declared ahead of their assignment

    def at(self, node: ast.expr | ast.stmt) -> None:
        """Makes the node the place of the ops and errors that follow."""
        self.builder.location = self.function.locate(node, self.caller)

    def count_step(self) -> None:
        self.compilation.steps += 1
        if self.compilation.steps > MOST_STEPS:
            message = f"the kernel is too long: unrolled and inlined, it passes the limit of {MOST_STEPS:,} statements"
            raise mistake(message, "Use `range` in place of `static_range`.")

    def evaluate(self, node: ast.expr) -> Any:
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            self.at(node)
            raise mistake(f"this kind of expression ({type(node).__name__}) cannot be used in a kernel")
        return method(node)

    def test(self, node: ast.expr) -> bool | tensor:
        """The condition of an `if` or a `while`."""
        return self._condition(node, self.evaluate(node))

    def _condition(self, node: ast.expr, value: Any) -> bool | tensor:
        self.at(node)
        if isinstance(value, known) or not isinstance(value, tensor):
            return self.holds(value)
        if value.numel > 1:
            raise mistake(f"a condition must be a scalar, but this is {value}", "Choose by element with `tl.where`.")
        return truth(item(value))

    def holds(self, constant: Any) -> bool:
        return bool(self.reads.call(bool, constant))

    def bind(self, target: ast.expr, value: Any, convert: Callable[[Any], Any] | None = None) -> None:
        """`convert` is applied to what each variable receives."""
        if isinstance(target, ast.Name):
            if convert and target.id not in self.constexprs:
                value = convert(value)
            self.constexprs.discard(target.id)
            self.scope[target.id] = value
            if isinstance(value, tensor) and not value.handle.name and not self.function.library:
                value.handle.name = target.id
            return
        if isinstance(target, ast.Subscript):
            return self._bind_item(target, value)
        self.at(target)
        if not isinstance(target, ast.Tuple | ast.List):
            advice = "Make a changed copy of an aggregate with `tl.aggregate_replace`."
            raise mistake("only names and their items can be assigned to", advice)
        stars = [place for place, each in enumerate(target.elts) if isinstance(each, ast.Starred)]
        if stars and isinstance(value, tuple) and len(value) >= len(target.elts) - 1:
            start = stars[0]
            stop = stars[0] + len(value) - len(target.elts) + 1
            value = (*value[:start], value[start:stop], *value[stop:])
        if not isinstance(value, tuple) or len(value) != len(target.elts):
            given = f"{len(value)} values" if isinstance(value, tuple) else repr(value)
            raise mistake(f"cannot unpack {given} into {len(target.elts)} names")
        for name, part in zip(target.elts, value, strict=True):
            self.bind(name.value if isinstance(name, ast.Starred) else name, part, convert)

    def _bind_item(self, target: ast.Subscript, value: Any) -> None:
        """Tiles and lists are values, so `x[i] = y` gives `x` a changed copy."""
        owner = self.evaluate(target.value)
        index = self.evaluate(target.slice)
        self.at(target)
        if isinstance(owner, tensor):
            changed: Any = with_items(owner, index, value)
        elif isinstance(owner, tuple):
            changed = self._with_item(owner, index, at_run_time(value))
        else:
            raise mistake(f"cannot assign to an item of {owner!r}", "Only tiles, lists and tuples have such items.")
        self.bind(target.value, changed)

    def _with_item(self, items: tuple[Any, ...], index: Any, value: Any) -> tuple[Any, ...]:
        changed = list(items)
        if isinstance(index, tensor) and index.handle.constant is None:
            changed = [self._choose((value, old), (index != place).to(tl.int32)) for place, old in enumerate(items)]
        else:
            changed[index.handle.constant if isinstance(index, tensor) else index] = value  # type: ignore[index]
        return like_tuple(items, changed)

    def operate(self, node: ast.expr | ast.stmt, operation: ast.AST, *values: Any) -> Any:
        self.at(node)
        check_size(operation, values[0], values[-1])
        result = self.reads.call(OPERATORS[type(operation)], *values)
        if (name := OVERFLOWING.get(type(operation))) and not is_ours(self.function):
            check_overflow(name, values[0] if len(values) == 2 else 0, values[-1], result)
        return result

    # Names

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        if node.id not in self.scope:
            return self._global(node)
        value = read(self.scope[node.id])
        if isinstance(value, Unavailable):
            self.at(node)
            raise mistake(f"`{node.id}` {value.reason}", value.advice)
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.at(node)
        self.bind(node.target, value, at_run_time)
        return self.scope[node.target.id]

    def _global(self, node: ast.Name) -> Any:
        try:
            value = self.reads.name(self.function.fn, node.id)
        except KeyError:
            self.at(node)
            names = [*self.scope, *self.function.fn.__globals__]
            raise mistake(f"`{node.id}` is not defined", suggestion(node.id, names)) from None
        if isinstance(value, ModuleType | SourceFunction):
            return value
        if value is vars(builtins).get(node.id, self):
            if callable(value) and value in BUILTINS:
                return BUILTINS[value]
            self.at(node)
            raise mistake(f"Python's `{node.id}` cannot be used in a kernel")
        is_marked = isinstance(value, type | Enum) or hasattr(value, "is_constexpr_function")
        if is_marked or is_ours(value) or self.function.library:
            return unwrap(value)
        self.at(node)
        if isinstance(value, FunctionType):
            advice = "Decorate it with `@jit`, or with `@constexpr_function` to run it at compile time."
            raise mistake(f"`{node.id}` is a plain Python function", advice)
        advice = f"Define it as `{node.id} = tl.constexpr(...)`, or pass it as an argument."
        raise mistake(f"the global `{node.id}` is not a constexpr", advice)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        name = node.attr
        if isinstance(owner, ModuleType) and (value := self.reads.attribute(owner, name)) is not ABSENT:
            return unwrap(value)
        self.at(node)
        if name == "type" and isinstance(owner, (*NUMBERS, str, NoneType, tuple)) and not hasattr(owner, name):
            return _type_of(owner)
        if isinstance(owner, Aggregate) and (member := self._member(owner, name)) is not ABSENT:
            return member
        if isinstance(owner, NUMBERS) and name != "value" and not hasattr(owner, name):
            owner = to_tensor(owner)
        if isinstance(owner, tensor | block_pointer) and name in METHODS:
            return partial(self.compilation.call, getattr(tl, name), owner)
        if isinstance(owner, tensor) and name == "item":
            return partial(item, owner)
        value = self.reads.attribute(owner, name)
        # In Triton, constants are wrapped, and `.value` unwraps them.
        if name == "value" and (value is ABSENT or (isinstance(owner, Enum) and isinstance(node.value, ast.Name))):
            return owner
        if value is ABSENT:
            what = owner.__name__ if isinstance(owner, ModuleType) else repr(owner)
            raise mistake(f"{what} has no attribute `{name}`", advice_for_attribute(owner, name))
        return unwrap(value)

    def _member(self, owner: Aggregate, name: str) -> Any:
        if name in vars(owner):
            return vars(owner)[name]
        member = self.reads.attribute(type(owner), name)
        if isinstance(member, property):
            return self.compilation.call(member.fget, owner)
        is_method = isinstance(inspect.getattr_static(owner, name, None), SourceFunction | FunctionType)
        return partial(self.compilation.call, member, owner) if is_method else unwrap(member)

    # Operators

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node, node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.operate(node, node.op, self.evaluate(node.operand))

    def _Compare(self, node: ast.Compare) -> Any:
        pairs = pairwise(map(self.evaluate, (node.left, *node.comparators)))
        links = (self.operate(node, operation, *pair) for operation, pair in zip(node.ops, pairs, strict=True))
        return self._connect(node, links, conjunction=True)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._connect(node, map(self.evaluate, node.values), isinstance(node.op, ast.And))

    def _connect(self, node: ast.expr, values: Iterable[Any], conjunction: bool) -> Any:
        """`and` and `or`, which stop early at a constant, and work by element on tensors."""
        tensors = []
        value = None
        for value in map(decided, values):
            if isinstance(value, tensor):
                tensors.append(value)
            elif self.holds(value) != conjunction:
                return value
        self.at(node)
        return reduce(tensor.logical_and if conjunction else tensor.logical_or, tensors) if tensors else value

    def _IfExp(self, node: ast.IfExp) -> Any:
        tested = self.evaluate(node.test)
        condition = self._condition(node.test, tested)
        if isinstance(condition, bool):
            chosen = self.evaluate(node.body if condition else node.orelse)
            return at_run_time(chosen) if isinstance(tested, known) else chosen
        regions = (Region(), Region())
        values = []
        outer = self.scope
        for region, arm in zip(regions, (node.body, node.orelse), strict=True):
            self.scope = dict(outer)
            with self.builder.inside(region):
                values.append(self.evaluate(arm))
        self.scope = outer
        self.scope |= dict.fromkeys(assigned_inside(node.body) + assigned_inside(node.orelse), _IN_ONE_ARM)
        self.at(node)
        try:
            model = common_form(*values)
        except Mismatch:
            message = f"one arm gives {values[0]!r}, and the other {values[1]!r}"
            raise mistake(message, "With a run-time condition, both need the same type and shape.") from None
        for region, value in zip(regions, values, strict=True):
            with self.builder.inside(region):
                region.results = conform(value, model)
        return rebuild(model, iter(self.builder.branch(condition.handle, *regions)))

    # Tuples

    def items(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values.extend(self.reads.items(self.evaluate(node.value)))
            else:
                values.append(self.evaluate(node))
        return values

    def _Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self.items(node.elts))

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        def expand(clauses: list[ast.comprehension]) -> Iterable[Any]:
            if not clauses:
                yield self.evaluate(node.elt)
                return
            for value in self.reads.items(self.evaluate(clauses[0].iter)):
                self.count_step()
                self.bind(clauses[0].target, value)
                if all(map(self.test, clauses[0].ifs)):
                    yield from expand(clauses[1:])

        outer = self.scope
        self.scope = dict(self.scope)
        values = tuple(expand(node.generators))
        outer |= {name: self.scope[name] for name in assigned_inside(node) if name in self.scope}
        self.scope = outer
        return values

    _List = _Tuple
    _GeneratorExp = _ListComp

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(each and self.evaluate(each) for each in (node.lower, node.upper, node.step)))

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner = self.evaluate(node.value)
        index = self.evaluate(node.slice)
        self.at(node)
        return self._item(owner, index)

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, tuple) and isinstance(index, tensor):
            return self._choose(owner, index)
        if isinstance(owner, NUMBERS):
            owner = to_tensor(owner)
        return unwrap(self.reads.call(operator.getitem, owner, index))

    def _choose(self, items: tuple[Any, ...], index: tensor) -> Any:
        """A tuple's item at a run-time index, by a chain of selects for each scalar in which the items differ."""
        if index.shape or not index.element.is_integer or not items:
            raise mistake(f"cannot index a tuple of {len(items)} with {index}", "The index must be a scalar integer.")
        if (constant := index.handle.constant) is not None:
            return items[int(constant)]
        try:
            model = reduce(partial(common_form, widen=True), items)
        except Mismatch:
            message = "a tuple indexed at run time needs items of one type and shape"
            raise mistake(message, f"It holds: {'; '.join(dict.fromkeys(map(repr, items)))}.") from None
        chosen = conform(items[-1], model)
        for place in reversed(range(len(items) - 1)):
            here = convert(index == place, I1)
            pairs = zip(conform(items[place], model), chosen, strict=True)
            chosen = [
                new if new is old else self.builder.select(spread(here, new.shape), new, old) for new, old in pairs
            ]
        return rebuild(model, iter(chosen))

    # Calls and text

    def _Call(self, node: ast.Call, is_dropped: bool = False) -> Any:
        callee = self.evaluate(node.func)
        if callee is show or callee is tl.device_print:
            arguments = [each for argument in node.args for each in self._printed(argument)]
        else:
            arguments = self.items(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else dict(self.reads.call(_pairs, value))
        self.at(node)
        function = callee.args[0] if isinstance(callee, partial) and callee.func is self.compilation.call else callee
        if is_dropped and (advice := getattr(function, "_must_use_result", False)):
            raise mistake(f"the result of {ast.unparse(node.func)} is not used", "" if advice is True else advice)
        return self._apply(callee, arguments, keywords)

    def _apply(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        return self.compilation.call(callee, *arguments, **keywords)

    def _printed(self, node: ast.expr) -> list[Any]:
        """An argument of `print`, where an f-string may hold run-time values."""
        if not isinstance(node, ast.JoinedStr):
            return self.items([node])
        pieces = [self._field(x) if isinstance(x, ast.FormattedValue) else self.evaluate(x) for x in node.values]
        if all(isinstance(each, str) for each in pieces):
            return ["".join(map(str, pieces))]
        return [Text([part for each in pieces for part in (each.parts if isinstance(each, Text) else [each])])]

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        return str(self._field(node, is_printed=False))

    def _field(self, node: ast.FormattedValue, is_printed: bool = True) -> str | Text:
        value = self.evaluate(node.value)
        specification = self.evaluate(node.format_spec) if node.format_spec else ""
        if is_printed and leaves(value):
            return text_of(value, specification)
        if isinstance(value, tensor):
            self.at(node.value)
            raise mistake(f"a string cannot hold {value}", "Only an f-string that is an argument of `print` can.")
        if conversion := {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion):
            value = self.reads.call(conversion, value)
        return str(self.reads.call(format, unwrap(value), specification))
