"""Drops the comparisons that come out the same in every element and for every launch.

Generated kernels mask each step of a loop, also where the step divides its length:

    for start in range(0, 392, 8):
        mask = start + arange(0, 8) < 392
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.passes.analysis.intervals import Interval
from tegula.passes.analysis.ranges import Ranges
from tegula.passes.rewriting import rewrite
from tegula.passes.simplify import simplify


def decide_masks(kernel: Kernel) -> None:
    """Before scheduling, so that no answer rests on a guard."""
    comparisons = list(filter(_compares_tile_with_constant, kernel.body.walk()))
    if not comparisons:
        return
    ranges = Ranges(kernel)
    answers = {op: _answer(op["predicate"], *map(ranges.range_of, op.operands)) for op in comparisons}

    def decided(builder: Builder, op: Op) -> Value | None:
        answer = answers.get(op)
        return None if answer is None else builder.like(answer, op.result)

    if any(answer is not None for answer in answers.values()):
        rewrite(kernel.body, decided)
        simplify(kernel)


def _compares_tile_with_constant(op: Op) -> bool:
    """A comparison of scalars may be what an `assume` tells the ranges."""
    if op.name != "compare" or op["predicate"] in ("eq", "ne") or not op.result.shape:
        return False
    return op.operands[0].element.is_integer and any(operand.constant is not None for operand in op.operands)


def _answer(predicate: str, left: Interval, right: Interval) -> bool | None:
    if predicate in ("gt", "ge"):
        left, right = right, left
    gap = 1 if predicate in ("lt", "gt") else 0
    if left.high.most + gap <= right.low.least:
        return True
    return False if left.low.least + gap > right.high.most else None
