"""Estimates how many registers a program's tiles take, before they have layouts."""

import math

from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS
from tegula.ir.types import I1, Pointer
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import defined_in

_WORD = 4  # bytes


def footprint(kernel: Kernel) -> int:
    """The most 32-bit words that a program's threads hold between them at one time.

    A tile that is made from smaller ones, such as an outer product, is used up as it is made, and counts half.
    """
    largest = max((math.prod(tile.shape) for op in kernel.body.walk() for tile in op.operands), default=0)
    return max(_peak(kernel.body, _held_tiles(kernel), set()), largest // 2)


def _is_streamed(op: Op) -> bool:
    """Whether ptxas can take one element through a chain of such ops before it starts on the next."""
    return OPS[op.name].elementwise or op.name in ("constant", "arange", *REARRANGING)


def _held_tiles(kernel: Kernel) -> dict[Value, int]:
    """The words of each tile whose elements all differ, as a load's do. Masks and pointers rarely live long."""
    words: dict[Value, int] = {}
    for op in kernel.body.walk():
        sources = [words[operand] for operand in op.operands if operand in words]
        if op.name == "broadcast" or (_is_streamed(op) and not sources):
            continue
        arguments = [argument for region in op.regions for argument in region.arguments]
        for tile in op.results + arguments:
            if tile.shape and tile.element != I1 and not isinstance(tile.element, Pointer):
                words[tile] = math.prod(tile.shape) * tile.element.size // _WORD
                if op.name == "cast":  # ptxas widens an element only when it is needed
                    words[tile] = min(words[tile], sources[0])
    return words


def _peak(region: Region, words: dict[Value, int], live_after: set[Value]) -> int:
    live = live_after | (words.keys() & region.results)
    peak = 0
    for op in reversed(region.ops):
        if not _is_streamed(op):
            peak = max(peak, sum(words[tile] for tile in live))
        live -= set(op.results)
        outer = words.keys() & _read_from_outside(op)
        for inner in op.regions:
            peak = max(peak, _peak(inner, words, live | outer))
        live |= outer | (words.keys() & op.operands)
    return peak


def _read_from_outside(op: Op) -> set[Value]:
    """What the op's regions read and do not make."""
    reads: set[Value] = set()
    for region in op.regions:
        reads.update(region.results, *(inner.reads() for inner in region.ops))
    return reads - defined_in(op)
