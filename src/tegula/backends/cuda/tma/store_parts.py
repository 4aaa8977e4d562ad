"""Cuts a tile that TMA stores: into a share for each warpgroup, and each share into parts that fit a buffer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tegula.backends.cuda.layout.indices import ZERO, Index, Point, moved
from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.tma.tensor_maps import box_rows, driver_order

GROUP = 4 * WARP


class Share(NamedTuple):
    """What a team of threads holds of each band of the tile. A band has every team's share once, along `axis`."""

    teams: int
    axis: int
    layout: Layout


class LikeParts(NamedTuple):
    """Like parts of a share: how many lie along each axis, from where on, and what each looks like."""

    counts: tuple[int, ...]
    origin: Point
    part: SharedTile
    layout: Layout

    def corner(self, number: Index) -> Point:
        corner = self.origin
        for axis in reversed(range(len(corner))):
            number, place = divmod(number, self.counts[axis])
            corner = moved(corner, axis, place * self.part.shape[axis])
        return corner


def share_of_warpgroups(tile: SharedTile, layout: Layout) -> Share | None:
    """If one factor tells the groups apart, and leaves each of them whole boxes."""
    if layout.threads <= GROUP or layout.extents != tile.shape:
        return None
    for axis, factors in enumerate(layout.axes):
        at, outermost = next(((at, factor) for at, factor in enumerate(factors) if factor.stride), (0, Factor(1)))
        if outermost.size * outermost.stride == layout.threads and GROUP % outermost.stride == 0:
            own = layout.with_axis(axis, (Factor(GROUP // outermost.stride, outermost.stride), *factors[at + 1 :]))
            unit = 64 // tile.element.size if axis == tile.axis else 8
            if own.extents[axis] % unit == 0 and box_rows(replace(tile, shape=own.extents)):
                return Share(layout.threads // GROUP, axis, own)
    return None


def cut(tile: SharedTile, layout: Layout, most: int) -> list[LikeParts]:
    """The fewest parts of `most` bytes or less, or else the smallest. Fewer rows than a part has make a last run."""

    def cost(runs: list[LikeParts]) -> tuple[int, ...]:
        first = runs[0].part
        return max(first.size, most), sum(math.prod(run.counts) for run in runs), len(runs), first.row_bytes, first.size

    whole = [LikeParts((1,) * len(tile.shape), (ZERO,) * len(tile.shape), tile, layout)]
    if layout.extents != tile.shape or tile.size <= most:
        return whole
    return min([whole, *_cuts(tile, layout)], key=cost)


def _cuts(tile: SharedTile, layout: Layout) -> Iterator[list[LikeParts]]:
    """Every way to cut that leaves each part the same registers of every thread."""
    across, down = (driver_order(tile) * 2)[:2]
    width = tile.shape[across]
    height = tile.shape[down]
    slab = tile.width // tile.element.size

    def run_of(columns: int, rows: int, count: int, top: int) -> LikeParts | None:
        sides = {down: rows, across: columns}
        counts = {down: count, across: width // columns}
        smaller: Layout | None = layout
        for axis, side in sides.items():
            if smaller and side != tile.shape[axis]:
                smaller = smaller.resized(axis, side)
        if not smaller:
            return None
        part = replace(tile, shape=smaller.extents)
        if not box_rows(part):
            return None
        axes = range(len(tile.shape))
        return LikeParts(
            tuple(counts.get(axis, 1) for axis in axes), moved((ZERO,) * len(axes), down, top), part, smaller
        )

    heights = [height, *range(8, height, 8)] if down != across and height % 8 == 0 else [height]
    for columns, rows in product((each for each in range(slab, width + 1, slab) if width % each == 0), heights):
        count, rest = divmod(height, rows)
        runs = [run_of(columns, rows, count, 0), *([run_of(columns, rest, 1, height - rest)] if rest else [])]
        if None not in runs:
            yield [run for run in runs if run]
