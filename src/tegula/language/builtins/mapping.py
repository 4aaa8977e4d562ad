"""`map_elementwise`: a function of scalars, branches and loops included, applied to every element of a tile.

The function is translated once, for scalars. Each of its ops is then emitted again for whole tiles, under a mask of the
elements that reach it. Both arms of an `if` run and a `select` joins them, and a loop runs until its last element ends.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tegula.ir.builder import region_taking
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import OPS, types_of
from tegula.ir.types import I1, I32, Shape, Type
from tegula.language.builtins.shapes import broadcast_to, cat, ravel, reshape
from tegula.language.constants import as_tuple
from tegula.language.context import builder, compilation, mistake
from tegula.language.tensors import common_shape, integer, tensor, to_tensor

_MASKED = ("load", "store", "atomic")  # their second operand is a mask


class _Widener:
    """Emits a region of scalars for tiles of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.emit = builder()
        self.tiles: dict[Value, Value] = {}

    def tile(self, value: Value) -> Value:
        return self.tiles.get(value) or self.emit.broadcast(value, self.shape)

    def run(self, region: Region, arguments: Sequence[Value], active: Value) -> list[Value]:
        self.tiles.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            self.emit.location = op.location
            self.tiles.update(zip(op.results, self._op(op, active), strict=True))
        return [self.tile(value) for value in region.results]

    def _op(self, op: Op, active: Value) -> Sequence[Value]:
        emit = self.emit
        if any(value.shape for value in (*op.operands, *op.results)):
            raise mistake("a mapped function can only compute on scalars", "Make tiles outside `map_elementwise`.")
        operands = [self.tile(value) for value in op.operands]
        match op.name:
            case "if":
                return self._if(op, operands[0], active)
            case "for":
                return self._for(op, operands, active)
            case "while":
                return self._while(op, operands, active)
            case "hint":
                return operands
            case "program_id" | "num_programs":
                return [emit.broadcast(emit.value(op.name, [], op.result.type, **op.attributes), self.shape)]
            case "assert" | "assume":
                operands[0] = emit.binary("or", operands[0], emit.binary("xor", active, 1))
            case name if name in _MASKED:
                operands[1] = emit.binary("and", operands[1], active)
            case name if not (OPS[name].elementwise or name == "constant" or op.attributes.get("pure")):
                raise mistake(f"a mapped function cannot use `{name}`", "Do that outside `map_elementwise`.")
        if op.attributes.get("pure") is False:
            raise mistake("a mapped function cannot use inline assembly that has effects")
        types = [Type(value.element, self.shape) for value in op.results]
        return emit.emit(op.name, operands, types, **op.attributes).results

    def _if(self, op: Op, condition: Value, active: Value) -> list[Value]:
        taken = self.emit.binary("and", active, condition)
        chosen = self.run(op.regions[0], [], taken)
        others = self.run(op.regions[1], [], self.emit.binary("xor", active, taken))
        return [self.emit.select(condition, *pair) for pair in zip(chosen, others, strict=True)]

    def _for(self, op: Op, operands: list[Value], active: Value) -> list[Value]:
        emit = self.emit
        start, stop, step, *initial = operands

        def turn(going: Value, carried: list[Value]) -> tuple[Value, list[Value]]:
            results = self.run(op.regions[0], carried, going)
            following = emit.binary("add", carried[0], step)
            has_not_wrapped = emit.compare("gt", following, carried[0])
            return emit.binary("and", has_not_wrapped, emit.compare("lt", following, stop)), [following, *results]

        starts = emit.binary("and", emit.compare("lt", start, stop), emit.compare("gt", step, 0))
        return self._repeat(emit.binary("and", active, starts), [start, *initial], turn)[1:]

    def _while(self, op: Op, initial: list[Value], active: Value) -> list[Value]:
        test, body = op.regions

        def turn(going: Value, carried: list[Value]) -> tuple[Value, list[Value]]:
            results = self.run(body, carried, going)
            return self.run(test, results, going)[0], results

        return self._repeat(self.emit.binary("and", active, self.run(test, initial, active)[0]), initial, turn)

    def _repeat(
        self, going: Value, initial: list[Value], turn: Callable[[Value, list[Value]], tuple[Value, list[Value]]]
    ) -> list[Value]:
        """Loops while any element is going. One that has ended keeps its values."""
        emit = self.emit
        types = types_of([going, *initial])
        with emit.inside(region_taking(types)) as test:
            test.results = [self._any(test.arguments[0])]
        with emit.inside(region_taking(types)) as body:
            active, *carried = body.arguments
            goes_on, following = turn(active, carried)
            kept = [emit.select(active, *pair) for pair in zip(following, carried, strict=True)]
            body.results = [emit.binary("and", active, goes_on), *kept]
        return emit.emit("while", [going, *initial], types, [test, body]).results[1:]

    def _any(self, flags: Value) -> Value:
        emit = self.emit
        found = emit.cast(flags, I32)
        for axis in reversed(range(len(self.shape))):
            with emit.inside(region_taking([Type(I32)] * 2)) as either:
                either.results = [emit.binary("or", *either.arguments)]
            [found] = emit.reduce([found], axis, either)
        return emit.compare("ne", found, 0)


def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Applies a `jit` function of scalars to each element of the tiles, which are broadcast together.

    The function may branch and loop on its own element, and may return a tuple. With `pack`, it takes that many
    consecutive elements of each tile in turn, and returns as many for each result.
    """
    pack = integer(pack, "pack")
    shape = common_shape(*args)
    if not args or pack < 1 or math.prod(shape) % pack:
        raise mistake("map_elementwise needs at least one tile, and a positive `pack` that divides its size")
    tiles = [broadcast_to(each, shape) for each in args]
    if pack > 1:
        tiles = [ravel(tile)[first::pack] for tile in tiles for first in range(pack)]

    emit = builder()
    site = emit.location
    with emit.inside(region_taking([Type(tile.element) for tile in tiles])) as region:
        returned = compilation().call(scalar_fn, *map(tensor, region.arguments))
        region.results = [to_tensor(each).handle for each in as_tuple(returned)]
    widener = _Widener(tiles[0].shape)
    everywhere = emit.constant(1, I1, widener.shape)
    results = [tensor(each) for each in widener.run(region, [tile.handle for tile in tiles], everywhere)]
    emit.location = site

    if pack > 1:
        results = [_unpacked(results[first : first + pack], pack, shape) for first in range(0, len(results), pack)]
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _unpacked(parts: list[tensor], pack: int, shape: Shape) -> tensor:
    if len(parts) != pack or len({part.element for part in parts}) != 1:
        raise mistake(f"with pack={pack}, the function must return {pack} values of one type for each result")
    columns = [part[:, None] for part in parts]
    return reshape(reduce(lambda left, right: cat(left, right, dim=1), columns), shape)
