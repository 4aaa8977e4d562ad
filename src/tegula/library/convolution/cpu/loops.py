"""A convolution on a CPU as nests of loops, each of which moves by a constant stride in every array.

The image's gradient has a nest for each phase of the stride, with only the taps that reach it, so no inserted zero is
multiplied. Nor is the padding of an axis that is *cut*, since its borders have nests of their own. That of any other
axis must be written out. All the nests of a pass differ only in their sizes and starts.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula.library.convolution.cpu.phases import Phase, by_taps, phases_of, without_padding
from tegula.library.convolution.cpu.views import Loop, size_of, strides_of
from tegula.library.convolution.geometry import Geometry
from tegula.library.planning.operands import Operand

_MOST_GROWTH = 64  # of an image by its padding
_MOST_PHASES = 64
_LONGEST_SIDE = 1 << 30  # of a product, whose indices are divided in 32 bits
_SHORT_RUN = 16  # elements


class Contraction(NamedTuple):
    batches: list[Loop]  # the groups come last
    rows: list[Loop]
    passes: list[Loop]  # the outer loops of K, which the kernel's dots do not span
    steps: list[Loop]
    columns: list[Loop]
    starts: tuple[int, int, int]

    @property
    def depth(self) -> int:
        return size_of(self.passes) * size_of(self.steps)

    def transposed(self) -> "Contraction":
        batches, rows, passes, steps, columns = ([x._replace(a=x.b, b=x.a) for x in loops] for loops in self[:5])
        a, b, c = self.starts
        return Contraction(batches, columns, passes, steps, rows, (b, a, c))

    def for_filter(self) -> "Contraction":
        """The forward pass, with the filter and the features in each other's places."""
        batches, rows, passes, steps, columns = ([x._replace(b=x.c, c=x.b) for x in loops] for loops in self[:5])
        a, b, c = self.starts
        return Contraction(batches, steps, passes, rows, columns, (a, c, b))

    def by_images(self) -> "Contraction":
        """Within one image the compiler sees that a channels-first result's pixels are consecutive."""
        return self._replace(batches=[self.rows[0], *self.batches], rows=self.rows[1:])


def fits(geometry: Geometry, is_image: bool) -> bool:
    """Whether there is work, the padded image is not much larger than the image, and 32 bits count the loops."""
    if is_image and math.prod(min(axis.stride, axis.taps) for axis in geometry.axes) > _MOST_PHASES:
        return False
    pixels = math.prod(axis.size for axis in geometry.axes)
    padded = math.prod(axis.size + 2 * axis.padding + axis.extent for axis in geometry.axes)
    longest = max(geometry.batch * padded, geometry.taps * max(geometry.channels, geometry.features))
    return geometry.work > 0 and padded <= _MOST_GROWTH * pixels and longest <= _LONGEST_SIDE


def phases_with_cuts(geometry: Geometry, role: str, cuts: int) -> list[list[Phase]]:
    """For each axis. The first few are cut."""
    phases = [phases_of(axis, role == "image") for axis in geometry.axes]
    cut = by_taps if role == "filter" else without_padding
    for number, axis in enumerate(geometry.axes[:cuts]):
        size = axis.side if role == "image" else axis.size
        if any(phase.reach[0] < 0 or phase.reach[1] >= size for phase in phases[number]):
            phases[number] = [part for phase in phases[number] for part in cut(phase, size)]
    return phases


def padding_for(image: Operand, phases: Sequence[Sequence[Phase]]) -> tuple[list[int], list[int]]:
    """The shape of an image that has all the places which the phases read, and the index of its first true pixel."""
    before = [0] * len(image.shape)
    shape = list(image.shape)
    for axis, own in enumerate(phases, 1):
        before[axis] = max([0, *(-phase.reach[0] for phase in own)])
        shape[axis] = before[axis] + max([shape[axis], *(phase.reach[1] + 1 for phase in own)])
    return shape, before


def contraction(phase: Sequence[Phase], origin: int, source: Operand, w: Operand, result: Operand) -> Contraction:
    """result = source times w."""
    groups, *_, depth, columns = w.shape
    pixels = [Loop(source.shape[0], a=source.strides[0], c=result.strides[0])]
    taps = []
    starts = origin, 0, 0
    for axis, own in enumerate(phase, 1):
        a, b, c = source.strides[axis], w.strides[axis], result.strides[axis]
        pixels.append(Loop(len(own.results), a=own.sources.step * a, c=own.results.step * c))
        taps.append(Loop(len(own.taps), a=own.slope * a, b=own.taps.step * b))
        starts = starts[0] + own.sources.start * a, starts[1] + own.taps.start * b, starts[2] + own.results.start * c
    taps.append(Loop(depth, a=source.strides[-1], b=w.strides[-2]))
    batches = [Loop(groups, depth * source.strides[-1], w.strides[0], columns * result.strides[-1])]
    return Contraction(batches, pixels, [], taps, [Loop(columns, b=w.strides[-1], c=result.strides[-1])], starts)


def contractions_of(phases: Sequence[Sequence[Phase]], origin: int, *arrays: Operand) -> list[Contraction]:
    """`arrays` are the source, the filter and the result."""
    return [contraction(phase, origin, *arrays) for phase in itertools.product(*phases)]


def is_run(products: Sequence[Contraction], side: str, array: str) -> bool:
    """Whether the elements along that side are consecutive in the array."""
    return strides_of([getattr(each, side) for each in products], array) == (1,)


def in_memory_order(products: list[Contraction]) -> list[Contraction]:
    """Orders K so that a dot's steps are one run of B, where B lies that way, and otherwise as A lies."""
    if not is_run(products, "columns", "b"):
        in_b = [each._replace(steps=ordered(each.steps, "b")) for each in products]
        for count in range(len(products[0].steps)):
            parted = [each._replace(passes=each.steps[:count], steps=[Loop(1), *each.steps[count:]]) for each in in_b]
            is_long = not count or max(size_of(each.steps) for each in parted) >= _SHORT_RUN
            if is_long and is_run(parted, "steps", "b"):
                return parted
    return [each._replace(steps=ordered(each.steps, "a")) for each in products]


def ordered(loops: list[Loop], array: str) -> list[Loop]:
    """As they lie in the array."""
    return sorted(loops, key=lambda loop: -abs(getattr(loop, array)))
