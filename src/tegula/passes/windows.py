"""The meaning of a window access, spelled as pointers and a mask, for where no special hardware serves it.

Row i of the tile belongs to output pixel `first + i`, counted through the output's sides and then the batch. With
output sides (2, 3), row 4 of a tile that starts at pixel 7 is pixel (1, 2) of image 1, and reads the image at

    (1 * step - padding + tap, 2 * step - padding + tap)

Rows and channels stay separate terms of the address, so the channels are seen to be contiguous.
"""

from collections.abc import Callable
from functools import partial, reduce

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import Window
from tegula.ir.types import I32, I64, Shape
from tegula.passes.rewriting import rewrite


def expand_window(builder: Builder, window: Window, shape: Shape) -> tuple[Value, Value]:
    """The pointer to each element of the tile, and whether it lies in the image."""
    counted = [value for part in (window.shape, *window[3:]) for value in part]
    element = I32 if all(value.element == I32 for value in counted) else I64
    (batch, *sizes, channels), *per_axis, (pixel, channel), tap = (
        [builder.cast(value, element) for value in part] for part in (window.shape, *window[3:])
    )
    both = partial(builder.binary, "and")
    last = builder.binary("sub", batch, 1)

    def apply(name: str, left: Value, right: Value) -> Value:
        return builder.binary(name, left, builder.broadcast(right, left.shape))

    def within(index: Value, end: Value) -> Value:
        return both(builder.compare("ge", index, 0), builder.compare("lt", index, builder.broadcast(end, index.shape)))

    def scaled(index: Value, stride: Value) -> Value:
        return apply("mul", builder.cast(index, I64), builder.cast(stride, I64))

    rest = rows = apply("add", builder.arange(shape[0], element), pixel)
    inside = [builder.compare("ge", rows, 0)]
    offsets = []
    axes = zip(sizes, window.strides[1:-1], tap, *per_axis, strict=True)
    for size, stride, offset, side, extent, step, padding in reversed(list(axes)):
        divisor = builder.binary("max", side, 1)
        position = apply("rem", rest, divisor)
        rest = apply("div", rest, divisor)
        index = apply("add", apply("mul", position, step), builder.binary("sub", offset, padding))
        inside.append(within(index, size))
        offsets.append(scaled(index, stride))
        # What empties the whole tile is tested once, and takes the batch away.
        exists = both(within(offset, extent), builder.compare("gt", side, 0))
        batch = builder.select(exists, batch, builder.like(0, batch))
    inside.append(builder.compare("lt", rest, builder.broadcast(batch, rest.shape)))
    # Rows past the end point into the last image, since a CPU is slow to mask off a page that is not mapped.
    offset = reduce(partial(builder.binary, "add"), offsets, scaled(apply("min", rest, last), window.strides[0]))
    columns = apply("add", builder.arange(shape[1], element), channel)

    def down(column: Value) -> Value:
        return builder.broadcast(builder.reshape(column, (shape[0], 1)), shape)

    pointers = builder.offset(builder.broadcast(window.base, shape), down(offset))
    pointers = builder.offset(pointers, builder.broadcast(scaled(columns, window.strides[-1]), shape))
    return pointers, both(down(reduce(both, inside)), builder.broadcast(within(columns, channels), shape))


def expand_windows(kernel: Kernel, keep: Callable[[Op], bool] = lambda op: False) -> None:
    """Turns window loads and stores into plain ones, except those to keep."""

    def expanded(builder: Builder, op: Op) -> list[Value] | None:
        if op.name not in ("window_load", "window_store") or keep(op):
            return None
        tile = op.result if op.results else op.operands[-1]
        pointers, mask = expand_window(builder, Window.of(op.operands), tile.shape)
        if op.results:
            return [builder.load(pointers, mask)]
        builder.store(pointers, tile, mask)
        return []

    rewrite(kernel.body, expanded)
