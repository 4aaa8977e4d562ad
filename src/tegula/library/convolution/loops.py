"""A convolution on a CPU as a nest of loops, each of which moves by a constant stride in every array.

That holds once an image's padding is written out. The image's gradient has a nest for each phase of the stride, with
only the taps that reach it, so no inserted zero is multiplied.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tegula.language as tl
from tegula.library.convolution import contraction_kernels as kernels
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.planning.operands import Operand, merge_axes
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_MOST_GROWTH = 64  # of an image by its padding
_LONGEST_SIDE = 1 << 30  # of a product, whose indices are divided in 32 bits
_SET_BYTES = 256  # Pixels that are a multiple of this apart compete for a few sets of the cache
_LINE_BYTES = 64
_SHORT_LINE = 16  # elements, which are quicker to scatter than to copy as a line


class Loop(NamedTuple):
    """An axis of the product, with its strides in the two factors and in the result."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def size_of(loops: Sequence[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


def axes_of(loops: Sequence[Loop], array: str) -> tuple[tuple[int, int], ...]:
    """An array's (size, stride) pairs."""
    return tuple((max(loop.size, 1), getattr(loop, array)) for loop in loops)


def _known(stride: int) -> Any:
    """The kernels are compiled again only for another stride of 1."""
    return tl.constexpr(1) if stride == 1 else stride


def merged_axes_of(loops: Sequence[Loop], array: str) -> tuple[tuple[int, Any], ...]:
    """They become one if they can, which shows the compiler a plain matrix."""
    pairs = axes_of(loops, array)
    sizes, strides = zip(*([pair for pair in pairs if pair[0] > 1] or [(1, 1)]), strict=True)
    merged, [steps] = merge_axes(sizes, [strides])
    return ((merged[0], _known(steps[0])),) if len(merged) == 1 else pairs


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


class View(NamedTuple):
    """An array as a stack of matrices. Each index counts through some (size, stride) pairs."""

    start: int
    batches: Any
    rows: Any
    columns: Any


class Phase(NamedTuple):
    """Along one axis: results that take the same taps. Result i reads `sources[i] + tap * slope` of the other image."""

    results: range
    sources: range
    taps: range
    slope: int

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest place that it reads."""
        across = (len(self.taps) - 1) * self.slope
        return self.sources[0] + min(across, 0), self.sources[-1] + max(across, 0)


def _phases_of_features(axis: Axis) -> list[Phase]:
    sources = range(-axis.padding, axis.side * axis.stride - axis.padding, axis.stride)
    return [Phase(range(axis.side), sources, range(axis.taps), axis.dilation)]


def _phases_of_image(axis: Axis) -> list[Phase]:
    """Pixel i reads the features at `(i + padding - tap * dilation) / stride`, where that is whole."""
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    phases = []
    for tap in range(min(period, axis.taps)):
        source, pixel = divmod(tap * axis.dilation - axis.padding, axis.stride)
        if results := range(pixel, axis.size, axis.stride):
            sources = range(-source, len(results) - source)
            phases.append(Phase(results, sources, range(tap, axis.taps, period), -axis.dilation // common))
    return phases


def fits(geometry: Geometry) -> bool:
    """Whether there is work, the padded image is not much larger than the image, and 32 bits count the loops."""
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
    is_plane = abs(image.strides[-2]) < abs(image.strides[-1])
    if is_plane and shape[-2] < _SHORT_LINE:
        copy = _padded_planes(plan, image, shape, before)
    else:
        copy = _padded_lines(plan, image, shape, before)
    return copy, _offset(before, copy)


def _offset(index: Sequence[int], array: Operand) -> int:
    return sum(at * stride for at, stride in zip(index, array.strides, strict=True))


def _padded_lines(plan: Plan, image: Operand, shape: list[int], before: list[int]) -> Operand:
    """The copy has its axes in the same order."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(image.strides[axis])))
    *outer, line = [(shape[axis], before[axis], image.shape[axis], image.strides[axis]) for axis in order]
    pitch = line[0]
    size = image.element.size
    if pitch * size % _SET_BYTES == 0:
        pitch += _LINE_BYTES // size
    stored = plan.allocate(f"the copy of {image.name}", (*(each[0] for each in outer), pitch), image.element)
    if pitch == line[2] and outer[-1][3] == pitch * line[3]:  # a row of pixels is one long line
        padded, padding, width, _ = outer.pop()
        line = padded * pitch, padding * pitch, width * pitch, line[3]
        pitch = line[0]
    lines = math.prod(each[0] for each in outer)
    rows, columns = (32, 256) if line[0] <= 512 else (4, 2048)
    sizes = tuple(outer), (*line[:3], _known(line[3])), lines, pitch
    plan.launch(
        kernels.pad, (cdiv(lines, rows) * cdiv(line[0], columns),), (image, stored), *sizes, ROWS=rows, COLUMNS=columns
    )
    return stored.viewed(shape, [stored.strides[order.index(axis)] for axis in range(len(shape))])


def _padded_planes(plan: Plan, image: Operand, shape: list[int], before: list[int]) -> Operand:
    copy = plan.allocate(
        f"the copy of {image.name}", shape, image.element, (0, len(shape) - 1, *range(1, len(shape) - 1))
    )
    batch, *pixels, channels = map(Loop, image.shape, image.strides, copy.strides)
    planes = batch.size * channels.size
    axes = axes_of([batch, channels], "a"), merged_axes_of(pixels, "a"), axes_of(pixels, "b")
    sizes = planes, size_of(pixels), channels.b, _offset(before, copy)
    plan.launch(kernels.pad_planes, (cdiv(planes, 32),), (image, copy), *axes, *sizes, ROWS=32, COLUMNS=64)
    return copy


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
    phases = list(map(_phases_of_image if is_image else _phases_of_features, geometry.axes))
    source, origin = _padded(plan, source, phases)
    products = [_contraction(phase, origin, source, w, result) for phase in itertools.product(*phases)]
    if sum(size_of(each.rows) for each in products) < math.prod(result.shape[:-1]):
        everywhere = [Phase(range(side), range(side), range(0), 0) for side in result.shape[1:-1]]
        products.insert(0, _contraction(everywhere, 0, source, w, result))
    return source, products
