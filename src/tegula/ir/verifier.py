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
            _check_declaration(op)
            for inner in op.regions:
                _verify_region(inner, visible, op)
            OPS[op.name].check(op)
        except IllFormed as reason:
            raise InvalidIR(op, str(reason)) from None
        visible.update(op.results)
    if not visible.issuperset(region.results):
        raise InvalidIR(owner, "a yielded value is not defined here")
    visible.difference_update(region.arguments, *(op.results for op in region.ops))


def _check_declaration(op: Op) -> None:
    """Every op of every compile comes through here, so a message is made only when it is needed."""
    require(op.name in OPS, "there is no such op")
    declared = OPS[op.name]
    is_variadic = bool(declared.operands) and declared.operands[-1].startswith("*")
    fixed = len(declared.operands) - is_variadic
    if len(op.operands) < fixed or (len(op.operands) > fixed and not is_variadic):
        raise IllFormed(f"it takes {declared.operands}")
    if declared.results not in (None, len(op.results)):
        raise IllFormed(f"it has {declared.results} results")
    if declared.regions != len(op.regions):
        raise IllFormed(f"it has {declared.regions} regions")
    if op.attributes.keys() != declared.attributes.keys():
        raise IllFormed(f"its attributes are {list(declared.attributes)}")
    for name, kind in declared.attributes.items():
        if not _allows(kind, op[name]):
            raise IllFormed(f"{name} cannot be {op[name]!r}")
    for result in op.results:
        require(result.op is op, "a result belongs to another op")
        if result.shape and (min(result.shape) < 1 or math.prod(result.shape) > MOST_ELEMENTS):
            raise IllFormed(f"a tile has from 1 to {MOST_ELEMENTS} elements")
    if declared.elementwise:
        require(len({value.shape for value in op.operands + op.results}) == 1, "the shapes must match")


def _allows(kind: Any, value: Any) -> bool:
    if isinstance(kind, tuple):
        return any(type(value) is type(each) and value == each for each in kind)
    if kind is tuple:
        return isinstance(value, tuple) and all(type(each) is int for each in value)
    return isinstance(value, kind) and not isinstance(value, bool)
