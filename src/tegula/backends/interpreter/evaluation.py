"""The ops that have no effects, each as a function from its operands' arrays to its result's.

A combining region runs on whole arrays at once, so a reduction or a scan takes a logarithmic number of steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula.backends.interpreter.arithmetic import COMPARISONS, binary, convert, widened
from tegula.backends.interpreter.dependences import MOVERS, keeps_magnitude
from tegula.backends.interpreter.functions import function_named
from tegula.backends.interpreter.values import NO_ORIGIN, Array, Traced, dtype_of, plain
from tegula.ir.nodes import Op
from tegula.ir.types import F64, I64, Pointer

Evaluator = Callable[..., Any]
Combiner = Callable[[list[Array], list[Array]], list[Array]]


def function_of(op: Op, reaches_address: bool) -> Evaluator:
    """The op as a function that also takes Traced operands, and gives a Traced result where one is due."""
    apply = _on_arrays(op)
    element = op.result.element
    if not op.operands:
        tile = apply()
        return lambda: tile
    if isinstance(element, Pointer):
        return _tracing_pointers(op, apply)
    if reaches_address and element.is_integer and element.bits > 1 and keeps_magnitude(op):
        return _tracing_overflow(op, apply)
    return lambda *operands: apply(*map(plain, operands))


def _on_arrays(op: Op) -> Evaluator:
    shape = op.result.shape
    element = op.result.scalar
    dtype = dtype_of(op.result.element)
    source = op.operands[0].scalar if op.operands else element
    if op.name == "hint" or (op.name in MOVERS and len(op.operands) == 1 and not shape + op.operands[0].shape):
        return lambda tile: tile
    match op.name:
        case "trips":
            return lambda count, *bounds: count
        case "constant":
            number = np.float64(op["value"]) if element.is_float else np.array(op["value"], dtype)
            return lambda: np.broadcast_to(convert(number, F64, element) if element.is_float else number, shape)
        case "arange":
            return lambda: np.arange(shape[0], dtype=dtype)
        case "broadcast":
            return lambda tile: np.full(shape, tile)
        case "reshape":
            return lambda tile: tile.reshape(shape)
        case "transpose":
            return lambda tile: tile.transpose(op["order"])
        case "slice":
            axes = zip(op["starts"], op["steps"], shape, strict=True)
            chosen = np.ix_(*(start + step * np.arange(count) for start, step, count in axes))
            return lambda tile: tile[chosen]
        case "concat":
            return lambda *tiles: np.concatenate(tiles, op["axis"])
        case "gather":
            last = op.operands[0].shape[op["axis"]] - 1
            return lambda tile, at: np.take_along_axis(tile, at.astype(float).clip(0, last).astype(int), op["axis"])
        case "select":
            return np.where
        case "compare":
            return lambda left, right: COMPARISONS[op["predicate"]](widened(left, source), widened(right, source))
        case "cast":
            return lambda tile: convert(tile, source, element, op["rounding"])
        case "bitcast":
            return lambda tile: np.asarray(tile).view(dtype)
        case "math":
            return function_named(op["function"], source)
        case "offset":
            return lambda pointer, count: pointer + count.astype(np.int64) * element.size
        case "dot":
            # Products of every type but float64 are exact in float64, and so are the sums of int8.
            wide = np.float64 if element.is_float else np.int64
            return lambda a, b, c: ((a.astype(float) @ b.astype(float)).astype(wide) + c.astype(wide)).astype(dtype)
    return binary(op.name, element, op.attributes.get("propagate_nan", False))


def _moved(op: Op) -> list[bool]:
    """Which operands give the result its elements, as opposed to choosing among them."""
    return {"select": [False, True, True], "gather": [True, False]}.get(op.name, [True] * len(op.operands))


def _overflowed(operands: Sequence[Any]) -> Op | None:
    return next((each.overflowed for each in operands if type(each) is Traced and each.overflowed), None)


def _exact(op: Op, operands: Sequence[Any]) -> list[Array]:
    """The operands as they would be if nothing had overflowed."""

    def wide(operand: Any) -> Array:
        return operand.exact if _overflowed([operand]) else plain(operand).astype(np.int64)

    return [wide(each) if moved else plain(each) for each, moved in zip(operands, _moved(op), strict=True)]


def _in_64_bits(op: Op, apply: Evaluator) -> Evaluator:
    if op.name in MOVERS:
        return apply
    if op.name == "cast":
        return lambda tile: tile
    return binary(op.name, I64)


def _tracing_overflow(op: Op, apply: Evaluator) -> Evaluator:
    """Repeats the op in 64 bits. The two results travel together for as long as they differ."""
    may_overflow = op.name in ("add", "sub", "mul") and op.result.element.is_signed and op.result.element.bits < 64
    widely = _in_64_bits(op, apply)

    def evaluate(*operands: Any) -> Any:
        if Traced in map(type, operands):
            result = apply(*map(plain, operands))
            exact = widely(*_exact(op, operands))
        elif may_overflow:
            result = apply(*operands)
            exact = widely(operands[0].astype(np.int64), operands[1])
        else:
            return apply(*operands)
        return Traced(result, NO_ORIGIN, exact, _overflowed(operands) or op) if (result != exact).any() else result

    return evaluate


def _tracing_pointers(op: Op, apply: Evaluator) -> Evaluator:
    """Pointers remember the argument that they come from, so that straying into another is out of bounds too."""
    moved = _moved(op)

    def origin_of(operands: Sequence[Any]) -> Array:
        origins = [each.origin if type(each) is Traced else NO_ORIGIN for each in operands]
        if op.name not in MOVERS:
            return origins[0]
        first, *others = (origin for origin, counts in zip(origins, moved, strict=True) if counts)
        if type(first) is int and all(type(other) is int and other == first for other in others):
            return first
        triples = zip(map(plain, operands), origins, moved, strict=True)
        return apply(*(np.broadcast_to(origin, tile.shape) if counts else tile for tile, origin, counts in triples))

    def evaluate(*operands: Any) -> Traced:
        overflowed = _overflowed(operands)
        exact = apply(*_exact(op, operands)) if overflowed else None
        return Traced(apply(*map(plain, operands)), origin_of(operands), exact, overflowed)

    return evaluate


def reduce(tiles: list[Array], axis: int, combine: Combiner) -> list[Array]:
    """Combines neighbours until one is left."""
    tiles = [np.moveaxis(tile, axis, 0) for tile in tiles]
    while (count := len(tiles[0])) > 1:
        pairs = combine([tile[: count - 1 : 2] for tile in tiles], [tile[1::2] for tile in tiles])
        if count % 2:
            pairs = [np.concatenate([pair, tile[-1:]]) for pair, tile in zip(pairs, tiles, strict=True)]
        tiles = pairs
    return [tile[0] for tile in tiles]


def scan(tiles: list[Array], axis: int, reverse: bool, combine: Combiner) -> list[Array]:
    """Each step doubles the run of elements that every prefix covers."""
    direction = slice(None, None, -1 if reverse else 1)
    tiles = [np.moveaxis(tile, axis, 0)[direction] for tile in tiles]
    reach = 1
    while reach < len(tiles[0]):
        longer = combine([tile[:-reach] for tile in tiles], [tile[reach:] for tile in tiles])
        tiles = [np.concatenate([tile[:reach], rest]) for tile, rest in zip(tiles, longer, strict=True)]
        reach *= 2
    return [np.moveaxis(tile[direction], 0, axis) for tile in tiles]
