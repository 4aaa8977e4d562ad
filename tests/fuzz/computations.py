"""Statements that make one tile from others."""

import math

from tests.fuzz.case import FP8_LIMITS, LIMITS
from tests.fuzz.loads import any_tile, limit_of, mask, partner, shaped, within
from tests.fuzz.writer import MOST_ELEMENTS, Tile, Writer, coordinate


def elementwise(writer: Writer) -> None:
    first = any_tile(writer, 0)
    dtype = writer.pick([each for each in writer.dtypes if each in LIMITS])
    root = math.isqrt(LIMITS[dtype]) - 1
    a = within(writer, first, root, dtype)
    b = within(writer, partner(writer, first.shape), root, dtype)
    most = max(a.bound, b.bound, 3)
    total = a.bound + b.bound
    forms = [(f"{a} + {b}", total), (f"{b} - {a}", total), (f"{a} * {b} + {a}", a.bound * (b.bound + 1))]
    forms += [(f"tl.maximum({a}, {b})", most), (f"tl.minimum({b}, {a})", most), (f"tl.abs({a}) - 3", most)]
    forms += [(f"tl.where({a} > {b}, -{a}, 2)", most), (f"({a} == {b}) | ({a} < 0)", 1), (f"{a} * 0 + {b}", most)]
    if dtype.startswith("int"):
        forms += [(f"{a} // (tl.abs({b}) + 1)", most), (f"{a} % 4", 3), (f"({a} ^ {b}) & 7", 7), (f"{a} >> 1", most)]
        forms += [(f"{a}.to(tl.int32) * 1103515245 + 12345 >> 16 & 63", 63)]
    else:
        forms += [(f"tl.floor({a}.to(tl.float32) * 0.25)", most)]
    if first.shape and writer.chance(0.15):
        forms = [(f"tl.where({mask(writer, first.shape)}, {a}, {b})", most)]
    text, bound = writer.pick(forms)
    writer.define(text, first.shape, dtype, max(bound, 1))


def rearrange(writer: Writer) -> None:
    rng = writer.rng
    tile = any_tile(writer)
    shape = tile.shape
    count = math.prod(shape)
    axis = rng.randrange(len(shape))
    before = shape[:axis]
    after = shape[axis + 1 :]
    order = rng.sample(range(len(shape)), len(shape))
    divisor = writer.pick([each for each in range(1, 1025) if count % each == 0 and count <= each * 1024])
    start = rng.randrange(shape[axis])
    step = writer.pick([1, 1, 2, 3, -1])
    skipped = ":, " * axis
    forms = [(f"tl.permute({tile}, {tuple(order)})", [shape[each] for each in order])] * 2
    forms += [(f"tl.reshape({tile}, ({divisor}, {count // divisor}))", (divisor, count // divisor))]
    forms += [(f"tl.reshape({tile}, {shape[::-1]})", shape[::-1]), (f"{tile}[{skipped}{start}]", before + after)]
    forms += [(f"{tile}[{skipped}{start}::{step}]", (*before, len(range(shape[axis])[start::step]), *after))]
    forms += [(f"tl.flip({tile}, {axis})", shape), ("gather", shape)]
    if len(shape) < 3 and count * max(writer.sides[0], 2) <= MOST_ELEMENTS:
        wider = (*before, writer.sides[0], *shape[axis:])
        forms += [(f"tl.broadcast_to(tl.expand_dims({tile}, {axis}), {wider})", wider)]
        forms += [(f"tl.join({tile}, -{tile})", (*shape, 2))]
    if shape[-1] % 2 == 0:
        halves = (*shape[:-1], shape[-1] // 2)
        forms += [(f"tl.split(tl.reshape({tile}, {(*halves, 2)}))[{rng.randrange(2)}]", halves)]
    text, result = writer.pick(forms)
    if text == "gather":
        indices = f"tl.abs({within(writer, shaped(writer, shape), 99, 'int32')} * 5 + {coordinate(shape, axis)})"
        text = f"tl.gather({tile}, {indices} % {shape[axis]}, {axis})"
    writer.define(text, result, tile.dtype, tile.bound)


def _summable(writer: Writer, tile: Tile, count: int) -> Tile:
    dtype = tile.dtype if limit_of(tile.dtype) >= 4 * count else "float32"
    return within(writer, tile, limit_of(dtype) // count, dtype)


def _comparable(writer: Writer) -> Tile:
    tile = any_tile(writer)
    return within(writer, tile, tile.bound, "float16") if tile.dtype in FP8_LIMITS else tile


def reduce(writer: Writer) -> None:
    tile = _comparable(writer)
    axis = writer.rng.randrange(len(tile.shape))
    side = tile.shape[axis]
    shape = tile.shape[:axis] + tile.shape[axis + 1 :]
    match writer.pick(["sum", "sum", "all", "max", "min", "argmax", "pair", "centre"]):
        case "sum":
            terms = _summable(writer, tile, side)
            writer.define(f"tl.sum({terms}, {axis})", shape, terms.dtype, terms.bound * side)
        case "all":
            count = math.prod(tile.shape)
            terms = _summable(writer, tile, count)
            writer.define(f"tl.sum({terms})", (), terms.dtype, terms.bound * count)
        case "argmax":
            writer.define(f"tl.argmax({tile}, {axis})", shape, "int32", side)
        case "pair":
            indices = f"tl.broadcast_to({coordinate(tile.shape, axis)}, {tile.shape})"
            writer.define(f"tl.reduce(({tile}, {indices}), {axis}, lowest)[1]", shape, "int32", side)
        case "centre":
            terms = _summable(writer, tile, 2)
            text = f"{terms} - tl.max({terms}, {axis}, keep_dims=True)"
            writer.define(text, tile.shape, terms.dtype, 2 * terms.bound)
        case function:
            writer.define(f"tl.{function}({tile}, {axis})", shape, tile.dtype, tile.bound)


def scan(writer: Writer) -> None:
    tile = _comparable(writer)
    axis = writer.rng.randrange(len(tile.shape))
    reverse = writer.chance(0.3)
    if writer.chance(0.4):
        text = f"tl.associative_scan({tile}, {axis}, latest, reverse={reverse})"
        writer.define(text, tile.shape, tile.dtype, tile.bound)
    else:
        terms = _summable(writer, tile, tile.shape[axis])
        text = f"tl.cumsum({terms}, {axis}, reverse={reverse})"
        writer.define(text, tile.shape, terms.dtype, terms.bound * tile.shape[axis])


def dot_types(writer: Writer) -> tuple[str, str]:
    """Of the operands, and of the sum."""
    dtype = writer.pick([*["float16"] * 4, "bfloat16", "float32", "int8", "float64", *FP8_LIMITS])
    return dtype, {"int8": "int32", "float64": "float64"}.get(dtype, "float32")


def dot(writer: Writer, left: Tile | None = None) -> None:
    left = left or any_tile(writer, 2)
    *batch, m, k = left.shape
    fitting = [side for side in [1, *writer.sides] if math.prod(batch) * max(m, k) * side <= MOST_ELEMENTS]
    n = writer.pick(fitting[-3:] or [1])
    dtype, wide = dot_types(writer)
    # Hopper's fp8 sums are exact below 2^14.
    factor_bound = math.isqrt(2**13 // k) if dtype in FP8_LIMITS else 30
    a = within(writer, left, factor_bound, dtype)
    b = within(writer, shaped(writer, (*batch, k, n)), factor_bound, dtype)
    c = within(writer, shaped(writer, (*batch, m, n)), 2**12 if dtype in FP8_LIMITS else 2**20, wide)
    forms = [f"tl.dot({a}, {b}, {c}, out_dtype=tl.{wide})", f"{c} + tl.dot({a}, {b})", f"tl.dot({a}, {b})"]
    writer.define(writer.pick(forms), (*batch, m, n), wide, a.bound * b.bound * k + c.bound)


def chained_dots(writer: Writer) -> None:
    dot(writer)
    dot(writer, writer.tiles[-1])
