"""Stores and atomics. No two stores meet at an address, and atomics that do give one result in any order."""

import math

from tests.fuzz import indices, integers, loads
from tests.fuzz.writer import Tile, Writer, coordinate, round_up, row_major


def store(writer: Writer, tile: Tile) -> None:
    shape = tile.shape
    if len(shape) == 2 and writer.chance(0.25):
        return _by_descriptor(writer, tile)
    offsets = f"({row_major(shape[::-1])}).T" if len(shape) == 2 and writer.chance(0.2) else row_major(shape)
    mask = f", {loads.mask(writer, shape)}" if writer.chance(0.25) else ""
    writer.write(f"tl.store(out_{tile.dtype} + {writer.room(math.prod(shape))} + {offsets}, {tile}{mask})")


def _by_descriptor(writer: Writer, tile: Tile) -> None:
    rows, columns = tile.shape
    stride = writer.pick([columns, round_up(columns)])
    base = f"out_{tile.dtype} + {writer.room(rows * stride)}"
    target = f"tl.make_tensor_descriptor({base}, [min(n, {rows}), {columns}], [{stride}, 1], {list(tile.shape)})"
    row = loads.block_start(writer) if writer.chance(0.2) else writer.pick([0, 0, 1, -1])
    writer.write(f"{target}.store([{row}, {writer.pick([0, 0, 8])}], {tile})")


def wrapping_store(writer: Writer, tile: Tile) -> None:
    """The last axis starts anywhere, and an `&` or a mask keeps it in a row of 128."""
    shape = tile.shape
    last = len(shape) - 1
    index = integers.consecutive(writer, shape, last, integers.any_type(writer))
    if writer.chance(0.5):
        index = indices.recentred(writer, index)
        mask = indices.inside(writer, index)
    else:
        index = integers.apply(index, "&", integers.given(writer, 127, index.dtype))
        mask = indices.mask(writer, shape)
    rows = [f"{coordinate(shape, axis)} * {math.prod(shape[axis + 1 : last]) * 128}" for axis in range(last)]
    pointers = " + ".join([f"out_{tile.dtype}", writer.room(math.prod(shape[:last]) * 128), *rows, str(index)])
    writer.write(f"tl.store({pointers}, {tile}, {mask})")


def store_integer(writer: Writer) -> None:
    """A value that wrapped is itself the result."""
    shape = writer.shape(1)
    value = integers.varying(writer, shape, 0)
    writer.write(f"tl.store(out_{value.dtype} + {writer.room(shape[0])} + {coordinate(shape, 0)}, {value})")


def through_memory(writer: Writer) -> None:
    """What a program stores, other threads of it load."""
    tile = loads.within(writer, loads.any_tile(writer), 2**20, "int32")
    count = math.prod(tile.shape)
    offsets = row_major(tile.shape)
    base = f"scratch_int32 + {writer.room(count)}"
    moved = writer.pick([f"{count - 1} - ({offsets})", f"({offsets} + 1) % {count}", offsets])
    if writer.chance(0.5):
        writer.define(f"tl.load({base} + {moved})", tile.shape, "int32", tile.bound)
    writer.write(f"tl.store({base} + {offsets}, {tile})")
    writer.define(f"tl.load({base} + {moved})", tile.shape, "int32", tile.bound)


def _ordering(writer: Writer) -> str:
    sem = writer.pick(["relaxed", "relaxed", "relaxed", "acquire", "release", "acq_rel"])
    return f"sem='{sem}', scope='{writer.pick(['gpu', 'gpu', 'sys'])}'"


def atomic(writer: Writer) -> None:
    writer.pick([_accumulate, _accumulate_integers, _accumulate_halves, _exchange])(writer)


def _accumulate(writer: Writer) -> None:
    """Many elements of all programs meet at a few addresses."""
    dtype = writer.pick(["int32", "int64", "float32", "float64"])
    tile = loads.within(writer, loads.any_tile(writer), 3, dtype)
    kind = writer.pick(["add", "add", "max", "min"])
    pointers = f"out_{dtype} + {writer.shared_room(64)} + ({row_major(tile.shape)}) % {writer.pick([5, 64])}"
    writer.write(f"tl.atomic_{kind}({pointers}, {tile}, {loads.mask(writer, tile.shape)}, {_ordering(writer)})")


def _accumulate_integers(writer: Writer) -> None:
    """Both the values and the addresses wrap."""
    dtype = writer.pick(["int32", "int64", "uint32", "uint64"])
    shape = writer.shape(1)
    value = integers.cast(integers.varying(writer, shape, 0), dtype)
    index = indices.bounded(writer, integers.varying(writer, shape, 0))
    centre = writer.shared_room(2 * indices.REACH) + indices.REACH
    kind = writer.pick(["add", "add", "max", "min", "and", "or", "xor"])
    mask = indices.mask(writer, shape) if writer.chance(0.4) else None
    writer.write(f"tl.atomic_{kind}(out_{dtype} + {centre} + {index}, {value}, {mask}, {_ordering(writer)})")


def _accumulate_halves(writer: Writer) -> None:
    """An address gets at most 1 from each trip of each program, which keeps bfloat16 exact."""
    dtype = writer.pick(["float16", "bfloat16"])
    tile = loads.within(writer, loads.any_tile(writer), 1, dtype)
    start = writer.shared_room(math.prod(tile.shape) + 1) + writer.pick([0, 1])
    writer.write(f"tl.atomic_add(out_{dtype} + {start} + {row_major(tile.shape)}, {tile}, {_ordering(writer)})")


def _exchange(writer: Writer) -> None:
    """Each address has one owner, so the old values are known too."""
    dtype = writer.pick(["int32", "int64", "float32"])
    tile = loads.within(writer, loads.any_tile(writer), 30, dtype)
    pointers = writer.name("p")
    writer.write(f"{pointers} = out_{dtype} + {writer.room(math.prod(tile.shape))} + {row_major(tile.shape)}")
    for _ in range(2):
        kind = writer.pick(["add", "xchg", "max", "cas"])
        expected = f"tl.full({tile.shape}, 1, tl.{dtype}), " if kind == "cas" else ""
        text = f"tl.atomic_{kind}({pointers}, {expected}{tile}, {_ordering(writer)})"
        writer.define(text, tile.shape, dtype, 2**12)
