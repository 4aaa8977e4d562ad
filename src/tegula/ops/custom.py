"""`define`: makes an op of a user's function that launches kernels, so that every framework can call it."""

import importlib
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tegula.errors import LaunchError, OptionError, ShapeError
from tegula.frameworks.dispatch import call
from tegula.frameworks.serialization import plain, restored
from tegula.library.external_buffers import plan_function
from tegula.library.operators import OPERATORS, Backward, Operator, always
from tegula.library.planning.arithmetic import element_named
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import Plan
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


class CustomOp:
    """Takes the inputs by position and the options by keyword, and returns the result, or a tuple of several."""

    def __init__(self, name: str, results: Callable[..., Any], launch: Callable[..., None]) -> None:
        self.__doc__ = launch.__doc__
        self._results = results
        self._launch = launch
        names = _positional(launch)
        count = len(_positional(results))
        if not 0 < count < len(names):
            raise OptionError(
                f"{name}: `results` must name one or more inputs, and the function the same inputs and then the results"
            )
        self._inputs, self._outputs = names[:count], names[count:]
        parameters = inspect.signature(launch).parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
        # Its options are a (name, value, kind) for each keyword.
        self._op = Operator(name, self._inputs, lambda *named: named, self._infer, self._plan, outputs=self._outputs)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(self._inputs):
            raise LaunchError(f"{self._op.name} takes {', '.join(self._inputs)}, not {len(inputs)} arrays")
        named = tuple([(name, value, _kind(value)) for name, value in (self._defaults | options).items()])
        results = call(self._op, inputs, named)
        return results[0] if len(results) == 1 else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is. A copy of the op would have no gradient rule."""
        return _defined, (self._launch.__module__, self._op.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CustomOp":
        return self

    def gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates `function(*inputs, *results, *their gradients, **options)`, which gives the inputs' gradients."""
        self._op.gradient = partial(self._backward, function)
        self._op.saves_results = always
        return function

    def _keywords(self, options: Sequence[Any]) -> dict[str, Any]:
        for name, value, _ in options:
            if name not in self._defaults:
                raise OptionError(f"it has no option {name}")
            if value is inspect.Parameter.empty:
                raise OptionError(f"it needs the option {name}")
        return {name: restored(plain(value)) for name, value, _ in options}

    def _infer(self, inputs: Sequence[Operand], outputs: Sequence[Operand], options: Any) -> list[Result]:
        found = self._results(*(Described(x.shape, DTYPES[x.element]) for x in inputs), **self._keywords(options))
        pairs = [found] if len(self._outputs) == 1 else found
        try:
            declared = [(tuple(shape), dtype) for (shape, dtype), _ in zip(pairs, self._outputs, strict=True)]
        except (TypeError, ValueError):
            raise ShapeError(f"`results` must give (shape, dtype) for each of {self._outputs}, not {found!r}") from None
        return [Result(tuple(map(_side, shape)), element_named(dtype)) for shape, dtype in declared]

    def _plan(self, plan: Plan, options: Any) -> None:
        plan_function(plan, partial(self._launch, **self._keywords(options)))

    def _backward(self, function: Callable[..., Any], given: Backward) -> Sequence[Any]:
        found = function(*given.inputs, *given.results, *given.gradients, **self._keywords(given.options))
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(self._inputs):
            raise LaunchError(f"{self._op.name}: its gradient gave {len(found)} values for {len(self._inputs)} inputs")
        return found


def _defined(module: str, name: str) -> CustomOp:
    if name not in OPERATORS:
        importlib.import_module(module)
    if name not in OPERATORS:
        raise OptionError(f"the op {name!r} is not defined in this process. Run its definition first.")
    planner: Any = OPERATORS[name].planner
    return planner.__self__


def _side(side: Any) -> Any:
    if isinstance(side, float | str | None) or side < 0:
        raise ShapeError(f"`results` gave a shape with the size {side!r}")
    return operator.index(side) if isinstance(side, np.integer) else side


def define(name: str, results: Callable[..., Any]) -> Callable[[Callable[..., None]], CustomOp]:
    """Decorates `function(*inputs, *results, **options)`, which launches kernels on row-major buffers.

    `results(*inputs, **options)` sees each input's `shape` and `dtype`, and gives `(shape, dtype)`, or a list of these
    for several results. Saved graphs refer to the op by `name`, which starts with a prefix, as in "mine.scale".
    """
    if not isinstance(name, str) or "." not in name or name.startswith(("blocksparse.", "tegula.")):
        raise OptionError(f"define: the name must start with a prefix of your own, as in 'mine.scale', not {name!r}")
    return partial(CustomOp, name, results)
