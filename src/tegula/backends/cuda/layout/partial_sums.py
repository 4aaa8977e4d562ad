"""Leaves a reduction that a loop only accumulates with the threads, and finishes it once, after the loop.

    for each trip:                        for each trip:
        total += sum(tile)        ->          partial += the sum of this thread's own elements
                                          total += sum(partial)

The partial results are a tile with one element along the axis for each thread, so they take no more registers.
"""

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.reductions import neutral_of, sole_operation
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.types import F32, F64, Type


def defer_reductions(kernel: Kernel, layouts: Layouts) -> None:
    users = users_of(kernel.body)
    for region in list(kernel.body.regions()):
        ops = region.ops
        region.ops = []
        for op in ops:
            finishing = []
            for at in range(len(op.results) if op.name == "for" else 0):
                reduction = _only_accumulated(op.regions[0], at, users)
                if reduction and any(factor.stride for factor in layouts[reduction].axes[reduction["axis"]]):
                    finishing += _defer(Builder(region, reduction.location), op, at, reduction, layouts)
            region.ops += [op, *finishing]


def _only_accumulated(body: Region, at: int, users: dict[Value, list[Op | Region]]) -> Op | None:
    """The reduction that each trip combines a carried value with, in its own way, if nothing else reads either."""
    carried = body.arguments[1 + at]
    update = body.results[at].op
    # The address analysis has followed integers through the loop already.
    if carried.element not in (F32, F64) or not update or users.get(carried) != [update] or len(update.operands) != 2:
        return None
    (step,) = (value for value in update.operands if value is not carried)
    reduction = step.made_by("reduce")
    if not reduction or not (operation := sole_operation(reduction)):
        return None
    is_alike = (operation.name, operation.attributes) == (update.name, update.attributes)
    is_private = is_alike and users[step] == [update] and users[update.result] == [body]
    return reduction if is_private and reduction in body.ops else None


def _defer(before: Builder, loop: Op, at: int, reduction: Op, layouts: Layouts) -> list[Op]:
    """Makes the loop carry partial results, and returns the ops that make its old result from them."""
    body = loop.regions[0]
    update = body.results[at].op
    assert update
    axis = reduction["axis"]
    layout = layouts[reduction]
    spread = layout.with_axis(axis, [factor for factor in layout.axes[axis] if factor.stride])
    shape = reduction.operands[0].shape
    partials = Type(update.result.element, (*shape[:axis], spread.extents[axis], *shape[axis + 1 :]))

    initial = loop.operands[3 + at]
    total = loop.results[at]
    loop.operands[3 + at] = before.constant(neutral_of(update), total.scalar, partials.shape)
    loop.results[at] = Value(partials, "partial", loop)
    reduction.name = "reduce_in_threads"
    for value in (body.arguments[1 + at], reduction.result, update.result, loop.results[at]):
        value.type = partials
        layouts[value] = spread

    after = Builder(Region(), reduction.location)
    after.reduce([loop.results[at]], axis, reduction.regions[0].copy({}))
    (rest,) = after.region.ops
    layouts[rest] = spread
    if total.shape:
        layouts[rest.result] = spread.with_axis(axis)
    return [rest, Op(update.name, [initial, rest.result], [total], dict(update.attributes), [], update.location)]
