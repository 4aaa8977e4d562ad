"""Translates a function's statements, and inlines the functions that it calls."""

import ast
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tegula.language as tl
from tegula.frontend.branches import BROKE, FLAGS, LEFT, RESULT, RETURNED, RUNNING, Arm, end_iteration, join
from tegula.frontend.expressions import Evaluator, assigned_inside
from tegula.frontend.loops import Loop, counting
from tegula.frontend.structures import Unavailable, at_run_time, read, unpacked
from tegula.ir.location import Location
from tegula.ir.nodes import Region
from tegula.ir.types import I1
from tegula.language.aggregates import Aggregate
from tegula.language.builtins.blocks import block_pointer
from tegula.language.constants import unwrap
from tegula.language.context import builder, compilation, mistake
from tegula.language.source import SourceFunction
from tegula.language.tensors import Structure, convert, tensor

MOST_NESTED_CALLS = 32


def call(callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Inlines a function of the language. Anything else is Python, and runs now."""
    if isinstance(callee, SourceFunction):
        return _inline(callee, arguments, keywords)
    if not callable(callee):
        raise mistake(f"cannot call {callee!r}")
    if isinstance(callee, type) and issubclass(callee, Aggregate):
        if callee.__aggregate_init__:
            compilation().reads.watch((callee.__aggregate_init__, *arguments, *keywords.values()))
        return callee(*arguments, **keywords)
    if callee is tl.aggregate_replace:  # it reads nothing that can change
        return callee(*arguments, **keywords)
    if hasattr(callee, "__triton_builtin__"):  # PyTorch's compile-time helpers expect constants to be wrapped
        arguments = tuple(each if isinstance(each, tensor) else tl.constexpr(each) for each in arguments)
    return unwrap(compilation().reads.call(callee, *arguments, **keywords))


def _depth(site: Location) -> int:
    """How many calls lead to it."""
    return 1 + _depth(site.caller) if site.caller else 0


def _inline(callee: SourceFunction, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    site = builder().location
    if _depth(site) >= MOST_NESTED_CALLS:
        message = f"calls are nested more than {MOST_NESTED_CALLS} deep"
        raise mistake(message, "Calls are inlined, so recursion must end on a constexpr condition.")
    try:
        bound = callee.signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise mistake(f"cannot call {callee.__name__}: {error}") from None
    given = set(bound.arguments)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        if name not in given:
            compilation().reads.default(callee.fn, value)
    result = compilation().inline(callee, {name: unwrap(value) for name, value in bound.arguments.items()}, site)
    builder().location = site
    return result


def _is_constexpr(annotation: ast.expr) -> bool:
    return "constexpr" in (annotation.attr if isinstance(annotation, ast.Attribute) else ast.unparse(annotation))


class End(ast.stmt):
    """The end of a function. Where other paths return a value, this one gives zeros in place of Triton's undefined."""


class Leave(ast.stmt):
    """A `break` that the user did not write."""


def _test_first(node: ast.While) -> ast.While:
    """`while True: if not test: break`, so that the body sees what `:=` assigns in the test."""
    leave = ast.If(node.test, [ast.Pass()], [Leave()])
    loop = ast.While(ast.Constant(True), [leave, *node.body], node.orelse)
    return ast.fix_missing_locations(ast.copy_location(loop, node))


class Translator(Evaluator):
    def __init__(self, function: SourceFunction, arguments: dict[str, Any], caller: Location | None) -> None:
        super().__init__(function, arguments | RUNNING, caller)

    def run(self) -> Any:
        """Emits the function's body, and gives what it returns."""
        tree = self.function.tree
        # With its end spelt out, a body that was moved into an `if` leaves no variables to be joined.
        self.block([*tree.body, ast.copy_location(End(), tree)])
        result = self.scope.get(RESULT)
        if isinstance(result, Unavailable):
            self.at(tree)
            raise mistake(f"the result of {self.function.__name__} {result.reason}", result.advice)
        return result

    def block(self, statements: list[ast.stmt]) -> None:
        pending = statements[::-1]
        while pending and self.scope[LEFT] is False:
            node = pending.pop()
            self.at(node)
            self.count_step()
            if isinstance(node, ast.If):
                self._branch(node, pending)
            elif method := getattr(self, f"_{type(node).__name__}", None):
                method(node)
            else:
                raise mistake(f"this kind of statement ({type(node).__name__}) cannot be used in a kernel")
        if pending:
            self._unless_left(lambda: self.block(pending[::-1]))

    # Branches

    def _extend(self, arm: Arm, translate: Callable[[], None]) -> Arm:
        outer = self.scope
        self.scope = arm.scope
        with self.builder.inside(arm.region):
            translate()
        arm.scope = self.scope
        self.scope = outer
        return arm

    def _branch(self, node: ast.If, pending: list[ast.stmt]) -> None:
        condition = self.test(node.test)
        if isinstance(condition, bool):
            pending += reversed(node.body if condition else node.orelse)
            return
        then = self._extend(Arm(Region(), dict(self.scope)), lambda: self.block(node.body))
        otherwise = self._extend(Arm(Region(), dict(self.scope)), lambda: self.block(node.orelse))
        going = [arm for arm in (then, otherwise) if arm.scope[LEFT] is not True]
        if len(going) == 1:  # the other arm has jumped, so what follows the `if` belongs to this one
            self._extend(going[0], lambda: self.block(pending[::-1]))
            pending.clear()
        self.at(node)
        self.scope = join(condition, (then, otherwise))

    def _unless_left(self, translate: Callable[[], None]) -> None:
        left = self.scope[LEFT]
        location = self.builder.location
        if left is False:
            translate()
        elif left is not True:
            skipped = Arm(Region(), self.scope | {flag: True for flag in FLAGS if self.scope[flag] is left})
            running = self._extend(Arm(Region(), self.scope | RUNNING), translate)
            self.builder.location = location
            self.scope = join(left, (skipped, running))

    def _Continue(self, node: ast.Continue) -> None:
        self.scope[LEFT] = True

    def _Break(self, node: ast.Break) -> None:
        self.scope |= {LEFT: True, BROKE: True}

    _Leave = _Break

    def _Return(self, node: ast.Return) -> None:
        value = node.value and self.evaluate(node.value)
        self.at(node)
        if self.caller is None and value is not None:
            raise mistake("a kernel cannot return a value", "Store it to memory.")
        self.scope |= {LEFT: True, BROKE: True, RETURNED: True, RESULT: value}

    def _End(self, node: End) -> None:
        self.scope |= dict.fromkeys(FLAGS, True)

    # Loops

    def _For(self, node: ast.For) -> None:
        span = self.evaluate(node.iter)
        self._check_loop(node)
        self.at(node.iter)
        if not isinstance(span, tl.range):
            return self._unroll(node, span)
        if not isinstance(node.target, ast.Name):
            raise mistake("a loop over a range needs one name for its counter")
        bounds, counter, users_counter = counting(span)
        loop = Loop(node, self.scope, node.target.id)
        self.scope = loop.inner
        with self.builder.inside(loop.body):
            self.bind(node.target, users_counter())
            self._loop_body(node.body)
        self.at(node)
        loop.close(self.scope)
        loop.emit_for(bounds, counter, {"num_stages": span.num_stages, "split_ctas": span.split_ctas})
        self.scope = loop.after

    def _unroll(self, node: ast.For, values: Any) -> None:
        if not isinstance(values, Iterable) or isinstance(values, Structure):
            raise mistake(f"cannot loop over {values!r}", "Loop over `range`, `tl.static_range` or a tuple.")

        def iterate(value: Any) -> None:
            self.bind(node.target, value)
            self.block(node.body)
            end_iteration(self.scope)

        for value in self.reads.items(values):
            self._unless_left(partial(iterate, unwrap(value)))
        self.scope |= dict.fromkeys(FLAGS, self.scope[RETURNED])

    def _While(self, node: ast.While) -> None:
        self._check_loop(node)
        if assigned_inside(node.test):
            node = _test_first(node)
        loop = Loop(node, self.scope)
        self.scope = loop.inner
        with self.builder.inside(Region()) as test:
            condition = self.test(node.test)
            test.results = [convert(condition, I1)]
        if condition is False:
            self.scope = loop.outer
            return
        with self.builder.inside(loop.body):
            self._loop_body(node.body)
        self.at(node)
        loop.close(self.scope)
        loop.emit_while(test)
        if condition is True and self.scope[BROKE] is self.scope[RETURNED] is not False:
            loop.after |= dict.fromkeys(FLAGS, True)  # `return` is the only way out
        self.scope = loop.after

    def _loop_body(self, statements: list[ast.stmt]) -> None:
        self.block(statements)

    def _check_loop(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            self.at(node)
            raise mistake("a loop in a kernel cannot have an `else`")

    # Simple statements

    def _assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign, targets: list[ast.expr], value: Any) -> None:
        self.at(node)
        for target in targets:
            unpacks = isinstance(target, ast.Tuple | ast.List) and not isinstance(node.value, ast.Tuple | ast.List)
            self.bind(target, value, unpacked if unpacks else at_run_time)

    def _Assign(self, node: ast.Assign) -> None:
        self._assign(node, node.targets, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        value = self.operate(node, node.op, self.evaluate(node.target), self.evaluate(node.value))
        self._assign(node, [node.target], value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value and _is_constexpr(node.annotation):
            self.bind(node.target, self.evaluate(node.value))
        elif node.value:
            self._assign(node, [node.target], self.evaluate(node.value))
        elif _is_constexpr(node.annotation) and isinstance(node.target, ast.Name):
            self.constexprs.add(node.target.id)

    def _Expr(self, node: ast.Expr) -> None:
        called = node.value if isinstance(node.value, ast.Call) else None
        value = self._Call(called, is_dropped=True) if called else self.evaluate(node.value)
        if isinstance(value, block_pointer) and called:
            raise mistake("this makes a new block pointer, and nothing keeps it", "Write `p = tl.advance(p, ...)`.")
        if isinstance(value, tensor) and value.handle.made_by("hint"):
            self._keep_promise(node.value, value)

    def _keep_promise(self, node: ast.expr, value: tensor) -> None:
        """`tl.multiple_of(x, 16)` on a line of its own is a promise about x from there on."""
        while isinstance(node, ast.Call) and node.args:
            node = node.args[0]
        promised = value.handle
        while isinstance(node, ast.Name) and (hint := promised.made_by("hint")):
            promised = hint.operands[0]
            if getattr(read(self.scope.get(node.id)), "handle", None) is promised:
                self.bind(node, value)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Assert(self, node: ast.Assert) -> None:
        if self.compilation.options.debug:
            condition = self.evaluate(node.test)
            message = self.evaluate(node.msg) if node.msg else ""
            self.at(node)
            tl.device_assert(condition if isinstance(condition, tensor) else self.holds(condition), message)

    def _Raise(self, node: ast.Raise) -> None:
        arguments = self.items(node.exc.args) if isinstance(node.exc, ast.Call) else []
        self.at(node)
        message = " ".join(map(str, arguments)) or "the kernel raises an exception"
        raise mistake(message, "A `raise` stops the compilation. For a run-time check, use `tl.device_assert`.")
