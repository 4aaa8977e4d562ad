"""Loop-invariant code motion: what a loop does not change is computed in front of it.

Inner loops go first, so `rows * stride` can leave a whole nest. Dots and inline PTX stay, even with fixed operands.
"""

from tegula.ir.nodes import Kernel, Op
from tegula.passes.rewriting import defined_in, is_pure


def hoist_invariants(kernel: Kernel) -> None:
    """No op without effects can trap, so it may run even where the loop would not have."""
    for region in reversed(list(kernel.body.regions())):
        region.ops = [each for op in region.ops for each in (*_take_invariants(op), op)]


def _take_invariants(loop: Op) -> list[Op]:
    if loop.name not in ("for", "while"):
        return []
    varying = defined_in(loop)
    hoisted: list[Op] = []
    for region in loop.regions:
        kept: list[Op] = []
        for op in region.ops:
            if varying.isdisjoint(op.operands) and is_pure(op) and op.name not in ("dot", "inline_asm"):
                hoisted.append(op)
                varying.difference_update(op.results)
            else:
                kept.append(op)
        region.ops = kept
    return hoisted
