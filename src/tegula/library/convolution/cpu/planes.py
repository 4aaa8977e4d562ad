"""Plans a CPU's depthwise convolutions of channels-first images, with vectors along the pixels and no copy."""

import math
import operator
from typing import Any

from tegula.driver.dlpack import row_major_strides
from tegula.library.convolution import packing
from tegula.library.convolution.cpu import plane_kernels
from tegula.library.convolution.geometry import Geometry
from tegula.library.convolution.walks import Taps
from tegula.library.costs.cpu import registers_of
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_MOST_TAPS = 13  # that are unrolled
_MANY_CHANNELS = 16
_LEAST_AREA = 16
_MOST_ELEMENTS = 1 << 29  # so that 32 bits hold every place, however far it is shifted
_MOST_PLANES = 8
_PART = 4096  # pixels of a plane that a program takes
_SLICE = 4096  # pixels, which stay in the cache for the other axes' taps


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
    # Under a wide filter, turning a vector of channels to the end costs less than a load for every product.
    pays = len(axes) == 1 or axes[-1].taps <= 3 or geometry.groups < _MANY_CHANNELS
    return keeps_sizes and is_within_limits and pays and axes[-1].taps <= _MOST_TAPS


def _sizes(geometry: Geometry, is_image: bool) -> tuple[tuple[int, ...], Taps]:
    """The image's gradient shifts the other way."""
    sign = -1 if is_image else 1
    taps = [(axis.taps, -sign * axis.padding, sign * axis.dilation) for axis in geometry.axes]
    return geometry.shape_of("image"), Taps(*zip(*taps, strict=True))


def _tile(plan: Plan, arithmetic: Arithmetic, geometry: Geometry, sums: int) -> dict[str, Any]:
    """Each plane has so many vectors of sums, and one for a factor. A quarter are left for places and masks."""
    count, size = registers_of(plan.device.target)
    planes = max(min(count * 3 // 4 // (sums + 1), _MOST_PLANES, geometry.groups), 1)
    return {"PLANES": planes, "LANES": size // arithmetic.sum.size, "SUM": arithmetic.keywords["SUM"]}


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    weights = packing.merged(arrays[1], 1, -2)
    assert weights
    bias = plan.inputs[2]
    shape, taps = _sizes(geometry, is_image)
    keywords = _tile(plan, arithmetic, geometry, 1)
    grid = geometry.batch, cdiv(geometry.groups, keywords["PLANES"]), cdiv(math.prod(shape[2:]), _PART)
    steps = row_major_strides(shape[2:])
    ends = [sorted((origin, origin + (count - 1) * slope)) for count, origin, slope in zip(*taps, strict=True)]
    reach = tuple(sum(map(operator.mul, shifts, steps)) for shifts in zip(*ends, strict=True))
    sizes = weights.strides[:2], bias and bias.strides[0], shape, taps, reach, grid
    plan.launch(plane_kernels.plane_product, (math.prod(grid),), (*arrays, bias), *sizes, **keywords)


def plan_filter(plan: Plan, arithmetic: Arithmetic, geometry: Geometry, arrays: tuple[Operand, ...]) -> None:
    x, w, y = arrays
    shape, taps = _sizes(geometry, is_image=False)
    keywords = _tile(plan, arithmetic, geometry, taps.counts[-1]) | {"TAPS": taps.counts[-1]}
    area = math.prod(shape[2:])
    slicing = cdiv(geometry.batch, cdiv(_SLICE, area)), cdiv(area, _SLICE)
    grid = cdiv(geometry.groups, keywords["PLANES"]), *slicing, math.prod(taps.counts[:-1])
    size = math.prod(w.shape)
    sums = plan.allocate("the partial sums", (math.prod(slicing), 1, size), arithmetic.sum)
    plan.launch(plane_kernels.plane_filter_product, (math.prod(grid),), (x, y, sums), shape, taps, grid, **keywords)
    add_slices(plan, sums, w.viewed((1, size), (size, 1)), None, None)  # a new filter is dense
