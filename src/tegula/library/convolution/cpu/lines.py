"""Plans a CPU's depthwise convolutions of channels-last images, with sums that stay in registers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.library.convolution.cpu import line_kernels
from tegula.library.convolution.cpu.phases import phases_of, without_padding
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.convolution.runs import Run, may_unroll, run_of_features, run_of_image
from tegula.library.costs.cpu import registers_of
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.config import Config

_POINT = Axis(1, 1, 1)
_MOST_PIXELS = 1 << 30  # which 32 bits count
_MOST_PLACES = 1 << 14  # or taps, on an axis before the last. The plan keeps a table of the places
_FILTER_BYTES = 16 << 10  # of a program's channels, which stay in the first cache
_STREAMED_BYTES = 8 << 20  # of an image, from which it comes from memory
_SHORT_PIXEL = 512  # bytes, of a run that is too short for the processor to prefetch
_PROGRAMS = 8  # for each thread, where a line must be divided to give so many
_LONGEST_SLICE = 1024  # runs, whose sums are added one after another


class Lines(NamedTuple):
    sides: tuple[int, ...]  # of the result: its batch and the two axes before the last
    slopes: tuple[int, ...]  # from one of a place's sources to the next
    periods: tuple[int, ...]  # and from one of its taps to the next


class Along(NamedTuple):
    """The last axis."""

    size: int  # of the source
    side: int  # of the result
    runs: int
    step: int  # in the source: from one run to the next, or for the filter from one result to the next
    padding: int


def suits(plan: Plan, config: Any, geometry: Geometry, arrays: Sequence[Operand]) -> bool:
    if not plan.device.target.startswith("cpu") or isinstance(config, Config) or not geometry.work:
        return False
    if any(max(axis.size, axis.side, axis.taps) > _MOST_PLACES for axis in geometry.axes[:-1]):
        return False
    pixels = geometry.batch * math.prod(axis.size + 2 * axis.padding for axis in geometry.axes)
    return pixels <= _MOST_PIXELS and may_unroll(geometry.axes[-1]) and all(each.strides[-1] == 1 for each in arrays)


def _outer_axes(geometry: Geometry) -> tuple[Axis, ...]:
    return (_POINT, _POINT, *geometry.axes)[-3:-1]


def _strides(image: Operand) -> tuple[int, ...]:
    batch, *pixels, _ = image.strides
    return batch, *(0, 0, *pixels)[-3:]


def _filter_strides(geometry: Geometry, row: int) -> tuple[int, ...]:
    """For a matrix with a row for each tap."""
    counts = [axis.taps for axis in (*_outer_axes(geometry), geometry.axes[-1])]
    return tuple(row * math.prod(counts[start:]) for start in range(4))


def _lines(plan: Plan, geometry: Geometry, is_image: bool) -> tuple[Operand, Lines]:
    tables = []
    steps = []
    for axis in _outer_axes(geometry):
        size, side = (axis.side, axis.size) if is_image else (axis.size, axis.side)
        phases = phases_of(axis, is_image)
        table = np.zeros((side, 3), np.int32)
        for results, sources, taps, _ in (part for phase in phases for part in without_padding(phase, size)):
            if taps:
                table[results] = [(source, taps.start, len(taps)) for source in sources]
        tables.append(table)
        steps.append((phases[0].slope, phases[0].taps.step) if phases else (0, 0))
    slopes, periods = zip(*steps, strict=True)
    lines = Lines((geometry.batch, *map(len, tables)), slopes, periods)
    return plan.table("the taps of each line", lambda: np.concatenate(tables), {}), lines


def _choose(plan: Plan, arithmetic: Arithmetic, geometry: Geometry, is_image: bool) -> tuple[Run, int, dict[str, Any]]:
    """The run, the parts of the channels, and the kernel's constants."""
    axis = geometry.axes[-1]
    count, size = registers_of(plan.device.target)
    lanes = min(size // arithmetic.sum.size, 1 << (geometry.groups.bit_length() - 1))
    side = axis.size if is_image else axis.side
    length = cdiv(side, cdiv(side, count // 4))
    run = run_of_image(axis, length) if is_image else run_of_features(axis, length)
    parts = cdiv(geometry.groups * geometry.taps * arithmetic.sum.size, _FILTER_BYTES)
    pixel_bytes = geometry.groups * arithmetic.element.size
    image_bytes = math.prod(geometry.shape_of("image")) * arithmetic.element.size
    eviction = "evict_first" if image_bytes >= _STREAMED_BYTES and pixel_bytes <= _SHORT_PIXEL else ""
    keywords = {"LANES": lanes, "SUM": arithmetic.keywords["SUM"], "EVICTION": eviction}
    return run, min(parts, geometry.groups // lanes), run.keywords | keywords


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter as [taps, channels], and the result."""
    source, weights, result = arrays
    bias = plan.inputs[2]
    run, parts, keywords = _choose(plan, arithmetic, geometry, is_image)
    table, lines = _lines(plan, geometry, is_image)
    reads = run.walk.reads
    along = Along(reads.size, result.shape[-2], reads.side, reads.stride, reads.padding)
    count = math.prod(lines.sides)
    grid = parts, count, min(cdiv(_PROGRAMS * plan.processors, parts * count), along.runs)
    strides = _strides(source), _filter_strides(geometry, weights.strides[0]), _strides(result)
    sizes = *strides, bias and bias.strides[0], lines, along, geometry.groups, grid
    plan.launch(line_kernels.line_product, (math.prod(grid),), (*arrays, bias, table), *sizes, **keywords)


def plan_filter(plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...]) -> None:
    """`arrays` are the image, the filter as [taps, channels], and the features."""
    x, result, y = arrays
    axis = geometry.axes[-1]
    run, parts, keywords = _choose(plan, arithmetic, geometry, is_image=False)
    table, lines = _lines(plan, geometry, is_image=False)
    along = Along(axis.size, axis.side, run.walk.reads.side, axis.stride, axis.padding)
    keywords["LAST"] = axis.side - (along.runs - 1) * len(run.terms)
    runs = math.prod(lines.sides) * along.runs
    slices = min(plan.processors * cdiv(runs, plan.processors * _LONGEST_SLICE), runs)
    sums = plan.allocate("the partial sums", (slices, *result.shape), arithmetic.sum)
    strides = _strides(x), _filter_strides(geometry, geometry.groups), _strides(y)
    sizes = *strides, lines, along, geometry.groups, (parts, slices)
    plan.launch(line_kernels.line_filter_product, (parts * slices,), (x, y, sums, table), *sizes, **keywords)
    add_slices(plan, sums, result, None, None)
