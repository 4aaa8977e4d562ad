"""Lets a row kernel's arithmetic hide its memory traffic.

A softmax loads, then computes, then stores, so the memory system and the vector units would take turns. Instead, each
access's next row is prefetched from another nest: the one with the most math functions, or else the one that follows.
Where that row will be is guessed from how far the access moved last time, so it serves programs and loop iterations
alike, and a wrong guess costs nothing but the prefetch.

The processor foresees neither short rows that lie far apart, nor the next page of a long one. So any other access
prefetches for itself: its own next tile, or what lies a little further along a long row.
"""

import math
from collections.abc import Sequence

from tegula.backends.cpu.code import Term, Variable
from tegula.backends.cpu.loops.schedule import NestStep
from tegula.backends.cpu.loops.tiles import Ahead, Tiles
from tegula.backends.cpu.loops.windows import NestWindow
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.ir.nodes import Op, Value

_SHORT = 1 << 14  # bytes of a row that the first cache can take early
_SMALL_TILE = 1 << 13  # bytes, of which the first cache can take several early
_SHORTEST_RUN = CACHE_LINE // 2
_SHORT_RUN = 1024  # bytes
# A prefetch arrives in time if it leads by either of these.
_ROWS_AHEAD = 8
_NEAR = 2048  # bytes
_LONGEST = 1 << 16  # elements. Longer rows would push each other out of the cache.


class Streams:
    """The accesses of one region that are worth prefetching."""

    def __init__(self, tiles: Tiles, steps: Sequence[NestStep]) -> None:
        self._hosted: dict[NestStep, list[Op]] = {}
        self._places: dict[Op, tuple[Variable, Variable]] = {}  # the last address, and the guess at the next
        rows = [step for step in steps if step.shape and 64 <= max(step.shape) == math.prod(step.shape) <= _LONGEST]
        for step in rows:
            alike = [each for each in rows if each.shape == step.shape]
            others = alike[alike.index(step) + 1 :] + alike[: alike.index(step)]
            host = max(others, key=lambda each: sum(op.name == "math" for op in each.ops), default=None)
            for op in step.ops:
                if host and op.name in ("load", "store") and _moves(tiles, op):
                    self._hosted.setdefault(host, []).append(op)
                    self._places[op] = (tiles.code.lasting("i64"), tiles.code.lasting("i64"))

    def ahead(self, window: NestWindow) -> Ahead | None:
        """What an access that no other nest serves should prefetch for itself."""
        if window.op in self._places:
            return None
        tiles = window.tiles
        pointer = window.op.operands[0]
        [axis] = window.along
        if not _is_foreseeable(window):
            return None
        size = pointer.scalar.size
        tile_bytes = math.prod(pointer.shape) * size
        row_bytes = pointer.shape[axis] * size
        run_bytes = tiles.addresses.usual_contiguity(pointer, axis) * size
        # A dot's operands would push out of the first cache what came early.
        if not tiles.has_dot and run_bytes >= _SMALL_TILE:
            return Ahead(tiles.code.constant(_NEAR), level=1)
        if not tiles.has_dot and tile_bytes <= _SMALL_TILE and row_bytes >= _SHORTEST_RUN:
            return Ahead(_later_tile(window), level=1)
        is_short = any(_SHORTEST_RUN <= length <= _SHORT_RUN for length in (run_bytes, row_bytes))
        return Ahead(_later_tile(window), level=2) if is_short and math.prod(pointer.shape) <= _LONGEST else None

    def record(self, op: Op, pointer: Term) -> None:
        if op in self._places:
            last, guess = self._places[op]
            address = pointer.bits
            guess.set(address + address - last.get())
            last.set(address)

    def prefetch(self, step: NestStep, column: Term, lanes: int) -> None:
        for op in self._hosted.get(step, ()):
            size = op.operands[0].scalar.size
            level = 1 if math.prod(op.operands[0].shape) * size <= _SHORT else 2
            for offset in range(0, lanes * size, CACHE_LINE):
                _, guess = self._places[op]
                column.code.prefetch(guess.get().view("ptr").at(column * size).at(offset), level)


def _is_foreseeable(window: NestWindow) -> bool:
    """Whether the access has consecutive runs, and moves evenly from each tile to the next."""
    tiles = window.tiles
    op = window.op
    pointer = op.operands[0]
    [axis] = window.along
    if tiles.scheduler.is_one_vector(pointer.shape):  # whose prefetch would take longer than its work
        return False
    has_runs = tiles.usable_slope(op, axis) == pointer.scalar.size or window.stride(axis) == 1
    return has_runs and tiles.is_lazy(pointer) and _depends_on_place(tiles, op) and not _is_loaded(pointer)


def _later_tile(window: NestWindow) -> Term:
    """How many bytes from here a later tile will lie. It is the next, unless that would come too soon."""
    tiles = window.tiles
    pointer = window.op.operands[0]
    [axis] = window.along
    last = tiles.code.lasting("i64")
    address = window.element(pointer, window.axes, [tiles.zero.first] * len(pointer.shape))
    distance = address - last.get()
    last.set(address)
    elements = math.prod(pointer.shape)
    rows = elements // pointer.shape[axis]
    tiles_ahead = min(_ROWS_AHEAD // rows, _NEAR // (elements * pointer.scalar.size))
    return distance * max(tiles_ahead, 1)


def _moves(tiles: Tiles, op: Op) -> bool:
    """Whether the access reads a consecutive row whose place depends on more than the kernel's arguments."""
    pointer = op.operands[0]
    if tiles.addresses.stride(pointer, pointer.shape.index(max(pointer.shape))) != 1:
        return False
    return _depends_on_place(tiles, op)


def _depends_on_place(tiles: Tiles, op: Op) -> bool:
    pointer = op.operands[0]
    return any(
        atom.value and atom.value not in tiles.parameters for atom in tiles.addresses.usual_form(pointer).atoms()
    )


def _is_loaded(value: Value) -> bool:
    """Whether it is made from what was read from memory, and so may move by any distance."""
    pending = [value]
    seen = {value}
    while pending:
        op = pending.pop().op
        if op and op.name in ("load", "atomic"):
            return True
        unseen = set(op.operands if op else ()) - seen
        seen |= unseen
        pending += unseen
    return False
