"""Checks that a kernel keeps the IR's rules: each op fits its declaration, and each value is defined before use."""

import math
from typing import Any

from tegula.errors import InternalError
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS, IllFormed, require
from tegula.ir.types import MOST_ELEMENTS


class InvalidIR(InternalError):
    """The compiler's own fault, unless the IR came from text, in which case the parser reports it with its line."""

    def __init__(self, op: Op | None, reason: str) -> None:
        self.op = op
        self.reason = f"{op.name}: {reason}" if op else reason
        super().__init__(op.location.report(f"invalid IR: {self.reason}") if op else f"invalid IR: {reason}")


def verify(kernel: Kernel) -> None:
    if len(kernel.facts) != len(kernel.parameters) or any(value.shape for value in kernel.parameters):
        raise InvalidIR(None, "each parameter must be a scalar or a pointer, with its facts")
    if kernel.body.results:
        raise InvalidIR(None, "a kernel yields nothing")
    _verify_region(kernel.body, set(), None)


def _verify_region(region: Region, visible: set[Value], owner: Op | None) -> None:
    visible.update(region.arguments)
    for op in region.ops:
        try:
            require(visible.issuperset(op.operands), "an operand is not defined here")
            _check_counts(op)
            for inner in op.regions:
                _verify_region(inner, visible, op)
            OPS[op.name].check(op)
        except IllFormed as reason:
            raise InvalidIR(op, str(reason)) from None
        visible.update(op.results)
    if not visible.issuperset(region.results):
        raise InvalidIR(owner, "a yielded value is not defined here")
    visible.difference_update(region.arguments, *(op.results for op in region.ops))


def _check_counts(op: Op) -> None:
    require(op.name in OPS, "there is no such op")
    declared = OPS[op.name]
    fixed = [name for name in declared.operands if not name.startswith("*")]
    extra = len(op.operands) - len(fixed)
    require(extra == 0 or (extra > 0 and len(fixed) < len(declared.operands)), f"it takes {declared.operands}")
    require(declared.results in (None, len(op.results)), f"it has {declared.results} results")
    require(declared.regions == len(op.regions), f"it has {declared.regions} regions")
    require(op.attributes.keys() == declared.attributes.keys(), f"its attributes are {list(declared.attributes)}")
    for name, kind in declared.attributes.items():
        require(_allows(kind, op[name]), f"{name} cannot be {op[name]!r}")
    for result in op.results:
        require(result.op is op, "a result belongs to another op")
        fits = min(result.shape, default=1) >= 1 and math.prod(result.shape) <= MOST_ELEMENTS
        require(fits, f"a tile has from 1 to {MOST_ELEMENTS} elements")
    if declared.elementwise:
        require(len({value.shape for value in op.operands + op.results}) == 1, "the shapes must match")


def _allows(kind: Any, value: Any) -> bool:
    if isinstance(kind, tuple):
        return any(type(value) is type(each) and value == each for each in kind)
    if kind is tuple:
        return isinstance(value, tuple) and all(type(each) is int for each in value)
    return isinstance(value, kind) and not isinstance(value, bool)
