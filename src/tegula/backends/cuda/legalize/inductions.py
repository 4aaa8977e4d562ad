"""Puts loops in the form in which the least has to be carried ahead.

A tile that moves by the same amount in every element is its first value plus a scalar, even if the amount is loaded:

    for t in range(n):                         for t in range(n):
        x = load(pointers)            ->           x = load(pointers + moved)
        pointers += load(jumps + t)                moved += load(jumps + t)

And a loop of one trip is no loop, so it needs no ring.
"""

from tegula.backends.cuda.schedule.dependences import carry
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.types import I32, I64, Pointer
from tegula.passes.rewriting import rewrite


def simplify_loops(kernel: Kernel) -> None:
    rewrite(kernel.body, _carry_scalars)
    # The ring of a persistent kernel runs on into the next program.
    if not kernel.options.persistent:
        rewrite(kernel.body, _inline_single_trip)


def _inline_single_trip(builder: Builder, loop: Op) -> list[Value] | None:
    if loop.name != "for" or [bound.constant for bound in loop.operands[:3]] != [0, 1, 1]:
        return None
    body = loop.regions[0]
    body.substitute(dict(zip(body.arguments, [loop.operands[0], *loop.operands[3:]], strict=True)))
    builder.region.ops += body.ops
    return body.results


def _uniform_step(carried: Value, advanced: Value) -> Value | None:
    """The scalar that a trip adds to every element of a tile of indices or pointers."""
    step = advanced.made_by("add", "offset")
    is_index = isinstance(carried.element, Pointer) or carried.element in (I32, I64)
    if not (step and carried.shape and is_index and carried in step.operands):
        return None
    amount = step.operands[1 - step.operands.index(carried)]
    while amount.shape and (view := amount.made_by("broadcast", "reshape")):
        amount = view.operands[0]
    return None if amount.shape or isinstance(amount.element, Pointer) else amount


def _moved(builder: Builder, tile: Value, distance: Value) -> Value:
    name = "offset" if isinstance(tile.element, Pointer) else "add"
    return builder.value(name, [tile, builder.broadcast(distance, tile.shape)], tile.type)


def _carry_scalars(builder: Builder, loop: Op) -> list[Value] | None:
    if loop.name not in ("for", "while") or not loop.results:
        return None
    body = loop.regions[-1]
    count = len(loop.results)
    results = list(loop.results)
    initials = loop.operands[-count:]
    steps = list(map(_uniform_step, body.arguments[-count:], body.results))
    arguments = [region.arguments[-count:] for region in loop.regions]
    distances = {}
    for at, step in enumerate(steps):
        if step is None:
            continue
        element = I64 if isinstance(initials[at].element, Pointer) else initials[at].scalar
        carry(loop, builder.constant(0, element))
        if loop.name == "while":
            body.arguments.append(Value(loop.results[-1].type))
        for region, carried in zip(loop.regions, arguments, strict=True):
            entry = Builder(Region(), loop.location)
            region.substitute({carried[at]: _moved(entry, initials[at], region.arguments[-1])})
            region.ops[:0] = entry.region.ops
        end = Builder(body, loop.location)
        body.results.append(end.binary("add", body.arguments[-1], end.cast(step, element)))
        distances[at] = loop.results[-1]
    if not distances:
        return None
    builder.region.ops.append(loop)
    for at, distance in distances.items():
        results[at] = _moved(builder, initials[at], distance)
    return [*results, *loop.results[count:]]
