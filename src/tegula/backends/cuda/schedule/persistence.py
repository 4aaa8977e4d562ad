"""Lets each block run one program after another, so that a producer loads for the next while this one is stored."""

from tegula.backends.cuda.schedule.dependences import behind, has_dots
from tegula.backends.cuda.schedule.ordering import orders_memory
from tegula.ir.nodes import Kernel, Op, Region
from tegula.passes.analysis.aliasing import is_access


def make_persistent(kernel: Kernel) -> None:
    # A program that waits for a later one would wait for ever behind it in the same block.
    spinning = (op for loop in kernel.body.walk() if loop.name == "while" for op in loop.walk())
    waits = any(orders_memory(op) or op.name in ("atomic", "compare_exchange") for op in spinning)
    if kernel.options.persistent and not waits and not kernel.options.launch_cooperative_grid:
        rings = [op for op in kernel.body.ops if op.name == "ring" and op["filled_by"] != "cp.async"]
        program = Region([], [op for op in kernel.body.ops if op not in rings])
        order = {"teams": 1, "paired": _has_uneven_work(program)}
        kernel.body.ops = [*rings, Op("each_program", [], [], order, [program])]


def may_wait_for_others(program: Region) -> bool:
    """Also in ways that the IR does not show for sure: by polling with a plain load, or in a loop of inline PTX."""
    polls = any(is_access(op) for loop in program.walk() if loop.name == "while" for op in loop.walk())
    meets = any(op.name == "reduce_scatter" for op in program.walk())
    return polls or meets or any(op.name == "inline_asm" and not op["pure"] for op in program.walk())


def _behind_lengths(program: Region) -> list[Op]:
    """What the lengths of the loops over dots are computed from."""
    ops = list(program.walk())
    return behind([op.operands[1] for op in ops if op.name == "for" and has_dots(op)], ops)


def _has_uneven_work(program: Region) -> bool:
    """Whether a loop's length follows the first program id, as under a causal mask."""
    sources = _behind_lengths(program)
    # Lengths from a table or a division are in no such order, and their author may have arranged them.
    divisors = [op.operands[1] for op in sources if op.name in ("div", "rem")]
    is_plain = all(op.name != "load" for op in sources) and all(each.constant is not None for each in divisors)
    return is_plain and any(op.name == "program_id" and op["axis"] == 0 for op in sources)


def shares_out_evenly(program: Region) -> bool:
    """Whether persistent blocks would get equal work. If not, the GPU does better, by starting each as another ends."""
    if any(op.name in ("while", "if") and has_dots(op) for op in program.walk()):
        return False
    sources = _behind_lengths(program)
    axes = {op["axis"] for op in sources if op.name == "program_id"}
    is_constant = not axes and all(op.name != "load" for op in sources)
    return is_constant or (axes == {0} and _has_uneven_work(program))
