"""Writes an image's padding out, so that a CPU's convolution needs no mask."""

import math
from collections.abc import Sequence

from tegula.library.convolution.cpu import contraction_kernels as kernels
from tegula.library.convolution.cpu.views import known
from tegula.library.convolution.packing import with_channels_last
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_SET_BYTES = 256  # Pixels that are a multiple of this apart compete for a few sets of the cache
_LINE_BYTES = 64
_SHORT_LINE = 16  # elements, which take longer to copy than the channels do to turn


def offset_of(index: Sequence[int], array: Operand) -> int:
    return sum(at * stride for at, stride in zip(index, array.strides, strict=True))


def is_turned_first(image: Operand, shape: list[int]) -> bool:
    return abs(image.strides[-2]) < abs(image.strides[-1]) and shape[-2] < _SHORT_LINE <= shape[-1]


def padded_copy(plan: Plan, image: Operand, shape: list[int], before: list[int]) -> Operand:
    """An array of that shape, with the image at the index `before` and zeros around it. Its axes keep their order."""
    if is_turned_first(image, shape):
        image = with_channels_last(plan, image)
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(image.strides[axis])))
    *outer, line = [(shape[axis], before[axis], image.shape[axis], image.strides[axis]) for axis in order]
    pitch = line[0]
    size = image.element.size
    if pitch * size % _SET_BYTES == 0:
        pitch += _LINE_BYTES // size
    stored = plan.allocate(f"the copy of {image.name}", (*(each[0] for each in outer), pitch), image.element)
    if pitch == line[2] and outer[-1][3] == pitch * line[3]:  # a row of pixels is one long line
        padded, padding, width, _ = outer.pop()
        line = padded * pitch, padding * pitch, width * pitch, line[3]
        pitch = line[0]
    lines = math.prod(each[0] for each in outer)
    rows, columns = (32, 256) if line[0] <= 512 else (4, 2048)
    sizes = tuple(outer), (*line[:3], known(line[3])), lines, pitch
    programs = cdiv(lines, rows) * cdiv(line[0], columns)
    plan.launch(kernels.pad, (programs,), (image, stored), *sizes, ROWS=rows, COLUMNS=columns)
    return stored.viewed(shape, [stored.strides[order.index(axis)] for axis in range(len(shape))])
