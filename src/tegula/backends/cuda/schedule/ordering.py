"""Which ops a load may not be started before.

An atomic that acquires, or a barrier, makes the writes of other threads visible. Those threads run the same kernel, so
it holds back only loads of arrays that the kernel may write. A program that polls is different: it may be waiting for
another kernel or another GPU, which can write anything.
"""

from tegula.backends.cuda.schedule.dependences import behind
from tegula.ir.nodes import Kernel, Op
from tegula.passes.analysis.aliasing import Aliasing, is_access, writes

_ATOMICS = ("atomic", "compare_exchange")


def acquires_or_releases(op: Op) -> bool:
    return op.name in _ATOMICS and op["order"] != "relaxed"


def _is_unpredictable(op: Op) -> bool:
    return op.attributes.get("volatile", False) or op.attributes.get("pure") is False


def orders_memory(op: Op) -> bool:
    """Whether what follows the op may depend on other programs' or threads' accesses, or the other way round."""
    return _is_unpredictable(op) or op.name == "barrier" or acquires_or_releases(op)


class Ordering:
    def __init__(self, kernel: Kernel) -> None:
        self.aliasing = Aliasing(kernel)
        ops = list(kernel.body.walk())
        self._stores = [op for op in ops if writes(op)]
        self._polls = any(map(_is_unpredictable, ops)) or _branches_on_an_atomic(ops)

    def may_be_written(self, load: Op) -> bool:
        return any(self.aliasing.may_alias(store.operands[0], load.operands[0]) for store in self._stores)

    def holds_back(self, op: Op, load: Op) -> bool:
        """Whether the load has to see what other threads did before the op."""
        return orders_memory(op) and (self._polls or self.may_be_written(load))

    def obstacle(self, ops: list[Op], passed: list[Op]) -> str:
        """Why the loads among the ops cannot be moved in front of the passed ones, if they cannot."""
        loads = [op for op in ops if is_access(op)]
        for op in passed:
            for load in loads:
                if self.holds_back(op, load):
                    return f"the {op.name} at {op.location} orders it"
                if writes(op) and self.aliasing.may_alias(op.operands[0], load.operands[0]):
                    return f"the {op.name} at {op.location} may write what it reads"
        return ""


def _branches_on_an_atomic(ops: list[Op]) -> bool:
    if not any(op.name in _ATOMICS for op in ops):
        return False
    conditions = [op.operands[0] for op in ops if op.name == "if"]
    deciding = behind(conditions, ops) + [op for op in ops if op.name == "while"]
    return any(inner.name in _ATOMICS for op in deciding for inner in op.walk())
