"""Keeps the tensor cores busy while a loop's threads do something else.

Where the products only add to what the loop carries, they stay in flight into the next trip. Otherwise each is issued
as early as the registers allow, and waited for only where its sum is read. rotation.py goes further.
"""

from tegula.backends.cuda.layout.views import beneath
from tegula.backends.cuda.mma.instructions import may_follow
from tegula.backends.cuda.schedule.dependences import behind, downstream, operands_of
from tegula.backends.cuda.schedule.ordering import orders_memory
from tegula.backends.cuda.schedule.registers import Liveness
from tegula.backends.cuda.schedule.waits import leave_in_flight, with_mma_waits
from tegula.ir.builder import Builder
from tegula.ir.nodes import Op, Region, Value, users_of
from tegula.passes.analysis.aliasing import is_access, writes


def asynchronous_products(body: Region) -> list[Op]:
    """The loop's products, if every trip runs all of them and none has to be waited for at once."""
    products = [op for op in body.walk() if op.name == "mma"]
    are_free = all(op["instruction"] == "wgmma" and not op["narrow_depth"] and op in body.ops for op in products)
    return products if are_free else []


def leading_products(body: Region, products: list[Op]) -> list[Op]:
    """Those that need no other product of the same trip."""
    following = downstream([product.result for product in products], body.ops)
    return [product for product in products if product not in following]


def only_accumulates(body: Region) -> bool:
    """Whether nothing in the loop looks at its products' sums, and nothing but a ring changes what they read."""
    products = asynchronous_products(body)
    users = users_of(body)
    made_here = {value for op in body.walk() for value in op.results}
    carried = dict(zip(body.results, body.arguments[1:], strict=True))

    def lasts(factor: Value) -> bool:
        tile = beneath(factor)[0]
        return bool(tile.made_by("wait") or (tile.made_by("stage") and tile not in made_here))

    for product in products:
        if not all(map(lasts, product.operands[:2])):
            return False
        if any(len(users.get(value, [])) != 1 for value in (product.operands[2], product.result)):
            return False
    for first in (op for op in products if op.operands[2].op not in products):
        last = first
        (user,) = users[last.result]
        while isinstance(user, Op):
            if user not in products or not may_follow(first, user):
                return False
            last = user
            (user,) = users[last.result]
        if carried.get(last.result) is not first.operands[2]:
            return False
    return bool(products)


def keep_in_flight(builder: Builder, loop: Op, rings: list[Value]) -> None:
    """For a loop that only accumulates. Emits what follows it. A producer's rings are released one trip late."""
    body = loop.regions[0]
    products = asynchronous_products(body)
    for product in products:
        product.attributes["in_flight"] = True
    with builder.inside(body):
        builder.emit("mma_wait", pending=len(products))  # those of this trip
        _release_if(builder, builder.compare("gt", body.arguments[0], 0), rings)
    places = [at for at, value in enumerate(body.results) if value.op in products]
    finished = [loop.results[at] for at in places]
    for at in places:
        loop.results[at] = Value(loop.results[at].type, loop.results[at].name, loop)
    sums = [loop.results[at] for at in places]
    builder.region.ops.append(Op("mma_wait", sums, finished, {"pending": 0}, [], loop.location))
    _release_if(builder, builder.compare("gt", loop.operands[1], 0), rings)


def _release_if(builder: Builder, condition: Value, rings: list[Value]) -> None:
    with builder.inside(Region()) as release:
        for ring in rings:
            builder.emit("release", [ring])
    builder.branch(condition, release)


def overlap_within_trip(body: Region, liveness: Liveness, budget: int) -> bool:
    """Gives whether an order was found whose tiles fit in that many registers."""
    products = asynchronous_products(body)
    if not products:
        return False
    leading = leading_products(body, products)
    inputs = behind(operands_of(leading), body.ops)
    start = body.ops.index(leading[0])
    # A load that the products do not need, such as the next trip's scale, can be addressed while they run.
    loads = [op.result for op in body.ops[:start] if op.name == "load"]
    aside = [op for op in behind(loads, body.ops) if op not in inputs]
    aside += downstream([value for op in aside for value in op.results], body.ops[:start])
    early = [op for op in body.ops[:start] if op not in aside]
    early += [op for op in body.ops[start:] if op in leading or op in inputs]
    issued_together = [*early, *(op for op in body.ops if op not in early)]
    moves_accesses = any(is_access(op) for op in body.ops if op in aside or op in inputs)
    may_move = not (moves_accesses and any(writes(op) or orders_memory(op) for op in body.walk()))
    # The filling of a ring may share an address's arithmetic, and has to keep its place.
    may_move &= all(op.results or op.name == "keep_packed" for op in aside)
    orders = [issued_together, body.ops] if may_move else [body.ops]
    for order in orders:
        ops = with_mma_waits(order, body)
        if liveness.peak(Region(body.arguments, ops, body.results)) <= budget:
            leave_in_flight(ops, body)
            body.ops = ops
            return True
    return False
