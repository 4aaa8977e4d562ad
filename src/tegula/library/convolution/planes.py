"""Plans a CPU's depthwise convolutions of channels-first images, with vectors along the pixels and no copy."""

import itertools
import math
from typing import Any

from tegula.library.convolution import packing, plane_kernels
from tegula.library.convolution.geometry import Geometry
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_MOST_TAPS = 13  # that are unrolled
_MANY_CHANNELS = 64
_LEAST_AREA = 16
_MOST_ELEMENTS = 1 << 29  # so that 32 bits hold every place, however far it is shifted
_ROWS = 8
_WIDEST = 256
_SLICE_STEPS = 16


def _is_dense(image: Operand) -> bool:
    merged = packing.merged(image.permuted([0, -1, *range(1, len(image.shape) - 1)]), 0, len(image.shape))
    return merged is not None and merged.strides == (1,)


def suits(geometry: Geometry, x: Operand, w: Operand, y: Operand) -> bool:
    axes = geometry.axes
    if not (geometry.is_depthwise and _is_dense(x) and _is_dense(y) and packing.merged(w, 1, -2)):
        return False
    keeps_sizes = all(
        axis.stride == 1 and axis.size == axis.side > max(axis.padding, axis.extent // 2) for axis in axes
    )
    is_within_limits = 0 < math.prod(x.shape) <= _MOST_ELEMENTS and math.prod(x.shape[1:-1]) >= _LEAST_AREA
    # Under a wide filter, turning many channels to the end costs less than the tests of every tap's borders.
    pays = len(axes) == 1 or axes[-1].taps <= 3 or geometry.groups < _MANY_CHANNELS
    return keeps_sizes and is_within_limits and pays and math.prod(axis.taps for axis in axes[1:]) <= _MOST_TAPS


def _taps_and_tile(geometry: Geometry, arithmetic: Arithmetic, is_image: bool) -> tuple[Any, dict[str, Any]]:
    """The image's gradient shifts the other way."""
    sign = -1 if is_image else 1
    first, *others = [(axis.taps, -sign * axis.padding, sign * axis.dilation) for axis in geometry.axes]
    shifts = itertools.product(*([origin + tap * slope for tap in range(count)] for count, origin, slope in others))
    sides = tuple(axis.size for axis in geometry.axes)
    area = math.prod(sides)
    width = round_up(cdiv(area, cdiv(area, _WIDEST)), 16)
    tile = {"BLOCK_M": _ROWS, "BLOCK_N": width, "SUM": arithmetic.keywords["SUM"]}
    return first, tile | {"SIDES": sides, "SHIFTS": tuple(shifts)}


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    weights = packing.merged(arrays[1], 1, -2)
    assert weights
    bias = plan.inputs[2]
    first, keywords = _taps_and_tile(geometry, arithmetic, is_image)
    planes = geometry.batch * geometry.groups
    grid = (cdiv(planes, _ROWS) * cdiv(math.prod(keywords["SIDES"]), keywords["BLOCK_N"]),)
    sizes = weights.strides[:2], bias and bias.strides[0], planes, geometry.groups, first
    plan.launch(plane_kernels.plane_product, grid, (*arrays, bias), *sizes, **keywords)


def plan_filter(plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...]) -> None:
    x, w, y = arrays
    first, keywords = _taps_and_tile(geometry, arithmetic, is_image=False)
    down = cdiv(geometry.groups, _ROWS)
    steps = geometry.batch * cdiv(math.prod(keywords["SIDES"]), keywords["BLOCK_N"])
    # Short slices leave x in the cache for the first axis's other taps.
    slices = cdiv(steps, _SLICE_STEPS)
    size = math.prod(w.shape)
    sums = plan.allocate("the partial sums", (slices, 1, size), arithmetic.sum)
    sizes = geometry.batch * geometry.groups, geometry.groups, first, cdiv(steps, slices)
    plan.launch(plane_kernels.plane_filter_product, (first[0], down, slices), (x, y, sums), *sizes, **keywords)
    add_slices(plan, sums, w.viewed((1, size), (size, 1)), None, None)  # a new filter is dense
