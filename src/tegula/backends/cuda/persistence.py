"""Lets each block run one program after another, so that a producer loads for the next while this one is stored."""

from tegula.backends.cuda.schedule.dependences import behind, has_dots
from tegula.backends.cuda.schedule.ordering import orders_memory
from tegula.ir.nodes import Kernel, Op, Region


def make_persistent(kernel: Kernel) -> None:
    # A program that waits for a later one would wait for ever behind it in the same block.
    spinning = (op for loop in kernel.body.walk() if loop.name == "while" for op in loop.walk())
    waits = any(orders_memory(op) or op.name in ("atomic", "compare_exchange") for op in spinning)
    if kernel.options.persistent and not waits and not kernel.options.launch_cooperative_grid:
        rings = [op for op in kernel.body.ops if op.name == "ring" and op["filled_by"] != "cp.async"]
        program = Region([], [op for op in kernel.body.ops if op not in rings])
        order = {"teams": 1, "paired": _has_uneven_work(program)}
        kernel.body.ops = [*rings, Op("each_program", [], [], order, [program])]


def _has_uneven_work(program: Region) -> bool:
    """Whether a loop's length depends on the first program id, as under a causal mask."""
    trips = [op.operands[1] for op in program.walk() if op.name == "for" and has_dots(op)]
    ops = list(program.walk())
    sources = behind(trips, ops)
    # Lengths from a table or a division are in no such order, and their author may have arranged them.
    divisors = [op.operands[1] for op in sources if op.name in ("div", "rem")]
    is_plain = all(op.name != "load" for op in sources) and all(each.constant is not None for each in divisors)
    return is_plain and any(op.name == "program_id" and op["axis"] == 0 for op in sources)
