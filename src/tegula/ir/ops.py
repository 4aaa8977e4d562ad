"""Every op of the tile IR, declared once: its operands, attributes, type rule and effects.

The builder, the verifier, the printer and the parser work from these declarations. Nothing is implicit: operands of an
elementwise op have one shape, and a mask or a fill value is always present, if only as a constant.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tegula.ir import templates
from tegula.ir.functions import SIGNATURES
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.types import BF16, F16, F32, F64, I1, I8, I32, I64, Pointer, Scalar, Shape, Type


class IllFormed(Exception):
    """An op breaks its declaration. The verifier adds the place."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise IllFormed(message)


Rule = Callable[[Op], None]


@dataclass(frozen=True)
class Declaration:
    operands: tuple[str, ...]  # a last name that starts with * stands for any number
    results: int | None  # None for any number
    regions: int
    # Each attribute's type, or its allowed values with the default first. `tuple` means a tuple of integers.
    attributes: Mapping[str, Any]
    effects: frozenset[str]  # of "read", "write", and "other" for what must stay although nothing uses it
    elementwise: bool
    check: Rule

    @cached_property
    def defaults(self) -> dict[str, Any]:
        optional = {name: None for name, kind in self.attributes.items() if kind == str | None}
        return {name: kind[0] for name, kind in self.attributes.items() if isinstance(kind, tuple)} | optional


OPS: dict[str, Declaration] = {}
# For an op that only stored text still has: from its attributes, today's name and attributes.
UPGRADES: dict[str, Callable[[dict[str, Any]], tuple[str, dict[str, Any]]]] = {}


def declare(
    names: str,
    operands: str = "",
    *,
    results: int | None = 1,
    regions: int = 0,
    effects: str = "",
    elementwise: bool = False,
    **attributes: Any,
) -> Callable[[Rule], Rule]:
    def register(check: Rule) -> Rule:
        shared = (tuple(operands.split()), results, regions, attributes, frozenset(effects.split()), elementwise)
        OPS.update(dict.fromkeys(names.split(), Declaration(*shared, check)))
        return check

    return register


def effects_of(op: Op) -> frozenset[str]:
    """The effects of the op and of all inside it."""
    effects = OPS[op.name].effects
    if op.attributes.get("volatile") or op.attributes.get("pure") is False:
        effects |= {"other"}
    for region in op.regions:
        effects = effects.union(*map(effects_of, region.ops))
    return effects


def types_of(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _alike(*values: Value) -> None:
    first = values[0].type
    if any(value.type != first for value in values[1:]):
        raise IllFormed(f"types differ: {', '.join(map(str, types_of(values)))}")


def _is_axis(axis: int, value: Value) -> None:
    require(0 <= axis < len(value.shape), f"{value.type} has no axis {axis}")


def without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def check_region(region: Region, arguments: Sequence[Type], results: Sequence[Type]) -> None:
    require(types_of(region.arguments) == list(arguments), f"a region must take ({', '.join(map(str, arguments))})")
    require(types_of(region.results) == list(results), f"a region must yield ({', '.join(map(str, results))})")


# Sources


@declare("constant", value=int | float)
def _constant(op: Op) -> None:
    """A tile with `value` in every element."""
    element = op.result.element
    value = op["value"]
    require(isinstance(element, Scalar) and isinstance(value, float) == element.is_float, f"{value} is no {element}")
    require(element.is_float or op.result.scalar.wrap(value) == value, f"{value} does not fit in {element}")


@declare("program_id num_programs", axis=(0, 1, 2))
def _grid(op: Op) -> None:
    require(op.result.type == Type(I32), "the result must be an i32")


@declare("arange")
def _arange(op: Op) -> None:
    """0, 1, 2 and so on."""
    require(op.result.element in (I32, I64) and len(op.result.shape) == 1, "the result must be a row of i32 or i64")


# Shapes


def _keeps_element(op: Op) -> None:
    require(all(value.element == op.result.element for value in op.operands), "the element type must not change")


@declare("broadcast", "source")
def _broadcast(op: Op) -> None:
    """Repeats a scalar, or a tile of the same rank along its sides of 1."""
    _keeps_element(op)
    old = op.operands[0].shape
    new = op.result.shape
    fits = len(old) == len(new) and all(side in (1, wanted) for side, wanted in zip(old, new, strict=True))
    require(fits or not old, f"cannot broadcast {old} to {new}")


@declare("reshape", "source")
def _reshape(op: Op) -> None:
    """Keeps the row-major order."""
    _keeps_element(op)
    require(math.prod(op.operands[0].shape) == math.prod(op.result.shape), "the number of elements must not change")


@declare("transpose", "source", order=tuple)
def _transpose(op: Op) -> None:
    """Axis i of the result is axis order[i] of the source."""
    _keeps_element(op)
    shape = op.operands[0].shape
    require(sorted(op["order"]) == list(range(len(shape))), "the order must name each axis once")
    require(op.result.shape == tuple(shape[axis] for axis in op["order"]), "the result has the wrong shape")


@declare("slice", "source", starts=tuple, steps=tuple)
def _slice(op: Op) -> None:
    """Element i of the result is element start + i * step of the source, on each axis. The rank stays."""
    _keeps_element(op)
    axes = (op.operands[0].shape, op.result.shape, op["starts"], op["steps"])
    require(len(set(map(len, axes))) == 1, "each axis needs a start and a step")
    for side, count, start, step in zip(*axes, strict=True):
        require(step and 0 <= start < side and 0 <= start + (count - 1) * step < side, "the slice leaves the tile")


@declare("concat", "left right", axis=int)
def _concat(op: Op) -> None:
    _keeps_element(op)
    axis = op["axis"]
    left, right = op.operands
    for value in (left, right, op.result):
        _is_axis(axis, value)
        require(without(value.shape, axis) == without(left.shape, axis), "the other sides must match")
    require(op.result.shape[axis] == left.shape[axis] + right.shape[axis], "the result has the wrong shape")


# Arithmetic


@declare("add sub mul div rem", "left right", elementwise=True)
def _arithmetic(op: Op) -> None:
    """Integers wrap. Their division truncates, and by zero it gives an unspecified value without a trap.

    A remainder has the dividend's sign. Floats under 32 bits act as if computed in float32 and rounded.
    """
    _alike(*op.operands, op.result)
    require(isinstance(op.result.element, Scalar), "the operands must be numbers")


declare("min max", "left right", elementwise=True, propagate_nan=(False, True))(_arithmetic)


@declare("and or xor shl shr", "left right", elementwise=True)
def _bitwise(op: Op) -> None:
    """`shr` keeps a signed type's sign. A count outside the type's width shifts every bit out."""
    _alike(*op.operands, op.result)
    require(op.result.element.is_integer, "the operands must be integers")


@declare("compare", "left right", elementwise=True, predicate=("eq", "ne", "lt", "le", "gt", "ge"))
def _compare(op: Op) -> None:
    """With a NaN, only `ne` is true."""
    _alike(*op.operands)
    require(isinstance(op.operands[0].element, Scalar) and op.result.element == I1, "it takes numbers and gives i1")


@declare("select", "condition chosen other", elementwise=True)
def _select(op: Op) -> None:
    _alike(*op.operands[1:], op.result)
    require(op.operands[0].element == I1, "the condition must be i1")


@declare("cast", "source", elementwise=True, rounding=("nearest", "zero"))
def _cast(op: Op) -> None:
    """Converts a number. To i1 means "not zero". `rounding` applies where a float narrows; fp8 saturates.

    A float truncates to an integer, saturating at the type's limits, and NaN gives 0.
    """
    require(all(isinstance(value.element, Scalar) for value in (*op.operands, op.result)), "it converts numbers")


@declare("bitcast", "source", elementwise=True)
def _bitcast(op: Op) -> None:
    """Keeps the bits. Pointers count as 64 of them."""
    require(op.operands[0].element.bits == op.result.element.bits, "the widths must match")


@declare("math", "*operands", elementwise=True, function=tuple(SIGNATURES))
def _math(op: Op) -> None:
    letters = SIGNATURES[op["function"]].replace(":", "")
    require(len(letters) == len(op.operands) + 1, f"it takes {len(letters) - 1} operands")
    first = op.operands[0].element
    allowed = {"f": first in (F32, F64), "n": isinstance(first, Scalar), "w": first.is_integer and first.bits >= 32}
    wanted = [I32 if letter == "i" else first for letter in letters]
    fits = wanted == [value.element for value in (*op.operands, op.result)]
    require(allowed[letters[0]] and fits, f"{op['function']} does not take these types")


@declare("offset", "pointer elements", elementwise=True)
def _offset(op: Op) -> None:
    """Moves a pointer by a number of elements, which is extended to 64 bits as its type's sign says."""
    _alike(op.operands[0], op.result)
    require(isinstance(op.result.element, Pointer) and op.operands[1].element.is_integer, "it moves by an integer")


CLOCK = "mov.u64 $0, %globaltimer;"  # the PTX that reads the time in nanoseconds, which every back end has


@declare("inline_asm", "*operands", results=None, text=str, constraints=str, pack=int, pure=(True, False))
def _inline_asm(op: Op) -> None:
    """PTX applied to `pack` elements at a time."""
    require(len({value.shape for value in op.operands + op.results}) == 1 and op.results, "the shapes must match")
    require(op["pack"] >= 1, "pack must be positive")


# Across elements


def check_combiner(op: Op) -> Shape:
    require(op.operands and len({value.shape for value in op.operands}) == 1, "the operands need one shape")
    _is_axis(op["axis"], op.operands[0])
    scalars = [Type(value.element) for value in op.operands]
    check_region(op.regions[0], scalars * 2, scalars)
    inside = list(op.regions[0].walk())
    require(not any(map(effects_of, inside)), "a combining function cannot touch memory or loop without a bound")
    require(not any(value.shape for each in inside for value in each.results), "a combining function works on scalars")
    return op.operands[0].shape


@declare("reduce", "*sources", results=None, regions=1, axis=int)
def _reduce(op: Op) -> None:
    """Folds an axis away, in any order. The region takes one scalar of each source, twice over, and combines them."""
    shape = without(check_combiner(op), op["axis"])
    require(types_of(op.results) == [Type(value.element, shape) for value in op.operands], "wrong result types")


@declare("scan", "*sources", results=None, regions=1, axis=int, reverse=(False, True))
def _scan(op: Op) -> None:
    """Inclusive prefixes. The region need only be associative: what the scan met earlier comes first."""
    check_combiner(op)
    require(types_of(op.results) == types_of(op.operands), "wrong result types")


@declare("gather", "source indices", axis=int)
def _gather(op: Op) -> None:
    """NumPy's take_along_axis. An index outside the axis is clamped to it."""
    source, indices = op.operands
    _is_axis(op["axis"], source)
    _is_axis(op["axis"], indices)
    require(without(source.shape, op["axis"]) == without(indices.shape, op["axis"]), "the other sides must match")
    require(indices.element.is_integer and op.result.type == Type(source.element, indices.shape), "wrong types")


NARROW_DEPTHS = (None, *range(32, 1025, 32))


def is_fp8(value: Value) -> bool:
    return value.element.is_float and value.element.bits == 8


def narrow_depth_within(most: int) -> int:
    """The deepest narrow sum up to `most`. One instruction's is the least that there is."""
    return max((depth for depth in NARROW_DEPTHS if depth and depth <= most), default=32)


@declare("dot", "a b accumulator", precision=("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"), narrow_depth=NARROW_DEPTHS)
def _dot(op: Op) -> None:
    """accumulator + a b, with at most one leading batch axis. `precision` is a permission that concerns float32.

    Hopper's tensor cores keep only 14 bits of a sum of fp8 products. `narrow_depth` is how much of K they may sum
    before that is added to the accumulator in full. With None they may hold the accumulator itself.
    """
    a, b, accumulator = op.operands
    _alike(accumulator, op.result)
    require(len(a.shape) == len(b.shape) in (2, 3) and a.shape[:-2] == b.shape[:-2], "the batch sides must match")
    require(a.shape[-1] == b.shape[-2] and op.result.shape == (*a.shape[:-1], b.shape[-1]), "the sides must match")
    both_fp8 = is_fp8(a) and is_fp8(b)
    require(both_fp8 or op["narrow_depth"] is None, "only fp8 has narrow sums")
    sums = {I8: (I32,), F16: (F32, F16), BF16: (F32,), F32: (F32,), F64: (F64,)}
    allowed = sums.get(a.scalar, ()) if a.element == b.element == a.scalar else ()
    if both_fp8:
        allowed = (F32, F16)
    require(op.result.element in allowed, f"cannot add {a.element} times {b.element} to {op.result.element}")


# Memory

_CACHE = ("", ".ca", ".cg", ".cs", ".cv", ".wb", ".wt")
_EVICTION = ("", "evict_first", "evict_last")
_ORDER = ("acq_rel", "relaxed", "acquire", "release")
_SCOPE = ("gpu", "cta", "sys")


def _check_access(pointer: Value, mask: Value | None, *data: Value) -> None:
    require(isinstance(pointer.element, Pointer), f"{pointer.type} is no pointer")
    require(mask is None or mask.type == Type(I1, pointer.shape), "the mask must be i1, in the pointers' shape")
    wanted = Type(pointer.scalar, pointer.shape)
    require(all(value.type == wanted for value in data), f"the values must be {wanted}")


@declare("load", "pointer mask other", effects="read", cache=_CACHE, eviction=_EVICTION, volatile=(False, True))
def _load(op: Op) -> None:
    """An element whose mask is false touches no memory, and takes `other`."""
    _check_access(op.operands[0], op.operands[1], op.operands[2], op.result)


@declare("store", "pointer mask value", results=0, effects="write", cache=_CACHE, eviction=_EVICTION)
def _store(op: Op) -> None:
    _check_access(op.operands[0], op.operands[1], op.operands[2])


_KINDS = ("add", "min", "max", "and", "or", "xor", "exchange")


@declare("atomic", "pointer mask value", effects="read write other", kind=_KINDS, order=_ORDER, scope=_SCOPE)
def _atomic(op: Op) -> None:
    """Gives the old values, and 0 where the mask is false. Floats take `exchange`, and `add` from 16 bits up.

    Those of 16 bits take `min` and `max` too, by sign and magnitude: -0.0 is below 0.0, and NaN lies at the ends.
    """
    _check_access(op.operands[0], op.operands[1], op.operands[2], op.result)
    element = op.result.element
    kind = op["kind"]
    if element.is_float and kind in ("min", "max"):
        require(element.bits == 16, f"no atomic {kind} of {element}")
    elif element.is_float:
        require(element.bits >= {"add": 16, "exchange": 32}.get(kind, 128), f"no atomic {kind} of {element}")
    require(element.is_float or element.bits >= 32, f"no atomic {kind} of {element}")


@declare("compare_exchange", "pointer expected value", effects="read write other", order=_ORDER, scope=_SCOPE)
def _compare_exchange(op: Op) -> None:
    """Compares bits, and gives the old values."""
    _check_access(op.operands[0], None, *op.operands[1:], op.result)
    require(op.result.element.bits >= 16, "it needs elements of 16 bits or more")


class Block(NamedTuple):
    """The operands of a block access: a strided array, and where in it the tile starts. Strides count elements."""

    base: Value
    shape: list[Value]
    strides: list[Value]
    starts: list[Value]

    @staticmethod
    def of(values: Sequence[Value]) -> "Block":
        """Reads an op's operands. A stored tile, which comes last, is left out."""
        rank = (len(values) - 1) // 3
        return Block(values[0], *(list(values[1 + part * rank : 1 + (part + 1) * rank]) for part in range(3)))

    @property
    def operands(self) -> list[Value]:
        return [self.base, *self.shape, *self.strides, *self.starts]


def check_block(operands: Sequence[Value], tile: Type) -> None:
    require(tile.shape and len(operands) == 1 + 3 * len(tile.shape), "each axis needs a size, a stride and a start")
    _check_array(operands, tile)


def _check_array(operands: Sequence[Value], tile: Type) -> None:
    require(operands[0].type == Type(Pointer(operands[0].scalar)), "the base must be one pointer")
    require(all(value.type in (Type(I32), Type(I64)) for value in operands[1:]), "coordinates must be i32 or i64")
    require(tile.element == operands[0].scalar, f"the tile must hold {operands[0].scalar}")


@declare("block_load", "*block", effects="read", padding=("zero", "nan"), eviction=_EVICTION)
def _block_load(op: Op) -> None:
    """Loads a tile of a Block. Elements outside the array, on either side, are padding. Addresses are 64-bit."""
    check_block(op.operands, op.result.type)
    require(op["padding"] == "zero" or op.result.element.is_float, "only floats can be padded with NaN")


@declare("block_store", "*block_then_tile", results=0, effects="write")
def _block_store(op: Op) -> None:
    """Elements outside the array are dropped."""
    require(op.operands, "it needs operands")
    check_block(op.operands[:-1], op.operands[-1].type)


class Window(NamedTuple):
    """The operands of a window access: an image [batch, spatial..., channels], and a window that slides over it.

    The tile's rows are consecutive positions of the window, and its columns are channels. On each spatial axis,
    position i reads the image at `i * step - padding + tap`.
    """

    base: Value
    shape: list[Value]
    strides: list[Value]
    sides: list[Value]  # how many positions the window takes
    extents: list[Value]  # of the window. A tap outside it reads nothing
    steps: list[Value]
    padding: list[Value]
    starts: list[Value]  # the first position, counted through the sides and then the batch, and the first channel
    tap: list[Value]

    @staticmethod
    def of(values: Sequence[Value]) -> "Window":
        """Reads an op's operands. A stored tile, which comes last, is left out."""
        rank = len(values) // 7 - 1
        rest = iter(values[1:])
        counts = (rank + 2, rank + 2, rank, rank, rank, rank, 2, rank)
        return Window(values[0], *([next(rest) for _ in range(count)] for count in counts))

    @property
    def operands(self) -> list[Value]:
        return [*self.geometry, *self.starts, *self.tap]

    @property
    def geometry(self) -> list[Value]:
        """What all accesses through one descriptor share."""
        return [self.base, *self.shape, *self.strides, *self.sides, *self.extents, *self.steps, *self.padding]


def check_window(operands: Sequence[Value], tile: Type) -> None:
    require(len(operands) >= 14 and len(operands) % 7 == 0, "it takes 7 operands, and 7 more for each spatial axis")
    require(len(tile.shape) == 2, "the tile must be pixels by channels")
    _check_array(operands, tile)


@declare("window_load", "*window", effects="read")
def _window_load(op: Op) -> None:
    """Loads a tile of a Window, with zeros outside the image. Addresses are 64-bit."""
    check_window(op.operands, op.result.type)


@declare("window_store", "*window_then_tile", results=0, effects="write")
def _window_store(op: Op) -> None:
    """Elements outside the image are dropped."""
    require(op.operands, "it needs operands")
    check_window(op.operands[:-1], op.operands[-1].type)


# Promises and debugging


@declare("hint", "source", elementwise=True, kind=("multiple_of", "max_contiguous", "max_constancy"), values=tuple)
def _hint(op: Op) -> None:
    """Gives its operand back, with the user's promise about each axis. `multiple_of` counts a pointer in bytes."""
    _alike(op.operands[0], op.result)
    require(len(op["values"]) == max(len(op.result.shape), 1), "it needs a value for each axis")
    require(min(op["values"]) >= 1, "the values must be positive")


@declare("trips", "count start stop step")
def _trips(op: Op) -> None:
    """Gives `count` back, with the promise that it is how often a `for` with those bounds would run."""
    _alike(op.operands[0], op.result)
    _alike(*op.operands[1:])
    require(all(value.element.is_integer and not value.shape for value in op.operands), "it takes scalar integers")


@declare("assume", "condition", results=0, effects="other")
def _condition(op: Op) -> None:
    require(op.operands[0].element == I1, "the condition must be i1")


declare("assert", "condition", results=0, effects="other", message=str)(_condition)


@declare("print", "*values", results=0, effects="other", text=str, hex=(False, True), template=str | None)
def _print(op: Op) -> None:
    """Prints a line for each element of each value, or one line if there is none.

    Where a program is one thread, it prints the `template` instead if there is one, with tiles as arrays.
    """
    require(op["template"] is None or templates.fits(op), "the template needs a fitting conversion for each value")


@declare("barrier", results=0, effects="read write other")
def _barrier(op: Op) -> None:
    """All of the program's accesses before it come before all those after it."""


# Control flow


@declare(
    "for", "start stop step *initial", results=None, regions=1, num_stages=(None, *range(65)), split_ctas=(False, True)
)
def _for(op: Op) -> None:
    """Counts up while below `stop`, or not at all if the step is under 1. The body takes the counter first."""
    _alike(*op.operands[:3])
    counter = op.operands[0].type
    carried = types_of(op.operands[3:])
    require(counter.element.is_integer and counter.element.bits >= 32 and not counter.shape, "bad bounds")
    check_region(op.regions[0], [counter, *carried], carried)
    require(types_of(op.results) == carried, "the results must be what the loop carries")


@declare("while", "*initial", results=None, regions=2, effects="other")
def _while(op: Op) -> None:
    """Both regions take the carried values. The first yields whether to go on, and the second their next values."""
    carried = types_of(op.operands)
    check_region(op.regions[0], carried, [Type(I1)])
    check_region(op.regions[1], carried, carried)
    require(types_of(op.results) == carried, "the results must be what the loop carries")


@declare("if", "condition", results=None, regions=2)
def _if(op: Op) -> None:
    require(op.operands[0].type == Type(I1), "the condition must be one i1")
    for region in op.regions:
        check_region(region, [], types_of(op.results))
