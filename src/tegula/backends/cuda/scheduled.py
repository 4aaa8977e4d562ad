"""The ops that scheduled IR has on top of tile IR's.

A tile that comes from `stage` or `wait` lies in shared memory, and so do views of it. A ring is a queue of stages, each
with room for the tiles that its `wait` gives. Its positions run on from one loop to the next. One turn of it is

    acquire, one of the copy ops for each tile, commit           to fill the next stage
    wait, the uses of the tiles, release                         to read the oldest

A `block_store` that is still there goes through TMA.
"""

from typing import Any

from tegula.ir.nodes import Op, Value
from tegula.ir.ops import (
    NARROW_DEPTHS,
    OPS,
    UPGRADES,
    check_block,
    check_combiner,
    check_region,
    check_window,
    declare,
    require,
    types_of,
    without,
)
from tegula.ir.types import F32, F64, I1, I32, U16, Pointer, Type

INSTRUCTIONS = ("fma", "mma.sync", "wgmma")
MOST_PARTS = 64
# A copy may fill one of several equal parts, which follow each other along an axis of the stage's tile.
_PART: dict[str, Any] = {"part": tuple(range(MOST_PARTS)), "parts": tuple(range(1, MOST_PARTS + 1)), "along": (-1, -2)}
TMA_WRITES = ("block_store", "block_reduce")


def in_shared_memory(value: Value) -> bool:
    return bool(value.made_by("stage", "wait"))


def filler_of(op: Op) -> str:
    """Who fills the ring that is the op's last operand."""
    ring = op.operands[-1].op
    assert ring
    return str(ring["filled_by"])


@declare("cluster_rank", blocks=(2, 4, 8), cooperating=(False, True))
def _cluster_rank(op: Op) -> None:
    """Which of the blocks that share a program this is. If they are `cooperating`, a `barrier` is among them all."""
    require(op.result.type == Type(U16), "the result must be a u16")


@declare("all_gather", "*parts", results=None, effects="other")
def _all_gather(op: Op) -> None:
    """Gives every block of the cluster what each of them has, stacked along a new first axis."""
    require(op.results and op.results[0].shape, "the results are tiles")
    stacked = [Type(part.element, (op.results[0].shape[0], *part.shape)) for part in op.operands]
    require(types_of(op.results) == stacked, "each result stacks the blocks' parts")


@declare("reduce_scatter", "part", effects="other", axis=int)
def _reduce_scatter(op: Op) -> None:
    """Adds up the tiles of the cluster's blocks. Each gets an equal share of the sum along the axis."""
    (part,) = op.operands
    axis = op["axis"]
    require(0 <= axis < len(part.shape) == len(op.result.shape), "the axis must be one of both tiles")
    require(part.element == op.result.element and part.element in (F32, F64, I32), "a sum has 32 bits or more")
    require(without(part.shape, axis) == without(op.result.shape, axis), "only the axis changes")
    require(part.shape[axis] in [blocks * op.result.shape[axis] for blocks in (2, 4, 8)], "the shares are equal")


@declare("reduce_in_threads", "source", regions=1, axis=int)
def _reduce_in_threads(op: Op) -> None:
    """The first step of a reduction. It leaves one element along the axis for each thread that holds some."""
    shape = check_combiner(op)
    require(len(op.result.shape) == len(shape), "the axis stays")
    require(without(op.result.shape, op["axis"]) == without(shape, op["axis"]), "only the axis changes")


@declare("guard", results=0, effects="other", condition=str, meaning=str)
def _guard(op: Op) -> None:
    """A condition on the launch that the schedule relies on, as a recipe in JSON."""


@declare("await_previous", results=0, effects="other")
def _await_previous(op: Op) -> None:
    """Waits for the stream's previous kernel. A kernel that has it is launched without waiting for that one."""


@declare("each_program", results=0, regions=1, teams=(1, 4), paired=(False, True))
def _each_program(op: Op) -> None:
    """Runs its region for one program after another, which makes the kernel persistent.

    With several `teams`, a program has one warp, and a block has that many which each run programs of their own.
    If they are `paired`, it takes one from the end of the grid's first axis, and then one from its start.
    """
    check_region(op.regions[0], [], [])


@declare("resume_store", results=0, effects="other", parts=("one", "all"), registers=int)
def _resume_store(op: Op) -> None:
    """Goes on with the previous program's one `block_store`, which left as much as fits in that many registers."""


@declare("block_reduce", "*block_then_tile", results=0, effects="read write other", kind=("add",))
def _block_reduce(op: Op) -> None:
    """A relaxed atomic addition to each element of a block, with no answer, which TMA makes from shared memory."""
    OPS["block_store"].check(op)
    require(op.operands[-1].element == F32, "it adds float32")


@declare("roles", results=0, regions=2, registers=(False, True))
def _roles(op: Op) -> None:
    """One more thread runs the first region, and the consumers the second. With `registers`, they get its share."""
    for region in op.regions:
        check_region(region, [], [])
    inside = op.regions[0].walk()
    require(not any(value.shape for each in inside for value in each.results), "a producer works on scalars")


@declare("stage", "source", axis=int, tf32=(False, True))
def _stage(op: Op) -> None:
    """Puts a tile in shared memory, contiguous along `axis`, or along any for -1. It may round to tf32 on the way."""
    require(op.result.type == op.operands[0].type and op.result.shape, "it takes a tile and keeps its type")
    require(-1 <= op["axis"] < len(op.result.shape), "there is no such axis")


@declare("keep", "source", results=0, effects="other")
def _keep(op: Op) -> None:
    """Holds a copy of a tile in registers, in the layout of the op, for the loop that follows."""
    require(op.operands[0].shape, "it takes a tile")


@declare("fetch", "source", effects="read")
def _fetch(op: Op) -> None:
    """Takes a tile from shared memory into registers."""
    require(op.result.type == op.operands[0].type and in_shared_memory(op.operands[0]), "it takes a shared tile")


@declare(
    "mma",
    "a b accumulator *scales",
    instruction=INSTRUCTIONS,
    warps=tuple,
    interleaved=(False, True),
    in_flight=(False, True),
    narrow_depth=NARROW_DEPTHS,
)
def _mma(op: Op) -> None:
    """A dot with its instruction, and its warps down and across. One in flight is not readable before `mma_wait`.

    `interleaved` deals the rows out in the order that suits an A in which they are the contiguous axis.
    The `scales` multiply a narrow sum, one after another, before it is added.
    """
    OPS["dot"].check(Op("dot", op.operands[:3], [Value(op.result.type)], op.attributes))
    scales = op.operands[3:]
    require(all(scale.type == op.result.type for scale in scales), "scales have the type of the sum")
    require(not scales or op["narrow_depth"] == op.operands[0].shape[-1], "scales need one narrow sum over all of K")
    require(len(op["warps"]) == 2 and min(op["warps"]) >= 1, "warps are given down and across")
    depth = op.operands[0].shape[-1] * op.operands[0].element.size
    if op["instruction"] == "mma.sync" and op.result.element == F64:
        require(depth % 64 == 0, "tensor cores take 8 of K in float64")
    elif op["instruction"] != "fma":
        require(depth % 32 == 0 and op.result.element.bits == 32, "tensor cores add 32 bytes of K to 32-bit sums")
    if op["instruction"] == "wgmma":
        down, across = op["warps"]
        shape = op.result.shape
        fits = len(shape) == 2 and down % 4 == 0 and shape[0] % (16 * down) == 0 and shape[1] % (8 * across) == 0
        require(fits, "each group of 4 warps needs a multiple of 64 rows and of 8 columns")
    special = op["in_flight"] or op["interleaved"] or op["narrow_depth"]
    require(op["instruction"] == "wgmma" or not special, "only wgmma can do that")
    require(not (op["in_flight"] and op["narrow_depth"]), "a narrow sum must be waited for, to be added")


@declare("mma_wait", "*accumulators", results=None, effects="other", pending=int)
def _mma_wait(op: Op) -> None:
    """Waits until at most `pending` products are in flight, and gives its operands back."""
    require(types_of(op.results) == types_of(op.operands) and 0 <= op["pending"] < 64, "it keeps its operands' types")


@declare("prefetch", "pointer mask", results=0, effects="other")
def _prefetch(op: Op) -> None:
    """Starts to bring into L2 the sectors at which the mask is true. It changes no result."""
    pointer, mask = op.operands
    require(isinstance(pointer.element, Pointer) and mask.type == Type(I1, pointer.shape), "it takes masked pointers")


@declare("keep_packed", "tile", results=0, effects="other")
def _keep_packed(op: Op) -> None:
    """Has a loop carry narrow elements in whole words. NVRTC would unpack them as soon as they are made."""
    require(op.operands[0].shape and op.operands[0].element.size < 4, "it takes a tile of narrow elements")


@declare("keep_order", results=0, effects="other")
def _keep_order(op: Op) -> None:
    """ptxas moves no instruction across it. It changes no result."""


@declare("take_turn", results=0, effects="other")
def _take_turn(op: Op) -> None:
    """Each group of 4 warps waits for the one before it to pass the turn. No barrier may come within a turn."""


@declare("pass_turn", results=0, effects="other", first=(False, True))
def _pass_turn(op: Op) -> None:
    """The `first` one gives the turn to the first group."""


@declare("ring", effects="other", stages=int, filled_by=("cp.async", "tma", "producer"))
def _ring(op: Op) -> None:
    least = 2 if op["filled_by"] == "cp.async" else 1
    require(op.result.type == Type(I32) and least <= op["stages"] <= 64, f"a ring is an i32, of {least} to 64 stages")


@declare("acquire", "ring", results=0, effects="other", follows_barrier=(False, True))
def _acquire(op: Op) -> None:
    """Waits until nobody reads the next stage any more. One that `follows_barrier` needs no barrier of its own."""
    _takes_ring(op)


@declare("commit release drain", "ring", results=0, effects="other")
def _takes_ring(op: Op) -> None:
    """`drain` waits until every stage is released."""
    require(op.operands[0].made_by("ring"), "the first operand must be a ring")


@declare("wait", "ring", results=None, effects="other", axes=tuple, again=(False, True))
def _wait(op: Op) -> None:
    """Gives the next stage's tiles, each contiguous along its axis, or `again` those of the oldest unreleased one."""
    _takes_ring(op)
    is_released = op.operands[0].op and op.operands[0].op["filled_by"] == "producer"
    require(is_released or not op["again"], "only a producer's stages are released")
    require(op.results and len(op["axes"]) == len(op.results), "each tile needs an axis")
    require(all(0 <= axis < len(tile.shape) for axis, tile in zip(op["axes"], op.results, strict=True)), "no such axis")


@declare("copy", "pointer mask ring", results=0, effects="read other", tile=int, **_PART)
def _copy(op: Op) -> None:
    """Starts `cp.async` into one of the stage's tiles, with zeros where the mask is false."""
    pointer, mask, ring = op.operands
    require(isinstance(pointer.element, Pointer) and mask.type == Type(I1, pointer.shape), "it takes masked pointers")
    require(ring.op and ring.op.attributes.get("filled_by") == "cp.async", "it needs a ring filled by cp.async")


@declare(
    "copy_block",
    "*block_then_ring",
    results=0,
    effects="read other",
    tile=int,
    padding=("zero", "nan"),
    eviction=("", "evict_first", "evict_last"),
    tf32=(False, True),
    multicast=(False, True),
    **_PART,
)
def _copy_block(op: Op) -> None:
    """Starts TMA into one of the stage's tiles. With `multicast`, each block of the cluster loads a part for all."""
    require(len(op.operands) >= 5, "it takes a block and a ring")
    *block, ring = op.operands
    check_block(block, Type(block[0].scalar, (1,) * (len(block) // 3)))
    require(ring.op and ring.op.attributes.get("filled_by") in ("tma", "producer"), "it needs a ring filled by TMA")


@declare(
    "copy_window",
    "*window_then_ring",
    results=0,
    effects="read other",
    tile=int,
    tf32=(False, True),
    multicast=(False, True),
)
def _copy_window(op: Op) -> None:
    """Like `copy_block`, in TMA's im2col mode."""
    require(len(op.operands) >= 2, "it takes a window and a ring")
    *window, ring = op.operands
    check_window(window, Type(window[0].scalar, (1, 1)))
    require(ring.op and ring.op.attributes.get("filled_by") in ("tma", "producer"), "it needs a ring filled by TMA")


# Text that earlier releases printed


def _from_product(attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if attributes.get("instruction") == "mma":
        attributes = attributes | {"instruction": "mma.sync"}
    return "mma", attributes


UPGRADES["product"] = _from_product
UPGRADES["settle"] = lambda attributes: ("mma_wait", attributes)
