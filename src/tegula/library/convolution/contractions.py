"""Plans a convolution on a CPU as one product over all its taps and channels, with the image read where it lies.

Once an image's padding is written out, the address under a tap is a term for the pixel plus a term for the tap and the
channel. A CPU's dot reads such a matrix in place, whatever the order of its axes, so no side of it is ever short:

    pass        rows                 steps along K        columns
    features    pixels               taps and channels    features
    image       pixels of a phase    taps and features    channels
    filter      taps and channels    pixels               features
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tegula.language as tl
from tegula.library.convolution import contraction_kernels as kernels
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.convolution.packing import with_channels_last
from tegula.library.costs import cpu
from tegula.library.costs.problems import Choice, Problem
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand, merge_axes
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_MOST_GROWTH = 64  # of an image by its padding
_LONGEST_SIDE = 1 << 30  # of a product, whose indices are divided in 32 bits
_SCATTER_COST = 4  # of storing one element, in elements of the filter that could be packed meanwhile
_SET_BYTES = 256  # Pixels that are a multiple of this apart compete for a few sets of the cache
_LINE_BYTES = 64


class Loop(NamedTuple):
    """An axis of the product, with its strides in the two factors and in the result."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def _size(loops: Sequence[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


def _is_one_run(loops: Sequence[Loop]) -> bool:
    """In B."""
    return _size(loops) == max((loop.size * loop.b for loop in loops if loop.size > 1), default=1)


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


def suits(plan: Plan, geometry: Geometry, arithmetic: Arithmetic) -> bool:
    """Narrower types are converted as they are read, so they gain nothing from lying in place."""
    if plan.on_gpu or arithmetic.element.size < 4 or not geometry.work:
        return False
    pixels = math.prod(axis.size for axis in geometry.axes)
    padded = math.prod(axis.size + 2 * axis.padding + axis.extent for axis in geometry.axes)
    longest = max(geometry.batch * padded, geometry.taps * max(geometry.channels, geometry.features))
    return padded <= _MOST_GROWTH * pixels and longest <= _LONGEST_SIDE


def _padded(plan: Plan, image: Operand, phases: Sequence[Sequence[Phase]]) -> tuple[Operand, int]:
    """An image that has all the places which the phases read, and where its first true pixel lies."""
    before = [0] * len(image.shape)
    shape = list(image.shape)
    for axis, own in enumerate(phases, 1):
        before[axis] = max([0, *(-phase.reach[0] for phase in own)])
        shape[axis] = before[axis] + max([shape[axis], *(phase.reach[1] + 1 for phase in own)])
    if tuple(shape) == image.shape:
        return image, 0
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
    rows, columns = (64, 64) if line[0] <= 256 else (4, 1024)
    sizes = tuple(outer), (*line[:3], _known(line[3])), lines, pitch
    plan.launch(kernels.pad, (cdiv(lines, rows),), (image, stored), *sizes, ROWS=rows, COLUMNS=columns)
    copy = stored.viewed(shape, [stored.strides[order.index(axis)] for axis in range(len(shape))])
    return copy, sum(padding * stride for padding, stride in zip(before, copy.strides, strict=True))


def _contraction(phase: Sequence[Phase], source: Operand, origin: int, w: Operand, result: Operand) -> Contraction:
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


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    source, w, result = arrays
    bias = plan.inputs[2]
    phases = list(map(_phases_of_image if is_image else _phases_of_features, geometry.axes))
    source, origin = _padded(plan, source, phases)
    products = [_contraction(phase, source, origin, w, result) for phase in itertools.product(*phases)]
    if sum(_size(each.rows) for each in products) < math.prod(result.shape[:-1]):
        # The pixels that no tap reaches hold only the bias.
        everywhere = [Phase(range(side), range(side), range(0), 0) for side in result.shape[1:-1]]
        fill = _by_images(_contraction(everywhere, source, 0, w, result))
        _launch(plan, arithmetic, fill, (source, w, result, bias), _ranked(plan, arithmetic, fill, 1)[0])
    if not products:
        return
    factors = source, w
    first = products[0]
    if not (bias or first.b_has_runs) and _size(first.rows) < _size(first.columns):
        # B is gathered an element at a time, so the smaller factor should be B.
        factors = w, source
        products = [each.transposed() for each in products]
    else:
        products = list(map(_by_images, products))
    choice = plan.pick(_ranked(plan, arithmetic, products[0], 1), config)
    for product in products:
        _launch(plan, arithmetic, product, (*factors, result, bias), choice, merges=len(products) == 1)


def plan_filter(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...]
) -> None:
    """The forward pass, with the filter and the features in each other's places."""
    x, w, y = arrays
    phases = list(map(_phases_of_features, geometry.axes))
    x, origin = _padded(plan, x, phases)
    if y.strides[-1] != 1:
        y = with_channels_last(plan, y)
    forward = _contraction([own for [own] in phases], x, origin, w, y)
    batches, steps, rows, columns = ([each._replace(b=each.c, c=each.b) for each in loops] for loops in forward[:4])
    product = Contraction(batches, rows, steps, columns, forward.starts)
    choice = plan.pick(_ranked(plan, arithmetic, product, None), config)
    if choice.slices == 1:
        _launch(plan, arithmetic, product, (x, y, w, None), choice)
        return
    # A new filter is dense, so the slices' sums lie as it does, one after another.
    size = math.prod(w.shape)
    sums = plan.allocate("the partial sums", (choice.slices, 1, size), arithmetic.sum)
    _launch(plan, arithmetic, product, (x, y, sums, None), choice)
    add_slices(plan, sums, w.viewed((1, size), (size, 1)), None, None)


def _by_images(product: Contraction) -> Contraction:
    """Within one image the compiler sees that a result's pixels are consecutive, and stores them as vectors.

    But each image then packs the filter again.
    """
    images, *pixels = product.rows
    if pixels[-1].c == 1 and _size(product.steps) < _SCATTER_COST * _size(pixels):
        return product._replace(batches=[images, *product.batches], rows=pixels)
    return product


def _ranked(plan: Plan, arithmetic: Arithmetic, product: Contraction, slices: int | None) -> list[Choice]:
    batches, m, k, n = map(_size, product[:4])
    problem = Problem([m], [n], k, batches, arithmetic.element, arithmetic.result, gathered=True)
    return cpu.ranked(problem, plan.device, slices)


def _known(stride: int) -> Any:
    """The kernels are compiled again only for another stride of 1."""
    return tl.constexpr(1) if stride == 1 else stride


def _axes(loops: Sequence[Loop], array: str, merges: bool) -> tuple[tuple[int, Any], ...]:
    """An array's (size, stride) pairs. They become one if they can, which shows the compiler a plain matrix."""
    pairs = tuple((max(loop.size, 1), getattr(loop, array)) for loop in loops)
    sizes, strides = zip(*([pair for pair in pairs if pair[0] > 1] or [(1, 1)]), strict=True)
    merged, [steps] = merge_axes(sizes, [strides])
    return ((merged[0], _known(steps[0])),) if merges and len(merged) == 1 else pairs


def _launch(
    plan: Plan, arithmetic: Arithmetic, product: Contraction, arrays: tuple[Any, ...], choice: Choice,
    merges: bool = True,
) -> None:  # fmt: skip
    """Without `merges`, the products of all phases have as many axes, and share a kernel."""
    keywords, slices = choice
    batches, m, k, n = map(_size, product[:4])

    def view(array: str, outer: list[Loop], rows: list[Loop], columns: list[Loop]) -> View:
        sides = (_axes(loops, array, merges or len(loops) == 1) for loops in (rows, columns))
        return View(product.starts["abc".index(array)], _axes(outer, array, merges=False), *sides)

    views = (
        view("a", product.batches, product.rows, product.steps),
        view("b", product.batches, product.steps, product.columns),
        view("c", [Loop(slices, c=batches * m * n), *product.batches], product.rows, product.columns),
    )
    across = cdiv(n, keywords["BLOCK_N"])
    height = cpu.even_height(m, keywords["BLOCK_M"], across * batches * slices, plan.processors)
    grid = slices, cdiv(m, height), batches, across
    bias = arrays[3]
    sizes = bias and bias.layout, (m, n, k), height, cdiv(k, slices), grid, product.batches[-1].size
    plan.launch(kernels.contraction, (math.prod(grid),), arrays, *views, *sizes, **keywords, **arithmetic.keywords)
