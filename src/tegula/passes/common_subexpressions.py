"""Common subexpression elimination: of the ops that compute the same thing, only the first stays.

An op can stand in for those after it in its region, and in the regions nested there. So `pid * 64` in front of a loop
serves inside it, but one in a branch does not serve after the branch.
"""

from collections.abc import Hashable

from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.passes.rewriting import is_pure


def eliminate_common_subexpressions(kernel: Kernel) -> None:
    replacements: dict[Value, Value] = {}

    def visit(region: Region, seen: dict[Hashable, Op]) -> None:
        kept = []
        for op in region.ops:
            op.operands = [replacements.get(value, value) for value in op.operands]
            for inner in op.regions:
                # A combining function stays closed, so that a back end can lift it out whole.
                visit(inner, {} if op.name in ("reduce", "scan") else dict(seen))
            if is_pure(op):
                key = (op.name, *op.operands, repr(op.attributes), *(value.type for value in op.results))
                if (first := seen.setdefault(key, op)) is not op:
                    replacements.update(zip(op.results, first.results, strict=True))
                    continue
            kept.append(op)
        region.ops = kept
        region.results = [replacements.get(value, value) for value in region.results]

    visit(kernel.body, {})
