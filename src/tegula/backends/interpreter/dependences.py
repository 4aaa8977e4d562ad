"""What values are made from: which integers reach an address, which arguments are written, what steers a loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS, effects_of
from tegula.ir.types import Pointer
from tegula.passes.analysis.flow import merges

# These only move elements, so they move what is known about the elements in the same way.
MOVERS = frozenset({"broadcast", "reshape", "transpose", "slice", "concat", "select", "gather", "hint"})
_PLAIN_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "rem", "min", "max", "offset", "for", "while", "if"})


def keeps_magnitude(op: Op) -> bool:
    """False for bitwise ops, and casts that narrow or only drop the sign: a hash that wraps before one is meant to."""
    if op.name == "cast":
        source = op.operands[0].element
        target = op.result.element
        return source.is_integer and target.is_integer and target.bits >= source.bits + (not target.is_signed)
    return op.name in MOVERS or op.name in _PLAIN_ARITHMETIC


class Dependences:
    def __init__(self, kernel: Kernel) -> None:
        self.ops = list(kernel.body.walk())
        self.sources: dict[Value, list[Value]] = defaultdict(list, merges(kernel.body))
        for op in self.ops:
            if op.name not in ("for", "while", "if"):
                self.sources.update((result, list(op.reads())) for result in op.results)

    def behind(self, roots: Iterable[Value], follows: Callable[[Value], bool]) -> set[Value]:
        """The roots and all that they are made from, looking only through the values that `follows` accepts."""
        pending = list(roots)
        found = set(pending)
        while pending:
            value = pending.pop()
            if follows(value):
                fresh = set(self.sources[value]) - found
                found |= fresh
                pending += fresh
        return found

    def on_the_way_to_addresses(self) -> set[Value]:
        offsets = (op.operands[1] for op in self.ops if op.name == "offset")
        return self.behind(offsets, lambda value: not value.op or keeps_magnitude(value.op))

    def written(self) -> set[Value] | None:
        """The pointers that may be written through, or None if that could be any."""
        targets = (op.operands[0] for op in self.ops if op.operands and "write" in OPS[op.name].effects)
        found = self.behind(targets, lambda value: isinstance(value.element, Pointer))
        pointers = {value for value in found if isinstance(value.element, Pointer)}
        casts = (op for value in pointers if (op := value.made_by("bitcast")))
        return pointers if all(isinstance(op.operands[0].element, Pointer) for op in casts) else None

    def steering(self, loop: Op) -> list[bool]:
        """For each value that a `while` carries, whether it bears on what the loop does. A count of spins does not."""
        inside = {value for op in loop.walk() if op is not loop for value in op.results}
        inside.update(value for region in loop.regions for inner in region.regions() for value in inner.arguments)
        roots = []
        for op in loop.walk():
            if op.name == "while":
                roots += op.regions[0].results
            elif op.name in ("if", "for"):
                roots += op.operands[:3]
            elif op.name != "print" and effects_of(op):
                roots += op.operands
        found = self.behind(roots, inside.__contains__)
        return [not found.isdisjoint(pair) for pair in zip(*(region.arguments for region in loop.regions), strict=True)]
