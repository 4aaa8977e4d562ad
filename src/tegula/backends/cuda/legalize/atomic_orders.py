"""Takes from each atomic the half of its order that orders nothing.

Atomics acquire and release by default, and most only add up results. Each half costs a fence and a barrier.

- Acquiring matters only to a program that can learn how far others have come, and then touches memory again.
- Releasing matters only if an access may still be under way. A load that the atomic is computed from is not. Only
  other threads' parts of it may be, which matters if a program that acquires may then write its array.

One atomic gains an order instead. A lock that is taken with a relaxed one works under Triton, whose other atomics
happen to empty L1. So a loop that polls acquires, if the program then loads what other programs write.
"""

from collections.abc import Iterator

from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.passes.analysis.aliasing import Aliasing, is_access, writes
from tegula.passes.analysis.flow import merges

ATOMICS = ("atomic", "compare_exchange")
_ORDERS = {(False, False): "relaxed", (True, False): "acquire", (False, True): "release", (True, True): "acq_rel"}


def acquires(op: Op) -> bool:
    return op.name in ATOMICS and op["order"] in ("acquire", "acq_rel")


def releases(op: Op) -> bool:
    return op.name in ATOMICS and op["order"] in ("release", "acq_rel")


def weaken_orders(kernel: Kernel) -> None:
    """Orders at the system's scope stay, since the host and other GPUs do what this kernel does not show."""
    if not any(op.name in ATOMICS for op in kernel.body.walk()):
        return
    accesses = _AccessOrder(kernel)
    atomics = [op for op in accesses.around if op.name in ATOMICS and op["scope"] != "sys"]
    for op in atomics:
        must_acquire = (acquires(op) and accesses.observe_others and accesses.follow(op)) or accesses.guards_loads(op)
        op.attributes["order"] = _ORDERS[must_acquire, releases(op)]
    is_acquired = any(acquires(op) or _is_opaque(op) or op.attributes.get("volatile") for op in accesses.around)
    harmless = accesses.unchanging if is_acquired else accesses.loads
    for op in atomics:
        must_release = releases(op) and accesses.may_be_under_way(op, harmless)
        op.attributes["order"] = _ORDERS[acquires(op), must_release]


def _is_opaque(op: Op) -> bool:
    return op.name == "inline_asm" and not op["pure"]


def _accesses_in(region: Region, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    for op in region.ops:
        if is_access(op) or _is_opaque(op):
            yield op, around
        for inner in op.regions:
            yield from _accesses_in(inner, (*around, op))


class _AccessOrder:
    def __init__(self, kernel: Kernel) -> None:
        self.around = dict(_accesses_in(kernel.body))  # the loops and branches around each, in program order
        self.merges = merges(kernel.body)
        aliasing = Aliasing(kernel)
        self.users = users_of(kernel.body)
        written = [op.operands[0] for op in self.around if writes(op)]
        flags = [op.operands[0] for op in self.around if op.name in ATOMICS]
        self.loads = loads = {op for op in self.around if is_access(op) and not writes(op)}
        self.unchanging = {op for op in loads if not any(aliasing.may_alias(op.operands[0], each) for each in written)}
        self.observe_others = (
            any(_is_opaque(op) or op.attributes.get("volatile") for op in self.around)
            or any(op.name in ATOMICS and op.result in self.users for op in self.around)
            or any(aliasing.may_alias(op.operands[0], flag) for op in loads for flag in flags)
        )

    def _sharing_a_loop(self, atomic: Op) -> list[Op]:
        loop = next((op for op in self.around[atomic] if op.name != "if"), None)
        return [op for op, around in self.around.items() if loop in around]

    def follow(self, atomic: Op) -> bool:
        return atomic is not next(reversed(self.around)) or bool(self._sharing_a_loop(atomic))

    def guards_loads(self, atomic: Op) -> bool:
        """Whether a `while` reads its result, and a load that follows may find a stale copy of what is written."""
        if atomic.result not in self.users or not any(op.name == "while" for op in self.around[atomic]):
            return False
        ordered = list(self.around)
        later = self.loads.intersection(ordered[ordered.index(atomic) :]) - self.unchanging
        return not all(load.attributes.get("volatile") for load in later)

    def may_be_under_way(self, atomic: Op, harmless: set[Op]) -> bool:
        ordered = list(self.around)
        earlier = {*ordered[: ordered.index(atomic)], *self._sharing_a_loop(atomic)}
        return not (earlier <= harmless and earlier <= self._computed_from(atomic))

    def _computed_from(self, atomic: Op) -> set[Op | None]:
        """The ops that decide whether the atomic runs, and on what."""
        pending = [*atomic.operands, *(value for op in self.around[atomic] for value in op.operands)]
        seen: set[Value] = set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self.merges.get(value, [])
                pending += value.op.operands if value.op else []
        return {value.op for value in seen}
