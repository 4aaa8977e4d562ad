"""Replaces a combiner that spells out a minimum or a maximum by the one instruction.

    lambda a, b: tl.where((a > b) | (a != a), a, b)        max, with NaN propagated

A region that only compares its two arguments and selects between them can tell nothing but their order. So trying it on
one pair for each order shows all that it does. Only the sign of a zero can change, where both are the extreme.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from tegula.ir.builder import Builder, region_taking
from tegula.ir.nodes import Kernel, Op, Region

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def recognize_extremes(kernel: Kernel) -> None:
    for op in list(kernel.body.walk()):
        if op.name == "reduce" and len(op.operands) == 1 and op.result.element.is_float:
            op.regions[0] = _as_extreme(op.regions[0], op) or op.regions[0]


def _meaning(op: Op) -> Callable[..., Any] | None:
    if op.name == "compare":
        return _COMPARISONS[op["predicate"]]
    if op.name == "select":
        return lambda condition, chosen, other: chosen if condition else other
    return _LOGIC.get(op.name)


def _evaluate(region: Region, left: float, right: float) -> float:
    values = dict(zip(region.arguments, (left, right), strict=True))
    for op in region.ops:
        meaning = _meaning(op)
        assert meaning
        values[op.result] = meaning(*(values[operand] for operand in op.operands))
    return values[region.results[0]]


def _only_orders(region: Region) -> bool:
    if not all(map(_meaning, region.ops)):
        return False
    own = {*region.arguments, *(op.result for op in region.ops)}
    return own.issuperset(region.results) and all(own.issuperset(op.operands) for op in region.ops)


def _as_extreme(region: Region, reduction: Op) -> Region | None:
    if not _only_orders(region):
        return None
    winner = _evaluate(region, 0.0, 1.0)
    propagates = math.isnan(_evaluate(region, math.nan, 0.0))
    is_symmetric = winner == _evaluate(region, 1.0, 0.0) and propagates == math.isnan(_evaluate(region, 0.0, math.nan))
    if not is_symmetric:
        return None
    extreme = region_taking([argument.type for argument in region.arguments])
    builder = Builder(extreme, reduction.location)
    extreme.results = [builder.binary("max" if winner else "min", *extreme.arguments, propagate_nan=propagates)]
    return extreme
