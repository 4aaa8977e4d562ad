"""Assigning to the items of a tile. A tile is a value, so the result is another tile."""

from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import I1, Type
from tegula.language.context import builder, mistake
from tegula.language.tensors import convert, filled, is_pointer, selection, tensor


def with_items(tile: tensor, index: Any, value: Any) -> tensor:
    """`tile`, with `value` converted and broadcast to the elements that `tile[index]` reads."""
    if is_pointer(tile) and not (tile.shape and is_pointer(value)):
        raise mistake("cannot assign through a pointer", "Write to memory with `tl.store(pointer + offsets, value)`.")
    taken, shape = selection(tile, index)
    emit = builder()
    new = convert(value, tile.element)
    if new.shape:
        new = emit.reshape(convert(value, tile.element, shape), tuple(map(len, taken)))
    is_taken = emit.constant(1, I1, tile.shape)
    for axis, positions in enumerate(taken):
        if positions != range(tile.shape[axis]):
            is_taken = emit.binary("and", is_taken, _is_among(emit.coordinates(tile.shape, axis), positions))
            new = _stretched(new, axis, positions, tile.shape[axis]) if new.shape and len(positions) > 1 else new
    return tensor(emit.select(is_taken, emit.broadcast(new, tile.shape), tile.handle))


def _is_among(coordinates: Value, positions: range) -> Value:
    first, last = sorted((positions[0], positions[-1]))
    index = tensor(coordinates)
    return ((index >= first) & (index <= last) & ((index - first) % abs(positions.step) == 0)).handle


def _stretched(source: Value, axis: int, positions: range, side: int) -> Value:
    """The source with `side` elements along the axis, of which those at `positions` are its own."""
    emit = builder()

    def shape_with(length: int) -> tuple[int, ...]:
        return (*source.shape[:axis], length, *source.shape[axis + 1 :])

    if positions.step != 1:
        indices = (tensor(emit.coordinates(shape_with(side), axis)) - positions.start) // positions.step
        return emit.value("gather", [source, indices.handle], Type(source.element, shape_with(side)), axis=axis)
    if before := positions.start:
        source = emit.concat(filled(0, source.element, shape_with(before)), source, axis)
    if after := side - positions.stop:
        source = emit.concat(source, filled(0, source.element, shape_with(after)), axis)
    return source
