"""Gives the filling of TMA rings to a producer: a thread that runs a copy of the kernel's scalar control flow."""

from tegula.backends.artifact import CudaLaunch
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import round_up
from tegula.backends.cuda.mma.warpgroups import (
    BESIDE_ACCUMULATORS,
    CONSUMER_REGISTERS,
    consumer_registers,
    most_registers,
    wgmma_registers,
)
from tegula.backends.cuda.schedule.depths import REGISTER_FILE, SHARED_MEMORY
from tegula.backends.cuda.schedule.ordering import Ordering
from tegula.backends.cuda.schedule.registers import MODEST_SUMS, Liveness, accumulator_registers
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region
from tegula.ir.ops import effects_of
from tegula.passes.dead_code import keep_only

_PRODUCER_REGISTERS = {8: 40, 12: 32}
_FEWEST_REGISTERS = 24  # that `setmaxnreg` takes
BESIDE_PRODUCED_TILES = 20  # registers, in a loop whose addresses a producer works out


def producer_obstacle(kernel: Kernel, loads: list[Op], thrifty: bool) -> str:
    """Why these block loads cannot be left to a producer, if they cannot."""
    products = [op for op in kernel.body.walk() if op.attributes.get("instruction") == "wgmma"]
    if not products:
        return "no dot uses wgmma"
    fits = all(wgmma_registers(op.result.shape[1] // op["warps"][1]) <= most_registers(kernel, 4) for op in products)
    if kernel.options.maxnreg or not fits or not _consumers_fit(kernel, loads, thrifty):
        return "there are no registers to spare"
    trial = kernel.copy()
    copies = dict(zip(kernel.body.walk(), trial.body.walk(), strict=True))
    wanted = {copies[load] for load in loads}
    ordering = Ordering(trial)
    everything = list(trial.body.walk())
    changing = {op for op in everything if op.name == "load" and ordering.obstacle([op], everything)}
    keep_only(trial.body, wanted.__contains__)
    for op in trial.body.walk():
        if op in wanted or op.name in ("for", "if", "while"):
            continue
        if any(value.shape for value in op.results):
            return f"it would need the tile at {op.location}"
        if effects_of(op) - {"read"} or op in changing:
            return f"it would have to repeat the {op.name} at {op.location}"
    return ""


def _consumers_fit(kernel: Kernel, loads: list[Op], thrifty: bool) -> bool:
    """Whether there is ample room for all the sums of a loop, or else enough for the tiles that are live together."""
    if _has_ample_registers(kernel):
        return True
    if thrifty:
        return False
    liveness = Liveness(kernel)
    liveness.elsewhere.update(load.result for load in loads)  # in rings, from which they are read where they are used
    needed = max(map(liveness.peak, kernel.body.regions())) + BESIDE_PRODUCED_TILES
    return needed <= consumer_registers(kernel.options.num_warps)


def _has_ample_registers(kernel: Kernel) -> bool:
    return accumulator_registers(kernel) + BESIDE_ACCUMULATORS <= consumer_registers(kernel.options.num_warps)


def register_shares(kernel: Kernel) -> tuple[int, int]:
    """What a thread of the producer's group and a consumer have, once registers have moved."""
    warps = kernel.options.num_warps
    producer = _PRODUCER_REGISTERS[warps]
    # A producer may spill with the fewest, so it gives up more only to consumers that are short.
    extra = 0 if _has_ample_registers(kernel) else (producer - _FEWEST_REGISTERS) * 4 // warps // 8 * 8
    return producer - extra * warps // 4, CONSUMER_REGISTERS[warps] + extra


def _registers_for(warps: int) -> int:
    """The most that each thread may have, if a multiprocessor is to hold so many warps. It has four register files."""
    return REGISTER_FILE // (round_up(warps, 4) * WARP) // 8 * 8


def crowds_out(launch: CudaLaunch, blocks: int) -> bool:
    """Whether a multiprocessor would hold that many blocks of 4 warps, were it not for their producers."""
    fits = blocks * (launch.shared_bytes + 1024) <= SHARED_MEMORY
    is_short_of_registers = _registers_for(5 * blocks) < launch.registers <= _registers_for(4 * blocks)
    # A persistent block has its producer load for the next program, in place of another block.
    return launch.threads == 5 * WARP and not launch.persistent and fits and is_short_of_registers


def blocks_to_ask_for(launch: CudaLaunch) -> int:
    """The blocks that a few registers less would make room for again, or 0."""
    near = [blocks for blocks in (3, 2) if launch.registers * 0.85 <= _registers_for(5 * blocks)]
    return next((blocks for blocks in near if crowds_out(launch, blocks)), 0)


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
    if any(op.name == "take_turn" for op in consumers.walk()):
        consumers.ops.insert(0, Op("pass_turn", [], [], {"first": True}))
    for ring in rings:
        # A block must outlive the arrivals that its neighbours still owe it.
        if any(op.attributes.get("multicast") and op.operands[-1] is ring for op in producer.walk()):
            Builder(producer).emit("drain", [ring])
    # Moving registers takes a whole multiprocessor for one block, so it is only for kernels that need them.
    hungry = kernel.options.num_warps in CONSUMER_REGISTERS and accumulator_registers(kernel) > MODEST_SUMS
    body.ops = [*declarations, Op("roles", [], [], {"registers": hungry}, [producer, consumers])]
