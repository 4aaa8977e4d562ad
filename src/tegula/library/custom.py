"""`define`: makes an op of a user's function that launches kernels, so that every framework can call it."""

import importlib
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tegula.errors import LaunchError, ShapeError
from tegula.library.gradients import RULES, Backward, Rule
from tegula.library.planning.arithmetic import element_named
from tegula.library.planning.calls import OPS, Op, call
from tegula.library.planning.external_buffers import plan_function
from tegula.library.planning.plans import OptionError, Plan
from tegula.library.serialization import plain, restored
from tegula.runtime.arrays import DTYPES


class Described(NamedTuple):
    shape: tuple[Any, ...]
    dtype: np.dtype


def _positional(function: Callable[..., Any]) -> list[str]:
    return [each.name for each in inspect.signature(function).parameters.values() if each.kind < each.VAR_POSITIONAL]


def _kind(value: Any) -> str:
    """Keeps options that are equal from sharing a plan, as 1, 1.0 and True are, or the two zeros."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_kind, value))})"
    return f"{type(value)}" + " negative" * (isinstance(value, float) and math.copysign(1, value) < 0)


class DefinedOp:
    """Takes the inputs by position and the options by keyword, and returns the result, or a tuple of several."""

    def __init__(self, name: str, results: Callable[..., Any], launch: Callable[..., None]) -> None:
        self.__doc__, self._results, self._launch = launch.__doc__, results, launch
        self._names, self._inputs = _positional(launch), len(_positional(results))
        if not 0 < self._inputs < len(self._names):
            raise OptionError(
                f"{name}: `results` must name one or more inputs, and the function the same inputs and then the results"
            )
        parameters = inspect.signature(launch).parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
        self._op = Op(name, self._plan, lambda _: self._names)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != self._inputs:
            raise LaunchError(
                f"{self._op.name} takes {', '.join(self._names[: self._inputs])}, not {len(inputs)} arrays"
            )
        named = tuple([(name, value, _kind(value)) for name, value in (self._defaults | options).items()])
        results = call(self._op, inputs, named)
        return results[0] if len(results) == 1 else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is. A copy of the op would have no gradient rule."""
        return _defined, (self._launch.__module__, self._op.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DefinedOp":
        return self

    def gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates `function(*inputs, *results, *their gradients, **options)`, which gives the inputs' gradients."""
        RULES[self._op] = Rule(partial(self._backward, function), lambda options: True, needs_sizes=False)
        return function

    def _keywords(self, options: Sequence[Any]) -> dict[str, Any]:
        for name, value, _ in options:
            if name not in self._defaults or value is inspect.Parameter.empty:
                raise OptionError(
                    f"{self._op.name} {'needs the' if name in self._defaults else 'has no'} option {name}"
                )
        return {name: restored(plain(value)) for name, value, _ in options}

    def _plan(self, plan: Plan, *options: Any) -> None:
        keywords, names = self._keywords(options), self._names[self._inputs :]
        found = self._results(*(Described(x.shape, DTYPES[x.element]) for x in plan.inputs), **keywords)
        pairs = [found] if len(names) == 1 else found
        try:
            declared = [(tuple(shape), dtype) for (shape, dtype), _ in zip(pairs, names, strict=True)]
        except (TypeError, ValueError):
            raise ShapeError(
                f"{plan.op}: `results` must give (shape, dtype) for each of {names}, not {found!r}"
            ) from None
        results = [
            plan.result(tuple(_side(plan, side) for side in shape), element_named(plan.op, dtype))
            for shape, dtype in declared
        ]
        plan_function(plan, results, partial(self._launch, **keywords))

    def _backward(self, function: Callable[..., Any], given: Backward) -> Sequence[Any]:
        found = function(*given.inputs, *given.results, *given.gradients, **self._keywords(given.options))
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != self._inputs:
            raise LaunchError(f"{self._op.name}: its gradient gave {len(found)} values for {self._inputs} inputs")
        return found


def _defined(module: str, name: str) -> DefinedOp:
    if name not in OPS:
        importlib.import_module(module)
    if name not in OPS:
        raise OptionError(f"the op {name!r} is not defined in this process. Run its definition first.")
    planner: Any = OPS[name].planner
    return planner.__self__


def _side(plan: Plan, side: Any) -> Any:
    if isinstance(side, float | str | None) or side < 0:
        raise ShapeError(f"{plan.op}: `results` gave a shape with the size {side!r}")
    return operator.index(side) if isinstance(side, np.integer) else side


def define(name: str, results: Callable[..., Any]) -> Callable[[Callable[..., None]], DefinedOp]:
    """Decorates `function(*inputs, *results, **options)`, which launches kernels on row-major buffers.

    `results(*inputs, **options)` sees each input's `shape` and `dtype`, and gives `(shape, dtype)`, or a list of these
    for several results. Saved graphs refer to the op by `name`, which starts with a prefix, as in "mine.scale".
    """
    if not isinstance(name, str) or "." not in name or name.startswith(("blocksparse.", "tegula.")):
        raise OptionError(f"define: the name must start with a prefix of your own, as in 'mine.scale', not {name!r}")
    return partial(DefinedOp, name, results)
