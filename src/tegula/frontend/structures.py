"""How a variable's value crosses control flow, whether it is a tensor, a constant, a tuple or a descriptor.

A value is a tree whose leaves are tensors and constants. Where two values meet, `common_form` gives a model of the
result, `conform` gives each side's IR values for the model's tensors, and `rebuild` puts new ones in their place.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import I1, I32, I64, Scalar, Type
from tegula.language.constants import like_tuple
from tegula.language.known import known
from tegula.language.promotion import fits, kind, literal_type, promote
from tegula.language.tensors import NUMBERS, Structure, filled, operand, tensor, to_tensor


class Mismatch(Exception):
    """Two values have no common form."""


@dataclass
class Unavailable:
    """What a variable holds when reading it would be a mistake."""

    reason: str  # continues a sentence that starts with the variable's name
    advice: str = ""


@dataclass
class Carried:
    """What a variable holds at the top of a loop's body. If nothing reads it, the body is free to change its type."""

    value: Any
    was_read: bool = False


def read(held: Any) -> Any:
    if isinstance(held, Carried):
        held.was_read = True
        return held.value
    return held


def _parts(value: Any) -> Collection[Any] | None:
    """None for a leaf."""
    if isinstance(value, tuple):
        return value
    return vars(value).values() if isinstance(value, Structure) else None


def _assemble(model: Any, parts: list[Any]) -> Any:
    if isinstance(model, tuple):
        return like_tuple(model, parts)
    structure = object.__new__(type(model))
    vars(structure).update(zip(vars(model), parts, strict=True))
    return structure


def leaves(value: Any) -> list[Value]:
    if isinstance(value, tensor):
        return [value.handle]
    return [leaf for part in _parts(value) or () for leaf in leaves(part)]


def rebuild(model: Any, values: Iterator[Value]) -> Any:
    if isinstance(model, tensor):
        return tensor(next(values))
    parts = _parts(model)
    return model if parts is None else _assemble(model, [rebuild(part, values) for part in parts])


def at_run_time(value: Any) -> Any:
    """What assigning does to a value: its numbers become run-time scalars."""
    if isinstance(value, tuple):
        return like_tuple(value, [at_run_time(each) for each in value])
    return to_tensor(value) if isinstance(value, NUMBERS) else value


def unpacked(value: Any) -> Any:
    """The same for an item of a tuple that was made elsewhere. An integer can still serve as a constant."""
    return known(to_tensor(value).handle) if isinstance(value, int) else at_run_time(value)


def _holds(element: Scalar, number: float) -> bool:
    return kind(literal_type(number)) <= kind(element) and fits(number, element)


def common_form(first: Any, second: Any, widen: bool = False) -> Any:
    """With `widen`, int32 and int64 meet as int64. That always holds in a descriptor, whose type hides its integers."""
    if first is second:
        return first
    if isinstance(first, NUMBERS) and isinstance(second, tensor):
        first, second = second, first
    if isinstance(first, tensor) and isinstance(second, tensor):
        if first.handle.type == second.handle.type:
            return first
        if widen and first.shape == second.shape and {first.element, second.element} == {I32, I64}:
            return first if first.element == I64 else second
    elif isinstance(first, tensor):
        element = first.element
        if isinstance(second, NUMBERS) and isinstance(element, Scalar) and _holds(element, second):
            return first
        if widen and isinstance(second, NUMBERS) and element in (I1, I32):
            wider = I64 if isinstance(second, int) else literal_type(second)
            return common_form(tensor(Value(Type(wider, first.shape))), second)
    elif isinstance(first, NUMBERS) and isinstance(second, NUMBERS):
        if repr(first) == repr(second):
            return first
        element = promote(literal_type(first), literal_type(second))
        return tensor(Value(Type(element if fits(first, element) and fits(second, element) else I64)))
    elif (ours := _parts(first)) is not None and (theirs := _parts(second)) is not None:
        if type(first) is type(second) and len(ours) == len(theirs):
            widen = widen or isinstance(first, Structure)
            return _assemble(first, [common_form(*pair, widen) for pair in zip(ours, theirs, strict=True)])
    elif not isinstance(second, tensor) and first == second:
        return first
    raise Mismatch


def conform(value: Any, model: Any) -> list[Value]:
    if isinstance(model, tensor):
        return [operand(value, model.element, model.shape)]
    pairs = zip(_parts(value) or (), _parts(model) or (), strict=True)
    return [leaf for pair in pairs for leaf in conform(*pair)]


def placeholders(model: Any) -> list[Value]:
    """Values of the right types, for a path on which nothing reads them."""
    return [filled(0, leaf.element, leaf.shape) for leaf in leaves(model)]
