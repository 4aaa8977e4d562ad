"""Shares the trips of a loop that only sums among the blocks of a cluster: split-K with no workspace.

    for t in range(n):                    for t in range(rank, n, blocks):
        total += dot(a(t), b(t))   ->         total += dot(a(t), b(t))
    store(f(total))                       store(f(reduce_scatter(total)))       this block's rows

The partial sums are added in the order of the blocks, so a result has the same bits in every run.
"""

import itertools
import math
from dataclasses import replace

from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.partition.clusters import MOST_BLOCKS, Splitter, Unsplittable, check_parts, cluster_size
from tegula.backends.cuda.partition.dimensions import Dimension, Ties
from tegula.backends.cuda.schedule.dependences import LOOPS
from tegula.backends.cuda.targets import Target
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import effects_of
from tegula.ir.types import F32, F64, I32
from tegula.passes.rewriting import rewrite


def split_trips(kernel: Kernel, target: Target, notes: Notes) -> None:
    """For a loop with the hint `split_ctas`. A sum too small to divide among `num_ctas` blocks takes fewer."""
    most = min(kernel.options.num_ctas, MOST_BLOCKS)
    loop = _hinted_loop(kernel)
    if most == 1 or not loop or not target.has_clusters or cluster_size(kernel.body) > 1:
        return
    counts = [most >> halvings for halvings in range(most.bit_length() - 1)]
    reasons = []
    for blocks, axis in itertools.product(counts, (-2, -1)):
        trial = kernel.copy()
        try:
            _split(trial, axis, blocks, target)
        except Unsplittable as reason:
            reasons.append(reason)
            continue
        notes.add(loop, f"cluster: {blocks} blocks share the trips, and then the {'rows' if axis == -2 else 'columns'}")
        if blocks < most:
            notes.add(loop, f"cluster: not {most} blocks, because {reasons[0]}")
        kernel.body = trial.body
        # The blocks meet at a barrier, which a producer passes only by ending.
        kernel.options = replace(kernel.options, persistent=False)
        return
    notes.add(loop, f"cluster: the blocks do not share the trips, because {reasons[0]}")


def _hinted_loop(kernel: Kernel) -> Op | None:
    return next((op for op in kernel.body.walk() if op.name == "for" and op["split_ctas"]), None)


def _split(kernel: Kernel, axis: int, blocks: int, target: Target) -> None:
    loop = _hinted_loop(kernel)
    assert loop
    _check_loop(kernel, loop)
    _check_room(loop, target)
    sums = _sum_over_cluster(kernel, loop, axis)
    ties = Ties(kernel)
    dimension = Dimension()
    for total in sums:
        if total not in dimension.tiles:
            dimension = dimension.joined(ties.follow(total, axis % len(total.shape)))
    for total in sums:
        if dimension.tiles[total] != axis % len(total.shape):
            raise Unsplittable("one sum's rows are another's columns")
        check_parts(kernel, dimension, total.shape[axis], blocks)
    splitter = Splitter(kernel, dimension, blocks)
    splitter.split()
    rewrite(kernel.body, lambda builder, op: _interleave(builder, loop, splitter.rank) if op is loop else None)


def _check_loop(kernel: Kernel, loop: Op) -> None:
    inside = set(loop.walk())
    for op in kernel.body.walk():
        if (op.name in LOOPS and op is not loop) or (op.name == "dot" and op not in inside):
            raise Unsplittable(f"there is also the {op.name} at {op.location}")
    if effects_of(loop) - {"read"}:
        raise Unsplittable("the loop does more than load and compute")
    body = loop.regions[0]
    users = users_of(kernel.body)
    pairs = list(zip(body.arguments[1:], body.results, strict=True))
    if not pairs or not all(_is_sum(carried, advanced, body, users) for carried, advanced in pairs):
        raise Unsplittable("the loop must carry nothing but sums of tiles, in 32 bits or more, and never read them")


def _check_room(loop: Op, target: Target) -> None:
    """A block shows a whole sum at once. That may have to lie above one stage of its rings, and their barriers."""
    factors = {factor for op in loop.walk() if op.name == "dot" for factor in op.operands[:2]}
    if max(map(_bytes_of, loop.results)) + sum(map(_bytes_of, factors)) >= target.shared_bytes:
        raise Unsplittable("shared memory cannot hold a block's whole sum")


def _bytes_of(tile: Value) -> int:
    return math.prod(tile.shape) * tile.element.size


def _is_sum(carried: Value, advanced: Value, body: Region, users: dict[Value, list[Op | Region]]) -> bool:
    if len(carried.shape) < 2 or carried.element not in (F32, F64, I32):
        return False
    value = carried
    while len(users.get(value, ())) == 1:
        (user,) = users[value]
        if isinstance(user, Region):
            return user is body and value is advanced
        addends = {"add": user.operands, "dot": user.operands[2:]}.get(user.name, [])
        if value not in addends or user.operands.count(value) > 1:
            return False
        value = user.result
    return False


def _sum_over_cluster(kernel: Kernel, loop: Op, axis: int) -> list[Value]:
    """Puts a `reduce_scatter` after each of the loop's results. Splitting the axis then gives it its true shape."""
    sums: list[Value] = []

    def follow_loop(builder: Builder, op: Op) -> list[Value] | None:
        if op is not loop:
            return None
        builder.region.ops.append(loop)
        sums.extend(
            builder.value("reduce_scatter", [part], part.type, axis=axis % len(part.shape)) for part in loop.results
        )
        return sums

    rewrite(kernel.body, follow_loop)
    return sums


def _interleave(builder: Builder, loop: Op, cluster_rank: Op) -> None:
    """Neighbouring blocks take neighbouring trips, and so read neighbouring memory at about the same time."""
    body = loop.regions[0]
    trip = body.arguments[0]
    blocks = cluster_rank["blocks"]
    rank = builder.cast(builder.binary("and", cluster_rank.result, blocks - 1), trip.scalar)
    trips = builder.binary("max", loop.operands[1], 0)
    has_one_more = builder.compare("lt", rank, builder.binary("rem", trips, blocks))
    loop.operands[1] = builder.binary(
        "add", builder.binary("div", trips, blocks), builder.cast(has_one_more, trip.scalar)
    )
    is_first = builder.compare("eq", rank, 0)
    for at, initial in enumerate(loop.operands[3:], 3):
        if initial.constant != 0:
            starts = builder.broadcast(is_first, initial.shape)
            loop.operands[at] = builder.select(starts, initial, builder.like(0, initial))
    head = Builder(Region(), loop.location)
    own = head.binary("add", head.binary("mul", trip, blocks), rank)
    # This changes no trip that runs, but shows the range that the addresses rely on.
    bounded = head.binary("min", own, head.binary("sub", trips, 1))
    body.substitute({trip: head.binary("max", bounded, 0)})
    body.ops[:0] = head.region.ops
