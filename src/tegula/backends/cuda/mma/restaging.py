"""Stages each product's operands again just before it, so that shared memory holds only one product's at a time.

It is the last resort of a kernel that does not fit, since it stores a tile as often as it is used. Here q need not stay
in shared memory while p and v are there:

    mma (stage q), (stage k); mma (stage p), (stage v); mma (stage q), (stage h)
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.rewriting import rewrite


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
