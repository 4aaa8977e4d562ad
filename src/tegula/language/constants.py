"""Values known at compile time. A `constexpr` only marks one: kernels compute on the Python value inside."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy

from tegula.errors import lacking

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class constexpr_type:
    """The `.type` of a constant. Two are equal if their values are."""

    value: Any


@dataclass(frozen=True)
class tuple_type:
    """The `.type` of a tuple that holds run-time values: the type of each item, and a named tuple's fields."""

    types: Sequence[Any]
    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "types", tuple(self.types))  # a list and a tuple must compare equal

    def __getitem__(self, index: int) -> Any:
        return self.types[index]


@lacking("logical_and logical_or")
class constexpr:
    """As an annotation, marks a compile-time parameter or variable. As a wrapper, lets kernels read a global."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"

    def __hash__(self) -> int:
        return hash(unwrap(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.value(*arguments, **keywords)


def _forward(name: str, function: Callable[..., Any], wrap: Callable[[Any], Any] = constexpr) -> None:
    setattr(constexpr, f"__{name}__", lambda *operands: wrap(function(*map(unwrap, operands))))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
for _name in ("neg", "pos", "invert", "getitem"):
    _forward(_name, getattr(operator, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    _forward(_name, getattr(operator, _name), lambda result: result)
for _kind in (bool, int, float):
    _forward(_kind.__name__, _kind, _kind)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """For the many arguments that may be one item or several."""
    return value if isinstance(value, tuple) else (value,)


def like_tuple(model: Any, items: Any) -> tuple[Any, ...]:
    """A tuple of the items, which is a named tuple if the model is."""
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def unwrap(value: Any) -> Any:
    """The value as kernels hold it: with no `constexpr` wrappers, with tuples for lists, and with Python's numbers."""
    if isinstance(value, constexpr):
        value = value.value
    if isinstance(value, numpy.number | numpy.bool):
        return value.item()
    return like_tuple(value, map(unwrap, value)) if isinstance(value, tuple | list) else value


def constexpr_function(fn: Function) -> Function:
    """Lets kernels call a Python function, which then runs at compile time. The host can still call it."""
    fn.is_constexpr_function = True  # type: ignore[attr-defined]
    return fn


def must_use_result(x: Any, s: str | bool = True) -> Any:
    """Makes it a mistake to call the function and drop its result. `@must_use_result("advice")` adds to the message."""
    if isinstance(x, str):
        return lambda fn: must_use_result(fn, x)
    x._must_use_result = s
    return x


class const:
    """An annotation for a pointer that the kernel only reads. Writing through it is a `CompilationError`."""


class PropagateNan(Enum):
    """What `maximum`, `minimum` and `clamp` do with a NaN: NONE takes the other operand, and ALL gives NaN."""

    NONE = 0
    ALL = 0xFFFF
