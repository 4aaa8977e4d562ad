"""Works out in front of a loop what its ops would otherwise divide, or fetch from other threads, in every trip.

A tile without storage is computed by each user, in that user's layout, so the order of ops cannot hoist it. NVRTC
hoists the cheap arithmetic itself. That leaves divisions, and stored tiles that lie in another layout:

    keep (columns % N)      in the layout of the load of b
    keep tokens             in the layout of the load of a
    for each trip: ...
"""

from collections.abc import Iterator

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.indices import Point
from tegula.backends.cuda.layout.layouts import Layout
from tegula.backends.cuda.layout.views import source_point
from tegula.backends.cuda.scheduled import in_shared_memory
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS
from tegula.passes.analysis.recompute import REARRANGING, factored

_MOST_MOVED = 32  # registers for a second copy of a stored tile
_MOST_DIVIDED = 128  # even a spilled quotient costs less than its division


def hoist_terms(kernel: Kernel, layouts: Layouts) -> None:
    if any(op.name in ("for", "while") for op in kernel.body.walk()):
        _Hoister(kernel, layouts).visit(kernel.body)


class _Hoister:
    def __init__(self, kernel: Kernel, layouts: Layouts) -> None:
        self.layouts = layouts
        self.unstored = factored(kernel)
        self.loops: list[dict[tuple[Value, Layout], Op]] = []  # what each open loop keeps, the outermost first
        self.depths: dict[Value, int] = {}  # how many loops lie around each value

    def visit(self, region: Region) -> None:
        self.depths |= dict.fromkeys(region.arguments, len(self.loops))
        ops = region.ops
        region.ops = []
        for op in ops:
            if op.name in ("for", "while"):
                self.loops.append({})
            if self.loops and (layout := self._layout_of(op)):
                self._hoist_for(op, layout)
            for inner in op.regions:
                self.visit(inner)
            if op.name in ("for", "while"):
                region.ops += self.loops.pop().values()
            self.depths |= dict.fromkeys(op.results, len(self.loops))
            region.ops.append(op)

    def _layout_of(self, op: Op) -> Layout | None:
        """In which the op reads its operands, element by element."""
        if OPS[op.name].elementwise:
            return None if op.result in self.unstored else self.layouts.get(op.result)
        return self.layouts.get(op)

    def _hoist_for(self, op: Op, layout: Layout) -> None:
        for value, point in self._costly_terms(op, layout):
            wanted = Layout.visiting(point, layout.threads)
            most = _MOST_DIVIDED if value in self.unstored else _MOST_MOVED
            if wanted and wanted.registers <= most and (value in self.unstored or wanted != self.layouts.get(value)):
                keep = Op("keep", [value], [], {}, [], value.op.location if value.op else op.location)
                self.layouts[self.loops[self.depths[value]].setdefault((value, wanted), keep)] = wanted

    def _costly_terms(self, op: Op, layout: Layout) -> Iterator[tuple[Value, Point]]:
        """The divisions and the stored tiles behind the operands that the innermost loop does not change."""
        start = layout.any_point()
        pending = [(value, start) for value in op.operands if len(value.shape) == len(start)]
        seen = set()
        while pending:
            if (entry := pending.pop()) in seen or not entry[0].shape or in_shared_memory(entry[0]):
                continue
            seen.add(entry)
            value, point = entry
            is_invariant = self.depths[value] < len(self.loops)
            if view := value.made_by(*REARRANGING):
                pending += [(view.operands[0], source_point(view, point))] if view.operands[0].shape else []
            elif is_invariant and (value not in self.unstored or _divides(value)):
                yield entry
            elif value.op and value in self.unstored:
                pending += [(operand, point) for operand in value.op.operands]


def _divides(value: Value) -> bool:
    division = value.made_by("div", "rem")
    return bool(division and value.element.is_integer and division.operands[1].constant is None)
