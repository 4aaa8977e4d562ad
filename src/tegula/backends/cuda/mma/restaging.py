"""Stages each product's operands again just before it, so that shared memory holds only one product's at a time.

It is the last resort of a kernel that does not fit, since it stores a tile as often as it is used. Here q need not stay
in shared memory while p and v are there:

    mma (stage q), (stage k); mma (stage p), (stage v); mma (stage q), (stage h)

A dot whose own two operands fit only one at a time is first cut along K.
"""

import math

from tegula.backends.cuda.layout.fragments import step_depth
from tegula.backends.cuda.targets import Target
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import is_fp8
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.rewriting import rewrite


def cut_deep_dots(kernel: Kernel, target: Target) -> None:
    def cut(builder: Builder, dot: Op) -> Value | None:
        if dot.name != "dot":
            return None
        a, b, total = dot.operands
        depth = _depth_that_fits(a, b, target)
        if depth == a.shape[-1]:
            return None
        *batch, rows, columns = total.shape
        corner = (0,) * len(batch)
        for start in range(0, a.shape[-1], depth):
            left = builder.slice(a, (*corner, 0, start), (*batch, rows, depth))
            right = builder.slice(b, (*corner, start, 0), (*batch, depth, columns))
            total = builder.value("dot", [left, right, total], total.type, **dot.attributes)
        return total

    rewrite(kernel.body, cut)


def _depth_that_fits(a: Value, b: Value, target: Target) -> int:
    depth = a.shape[-1]
    if max(math.prod(a.shape), math.prod(b.shape)) * a.element.size > target.shared_bytes:
        return depth  # which is refused. Triton refuses it too, and ptxas would spill for many seconds
    size = 2 if is_fp8(a) else a.element.size  # since fp8 may be widened
    step_bytes = (math.prod(a.shape) + math.prod(b.shape)) // depth * size  # for one of K
    while depth * step_bytes > target.shared_bytes and depth % (2 * step_depth(a.element)) == 0:
        depth //= 2
    return depth


def restage_operands(kernel: Kernel) -> None:
    rewrite(kernel.body, _restage)
    remove_dead_code(kernel)


def _restage(builder: Builder, product: Op) -> None:
    if product.name != "mma":
        return
    copies: dict[Value, Value] = {}  # so that a tile times its own transpose is staged once
    for at, operand in enumerate(product.operands[:2]):
        builder.region.ops += [op.copy(copies) for op in _staging(operand) if op.result not in copies]
        product.operands[at] = copies.get(operand, operand)


def _staging(operand: Value) -> list[Op]:
    """The operand's `stage` and the views of it, or nothing if it lies in registers."""
    views: list[Op] = []
    while view := operand.made_by(*REARRANGING):
        views.insert(0, view)
        operand = view.operands[0]
    stage = operand.made_by("stage")
    return [stage, *views] if stage else []
