"""Finds the loads of memory that stays as it is while the kernel runs.

They go through the read-only path, `ld.global.nc`, which lets ptxas start them ahead of earlier stores.
"""

from tegula.backends.cuda.schedule.dependences import LOOPS, has_dots
from tegula.backends.cuda.schedule.registers import registers_of
from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.passes.analysis.aliasing import Aliasing, writes

_WITH_BARRIERS = ("reduce", "scan", "mma")
_FEW_REGISTERS = 16
_SMALL_LOAD = 2  # registers


def unchanging_loads(kernel: Kernel) -> set[Op]:
    ops = list(kernel.body.walk())
    used = set(users_of(kernel.body))
    if any(_sees_other_writers(op, used) for op in ops):
        return set()
    aliasing = Aliasing(kernel)
    written = {aliasing.origins(op.operands[0]): op.operands[0] for op in ops if writes(op)}.values()
    carried = {value for loop in ops if loop.name == "for" for value in _wanted_early(loop, kernel)}
    loads = (op for op in ops if op.name == "load" and op["cache"] != ".cv" and op.result not in carried)
    return {load for load in loads if not any(aliasing.may_alias(load.operands[0], pointer) for pointer in written)}


def _wanted_early(loop: Op, kernel: Kernel) -> list[Value]:
    """What is loaded for the next trip, and that ptxas must not put off, as this path would let it.

    Where products come first, it may. That saves registers, and they still hide the wait. In a loop that also stores,
    a small load is better kept ahead of those stores and their barriers.
    """
    carried = loop.regions[0].results
    if not has_dots(loop):
        return carried
    if not any(map(writes, loop.walk())):
        return []
    return [value for value in carried if registers_of(value, kernel) <= _SMALL_LOAD]


def first_load_held_back(kernel: Kernel) -> Op | None:
    """A load that ptxas would move across a store or a barrier, which only this path allows.

    It starts a load early to hide the wait, and puts a large one off to save registers.
    """
    loads = unchanging_loads(kernel)
    ops = list(kernel.body.walk())
    are_large = sum(registers_of(load.result, kernel) for load in loads) > _FEW_REGISTERS
    is_held = are_large and any(op.name in _WITH_BARRIERS for op in ops)
    for op in ops:
        if is_held and op in loads:
            return op
        # The end of one trip comes before the start of the next.
        earlier = op.walk() if op.name in LOOPS else [op]
        is_held = is_held or any(writes(each) or each.name in _WITH_BARRIERS for each in earlier)
    return None


def _sees_other_writers(op: Op, used: set[Value]) -> bool:
    """Whether the op may wait for another kernel, another device or the host, whose writes the loads must then see."""
    if op.name in ("atomic", "compare_exchange"):
        return op.result in used
    return op.name == "await_previous" or op.attributes.get("volatile", False) or op.attributes.get("pure") is False
