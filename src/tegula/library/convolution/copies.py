"""Copies that give a GPU an operand with another axis contiguous. Those that follow each other share one launch."""

import itertools
import math
from collections.abc import Sequence

from tegula.driver.dlpack import row_major_strides
from tegula.ir.types import BF16, Shape
from tegula.library.convolution.copy_kernels import copy_each
from tegula.library.planning.copies import pointer_layout
from tegula.library.planning.operands import Operand, merge_axes, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv, next_power_of_2

_LINE_BYTES = 128
_PARTS = 3


def rearranged(plan: Plan, array: Operand, order: Sequence[int], has_nan: Operand | None = None) -> Operand:
    """A copy whose axes lie in this order. Zeros fill its rows to a multiple of 16, and long ones start on lines.

    With `has_nan`, the copy has a first axis for the parts of float32, and the flag is cleared.
    """
    source = array.permuted(order)
    *outer, side = source.shape
    element = BF16 if has_nan else array.element
    line = _LINE_BYTES // element.size
    parts = (_PARTS,) if has_nan else ()
    pitch = round_up(side, line if side > line else 16)
    copy = plan.allocate(f"the copy of {array.name}", (*parts, *outer, pitch), element)
    part_strides = copy.strides[: len(parts)]
    strides = copy.strides[len(parts) :]

    # A tile's rows go along the source's finest other axis, so that it reads neighbours as well as writing them.
    shape, walks = merge_axes(tuple(outer), [source.strides[:-1], strides[:-1]])
    axes = sorted(zip(shape, *walks, strict=True), key=lambda axis: -abs(axis[1]))
    shape, source_walk, walk = zip(*axes, strict=True)
    filled = copy.viewed((*parts, *shape, round_up(side, 16)), (*part_strides, *walk, 1))
    _launch(plan, source.with_outer_axes(shape, source_walk), filled, has_nan)
    places = [len(parts) + order.index(axis) for axis in sorted(order)]
    return copy.viewed((*copy.shape[:-1], filled.shape[-1]), copy.strides).permuted([*range(len(parts)), *places])


def by_channels(plan: Plan, image: Operand) -> Operand:
    """A copy in which each channel's pixels, of all the batch, are one row."""
    *pixels, channels = image.shape
    pitch = round_up(math.prod(pixels), _LINE_BYTES // image.element.size)
    copy = plan.allocate(f"the copy of {image.name}", (channels, pitch), image.element)
    copy = copy.viewed(image.shape, (*row_major_strides(tuple(pixels)), pitch))
    shape, (source_walk, walk) = merge_axes(tuple(pixels), [image.strides[:-1], copy.strides[:-1]])
    source = image.with_outer_axes(shape, source_walk)
    _launch(plan, source.transposed(), copy.with_outer_axes(shape, walk).transposed(), None)
    return copy


def _tile(source: Operand) -> Shape:
    rows, columns = source.shape[-2:]
    height = min(max(next_power_of_2(rows), 4), 256)
    width = min(max(next_power_of_2(columns), 16), 512)
    # A thread turns a square of whole vectors in its registers, and 128 threads need so many elements for that.
    has_squares = source.by_columns and source.whole_vectors and rows % 16 == 0
    size = 8192 if has_squares and source.element.size == 2 else 4096 if height > 32 else 2048
    width = min(width, max(size // height, 64))
    return min(height, size // width), width


def _launch(plan: Plan, source: Operand, copy: Operand, has_nan: Operand | None) -> None:
    pairs = [(source, copy)]
    last = plan.steps[-1] if plan.steps else None
    if last and last.kernel is copy_each and all(each.slot != source.slot for each in last.arrays[1]):
        earlier_sources, earlier_copies, flag = plan.steps.pop().arrays
        pairs[:0] = zip(earlier_sources, earlier_copies, strict=True)
        has_nan = has_nan or flag
    sources, copies = zip(*pairs, strict=True)
    tiles = tuple(map(_tile, sources))
    counts = (
        math.prod(each.shape[:-2]) * math.prod(map(cdiv, filled.shape[-2:], tile))
        for each, filled, tile in zip(sources, copies, tiles, strict=True)
    )
    firsts = 0, *itertools.accumulate(counts)
    layouts = (tuple(pointer_layout(plan, each) for each in arrays) for arrays in (sources, copies))
    plan.launch(copy_each, firsts[-1:], (sources, copies, has_nan), *layouts, firsts, TILES=tiles)
