"""Turns a block's array into recipes from which the host builds TMA's tensor maps, and guards for TMA's conditions.

A block that chooses among arrays at run time, as one from a tuple of descriptors does, gets a map for each.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from tegula.backends.artifact import Guard, TensorMap
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.ir.nodes import Kernel, Value
from tegula.ir.ops import Block, Window
from tegula.ir.recipes import OPERATIONS, Recipe, evaluate, inputs
from tegula.ir.types import I1, I32, I64, Pointer

MOST_AXES = 5
LONGEST_AXIS = (1 << 31) - 1
LONGEST_BOX = 256
_MOST_MAPS = 64  # for one access; the parameters hold 32 KB
# A recipe spells out each use of a value anew.
_DEEPEST = 40
_MOST_STEPS = 500
_LONGEST_STEP = 8
_WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # of a corner and of a tap in im2col mode, by the number of spatial axes


class NotOnHost(Exception):
    """A value is not a function of the arguments. It would be if `condition` were known, where that is given."""

    def __init__(self, condition: Value | None = None) -> None:
        self.condition = condition


def _recipe(value: Value, kernel: Kernel, known: Mapping[Value, bool], steps: Iterator[int], depth: int = 0) -> Recipe:
    op = value.op
    if value in known:
        return int(known[value])
    fits = not value.shape and (value.element in (I1, I32, I64) or isinstance(value.element, Pointer))
    if not fits or depth > _DEEPEST or next(steps) > _MOST_STEPS:
        raise NotOnHost
    if op is None:
        if value not in kernel.parameters:
            raise NotOnHost
        return "argument", kernel.parameters.index(value)
    if op.name in ("constant", "num_programs"):
        return op["value"] if op.name == "constant" else ("grid", op["axis"])

    def part(at: int) -> Recipe:
        return _recipe(op.operands[at], kernel, known, steps, depth + 1)

    if op.name == "select":
        try:
            condition = part(0)
        except NotOnHost:
            raise NotOnHost(op.operands[0]) from None
        return part(2 - condition) if isinstance(condition, int) else ("select", condition, part(1), part(2))
    if op.name == "cast" and (op.operands[0].element, value.element) == (I64, I32):
        return "sub", ("and", part(0), (1 << 31) - 1), ("and", part(0), 1 << 31)  # the low half, with its sign
    if op.name in ("hint", "trips", "bitcast") or (op.name == "cast" and value.element != I1):
        return part(0)
    if op.name == "offset":
        return "add", part(0), ("mul", part(1), value.scalar.size)
    if op.name == "compare":
        swapped = {"gt": "lt", "ge": "le"}.get(op["predicate"])
        return (swapped, part(1), part(0)) if swapped else (op["predicate"], part(0), part(1))
    if op.name in OPERATIONS and (value.element != I1 or op.name in ("and", "or")):
        return op.name, part(0), part(1)
    raise NotOnHost


@dataclass(frozen=True)
class ArrayChoice:
    condition: Value
    chosen: "Arrays"
    other: "Arrays"


Arrays: TypeAlias = ArrayChoice | list[Recipe]


def on_host(values: list[Value], kernel: Kernel) -> Arrays:
    """The values' recipes, under each outcome of the run-time conditions that select among them."""
    budget = iter(range(_MOST_MAPS - 1))

    def under(known: dict[Value, bool]) -> Arrays:
        try:
            return [_recipe(value, kernel, known, itertools.count()) for value in values]
        except NotOnHost as unknown:
            if (condition := unknown.condition) is None or next(budget, None) is None:
                raise NotOnHost from None
            return ArrayChoice(condition, under(known | {condition: True}), under(known | {condition: False}))

    return under({})


def conditions_of(arrays: Arrays) -> list[Value]:
    if not isinstance(arrays, ArrayChoice):
        return []
    return [arrays.condition, *conditions_of(arrays.chosen), *conditions_of(arrays.other)]


def box_rows(tile: SharedTile, parts: int = 1) -> int | None:
    """The rows of one copy, such that the tile is a multiple of `parts` copies. Each must start a swizzle pattern."""
    rows = max(side if axis != tile.axis else 1 for axis, side in enumerate(tile.shape))
    slabs = tile.row_bytes // tile.width
    for count in range(1, rows + 1):
        whole = rows % count == 0 and (count == 1 or rows // count % 8 == 0)
        if whole and rows // count <= LONGEST_BOX and slabs * count % parts == 0:
            return rows // count
    return None


def driver_order(tile: SharedTile) -> list[int]:
    """The tile's axes, contiguous one first, and then the one of its rows."""
    return sorted(range(len(tile.shape)), key=lambda axis: (axis != tile.axis, -tile.shape[axis], -axis))


class TensorMaps:
    """Collects a kernel's maps and guards."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.maps: dict[TensorMap, str] = {}
        self.guards: dict[Recipe, str] = {}

    def pointer(
        self,
        block: Block | Window,
        tile: SharedTile,
        rows: int,
        spell: Callable[[Value], str],
        how: Mapping[str, object],
    ) -> str:
        """C++ for the address of the block's map. `how` holds the access's attributes, and none for a store."""

        def chosen(arrays: Arrays) -> str:
            if isinstance(arrays, ArrayChoice):
                return f"({spell(arrays.condition)} ? {chosen(arrays.chosen)} : {chosen(arrays.other)})"
            name = block.base.name or "an array"
            if isinstance(block, Window):
                made = self._window_map(arrays, len(block.tap), tile, rows, how, name)
            else:
                made = self._map(arrays, driver_order(tile), tile, rows, how, name)
            return "&" + self.maps.setdefault(made, f"tensor_map_{len(self.maps)}")

        values = block.geometry if isinstance(block, Window) else [block.base, *block.shape, *block.strides]
        return chosen(on_host(values, self.kernel))

    def _window_map(
        self, recipes: list[Recipe], rank: int, tile: SharedTile, rows: int, how: Mapping[str, object], name: str
    ) -> TensorMap:
        """The corners say how far the window's first and last positions lie from the image's first and last pixels."""
        made = self._map(recipes, list(reversed(range(rank + 2))), tile, rows, how, name)
        sides, extents, steps, padding = (recipes[-4 * rank :][part * rank :][:rank][::-1] for part in range(4))
        lower = [("sub", 0, each) for each in padding]
        axes = zip(lower, sides, steps, made.shape[1:-1], strict=True)
        upper = [("sub", ("add", low, ("mul", ("sub", n, 1), step)), ("sub", size, 1)) for low, n, step, size in axes]
        most = 1 << _WINDOW_BITS[rank]
        for corner in (*lower, *upper):
            meaning = f"the window over {name} starts and ends under {most // 2} pixels from the edges"
            self._require(_within(("add", corner, most // 2 + 1), most), meaning)
        limits = (sides, LONGEST_AXIS, "positions"), (extents, most, "sides"), (steps, _LONGEST_STEP, "strides")
        for values, limit, what in limits:
            for value in values:
                self._require(_within(value, limit), f"the {what} of the window over {name} are from 1 to {limit}")
        return replace(made, box=made.box[:2], window=(*lower, *upper, *steps))

    def _map(
        self, recipes: list[Recipe], order: list[int], tile: SharedTile, rows: int, how: Mapping[str, object], name: str
    ) -> TensorMap:
        size = tile.element.size
        base = recipes[0]
        shape = tuple(recipes[1 + axis] for axis in order)
        given = [recipes[1 + len(order) + axis] for axis in order]
        # The stride of an axis with one element is never used, and frameworks put anything there.
        strides = tuple(
            ("select", ("eq", side, 1), 16, ("mul", stride, size))
            for side, stride in zip(shape[1:], given[1:], strict=True)
        )
        self._require(_aligned(base), f"{name} starts on a multiple of 16 bytes")
        self._require(("eq", given[0], 1), f"{name} is contiguous along one axis")
        for side in shape:
            self._require(_within(side, LONGEST_AXIS), f"the sides of {name} are from 1 to 2^31 - 1")
        for stride in strides:
            self._require(
                ("and", _aligned(stride), _within(stride, (1 << 40) - 1)), f"{name} has strides of 16 n bytes"
            )
        if not how:
            # TMA stores whole chunks of 16 bytes, even across the end of a row.
            whole = ("or", _aligned(("mul", shape[0], size)), ("eq", shape[0], LONGEST_AXIS))
            self._require(whole, f"the rows of {name} are multiples of 16 bytes")
        box = (tile.width // size, rows, 1, 1, 1)[: len(order)]
        element = "tf32" if how.get("tf32") else tile.element.name
        swizzle = tile.width if tile.swizzled else 0
        return TensorMap(element, base, shape, strides, box, swizzle, how.get("padding") == "nan")

    def _require(self, condition: Recipe, meaning: str) -> None:
        self.guards.setdefault(condition, meaning)

    def all_guards(self) -> tuple[Guard, ...]:
        def settled(condition: Recipe) -> bool:
            return not inputs(condition) and bool(evaluate(condition, (), ()))

        return tuple(Guard(*pair) for pair in self.guards.items() if not settled(pair[0]))


def _aligned(recipe: Recipe) -> Recipe:
    return "eq", ("and", recipe, 15), 0


def _within(recipe: Recipe, most: int) -> Recipe:
    return "and", ("lt", 0, recipe), ("le", recipe, most)
