"""Plans the three passes of a convolution with the products' cost model.

The features and the image come from one kernel. For the image it reads the features, with the filter's taps in reverse.
A stride then splits the image into phases, each a convolution of stride 1 with some of the taps. With a stride of 2 and
three taps, even pixels take taps 0 and 2 and odd ones tap 1, so no inserted zero is ever multiplied.
"""

import math
from typing import Any, NamedTuple

from tegula.errors import DtypeError, ShapeError
from tegula.ir.types import Shape
from tegula.library.convolution import geometry as shapes
from tegula.library.convolution import kernels, packing
from tegula.library.convolution.geometry import Axis, ConvolutionOptions, Geometry
from tegula.library.convolution.packing import Slide, image_layout, on_gpu, slide_of
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem, Storage, storage_of
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_TILE = ("BLOCK_M", "BLOCK_N", "BLOCK_K")
_MOST_SUMS = 192  # registers of a thread, for the taps that share a program


class Taps(NamedTuple):
    """Tap i lies at `origin + i * slope` in the window, on each axis."""

    counts: Shape
    origins: Shape
    slopes: Shape


class Phases(NamedTuple):
    strides: Shape
    dilations: Shape
    periods: Shape  # from one of a phase's taps to the next


class _Pass(NamedTuple):
    plan: Plan
    arithmetic: Arithmetic
    config: Any
    depthwise: bool


def plan_features(plan: Plan, *given: Any) -> None:
    options, (x, w, bias) = ConvolutionOptions(*given), plan.inputs
    geometry = shapes.of_image(plan.op, options, x, w, options.shape[2:] if options.derived else ())
    this, y = _begin(plan, options, geometry, geometry.features_shape, bias)
    geometry, x, w, y = shapes.for_kernels(geometry, x, w, y)
    if packing.folds(geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
        w = packing.folded_filter(plan, w, geometry)
    else:
        x = packing.image_to_slide_over(plan, x, geometry, this.arithmetic)
    reads, writes = slide_of(geometry.batch, geometry.axes), _whole(y)
    _slide(this, geometry, (x, w, y, bias), reads, writes, _forward_taps(geometry), None)


def plan_image(plan: Plan, *given: Any) -> None:
    options, (y, w, _) = ConvolutionOptions(*given), plan.inputs
    shape = options.shape
    if isinstance(shape, tuple) and shape and shape[0] is None:  # as in a graph that is built for any batch
        x = shapes.described(plan.op, "the input", (0, *shape[1:]), y)
        x = x._replace(shape=y.shape[:1] + x.shape[1:])
    else:
        x = shapes.described(plan.op, "the input", shape, y)
    _plan_phases(plan, options, shapes.of_all(plan.op, options, x, w, y))


def plan_transposed(plan: Plan, *given: Any) -> None:
    options = ConvolutionOptions(*given)
    _plan_phases(plan, options, shapes.of_features(plan.op, options, *plan.inputs[:2]))


def _plan_phases(plan: Plan, options: ConvolutionOptions, geometry: Geometry) -> None:
    y, w, bias = plan.inputs
    this, x = _begin(plan, options, geometry, geometry.image_shape, bias)
    geometry, x, w, y = shapes.for_kernels(geometry, x, w, y)
    # A window that takes one position never moves, and a long stride would only add empty phases.
    axes = (
        axis._replace(stride=min(axis.stride, axis.size or 1)) if axis.side == 1 else axis for axis in geometry.axes
    )
    geometry = geometry._replace(axes=tuple(axes))
    reading, writing, taps, phases = [], [], [], []
    for axis in geometry.axes:
        size, side, count, stride, padding, dilation = axis
        # Pixel `stride * i + phase` reads the features at `i + (phase + padding - tap * dilation) / stride`.
        before, common = cdiv(axis.extent - 1 - padding, stride), math.gcd(stride, dilation)
        origin, period, positions = padding + before * stride, stride // common, cdiv(size, stride)
        reading.append(Axis(side, positions, (origin + stride - 1) // stride + 1, 1, before))
        writing.append(Axis(size, positions, stride, stride))
        taps.append((count, origin, -dilation // common))
        phases.append((stride, dilation, period))
    strided = any(axis.stride > 1 for axis in geometry.axes)
    reads, writes = (slide_of(geometry.batch, tuple(each)) for each in (reading, writing))
    arrays = packing.image_to_slide_over(plan, y, geometry, this.arithmetic), w.transposed(), x, bias
    walk = Taps(*zip(*taps, strict=True)), Phases(*zip(*phases, strict=True)) if strided else None
    _slide(this, geometry, arrays, reads, writes, *walk)


def plan_filter(plan: Plan, *given: Any) -> None:
    options, (x, y) = ConvolutionOptions(*given), plan.inputs
    geometry = shapes.of_all(plan.op, options, x, shapes.described(plan.op, "the filter", options.shape, x), y)
    this, w = _begin(plan, options, geometry, geometry.filter_shape, None)
    if 0 in w.shape:
        return
    geometry, x, w, y = shapes.for_kernels(geometry, x, w, y)
    groups, w = (1, _across_groups(w)) if this.depthwise else (geometry.groups, w.transposed())
    y = packing.readable_image(plan, y, geometry)
    dy = packing.as_matrices(y, groups) or packing.as_matrices(packing.with_channels_last(plan, y), groups)
    if folded := packing.folds(geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
    else:
        x = packing.readable_image(plan, x, geometry)
    assert dy
    m, n, count = w.shape[-2], x.shape[-1] // groups, geometry.taps
    keywords, slices = _choose_for_filter(this, _problem(this, m, n, geometry.pixels, groups * count), count)
    steps = max(cdiv(geometry.pixels, keywords["BLOCK_K"]), 1)
    slice_steps = cdiv(steps, slices)
    shape = cdiv(steps, slice_steps), groups, count, m, round_up(n, keywords["BLOCK_N"])
    sums = plan.allocate("the partial sums", shape, this.arithmetic.sum)
    tiles = cdiv(m, keywords["BLOCK_M"]) * cdiv(sums.shape[-1], keywords["BLOCK_N"])
    plan.launch(
        kernels.filter_product, (tiles, groups * count // keywords["TAPS"], sums.shape[0]), (x, dy, sums),
        image_layout(x, groups), dy.layout, sums.layout, slide_of(geometry.batch, geometry.axes),
        _forward_taps(geometry), slice_steps, **_constants(this, keywords, groups, n, keywords["BLOCK_N"]),
    )  # fmt: skip
    # A new filter's taps are evenly spaced. Folded ones come out of the channels again.
    outer = packing.merged(w, 0, -3) if folded else packing.merged(w, 1, -2)
    assert outer
    between = (sums.strides[2], n // w.shape[-3]) if folded else sums.strides[1:3]
    sums = sums.viewed((sums.shape[0], *outer.shape), (sums.strides[0], *between, *sums.strides[-2:]))
    add_slices(plan, sums, outer, None, None)


def _begin(
    plan: Plan, options: ConvolutionOptions, geometry: Geometry, shape: Shape, bias: Operand | None
) -> tuple[_Pass, Operand]:
    """Checks the types and the bias, and allocates the result, with its channels where the first input has them."""
    precision = options.precision
    precision = ("tf32" if plan.convolves_in_tf32 else "highest") if precision is None else precision
    arithmetic = arithmetic_of(plan, plan.inputs[:2], None, precision, bias)
    if bias and bias.shape != (shape[1],):
        raise ShapeError(f"{plan.op}: {bias} needs one value for each of the result's {shape[1]} channels")
    if bias and bias.element.is_float and arithmetic.result.is_integer:
        raise DtypeError(f"{plan.op}: the result is int32, which cannot take a {bias.element.numpy} bias")
    order = (0, *range(2, len(shape)), 1) if shapes.has_channels_last(plan.inputs[0]) else None
    depthwise = geometry.channels == geometry.features == 1 < geometry.groups
    return _Pass(plan, arithmetic, options.config, depthwise), plan.result(shape, arithmetic.result, order)


def _whole(image: Operand) -> Slide:
    return slide_of(image.shape[0], tuple(Axis(size, size, 1) for size in image.shape[1:-1]))


def _forward_taps(geometry: Geometry) -> Taps:
    return Taps(*zip(*((axis.taps, 0, axis.dilation) for axis in geometry.axes), strict=True))


def _across_groups(w: Operand) -> Operand:
    """A depthwise filter as one group, with a row of weights for each tap."""
    return w.viewed((1, *w.shape[1:-1], w.shape[0]), (0, *w.strides[1:-1], w.strides[0]))


def _slide(
    this: _Pass, geometry: Geometry, arrays: tuple[Any, ...], reads: Slide, writes: Slide, taps: Taps, phases: Any
) -> None:
    plan, (source, w, result, bias) = this.plan, arrays
    if 0 in result.shape:
        return
    groups, w = (1, _across_groups(w)) if this.depthwise else (geometry.groups, w)
    (depth, columns), pixels = w.shape[-2:], geometry.batch * math.prod(reads.sides)
    # wgmma reads 8-bit and tf32 operands only along K.
    picky = on_gpu(plan) and not this.depthwise and (this.arithmetic.tf32 or w.element.size == 1)
    w, copies = packing.readable_filter(plan, w, geometry, picky), math.prod(writes.extents)
    problem = _problem(this, pixels, columns, cdiv(geometry.taps, copies) * depth, groups * copies)
    matrices = None if phases or result.strides[-1] != 1 else packing.as_matrices(result, groups)
    # Few channels make for narrow tiles, which the fine steps of the tiles for TMA do not foresee.
    problem = problem._replace(b=storage_of(w, is_first=False), scattered=not matrices or min(depth, columns) < 64)
    keywords = plan.pick(_candidates(this, problem, depth, slices=1), this.config, _TILE).keywords
    y_layout, y_slide = (matrices.layout, None) if matrices else (image_layout(result, groups), writes)
    plan.launch(
        kernels.window_product,
        (cdiv(pixels, keywords["BLOCK_M"]) * cdiv(columns, keywords["BLOCK_N"]), groups, copies),
        (source, w, result, bias), image_layout(source, groups), w.layout, y_layout, bias and bias.layout,
        reads, y_slide, taps, phases, columns, **_constants(this, keywords, groups, depth, keywords["BLOCK_K"]),
    )  # fmt: skip


def _constants(this: _Pass, keywords: dict[str, Any], groups: int, channels: int, tile: int) -> dict[str, Any]:
    adjoining = groups > 1 and channels % tile == 0
    return {**keywords, **this.arithmetic.keywords, "ADJOINING": adjoining, "DEPTHWISE": this.depthwise}


def _problem(this: _Pass, m: int, n: int, k: int, batches: int) -> Problem:
    types = this.arithmetic.element, this.arithmetic.result, this.arithmetic.tf32
    return Problem([m], [n], k, batches, *types, b=Storage(along_k=True), scattered=True, windowed=True)


def _fitted(side: int, size: int, least: int) -> int:
    """The side of a tile, or the half or quarter of it, that covers `size` most cheaply. Each tile costs a little."""
    sides = [side >> shift for shift in range(side.bit_length()) if shift == 0 or side % (least << shift) == 0]
    return min(sides, key=lambda each: cdiv(size, each) * (each + 16))


def _candidates(this: _Pass, problem: Problem, depth: int | None, slices: int | None) -> list[Choice]:
    """The products' tiles, narrowed for few channels. K starts again with every tap, after `depth`."""
    plan, [n], least = this.plan, problem.ns, max(32 // problem.element.size, 8)
    if this.depthwise:
        tiles = ({"BLOCK_M": rows, "BLOCK_N": _fitted(64, n, 16), "BLOCK_K": rows} for rows in (64, 32))
        # Short slices stay in the cache from one tap's program to the next.
        count = slices or max(cdiv(8 * plan.processors, problem.batches * cdiv(n, 64)), min(problem.k // 512, 256))
        return [Choice(tile, count) for tile in tiles]
    found = {}
    for keywords, count in configurations.ranked(problem, plan.device, slices):
        del keywords["GROUP_M"]  # the filter stays in the cache, so tiles simply go across
        if not on_gpu(plan) and keywords["BLOCK_M"] == 64 and problem.ms[0] >= 4096 * plan.processors:
            keywords["BLOCK_M"] = 256  # which packs the filter a quarter as often
        keywords["BLOCK_N"] = _fitted(keywords["BLOCK_N"], n, max(least, 16)) if n < 64 else keywords["BLOCK_N"]
        keywords["BLOCK_K"] = _fitted(keywords["BLOCK_K"], depth, least) if depth else keywords["BLOCK_K"]
        if plan.device.target == "sm_90a" and slices and (keywords["BLOCK_M"], keywords.get("num_ctas")) == (128, 1):
            # With few channels a tile's fixed costs weigh most, so it takes more pixels while the waves stay full.
            keywords["BLOCK_M"] *= 2 if n <= 64 and problem.ms[0] >= 4096 * plan.processors else 1
        found[str(keywords), count] = Choice(keywords, count)
    return list(found.values())


def _choose_for_filter(this: _Pass, problem: Problem, taps: int) -> Choice:
    """With few channels a tile reads too much for its arithmetic, so several taps share the loads of dy."""
    plan, [m], [n], ranked = this.plan, problem.ms, problem.ns, []
    if plan.device.target == "sm_90a" and problem.element.size == 2 and n <= 128 and not this.depthwise:
        rows, columns = (64 if m <= 64 else 128), _fitted(128, n, 16)
        together = max(count for count in range(1, 9) if taps % count == 0 and count * columns <= 2 * _MOST_SUMS)
        blocks = problem.batches // together * cdiv(m, rows) * cdiv(n, columns)
        slices = max(1, min(plan.processors // blocks, problem.k // 256))
        stages = min((192 << 10) // ((rows + together * columns) * 128), 8)
        tile = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": 64, "TAPS": together}
        ranked.append(Choice(tile | {"num_warps": rows // 16, "num_stages": stages}, slices))
    for keywords, count in _candidates(this, problem, None, None):
        # The model counts one block for each processor, but it takes several of the smallest to keep one busy.
        crowd = 8 if on_gpu(plan) and count > 1 and keywords["BLOCK_M"] * keywords["BLOCK_N"] <= 1024 else 1
        ranked.append(Choice(keywords | {"TAPS": 1}, count * crowd))
    # A caller's tile may leave no registers for further taps.
    given = this.config is not None and not isinstance(this.config, str)
    ranked = [choice for choice in ranked if choice.keywords["TAPS"] == 1 or not given]
    return plan.pick(ranked, this.config, (*_TILE, "SPLIT_K"))
