"""How an integer or a pointer grows from lane to lane, between the places where a division starts afresh.

In `x % 64 + 4096 * (x // 64)`, a vector of consecutive x that lies between two multiples of 64 has consecutive results.
So one lane's arithmetic and a test of its remainder stand for the whole vector's.
"""

from collections.abc import Callable

from tegula.ir.nodes import Op, Value
from tegula.ir.types import Pointer
from tegula.passes.analysis.forms import source_axes

CHEAP = ("add", "sub", "mul", "and", "or", "xor", "shl", "shr", "min", "max", "compare", "select", "cast", "bitcast")
ARITHMETIC = (*CHEAP, "offset", "div", "rem")
_SHORTEST_PERIOD = 8  # with a shorter one, few vectors would lie within it
_STEEPEST = 1 << 20
_DEEPEST = 64  # of ops within each other


def is_exact(op: Op) -> bool:
    return not any(value.element.is_float for value in (*op.operands, *op.results))


def period_of(op: Op) -> int | None:
    """After how many steps of its first operand a division, a shift or a mask starts afresh, if that is a constant."""
    if (number := op.operands[1].constant) is None:
        return None
    if op.name == "shr":
        return 1 << int(number) if 0 <= number < op.result.element.bits - 1 else 0
    if op.name == "and":
        return int(number) + 1 if number >= 0 and (int(number) + 1).bit_count() == 1 else 0
    return int(number)


class Slopes:
    """Pointers count bytes. A slope holds in the wrapping arithmetic of the value's type."""

    def __init__(self, can_recompute: Callable[[Value], bool]) -> None:
        self._can_recompute = can_recompute
        self._known: dict[tuple[Value, int], int | None] = {}
        self._depth = 0

    def along(self, value: Value, axis: int) -> int | None:
        """None where it is not a constant."""
        if axis < 0 or not value.shape or value.shape[axis] == 1:
            return 0
        if (value, axis) not in self._known:
            is_open = self._can_recompute(value) and self._depth < _DEEPEST
            self._depth += 1
            slope = self._of_op(value.op, axis) if value.op and is_open else None
            self._depth -= 1
            self._known[value, axis] = slope if slope is None or abs(slope) <= _STEEPEST else None
        return self._known[value, axis]

    def _of_op(self, op: Op, axis: int) -> int | None:
        if op.name in ("constant", "arange"):
            return int(op.name == "arange")
        if op.name in ("broadcast", "reshape", "transpose") and (axes := source_axes(op)) is not None:
            return self.along(op.operands[0], axes.index(axis) if axis in axes else -1)
        if op.name not in ARITHMETIC or not is_exact(op):
            return None
        found = [self.along(value, axis) for value in op.operands]
        slopes = [slope for slope in found if slope is not None]
        if len(slopes) < len(found):
            return None
        return _combined(op, slopes) if any(slopes) else 0


def _combined(op: Op, slopes: list[int]) -> int | None:
    first = op.operands[0]
    if op.name == "offset":
        return slopes[0] + slopes[1] * first.scalar.size if _is_index(op.operands[1]) and slopes[1] >= 0 else None
    if isinstance(first.element, Pointer) or not _is_index(first) or not _is_index(op.result):
        return None
    match op.name:
        case "add":
            return slopes[0] + slopes[1]
        case "sub":
            return slopes[0] - slopes[1]
        case "mul":
            factors = [(slope, value.constant) for slope, value in zip(slopes, reversed(op.operands), strict=True)]
            return next((slope * int(factor) for slope, factor in factors if factor is not None), None)
        case "cast" if slopes[0] > 0:
            return slopes[0]
        case "div" | "rem" | "shr" | "and" if slopes[0] > 0 and slopes[1] == 0:
            period = period_of(op)
            if period is None and op.name in ("shr", "and"):
                return None
            if period is not None and period < _SHORTEST_PERIOD * slopes[0]:
                return None
            return slopes[0] if op.name in ("rem", "and") else 0
    return None


def _is_index(value: Value) -> bool:
    return value.element.is_signed and value.element.is_integer and value.element.bits >= 32
