"""Gives the filling of TMA rings to a producer: a thread that runs a copy of the kernel's scalar control flow."""

import math

from tegula.backends.cuda.layouts import WARP
from tegula.backends.cuda.lookahead import orders_memory
from tegula.backends.cuda.warpgroups import (
    BESIDE_ACCUMULATORS,
    CONSUMER_REGISTERS,
    consumer_registers,
    most_registers,
    narrow_columns,
    wgmma_registers,
)
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region
from tegula.ir.ops import effects_of
from tegula.passes.aliasing import Aliasing, is_access, writes
from tegula.passes.dead_code import keep_only

PRODUCER_REGISTERS = {8: 40, 12: 32}
_IN_A_LOOP, _MODEST_SUMS = 30, 64  # registers


def narrow_width(product: Op, warps: int) -> int:
    return narrow_columns(product.result.shape[1] // product["warps"][1], math.prod(product.result.shape), warps)


def _accumulator_registers(kernel: Kernel) -> int:
    warps = kernel.options.num_warps

    def held(loop: Op) -> int:
        products = [op for op in loop.walk() if op.name == "product"]
        # A product that adds to another's result does so in the same registers.
        sums = sum(math.prod(op.result.shape) for op in products if not op.operands[2].made_by("product"))
        narrow = [narrow_width(op, warps) // 2 for op in products if op["narrow_depth"]]
        return sums // (warps * WARP) + max(narrow, default=0)

    loops = [
        op for op in kernel.body.walk() if op.name == "for" and any(o.name == "product" for o in op.regions[0].ops)
    ]
    return max(map(held, loops), default=0)


def spare_registers(kernel: Kernel) -> int:
    """What a consumer has left beside its sums, and the few that a loop over products needs."""
    sums = _accumulator_registers(kernel)
    return (
        (consumer_registers(kernel.options.num_warps) if sums > _MODEST_SUMS else most_registers(kernel, 4))
        - sums
        - _IN_A_LOOP
    )


def producer_obstacle(kernel: Kernel, loads: list[Op]) -> str:
    """Why these block loads cannot be left to a producer, if they cannot."""
    products = [op for op in kernel.body.walk() if op.attributes.get("instruction") == "wgmma"]
    if not products:
        return "no dot uses wgmma"
    budget = consumer_registers(kernel.options.num_warps)
    fits = all(wgmma_registers(op.result.shape[1] // op["warps"][1]) <= most_registers(kernel, 4) for op in products)
    if kernel.options.maxnreg or not fits or _accumulator_registers(kernel) + BESIDE_ACCUMULATORS > budget:
        return "there are no registers to spare"
    trial = kernel.copy()
    copies = dict(zip(kernel.body.walk(), trial.body.walk(), strict=True))
    wanted = {copies[load] for load in loads}
    stores = [op for op in trial.body.walk() if writes(op)]
    aliasing, ordered = Aliasing(trial), any(map(orders_memory, trial.body.walk()))
    written = {
        op: any(aliasing.may_alias(op.operands[0], s.operands[0]) for s in stores)
        for op in copies.values()
        if is_access(op)
    }
    keep_only(trial.body, wanted.__contains__)
    for op in trial.body.walk():
        if op in wanted or op.name in ("for", "if", "while"):
            continue
        if any(value.shape for value in op.results):
            return f"it would need the tile at {op.location}"
        if effects_of(op) - {"read"} or (is_access(op) and (ordered or written[op])):
            return f"it would have to repeat the {op.name} at {op.location}"
    return ""


def split_roles(kernel: Kernel) -> None:
    body = kernel.body
    declarations = [op for op in body.ops if op.name == "ring" and op["filled_by"] != "cp.async"]
    rings = [op.result for op in declarations if op["filled_by"] == "producer"]
    if not rings:
        return

    def fills(op: Op) -> bool:
        return op.name in ("acquire", "copy_block", "copy_window") and op.operands[-1] in rings

    consumers = Region([], [op for op in body.ops if op not in declarations])
    producer = consumers.copy({})
    keep_only(producer, fills)
    for region in consumers.regions():
        region.ops = [op for op in region.ops if not fills(op)]
    for ring in rings:
        # A block must outlive the arrivals that its neighbours still owe it.
        if any(op.attributes.get("multicast") and op.operands[-1] is ring for op in producer.walk()):
            Builder(producer).emit("drain", [ring])
    # Moving registers takes a whole multiprocessor for one block, so it is only for kernels that need them.
    hungry = kernel.options.num_warps in CONSUMER_REGISTERS and _accumulator_registers(kernel) > _MODEST_SUMS
    body.ops = [*declarations, Op("roles", [], [], {"registers": hungry}, [producer, consumers])]
