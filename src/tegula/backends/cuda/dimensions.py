"""Follows one axis of a tile through a kernel: which axes of other tiles run in step with it.

A matmul's row axis leads from A's load through the accumulator to the store, and row i of each depends on row i of the
others alone. That is what lets a cluster split the rows, and what shows that rows past the edge are never seen.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS
from tegula.passes.flow import merges
from tegula.passes.forms import source_axes
from tegula.passes.recompute import recomputable

Side: TypeAlias = tuple[Value, int]  # a tile and one of its axes


@dataclass
class Dimension:
    tiles: dict[Value, int] = field(default_factory=dict)  # the stored tiles that have it, each with its axis
    uses: dict[Op, list[tuple[int, int]]] = field(default_factory=dict)  # (operand, axis) for each op that has it
    independent: bool = True  # whether no value crosses from one position along it to another


def _ties(op: Op) -> Iterator[tuple[list[tuple[int, int]], list[Side], bool]]:
    """Groups of operands' and results' axes that run in step, and whether the op keeps their positions apart."""
    tiles = [(at, value) for at, value in enumerate(op.operands) if value.shape]
    if op.name == "dot":
        rank = len(op.result.shape)
        for axis in range(rank):
            factors = [(0, axis)] * (axis != rank - 1) + [(1, axis)] * (axis != rank - 2)
            yield [*factors, (2, axis)], [(op.result, axis)], True
        yield [(0, rank - 1), (1, rank - 2)], [], False
    elif op.name in ("broadcast", "reshape", "transpose") and (axes := source_axes(op)) is not None:
        for axis in range(len(op.result.shape)):
            yield [(0, axes.index(axis))] if axis in axes else [], [(op.result, axis)], True
    elif op.name in ("reduce", "scan"):
        for axis in range(len(op.operands[0].shape)):
            kept = axis - (op.name == "reduce" and axis > op["axis"])
            results = [] if op.name == "reduce" and axis == op["axis"] else [(value, kept) for value in op.results]
            yield [(at, axis) for at, _ in tiles], results, axis != op["axis"]
    elif OPS[op.name].elementwise or op.name in ("load", "store", "block_load", "block_store", "window_load"):
        for axis in range(max(len(value.shape) for value in op.operands + op.results)):
            yield [(at, axis) for at, _ in tiles], [(value, axis) for value in op.results], True
    elif op.name not in ("for", "while", "if"):
        for at, value in tiles:
            yield from (([(at, axis)], [], False) for axis in range(len(value.shape)))
        for value in op.results:
            yield from (([], [(value, axis)], False) for axis in range(len(value.shape)))


def follow(kernel: Kernel, tile: Value, axis: int) -> Dimension:
    """Tiles that are recomputed tie nothing together, since each use has its own copy."""
    free = recomputable(kernel)
    groups: dict[Side, list[tuple[Op | None, list[tuple[int, int]], list[Side], bool]]] = {}
    for op in kernel.body.walk():
        for operands, results, apart in _ties(op) if free.isdisjoint(op.results) else ():
            sides = [(op.operands[at], each) for at, each in operands if op.operands[at] not in free] + results
            for side in sides:
                groups.setdefault(side, []).append((op, operands, sides, apart))
    for value, sources in merges(kernel.body).items():
        for each in range(len(value.shape)):
            sides = [(member, each) for member in (value, *sources) if member not in free]
            for side in sides:
                groups.setdefault(side, []).append((None, [], sides, True))
    found, seen, pending = Dimension(), set(), [(tile, axis)]
    while pending:
        if (side := pending.pop()) not in seen:
            seen.add(side)
            found.independent &= found.tiles.setdefault(*side) == side[1]
            for user, operands, sides, apart in groups.get(side, []):
                found.independent &= apart
                pending += sides
                if user:
                    found.uses[user] = operands
    return found


def tied_operands(op: Op, axis: int) -> list[tuple[int, int]] | None:
    """The (operand, axis) pairs that run in step with an axis of the op's one result, if it keeps positions apart."""
    return next((operands for operands, results, apart in _ties(op) if apart and (op.result, axis) in results), None)
