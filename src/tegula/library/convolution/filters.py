"""Plans the filter gradient: a product for each tap, over slices of the pixels, and then the sum of the slices."""

from typing import Any

from tegula.ir.types import Shape
from tegula.library.convolution import copies, kernels, packing, tiles
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.convolution.packing import image_layout
from tegula.library.convolution.tiles import Pass
from tegula.library.convolution.walks import Walk, slide_of, to_features, walk_of
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.copies import is_storable
from tegula.library.planning.operands import Operand, round_up
from tegula.runtime.arithmetic import cdiv, next_power_of_2

_WORTH_TURNING = 256  # uses of an element of dy


def plan_filter(this: Pass, geometry: Geometry, x: Operand, w: Operand, y: Operand) -> None:
    plan = this.plan
    w = w.transposed()
    together = packing.groups_together(plan, geometry, this.arithmetic)
    groups = geometry.groups // together
    copies_pay = not packing.stays_in_place(plan, x, geometry, this.arithmetic)
    if copies_pay:
        y = _readable_gradient(this, geometry, y)
        y = y if packing.as_matrices(y, groups) else packing.with_channels_last(plan, y)
    if folded := packing.folds(geometry):
        geometry, x = packing.folded_image(plan, x, geometry)
    elif copies_pay:
        x = packing.readable_image(plan, x, geometry)

    walk = walk_of(geometry.batch, list(map(to_features, geometry.axes)))
    m = y.shape[-1] // groups
    n = x.shape[-1] // groups
    result = packing.merged(w, 0, -3) if folded else packing.merged(w, 1, -2)
    assert result  # a new filter's taps are evenly spaced
    may_be_whole = together == 1 and not folded and this.is_on_hopper and is_storable(result)
    problem = this.problem(m, n, walk.pixels, groups * geometry.taps)
    keywords, slices = tiles.for_filter(this, problem, geometry.taps, may_be_whole)
    steps = max(cdiv(walk.pixels, keywords["BLOCK_K"]), 1)
    slice_steps = cdiv(steps, slices)
    slices = cdiv(steps, slice_steps)

    if may_be_whole and slices == keywords["TAPS"] == 1:
        sums = result.with_axis(-5)
    else:
        shape = slices, groups, geometry.taps, m, round_up(n, keywords["BLOCK_N"])
        sums = plan.allocate("the partial sums", shape, this.arithmetic.sum)
    y, writes = _as_read(y, groups)
    _launch(this, walk, (x, y, sums), writes, slice_steps, keywords)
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


def _readable_gradient(this: Pass, geometry: Geometry, y: Operand) -> Operand:
    """wgmma reads one operand of tf32 only along K, and would otherwise turn it in every step."""
    is_turned_cheaply = y.strides[-1] != 1 or geometry.taps * geometry.channels >= _WORTH_TURNING
    if this.is_on_hopper and this.arithmetic.tf32 and is_turned_cheaply and packing.is_worth_copies(geometry):
        return copies.by_channels(this.plan, y)
    return packing.readable_image(this.plan, y, geometry)


def _as_read(y: Operand, groups: int) -> tuple[Operand, Any]:
    """A matrix for each group if the pixels are evenly spaced, and otherwise an image under a window of one pixel."""
    if matrices := packing.as_matrices(y, groups):
        return matrices, None
    y = packing.merged(y, 1, -1) or y
    return y, slide_of(y.shape[0], [Axis(size, size, 1) for size in y.shape[1:-1]])


def _launch(this: Pass, walk: Walk, arrays: Any, writes: Any, slice_steps: int, keywords: dict[str, Any]) -> None:
    x, dy, sums = arrays
    slices, groups, taps, m, n = sums.shape
    grid = cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"]), groups * taps // keywords["TAPS"], slices
    layouts = image_layout(x, groups), image_layout(dy, groups) if writes else dy.layout, sums.layout
    is_result = sums.slot == this.plan.results[0].slot
    this.plan.launch(
        kernels.filter_product, grid, arrays, *layouts, walk.reads, writes, walk.taps, slice_steps,
        ADJOINING=packing.adjoins(x, groups, keywords["BLOCK_N"]), IS_RESULT=is_result,
        **this.arithmetic.keywords | keywords,
    )  # fmt: skip


def _add_slices(this: Pass, sums: Operand, result: Operand) -> None:
    """In PyTorch's usual filter the taps are neighbours, so there a tile's rows are taps and not features."""
    tile = None
    if this.plan.on_gpu and result.strides[-3] == 1 < result.shape[-3] and sums.shape[0] <= 16:
        sums, result = (each.permuted([*range(len(each.shape) - 3), -2, -3, -1]) for each in (sums, result))
        tile = min(next_power_of_2(sums.shape[0]), 4), *((4, 128) if result.shape[-2] <= 4 else (16, 64))
    add_slices(this.plan, sums, result, None, None, tile=tile)
