"""Makes every `for` count 0, 1, 2, and expresses in that trip number whatever advances by a fixed step.

    for k in range(0, K, 32):             for trip in range(cdiv(K, 32)):
        a = load(pointers)          ->        a = load(pointers + trip * 32)
        pointers += 32

Addresses then depend on coordinates and scalars alone, and any iteration's can be computed at any time.
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.types import I32, I64, U32, U64, Pointer
from tegula.passes.rewriting import defined_in, rewrite


def close_forms(kernel: Kernel) -> None:
    rewrite(kernel.body, _close)


def _close(builder: Builder, loop: Op) -> list[Value] | None:
    if loop.name != "for":
        return None
    body = loop.regions[0]
    start, stop, step = loop.operands[:3]
    counter = body.arguments[0]
    varying = defined_in(loop)
    prologue = Builder(Region(), loop.location)
    trip = counter
    trips = stop
    inside = {}
    if (start.constant, step.constant) != (0, 1):
        count = _trip_count(builder, start, stop, step)
        trip = Value(count.type, "trip")
        trips = builder.value("trips", [count, start, stop, step], count.type)
        advance = prologue.binary("mul", prologue.cast(trip, start.scalar), step)
        inside[counter] = prologue.binary("add", start, advance)
    loop.operands[:3] = [builder.like(0, trip), trips, builder.like(1, trip)]
    advancing = {}
    carrying = zip(loop.operands[3:], body.arguments[1:], body.results, loop.results, strict=True)
    for initial, carried, advanced, result in carrying:
        if (steps := _steps(carried, advanced, varying)) is not None:
            inside[carried] = _after(prologue, initial, steps, trip)
            advancing[result] = (initial, steps)
    for old, new in inside.items():
        new.name = new.name or old.name
    body.substitute(inside)
    body.arguments[0] = trip
    body.ops[:0] = prologue.region.ops
    builder.region.ops.append(loop)
    done = builder.binary("max", trips, 0)
    return [_after(builder, *advancing[result], done) if result in advancing else result for result in loop.results]


def _trip_count(builder: Builder, start: Value, stop: Value, step: Value) -> Value:
    # The distance always fits the unsigned type, so a loop that ends near its type's limit still ends.
    unsigned = U64 if start.element.bits == 64 else U32
    distance = builder.cast(builder.binary("sub", builder.binary("sub", stop, start), 1), unsigned)
    later = builder.binary("div", distance, builder.cast(step, unsigned))
    later = builder.cast(later, U32 if _may_pass_int32(start, step) else start.scalar)
    runs = builder.binary("and", builder.compare("lt", start, stop), builder.compare("gt", step, 0))
    return builder.select(runs, builder.binary("add", later, 1), builder.like(0, later))


def _may_pass_int32(start: Value, step: Value) -> bool:
    """Whether an int32 loop could make 2^31 trips, which takes a negative start and a step under 3."""
    starts_from_zero = start.made_by("program_id") or (start.constant is not None and start.constant >= 0)
    return start.element == I32 and not starts_from_zero and (step.constant or 1) < 3


def _steps(carried: Value, advanced: Value, varying: set[Value]) -> list[tuple[str, Value]] | None:
    """The ops that lead from one iteration's value to the next's, if they all add something fixed."""
    steps = []
    while advanced is not carried:
        op = advanced.made_by("add", "sub", "offset")
        if not op or carried.element.is_float or carried.element.bits < 32:
            return None
        advanced, step = op.operands
        if op.name == "add" and step in varying:
            advanced, step = step, advanced
        if step in varying:
            return None
        steps.append((op.name, step))
    return steps


def _after(builder: Builder, value: Value, steps: list[tuple[str, Value]], trips: Value) -> Value:
    element = I64 if isinstance(value.element, Pointer) else value.scalar
    for name, step in steps:
        times = builder.broadcast(builder.cast(trips, element), value.shape)
        value = builder.value(name, [value, builder.binary("mul", times, builder.cast(step, element))], value.type)
    return value
