"""What is decided about reductions before they are emitted: their sums' width, their order, and their layouts."""

import math

from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.ir.builder import Builder, region_taking
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS
from tegula.ir.types import BF16, F16, F32, Number, Type
from tegula.passes.analysis.aliasing import is_access
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import rewrite

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")
_FARTHEST = 64  # ops between two reductions that are brought together


def sole_operation(op: Op) -> Op | None:
    """The one commutative op that a reduction or a scan combines with, if that is all its region does."""
    region = op.regions[0]
    if len(region.ops) != 1 or len(op.operands) != 1:
        return None
    (inner,) = region.ops
    is_whole = inner.results == region.results and set(inner.operands) == set(region.arguments)
    return inner if inner.name in _COMMUTATIVE and is_whole else None


def neutral_of(operation: Op) -> Number:
    """The value that changes nothing that it is combined with."""
    element = operation.result.scalar
    if element.is_float:
        unbeaten = math.inf if operation.attributes.get("propagate_nan") else math.nan
        return {"add": -0.0, "mul": 1.0, "min": unbeaten, "max": -unbeaten}[operation.name]
    low, high = element.limits
    return {"mul": 1, "min": high, "max": low, "and": element.wrap(-1)}.get(operation.name, 0)


def widen_sums(kernel: Kernel) -> None:
    """Sums 16-bit floats in float32 and rounds once, which is more exact and faster than rounding at each step."""
    rewrite(kernel.body, _widened)


def _widened(builder: Builder, op: Op) -> Value | None:
    inner = sole_operation(op) if op.name == "reduce" else None
    if not inner or inner.name != "add" or op.result.element not in (F16, BF16):
        return None
    with builder.inside(region_taking([Type(F32)] * 2)) as region:
        region.results = [builder.binary("add", *region.arguments)]
    (total,) = builder.reduce([builder.cast(op.operands[0], F32)], op["axis"], region)
    return builder.cast(total, op.result.scalar)


# Layouts


def apart(factors: tuple[Factor, ...]) -> list[Factor]:
    """The same factors, none of which spans both lanes and warps."""
    result = []
    for size, stride in factors:
        lanes = WARP // stride if 0 < stride < WARP < size * stride else 1
        result += [Factor(size // lanes, WARP), Factor(lanes, stride)] if lanes > 1 else [Factor(size, stride)]
    return result


def distances(factors: list[Factor]) -> list[int]:
    """The bits of a thread's number that the factors take, as far as their sizes are powers of two."""
    found = []
    for size, stride in factors:
        while stride and size % 2 == 0:
            size //= 2
            found.append(size * stride)
    return found


def crosses_warps(op: Op, layout: Layout) -> bool:
    return any(size * stride > WARP for size, stride in layout.axes[op["axis"]])


def halved(layout: Layout, distance: int) -> Layout | None:
    """The layout in which a thread keeps the first half of its registers, and one that far on keeps the second."""
    for axis, factors in enumerate(layout.axes):
        for at, (size, stride) in enumerate(factors):
            if not stride:
                split = (*factors[:at], Factor(2, distance), Factor(size // 2), *factors[at + 1 :])
                return None if size % 2 else layout.with_axis(axis, split)
    return None


def shared_out(layout: Layout, axis: int) -> Layout:
    """A layout for a reduction's result, in which the threads that reduced share its elements rather than copy them."""
    factors = apart(layout.axes[axis])
    lanes = [factor for factor in factors if factor.stride < WARP]
    warps = [factor for factor in factors if factor.stride >= WARP and factor.size.bit_count() == 1]
    layout = layout.with_axis(axis)
    for distance in distances(lanes) + distances(warps):
        layout = halved(layout, distance) or layout
    return layout


def is_spread_again(reduction: Op, users: dict[Value, list[Op | Region]]) -> bool:
    """Whether its results may be broadcast, which wants a copy in each of the threads that reduced."""
    pending = list(reduction.results)
    seen = set(pending)
    while pending:
        for user in users.get(pending.pop(), []):
            if isinstance(user, Region) or user.regions or user.name == "broadcast":
                return True
            if not is_access(user):
                pending += [value for value in user.results if value not in seen]
                seen.update(user.results)
    return False


# Order


def bring_together(kernel: Kernel, layouts: dict[Value | Op, Layout]) -> None:
    """Makes neighbours of independent reductions across warps, which then share a barrier."""
    for region in kernel.body.regions():
        crossing = {op for op in region.ops if op.name == "reduce" and crosses_warps(op, layouts[op])}
        for position in range(len(region.ops)):
            if region.ops[position] in crossing:
                _join_next(region, position, crossing)


def _join_next(region: Region, last: int, crossing: set[Op]) -> None:
    """Moves the reductions that end at `last` down to the next one, and what is computed from them past it."""
    first = last
    while first and region.ops[first - 1] in crossing:
        first -= 1
    group = region.ops[first : last + 1]
    waiting = {value for op in group for value in op.results}
    independents: list[Op] = []
    dependents: list[Op] = []
    for position, op in enumerate(region.ops[last + 1 : last + _FARTHEST], last + 1):
        depends = not waiting.isdisjoint(op.operands)
        if op in crossing and not depends:
            region.ops[first : position + 1] = [*independents, *group, op, *dependents]
            return
        if not (OPS[op.name].elementwise or op.name in ("constant", "arange", *REARRANGING)):
            return
        if depends:
            waiting.update(op.results)
            dependents.append(op)
        else:
            independents.append(op)
