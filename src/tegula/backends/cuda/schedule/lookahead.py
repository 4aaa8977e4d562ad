"""Finds the loads that can start before the trip that uses them, and how far ahead they are asked to."""

import math

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import (
    DOTS,
    Nesting,
    Slice,
    behind,
    is_innermost,
    operands_of,
)
from tegula.backends.cuda.schedule.ordering import Ordering
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS, effects_of, is_fp8
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.recompute import REARRANGING

LOADS = ("load", "block_load", "window_load")
_CARRYING = (*REARRANGING, "concat", "stage")
_LONG_ROW = 64  # elements


def depth_of(loop: Op, kernel: Kernel) -> int:
    asked: int | None = loop.attributes.get("num_stages")
    return kernel.options.num_stages if asked is None else asked


def may_have_a_ring(loop: Op, kernel: Kernel) -> bool:
    wanted = loop.attributes.get("num_stages") or feeding_dots(loop.regions[-1])
    return bool(wanted) and depth_of(loop, kernel) >= 2 and is_innermost(loop)


def feeding_dots(region: Region) -> set[Value]:
    """The tiles that reach one of the region's dots as a factor, directly or through arithmetic."""
    tiles: set[Value] = set()
    for op in reversed(list(region.walk())):
        if op.name in DOTS:
            tiles.update(op.operands[:2])
        elif (OPS[op.name].elementwise or op.name in _CARRYING) and op.result in tiles:
            tiles.update(op.operands)
    return tiles


def spread_down_columns(region: Region) -> set[Value]:
    """The vectors that are repeated in every row of a tile. Beside a dot, each thread holds a quarter of one."""
    vectors: set[Value] = set()
    for op in reversed(list(region.walk())):
        if op.name == "broadcast" and op.operands[0].shape[-2:-1] == (1,) and op.result.shape[-2] > 1:
            vectors.add(op.operands[0])
        elif (OPS[op.name].elementwise or op.name == "reshape") and op.result in vectors:
            vectors.update(op.operands)
    return vectors


def concatenated(tile: Value, axis: int | None = None) -> list[Value]:
    """The tiles that concatenations along one axis make this one of, in order. Any other tile is its own only part."""
    concat = tile.made_by("concat")
    if not concat or axis not in (None, concat["axis"]):
        return [tile]
    return [part for half in concat.operands for part in concatenated(half, concat["axis"])]


def is_vector(value: Value) -> bool:
    return sum(side > 1 for side in value.shape) < 2


def _is_aligned_run(load: Op, kernel: Kernel) -> bool:
    """Whether TMA could fetch the vector."""
    if load.name != "load":
        return True
    pointer, mask, _ = load.operands
    widest = 16 // load.result.element.size
    return Addresses(kernel).vector_width(pointer, pointer.shape.index(max(pointer.shape)), widest, mask) == widest


def _suits_a_ring(region: Region, kernel: Kernel, has_stages: bool) -> list[Op]:
    """The region's loads that are too large to wait in registers: a dot's factors, and long rows beside them."""
    loads = [op for op in region.ops if op.name in LOADS and op.result.shape]
    addressing = set(behind(operands_of(loads), region.ops))
    loads = [load for load in loads if load not in addressing]
    if has_stages:
        return loads
    factors = feeding_dots(region)
    if not factors:
        return []
    rows = spread_down_columns(region)
    # A trip of fp8 is over before a load that queues behind the ring's has come back.
    is_quick = any(is_fp8(load.result) for load in loads)

    def suits(load: Op) -> bool:
        tile = load.result
        if not is_vector(tile):
            return tile in factors
        return math.prod(tile.shape) >= _LONG_ROW and (tile in rows or (is_quick and _is_aligned_run(load, kernel)))

    direct = {value for op in region.walk() if op.name in (*DOTS, "stage") for value in op.operands[:2]}
    return [load for load in loads if suits(load) or load.result in direct]


def early_loads(kernel: Kernel, notes: Notes) -> dict[Op, list[Op]]:
    """For each innermost `for`, the loads that it could put in a ring by itself, some trips ahead."""
    loops = [op for op in kernel.body.walk() if op.name == "for" and may_have_a_ring(op, kernel)]
    if not loops:
        return {}
    ordering = Ordering(kernel)
    found: dict[Op, list[Op]] = {}
    for loop in loops:
        loads = _suits_a_ring(loop.regions[0], kernel, bool(loop["num_stages"]))
        for load in loads:
            if reason := obstacle(load, loop, ordering, kernel):
                notes.add(load, f"load: not started early, because {reason}")
            else:
                found.setdefault(loop, []).append(load)
    return found


def prologue_results(kernel: Kernel) -> dict[Value, int]:
    """The tiles that a loop computes element by element from the tiles of its ring, and from vectors.

    Each comes with the size of the elements that it started from. 32-bit tiles are costly to read in a factor's
    order, so they count only where they are cut into several factors.
    """
    loaded = {load.result for loads in early_loads(kernel, Notes()).values() for load in loads}
    from_ring = {tile: tile.element.size for tile in loaded if tile.element.size <= 4 and not is_vector(tile)}
    if not from_ring:
        return {}
    computed: dict[Value, int] = {}
    for op in kernel.body.walk():
        computes = OPS[op.name].elementwise
        if not (computes or op.name in ("concat", "reshape", "transpose")):
            continue
        tiles = [value for value in op.operands if not _is_repeated(value)]
        if tiles and from_ring.keys() >= set(tiles):
            from_ring[op.result] = max(from_ring[tile] for tile in tiles)
            if computes or any(tile in computed for tile in tiles):
                computed[op.result] = from_ring[op.result]
    firsts = {op.operands[0] for op in kernel.body.walk() if op.name == "dot"}
    is_cut = sum(computed.get(tile) == 4 and tile.element.size == 2 for tile in firsts) > 1
    return {tile: size for tile, size in computed.items() if size <= 2 or is_cut}


def _is_repeated(tile: Value) -> bool:
    """Whether it is a constant or a broadcast, such as a scale for each group of 32."""
    while view := tile.made_by("reshape", "transpose"):
        tile = view.operands[0]
    return tile.constant is not None or bool(tile.made_by("broadcast"))


def irregular_loads(kernel: Kernel) -> list[Op]:
    """The loads for dots in a `while` loop or under a loop's `if`. Only a producer can tell ahead which will happen."""
    nesting = Nesting(kernel.body)
    found = []
    for region, owner in nesting.owner_of.items():
        if owner.name not in ("while", "if") or (region is owner.regions[0] and owner.name == "while"):
            continue
        loops = [owner] if owner.name == "while" else nesting.loops_around(owner)
        if loops and may_have_a_ring(loops[0], kernel):
            ordering = Ordering(kernel)
            for load in _suits_a_ring(region, kernel, has_stages=False):
                # The region's loads start together, so an address is worked out before the first of them.
                address = [inner for op in behind(load.operands, region.ops) for inner in op.walk()]
                if not (_unrepeatable(address) or ordering.obstacle(address, list(region.walk()))):
                    found.append(load)
    return found


def obstacle(load: Op, loop: Op, ordering: Ordering, kernel: Kernel) -> str:
    """Why the load cannot start in an earlier trip of a `for`, if it cannot."""
    body = loop.regions[0]
    address = Slice.of(loop, load.operands)
    if reason := _unrepeatable([*address.ops, load]):
        return reason
    if load in address.ops:
        return "its address depends on what it loaded in the trip before"
    state = [body.results[at] for at in address.carried]
    if any(math.prod(value.shape) > kernel.options.num_warps * WARP for value in state):
        return "its address depends on a large tile that the loop carries"
    needed = [inner for op in (*address.ops, load) for inner in op.walk()]
    return ordering.obstacle(needed, list(body.walk()))


def _unrepeatable(ops: list[Op]) -> str:
    for op in ops:
        for inner in op.walk():
            if effects_of(inner) - {"read"} or inner.name in DOTS:
                return f"it depends on the {'dot' if inner.name in DOTS else inner.name} at {inner.location}"
    return ""


def is_short(loop: Op, kernel: Kernel, nesting: Nesting) -> bool:
    """Whether a `for` runs once, and for no more trips than its ring has stages. Then all its loads start at once."""
    trips = loop.operands[1].constant
    repeats = kernel.options.persistent or nesting.loops_around(loop)
    return trips is not None and trips <= depth_of(loop, kernel) and not repeats
