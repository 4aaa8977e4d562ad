"""A region's dependence graph, read backwards and forwards, within one trip of a loop and across trips."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tegula.ir.builder import Builder
from tegula.ir.nodes import Op, Region, Value
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.recompute import REARRANGING

DOTS = ("dot", "mma")
LOOPS = ("for", "while")


def behind(values: Iterable[Value], within: list[Op]) -> list[Op]:
    """The ops of a list that the values are computed from, in order."""
    needed = set(values)
    found = []
    for op in reversed(within):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.reads())
    return found[::-1]


def downstream(values: Iterable[Value], within: list[Op]) -> list[Op]:
    """The ops of a list that are computed from the values, in order."""
    reached = set(values)
    found = []
    for op in within:
        if not reached.isdisjoint(op.reads()):
            found.append(op)
            reached.update(op.results)
    return found


def reached_from(source: Value, body: Region) -> set[Value]:
    """The values anywhere in a kernel that are computed from the source, in any trip."""
    successors: dict[Value, list[Value]] = {}
    for op in body.walk():
        # A loop's results come from what it carries, and depend on its bounds.
        if op.name == "while":
            continue
        operands = op.operands[:3] if op.name == "for" else op.operands
        for operand in operands:
            successors.setdefault(operand, []).extend(op.results)
    for merged, sources in merges(body).items():
        for value in sources:
            successors.setdefault(value, []).append(merged)
    reached = {source}
    pending = [source]
    while pending:
        found = set(successors.get(pending.pop(), ())) - reached
        reached |= found
        pending += found
    return reached


def operands_of(ops: Iterable[Op]) -> list[Value]:
    return [value for op in ops for value in op.operands]


def readers(tiles: Iterable[Value], within: list[Op]) -> list[Op]:
    """The ops of a list that read the tiles' elements, directly or through views."""
    views = set(tiles)
    found: list[Op] = []
    for op in within:
        for inner in op.walk():
            if views.isdisjoint(inner.operands):
                continue
            if inner.name in REARRANGING and inner.result.shape:
                views.add(inner.result)
            elif op not in found[-1:]:
                found.append(op)
    return found


def viewed_tile(value: Value) -> Value:
    while view := value.made_by(*REARRANGING):
        value = view.operands[0]
    return value


def is_innermost(loop: Op) -> bool:
    return not any(op.name in LOOPS for region in loop.regions for op in region.walk())


def has_dots(op: Op) -> bool:
    return any(inner.name in DOTS for inner in op.walk())


class Nesting:
    """Which region holds each op, and which op each region."""

    def __init__(self, body: Region) -> None:
        self.region_of = {op: region for region in body.regions() for op in region.ops}
        self.owner_of = {region: op for op in self.region_of for region in op.regions}

    def loops_around(self, op: Op) -> list[Op]:
        """Innermost first."""
        loops = []
        while owner := self.owner_of.get(self.region_of[op]):
            if owner.name in LOOPS:
                loops.append(owner)
            op = owner
        return loops


@dataclass
class Slice:
    """The part of a `for` loop that some of its values depend on. It can run apart from the rest, on any trip.

    In `for t in range(n): x = load(p + at); at += load(jumps + t)`, the slice of x's address carries `at`, and holds
    the load of the jump.
    """

    body: Region
    ops: list[Op]
    carried: list[int]  # places among the values that the loop carries

    @staticmethod
    def of(loop: Op, values: list[Value]) -> "Slice":
        body = loop.regions[0]
        carried: list[int] = []
        while True:
            roots = [*values, *(body.results[at] for at in carried)]
            ops = behind(roots, body.ops)
            read = {*roots, *(value for op in ops for value in op.reads())}
            needed = [at for at, argument in enumerate(body.arguments[1:]) if argument in read]
            if needed == carried:
                return Slice(body, ops, carried)
            carried = needed

    def run(self, builder: Builder, trip: Value, state: Sequence[Value] = ()) -> dict[Value, Value]:
        """Emits a copy for one trip, which starts with that state. Gives the copy of each value."""
        copies = {self.body.arguments[0]: trip}
        for at, value in zip(self.carried, state, strict=True):
            copies[self.body.arguments[1 + at]] = value
        builder.region.ops += [op.copy(copies) for op in self.ops]
        return copies

    def state_after(self, copies: dict[Value, Value]) -> list[Value]:
        results = [self.body.results[at] for at in self.carried]
        return [copies.get(value, value) for value in results]


def carry(loop: Op, initial: Value) -> Value:
    """Makes a `for` carry one more value, and gives its argument. The caller appends what the body yields for it."""
    argument = Value(initial.type, initial.name)
    loop.operands.append(initial)
    loop.regions[0].arguments.append(argument)
    loop.results.append(Value(initial.type, initial.name, loop))
    return argument
