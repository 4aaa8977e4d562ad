"""Tiles in many layouts that hang over an edge, where a back end may leave out what no store shows."""

from tests.fuzz import loads
from tests.fuzz.case import INPUT_BOUND
from tests.fuzz.computations import dot_types
from tests.fuzz.writer import Shape, Tile, Writer, coordinate

_SIDES = [1, 4, 12, 16, 20, 32, 32, 32, 48, 64, 64, 96]
_PITCH = 256  # which no index reaches, even one with gaps

Masks = list[str]  # one for each axis


def kernel(writer: Writer) -> None:
    rows = writer.pick(_SIDES)
    shape = (rows, rows if writer.chance(0.3) else writer.pick(_SIDES[2:]))
    masks = [_bound(writer, shape, axis) for axis in range(2)]
    tile = writer.pick([_load, _load, _product])(writer, shape, masks)
    for _ in range(writer.pick([0, 1, 1, 2, 3])):
        tile = _further(writer, tile, masks)
    _store(writer, tile, masks)


def _bound(writer: Writer, shape: Shape, axis: int) -> str:
    """A mask that ends anywhere in the side, or just outside it."""
    size = writer.argument(writer.rng.randint(-1, shape[axis] + 2), writer.pick(["int32", "int32", "int64"]))
    index = coordinate(shape, axis)
    forms = [f"{index} < {size}"] * 4 + [f"pid * 3 + {index} < {size}", f"{index} < {size} + tl.load(in_int32 + pid)"]
    return f"({writer.pick(forms)})"


def _guard(writer: Writer, masks: Masks, chance: float) -> str:
    return " & ".join(mask for mask in masks if writer.chance(chance)) or "None"


def _index(writer: Writer, shape: Shape, axis: int, is_distinct: bool) -> str:
    index = coordinate(shape, axis)
    if writer.chance(0.6):
        return index
    bits = writer.pick([2, 3, 4, 4, 5])
    page = 1 << bits
    period = writer.pick([page, writer.argument(page, "int32")])
    one = "(tl.load(in_int64 + tl.arange(0, 1)) // 8 + 1)"
    forms = [f"{index} // {period} * {page + 3} + {index} % {period}"] * 2
    forms += [f"({index} >> {bits}) * {2 * page} + ({index} & {page - 1})", f"{index} * 2", f"{index} * {one}"]
    forms += [f"({index} + pid * 5) // {period} * {page + 3} + ({index} + pid * 5) % {period}"]
    if not is_distinct:
        forms += [f"({index} + pid) % (n + 1)", f"({index} - 9) % {period} + 32", f"{index} // {period}"]
        forms += [f"(tl.load(in_int32 + {index} // {period}) + {INPUT_BOUND}) * {page} // 2 + {index} % {period}"]
        forms += [f"tl.load(in_int32 + {index}) + {INPUT_BOUND}"]
    return f"({writer.pick(forms)})"


def _offsets(writer: Writer, shape: Shape, is_distinct: bool = False) -> str:
    outer, inner = (_index(writer, shape, axis, is_distinct) for axis in writer.pick([(0, 1), (0, 1), (1, 0)]))
    pitch = writer.pick([_PITCH, writer.argument(_PITCH, "int32")])
    return f"{outer} * {pitch} + {inner}"


def _masked_load(writer: Writer, pointers: str, masks: Masks) -> str:
    guard = _guard(writer, masks, 0.8)
    other = "" if guard == "None" else writer.pick(["", ", 0", ", 0", ", 1"])
    return f"tl.load({pointers}, {guard}{other})"


def _load(writer: Writer, shape: Shape, masks: Masks) -> Tile:
    dtype = writer.pick(writer.dtypes)
    text = _masked_load(writer, f"in_{dtype} + pid + {_offsets(writer, shape)}", masks)
    return writer.define(f"tl.broadcast_to({text}, {shape})", shape, dtype, INPUT_BOUND)


def _product(writer: Writer, shape: Shape, masks: Masks, addend: Tile | None = None) -> Tile:
    dtype, wide = dot_types(writer) if writer.chance(0.5) else ("float32", "float32")
    depth = writer.pick([8, 20, 32, 32, 64])
    length = writer.argument(writer.rng.randint(0, 2 * depth), "int32")
    start = loads.within(writer, addend, 99, wide) if addend else f"tl.zeros({shape}, tl.{wide})"
    total = writer.define(start, shape, wide, 99 + 2 * depth * INPUT_BOUND**2)
    done = writer.name("k")
    factors = []
    for own, axis in (((shape[0], depth), 1), ((depth, shape[1]), 0)):
        own_masks = [masks[1 - axis], f"({coordinate(own, axis)} < {length} - {done})"]
        factors.append(_masked_load(writer, f"in_{dtype} + pid + {done} + {_offsets(writer, own)}", own_masks))
    with writer.nested(f"for {done} in range(0, {length}, {depth}):"):
        writer.write(f"{total} = tl.dot({', '.join(factors)}, {total}, out_dtype=tl.{wide})")
    return total


def _further(writer: Writer, tile: Tile, masks: Masks) -> Tile:
    """Some of these show elements from beyond the edge, or steer an access by them."""
    shape = tile.shape
    own = loads.within(writer, tile, 2**12, "int32")
    match writer.pick(["sum", "sum", "view", "reduction", "address", "mask", "product", "store"]):
        case "sum":
            other = _load(writer, shape, masks)
            text = f"{own} + {other}.to(tl.int32)"
        case "view":
            text = f"{own} + {own}.T" if shape[0] == shape[1] else f"{own} + {own}[::-1, :]"
        case "reduction":
            text = f"{own} + tl.max({own}, {writer.pick([0, 1])}, keep_dims=True)"
        case "address":
            text = f"tl.load(in_int32 + {own.bound} + {own})"
        case "mask":
            text = _masked_load(writer, f"in_int32 + {_offsets(writer, shape)}", [*masks, f"({own} > 0)"])
        case "product":
            return _product(writer, shape, masks, tile)
        case _:
            _store(writer, tile, [_bound(writer, shape, axis) for axis in range(2)])
            return tile
    return writer.define(text, shape, "int32", 2 * max(own.bound, INPUT_BOUND))


def _store(writer: Writer, tile: Tile, masks: Masks) -> None:
    pointers = f"out_{tile.dtype} + {writer.room(_PITCH**2)} + {_offsets(writer, tile.shape, is_distinct=True)}"
    writer.write(f"tl.store({pointers}, {tile}, {_guard(writer, masks, 0.9)})")
