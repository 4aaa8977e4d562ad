"""Rewrites what the GPU has no instruction for in terms of what it has. These become:

a load or a store of booleans     one of bytes
a scan in reverse                 a flip, a scan and a flip
a dot that sums in float16        one that sums in float32, and a cast
`tf32x3`, `bf16x3`, `bf16x6`      several dots of the operands' pieces
"""

import math

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import types_of
from tegula.ir.types import BF16, F16, F32, I1, I32, I64, U8, U32, U64, Pointer, Type
from tegula.passes.analysis.recompute import recomputable
from tegula.passes.blocks import expand_blocks
from tegula.passes.rewriting import rewrite
from tegula.passes.windows import expand_windows

_PIECES = {"tf32x3": 2, "bf16x3": 2, "bf16x6": 3}
_LARGEST_FLIP = 96 * 1024  # bytes, which the shared memory of every GPU holds


def legalize(kernel: Kernel) -> None:
    expand_blocks(kernel, keep=lambda op: op.operands[0].scalar != I1)
    expand_windows(kernel, keep=lambda op: op.name == "window_load" and op.operands[0].scalar != I1)
    rewrite(kernel.body, _legal)
    _gather_large_flips(kernel)


def _gather_large_flips(kernel: Kernel) -> None:
    """A flip reads its source from shared memory at once, and a gather can do so in rounds."""
    flips = [op for op in kernel.body.walk() if op.name == "slice" and min(op["steps"], default=1) < 0]
    large = {op for op in flips if math.prod(op.operands[0].shape) * op.result.element.size > _LARGEST_FLIP}
    if not large:
        return
    free = recomputable(kernel)

    def gathered(builder: Builder, op: Op) -> Value | None:
        if op not in large or op.result in free:
            return None
        tile = op.operands[0]
        for axis, (start, step, side) in enumerate(zip(op["starts"], op["steps"], op.result.shape, strict=True)):
            shape = (*tile.shape[:axis], side, *tile.shape[axis + 1 :])
            if (start, step, shape) != (0, 1, tile.shape):
                indices = builder.binary("add", builder.binary("mul", builder.coordinates(shape, axis), step), start)
                tile = builder.value("gather", [tile, indices], Type(tile.element, shape), axis=axis)
        return tile

    rewrite(kernel.body, gathered)


def _legal(builder: Builder, op: Op) -> Value | list[Value] | None:
    if op.name in ("load", "store") and op.operands[0].scalar == I1:
        pointer, mask, value = op.operands
        operands = [builder.bitcast(pointer, Pointer(U8)), mask, builder.cast(value, U8)]
        access = builder.emit(op.name, operands, types_of(operands[2:]) if op.results else [], **op.attributes)
        return [builder.cast(byte, I1) for byte in access.results]
    if op.name == "scan" and op["reverse"]:
        sources = [_flipped(builder, value, op["axis"]) for value in op.operands]
        scan = builder.emit("scan", sources, types_of(sources), op.regions, axis=op["axis"])
        return [_flipped(builder, value, op["axis"]) for value in scan.results]
    if op.name == "dot" and op.result.element == F16:
        a, b, accumulator = op.operands
        return builder.cast(builder.dot(a, b, builder.cast(accumulator, F32), **op.attributes), F16)
    if op.name == "dot" and op.operands[0].element == F32 and op["precision"] in _PIECES:
        return _in_pieces(builder, op)
    if op.name == "compare" and op["predicate"] == "eq" and op.result.shape:
        return _equals_narrowly(builder, *op.operands) or _equals_narrowly(builder, *op.operands[::-1])
    return None


def _equals_narrowly(builder: Builder, tile: Value, other: Value) -> Value | None:
    """32-bit indices against one 64-bit number, such as a label. A wide comparison takes three instructions."""
    cast = tile.made_by("cast")
    spread = other.made_by("broadcast")
    if not (cast and spread and (cast.operands[0].element, tile.element) == (I32, I64)) or spread.operands[0].shape:
        return None
    wide = spread.operands[0]
    narrow = builder.cast(wide, I32)
    fits = builder.compare("lt", builder.cast(builder.binary("add", wide, 1 << 31), U64), 1 << 32)
    equal = builder.compare("eq", cast.operands[0], builder.broadcast(narrow, tile.shape))
    return builder.binary("and", equal, builder.broadcast(fits, tile.shape))


def _flipped(builder: Builder, tile: Value, axis: int) -> Value:
    starts = tuple(side - 1 if each == axis else 0 for each, side in enumerate(tile.shape))
    return builder.slice(tile, starts, tile.shape, tuple(-1 if each == axis else 1 for each in range(len(starts))))


def _in_pieces(builder: Builder, dot: Op) -> Value:
    """Splits float32 operands into short pieces, and adds the products of pieces that matter, smallest first."""
    count = _PIECES[dot["precision"]]
    tf32 = dot["precision"] == "tf32x3"
    a, b = (_pieces(builder, operand, count, tf32) for operand in dot.operands[:2])
    precision = "tf32" if tf32 else "ieee"
    total = builder.like(0, dot.result)
    for order in range(count - 1, 0, -1):
        for first in range(order + 1):
            total = builder.dot(a[first], b[order - first], total, precision)
    # An infinite operand makes these corrections NaN or infinite, while the leading product alone is right.
    finite = builder.compare("lt", builder.math("abs", total), float("inf"))
    total = builder.dot(a[0], b[0], builder.select(finite, total, builder.like(0, total)), precision)
    # Tensor cores lose accuracy in a long accumulation, so the running sum stays outside them.
    return builder.binary("add", dot.operands[2], total)


def _pieces(builder: Builder, tile: Value, count: int, tf32: bool) -> list[Value]:
    # The leading piece is cut off rather than rounded, so that the largest floats do not become infinite.
    kept = 0xFFFFE000 if tf32 else 0xFFFF0000
    whole = builder.bitcast(builder.binary("and", builder.bitcast(tile, U32), kept), F32)
    whole = builder.select(builder.compare("eq", tile, tile), whole, tile)
    pieces = [whole if tf32 else builder.cast(whole, BF16)]
    for _ in range(count - 1):
        tile = builder.binary("sub", tile, whole)
        pieces.append(tile if tf32 else builder.cast(tile, BF16))
        whole = builder.cast(pieces[-1], F32)
    return pieces
