"""Chooses the way for each pass of a convolution, and plans those that slide a window: the features and the image."""

import math
from collections.abc import Callable
from typing import Any

from tegula.errors import OptionError
from tegula.library.convolution import depthwise, filters, kernels, packing, tiles
from tegula.library.convolution.cpu import contractions, loops, planes
from tegula.library.convolution.geometry import Axis, ConvolutionOptions, Geometry, Roles, for_kernels
from tegula.library.convolution.packing import image_layout
from tegula.library.convolution.tiles import Pass
from tegula.library.convolution.walks import AxisWalk, Walk, to_features, to_image, walk_of
from tegula.library.costs.problems import storage_of
from tegula.library.matmul.planner import plan_stacks
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.planning.arithmetic import arithmetic_of
from tegula.library.planning.copies import is_storable, pointer_layout
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.config import Config

_MOST_PHASES = 1 << 20


def plan_convolution(
    roles: Roles, geometry_of: Callable[..., Geometry], plan: Plan, options: ConvolutionOptions
) -> None:
    if 0 in plan.results[0].shape:
        return
    precision = options.precision or ("tf32" if plan.tf32.convolutions else "highest")
    this = Pass(plan, arithmetic_of(plan, precision), options.config)
    arrays = dict(zip(roles, (*plan.inputs[:2], *plan.results), strict=True))
    geometry = geometry_of(*plan.inputs[:2], options)
    geometry, x, w, y = for_kernels(geometry, arrays["image"], arrays["filter"], arrays["features"])
    if roles[2] == "image":
        _check_phases(geometry)
    if not plan.on_gpu and _plan_on_cpu(this, geometry, roles[2], (x, w, y)):
        return
    if roles[2] == "filter" and geometry.is_depthwise:
        depthwise.plan_filter(*this, geometry, (x, w, y))
    elif roles[2] == "filter":
        filters.plan_filter(this, geometry, x, w, y)
    elif geometry.is_depthwise:
        is_image = roles[2] == "image"
        depthwise.plan_pass(*this, geometry, (y, w, x) if is_image else (x, w, y), is_image)
    elif stacks := _as_product(this, geometry, (y, w.transposed(), x) if roles[2] == "image" else (x, w, y)):
        plan_stacks(plan, this.arithmetic, stacks, ProductOptions(config=this.config))
    elif roles[2] == "image":
        _slide(this, geometry, (y, w.transposed(), x), to_image)
    else:
        if packing.folds(this, geometry):
            geometry, x = packing.folded_image(plan, x, geometry)
            w = packing.folded_filter(plan, w, geometry)
        _slide(this, geometry, (x, w, y), to_features)


def _check_phases(geometry: Geometry) -> None:
    """Each takes a program, even if the image is too small to have a pixel in it."""
    strides = tuple(to_image(axis).phases[0] for axis in geometry.axes)
    sizes = tuple(axis.size for axis in geometry.axes)
    if math.prod(strides) > max(math.prod(sizes), _MOST_PHASES):
        raise OptionError(
            f"a stride of {strides} has more offsets than an image of {sizes} has pixels, and more than "
            f"{_MOST_PHASES}. Use a shorter stride and less padding."
        )


def _plan_on_cpu(this: Pass, geometry: Geometry, role: str, arrays: tuple[Operand, ...]) -> bool:
    """Whether it has planned the pass. A dot converts narrow types as it reads them, so they gain nothing in place."""
    x, w, y = arrays
    is_image = role == "image"
    if not loops.fits(geometry, is_image):
        return False
    if is_image:
        arrays = y, w.transposed(), x
    if this.config is None and this.plan.device.target.startswith("cpu") and planes.suits(geometry, x, w, y):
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


def _as_product(this: Pass, geometry: Geometry, arrays: tuple[Operand, ...]) -> Any:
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


def _slide(this: Pass, geometry: Geometry, arrays: tuple[Operand, ...], walking: Callable[[Axis], AxisWalk]) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    plan = this.plan
    source, w, result = arrays
    walk = walk_of(geometry.batch, list(map(walking, geometry.axes)))
    together = packing.groups_together(this, geometry)
    in_parts = this.gains_from_parts(geometry, "window")
    if in_parts or not packing.stays_in_place(plan, source, geometry, this.arithmetic):
        source = packing.readable_image(plan, source, geometry)
    if together == 1 and not in_parts:
        # wgmma reads 8-bit and tf32 operands only along K.
        along_depth = plan.on_gpu and (this.arithmetic.tf32 or w.element.size == 1)
        _launch_product(this, walk, source, packing.readable_filter(plan, w, geometry, along_depth), result, None)
        return

    stack = packing.merged(w, 1, -2) or packing.readable_filter(plan, w, geometry, along_depth=False)
    stack = stack.viewed((*stack.shape[:2], *w.shape[-2:]), stack.strides)  # without a copy's padding
    has_nan = packing.nan_flag(plan) if w.element.is_float else None
    if in_parts:
        weights = packing.copied_filter(plan, w, along_depth=True, has_nan=has_nan)
    else:
        weights = packing.joined_filter(plan, stack, together, has_nan)
    _launch_product(this, walk, source, weights, result, has_nan)
    if has_nan:
        groups, _, _, columns = stack.shape
        bias = plan.inputs[2]
        width = 64 if columns > 32 else 16
        grid = walk.phase_count, groups, cdiv(walk.pixels, 64), cdiv(columns, width)
        x_layout, y_layout = (image_layout(plan, each, groups) for each in (source, result))
        layouts = x_layout, stack.layout, y_layout, bias and bias.layout
        plan.launch(
            kernels.repair_windows, (plan.processors,), (source, stack, result, bias, has_nan), *layouts, *walk,
            columns, grid, BLOCK_M=64, BLOCK_N=width, BLOCK_K=32 if w.element.size == 1 else 16,
            allow_tma=packing.allows_tma(plan, source, stack),
            **this.arithmetic.keywords,
        )  # fmt: skip


def _launch_product(this: Pass, walk: Walk, source: Operand, w: Operand, result: Operand, has_nan: Any) -> None:
    plan = this.plan
    bias = plan.inputs[2]
    *parts, groups, taps = w.shape[:-2]
    depth, columns = source.shape[-1] // groups, result.shape[-1] // groups  # a copy of w may be padded
    problem = this.problem(walk.pixels, columns, cdiv(taps, walk.phase_count) * depth, groups * walk.phase_count)
    allow_tma = packing.allows_tma(plan, source, w)
    matrices = None if walk.phases or result.strides[-1] != 1 else packing.as_matrices(result, groups)
    if matrices and this.is_on_hopper and not is_storable(matrices):
        matrices = None  # a guard for TMA would fail, and cost the loads theirs too
    # Few channels make for narrow tiles, which the fine steps of the tiles for TMA do not foresee.
    problem = problem._replace(b=storage_of(w, is_first=False), scattered=not matrices or min(depth, columns) < 64)
    if this.is_on_tensor_cores and packing.needs_threads(source, w):
        problem = problem._replace(a=packing.window_storage(source, groups, along_k=True), odd_operands=True)
    if parts:
        keywords = tiles.for_windows_in_parts(this, problem, depth)
    else:
        keywords = tiles.for_windows(this, problem, depth, has_phases=bool(walk.phases))

    stack = packing.merged(result, 1, -1)
    vector = 0
    writes = None
    if matrices:
        y_layout: Any = matrices.layout if allow_tma else pointer_layout(plan, matrices)
    elif plan.on_gpu and stack and stack.strides[1] == 1 and not walk.phases:
        (batch, pixels, _), (image_stride, _, channel_stride) = stack.layout
        vector = math.gcd(16 // result.element.size, pixels, image_stride, channel_stride)
        y_layout = (batch, columns, pixels // vector), (image_stride // vector, channel_stride // vector)
    else:
        y_layout = image_layout(plan, result, groups)
        writes = walk.writes
    x_layout = image_layout(plan, source, groups)
    w_layout = w.layout if allow_tma else pointer_layout(plan, w)
    plan.launch(
        kernels.window_product,
        (cdiv(walk.pixels, keywords["BLOCK_M"]) * cdiv(columns, keywords["BLOCK_N"]), groups, walk.phase_count),
        (source, w, result, bias, has_nan), x_layout, w_layout, y_layout, bias and bias.layout,
        walk.reads, writes, walk.taps, walk.phases, columns,
        ADJOINING=packing.adjoins(source, groups, keywords["BLOCK_K"]), VECTOR=vector, allow_tma=allow_tma,
        **this.arithmetic.keywords | keywords,
    )  # fmt: skip
