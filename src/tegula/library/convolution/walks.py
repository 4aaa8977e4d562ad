"""How the kernels walk each spatial axis: where a program reads, where it writes, and which taps lie between.

The features and the image come from one kernel. For the image it reads the features, with the filter's taps in reverse.
A stride then splits the image into phases, each a convolution of stride 1 with some of the taps. With a stride of 2 and
three taps, even pixels take taps 0 and 2 and odd ones tap 1, so no inserted zero is ever multiplied.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula.ir.types import Shape
from tegula.library.convolution.geometry import Axis
from tegula.runtime.arithmetic import cdiv


class Slide(NamedTuple):
    """The operands of `tl.make_window_descriptor` that concern the pixels."""

    sizes: Shape  # the batch, and the spatial sizes
    sides: Shape
    extents: Shape
    steps: Shape
    padding: Shape


class Taps(NamedTuple):
    """Tap i lies at `origin + i * slope` in the window, on each axis."""

    counts: Shape
    origins: Shape
    slopes: Shape


class Phases(NamedTuple):
    strides: Shape
    dilations: Shape
    periods: Shape  # from one of a phase's taps to the next


class AxisWalk(NamedTuple):
    reads: Axis
    writes: Axis
    taps: tuple[int, int, int]  # its part of `Taps`
    phases: tuple[int, int, int] = (1, 1, 1)  # and of `Phases`


class Walk(NamedTuple):
    """All the axes, as the kernels take them."""

    reads: Slide
    writes: Slide
    taps: Taps
    phases: Phases | None

    @property
    def pixels(self) -> int:
        """Of one phase."""
        return self.reads.sizes[0] * math.prod(self.reads.sides)

    @property
    def phase_count(self) -> int:
        return math.prod(self.phases.strides) if self.phases else 1


def slide_of(batch: int, axes: Sequence[Axis]) -> Slide:
    sizes, *window = zip(*((x.size, x.side, x.extent, x.stride, x.padding) for x in axes), strict=True)
    return Slide((batch, *sizes), *window)


def walk_of(batch: int, axes: Sequence[AxisWalk]) -> Walk:
    reads = slide_of(batch, [axis.reads for axis in axes])
    writes = slide_of(batch, [axis.writes for axis in axes])
    taps = Taps(*zip(*(axis.taps for axis in axes), strict=True))
    phases = Phases(*zip(*(axis.phases for axis in axes), strict=True))
    return Walk(reads, writes, taps, phases if max(phases.strides) > 1 else None)


def to_features(axis: Axis) -> AxisWalk:
    return AxisWalk(axis, Axis(axis.side, axis.side, 1), (axis.taps, 0, axis.dilation))


def to_image(axis: Axis) -> AxisWalk:
    size, side, count, stride, padding, dilation = axis
    if side == 1:  # a window that takes one position never moves, and a long stride would only add empty phases
        stride = min(stride, size)
    # Pixel `stride * i + phase` reads the features at `i + (phase + padding - tap * dilation) / stride`.
    before = cdiv(axis.extent - 1 - padding, stride)
    origin = padding + before * stride
    common = math.gcd(stride, dilation)
    positions = cdiv(size, stride)
    reads = Axis(side, positions, cdiv(origin, stride) + 1, 1, before)
    writes = Axis(size, positions, stride, stride)
    return AxisWalk(reads, writes, (count, origin, -dilation // common), (stride, dilation, stride // common))
