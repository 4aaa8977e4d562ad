"""Plans the filter gradient: a product for each tap, over slices of the pixels, and then the sum of the slices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tegula.ir.types import Shape
from tegula.library.convolution import copies, kernels, packing, tiles
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.convolution.packing import image_layout
from tegula.library.convolution.tiles import Pass
from tegula.library.convolution.walks import AxisWalk, Walk, slide_of, to_features, to_image, walk_of
from tegula.library.costs.problems import Problem, Storage, storage_of
from tegula.library.matmul.planner import add_slices, plan_stacks
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.planning.copies import is_storable, pointer_layout
from tegula.library.planning.operands import Operand, round_up
from tegula.runtime.arithmetic import cdiv, next_power_of_2
from tegula.runtime.config import Config

_MOST_SCATTERED = 1 << 17  # elements of a filter that are worth writing one by one, to save a launch
_WGMMA_ROWS = 64
WORTH_SLIDING = 1 << 29  # multiply-adds, which pay for the launch that repairs
_WORTH_TURNING = 200  # uses of an element of dy
_FEW_CHANNELS = 32
_REPAIR_TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "TAPS": 1, "num_stages": 2}


class _Parts(NamedTuple):
    dy: Operand  # [parts, pixels, features]
    has_nan: Operand


def _in_parts(this: Pass, y: Operand) -> _Parts:
    has_nan = packing.nan_flag(this.plan)
    copy = copies.rearranged(this.plan, y, range(len(y.shape)), has_nan)
    dy = packing.merged(copy.viewed((copy.shape[0], *y.shape), copy.strides), 1, -1)
    assert dy
    return _Parts(dy, has_nan)


def plan_filter(this: Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    plan = this.plan
    w = w.transposed()
    if _planned_by_images(this, geometry, x, w, y):
        return
    together = packing.groups_together(this, geometry)
    parts = _in_parts(this, y) if this.gains_from_parts(geometry, "filter") else None
    copies_pay = bool(parts) or not packing.stays_in_place(plan, x, geometry, this.arithmetic)
    if copies_pay and not parts:
        y = _readable_gradient(this, geometry, y)
    if folded := packing.folds(this, geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
    elif copies_pay:
        x = packing.readable_image(plan, x, geometry)

    if together == 1 and not folded and _slides_over_features(this, geometry):
        _plan_sums(this, geometry, (y, w.transposed(), x), to_image)
        _plan_repair(this, geometry, (x, w, y))
    else:
        _plan_sums(this, geometry, (x, w, y), to_features, together, folded, parts)


def _plan_sums(
    this: Pass, geometry: Geometry, arrays: tuple[Operand, ...], walking: Callable[[Axis], AxisWalk],
    together: int = 1, folded: bool = False, parts: _Parts | None = None,
) -> None:  # fmt: skip
    """The window slides over the first of the arrays. `together` groups are multiplied as one."""
    plan = this.plan
    x, w, y = arrays
    groups = geometry.groups // together
    has_nan = parts.has_nan if parts else None
    walk = walk_of(geometry.batch, list(map(walking, geometry.axes)))
    m = y.shape[-1] // groups
    n = x.shape[-1] // groups
    result = packing.merged(w, 0, -3) if folded else packing.merged(w, 1, -2)
    assert result  # a new filter's taps are evenly spaced
    may_be_whole = together == 1 and not folded and (result.strides[-1] == 1 or math.prod(w.shape) < _MOST_SCATTERED)
    dy, writes = _as_read(y, groups)
    problem = _as_stored(this, this.problem(m, n, walk.pixels, groups * geometry.taps), x, dy, groups, bool(writes))
    if parts:
        keywords, slices = tiles.for_filter_in_parts(this, problem)
    else:
        keywords, slices = tiles.for_filter(this, problem, geometry.taps, may_be_whole)
    steps = max(cdiv(walk.pixels, keywords["BLOCK_K"]), 1)
    slice_steps = cdiv(steps, slices)
    slices = cdiv(steps, slice_steps)

    if may_be_whole and slices == keywords["TAPS"] == 1:
        sums = result.with_axis(-5)
    else:
        shape = slices, groups, geometry.taps, m, round_up(n, keywords["BLOCK_N"])
        sums = plan.allocate("the partial sums", shape, this.arithmetic.sum)
    if parts:
        _launch(this, walk, (x, packing.in_groups(parts.dy, groups), sums, has_nan), None, slice_steps, keywords)
        keywords = _REPAIR_TILE
    _launch(this, walk, (x, dy, sums, has_nan), writes, slice_steps, keywords)
    if sums.slot == result.slot:
        return

    slice_stride, group_stride, tap_stride, row, _ = sums.strides
    if folded:  # the taps of a row come out of the channels again
        between: Shape = tap_stride, n // w.shape[-3]
    elif together > 1:  # each group's sums are a block on the diagonal
        result = result.viewed((groups, together, *result.shape[1:]), (together * result.strides[0], *result.strides))
        between = group_stride, geometry.features * row + geometry.channels, tap_stride
    else:
        between = group_stride, tap_stride
    _add_slices(this, sums.viewed((slices, *result.shape), (slice_stride, *between, row, 1)), result)


def _as_stored(this: Pass, problem: Problem, x: Operand, dy: Operand, groups: int, is_image: bool) -> Problem:
    """With how the operands lie, where that calls for other tiles."""
    a = packing.window_storage(dy, groups, along_k=False) if is_image else storage_of(dy.transposed(), is_first=True)
    b = packing.window_storage(x, groups, along_k=False)
    if this.is_on_tensor_cores and packing.needs_threads(x, dy, is_image):
        return problem._replace(a=a, b=b, odd_operands=True)
    if not (this.is_on_hopper and this.is_on_tensor_cores):
        return problem
    if problem.tf32 and not a.along_k:
        return problem._replace(a=a, b=b)
    # TMA turns nothing, and `wgmma` reads 16 bits either way. So only the alignment of the pixels counts.
    return problem._replace(a=Storage(True, a.alignment), b=Storage(True, b.alignment))


def _slides_over_features(this: Pass, geometry: Geometry) -> bool:
    """The operand under the window is read once for each tap, so it had better be the one with fewer channels.

    Without a stride, the filter's transpose is the same product with the window over dy, and its taps in reverse.
    That sums over the pixels of x, and not over those of dy.
    """
    is_narrow = geometry.features < _WGMMA_ROWS <= geometry.channels
    slides = geometry.taps > 1 and all(axis.stride == 1 for axis in geometry.axes)
    adds_little = math.prod(axis.size for axis in geometry.axes) <= 2 * math.prod(axis.side for axis in geometry.axes)
    return is_narrow and slides and adds_little and geometry.work >= WORTH_SLIDING and this.shares_taps


def _plan_repair(this: Pass, geometry: Geometry, arrays: tuple[Operand, ...]) -> None:
    """A window over dy has zeros past its edges, which make a NaN of an infinity in x at taps that never read it."""
    x, w, y = arrays
    walk = walk_of(geometry.batch, list(map(to_features, geometry.axes)))
    result = packing.merged(w, 1, -2)
    assert result
    y, writes = _as_read(y, geometry.groups)
    steps = cdiv(walk.pixels, _REPAIR_TILE["BLOCK_K"])
    _launch(this, walk, (x, y, result.with_axis(-5), None), writes, steps, _REPAIR_TILE | {"REPAIRS": True})


def _planned_by_images(this: Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> bool:
    """Under one tap each image is a slice, which `matmul` reads with its channels first and no copy."""
    is_pointwise = all(axis.is_pointwise for axis in geometry.axes) and geometry.groups == 1
    if not (is_pointwise and this.plan.on_gpu and geometry.work) or isinstance(this.config, Config):
        return False
    images = packing.merged(x, 1, -1)
    gradients = packing.merged(y, 1, -1)
    if not (images and gradients and all(each.by_columns and each.whole_vectors for each in (images, gradients))):
        return False
    m, n = w.shape[-2:]
    element = this.arithmetic.sum
    if m * n * element.size > (m + n) * images.shape[1] * x.element.size:  # the sums would cost more than copies
        return False
    sums = this.plan.allocate("the partial sums", (geometry.batch, m, n), element)
    stacks = gradients.transposed(), images, sums, None
    plan_stacks(this.plan, this.arithmetic._replace(result=element), stacks, ProductOptions(config=this.config))
    add_slices(this.plan, sums, w.viewed((m, n), w.strides[-2:]), None, None)
    return True


def _readable_gradient(this: Pass, geometry: Geometry, y: Operand) -> Operand:
    """wgmma reads one operand of tf32 only along K. With few channels, `mma.sync` does better on dy as it lies."""
    is_turned_cheaply = y.strides[-1] != 1 or geometry.taps * geometry.channels >= _WORTH_TURNING
    gains = this.is_on_hopper and this.arithmetic.tf32 and min(geometry.channels, geometry.features) > _FEW_CHANNELS
    if gains and is_turned_cheaply and packing.is_worth_copies(geometry):
        return copies.by_channels(this.plan, y)
    return packing.readable_image(this.plan, y, geometry)


def _as_read(y: Operand, groups: int) -> tuple[Operand, Any]:
    """A matrix for each group if the pixels are evenly spaced, and otherwise an image under a window of one pixel."""
    if matrices := packing.as_matrices(y, groups):
        return matrices, None
    y = packing.merged(y, 1, -1) or y
    return y, slide_of(y.shape[0], [Axis(size, size, 1) for size in y.shape[1:-1]])


def _launch(this: Pass, walk: Walk, arrays: Any, writes: Any, slice_steps: int, keywords: dict[str, Any]) -> None:
    plan = this.plan
    x, dy, sums, _ = arrays
    slices, groups, taps, m, n = sums.shape
    grid = cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"]), groups * taps // keywords["TAPS"], slices
    allow_tma = packing.allows_tma(plan, x, dy, is_image=bool(writes))
    dy_layout: Any = dy.layout if allow_tma else pointer_layout(plan, dy)
    if writes:
        dy_layout = image_layout(plan, dy, groups)
    layouts = image_layout(plan, x, groups), dy_layout, sums.layout
    is_result = sums.slot == plan.results[0].slot
    plan.launch(
        kernels.filter_product, grid, arrays, *layouts, walk.reads, writes, walk.taps, slice_steps,
        ADJOINING=packing.adjoins(x, groups, keywords["BLOCK_N"]), IS_RESULT=is_result,
        SCATTERS=is_result and not is_storable(sums), allow_tma=allow_tma, **this.arithmetic.keywords | keywords,
    )  # fmt: skip


def _add_slices(this: Pass, sums: Operand, result: Operand) -> None:
    """In PyTorch's usual filter the taps are neighbours, so there a tile's rows are taps and not features."""
    tile = None
    if this.plan.on_gpu and result.strides[-3] == 1 < result.shape[-3] and sums.shape[0] <= 16:
        sums, result = (each.permuted([*range(len(each.shape) - 3), -2, -3, -1]) for each in (sums, result))
        tile = min(next_power_of_2(sums.shape[0]), 4), *((4, 128) if result.shape[-2] <= 4 else (16, 64))
    add_slices(this.plan, sums, result, None, None, tile=tile)
