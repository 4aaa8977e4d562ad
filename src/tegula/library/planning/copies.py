"""Copies, and the repacking of operands that a GPU cannot read or write 16 bytes at a time.

A row of 4095 bf16 elements starts at an odd multiple of 2 bytes, which rules out TMA and `cp.async`. A copy with
padded rows costs one pass over the operand, while the product reads it once for every tile across.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tegula.ir.types import Scalar, Shape
from tegula.library.planning import kernels
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arguments import Multiple
from tegula.runtime.arithmetic import cdiv, next_power_of_2

WORTH_REPACKING = 1 << 24  # multiply-adds; a smaller product takes less than the extra launch
_LINE_BYTES = 128


def launch_by_tiles(
    plan: Plan, kernel: Any, shape: Shape, tile: Shape, arrays: tuple[Any, ...], *others: Any, **keywords: Any
) -> None:
    """Launches one program for each tile of each matrix of `shape`."""
    *batch, rows, columns = shape
    grid = cdiv(rows, tile[0]) * cdiv(columns, tile[1]), math.prod(batch)
    plan.launch(kernel, grid, arrays, *others, ROWS=tile[0], COLUMNS=tile[1], **keywords)


def as_matrices(operand: Operand) -> Operand:
    return operand if len(operand.shape) >= 2 else as_matrices(operand.with_axis(-1 - len(operand.shape)))


def plan_copy(plan: Plan, source: Operand, destination: Operand, offsets: tuple[int, int] | None = None) -> None:
    source, destination = as_matrices(source), as_matrices(destination)
    if destination.by_columns:
        source, destination = source.transposed(), destination.transposed()
    # An unaligned row's piece begins and ends within sectors, which memory is slow to write. So pieces are long.
    columns = 64 if source.by_columns else 1024 if destination.shape[-1] >= 2048 else 256
    if plan.on_gpu and not source.by_columns:
        columns = min(columns, max(next_power_of_2(destination.shape[-1]), 32))
    elif not plan.on_gpu and destination.shape[-1] > 64:  # long runs matter more to a CPU where it writes
        columns = max(columns, 256)
    tile = 4096 // columns, columns
    layouts = (each.layout if offsets else pointer_layout(plan, each) for each in (source, destination))
    launch_by_tiles(plan, kernels.copy, destination.shape, tile, (source, destination), *layouts, offsets)


def pointer_layout(plan: Plan, operand: Operand, most_bytes: int = 16) -> tuple[Any, Any]:
    """The layout for a kernel that makes pointers from it, which has to know how many elements it may move at once.

    Of plain integers, a kernel learns only which are multiples of 16.
    """
    if not plan.on_gpu:
        return operand.layout
    shape = list(operand.shape)
    width = math.gcd(operand.vector_width, most_bytes // operand.element.size)
    along = -2 if operand.by_columns else -1
    if width * operand.element.size < 16 or shape[along] % 16:
        shape[along] = Multiple.of(width, shape[along])
    strides = [Multiple.of(width, each) if each % 16 and each % width == 0 else each for each in operand.strides]
    return tuple(shape), tuple(strides)


def is_worth_repacking(plan: Plan, multiply_adds: int) -> bool:
    return plan.on_gpu and multiply_adds >= WORTH_REPACKING


def is_storable(result: Operand) -> bool:
    """By TMA. A store goes on to the next multiple of 16 bytes, so rows must end on one."""
    return result.whole_vectors and not result.by_columns and result.shape[-1] * result.element.size % 16 == 0


@contextmanager
def staged(plan: Plan, result: Operand, repacks: bool) -> Iterator[Operand]:
    """Where the launches in the block write a result: in place, or with `repacks` in a padded copy if TMA needs one."""
    if is_storable(result) or not repacks:
        yield result
        return
    copy = padded(plan, f"the padded {result.name.removeprefix('the ')}", result.shape, result.element)
    yield copy
    plan_copy(plan, copy, result)


def padded_bytes(shape: Sequence[int], element: Scalar) -> int:
    return math.prod(shape[:-1]) * round_up(shape[-1] * element.size, _LINE_BYTES)


def padded(plan: Plan, name: str, shape: Sequence[int], element: Scalar) -> Operand:
    """A workspace whose rows start on cache lines. Their length is rounded up to 16, which lets masks vectorise."""
    *outer, columns = shape
    whole = plan.allocate(name, (*outer, round_up(columns, _LINE_BYTES // element.size)), element)
    return whole.viewed((*outer, round_up(columns, 16)), whole.strides)


def repacked(plan: Plan, operand: Operand, by_columns: bool) -> Operand:
    """A copy with padded rows, or columns. Zeros fill the padding."""
    source = operand.transposed() if by_columns else operand
    copy = padded(plan, f"the copy of {operand.name}", source.shape, operand.element)
    plan_copy(plan, source, copy)
    return copy.transposed() if by_columns else copy
