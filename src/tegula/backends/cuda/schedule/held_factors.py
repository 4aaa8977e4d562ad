"""Keeps in registers the first factors that a loop does not change, such as attention's queries.

A narrow `wgmma` is bound by shared memory, and then reads only its second factor from there. And a factor that came
through a ring leaves it at once, so the producer can load the next program's.
"""

from tegula.backends.cuda.layout.views import beneath
from tegula.backends.cuda.schedule.dependences import Nesting, readers
from tegula.backends.cuda.schedule.registers import registers_of
from tegula.ir.nodes import Kernel, Op, Region, Value


def hold_factors(kernel: Kernel, nesting: Nesting, spare: dict[Region, int]) -> list[Op]:
    """Spends the registers that each of these loops' bodies has to spare. Gives the `stage` ops of what it holds."""
    everything = list(nesting.region_of)
    held = []
    for stage in [op for op in everything if op.name == "stage" and nesting.region_of[op] not in spare]:
        tile = stage.result
        uses = [op for op in readers([tile], everything) if not op.regions]
        if not (tile.element.size == 2 and _are_first_factors(tile, uses, kernel)):
            continue
        bodies = {nesting.region_of[op] for op in uses}
        registers = registers_of(tile, kernel)
        # Any loop that it lives through must have room for it.
        passed = [body for body in spare if nesting.owner_of[body] in set(nesting.region_of[stage].walk())]
        if not bodies <= spare.keys() or any(spare[body] < registers for body in passed):
            continue
        for body in passed:
            spare[body] -= registers
        region = nesting.region_of[stage]
        fetch = Op("fetch", [tile], [Value(tile.type, stage.operands[0].name)], {}, [], stage.location)
        region.substitute({tile: fetch.result})
        region.ops.insert(region.ops.index(stage) + 1, fetch)
        held.append(stage)
    return held


def _are_first_factors(tile: Value, uses: list[Op], kernel: Kernel) -> bool:
    """Whether all read it as the first factor of a wgmma, in one layout in which no two warps hold the same."""
    for op in uses:
        if op.attributes.get("instruction") != "wgmma" or op["warps"] != (kernel.options.num_warps, 1):
            return False
        if beneath(op.operands[0])[0] is not tile or beneath(op.operands[1])[0] is tile:
            return False
    return len({tuple(beneath(op.operands[0])[1]) for op in uses}) == 1
