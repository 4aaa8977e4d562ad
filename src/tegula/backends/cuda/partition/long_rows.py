"""Finds room for tiles that the hinted warps cannot hold: more warps, and then the blocks of a cluster.

A softmax over a row of 131,072 becomes 8 blocks with 16,384 elements each. A reduction along the row becomes

    part = reduce(this block's elements)
    parts = all_gather(part)                 through the other blocks' shared memory
    whole = reduce(parts)

so every block gets the same bits, and all take the same branches. The choice depends on the tiles' shapes alone.
"""

import math
from dataclasses import replace

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.reductions import sole_operation
from tegula.backends.cuda.mma.warpgroups import most_registers
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.partition.clusters import MOST_BLOCKS, Splitter, Unsplittable
from tegula.backends.cuda.partition.dimensions import Dimension, Ties
from tegula.backends.cuda.partition.footprints import footprint
from tegula.backends.cuda.partition.warps import needs_its_warps
from tegula.backends.cuda.targets import Target
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.ir.ops import without
from tegula.ir.types import I32, Type
from tegula.passes.analysis.aliasing import writes
from tegula.passes.blocks import expand_blocks
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.rewriting import rewrite
from tegula.passes.windows import expand_windows

_THREAD_WORDS = 64  # to aim for. They keep enough loads in flight, and leave room for three blocks of 8 warps
_BLOCK_WORDS = 8 * WARP * _THREAD_WORDS
_MOST_BLOCK_WORDS = 40 * 1024  # of a multiprocessor's 65,536 registers
_LOOPING_BLOCK_WORDS = 52 * 1024  # a cluster would meet in every trip, which costs more than a few spills
_LONE_BLOCK_WORDS = 24 * 1024  # past these, a block has its multiprocessor to itself
_MOST_WARPS = 32
_MOST_GATHERED = 2048  # elements, from all blocks together


def spread_long_rows(kernel: Kernel, target: Target, notes: Notes) -> None:
    if any(op.name in ("dot", "inline_asm") for op in kernel.body.walk()):
        return  # a dot's instruction decides its warps, and inline PTX may count on them
    words = footprint(kernel)
    room = kernel.options.num_warps * WARP * most_registers(kernel)
    most = _most_block_words(kernel)
    if words <= min(room, most):
        return
    largest = max(kernel.body.walk(), key=_elements)
    if words > most:
        blocks = min(_nearest_power_of_two(words / _BLOCK_WORDS), MOST_BLOCKS)
        try:
            kernel.body = _split(kernel, target, blocks).body
        except Unsplittable as reason:
            notes.add(largest, f"cluster: the program keeps one block, because {reason}")
        else:
            notes.add(largest, f"cluster: {blocks} blocks share the tiles, which are too large for one")
            words = footprint(kernel)
    if kernel.options.binding_hints or needs_its_warps(kernel):
        return
    warps = min(_nearest_power_of_two(words / (WARP * _THREAD_WORDS)), _MOST_WARPS)
    notes.add(largest, f"warps: {warps}, to hold {words} registers' worth of tiles")
    kernel.options = replace(kernel.options, num_warps=warps)


def _most_block_words(kernel: Kernel) -> int:
    names = {op.name for op in kernel.body.walk()}
    if not names & {"reduce", "scan"}:
        return _MOST_BLOCK_WORDS
    # With no loop, a program loads, reduces and stores in turn. Memory idles unless other blocks are beside it.
    return _LOOPING_BLOCK_WORDS if names & {"for", "while"} else _LONE_BLOCK_WORDS


def _nearest_power_of_two(number: float) -> int:
    return 1 << max(round(math.log2(number)), 0)


def _elements(op: Op) -> int:
    return max((math.prod(value.shape) for value in op.results + op.operands), default=0)


def _split(kernel: Kernel, target: Target, blocks: int) -> Kernel:
    if not target.has_clusters:
        raise Unsplittable(f"{target.name} has no clusters")
    if kernel.options.launch_cooperative_grid:
        raise Unsplittable("all programs must be resident at once")
    kernel = kernel.copy()
    # TMA's accesses are not ordered with other blocks' by a barrier.
    expand_blocks(kernel)
    expand_windows(kernel)
    dimension = _long_dimension(kernel, blocks)
    _check_effects(kernel, dimension)
    splitter = Splitter(kernel, dimension, blocks, cooperating=True)
    splitter.split()

    def cooperate(builder: Builder, op: Op) -> list[Value] | None:
        if op in dimension.crossings:
            if op.name == "scan":
                return [_scan_over_cluster(builder, op, splitter.rank)]
            return _reduce_over_cluster(builder, op, blocks)
        if writes(op) and op not in dimension.uses:
            first = builder.compare("eq", splitter.rank.result, 0)
            mask = op.operands[1]
            op.operands[1] = builder.binary("and", mask, builder.broadcast(first, mask.shape))
        if op.name == "for":
            op.attributes["num_stages"] = 1  # the tiles are all that a block has room for
        return None

    rewrite(kernel.body, cooperate)
    remove_dead_code(kernel)
    return kernel


def _check_effects(kernel: Kernel, dimension: Dimension) -> None:
    """What is not split must give every block the same value, or else be a write that the first can make alone."""
    users = users_of(kernel.body)
    for op in kernel.body.walk():
        needs_answer = op.name == "atomic" and op.result in users and op not in dimension.uses
        if needs_answer or op.name in ("compare_exchange", "print") or op.attributes.get("volatile"):
            raise Unsplittable(f"every block would repeat the {op.name} at {op.location}")


def _long_dimension(kernel: Kernel, blocks: int) -> Dimension:
    """An axis of every large tile, with all that runs in step with those."""
    ties = Ties(kernel)
    ops = sorted(filter(ties.walks, kernel.body.walk()), key=_elements, reverse=True)
    found = Dimension()
    for op in ops:
        if _elements(op) * blocks > _elements(ops[0]) and op not in found.uses:
            found = _with_an_axis_of(op, found, ties, blocks)
    if not found.uses:
        raise Unsplittable("no op walks over a large tile")
    return found


def _with_an_axis_of(op: Op, found: Dimension, ties: Ties, blocks: int) -> Dimension:
    """Adds the op's longest axis that can be split."""
    shape = max((value.shape for value in op.results + op.operands), key=math.prod)
    reasons = []
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        joined = found.joined(ties.follow_op(op, axis))
        if not (reason := _obstacle(joined, shape[axis], blocks)):
            return joined
        reasons.append(reason)
    raise Unsplittable(reasons[0])


def _obstacle(dimension: Dimension, side: int, blocks: int) -> str:
    if side % (2 * blocks):
        return f"a side of {side} is not a multiple of {2 * blocks}"
    if dimension.tangled:
        return "a tile would be split along two axes"
    for op in dimension.crossings:
        if op.name != "reduce" and not (op.name == "scan" and sole_operation(op)):
            return f"the {op.name} at {op.location} moves values from one block to another"
        rows = math.prod(without(op.operands[0].shape, op["axis"]))
        if blocks * rows * len(op.operands) > _MOST_GATHERED:
            return f"the {op.name} at {op.location} has too many results to exchange"
    return ""


def _reduce_over_cluster(builder: Builder, reduction: Op, blocks: int) -> list[Value]:
    combiner = reduction.regions[0]
    parts = builder.reduce(reduction.operands, reduction["axis"], combiner)
    return builder.reduce(_all_gather(builder, parts, blocks), 0, combiner.copy({}))


def _all_gather(builder: Builder, parts: list[Value], blocks: int) -> list[Value]:
    return builder.emit("all_gather", parts, [Type(part.element, (blocks, *part.shape)) for part in parts]).results


def _scan_over_cluster(builder: Builder, scan: Op, cluster_rank: Op) -> Value:
    """Each block scans its own part, and takes in the total of the blocks before it."""
    source = scan.operands[0]
    axis = scan["axis"]
    combiner = scan.regions[0]
    shape = source.shape
    rank = builder.cast(cluster_rank.result, I32)
    (total,) = builder.reduce([source], axis, combiner.copy({}))
    (totals,) = _all_gather(builder, [total], cluster_rank["blocks"])
    running = builder.emit("scan", [totals], [totals.type], [combiner.copy({})], axis=0).result
    previous = builder.broadcast(builder.binary("sub", rank, 1), (1, *total.shape))
    before = builder.value("gather", [running, previous], Type(total.element, previous.shape), axis=0)
    before = builder.reshape(before, (*shape[:axis], 1, *shape[axis + 1 :]))
    own = builder.emit("scan", [source], [source.type], [combiner], axis=axis).result
    (operation,) = combiner.ops
    combined = builder.binary(operation.name, builder.broadcast(before, shape), own, **operation.attributes)
    return builder.select(builder.broadcast(builder.compare("eq", rank, 0), shape), own, combined)
