"""Hides a persistent kernel's epilogue under the next program's products.

A 16-bit result takes half the registers of its sum. So it can wait in those that the sum leaves free, and go out one
part with each trip of the next program's loop, while the tensor cores work:

    for each program:
        for each trip: mma, in flight; resume_store one
        resume_store all
        block_store
"""

from tegula.backends.cuda.schedule.dependences import behind
from tegula.backends.cuda.schedule.registers import spare_registers
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region
from tegula.ir.ops import OPS, effects_of
from tegula.passes.analysis.aliasing import writes
from tegula.passes.analysis.recompute import REARRANGING

_FEWEST_REGISTERS = 16  # that hold one part
# Ops on tiles that are sure to leave the store its shared memory, and the sums their registers.
_LIGHT = ("constant", "arange", "for", "wait", "mma", "mma_wait", "load", *REARRANGING)


def defer_stores(kernel: Kernel) -> None:
    roles = next((op for op in kernel.body.ops if op.name == "roles"), None)
    loop = roles and next((op for op in roles.regions[1].ops if op.name == "each_program"), None)
    if not loop or (registers := spare_registers(kernel)) < _FEWEST_REGISTERS:
        return
    program = loop.regions[0]
    stores = [op for op in program.walk() if writes(op)]
    loops = [op for op in program.ops if op.regions]
    if len(stores) != 1 or stores[0] is not program.ops[-1] or stores[0].name != "block_store":
        return
    tiled = (op for op in program.walk() if any(value.shape for value in op.results))
    bodies = [region for region in program.regions() if _ends_with_products_in_flight(region)]
    is_light = all(op.name in _LIGHT or OPS[op.name].elementwise for op in tiled)
    if len(bodies) != 1 or bodies[0] is program or not is_light:
        return
    Builder(bodies[0], stores[0].location).emit("resume_store", parts="one", registers=registers)
    outermost = next(op for op in loops if any(bodies[0] in region.regions() for region in op.regions))
    rest = Builder(Region(), stores[0].location).emit("resume_store", parts="all", registers=registers)
    _put_after(program, outermost, rest)


def _ends_with_products_in_flight(region: Region) -> bool:
    return any(op.name == "mma_wait" and op["pending"] and not op.operands for op in region.ops)


def _put_after(program: Region, loop: Op, rest: Op) -> None:
    """The scalars that only the store needs go there too, where the last products hide their divisions."""
    place = behind(program.ops[-1].operands[:-1], program.ops)
    free = [op for op in place if not effects_of(op) and not any(value.shape for value in op.reads())]
    before = program.ops[: program.ops.index(loop) + 1]
    needed = behind([value for op in before if op not in free for value in op.reads()], before)
    can_move = all(op in free or op in before for op in place)
    moved = [op for op in free if can_move and op not in needed]
    program.ops = [op for op in program.ops if op not in moved]
    after = program.ops.index(loop) + 1
    program.ops[after:after] = [*moved, rest]
