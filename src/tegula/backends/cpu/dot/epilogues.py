"""Finds what a dot can do to its sums while they are still in registers: a little arithmetic, and one store.

    for k in range(...):
        total = tl.dot(a, b, total)
    bias = tl.load(...)                                     moves ahead of the loop
    tl.store(c, tl.maximum(total + bias[None, :], 0))       the epilogue, for the loop's last trip

Otherwise the sums pass through scratch memory, and the multipliers stand idle while the result is written.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.cpu.loops.schedule import NestStep, Scheduler, feeding, is_view
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import effects_of
from tegula.passes.analysis.forms import source_axes

_CHEAP = ("cast", "add", "sub", "mul", "min", "max", "compare", "select")
_MOST_OPS = 8  # since each is written out for every register of sums


class Input(NamedTuple):
    """Another operand of the arithmetic. It is one number, or a stored line of them."""

    source: Value
    axis: int | None  # along which it varies: -2 or -1


@dataclass(eq=False)
class Epilogue:
    dot: Op
    loops: list[Op]  # around the dot, through which its sums come
    sums: Value
    ops: list[Op]  # in order, with the store last
    inputs: dict[Value, Input]
    steps: list[NestStep]  # the nests that do the same, for a tile that the dot could not store

    @property
    def store(self) -> Op:
        return self.ops[-1]


def with_epilogues(scheduler: Scheduler, region: Region) -> tuple[list[NestStep], list[Epilogue]]:
    """The region's steps, in an order in which each epilogue directly follows its dot or loop."""
    steps = scheduler.steps(region)
    epilogues = []
    for step in list(steps):
        for sums in step.ops[0].results:
            if epilogue := _epilogue(scheduler, region, steps, sums):
                start = steps.index(step)
                stop = steps.index(epilogue.steps[-1]) + 1
                others = [each for each in steps[start + 1 : stop] if each not in epilogue.steps]
                steps[start:stop] = [*others, step, *epilogue.steps]
                epilogues.append(epilogue)
                break
    return steps, epilogues


def _makers(scheduler: Scheduler, value: Value) -> list[Op]:
    """If the value is a dot's result that only loops hand on: that dot, and then those loops. Otherwise it is empty."""
    op = value.made_by("dot", "for")
    if not op or op.name == "dot":
        return [op] if op else []
    (body,) = op.regions
    inner = body.results[op.results.index(value)]
    makers = _makers(scheduler, inner) if inner.op in body.ops and scheduler.users[inner] == [body] else []
    return [*makers, op] if makers else []


def _epilogue(scheduler: Scheduler, region: Region, steps: list[NestStep], sums: Value) -> Epilogue | None:
    makers = _makers(scheduler, sums)
    ops = _arithmetic(scheduler, region, sums) if makers and len(sums.shape) == 2 else []
    if not ops:
        return None
    own = [step for step in steps if not set(step.ops).isdisjoint(ops)]
    if any(op not in ops for step in own for op in step.ops):  # which would be skipped along with them
        return None
    first = next(number for number, step in enumerate(steps) if sums.op in step.ops)
    others = [step for step in steps[first + 1 : steps.index(own[-1])] if step not in own]
    if not all(_may_follow(scheduler, ops[-1], step) for step in (steps[first], *others)):
        return None
    # A loop's other results do not exist yet when its last dot runs.
    if any(value.op is sums.op and value is not sums for step in (*others, *own) for value in step.reads):
        return None
    if any(op.name in ("dot", "for") for step in others for op in step.ops):  # which may have an epilogue too
        return None
    made = {sums, *(value for op in ops for value in op.results)}
    operands = [value for op in ops[:-1] for value in op.operands if value not in made]
    inputs = {value: found for value in operands if (found := _input(scheduler, value))}
    return Epilogue(makers[0], makers[1:], sums, ops, inputs, own) if inputs.keys() == set(operands) else None


def _arithmetic(scheduler: Scheduler, region: Region, sums: Value) -> list[Op]:
    """All the ops that the sums reach, if those are cheap and end in one store. Otherwise it is empty."""
    ops: list[Op] = []
    made = [sums]
    for value in made:
        for user in scheduler.users.get(value, ()):
            if not isinstance(user, Op) or user not in region.ops or len(ops) > _MOST_OPS:
                return []
            if user not in ops:
                ops.append(user)
                made += user.results
    ops.sort(key=region.ops.index)
    if not ops or ops[-1].name != "store" or any(value in made for value in ops[-1].operands[:2]):
        return []

    def keeps_places(op: Op) -> bool:
        return op.name in _CHEAP or (op.name == "reshape" and is_view(op) and op.result.shape[-2:] == sums.shape)

    return ops if all(map(keeps_places, ops[:-1])) else []


def _may_follow(scheduler: Scheduler, store: Op, step: NestStep) -> bool:
    """Whether the step only reads, and reads nothing that the store writes."""
    if any(effects_of(op) - {"read"} for op in step.ops):
        return False
    ops = [inner for op in step.ops for inner in op.walk()]
    # The loads that a dot does itself are in no step.
    factors = [factor for op in step.ops if op.name == "dot" for factor in op.operands[:2]]
    ops += [op for factor in factors for op in feeding(factor) if op.results[0] in scheduler.leaves]
    reads = [op for op in ops if not op.regions and effects_of(op)]
    return not any(scheduler.aliasing.may_alias(store.operands[0], op.operands[0]) for op in reads)


def _input(scheduler: Scheduler, value: Value) -> Input | None:
    axes = list(range(-len(value.shape), 0))
    while value.shape and (view := value.made_by("broadcast", "reshape", "transpose")) and is_view(view):
        axes = [axes[axis] if axis >= 0 else 0 for axis in source_axes(view) or ()]
        value = view.operands[0]
    if value.constant is not None or not value.shape:
        return Input(value, None)
    varying = [axis for axis, side in zip(axes, value.shape, strict=True) if side > 1]
    if value in scheduler.leaves or len(varying) > 1:
        return None
    return Input(value, varying[0] if varying else None)
