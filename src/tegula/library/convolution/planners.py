"""Plans the three passes of a convolution with the products' cost model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tegula.ir.types import I32, Shape
from tegula.library.convolution import contractions, depthwise, kernels, loops, packing, planes
from tegula.library.convolution.geometry import Axis, ConvolutionOptions, Geometry, Roles, for_kernels
from tegula.library.convolution.packing import image_layout
from tegula.library.convolution.walks import AxisWalk, Walk, to_features, to_image, walk_of
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem, Storage, storage_of
from tegula.library.matmul.planner import add_slices, plan_stacks
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.config import Config

_MOST_SUMS = 192  # registers of a thread, for the taps that share a program


class _Pass(NamedTuple):
    plan: Plan
    arithmetic: Arithmetic
    config: Any


def plan_convolution(
    roles: Roles, geometry_of: Callable[..., Geometry], plan: Plan, options: ConvolutionOptions
) -> None:
    if 0 in plan.results[0].shape:
        return
    precision = options.precision or ("tf32" if plan.tf32.convolutions else "highest")
    this = _Pass(plan, arithmetic_of(plan, precision), options.config)
    arrays = dict(zip(roles, (*plan.inputs[:2], *plan.results), strict=True))
    geometry = geometry_of(*plan.inputs[:2], options)
    geometry, x, w, y = for_kernels(geometry, arrays["image"], arrays["filter"], arrays["features"])
    if not plan.on_gpu and loops.fits(geometry) and _plan_on_cpu(this, geometry, roles[2], (x, w, y)):
        return
    if roles[2] == "filter" and geometry.is_depthwise:
        depthwise.plan_filter(*this, geometry, (x, w, y))
    elif roles[2] == "filter":
        _plan_filter(this, geometry, x, w, y)
    elif geometry.is_depthwise:
        is_image = roles[2] == "image"
        depthwise.plan_pass(*this, geometry, (y, w, x) if is_image else (x, w, y), is_image)
    elif stacks := _as_product(this, geometry, (y, w.transposed(), x) if roles[2] == "image" else (x, w, y)):
        plan_stacks(plan, this.arithmetic, stacks, ProductOptions(config=this.config))
    elif roles[2] == "image":
        y = packing.image_to_slide_over(plan, y, geometry, this.arithmetic)
        _slide(this, geometry, (y, w.transposed(), x), to_image)
    else:
        if packing.folds(geometry):
            geometry, x = packing.folded_image(plan, x, geometry)
            w = packing.folded_filter(plan, w, geometry)
        else:
            x = packing.image_to_slide_over(plan, x, geometry, this.arithmetic)
        _slide(this, geometry, (x, w, y), to_features)


def _plan_on_cpu(this: _Pass, geometry: Geometry, role: str, arrays: tuple[Operand, ...]) -> bool:
    """Whether it has planned the pass. A dot converts narrow types as it reads them, so they gain nothing in place."""
    x, w, y = arrays
    is_image = role == "image"
    if is_image:
        arrays = y, w.transposed(), x
    if this.config is None and planes.suits(geometry, x, w, y):
        if role == "filter":
            planes.plan_filter(this.plan, this.arithmetic, geometry, arrays)
        else:
            planes.plan_pass(this.plan, this.arithmetic, geometry, arrays, is_image)
    elif geometry.is_depthwise or this.arithmetic.element.size < 4:
        return False
    elif role == "filter":
        contractions.plan_filter(*this, geometry, arrays)
    elif _as_product(this, geometry, arrays):
        return False
    else:
        contractions.plan_pass(*this, geometry, arrays, is_image)
    return True


def _as_product(this: _Pass, geometry: Geometry, arrays: tuple[Operand, ...]) -> Any:
    """A filter of one tap is a matrix that multiplies each image. `matmul` reads channels-first ones with no copy."""
    is_pointwise = all(axis.is_pointwise for axis in geometry.axes)
    if not is_pointwise or geometry.groups > 1 or isinstance(this.config, Config):
        return None
    source = packing.merged(arrays[0], 1, -1)
    w = packing.merged(arrays[1], 1, -2)
    result = packing.merged(arrays[2], 1, -1)
    if not (source and w and result):
        return None
    # Otherwise a GPU gains nothing: either way TMA reads the image, or the image is copied.
    if this.plan.on_gpu and not (source.by_columns and source.whole_vectors and result.whole_vectors):
        return None
    matrix = w.viewed(w.shape[2:], w.strides[2:])
    bias = this.plan.inputs[2]
    return source, matrix.broadcast((geometry.batch, *matrix.shape)), result, bias and bias.broadcast(result.shape)


def _slide(this: _Pass, geometry: Geometry, arrays: tuple[Operand, ...], walking: Callable[[Axis], AxisWalk]) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    plan = this.plan
    source, w, result = arrays
    walk = walk_of(geometry.batch, list(map(walking, geometry.axes)))
    together = packing.groups_together(plan, geometry, this.arithmetic)
    if together == 1:
        # wgmma reads 8-bit and tf32 operands only along K.
        along_depth = plan.on_gpu and (this.arithmetic.tf32 or w.element.size == 1)
        _launch_product(this, walk, source, packing.readable_filter(plan, w, geometry, along_depth), result, None)
        return
    stack = packing.merged(w, 1, -2) or packing.readable_filter(plan, w, geometry, along_depth=False)
    w = stack.viewed((*stack.shape[:2], *w.shape[-2:]), stack.strides)  # without a copy's padding
    has_nan = plan.allocate("the flag for NaN", (1,), I32) if w.element.is_float else None
    _launch_product(this, walk, source, packing.joined_filter(plan, w, together, has_nan), result, has_nan)
    if has_nan:
        groups, _, _, columns = w.shape
        bias = plan.inputs[2]
        grid = walk.phase_count, groups, cdiv(walk.pixels, 64), cdiv(columns, 16)
        layouts = image_layout(source, groups), w.layout, image_layout(result, groups), bias and bias.layout
        plan.launch(
            kernels.separate_groups, (plan.processors,), (source, w, result, bias, has_nan), *layouts, *walk, columns,
            grid, BLOCK_M=64, BLOCK_N=16, BLOCK_K=32 if w.element.size == 1 else 16, **this.arithmetic.keywords,
        )  # fmt: skip


def _launch_product(this: _Pass, walk: Walk, source: Operand, w: Operand, result: Operand, has_nan: Any) -> None:
    plan = this.plan
    bias = plan.inputs[2]
    groups, taps = w.shape[:2]
    depth, columns = source.shape[-1] // groups, result.shape[-1] // groups  # a copy of w may be padded
    problem = _problem(this, walk.pixels, columns, cdiv(taps, walk.phase_count) * depth, groups * walk.phase_count)
    matrices = None if walk.phases or result.strides[-1] != 1 else packing.as_matrices(result, groups)
    # Few channels make for narrow tiles, which the fine steps of the tiles for TMA do not foresee.
    problem = problem._replace(b=storage_of(w, is_first=False), scattered=not matrices or min(depth, columns) < 64)
    keywords = plan.pick(_candidates(this, problem, depth, slices=1), this.config).keywords
    y_layout, writes = (matrices.layout, None) if matrices else (image_layout(result, groups), walk.writes)
    plan.launch(
        kernels.window_product,
        (cdiv(walk.pixels, keywords["BLOCK_M"]) * cdiv(columns, keywords["BLOCK_N"]), groups, walk.phase_count),
        (source, w, result, bias, has_nan), image_layout(source, groups), w.layout, y_layout, bias and bias.layout,
        walk.reads, writes, walk.taps, walk.phases, columns,
        **_constants(this, keywords, groups, depth, keywords["BLOCK_K"]),
    )  # fmt: skip


def _plan_filter(this: _Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    plan = this.plan
    w = w.transposed()
    together = packing.groups_together(plan, geometry, this.arithmetic)
    groups = geometry.groups // together
    y = packing.readable_image(plan, y, geometry)
    dy = packing.as_matrices(y, groups) or packing.as_matrices(packing.with_channels_last(plan, y), groups)
    assert dy
    if folded := packing.folds(geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
    else:
        x = packing.readable_image(plan, x, geometry)
    walk = walk_of(geometry.batch, list(map(to_features, geometry.axes)))
    m, n = y.shape[-1] // groups, x.shape[-1] // groups
    count = geometry.taps
    keywords, slices = _choose_for_filter(this, _problem(this, m, n, walk.pixels, groups * count), count)
    steps = max(cdiv(walk.pixels, keywords["BLOCK_K"]), 1)
    slice_steps = cdiv(steps, slices)
    slices = cdiv(steps, slice_steps)
    shape = slices, groups, count, m, round_up(n, keywords["BLOCK_N"])
    sums = plan.allocate("the partial sums", shape, this.arithmetic.sum)
    tiles = cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"])
    plan.launch(
        kernels.filter_product, (tiles, groups * count // keywords["TAPS"], slices), (x, dy, sums),
        image_layout(x, groups), dy.layout, sums.layout, walk.reads, walk.taps, slice_steps,
        **_constants(this, keywords, groups, n, keywords["BLOCK_N"]),
    )  # fmt: skip

    # A new filter's taps are evenly spaced.
    result = packing.merged(w, 0, -3) if folded else packing.merged(w, 1, -2)
    assert result
    slice_stride, group_stride, tap_stride, row, _ = sums.strides
    if folded:  # the taps of a row come out of the channels again
        between: Shape = tap_stride, n // w.shape[-3]
    elif together > 1:  # each group's sums are a block on the diagonal
        result = result.viewed((groups, together, *result.shape[1:]), (together * result.strides[0], *result.strides))
        between = group_stride, geometry.features * row + geometry.channels, tap_stride
    else:
        between = group_stride, tap_stride
    add_slices(plan, sums.viewed((slices, *result.shape), (slice_stride, *between, row, 1)), result, None, None)


def _constants(this: _Pass, keywords: dict[str, Any], groups: int, channels: int, tile: int) -> dict[str, Any]:
    return {**keywords, **this.arithmetic.keywords, "ADJOINING": groups > 1 and channels % tile == 0}


def _problem(this: _Pass, m: int, n: int, k: int, batches: int) -> Problem:
    types = this.arithmetic.element, this.arithmetic.result, this.arithmetic.tf32
    return Problem([m], [n], k, batches, *types, b=Storage(along_k=True), scattered=True, windowed=True)


def _fitted(side: int, size: int, least: int) -> int:
    """The side of a tile, or the half or quarter of it, that covers `size` most cheaply. Each tile costs a little."""
    sides = [side >> shift for shift in range(side.bit_length()) if shift == 0 or side % (least << shift) == 0]
    return min(sides, key=lambda each: cdiv(size, each) * (each + 16))


def _candidates(this: _Pass, problem: Problem, depth: int | None, slices: int | None) -> list[Choice]:
    """The products' tiles, narrowed for few channels. K starts again with every tap, after `depth`."""
    plan = this.plan
    [n] = problem.ns
    least = max(32 // problem.element.size, 8)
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
    plan = this.plan
    [m] = problem.ms
    [n] = problem.ns
    ranked = []
    if plan.device.target == "sm_90a" and problem.element.size == 2 and n < 128:
        rows = 64 if m <= 64 else 128
        columns = _fitted(128, n, 16)
        together = max(count for count in range(1, 9) if taps % count == 0 and count * columns <= 2 * _MOST_SUMS)
        blocks = problem.batches // together * cdiv(m, rows) * cdiv(n, columns)
        slices = max(1, min(plan.processors // blocks, problem.k // 256))
        stages = min((192 << 10) // ((rows + together * columns) * 128), 8)
        tile = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": 64, "TAPS": together}
        ranked.append(Choice(tile | {"num_warps": rows // 16, "num_stages": stages}, slices))
    for keywords, count in _candidates(this, problem, None, None):
        ranked.append(Choice(keywords | {"TAPS": 1}, count))
    # A caller's tile may leave no registers for further taps.
    given = this.config is not None and not isinstance(this.config, str)
    ranked = [choice for choice in ranked if choice.keywords["TAPS"] == 1 or not given]
    return plan.pick(ranked, this.config)
