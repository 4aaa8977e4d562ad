"""Which elements of an operand each scale covers, and how a product's kernel then applies the scales.

For an operand of 300x512, scales of 300x4 cover 1x128 each. Scales of 3x4 cover 100x128, since 3 divides 300. With 301
rows they would cover 128x128, and those of the last row fewer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.library.planning.operands import Operand

USUAL_BLOCK = 128
_SHALLOWEST_STEP = 32  # the K of one instruction for 8-bit types

Blocks = tuple[int | None, ...]  # for each axis, how many elements a scale covers. None is all


class Scales(NamedTuple):
    array: Operand  # with the operand's rank
    blocks: Blocks

    def transposed(self) -> "Scales":
        return Scales(self.array.transposed(), (*self.blocks[:-2], self.blocks[-1], self.blocks[-2]))

    def with_rank(self, rank: int) -> "Scales":
        shape = (1,) * (rank - len(self.array.shape)) + self.array.shape
        return Scales(self.array.broadcast(shape), (None,) * (rank - len(self.blocks)) + self.blocks)


def blocks_of(shape: Sequence[int], counts: Sequence[int]) -> Blocks:
    """For scales that passed `check_scales`."""
    if not counts:
        return (None,) * len(shape)
    pairs = zip(shape, counts, strict=True)
    return tuple(None if count <= 1 else USUAL_BLOCK if side % count else side // count for side, count in pairs)


def scales_of(array: Operand | None, operand: Operand) -> Scales | None:
    """None also for an empty operand, which no scale changes."""
    if array is None or 0 in operand.shape:
        return None
    return Scales(array, blocks_of(operand.shape, array.shape)).with_rank(len(operand.shape))


class Scaling(NamedTuple):
    """The scales of a, and those of b transposed, so that K is the last axis of both."""

    a: Scales | None
    b: Scales | None
    factor: float | None  # None for a product that has no scales at all

    @property
    def depth(self) -> int:
        """The longest run of K over which no scale changes, or 0 if none ever does."""
        return math.gcd(*(each.blocks[-1] or 0 for each in (self.a, self.b) if each))

    @property
    def kind(self) -> str | None:
        """What the scales that change along K multiply, or "sum" if there are none."""
        if self.factor is None:
            return None
        if not self.depth:
            return "sum"
        return "element" if self.depth % _SHALLOWEST_STEP else "step"

    @property
    def arrays(self) -> tuple[Operand | None, ...]:
        return tuple(each and each.array for each in (self.a, self.b))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The kernels' `scale_layouts` and `factor`."""
        return tuple(each and each.layout for each in self.arrays), 1.0 if self.factor is None else self.factor

    @property
    def keywords(self) -> dict[str, Any]:
        return {"BLOCKS": tuple(each and each.blocks for each in (self.a, self.b)), "SCALING": self.kind}
