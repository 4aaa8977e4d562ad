"""The meaning of a block access, spelled as pointers and a mask, for where no special hardware serves it."""

import math
from collections.abc import Callable

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import Block
from tegula.ir.types import I1, I32, I64, Shape
from tegula.passes.rewriting import rewrite


def expand_block(builder: Builder, block: Block, shape: Shape) -> tuple[Value, Value]:
    """The pointer to each element of the tile, and whether it lies in the array."""
    pointers = builder.broadcast(block.base, shape)
    mask = builder.constant(1, I1, shape)
    for axis, (size, stride, start) in enumerate(zip(block.shape, block.strides, block.starts, strict=True)):
        element = I32 if size.element == start.element == I32 else I64
        first, end = (builder.broadcast(builder.cast(each, element), shape) for each in (start, size))
        index = builder.binary("add", first, builder.coordinates(shape, axis, element))
        inside = builder.binary("and", builder.compare("ge", index, 0), builder.compare("lt", index, end))
        mask = builder.binary("and", mask, inside)
        step = builder.broadcast(builder.cast(stride, I64), shape)
        pointers = builder.offset(pointers, builder.binary("mul", builder.cast(index, I64), step))
    return pointers, mask


def expand_blocks(kernel: Kernel, keep: Callable[[Op], bool] = lambda op: False) -> None:
    """Turns block loads and stores into plain ones, except those to keep."""

    def expanded(builder: Builder, op: Op) -> list[Value] | None:
        if op.name not in ("block_load", "block_store") or keep(op):
            return None
        tile = op.result if op.results else op.operands[-1]
        pointers, mask = expand_block(builder, Block.of(op.operands), tile.shape)
        if op.results:
            return [builder.load(pointers, mask, builder.like(math.nan if op["padding"] == "nan" else 0, tile))]
        builder.store(pointers, tile, mask)
        return []

    rewrite(kernel.body, expanded)
