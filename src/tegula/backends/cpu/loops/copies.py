"""Writes tiles into scratch memory as they are: whole, end to end, in pairs, or under another shape."""

import math

from tegula.backends.cpu.code import joined
from tegula.backends.cpu.loops.schedule import last_axis
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import Sweep
from tegula.backends.cpu.loops.tiles import Coordinate, Point, Tiles
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Shape


def copy(
    tiles: Tiles, value: Value, buffer: ScratchArray, shape: Shape | None = None, axis: int = 0, start: int = 0
) -> None:
    """Writes a tile into a buffer of its own shape, or into a larger one from `start` along an axis."""

    def body(point: Point) -> None:
        index = list(point.index)
        index[axis] = Coordinate(index[axis].first + start, index[axis].step)
        tiles.write(buffer, tiles.position(tuple(index), shape or value.shape), tiles.get(value, point), point)

    Sweep(tiles, value.shape).run(body)


def concatenate(tiles: Tiles, op: Op, buffer: ScratchArray) -> None:
    shape, axis = op.result.shape, op["axis"]
    makes_pairs = shape[axis:] == (2,) and tiles.scheduler.innermost(shape) == axis
    if makes_pairs and math.prod(shape) > 2:  # the halves of a single pair are no vectors
        _interleave(tiles, op, buffer)
        return
    for part, start in zip(op.operands, (0, op.operands[0].shape[axis]), strict=True):
        copy(tiles, part, buffer, shape, axis, start)


def _interleave(tiles: Tiles, op: Op, buffer: ScratchArray) -> None:
    """Two vectors are shuffled into one run of pairs. On its own, each would be scattered."""
    shape = op.operands[0].shape

    def body(point: Point) -> None:
        lanes = point.lanes
        both = joined([tiles.get(part, point).spread(lanes) for part in op.operands])
        pairs = both.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)])
        live = point.live.spread(lanes).shuffle([lane // 2 for lane in range(2 * lanes)])
        first = tiles.position(point.index, op.result.shape).first
        tiles.write(buffer, Coordinate(first, 1), pairs, Point(point.index, 2 * lanes, live))

    Sweep(tiles, shape, last_axis(shape)).run(body)


def copy_flat(tiles: Tiles, value: Value, buffer: ScratchArray) -> None:
    """Copies a stored tile as one row, however short its own rows are."""

    def body(point: Point) -> None:
        (place,) = point.index
        tiles.write(buffer, place, tiles.read(tiles.buffers[value], value.element, place, point), point)

    Sweep(tiles, (math.prod(value.shape),)).run(body)
