"""Gives a convolution's operands the forms that its kernels read, with a copy where that is needed or pays.

A window's tile is read along the channels, once for every tap. So an image whose channels are not contiguous is worth
one pass that makes them so.
"""

import itertools
import math
from typing import Any

from tegula.ir.types import I32
from tegula.library.convolution import copies, copy_kernels, kernels
from tegula.library.convolution.geometry import Axis, Geometry
from tegula.library.convolution.tiles import Pass
from tegula.library.convolution.walks import slide_of
from tegula.library.costs.problems import Storage
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.copies import WORTH_REPACKING, launch_by_tiles, padded, plan_copy, pointer_layout, repacked
from tegula.library.planning.operands import Operand, merge_axes, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv, next_power_of_2

_FEW_CHANNELS = 8
_FEW_UNDER_WIDE_FILTER = 32
_WIDE_FILTER = 5  # taps of a row
_WORTH_TURNING = 1 << 28  # multiply-adds
_WORTH_WIDE_FOLDS = 1 << 30  # likewise
_WORTH_LINES = 1 << 32  # likewise
_REUSED_FOR_LINES = 4096  # uses of an element
_LINE_BYTES = 128
_GROUP_BYTES = 128  # of a pixel in a joined group, for tensor cores
_GROUP_CHANNELS = 16  # the same for FMAs
_ROWS = 512  # pixels that a program copies, of 8 channels or fewer


def is_worth_copies(geometry: Geometry) -> bool:
    # Without products to share them, each multiply-add of a depthwise convolution costs a load.
    return geometry.work * (32 if geometry.channels == geometry.features == 1 else 1) >= WORTH_REPACKING


def is_quick(plan: Plan, array: Operand) -> bool:
    return array.strides[-1] == 1 and (array.whole_vectors or not plan.on_gpu)


def _one_group(image: Operand, groups: int) -> Operand:
    return image.viewed((*image.shape[:-1], image.shape[-1] // groups), image.strides)


def image_layout(plan: Plan, image: Operand, groups: int) -> tuple[Any, ...]:
    group = _one_group(image, groups)
    shape, strides = pointer_layout(plan, group) if image.strides[-1] == 1 else group.layout
    return groups, shape[-1], strides


def _alignment(image: Operand) -> int:
    """Of its pixels, in bytes."""
    return math.gcd(_LINE_BYTES, *(stride * image.element.size for stride in image.strides[:-1]))


def window_storage(image: Operand, groups: int, along_k: bool) -> Storage:
    """`along_k` says that K runs over the channels, and not over the pixels."""
    has_rows = image.strides[-1] == 1
    width = _one_group(image, groups).vector_width if has_rows else 1
    return Storage(along_k == has_rows, _alignment(image) if has_rows else _LINE_BYTES, width * image.element.size)


def _with_rows(image: Operand, other: Operand, is_image: bool) -> list[Operand]:
    """Those of a product's operands that are contiguous along an axis of their tiles. An image needs channels."""
    has_rows = image.strides[-1] == 1, other.strides[-1] == 1 or (other.by_columns and not is_image)
    return list(itertools.compress((image, other), has_rows))


def needs_threads(image: Operand, other: Operand, is_image: bool = False) -> bool:
    """Whether TMA cannot load both. `is_image` says that the other is read through a window too."""
    return sum(each.whole_vectors for each in _with_rows(image, other, is_image)) < 2


def allows_tma(plan: Plan, image: Operand, other: Operand, is_image: bool = False) -> bool:
    """The compiler sees for itself which has no rows. That rows are odd it would learn only from a guard that fails."""
    return not plan.on_gpu or all(each.whole_vectors for each in _with_rows(image, other, is_image))


def adjoins(image: Operand, groups: int, width: int) -> bool:
    """Whether tiles of this width never reach from one group into the next."""
    return groups > 1 and image.shape[-1] // groups % width == 0


def nan_flag(plan: Plan) -> Operand:
    return plan.allocate("the flag for NaN", (1,), I32)


def with_channels_last(plan: Plan, image: Operand) -> Operand:
    """A copy."""
    if plan.on_gpu:
        copy = copies.rearranged(plan, image, range(len(image.shape)))
        return copy.viewed(image.shape, copy.strides)
    copy = plan.allocate(f"the copy of {image.name}", image.shape, image.element)
    copy_image(plan, image, copy)
    return copy


def copy_image(plan: Plan, image: Operand, copy: Operand) -> None:
    outer, (image_walk, copy_walk) = merge_axes(image.shape[:-1], [image.strides[:-1], copy.strides[:-1]])
    plan_copy(plan, image.with_outer_axes(outer, image_walk), copy.with_outer_axes(outer, copy_walk))


def readable_image(plan: Plan, image: Operand, geometry: Geometry) -> Operand:
    is_slow = not is_quick(plan, image) or (plan.on_gpu and _gains_from_lines(image, geometry))
    return with_channels_last(plan, image) if is_worth_copies(geometry) and is_slow else image


def _gains_from_lines(image: Operand, geometry: Geometry) -> bool:
    """TMA takes twice as long over pixels that start at odd multiples of 16 bytes. That counts if it is repeated."""
    is_long = image.shape[-1] // geometry.groups * image.element.size >= _LINE_BYTES
    is_reused = geometry.work >= max(_WORTH_LINES, _REUSED_FOR_LINES * math.prod(image.shape))
    return _alignment(image) == 16 and is_long and is_reused and not image.overlaps_itself


def stays_in_place(plan: Plan, image: Operand, geometry: Geometry, arithmetic: Arithmetic) -> bool:
    """A GPU's FMAs can take their rows along the pixels too. That is slower, but for small work less so than a copy."""
    by_fma = plan.on_gpu and image.element.size >= 4 and not arithmetic.tf32
    return by_fma and image.strides[-2] == 1 and geometry.work < _WORTH_TURNING


def merged(array: Operand, start: int, stop: int) -> Operand | None:
    """With those axes as one, if their strides allow it."""
    shape, [walk] = merge_axes(array.shape[start:stop], [array.strides[start:stop]])
    *others, stride = [step for side, step in zip(shape, walk, strict=True) if side != 1] or [0]
    if others and 0 not in shape:
        return None
    sides = *array.shape[:start], math.prod(shape), *array.shape[stop:]
    return array.viewed(sides, (*array.strides[:start], stride, *array.strides[stop:]))


def as_matrices(image: Operand, groups: int) -> Operand | None:
    """[groups, pixels, channels], if the pixels are evenly spaced."""
    if not (matrix := merged(image, 0, -1)):
        return None
    return in_groups(matrix, groups)


def in_groups(matrix: Operand, groups: int) -> Operand:
    """With a new axis before the last two, for the groups of its columns."""
    (*outer, pixels, channels), (*walk, down, across) = matrix.layout
    width = channels // groups
    return matrix.viewed((*outer, groups, pixels, width), (*walk, width * across, down, across)).tidied()


def readable_filter(plan: Plan, w: Operand, geometry: Geometry, along_depth: bool) -> Operand:
    """[groups, taps, depth, columns]. `along_depth` asks for that axis to be the contiguous one."""
    stack = (stack := merged(w, 1, -2)) and stack.tidied()
    quick = stack and is_quick(plan, stack.transposed() if stack.by_columns or along_depth else stack)
    if stack and (quick or not is_worth_copies(geometry)):
        return stack
    if plan.on_gpu:
        return copied_filter(plan, w, along_depth or w.shape[-2] > 1)
    stack = merged(repacked(plan, w, by_columns=False), 1, -2)
    assert stack
    return stack


def copied_filter(plan: Plan, w: Operand, along_depth: bool, has_nan: Operand | None = None) -> Operand:
    """For a GPU. With `has_nan` it is in parts."""
    *taps, depth, columns = range(1, len(w.shape))
    order = (0, columns, *taps, depth) if along_depth else (0, depth, *taps, columns)
    stack = merged(copies.rearranged(plan, w, order, has_nan), -2 - len(taps), -2)
    assert stack
    return stack.tidied()


def folds(this: Pass, geometry: Geometry) -> bool:
    last = geometry.axes[-1]
    saves_much = this.is_on_tensor_cores and last.taps >= _WIDE_FILTER and geometry.work >= _WORTH_WIDE_FOLDS
    few = geometry.groups == 1 and geometry.channels <= (_FEW_UNDER_WIDE_FILTER if saves_much else _FEW_CHANNELS)
    return few and last.taps > 1 and last.dilation == 1 and is_worth_copies(geometry)


def folded_image(plan: Plan, x: Operand, geometry: Geometry) -> tuple[Geometry, Operand]:
    """An image of few channels, seen so that a row of the filter is a single tap.

    With the channels last and the padding written out, the pixels under a row of taps are one run of memory. Three
    channels under seven taps become 28 channels of an image whose pixels overlap, so nothing is stored twice. The
    fourth channel is a zero that makes each run start on a multiple of 16 bytes.
    """
    *others, last = geometry.axes
    unit = 16 // math.gcd(16, last.stride * x.element.size) if plan.on_gpu else 1
    pitch = round_up(geometry.channels, unit)
    width = round_up((last.side - 1) * last.stride + last.taps, 16)
    copy = plan.allocate(f"the copy of {x.name}", (*x.shape[:-2], width, pitch), x.element)
    whole = (*(Axis(axis.size, axis.size, 1) for axis in others), Axis(last.size, width, 1, padding=last.padding))
    pixels = math.prod(copy.shape[:-1])
    sizes = image_layout(plan, x, 1), pixels, slide_of(geometry.batch, whole)
    rows = _ROWS // next_power_of_2(max(cdiv(pitch, 8), 1))
    plan.launch(kernels.copy_padded, (cdiv(pixels, rows),), (x, copy), *sizes, ROWS=rows, COLUMNS=pitch)
    geometry = geometry._replace(channels=last.taps * pitch, axes=(*others, Axis(last.side, last.side, 1)))
    return geometry, copy.viewed(
        (*x.shape[:-2], last.side, geometry.channels), (*copy.strides[:-2], last.stride * pitch, 1)
    )


def folded_filter(plan: Plan, w: Operand, geometry: Geometry) -> Operand:
    """The filter that goes with a folded image. Zeros stand against the added channels."""
    *outer, taps, _, features = w.shape
    row = round_up(geometry.channels, 16)
    pitch = geometry.channels // taps
    copy = plan.allocate(f"the copy of {w.name}", (*outer, 1, features, row), w.element)
    plan_copy(plan, w.transposed(), copy.viewed((*outer, taps, features, pitch), (*copy.strides[:-3], pitch, row, 1)))
    return copy.viewed((*copy.shape[:-1], geometry.channels), copy.strides).transposed()


def groups_together(this: Pass, geometry: Geometry) -> int:
    """How many small groups to multiply as one, through a filter with zeros between them.

    A tile of 8 channels leaves most of an instruction and of each load empty. The zeros cost less than that.
    """
    width = _GROUP_BYTES // this.arithmetic.element.size if this.is_on_tensor_cores else _GROUP_CHANNELS
    fewer, more = sorted([geometry.channels, geometry.features])
    most = min(width // fewer, 2 * width // more) if fewer else 1
    if geometry.work * most < WORTH_REPACKING:
        return 1
    return max((count for count in range(1, most + 1) if geometry.groups % count == 0), default=1)


def joined_filter(plan: Plan, w: Operand, together: int, has_nan: Operand | None) -> Operand:
    """[groups / together, taps, depth * together, columns * together], with the groups' matrices on the diagonal."""
    groups, taps, depth, columns = w.shape
    shape = groups // together, taps, columns * together, depth * together
    joined = padded(plan, f"the copy of {w.name}", shape, w.element)
    layouts = w.transposed().layout, joined.layout
    launch_by_tiles(plan, copy_kernels.join_groups, joined.shape, (32, 64), (w, joined, has_nan), *layouts)
    return joined.viewed(shape, joined.strides).transposed()
