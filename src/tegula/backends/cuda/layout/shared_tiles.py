"""Where a tile's elements lie in shared memory: the way that TMA writes and `wgmma` reads.

The tile is cut along its contiguous axis into slabs of 128, 64 or 32 bytes. Each slab holds all the rows. Within it,
16-byte chunks are swizzled by the row's number, so that 8 rows of one chunk lie in different banks.
"""

import math
from dataclasses import dataclass, replace

from tegula.backends.cuda.layout.indices import ZERO, Index, Point, placed
from tegula.ir.types import Element, Shape


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def plus(*terms: object) -> str:
    """C++ for a sum, without its zeros."""
    return " + ".join(text for text in map(str, terms) if text != "0") or "0"


@dataclass(frozen=True)
class SharedTile:
    element: Element
    shape: Shape
    axis: int  # the contiguous one
    swizzled: bool = True  # otherwise the rows simply follow each other
    start: str = "0"  # C++ for its offset in the block's shared memory
    widest: int = 128  # bytes of a slab
    slab_rows: int = 0  # of a taller tile that this one is some rows of

    @property
    def row_bytes(self) -> int:
        return round_up(self.shape[self.axis] * self.element.size, 32 if self.swizzled else self.element.size)

    @property
    def width(self) -> int:
        """Of a slab, in bytes."""
        return math.gcd(self.row_bytes, self.widest) if self.swizzled else self.row_bytes

    @property
    def rows(self) -> int:
        return round_up(math.prod(self.shape) // self.shape[self.axis], 8 if self.swizzled else 1)

    @property
    def slab_bytes(self) -> int:
        return (self.slab_rows or self.rows) * self.width

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def alignment(self) -> int:
        return 8 * self.width if self.swizzled else 16

    def at(self, start: int | str) -> "SharedTile":
        return replace(self, start=str(start))

    def part(self, number: int, count: int, along: int) -> tuple["SharedTile", Point]:
        """One of `count` equal parts along an axis, and its corner."""
        along %= len(self.shape)
        side = self.shape[along] // count
        corner = placed((ZERO,) * len(self.shape), along, ZERO + number * side)
        shape = (*self.shape[:along], side, *self.shape[along + 1 :])
        return replace(self, shape=shape, slab_rows=self.rows, start=plus(self.start, self.unswizzled(corner))), corner

    def _parts(self, point: Point) -> tuple[Index, Index, Index]:
        """The slab, the row, and the byte in it. Points in a layout's padding wrap around, and so stay in the tile."""
        row = ZERO
        for axis, (index, side) in enumerate(zip(point, self.shape, strict=True)):
            row = row if axis == self.axis else row * side + index
        slab, byte = divmod(point[self.axis] * self.element.size % self.row_bytes, self.width)
        return slab, row % self.rows, byte

    def unswizzled(self, point: Point) -> Index:
        """The offset that a `wgmma` descriptor or a TMA box starts from."""
        slab, row, byte = self._parts(point)
        return slab * self.slab_bytes + row * self.width + byte

    def offset(self, point: Point) -> str:
        slab, row, byte = self._parts(point)
        flips = row // (128 // self.width) % (self.width // 16) * 16 if self.swizzled else ZERO
        if flips == ZERO:
            return str(self.unswizzled(point))
        return f"{slab * self.slab_bytes + row * self.width} + (({byte}) ^ ({flips}))"

    def address(self, point: Point) -> str:
        return plus(self.start, self.offset(point))
