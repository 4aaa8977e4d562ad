"""Computes each thing once: repeated ops are merged, and what a loop does not change moves in front of it."""

from collections import ChainMap
from collections.abc import Hashable

from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import effects_of
from tegula.passes.rewriting import defined_in


def _is_plain(op: Op) -> bool:
    return not op.regions and not effects_of(op)


def merge_repeats(kernel: Kernel) -> None:
    replacements: dict[Value, Value] = {}

    def visit(region: Region, seen: ChainMap[Hashable, Op]) -> None:
        kept = []
        for op in region.ops:
            op.operands = [replacements.get(value, value) for value in op.operands]
            for inner in op.regions:
                # A combining function stays closed, so that a back end can lift it out whole.
                visit(inner, ChainMap() if op.name in ("reduce", "scan") else seen.new_child())
            if _is_plain(op):
                key = (op.name, *op.operands, repr(op.attributes), *(value.type for value in op.results))
                if (first := seen.setdefault(key, op)) is not op:
                    replacements.update(zip(op.results, first.results, strict=True))
                    continue
            kept.append(op)
        region.ops = kept
        region.results = [replacements.get(value, value) for value in region.results]

    visit(kernel.body, ChainMap())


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
            moves = _is_plain(op) and op.name not in ("dot", "inline_asm") and varying.isdisjoint(op.operands)
            (hoisted if moves else kept).append(op)
            if moves:
                varying.difference_update(op.results)
        region.ops = kept
    return hoisted
