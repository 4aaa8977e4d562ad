"""Removes what cannot affect memory or output, including values that a loop carries only for their own sake.

It starts from the ops with effects, and marks all that they need. Once `closed_forms` has replaced the uses of
`pointers += 32`, only the next trip's sum reads that one, so nothing marks either.
"""

from collections.abc import Callable, Iterable

from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import effects_of
from tegula.passes.analysis.flow import merges

_CONTROL = {"for": 3, "while": 0, "if": 1}  # how many operands come before the carried ones


def remove_dead_code(kernel: Kernel) -> None:
    keep_only(kernel.body, lambda op: bool(effects_of(op) - {"read"}))


def keep_only(body: Region, wanted: Callable[[Op], bool], values: Iterable[Value] = ()) -> None:
    """Cuts a region down to the wanted ops, the given values, its results, and what all those need."""
    sources = merges(body)
    parents = {op: outer for outer in body.walk() for region in outer.regions for op in region.ops}
    live_ops: set[Op] = set()
    live: set[Value] = set()
    pending = [*body.results, *values]

    def keep(op: Op | None) -> None:
        while op and op not in live_ops:
            live_ops.add(op)
            if op.name in _CONTROL:
                pending.extend(op.operands[: _CONTROL[op.name]] or op.regions[0].results)
            else:
                pending.extend(op.operands)
                pending.extend(value for region in op.regions for value in region.results)
            op = parents.get(op)

    for op in body.walk():
        if op.name not in ("for", "if") and wanted(op):
            keep(op)
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending.extend(sources.get(value, ()))
            keep(value.op)
    for region in body.regions():
        region.ops = [op for op in region.ops if op in live_ops]
        for op in region.ops:
            if op.name in _CONTROL:
                _drop_unused_results(op, live)


def _drop_unused_results(op: Op, live: set[Value]) -> None:
    count = len(op.results)
    if not count:
        return
    # Each of these lists ends with one value for each result.
    if op.name == "if":
        holders = [op.results]
        sources = [arm.results for arm in op.regions]
    else:
        holders = [op.results, *(region.arguments for region in op.regions)]
        sources = [op.operands, op.regions[-1].results]
    used = [any(values[at] in live for values in holders) for at in range(-count, 0)]
    for values in holders + sources:
        values[-count:] = [value for value, stays in zip(values[-count:], used, strict=True) if stays]
