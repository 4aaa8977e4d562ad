"""Printing at run time: Triton's `device_print`, and Python's `print`, which shows a tile as an array."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tegula.ir.types import F64, I1, U64, Pointer
from tegula.language.context import builder, mistake
from tegula.language.promotion import integer_type
from tegula.language.tensors import Structure, convert, tensor, to_tensor

# The part of Python's format specifications that C's printf shares.
_SPECIFICATION = re.compile(r">?([+ ]?#?0?\d{0,2})(\.\d{1,2})?([dxXeEfFgG]?)", re.ASCII)


@dataclass
class Placeholder:
    """A run-time value in an f-string."""

    value: tensor
    specification: str = ""


@dataclass
class Text:
    """An f-string that holds run-time values."""

    parts: list[str | Placeholder]


def device_print(prefix: Any, *args: Any, hex: bool = False) -> None:
    """Prints a line for each element of each value, with its program and its index. `print` shows tiles as arrays."""
    if isinstance(prefix, Text):
        return show(prefix, *args, hex=hex)
    if not isinstance(prefix, str):
        raise mistake(f"the first thing printed must be a string, not {prefix!r}", "Use `print`, which takes anything.")
    text = prefix.rstrip(": ") + ": " if args and prefix else prefix
    builder().emit("print", [to_tensor(each).handle for each in args], text=text, hex=bool(hex))


def show(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False, hex: bool = False) -> None:
    """What `print` means in a kernel. Each call is flushed, and ends its line."""
    parts: list[str | Placeholder] = []
    for place, value in enumerate(values):
        parts += [sep] * bool(place)
        parts += _parts_of(value)
    parts.append(end.removesuffix("\n"))
    label = "".join(part if isinstance(part, str) else "{}" for part in parts)
    operands = []
    template = ""
    for part in parts:
        if isinstance(part, str):
            template += part.replace("%", "%%")
        else:
            operand, conversion = _formatted(part, hex)
            operands.append(operand.handle)
            template += conversion
    if not operands:
        return device_print(label)
    label = label.removesuffix("{}").rstrip(": ")
    builder().emit("print", operands, text=label and f"{label}: ", hex=bool(hex), template=template)


def _parts_of(value: Any) -> Iterator[str | Placeholder]:
    if isinstance(value, Text):
        yield from value.parts
    elif isinstance(value, tensor):
        yield Placeholder(value)
    elif isinstance(value, tuple):
        yield "("
        for place, item in enumerate(value):
            yield ", " if place else ""
            yield from _parts_of(item)
        yield ",)" if len(value) == 1 else ")"
    else:
        yield repr(value) if isinstance(value, Structure) else str(value)


def text_of(value: Any, specification: str) -> Text:
    """What an f-string's field gives for a tensor, or for a tuple that holds some."""
    return Text([Placeholder(value, specification)] if isinstance(value, tensor) else list(_parts_of(value)))


def _formatted(field: Placeholder, in_hex: bool) -> tuple[tensor, str]:
    """The value in a type that suits its conversion, and that conversion as printf writes it."""
    value = field.value
    element = field.value.element
    shows_bits = in_hex or isinstance(element, Pointer)
    if isinstance(element, Pointer):
        value = tensor(convert(value, U64))
        element = U64
    match = _SPECIFICATION.fullmatch(field.specification or ("#x" if shows_bits else ""))
    if not match or (match[3] == "d" and element.is_float):
        raise mistake(f"cannot print {value} in the format {field.specification!r}", "Use one like `8.3f`, `d` or `x`.")
    letter = match[3] or ("g" if element.is_float else "d")
    if letter == "d" and element == U64:
        letter = "u"
    elif letter in "xX" and element != I1:
        value = tensor(builder().bitcast(value.handle, integer_type(element.bits, signed=False)))
    elif letter not in "xXd" and not element.is_float:
        value = tensor(convert(value, F64))
    return value, f"%{match[1]}{match[2] or ''}{letter}"
