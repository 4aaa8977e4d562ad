"""Tells the int32 arithmetic that is meant to wrap from the indices that have only outgrown their type.

A sum or a product that just moves a pointer is an index, since wrapping would leave the array. One that is first
divided, compared or cut into bits can come back into bounds, so its wrapping is part of the kernel's meaning:

    x + row * stride + column                 an index
    x + (key * 1103515245 + 12345) % rows     the dividend is a hash
    x + (pid * 1024 + arange(1024)) // width  an index all the same: it counts positions that the launch visits

So is what a kernel compares with a size that needs 64 bits.
"""

from collections.abc import Iterable

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import I32, I64, MOST_ELEMENTS
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.recompute import REARRANGING

_COPIES = (*REARRANGING, "hint")
_FOLDING = ("div", "rem", "and", "or", "xor", "shr")
_ORDERING = ("compare", "min", "max")


def find_hashes(kernel: Kernel, indices: Iterable[Value]) -> set[Value]:
    """The int32 values behind the indices that must keep their 32 bits."""
    sources = merges(kernel.body)
    counts = _counts(kernel, sources)
    hashes: set[Value] = set()
    for op in _arithmetic_behind(indices, sources):
        operands = [_original(value) for value in op.operands]
        if op.name in _FOLDING or (op.name in _ORDERING and not _has_wide_size(kernel, operands)):
            hashes.update(value for value in operands if value.element == I32 and value not in counts)
    return hashes


def _original(value: Value) -> Value:
    """What it is a view or a wider copy of."""
    while op := value.made_by(*_COPIES, "cast"):
        if op.name == "cast" and (op.operands[0].element, value.element) != (I32, I64):
            break
        value = op.operands[0]
    return value


def _arithmetic_behind(values: Iterable[Value], sources: dict[Value, list[Value]]) -> set[Op]:
    found = set()
    seen = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) in seen or not value.element.is_integer:
            continue
        seen.add(value)
        if value in sources:
            pending += sources[value]
        elif value.op:
            found.add(value.op)
            pending += value.op.operands
    return found


def _has_wide_size(kernel: Kernel, operands: list[Value]) -> bool:
    """Whether one of them is a 64-bit argument or constant, or a product of arguments."""

    def is_given(value: Value) -> bool:
        product = _original(value).made_by("mul")
        return all(map(is_given, product.operands)) if product else _original(value) in kernel.parameters

    def is_wide_size(value: Value) -> bool:
        if value.constant is not None:
            return I32.wrap(value.constant) != value.constant
        return (value.element == I64 or bool(value.made_by("mul"))) and is_given(value)

    return any(map(is_wide_size, operands))


def _counts(kernel: Kernel, sources: dict[Value, list[Value]]) -> set[Value]:
    """The values that number a launch's programs, iterations or elements, and so pass 2^31 only if it is that large."""
    ops = list(kernel.body.walk())
    sides = {op.result.shape[0] for op in ops if op.name == "arange"} - {1}
    counters = {op.regions[0].arguments[0] for op in ops if op.name == "for"}

    def is_block_size(value: Value) -> bool:
        size = int(abs(_original(value).constant or 0))
        is_whole_tiles = size.bit_count() == 1 or any(size % side == 0 for side in sides)
        return bool(_original(value).made_by("num_programs")) or (0 < size <= MOST_ELEMENTS and is_whole_tiles)

    def is_count(op: Op, counts: set[Value]) -> bool:
        if op.name == "constant":
            return abs(op["value"]) <= MOST_ELEMENTS
        if op.name == "mul":
            return counts.issuperset(op.operands) and any(map(is_block_size, op.operands))
        if op.name in ("div", "rem", *_COPIES):
            return op.operands[0] in counts
        if op.name in ("min", "max"):
            return not counts.isdisjoint(op.operands)
        if op.name in ("add", "sub", "select"):
            return counts.issuperset(op.operands[-2:])
        return op.name in ("program_id", "num_programs", "arange")

    # Every carried value is supposed to be a count, until what it may be shows otherwise.
    carried = set(sources)
    while True:
        counts = counters | carried
        for op in ops:
            if len(op.results) == 1 and not op.regions and is_count(op, counts):
                counts.add(op.result)
        confirmed = {value for value in carried if counts.issuperset(sources[value])}
        if confirmed == carried:
            return counts
        carried = confirmed
