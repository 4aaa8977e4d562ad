"""Makes one load of a branch that only chooses how to mask it, so that a ring can serve it.

For example:

    if at_edge: x = load(p, inside)
    else: x = load(p)                   ->    x = load(p, inside | ~at_edge)
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import effects_of
from tegula.passes.common_subexpressions import eliminate_common_subexpressions
from tegula.passes.rewriting import rewrite


def merge_branch_loads(kernel: Kernel) -> None:
    loops = [op for op in kernel.body.walk() if op.name == "for" and any(map(_only_loads, op.regions[0].ops))]
    for loop in loops:
        rewrite(loop.regions[0], _hoist_addresses)
    if loops:
        eliminate_common_subexpressions(kernel)  # so that both arms' pointers are seen to be the same
    for loop in loops:
        rewrite(loop.regions[0], _merge)


def _only_loads(branch: Op) -> bool:
    """Whether each arm gives the tiles that it loads, and does nothing else but arithmetic."""

    def only_loads(arm: Region) -> bool:
        others = [op for op in arm.ops if op.results and op.results[0] not in arm.results]
        loaded = set(arm.results)
        is_plain = not any(op.regions or effects_of(op) or not loaded.isdisjoint(op.operands) for op in others)
        loads = [op for op in arm.ops if op not in others]
        are_loads = all(op.name == "load" and not op["volatile"] and loaded.isdisjoint(op.operands) for op in loads)
        return is_plain and are_loads and [op.result for op in loads] == arm.results

    return branch.name == "if" and any(tile.shape for tile in branch.results) and all(map(only_loads, branch.regions))


def _hoist_addresses(builder: Builder, branch: Op) -> None:
    if not _only_loads(branch):
        return
    for arm in branch.regions:
        builder.region.ops += [op for op in arm.ops if op.name != "load"]
        arm.ops = [op for op in arm.ops if op.name == "load"]


def _merge(builder: Builder, branch: Op) -> list[Value] | None:
    if not _only_loads(branch):
        return None
    pairs = list(zip(*(arm.ops for arm in branch.regions), strict=True))
    for first, second in pairs:
        if first.operands[0] is not second.operands[0] or first.attributes != second.attributes:
            return None
    merged = []
    for first, second in pairs:
        builder.location = first.location
        taken = builder.broadcast(branch.operands[0], first.result.shape)
        mask, other = (_either(builder, taken, first.operands[at], second.operands[at]) for at in (1, 2))
        merged.append(builder.load(first.operands[0], mask, other, **first.attributes))
    return merged


def _either(builder: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    return chosen if chosen is other else builder.select(condition, chosen, other)
