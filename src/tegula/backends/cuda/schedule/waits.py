"""Puts in the waits for products, and the releases of stages, as late and as early as their readers allow.

The sum of a product in flight is its token. `mma_wait` takes the tokens that an op needs, and since products finish in
order, the number that may stay pending follows from the order in which they were issued.
"""

from tegula.backends.cuda.mma.instructions import may_follow
from tegula.backends.cuda.schedule.dependences import readers
from tegula.ir.nodes import Op, Region, Value, users_of


def with_mma_waits(ops: list[Op], region: Region) -> list[Op]:
    """The ops, of that region, with an `mma_wait` before each that needs a product's sum, and one at the end.

    It changes no op, so that an order can be judged first. `leave_in_flight` then makes it hold.
    """
    users = users_of(region)
    ordered: list[Op] = []
    flying: list[Op] = []
    added_to: set[Op] = set()  # products whose registers a later one has taken over

    def wait_for(count: int) -> None:
        sums = [product.result for product in flying[:count] if product not in added_to]
        ordered.append(Op("mma_wait", sums, [], {"pending": len(flying) - count}, [], flying[0].location))
        del flying[:count]

    for op in ops:
        reads = set(op.reads())
        previous = op.operands[2].made_by("mma") if op.name == "mma" else None
        if previous in flying and may_follow(previous, op) and users[previous.result] == [op]:
            added_to.add(previous)
            reads.discard(previous.result)
        if needed := [at for at, product in enumerate(flying) if product.result in reads]:
            wait_for(needed[-1] + 1)
        ordered.append(op)
        if op.name == "mma":
            flying.append(op)
    if flying:
        wait_for(len(flying))
    return ordered


def leave_in_flight(ops: list[Op], region: Region) -> None:
    """Takes an order from `with_mma_waits`, and makes the ops and the region's results use the finished sums."""
    finished: dict[Value, Value] = {}
    for op in ops:
        if op.name == "mma":
            op.attributes["in_flight"] = True
        Region([], [op]).substitute(finished)
        if op.name == "mma_wait":
            op.results = [Value(value.type, value.name, op) for value in op.operands]
            finished.update(zip(op.operands, op.results, strict=True))
    region.results = [finished.get(value, value) for value in region.results]


def hold_waits_back(body: Region) -> None:
    """Keeps each wait behind the exponentials that are meant to run beside its product. ptxas would hoist it."""
    ops: list[Op] = []
    has_math = False  # since the last product or wait
    for op in body.ops:
        if op.name == "mma_wait" and has_math:
            ops.append(Op("keep_order", [], [], {}, [], op.location))
        if op.name in ("mma", "mma_wait"):
            has_math = False
        elif op.name == "math" and len(op.result.shape) > 1:
            has_math = True
        ops.append(op)
    body.ops = ops


def release_after_readers(wait: Op, region: Region) -> None:
    ops = region.ops
    reading = readers(wait.results, ops)
    # After a product of a fetched tile, the release needs no fence.
    fetched = [op.result for op in reading if op.name == "fetch"]
    reading += [op for op in readers(fetched, ops) if op.name == "mma"]
    last = max(_finished_at(op, ops) for op in (wait, *reading))
    ops.insert(last + 1, Op("release", wait.operands[:1], [], {}, [], wait.location))


def _finished_at(op: Op, ops: list[Op]) -> int:
    """The position of the op, or of the `mma_wait` that shows it to be done."""
    start = ops.index(op)
    if op.name == "for":
        waits = [
            at for at, other in enumerate(ops) if other.name == "mma_wait" and set(other.operands) & set(op.results)
        ]
        return max([start, *waits])
    later = 0  # products
    for at in range(start + 1, len(ops) if op.attributes.get("in_flight") else 0):
        if ops[at].name == "mma_wait" and ops[at]["pending"] <= later:
            return at
        later += ops[at].name == "mma"
    return start
