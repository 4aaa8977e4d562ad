"""Run-time integers whose value the front end knows: those that `m, n = SHAPE` unpacks from a tuple of constants.

Triton makes them int32 scalars, so they must keep a scalar's type rules, and a loop may change them. Here they also
serve wherever a constant is needed, as in `tl.arange(0, m // 2)`.
"""

import operator
from collections.abc import Callable
from typing import Any

from tegula.ir.types import I1
from tegula.language.context import builder
from tegula.language.promotion import fits
from tegula.language.tensors import number_type, tensor

_WIDEST = 64


class known(tensor):
    __slots__ = ()

    def __index__(self) -> int:
        return int(self.handle.constant or 0)

    __int__ = __index__

    def __bool__(self) -> bool:
        return bool(int(self))

    def __float__(self) -> float:
        return float(int(self))


def decided(value: Any) -> Any:
    """A known condition as a bool. Anything else stays as it is."""
    return bool(value) if isinstance(value, known) and value.element == I1 else value


def _fold(name: str, result: tensor, left: int, right: int) -> tensor:
    """The result as a known value, where Python's arithmetic and the machine's agree."""
    is_undefined = (name in ("floordiv", "mod") and right == 0) or (name == "lshift" and right >= _WIDEST)
    if is_undefined or min(left, right) < 0:
        return result
    number = getattr(operator, f"__{name}__")(left, right)
    element = number_type(result)
    return known(builder().constant(number, element)) if fits(number, element) else result


def _folding(name: str, reflected: bool) -> Callable[[known, Any], tensor]:
    at_run_time = getattr(tensor, f"__{'r' * reflected}{name}__")

    def method(self: known, other: Any) -> tensor:
        result: tensor = at_run_time(self, other)
        if not isinstance(other, known | int):
            return result
        left, right = (other, self) if reflected else (self, other)
        return _fold(name, result, int(left), int(right))

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"):
    setattr(known, f"__{_name}__", _folding(_name, reflected=False))
    setattr(known, f"__r{_name}__", _folding(_name, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(known, f"__{_name}__", _folding(_name, reflected=False))
