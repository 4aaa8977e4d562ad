"""Keeps the promise that a program sees its own accesses in order, although different threads make them.

A barrier goes between two accesses only if they may alias, one writes, and they are not the same thread's. An atomic
that releases comes after every earlier access, and one that acquires before every later one.
"""

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.reductions import crosses_warps
from tegula.backends.cuda.legalize.atomic_orders import acquires, releases
from tegula.backends.cuda.partition.clusters import cooperating_rank
from tegula.backends.cuda.scheduled import TMA_WRITES
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import Aliasing, is_access, writes

# The accesses since the last barrier, each with the loops in whose earlier iterations it may have happened.
_Pending = dict[Op, frozenset[Op]]


def order_global_accesses(kernel: Kernel, layouts: Layouts, addresses: Addresses) -> None:
    _Placer(Aliasing(kernel), layouts, addresses, cooperating_rank(kernel.body)).visit(kernel.body, {})


def _joined(first: _Pending, second: _Pending) -> _Pending:
    return first | {access: loops.union(first.get(access, ())) for access, loops in second.items()}


def _is_plain_access(op: Op) -> bool:
    """TMA is used only on memory that needs no order."""
    return is_access(op) and op.name not in ("copy_block", "copy_window", *TMA_WRITES)


class _Placer:
    def __init__(self, aliasing: Aliasing, layouts: Layouts, addresses: Addresses, rank: Op | None) -> None:
        self.aliasing = aliasing
        self.layouts = layouts
        self.addresses = addresses
        self.rank = rank  # where the threads are those of a whole cluster

    def visit(self, region: Region, pending: _Pending) -> _Pending:
        ops = region.ops
        region.ops = []
        for op in ops:
            if self._synchronizes(op):
                pending = {}
            elif _is_plain_access(op):
                if any(self._conflict(earlier, op, loops) for earlier, loops in pending.items()):
                    Builder(region, op.location).emit("barrier")
                    pending = {}
                pending = _joined(pending, {op: frozenset()})
            elif op.regions:
                repeated = filter(_is_plain_access, op.walk() if op.name in ("for", "while") else ())
                before = _joined(pending, dict.fromkeys(repeated, frozenset([op])))
                regions = op.regions[1:] if op.name == "roles" else op.regions  # a producer only uses TMA
                for inner in regions:
                    pending = _joined(pending, self.visit(inner, before))
            region.ops.append(op)
        return pending

    def _synchronizes(self, op: Op) -> bool:
        """What passes between warps through shared memory brings a barrier with it, though only for its own block."""
        exchanges = op.name == "stage" or (op.name == "reduce" and crosses_warps(op, self.layouts[op]))
        return op.name == "barrier" or (exchanges and not self.rank)

    def _conflict(self, earlier: Op, later: Op, loops: frozenset[Op]) -> bool:
        if acquires(earlier) or releases(later):
            return earlier is not later or bool(later.result.shape)
        first = earlier.operands[0]
        second = later.operands[0]
        if not (writes(earlier) or writes(later)) or not self.aliasing.may_alias(first, second):
            return False
        layout = self.layouts[later]
        if first.shape != second.shape or self.addresses.form(first) != self.addresses.form(second):
            return True
        if self.rank and not self._is_split(second):
            return True
        # The same addresses in the same layout are the same thread's, unless threads share an element or an address.
        shared = layout.owner != layout.thread and not (writes(earlier) and writes(later))
        strides = [self.addresses.stride(second, axis) for axis, side in enumerate(second.shape) if side > 1]
        if layout != self.layouts[earlier] or shared or any(stride is None or stride == 0 for stride in strides):
            return True
        # Rows may overlap. Those of a store do not where its mask is true, but another mask may reach further.
        if len(strides) > 1 and earlier.operands[1] is not later.operands[1]:
            return True
        # In another trip, the same address must be this thread's again, or the tile must have moved past itself.
        advances = [self.addresses.advance(second, loop) if loop.name == "for" else None for loop in loops]
        if all(advance == 0 for advance in advances):
            return False
        if strides != [1] or len(advances) != 1 or advances[0] is None:
            return True
        side = max(second.shape) * (self.rank["blocks"] if self.rank else 1)
        return abs(advances[0].constant or 0) < side

    def _is_split(self, pointer: Value) -> bool:
        """Whether each block of the cluster has its own part of the pointers."""
        for atom in self.addresses.form(pointer).atoms():
            value = atom.value
            while value and (op := value.made_by("cast", "and")):
                value = op.operands[0]
            if value and value.op is self.rank:
                return True
        return False
