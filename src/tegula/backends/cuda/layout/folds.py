"""Deals out the tiles that are reduced or scanned so that the folded axis crosses as few threads as it can.

Memory cares only about the first bytes along the contiguous axis, so the other digits of a coalesced layout may trade
places. A sum down the columns of 64x64 floats then needs no barrier:

    rows    = 8 registers x 4 warps x 2 lanes         8 registers x 8 lanes
    columns = 16 lanes x 4 registers            ->    4 warps x 4 lanes x 4 registers
"""

import math
from collections.abc import Container, Iterator

from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.types import Shape
from tegula.passes.analysis.aliasing import is_access

# The neighbouring bytes that a warp's access keeps, if it is as frequent as the fold, and if it is rarer.
_LINE = 64
_SECTOR = 32
_MUCH_LARGER = 8  # times


def _with_depths(region: Region, depth: int = 0) -> Iterator[tuple[Op, int]]:
    for op in region.ops:
        yield op, depth
        for inner in op.regions:
            yield from _with_depths(inner, depth + (op.name in ("for", "while")))


class Folds:
    """Tiles of one shape mostly come to share a layout, so the shape stands for them all."""

    def __init__(self, body: Region, placed: Container[Value | Op]) -> None:
        self.folds: dict[Shape, list[tuple[Op, int]]] = {}  # each with the number of loops around it
        self.access_depths: dict[Shape, int] = {}
        for op, depth in _with_depths(body):
            if op.name in ("reduce", "scan") and op.operands[0] not in placed:
                self.folds.setdefault(op.operands[0].shape, []).append((op, depth))
            elif is_access(op):
                shape = op.operands[0].shape
                self.access_depths[shape] = max(depth, self.access_depths.get(shape, 0))

    def leading(self, accessed: int) -> list[Value]:
        """The folded tiles that should choose before an access of so many elements, which can as well follow them."""
        shapes = [shape for shape in self.folds if math.prod(shape) >= _MUCH_LARGER * accessed]
        return [op.operands[0] for shape in shapes for op, _ in self.folds[shape]]

    def suited(self, layout: Layout, tile: Value, contiguous: int) -> Layout:
        """A layout that accesses memory about as well, and folds better."""
        folds = self.folds.get(tile.shape, [])
        deepest = max((depth for _, depth in folds), default=0)
        frequent = [op for op, depth in folds if depth == deepest]
        access_depth = self.access_depths.get(tile.shape, -1)
        if not folds or access_depth > deepest:
            return layout
        axes = {op["axis"] for op in frequent}
        if len(axes) == 1:
            neighbours = (_LINE if access_depth == deepest else _SECTOR) // tile.scalar.size
            layout = _within_warps(layout, min(axes), contiguous, max(neighbours, layout.run(contiguous)))
        # With a thread's rows as neighbours, a scan shuffles only their total, and their factors load as a vector.
        wants_runs = access_depth < deepest or any(op.name == "scan" for op in frequent)
        if wants_runs and tile.shape[contiguous] * tile.scalar.size >= _SECTOR:
            for axis in set(range(len(tile.shape))) - {contiguous}:
                layout = layout.with_axis(axis, sorted(layout.axes[axis], key=lambda factor: not factor.stride))
        return layout


def _within_warps(layout: Layout, axis: int, contiguous: int, neighbours: int) -> Layout:
    """Trades the axis's warps for other axes' registers or lanes, if they have enough beyond the first neighbours."""
    if math.prod(layout.extents).bit_count() != 1:
        return layout
    digits = [_binary_digits(factors) for factors in layout.axes]
    warps = [at for at, digit in enumerate(digits[axis]) if digit.stride >= WARP]
    offers = []
    for other, own in enumerate(digits):
        kept = neighbours.bit_length() - 1 if other == contiguous else 0
        offers += [(other, at) for at in range(len(own) - kept) if other != axis and own[at].stride < WARP]
    if len(offers) < len(warps):
        return layout
    offers.sort(key=lambda place: digits[place[0]][place[1]].stride > 0)
    for mine, (other, theirs) in zip(warps, offers, strict=False):
        digits[axis][mine], digits[other][theirs] = digits[other][theirs], digits[axis][mine]
    # In order, the lanes make one factor.
    lanes = iter(sorted((digit for digit in digits[axis] if digit.stride), reverse=True))
    digits[axis] = [next(lanes) if digit.stride else digit for digit in digits[axis]]
    return Layout.build(digits, layout.threads)


def _binary_digits(factors: tuple[Factor, ...]) -> list[Factor]:
    return [Factor(2, stride << bit) for size, stride in factors for bit in reversed(range(size.bit_length() - 1))]
