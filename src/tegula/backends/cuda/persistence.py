"""Lets each block run one program after another, so that a producer loads for the next while this one is stored."""

from tegula.backends.cuda.schedule.ordering import orders_memory
from tegula.ir.nodes import Kernel, Op, Region


def make_persistent(kernel: Kernel) -> None:
    # A program that waits for a later one would wait for ever behind it in the same block.
    spinning = (op for loop in kernel.body.walk() if loop.name == "while" for op in loop.walk())
    waits = any(orders_memory(op) or op.name in ("atomic", "compare_exchange") for op in spinning)
    if kernel.options.persistent and not waits and not kernel.options.launch_cooperative_grid:
        rings = [op for op in kernel.body.ops if op.name == "ring" and op["filled_by"] != "cp.async"]
        program = Region([], [op for op in kernel.body.ops if op not in rings])
        kernel.body.ops = [*rings, Op("each_program", [], [], {}, [program])]
