"""Lets one barrier of the block serve several ops, and finds where there may be none.

A loop that fills its own ring with `cp.async` needs a barrier before it reads a stage, and another before it overwrites
the one of the trip before. Only scalar arithmetic lies between the two, so the first does for both:

    wait                            ends with a barrier
    if more trips remain:
        acquire {follows_barrier}
"""

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.reductions import crosses_warps
from tegula.backends.cuda.memory.spaces import Spaces, has_code
from tegula.backends.cuda.partition.clusters import cooperating_rank
from tegula.backends.cuda.scheduled import filler_of
from tegula.errors import CompilationError
from tegula.ir.nodes import Kernel, Op, Region
from tegula.passes.analysis.aliasing import is_access


class BarrierInTurn(CompilationError):
    """The other groups of warps wait for their turn, so they would never reach the barrier."""

    def __init__(self, op: Op) -> None:
        super().__init__(f"the {op.name} at {op.location} needs a barrier while one group of warps has its turn")
        self.op = op


def drop_repeated_barriers(kernel: Kernel, spaces: Spaces) -> None:
    """Removes each `barrier`, and marks each `acquire`, that comes straight after a barrier."""
    _follow(kernel.body, False, spaces, spans_cluster=bool(cooperating_rank(kernel.body)))


def _follow(region: Region, synchronized: bool, spaces: Spaces, spans_cluster: bool) -> bool:
    """Gives whether the threads have still touched no memory since their last barrier, at the region's end."""
    for op in [op for op in region.ops if has_code(op, spaces)]:
        if op.name == "barrier" and not spans_cluster:
            if synchronized:
                region.ops.remove(op)
            synchronized = True
        elif op.name == "acquire" and filler_of(op) != "producer":
            op.attributes["follows_barrier"] = synchronized
            synchronized = True
        elif op.name == "stage" or (op.name == "wait" and filler_of(op) == "cp.async"):
            synchronized = True
        elif op.name == "while":
            test, body = op.regions
            _follow(body, _follow(test, False, spaces, spans_cluster), spaces, spans_cluster)
            synchronized = False
        elif op.regions:
            # A loop's body is also reached from its own end.
            for inner in op.regions:
                _follow(inner, synchronized and op.name == "if", spaces, spans_cluster)
            synchronized = False
        elif _may_touch_memory(op):
            synchronized = False
    return synchronized


def _may_touch_memory(op: Op) -> bool:
    """Any op on tiles may have to fetch elements through shared memory."""
    is_on_tiles = any(value.shape for value in op.operands)
    return is_on_tiles or is_access(op) or op.name in ("mma_wait", "all_gather", "resume_store")


def group_reductions(kernel: Kernel, layouts: Layouts) -> dict[Op, list[Op]]:
    """For each reduction, all that share its barrier: neighbours that cross warps, and do not need each other."""
    groups: dict[Op, list[Op]] = {}
    for region in kernel.body.regions():
        group: list[Op] = []
        for op in region.ops:
            crosses = op.name == "reduce" and crosses_warps(op, layouts[op])
            if not crosses or any(operand.op in group for operand in op.operands):
                group = []
            if op.name == "reduce":
                group.append(op)
                groups[op] = group
            if not crosses:
                group = []
    return groups


def ops_in_turns(kernel: Kernel) -> set[Op]:
    """Those that one group of warps runs while the others wait, and which therefore cannot have a barrier."""
    found = set()
    has_turn = False
    for op in kernel.body.walk():
        if op.name in ("take_turn", "pass_turn"):
            has_turn = op.name == "take_turn"
        elif has_turn:
            found.add(op)
    return found
