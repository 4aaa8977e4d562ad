"""A convolution on a CPU as a nest of loops, each of which moves by a constant stride in every array.

That holds once an image's padding is written out. The image's gradient has a nest for each phase of the stride, with
only the taps that reach it, so no inserted zero is multiplied.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula.library.convolution.geometry import Geometry
from tegula.library.convolution.padding import offset_of, padded_copy
from tegula.library.convolution.phases import Phase, phases_of
from tegula.library.convolution.views import Loop, size_of
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan

_MOST_GROWTH = 64  # of an image by its padding
_MOST_PHASES = 64  # each of which is a launch
_LONGEST_SIDE = 1 << 30  # of a product, whose indices are divided in 32 bits


def _is_one_run(loops: Sequence[Loop]) -> bool:
    """In B."""
    return size_of(loops) == max((loop.size * loop.b for loop in loops if loop.size > 1), default=1)


class Contraction(NamedTuple):
    batches: list[Loop]  # the groups come last
    rows: list[Loop]
    steps: list[Loop]
    columns: list[Loop]
    starts: tuple[int, int, int]

    @property
    def b_has_runs(self) -> bool:
        """Whether B is consecutive along its rows or all along its columns."""
        return self.columns[-1].b == 1 or _is_one_run(self.steps)

    def transposed(self) -> "Contraction":
        batches, columns, steps, rows = ([each._replace(a=each.b, b=each.a) for each in loops] for loops in self[:4])
        a, b, c = self.starts
        return Contraction(batches, rows, steps, columns, (b, a, c))


def fits(geometry: Geometry, is_image: bool) -> bool:
    """Whether there is work, the padded image is not much larger than the image, and 32 bits count the loops."""
    if is_image and math.prod(min(axis.stride, axis.taps) for axis in geometry.axes) > _MOST_PHASES:
        return False
    pixels = math.prod(axis.size for axis in geometry.axes)
    padded = math.prod(axis.size + 2 * axis.padding + axis.extent for axis in geometry.axes)
    longest = max(geometry.batch * padded, geometry.taps * max(geometry.channels, geometry.features))
    return geometry.work > 0 and padded <= _MOST_GROWTH * pixels and longest <= _LONGEST_SIDE


def _padded(plan: Plan, image: Operand, phases: Sequence[Sequence[Phase]]) -> tuple[Operand, int]:
    """An image that has all the places which the phases read, and where its first true pixel lies."""
    before = [0] * len(image.shape)
    shape = list(image.shape)
    for axis, own in enumerate(phases, 1):
        before[axis] = max([0, *(-phase.reach[0] for phase in own)])
        shape[axis] = before[axis] + max([shape[axis], *(phase.reach[1] + 1 for phase in own)])
    if tuple(shape) == image.shape:
        return image, 0
    copy = padded_copy(plan, image, shape, before)
    return copy, offset_of(before, copy)


def _contraction(phase: Sequence[Phase], origin: int, source: Operand, w: Operand, result: Operand) -> Contraction:
    """result = source times w. K follows w's memory if it is one run there, and otherwise the source's."""
    groups, *_, depth, columns = w.shape
    pixels = [Loop(source.shape[0], a=source.strides[0], c=result.strides[0])]
    taps = [Loop(depth, a=source.strides[-1], b=w.strides[-2])]
    starts = origin, 0, 0
    for axis, own in enumerate(phase, 1):
        a, b, c = source.strides[axis], w.strides[axis], result.strides[axis]
        pixels.append(Loop(len(own.results), a=own.sources.step * a, c=own.results.step * c))
        taps.append(Loop(len(own.taps), a=own.slope * a, b=own.taps.step * b))
        starts = starts[0] + own.sources.start * a, starts[1] + own.taps.start * b, starts[2] + own.results.start * c
    is_one_run = _is_one_run(taps)
    taps.sort(key=lambda loop: -abs(loop.b if is_one_run else loop.a))
    batches = [Loop(groups, depth * source.strides[-1], w.strides[0], columns * result.strides[-1])]
    return Contraction(batches, pixels, taps, [Loop(columns, b=w.strides[-1], c=result.strides[-1])], starts)


def contractions_of(
    plan: Plan, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> tuple[Operand, list[Contraction]]:
    """`arrays` are the source, the filter and the result. It gives the source that the contractions read.

    If some pixels are reached by no tap, the first has no steps, and fills the whole result with the bias.
    """
    source, w, result = arrays
    phases = [phases_of(axis, is_image) for axis in geometry.axes]
    source, origin = _padded(plan, source, phases)
    products = [_contraction(phase, origin, source, w, result) for phase in itertools.product(*phases)]
    if sum(size_of(each.rows) for each in products) < math.prod(result.shape[:-1]):
        everywhere = [Phase(range(side), range(side), range(0), 0) for side in result.shape[1:-1]]
        products.insert(0, _contraction(everywhere, 0, source, w, result))
    return source, products
