"""Decides which loads share a ring, how deep it is, and who fills it.

A region's TMA loads make one group and its `cp.async` loads another, so one that TMA cannot serve costs the others
nothing. Outside loops, each load is a group of one stage.
"""

import math
from dataclasses import dataclass, replace

from tegula.backends.cuda.mma.warpgroups import contiguous_axis
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import Nesting
from tegula.backends.cuda.schedule.lookahead import depth_of, early_loads, irregular_loads, is_short, is_vector
from tegula.backends.cuda.schedule.registers import BESIDE_TILES, Liveness
from tegula.backends.cuda.schedule.roles import producer_obstacle
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.passes.analysis.addresses import Addresses

# Two blocks of 4 warps fit on a multiprocessor with any registers, but with a fifth warp only if ptxas can
# be held to 168, which takes an estimate of at most this many.
_SHARED_BY_TWO = 113 * 1024
_REGISTERS_FOR_TWO = 200
_MOST_SCALES = 8  # of a row in one trip


@dataclass
class Group:
    """Loads of one region that fill a stage together."""

    loads: list[Op]
    axes: tuple[int, ...]  # along which each lies in shared memory
    stages: int
    filler: str  # as in the `ring` op
    ahead: int = 0  # how many trips a `for` that fills its own ring does so ahead

    @property
    def size(self) -> int:
        return self.stages * sum(math.prod(load.result.shape) * load.result.element.size for load in self.loads)

    def split(self, later: list[Op]) -> "list[Group]":
        axes = dict(zip(self.loads, self.axes, strict=True))
        parts = [load for load in self.loads if load not in later], later
        return [replace(self, loads=part, axes=tuple(axes[load] for load in part)) for part in parts if part]


def group_loads(kernel: Kernel, notes: Notes, liveness: Liveness, thrifty: bool) -> dict[Region, list[Group]]:
    early = early_loads(kernel, notes)
    nesting = Nesting(kernel.body)
    blocks = [op for op in nesting.region_of if op.name in ("block_load", "window_load")]
    for load in irregular_loads(kernel):
        if load.name == "load":
            notes.add(load, "load: not started early, because only a producer, with TMA, can run ahead of a branch")
    if not (early or blocks):
        return {}
    addresses = Addresses(kernel)
    groups: dict[Region, list[Group]] = {}

    def add(loads: list[Op], filler: str) -> Group:
        region = nesting.region_of[loads[0]]
        around = nesting.loops_around(loads[0])
        axes = tuple(max(contiguous_axis(load, addresses), 0) for load in loads)
        group = Group(loads, axes, depth_of(around[0], kernel) if around else 1, filler)
        if around and set(loads) <= set(early.get(around[0], ())):
            group.ahead = group.stages - 1
            if is_short(around[0], kernel, nesting):
                group.stages = group.ahead = max(int(around[0].operands[1].constant or 0), 2)
        groups.setdefault(region, []).append(group)
        return group

    mapped = []
    for region in dict.fromkeys(nesting.region_of[load] for load in blocks):
        loads = [load for load in blocks if nesting.region_of[load] is region]
        parts = [[load] for load in loads] if region is kernel.body else [loads]
        mapped += [add(part, "tma") for part in parts]
    for loop, loads in early.items():
        copied = [load for load in loads if load.name == "load" and _can_copy(load, addresses, notes)]
        # Beside TMA, a second ring's barriers in every trip would cost more than a vector gains.
        is_minor = loop.regions[0] in groups and all(_is_minor(load.result, kernel) for load in copied)
        if copied and not is_minor:
            add(copied, "cp.async")
    if mapped:
        is_crowded = thrifty or max(map(liveness.peak, [kernel.body, *groups])) + BESIDE_TILES > _REGISTERS_FOR_TWO
        _choose_filler(kernel, notes, mapped, _cost_of_producer(kernel, groups) if is_crowded else "", thrifty)
    return groups


def _is_minor(tile: Value, kernel: Kernel) -> bool:
    """A vector, or a few bytes of scales for each row, whose barrier would keep several groups of warps in step."""
    has_scales = tile.element.size == 1 and min(tile.shape) <= _MOST_SCALES
    return is_vector(tile) or (has_scales and kernel.options.num_warps > 4)


def _choose_filler(kernel: Kernel, notes: Notes, mapped: list[Group], objection: str, thrifty: bool) -> None:
    loads = [load for group in mapped for load in group.loads]
    obstacle = producer_obstacle(kernel, loads, thrifty) or objection
    if all(group.ahead == group.stages or group.stages == 1 for group in mapped) and not kernel.options.persistent:
        obstacle = "all loads start at once"
    if obstacle:
        notes.add(loads[0], f"roles: no producer, because {obstacle}")
    for group in mapped:
        if not obstacle:
            group.filler = "producer"
            group.ahead = 0
        elif not group.ahead:
            group.stages = 1


def _cost_of_producer(kernel: Kernel, groups: dict[Region, list[Group]]) -> str:
    """In a kernel that needs many registers."""
    size = max(sum(group.size for group in each) for each in groups.values())
    options = kernel.options
    if options.num_warps > 4 or size > _SHARED_BY_TWO or options.num_ctas > 1 or options.persistent:
        return ""
    # Only a loop that fills its own rings can do without one.
    if any(group.stages > 1 and not group.ahead for each in groups.values() for group in each):
        return ""
    return "its registers would leave no room for a second block"


def _can_copy(load: Op, addresses: Addresses, notes: Notes) -> bool:
    pointer, mask, other = load.operands
    size = load.result.element.size
    axis = max(contiguous_axis(load, addresses), 0)
    if is_vector(load.result) and addresses.constancy(pointer, axis) > 1:
        return False  # a thread needs few of its elements
    if not other.is_zero:
        notes.add(load, "load: no ring, because cp.async can fill only with zeros")
    elif addresses.vector_width(pointer, axis, 16 // size, mask) * size < 4:
        notes.add(load, "load: no ring, because cp.async needs 4 aligned bytes under one mask")
    else:
        return True
    return False
