"""Follows one axis of a tile through a kernel: which axes of other tiles run in step with it.

A matmul's row axis leads from A's load through the accumulator to the store, and row i of each depends on row i of the
others alone. That is what lets a cluster split the rows, and what shows that rows past the edge are never seen.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.forms import source_axes
from tegula.passes.analysis.recompute import recomputable

Side: TypeAlias = tuple[Value, int]  # a tile and one of its axes
_ACCESSES = ("load", "store", "atomic", "block_load", "block_store", "window_load")


@dataclass
class Dimension:
    tiles: dict[Value, int] = field(default_factory=dict)  # the stored tiles that have it, each with its axis
    uses: dict[Op, list[tuple[int, int]]] = field(default_factory=dict)  # (operand, axis) for each op that has it
    crossings: list[Op] = field(default_factory=list)  # those that take values from one position along it to another
    tangled: bool = False  # whether a tile has it as two of its axes

    @property
    def independent(self) -> bool:
        return not (self.crossings or self.tangled)

    def joined(self, other: "Dimension") -> "Dimension":
        """Both, as if they ran in step."""
        clash = any(self.tiles.get(tile, axis) != axis for tile, axis in other.tiles.items())
        clash |= any(self.uses.get(op, operands) != operands for op, operands in other.uses.items())
        tangled = self.tangled or other.tangled or clash
        return Dimension(self.tiles | other.tiles, self.uses | other.uses, self.crossings + other.crossings, tangled)


def _ties(op: Op) -> Iterator[tuple[list[tuple[int, int]], list[Side], bool]]:
    """Groups of operands' and results' axes that run in step, and whether the op keeps their positions apart."""
    tiles = [(at, value) for at, value in enumerate(op.operands) if value.shape]
    if op.name == "dot":
        *batches, rows, columns = range(len(op.result.shape))
        for axis in batches:
            yield [(0, axis), (1, axis), (2, axis)], [(op.result, axis)], True
        yield [(0, rows), (2, rows)], [(op.result, rows)], True
        yield [(1, columns), (2, columns)], [(op.result, columns)], True
        yield [(0, columns), (1, rows)], [], False  # K
    elif op.name in ("broadcast", "reshape", "transpose") and (axes := source_axes(op)) is not None:
        for axis in range(len(op.result.shape)):
            yield [(0, axes.index(axis))] if axis in axes else [], [(op.result, axis)], True
    elif op.name in ("reduce", "scan"):
        for axis in range(len(op.operands[0].shape)):
            kept = axis - (op.name == "reduce" and axis > op["axis"])
            results = [] if op.name == "reduce" and axis == op["axis"] else [(value, kept) for value in op.results]
            yield [(at, axis) for at, _ in tiles], results, axis != op["axis"]
    elif op.name == "reduce_scatter":
        for axis in range(len(op.result.shape)):
            yield [(0, axis)], [], False
            yield [], [(op.result, axis)], True
    elif OPS[op.name].elementwise or op.name in _ACCESSES:
        for axis in range(max(len(value.shape) for value in op.operands + op.results)):
            yield [(at, axis) for at, _ in tiles], [(value, axis) for value in op.results], True
    elif op.name not in ("for", "while", "if"):
        for at, value in tiles:
            yield from (([(at, axis)], [], False) for axis in range(len(value.shape)))
        for value in op.results:
            yield from (([], [(value, axis)], False) for axis in range(len(value.shape)))


class _Tie(NamedTuple):
    """Axes that run in step, at an op or where a loop or a branch merges values."""

    op: Op | None
    operands: list[tuple[int, int]]
    sides: list[Side]  # of stored tiles. Those that are recomputed tie nothing together, since each use has its own
    apart: bool


class Ties:
    def __init__(self, kernel: Kernel) -> None:
        free = recomputable(kernel)
        self._of_op: dict[Op, list[_Tie]] = {}
        self._of_side: dict[Side, list[_Tie]] = {}
        for op in kernel.body.walk():
            if not free.isdisjoint(op.results):
                continue
            for operands, results, apart in _ties(op):
                sides = [(op.operands[at], axis) for at, axis in operands if op.operands[at] not in free]
                self._add(_Tie(op, operands, sides + results, apart))
        for value, sources in merges(kernel.body).items():
            for axis in range(len(value.shape)):
                self._add(_Tie(None, [], [(each, axis) for each in (value, *sources) if each not in free], True))

    def _add(self, tie: _Tie) -> None:
        if tie.op:
            self._of_op.setdefault(tie.op, []).append(tie)
        for side in tie.sides:
            self._of_side.setdefault(side, []).append(tie)

    def walks(self, op: Op) -> bool:
        """Whether the op goes over the elements of a tile, rather than leaving that to its users."""
        return op in self._of_op

    def follow(self, tile: Value, axis: int) -> Dimension:
        return self._from(_Tie(None, [], [(tile, axis)], True))

    def follow_op(self, op: Op, axis: int) -> Dimension:
        """Follows an axis of the op's largest tile, which need not be a stored one."""
        tile = max(op.results + op.operands, key=lambda value: math.prod(value.shape))
        for tie in self._of_op[op]:
            if (tile, axis) in tie.sides + [(op.operands[at], each) for at, each in tie.operands]:
                return self._from(tie)
        return Dimension(crossings=[op])

    def _from(self, first: _Tie) -> Dimension:
        found = Dimension()
        seen: set[Side] = set()
        pending = [first]
        while pending:
            tie = pending.pop()
            if tie.op:
                found.uses[tie.op] = tie.operands
                if not tie.apart and tie.op not in found.crossings:
                    found.crossings.append(tie.op)
            for side in tie.sides:
                if side not in seen:
                    seen.add(side)
                    found.tangled |= found.tiles.setdefault(*side) != side[1]
                    pending += self._of_side.get(side, [])
        return found


def follow(kernel: Kernel, tile: Value, axis: int) -> Dimension:
    return Ties(kernel).follow(tile, axis)


def tied_operands(op: Op, axis: int) -> list[tuple[int, int]] | None:
    """The (operand, axis) pairs that run in step with an axis of the op's one result, if it keeps positions apart."""
    return next((operands for operands, results, apart in _ties(op) if apart and (op.result, axis) in results), None)
