"""Gathers in which each element takes the one whose index differs in some bits, as the steps of a sort do.

With constant bits, the partner is a known register of a known thread, and most steps need no shared memory. So a short
loop that counts through such bits is unrolled.
"""

import math

from tegula.backends.cuda.layout.indices import Index, IndexVariable
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.views import viewed
from tegula.backends.cuda.schedule.dependences import behind
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.passes.rewriting import rewrite
from tegula.passes.simplify import simplify

_MOST_TRIPS = 12  # the stages of a sort of 4096
_MOST_REGISTERS = 16  # beyond which the unrolled steps take ptxas too long


def flipped_bits(gather: Op) -> Value | None:
    """What the gather's indices are each element's own index xor, along an axis whose side is a power of two."""
    source, indices = gather.operands
    xor = indices.made_by("xor")
    if not xor or source.shape != indices.shape or source.shape[gather["axis"]].bit_count() != 1:
        return None
    point = tuple(Index.of(IndexVariable(f"axis{axis}", side)) for axis, side in enumerate(indices.shape))
    own, bits = xor.operands
    tile, place = viewed(own, point)
    return bits if tile.made_by("arange") and place == (point[gather["axis"]],) else None


def unroll_butterflies(kernel: Kernel) -> None:
    most = _MOST_REGISTERS * kernel.options.num_warps * WARP

    def unrolled(builder: Builder, op: Op) -> list[Value] | None:
        return _unroll(builder, op) if _counts_through_bits(op, most) else None

    # An inner loop's trips are known only once the outer one is unrolled.
    while any(_counts_through_bits(op, most) for op in kernel.body.walk()):
        rewrite(kernel.body, unrolled)
        simplify(kernel)


def _counts_through_bits(loop: Op, most_elements: int) -> bool:
    if loop.name != "for" or (loop.operands[0].constant, loop.operands[2].constant) != (0, 1):
        return False
    trips = loop.operands[1].constant
    if trips is None or trips > _MOST_TRIPS:
        return False
    ops = list(loop.regions[0].walk())
    gathers = [op for op in ops if op.name == "gather" and math.prod(op.result.shape) <= most_elements]
    bits = [value for value in map(flipped_bits, gathers) if value]
    return any(loop.regions[0].arguments[0] in op.operands for op in behind(bits, ops))


def _unroll(builder: Builder, loop: Op) -> list[Value]:
    counter, *arguments = loop.regions[0].arguments
    carried = loop.operands[3:]
    for trip in range(int(loop.operands[1].constant or 0)):
        copies = {counter: builder.like(trip, counter), **dict(zip(arguments, carried, strict=True))}
        builder.region.ops += [op.copy(copies) for op in loop.regions[0].ops]
        carried = [copies.get(value, value) for value in loop.regions[0].results]
    return carried
