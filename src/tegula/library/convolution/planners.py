"""Plans the three passes of a convolution with the products' cost model.

The features and the image come from one kernel. For the image it reads the features, with the filter's taps in reverse.
A stride then splits the image into phases, each a convolution of stride 1 with some of the taps. With a stride of 2 and
three taps, even pixels take taps 0 and 2 and odd ones tap 1, so no inserted zero is ever multiplied.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tegula.ir.types import Shape
from tegula.library.convolution import kernels, packing
from tegula.library.convolution.geometry import Axis, ConvolutionOptions, Geometry, Roles, for_kernels
from tegula.library.convolution.packing import Slide, image_layout, slide_of
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem, Storage, storage_of
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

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


def plan_convolution(
    roles: Roles, geometry_of: Callable[..., Geometry], plan: Plan, options: ConvolutionOptions
) -> None:
    if 0 in plan.results[0].shape:
        return
    geometry = geometry_of(*plan.inputs[:2], options)
    precision = options.precision or ("tf32" if plan.tf32.convolutions else "highest")
    this = _Pass(plan, arithmetic_of(plan, precision), options.config, geometry.is_depthwise)
    arrays = dict(zip(roles, (*plan.inputs[:2], *plan.results), strict=True))
    planner = {"features": _plan_features, "image": _plan_image, "filter": _plan_filter}[roles[2]]
    planner(this, *for_kernels(geometry, arrays["image"], arrays["filter"], arrays["features"]))


def _plan_features(this: _Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    if packing.folds(geometry):
        geometry, x = packing.folded_image(this.plan, x, geometry)
        w = packing.folded_filter(this.plan, w, geometry)
    else:
        x = packing.image_to_slide_over(this.plan, x, geometry, this.arithmetic)
    _slide(this, geometry, (x, w, y), slide_of(geometry.batch, geometry.axes), _whole(y), _forward_taps(geometry), None)


def _plan_image(this: _Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    reading, writing, taps, phases = [], [], [], []
    for axis in geometry.axes:
        size, side, count, stride, padding, dilation = axis
        if side == 1:  # a window that takes one position never moves, and a long stride would only add empty phases
            stride = min(stride, size)
        # Pixel `stride * i + phase` reads the features at `i + (phase + padding - tap * dilation) / stride`.
        before = cdiv(axis.extent - 1 - padding, stride)
        origin = padding + before * stride
        common = math.gcd(stride, dilation)
        positions = cdiv(size, stride)
        reading.append(Axis(side, positions, cdiv(origin, stride) + 1, 1, before))
        writing.append(Axis(size, positions, stride, stride))
        taps.append((count, origin, -dilation // common))
        phases.append((stride, dilation, stride // common))
    reads = slide_of(geometry.batch, reading)
    writes = slide_of(geometry.batch, writing)
    strided = Phases(*zip(*phases, strict=True)) if max(writes.steps) > 1 else None
    y = packing.image_to_slide_over(this.plan, y, geometry, this.arithmetic)
    _slide(this, geometry, (y, w.transposed(), x), reads, writes, Taps(*zip(*taps, strict=True)), strided)


def _plan_filter(this: _Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    plan = this.plan
    groups, w = (1, _across_groups(w)) if this.depthwise else (geometry.groups, w.transposed())
    y = packing.readable_image(plan, y, geometry)
    dy = packing.as_matrices(y, groups) or packing.as_matrices(packing.with_channels_last(plan, y), groups)
    assert dy
    if folded := packing.folds(geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
    else:
        x = packing.readable_image(plan, x, geometry)
    m, n = w.shape[-2], x.shape[-1] // groups
    count = geometry.taps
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


def _whole(image: Operand) -> Slide:
    return slide_of(image.shape[0], [Axis(size, size, 1) for size in image.shape[1:-1]])


def _forward_taps(geometry: Geometry) -> Taps:
    return Taps(*zip(*((axis.taps, 0, axis.dilation) for axis in geometry.axes), strict=True))


def _across_groups(w: Operand) -> Operand:
    """A depthwise filter as one group, with a row of weights for each tap."""
    return w.viewed((1, *w.shape[1:-1], w.shape[0]), (0, *w.strides[1:-1], w.strides[0]))


def _slide(
    this: _Pass, geometry: Geometry, arrays: tuple[Any, ...], reads: Slide, writes: Slide, taps: Taps, phases: Any
) -> None:
    plan = this.plan
    source, w, result = arrays
    bias = plan.inputs[2]
    groups, w = (1, _across_groups(w)) if this.depthwise else (geometry.groups, w)
    depth, columns = w.shape[-2:]
    pixels = geometry.batch * math.prod(reads.sides)
    copies = math.prod(writes.extents)
    # wgmma reads 8-bit and tf32 operands only along K.
    along_depth = plan.on_gpu and not this.depthwise and (this.arithmetic.tf32 or w.element.size == 1)
    w = packing.readable_filter(plan, w, geometry, along_depth)
    problem = _problem(this, pixels, columns, cdiv(geometry.taps, copies) * depth, groups * copies)
    matrices = None if phases or result.strides[-1] != 1 else packing.as_matrices(result, groups)
    # Few channels make for narrow tiles, which the fine steps of the tiles for TMA do not foresee.
    problem = problem._replace(b=storage_of(w, is_first=False), scattered=not matrices or min(depth, columns) < 64)
    keywords = plan.pick(_candidates(this, problem, depth, slices=1), this.config).keywords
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
        if not plan.on_gpu and keywords["BLOCK_M"] == 64 and problem.ms[0] >= 4096 * plan.processors:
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
        crowd = 8 if plan.on_gpu and count > 1 and keywords["BLOCK_M"] * keywords["BLOCK_N"] <= 1024 else 1
        ranked.append(Choice(keywords | {"TAPS": 1}, count * crowd))
    # A caller's tile may leave no registers for further taps.
    given = this.config is not None and not isinstance(this.config, str)
    ranked = [choice for choice in ranked if choice.keywords["TAPS"] == 1 or not given]
    return plan.pick(ranked, this.config)
