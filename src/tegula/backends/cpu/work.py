"""Roughly how many operations on elements a kernel does.

That says when threads are worth waking, and how often a long loop calls `tegula_poll`, so that it can be stopped.
"""

import math

from tegula.backends.cpu import abi
from tegula.ir.nodes import Kernel, Op, Region

BETWEEN_POLLS = 1 << 22  # about a millisecond
_MOST_WORK = 1 << 30
_UNKNOWN_TRIPS = 64
_SPINS_BETWEEN_POLLS = 64
_COSTS = {"math": 16, "atomic": 256, "load": 4, "store": 4}
_LOOPS = ("for", "while")


def resources_of(kernel: Kernel) -> dict[str, int]:
    """The artifact's resources "work" and "bounded". A bounded kernel's work is no guess, and it never blocks."""
    ops = list(kernel.body.walk())
    if kernel.options.launch_cooperative_grid:
        return {"work": abi.COOPERATIVE, "bounded": 0}
    if any(map(may_wait, ops)):
        return {"work": abi.WAITING, "bounded": 0}
    unbounded = any(op.name == "print" or _trips(op) is None for op in ops)
    return {"work": work_of(kernel.body), "bounded": int(not unbounded)}


def may_wait(op: Op) -> bool:
    """Whether the op is a loop that watches memory, which another program may have to change."""
    return op.name == "while" and any(map(_watches, op.walk()))


def is_long(op: Op) -> bool:
    """Whether the op is a loop that may outlast the time between two polls."""
    return op.name in _LOOPS and (_trips(op) is None or _work_of_op(op) >= BETWEEN_POLLS)


def work_of_trip(loop: Op) -> int:
    """What one trip of a long loop counts towards the next poll."""
    if may_wait(loop) and not any(op.name in ("store", "dot") for op in loop.walk()):
        # It only spins, and a poll gives its core to the program that it waits for.
        return BETWEEN_POLLS // _SPINS_BETWEEN_POLLS
    return sum(map(work_outside_long_loops, loop.regions))


def work_outside_long_loops(region: Region) -> int:
    """Long loops count their own trips. The result is positive, so that even an empty loop comes to a poll."""
    total = 1
    for op in region.ops:
        if op.name not in (*_LOOPS, "if"):
            total += _work_of_op(op)
        elif not is_long(op):
            total += (_trips(op) or 1) * sum(map(work_outside_long_loops, op.regions))
    return min(total, _MOST_WORK)


def work_of(region: Region) -> int:
    return min(sum(map(_work_of_op, region.ops)), _MOST_WORK)


def _work_of_op(op: Op) -> int:
    if op.name in (*_LOOPS, "if"):
        return (_trips(op) or _UNKNOWN_TRIPS) * sum(map(work_of, op.regions))
    if op.name == "dot":
        return math.prod(op.result.shape) * op.operands[0].shape[-1] // 2
    if op.name in ("constant", "broadcast", "reshape"):
        return 0
    elements = max((math.prod(value.shape) for value in (*op.operands, *op.results)), default=1)
    return max(elements, 16) * _COSTS.get(op.name, 1)


def _trips(op: Op) -> int | None:
    """At most how often the op's regions run, if that is known."""
    if op.name == "for":
        start, stop, step = (value.constant for value in op.operands[:3])
        if start is not None and stop is not None and step is not None and step > 0:
            return int(max(stop - start, 0) // step) + 1
    return None if op.name in _LOOPS else 1


def _watches(op: Op) -> bool:
    return op.name in ("atomic", "compare_exchange") or op.attributes.get("volatile", False)
