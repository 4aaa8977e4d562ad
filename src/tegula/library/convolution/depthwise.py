"""Plans the depthwise convolutions, which have one channel in and out of each group, and no dot."""

import math
from typing import Any

from tegula.library.convolution import depthwise_kernels, packing
from tegula.library.convolution.cpu import lines
from tegula.library.convolution.geometry import Geometry
from tegula.library.convolution.runs import Run, may_unroll, run_of_features, run_of_image
from tegula.library.convolution.walks import to_features, to_image, walk_of
from tegula.library.costs.problems import Choice
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.copies import repacked
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv, next_power_of_2
from tegula.runtime.config import Config

_BUSY = 4096  # results for each multiprocessor. With fewer, a thread's long share only adds to the wait
_WORTH_REPACKING = 1 << 23  # multiply-adds, for a GPU's copy of the filter
_WORTH_TURNING = 1 << 13  # the same for a CPU's copies
_WIDEST_ON_CPU = 256  # channels of a tile


def _ranked(plan: Plan, geometry: Geometry, image: Operand, role: str, config: Any) -> list[Choice]:
    """Tiles, and the lengths of their runs along the first axis."""
    axis = geometry.axes[0]
    side = axis.size if role == "image" else axis.side
    results = math.prod(geometry.shape_of("image" if role == "image" else "features"))
    is_small = plan.on_gpu and results < _BUSY * plan.processors
    channels_last = image.strides[-1] == 1
    # A caller's tile may leave no registers for a run, and a run along the only axis would part neighbouring lanes.
    unrolls = not isinstance(config, Config) and (channels_last or len(geometry.axes) > 1)
    unrolls = unrolls and may_unroll(axis)
    longest = (2, 1) if is_small and role != "filter" else (8, 4)
    lengths = [cdiv(side, cdiv(side, most)) if unrolls else 0 for most in longest]
    width = min((64, 32, 16), key=lambda each: cdiv(geometry.groups, each) * (each + 4))
    if not plan.on_gpu:  # long rows repay finding their addresses, and short runs fit the registers
        width = round_up(cdiv(geometry.groups, cdiv(geometry.groups, _WIDEST_ON_CPU)), 8)
        tiles = [(1024 // next_power_of_2(width), width), (64, 16)]
        lengths.reverse()
    elif channels_last and is_small and role == "filter":  # narrow tiles make more programs, with fewer steps
        tiles = [(32, 8), (16, 32)]
        lengths.reverse()
    elif channels_last:  # a thread holds 4 channels, or 2
        tiles = [(512 // width, width), (256 // width, width), (1024 // width, width)]
        # With 32 bits, these passes were up to 1.7 times as fast where a thread holds 2 channels.
        is_crowded = image.element.size >= 4 and (role == "filter" or (role == "features" and axis.stride > 1))
        tiles = tiles[1::-1] if is_small or is_crowded else tiles
    elif is_small:  # and here 1
        is_long = results // geometry.groups > 64 * max(lengths[0], 1)
        tiles = [(128, 1), (32, 4)] if is_long else [(32, 4), (128, 1)]
    else:
        tiles = [(128, 4), (128, 2), (128, 1)]
    return [Choice({"BLOCK_M": m, "BLOCK_N": n, "RUN": length}) for m, n in tiles for length in dict.fromkeys(lengths)]


def _choose(
    plan: Plan, geometry: Geometry, arithmetic: Arithmetic, config: Any, images: list[Operand], role: str
) -> tuple[Run, Choice]:
    axis = geometry.axes[0]
    is_image = role == "image"
    choice = plan.pick(_ranked(plan, geometry, images[0], role, config), config)
    keywords = dict(choice.keywords)
    keywords.pop("BLOCK_K", None)
    if length := keywords.pop("RUN"):
        run = run_of_image(axis, length) if is_image else run_of_features(axis, length)
    else:
        run = Run(to_image(axis) if is_image else to_features(axis))
    vector = math.gcd(8, geometry.groups, *(stride for image in images for stride in image.strides[:-1]))
    keywords |= run.keywords | {"VECTOR": vector, "SUM": arithmetic.keywords["SUM"]}
    return run, choice._replace(keywords=keywords)


def _strides(array: Operand, vector: int) -> tuple[int, ...]:
    return *(stride // vector for stride in array.strides[:-1]), array.strides[-1]


def _by_taps(w: Operand) -> Operand:
    """The filter as [taps..., channels]."""
    return w.permuted([*range(1, len(w.shape) - 2), 0])


def _needs_turning(plan: Plan, image: Operand, geometry: Geometry) -> bool:
    """A CPU's vectors run along the channels, where a GPU's lanes may also run along the pixels."""
    return not plan.on_gpu and image.strides[-1] != 1 and geometry.work >= _WORTH_TURNING


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    source, w, result = arrays
    bias = plan.inputs[2]
    if _needs_turning(plan, source, geometry):
        source = packing.with_channels_last(plan, source)
    if _needs_turning(plan, result, geometry):
        turned = plan.allocate("the result with its channels last", result.shape, result.element)
        plan_pass(plan, arithmetic, config, geometry, (source, w, turned), is_image)
        packing.copy_image(plan, turned, result)
        return
    weights = packing.merged(_by_taps(w), 0, -1)
    copy_pays = geometry.work >= (_WORTH_REPACKING if plan.on_gpu else _WORTH_TURNING)
    if not weights or (source.strides[-1] == 1 and weights.strides[-1] != 1 and copy_pays):
        weights = packing.merged(repacked(plan, _by_taps(w), by_columns=False), 0, -1)
    assert weights
    if lines.suits(plan, config, geometry, (source, weights, result)):
        lines.plan_pass(plan, arithmetic, geometry, (source, weights, result), is_image)
        return
    role = "image" if is_image else "features"
    run, (keywords, _) = _choose(plan, geometry, arithmetic, config, [source, result, weights], role)
    walk = walk_of(geometry.batch, [run.walk, *map(to_image if is_image else to_features, geometry.axes[1:])])
    vector = keywords["VECTOR"]
    grid = cdiv(walk.pixels, keywords["BLOCK_M"]) * cdiv(geometry.groups, keywords["BLOCK_N"]), walk.phase_count
    strides = [_strides(each, vector) for each in (source, weights, result)]
    sizes = *strides, bias and bias.strides[0], geometry.groups // vector
    plan.launch(depthwise_kernels.depthwise_product, grid, (source, weights, result, bias), *sizes, *walk, **keywords)


def plan_filter(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...]
) -> None:
    x, w, y = arrays
    # A thread multiplies what it has loaded, so both must lie alike.
    if plan.on_gpu and (x.strides[-1] == 1) != (y.strides[-1] == 1):
        x, y = (packing.readable_image(plan, each, geometry) for each in (x, y))
    x, y = (packing.with_channels_last(plan, each) if _needs_turning(plan, each, geometry) else each for each in (x, y))
    result = packing.merged(_by_taps(w), 0, -1)
    assert result  # a new filter's taps are evenly spaced
    if lines.suits(plan, config, geometry, (x, y)):
        lines.plan_filter(plan, arithmetic, geometry, (x, result, y))
        return
    run, (keywords, slices) = _choose(plan, geometry, arithmetic, config, [x, y], "filter")
    walk = walk_of(geometry.batch, [run.walk, *map(to_features, geometry.axes[1:])])
    programs = cdiv(geometry.groups, keywords["BLOCK_N"]) * math.prod(walk.taps.counts)
    steps = max(cdiv(walk.pixels, keywords["BLOCK_M"]), 1)
    if not isinstance(config, Config):  # several waves, of slices that are long enough to pay for their last sums
        slices = min(cdiv(16 * plan.processors, programs), cdiv(steps, 4))
    slice_steps = cdiv(steps, slices)
    slices = cdiv(steps, slice_steps)
    sums = plan.allocate("the partial sums", (slices, *result.shape), arithmetic.sum) if slices > 1 else result
    keywords["RAGGED"] = geometry.axes[0].side % len(run.terms) != 0
    vector = keywords["VECTOR"]
    strides = _strides(x, vector), _strides(y, vector), sums.strides[-2:]
    sizes = *strides, geometry.groups // vector, *walk[:3], slice_steps
    plan.launch(depthwise_kernels.depthwise_filter_product, (programs, slices), (x, y, sums), *sizes, **keywords)
    if slices > 1:
        add_slices(plan, sums, result, None, None)
