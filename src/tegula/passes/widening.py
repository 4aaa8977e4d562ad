"""Computes addresses and their masks in 64 bits, for kernels that are given an array of 2^31 elements or more.

Each value on the way to an address gets a wide twin, so other uses of the same value keep their type. The way ends
at bitwise operations, narrowing casts, loads, and what hashes.py takes for a hash: that still wraps, as in Triton.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tegula.ir.builder import Builder
from tegula.ir.location import UNKNOWN
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.types import I1, I32, I64, Type
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.hashes import find_hashes
from tegula.passes.common_subexpressions import eliminate_common_subexpressions

_ARITHMETIC = ("add", "sub", "mul", "div", "rem", "min", "max", "compare", "select", "hint")
_SHAPES = ("constant", "arange", "broadcast", "reshape", "transpose", "slice", "concat")


def widen_offsets(kernel: Kernel) -> None:
    if not kernel.options.wide_offsets:
        return
    eliminate_common_subexpressions(kernel)  # a hash that is written twice is a hash both times
    places = {op: place for op in kernel.body.walk() if (place := _indices_of(op))}
    indices = [value for op, place in places.items() for value in op.operands[place]]
    twins = _Twins(kernel.body, find_hashes(kernel, indices))
    for op, place in places.items():
        op.operands[place] = map(twins.wide, op.operands[place])
    twins.insert(kernel.body)


def _indices_of(op: Op) -> slice | None:
    """The operands that say which elements it reaches."""
    if op.name in ("offset", "load", "store", "atomic"):
        return slice(1, 2)
    if op.name in ("block_load", "block_store", "window_load", "window_store"):
        return slice(1, len(op.operands) - (not op.results))
    return None


def _is_repeated(op: Op) -> bool:
    """Whether the op's twin is made from its operands' twins."""
    element = op.results[0].element
    if op.name == "cast":
        return (op.operands[0].element, element) == (I32, I64)
    return element in (I1, I32, I64) and (
        op.name in _ARITHMETIC + _SHAPES or (op.name in ("and", "or", "xor") and element == I1)
    )


class _Twins:
    def __init__(self, body: Region, hashes: set[Value]) -> None:
        self.hashes = hashes
        self.merges = merges(body)
        self.owners = {value: (op, region) for op in body.walk() for region in op.regions for value in region.arguments}
        self.body = body
        self.twins: dict[Value, Value] = {}
        self.added: dict[Op | Region, Region] = defaultdict(Region)  # after an op, or at a region's start
        self.unfinished: list[Callable[[], None]] = []

    def insert(self, body: Region) -> None:
        while self.unfinished:
            self.unfinished.pop(0)()
        for region in list(body.regions()):
            region.ops = self.added[region].ops + [each for op in region.ops for each in (op, *self.added[op].ops)]

    def wide(self, value: Value) -> Value:
        pending = [value]  # not recursive, since an unrolled loop makes chains of any length
        while pending:
            top = pending[-1]
            sources = top.op.operands if top.op and top not in self.twins and self._repeats(top) else []
            if missing := [each for each in sources if each not in self.twins]:
                pending += missing[::-1]
            elif pending.pop() not in self.twins:
                self.twins[top] = self._make(top) if top.element in (I1, I32, I64) else top
        return self.twins[value]

    def _repeats(self, value: Value) -> bool:
        return bool(value.op and value not in self.hashes and _is_repeated(value.op))

    def _make(self, value: Value) -> Value:
        owner, region = self.owners.get(value, (None, self.body))
        op = value.op
        type = Type(I1 if value.element == I1 else I64, value.shape)
        place = op or owner
        builder = Builder(self.added[op or region], place.location if place else UNKNOWN)
        if value in self.hashes:
            return builder.cast(value, I64)
        if value in self.merges and place:
            return self._carry(place, value, type)
        if owner and owner.name == "for":
            return self._count_wide(owner, builder)
        if op and self._repeats(value):
            if op.name == "cast":
                return self.wide(op.operands[0])
            twin = builder.value(op.name, [self.wide(operand) for operand in op.operands], type, **op.attributes)
            twin.name = value.name
            return twin
        return builder.cast(value, I64) if value.element == I32 else value

    def _count_wide(self, loop: Op, builder: Builder) -> Value:
        body = loop.regions[0]
        narrow = body.arguments[0]
        body.arguments[0] = Value(Type(I64), body.arguments[0].name)
        loop.operands[:3] = map(self.wide, loop.operands[:3])
        builder.region.ops.append(Op("cast", body.arguments[:1], [narrow], {"rounding": "nearest"}, [], loop.location))
        return body.arguments[0]

    def _carry(self, op: Op, value: Value, type: Type) -> Value:
        """Adds one more result to a loop or a branch. What it yields is widened later, as that may lead back here."""
        if op.name == "for" and op.regions[0].arguments[0].element == I32:
            self.wide(op.regions[0].arguments[0])  # a carried offset is right only if the number of trips is
        holders = [op.results] if op.name == "if" else [op.results, *(region.arguments for region in op.regions)]
        from_end = next(values.index(value) - len(values) for values in holders if value in values)
        for values in holders:
            old = values[from_end]
            new = Value(type, value.name, op if values is op.results else None)
            values.append(new)
            self.twins[old] = new
        lists = [region.results for region in op.regions] if op.name == "if" else [op.operands, op.regions[-1].results]
        for values, source in zip(lists, self.merges[value], strict=True):
            self.unfinished.append(partial(self._append, values, source))
        return self.twins[value]

    def _append(self, values: list[Value], source: Value) -> None:
        values.append(self.wide(source))
