"""Rotates a loop whose first products feed its last ones through other work, as a softmax between two dots does.

    s = q k(t); p = softmax(s); o += p v(t)

has the tensor cores and the other units wait for each other. So the last products are put off to the next trip:

    s = q k(0); p = softmax(s)
    for t in range(1, n): take a turn; s = q k(t); o += p v(t - 1); pass the turn; p = softmax(s)
    o += p v(n - 1)

The groups of 4 warps take turns at issuing, so one group's softmax runs beside another's products. Measured alone,
the overlap loses and the turns gain little. No arithmetic changes.
"""

from dataclasses import dataclass

from tegula.backends.cuda.layout.views import beneath
from tegula.backends.cuda.schedule.dependences import behind, carry, downstream, operands_of, readers, viewed_tile
from tegula.backends.cuda.schedule.groups import Group
from tegula.backends.cuda.schedule.ordering import orders_memory
from tegula.backends.cuda.schedule.overlap import asynchronous_products, leading_products
from tegula.backends.cuda.schedule.registers import Liveness
from tegula.backends.cuda.schedule.waits import leave_in_flight, with_mma_waits
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.passes.analysis.aliasing import writes
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import defined_in


class NotRotated(Exception):
    """Says why."""


@dataclass
class Rotation:
    leading: list[Op]  # products
    trailing: list[Op]
    trailing_loads: list[Op]  # that only they read, which then get a ring of their own


def is_chained(body: Region) -> bool:
    products = [op for op in body.ops if op.name == "mma"]
    return any(op.name == "mma" for op in behind([each.operands[0] for each in products], body.ops))


def registers_when_overlapped(body: Region, liveness: Liveness) -> int:
    """For the tiles of a loop with chained products. What the last ones read and make is live beside the first ones."""
    products = [op for op in body.ops if op.name == "mma"]
    leading = leading_products(body, products)
    trailing = [op for op in products if op not in leading]
    tiles = [op.operands[0] for op in trailing]
    if any(op.operands[2].constant is not None for op in trailing):
        tiles += [op.result for op in leading]
    return liveness.peak(body) + sum(map(liveness.registers_of, tiles))


def plan_rotation(loop: Op, group: Group, kernel: Kernel, liveness: Liveness, budget: int) -> Rotation:
    """For a loop in which a producer fills the group's ring."""
    body = loop.regions[0]
    warps = kernel.options.num_warps
    products = asynchronous_products(body)
    if warps < 8:
        raise NotRotated("one group of 4 warps has nobody to take turns with")
    if not products or any(op["warps"] != (warps, 1) or op["interleaved"] for op in products):
        raise NotRotated("the groups do not each have their own rows of every wgmma")
    if any(writes(op) or orders_memory(op) for op in body.walk()):
        raise NotRotated("the loop writes or orders memory")
    if any(op.name == "stage" and op.operands[0].op not in group.loads for op in body.walk()):
        raise NotRotated("the groups meet in each trip, to put a factor in shared memory")
    leading = leading_products(body, products)
    if _may_change_threads(loop, products, leading, kernel):
        raise NotRotated("a tile would have to change threads during a turn")
    trailing = [op for op in products if op not in leading]
    deferred = _deferred(body, trailing)
    late = _late(body, deferred)
    factors = behind([*operands_of(leading), *(factor for op in trailing for factor in op.operands[:2])], body.ops)
    is_chain = any(op.name == "mma" for op in downstream([op.result for op in trailing], deferred))
    if is_chain or any(op in factors or op.regions for op in late) or any(op.regions for op in deferred):
        raise NotRotated("a trip does more with the sums of its last products than scale and add them")
    own = _own_loads(body, trailing, group)
    if any(op.operands[0].element.size != 2 for op in trailing):
        raise NotRotated("only factors of 16 bits can wait in registers")
    if registers_when_overlapped(body, liveness) > budget:
        raise NotRotated("there are no registers to spare")
    return Rotation(leading, trailing, own)


def _own_loads(body: Region, trailing: list[Op], group: Group) -> list[Op]:
    """The trailing products' loads, unless something else reads one. Then their whole stage stays for another trip."""
    stages = [stage for factor in operands_of(trailing) if (stage := beneath(factor)[0].made_by("stage")) in body.ops]
    if any(stage["axis"] != -1 for stage in stages):
        raise NotRotated("a factor of its last products has to be turned in shared memory")
    loads = [load for load in group.loads if any(stage.operands[0] is load.result for stage in stages)]
    uses = readers([load.result for load in loads], body.ops)
    if set(uses) <= set(stages) and set(readers([use.result for use in uses], body.ops)) <= set(trailing):
        return loads
    if group.stages < 3:
        raise NotRotated("its first and last products share a tile, which takes three stages")
    return []


def _wait_again(body: Region, trailing: list[Op]) -> list[Op]:
    """Gives the trailing products their own view of each stage that they share. Gives the waits for those stages."""
    shared = []
    for wait in [op for op in body.ops if op.name == "wait"]:
        reading = set(readers(wait.results, body.ops))
        if reading.isdisjoint(trailing) or reading <= set(trailing):
            continue
        views = [op for op in behind(operands_of(trailing), body.ops) if op.name in REARRANGING]
        copies: dict[Value, Value] = {}
        again = [op.copy(copies) for op in (wait, *(view for view in views if viewed_tile(view.result).op is wait))]
        again[0].attributes["again"] = True
        Region([], trailing).substitute(copies)
        at = body.ops.index(trailing[0])
        body.ops[at:at] = again
        shared.append(wait)
    return shared


def _is_uniform(tile: Value) -> bool:
    while source := tile.made_by("cast", *REARRANGING):
        tile = source.operands[0]
    return not tile.shape or tile.constant is not None


def _may_change_threads(loop: Op, products: list[Op], leading: list[Op], kernel: Kernel) -> bool:
    """Whether what they read from registers may lie in another layout. A barrier within a turn is never passed."""
    initial = dict(zip(loop.regions[0].arguments[1:], loop.operands[3:], strict=True))
    # The first trip's turn comes before the loop, so there the leading products read the initial values themselves.
    starts = [op.operands[2] for op in products]
    starts += [initial[op.operands[2]] for op in leading if op.operands[2] in initial]
    starts = [start for start in starts if not _is_uniform(start)]
    factors = [op.operands[0] for op in products if not beneath(op.operands[0])[0].made_by("stage")]
    tiles = [*starts, *(factor for factor in factors if not _is_uniform(factor))]
    if any(tile.made_by(*REARRANGING) for tile in tiles) or not all(start.element.is_float for start in starts):
        return True
    inside = defined_in(loop)
    given = {tile.type for tile in tiles if tile not in inside}
    # A tile from before the loop may be another product's sum, which keeps that product's layout.
    others = (op for op in kernel.body.walk() if op.name == "mma" and op.result.type in given)
    warps = products[0]["warps"]
    return any(op["instruction"] != "wgmma" or op["warps"] != warps or op["interleaved"] for op in others)


def _deferred(body: Region, trailing: list[Op]) -> list[Op]:
    """The trailing products, the waits for their tiles, and all that the trip does with those tiles and the sums."""
    waits = [op for op in body.ops if op.name == "wait" and set(readers(op.results, body.ops)) <= set(trailing)]
    following = downstream([value for op in (*waits, *trailing) for value in op.results], body.ops)
    deferred: set[Op | Region] = {*waits, *trailing, *following}
    # The loop should carry a row's scale, and not its broadcast.
    users = users_of(body)
    for op in reversed(body.ops):
        if op.name in REARRANGING and deferred.issuperset(users.get(op.result, [body])):
            deferred.add(op)
    return [op for op in body.ops if op in deferred]


def _late(body: Region, deferred: list[Op]) -> list[Op]:
    """The other ops that need what the deferred ones of the trip before have made."""
    made = {value for op in deferred for value in op.results}
    sums = [argument for argument, value in zip(body.arguments[1:], body.results, strict=True) if value in made]
    return [op for op in downstream(sums, body.ops) if op not in deferred]


def rotate(builder: Builder, loop: Op, rotation: Rotation) -> list[Op]:
    """Emits a branch in place of the loop, whose loads have become waits. Gives those whose stages are read again."""
    body = loop.regions[0]
    shared = _wait_again(body, rotation.trailing)
    zero, trips, one, *initial = loop.operands
    results = loop.results

    # Sort the trip's ops by when they will run.
    deferred = _deferred(body, rotation.trailing)
    finishing = [op for op in downstream([op.result for op in rotation.trailing], deferred) if op.name != "mma"]
    issuing = [op for op in deferred if op not in finishing]
    # Packing a factor overwrites the one that a product in flight still reads, so that is late too.
    users = users_of(body)
    packing = [op.operands[0].op for op in rotation.trailing if users[op.operands[0]] == [op]]
    late = _late(body, deferred)
    late = [op for op in body.ops if (op in late or op in packing) and op not in deferred]
    inputs = behind(operands_of(rotation.leading), body.ops)
    rest = [op for op in body.ops if op not in (*inputs, *rotation.leading, *deferred, *late)]
    take = Builder(Region(), loop.location).emit("take_turn")
    give = Builder(Region(), loop.location).emit("pass_turn")

    # In place of its sums, a trip now yields what its deferred ops read.
    sums = {at: value for at, value in enumerate(body.results) if value.op in deferred}
    made = {*body.arguments, *(value for op in body.ops if op not in deferred for value in op.results)}
    handed = [value for value in dict.fromkeys(operands_of(deferred)) if value in made]
    body.results = [*(initial[at] if at in sums else value for at, value in enumerate(body.results)), *handed]

    # The first trip comes before the loop, with nothing to finish.
    runs = Region()
    copies = dict(zip(body.arguments, [zero, *initial], strict=True))
    runs.ops = [op.copy(copies) for op in (*inputs, take, *rotation.leading, give, *rest, *late)]
    runs.results = [copies.get(value, value) for value in body.results]
    shared += [op for op in runs.ops if any(op.operands == wait.operands and op.name == "wait" for wait in shared)]
    runs.ops = with_mma_waits(runs.ops, runs)
    leave_in_flight(runs.ops, runs)

    # The loop goes on from the second trip, and its deferred ops read what the trip before has handed on.
    loop.results = [Value(value.type, value.name, loop) for value in results]
    loop.operands = [one, trips, one, *runs.results[: len(initial)]]
    carried = {value: carry(loop, start) for value, start in zip(handed, runs.results[len(initial) :], strict=True)}
    Region([], deferred).substitute(carried)
    finished = {body.arguments[1 + at]: value for at, value in sums.items()}
    Region([], late).substitute(finished)
    body.results = [finished.get(value, value) for value in body.results]

    # The last trip's deferred ops follow it.
    copies = dict(zip(body.arguments[1:], loop.results, strict=True))
    runs.ops += [loop, *(op.copy(copies) for op in deferred)]
    runs.results = [copies[sums[at]] if at in sums else loop.results[at] for at in range(len(results))]

    # In the loop, both kinds of product are issued in one turn.
    factors = [op.operands[0] for op in rotation.trailing if op.operands[0] in carried.values()]
    packed = [Op("keep_packed", [factor], [], {}, [], loop.location) for factor in factors]
    overlapped = with_mma_waits([*packed, *inputs, take, *rotation.leading, *issuing, give, *rest], body)
    body.ops = [*overlapped, *finishing, *late]
    leave_in_flight(body.ops, body)
    is_entered = builder.compare("gt", trips, 0)
    builder.region.ops.append(Op("if", [is_entered], results, {}, [runs, Region([], [], initial)], loop.location))
    return shared
