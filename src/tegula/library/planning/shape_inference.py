"""The shapes and types of an op's results, found by its own planner, which is stopped before it launches anything.

A planner checks its operands and declares its results with plain arithmetic and comparisons. So a size may also be a
framework's symbolic integer, or None where it is unknown.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from tegula.errors import LaunchError
from tegula.ir.types import Scalar
from tegula.library.planning.plans import Plan
from tegula.library.serialization import Call
from tegula.runtime.arrays import NUMPY, ArrayView


class Outline(NamedTuple):
    shape: tuple[Any, ...]
    element: Scalar
    strides: tuple[Any, ...] | None = None  # in elements; an input's are row-major if left out


class _Unknown:
    """A size that passes every check, and of which arithmetic knows nothing. It is not taken for 0 or 1."""

    def _itself(self, *others: Any) -> "_Unknown":
        return self

    def _never(self, *others: Any) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _itself
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _itself
    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _never

    def __eq__(self, other: object) -> bool:
        return other is self or other not in (0, 1)

    def __repr__(self) -> str:
        return "None"


_UNKNOWN = _Unknown()


class _Declared(Exception):
    pass


def _row_major(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1]
    for side in shape[:0:-1]:
        strides.insert(0, strides[0] * side)
    return tuple(strides[: len(shape)])


class _DryPlan(Plan):
    count: int | None = None  # of the results, if it must stop at the last one because cost models need numbers
    outlines: tuple[Outline, ...] = ()

    def result(self, shape: Any, element: Scalar, order: Sequence[int] | None = None) -> Any:
        order = order or range(len(shape))
        stored = _row_major([shape[axis] for axis in order])
        strides = tuple(stored[order.index(axis)] for axis in range(len(shape)))
        self.outlines += (Outline(tuple(shape), element, strides),)
        if len(self.outlines) == self.count:
            raise _Declared
        return super().result(shape, element, order) if self.count is None else self.inputs[0].viewed(shape, strides)

    def launch(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _Declared

    table = launch


def outline(called: Call, arrays: Sequence[Outline]) -> list[Outline]:
    """What `called.run` would give for such arrays. It raises the op's own errors, as far as the sizes are known."""
    names, inputs = called.op.names(called.options), called.inputs(arrays)
    views: dict[str, ArrayView | None] = dict.fromkeys(names[: len(inputs)])
    for name, each in zip(names, inputs, strict=False):
        if each is not None:
            shape: Any = tuple(_UNKNOWN if side is None else side for side in each.shape)
            views[name] = ArrayView(0, each.element, shape, each.strides or _row_major(shape), None, True, None, NUMPY)
        elif name not in called.op.optional:
            raise LaunchError(f"{called.op.name}: {name} is None, not an array")
    # A plan measures its arrays' spans, which asks more of a symbolic size than the op does.
    plan = _DryPlan(called.op.name, {k: v and v._replace(shape=(), strides=()) for k, v in views.items()}, len(inputs))
    plan.inputs = [x and v and x.viewed(v.shape, v.strides) for x, v in zip(plan.inputs, views.values(), strict=True)]
    if any(type(side) is not int for each in arrays for side in each.shape):
        plan.count = max(len(names) - len(inputs), 1)
    with suppress(_Declared):
        called.op.planner(plan, *called.options)
    return [x._replace(shape=tuple(None if side is _UNKNOWN else side for side in x.shape)) for x in plan.outlines]


# For frameworks that ask before every run. Its sizes are integers or None.
remembered_outline = lru_cache(1024)(outline)
