"""What a compiled kernel assumes of each parameter, and whether an argument fits that. Saved files hold these."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised
from tegula.runtime.arguments import KernelParameter
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.compile.program import leaves


@dataclass(frozen=True)
class Leaf:
    """What the code assumes of one flat argument."""

    type: str
    divisor: int = 1
    equals: int | None = None
    group: int = 0


@dataclass(frozen=True)
class Slot:
    """One parameter, as it was compiled."""

    name: str
    leaves: tuple[Leaf, ...]
    outline: str = "_"
    is_constexpr: bool = False
    converts: bool = False  # whether any number of a fitting kind becomes its type
    default: tuple[bool | int | float | str | None, ...] = ()  # one value, if it may be left out

    @staticmethod
    def of(parameter: KernelParameter, argument: Specialised) -> "Slot":
        flat = tuple(Leaf(str(each.element), **vars(each.facts)) for each in leaves(argument))
        integer = isinstance(argument, Dynamic) and argument.element.is_integer and argument.element.bits > 1
        value = argument.value if parameter.is_constexpr and isinstance(argument, Constant) else parameter.default
        default = (value,) if type(value) in (type(None), bool, int, float, str) else ()
        converts = integer or (isinstance(argument, Dynamic) and parameter.element is not None)
        return Slot(parameter.name, flat, outline_of(argument), parameter.is_constexpr, converts, default)


def outline_of(argument: Specialised, attributes: bool = True) -> str:
    """All that is fixed about an argument, but for the types and facts of its leaves."""
    if isinstance(argument, Dynamic):
        return "_"
    if isinstance(argument, Constant):
        return repr(describe_constant(argument.value, attributes=attributes))[1:-1]
    if isinstance(argument, Descriptor):
        return f"a descriptor of {argument.block_shape} blocks, padded with {argument.padding}"
    return f"({', '.join(outline_of(item, attributes) for item in argument.items)})"


def _names_same_functions(stored: str, outline: str, ir: str) -> bool:
    """Older files hold a function as a digest that cannot be computed again. Their IR names what it inlined."""
    pattern = r"function (\w+) \w+".join(map(re.escape, re.split(r"\b[0-9a-f]{64}\b", stored)))
    match = re.fullmatch(pattern, outline)
    return match is not None and all(f"function={json.dumps(name)}" in ir for name in match.groups())


def mismatch(slot: Slot, given: Specialised, numbers: Iterator[Any], ir: str) -> str:
    """How the argument differs from what the slot was compiled for, if it does. It takes its own `numbers`."""
    outline = outline_of(given)
    if outline != slot.outline and not _names_same_functions(slot.outline, outline, ir):
        compiled, found = ("a run-time value" if text == "_" else text[:200] for text in (slot.outline, outline))
        return f"was compiled as {compiled}, and is now {found}"
    for leaf, argument, number in zip(slot.leaves, leaves(given), numbers, strict=False):
        if leaf.type != str(argument.element) and (leaf.type, str(argument.element)) != ("i64", "i32"):
            return f"was compiled as {leaf.type}, and is now {argument.element}"
        if leaf.equals not in (None, number):
            return f"was compiled for the value {leaf.equals}, and is now {number}"
        if leaf.divisor > 1 and number % leaf.divisor:
            if leaf.type.startswith("*"):
                return f"was compiled for an address aligned to {leaf.divisor} bytes, which this array lacks"
            return f"was compiled for multiples of {leaf.divisor}, and is now {number}"
    return ""
