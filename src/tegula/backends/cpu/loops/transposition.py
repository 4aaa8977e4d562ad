"""Transposes in registers, a square of vectors at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.elements.conversions import stored_kind
from tegula.backends.cpu.loops.schedule import NestStep
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import rounded_up
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.ir.nodes import Value

LEAST_SQUARE = 4
_CROWDING = 128  # elements


class _Matrix(NamedTuple):
    buffer: ScratchArray
    axis: int  # along which it is consecutive
    pitch: int


def transpose_square(source: Term, source_bytes: Term, result: Term, stride: int, kind: str, side: int) -> None:
    """The source's rows are `source_bytes` apart, and the result's are `stride` elements apart."""
    code = result.code
    name = f"transpose.{kind}.{side}.{stride}"
    if name not in code.module.functions:
        _write_transposition(Function(code.module, name, ["ptr", "i64", "ptr"]), kind, side, stride)
    code.call(name, [source, source_bytes, result])


def _write_transposition(code: Function, kind: str, side: int, stride: int) -> None:
    source, source_stride, result = code.parameters
    rows = [code.load(source.at(source_stride * row), kind, side) for row in range(side)]
    distance = side // 2
    while distance:  # exchanges the off-diagonal quarters of ever smaller squares
        low = [lane + side - distance if lane & distance else lane for lane in range(side)]
        high = [lane + distance for lane in low]
        for row in range(side):
            if not row & distance:
                upper = rows[row]
                lower = rows[row + distance]
                rows[row] = upper.shuffle(low, lower)
                rows[row + distance] = upper.shuffle(high, lower)
        distance //= 2
    for row, vector in enumerate(rows):
        code.store(vector, result.at(row * stride, kind))
    code.finish()


@contextmanager
def turned_for(
    tiles: Tiles, step: NestStep, outputs: Mapping[Value, ScratchArray], needed: Sequence[Term]
) -> Iterator[Mapping[Value, ScratchArray]]:
    """Lets a nest whose vectors run across its stored tiles work on transposed copies. It gives the outputs to write.

    The nest would otherwise gather and scatter them, an element at a time.
    """
    shape = step.shape
    assert shape
    stored_axis = tiles.scheduler.innermost(shape)
    if step.axis is None or step.axis == stored_axis or not _is_worth_turning(step, stored_axis):
        yield outputs
        return
    inputs = {value: tiles.buffers[value] for value in step.reads if value.shape == shape and value.op not in step.ops}
    results = [value for value in outputs if value.shape == shape]
    dense = stored_axis, shape[stored_axis]
    turned = step.axis, _pitch(shape[step.axis], tiles.code.machine.lanes)
    elements = shape[stored_axis] * turned[1]
    copies = {value: tiles.arena.take(elements * value.element.size) for value in (*inputs, *results)}
    steering = _steering(tiles, step)
    for value, buffer in inputs.items():
        # A view reads other places, and the nest may run on past what is needed, where its accesses must stay valid.
        is_whole = not step.reads[value] or value in steering
        _transpose(tiles, value, _Matrix(buffer, *dense), _Matrix(copies[value], *turned), () if is_whole else needed)
        tiles.buffers[value] = copies[value]
    with tiles.scheduler.stored_along(shape, *turned):
        yield {value: copies.get(value, buffer) for value, buffer in outputs.items()}
    tiles.buffers |= inputs
    for value in results:
        _transpose(tiles, value, _Matrix(copies[value], *turned), _Matrix(outputs[value], *dense), needed)
    for buffer in copies.values():
        tiles.arena.give_back(buffer)


def _pitch(side: int, lanes: int) -> int:
    """A square's rows must not all fall into a few sets of the cache."""
    return side + lanes if side % _CROWDING == 0 else side


def _steering(tiles: Tiles, step: NestStep) -> set[Value]:
    """The values from which the nest makes its addresses and masks."""
    values: set[Value] = set()
    for op in reversed(step.ops):
        if not values.isdisjoint(op.results):
            values.update(tiles.scheduler.sources(op.operands))
        elif op.name in ("load", "store"):
            values.update(tiles.scheduler.sources(op.operands[:2]))
    return values


def _is_worth_turning(step: NestStep, stored_axis: int) -> bool:
    assert step.shape and step.axis is not None
    sides = (step.shape[step.axis], step.shape[stored_axis])
    is_matrix = math.prod(sides) == math.prod(step.shape)
    # A reshape takes its elements in the order in which they are stored.
    return is_matrix and math.gcd(*sides) % LEAST_SQUARE == 0 and all(op.name != "reshape" for op in step.ops)


def _transpose(tiles: Tiles, value: Value, source: _Matrix, result: _Matrix, needed: Sequence[Term]) -> None:
    code = tiles.code
    kind = stored_kind(value.element)
    width = value.shape[source.axis]
    height = value.shape[result.axis]
    side = math.gcd(width, height, code.machine.lanes)
    row_bytes = code.constant(source.pitch * value.element.size)
    rows = rounded_up(needed[result.axis], side) if needed else height
    columns = rounded_up(needed[source.axis], side) if needed else width
    with code.loop(0, rows, side) as row, code.loop(0, columns, side) as column:
        first = tiles.pointer(source.buffer).at(row * source.pitch + column, kind)
        corner = tiles.pointer(result.buffer).at(column * result.pitch + row, kind)
        transpose_square(first, row_bytes, corner, result.pitch, kind, side)
