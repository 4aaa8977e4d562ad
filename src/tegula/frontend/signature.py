"""What the front end is told about a kernel's arguments.

An argument flattens into IR parameters in this order, and a kernel's arguments do so in the order of its signature:

    Dynamic       one
    Constant      none
    Descriptor    its base, each size, each stride
    Tuple         those of each item
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tegula.ir.nodes import Facts
from tegula.ir.types import Element, Shape


@dataclass(frozen=True)
class Dynamic:
    """A number or a pointer. It stays a run-time value of its type in the kernel, whatever its facts say."""

    element: Element
    facts: Facts


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any  # None, or whatever a `tl.constexpr` parameter was given

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and identity(self.value) == identity(other.value)

    def __hash__(self) -> int:
        return hash(identity(self.value))


def identity(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, which Python holds to be equal."""
    if isinstance(value, tuple | list):
        return type(value), tuple(map(identity, value))
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


@dataclass(frozen=True)
class Descriptor:
    base: Dynamic
    shape: tuple[Dynamic, ...]
    strides: tuple[Dynamic, ...]
    block_shape: Shape
    padding: str = "zero"


@dataclass(frozen=True)
class Tuple:
    items: "tuple[Specialised, ...]"
    fields: tuple[str, ...] = ()  # a named tuple's


Specialised: TypeAlias = Dynamic | Constant | Descriptor | Tuple
