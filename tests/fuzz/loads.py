"""Where a statement's operands come from: tiles in scope, or new loads with their offsets and masks."""

from dataclasses import replace

from tests.fuzz import indices, integers
from tests.fuzz.case import CENTRE, FP8_LIMITS, INPUT_BOUND, LIMITS, MOST_TRIPS
from tests.fuzz.writer import Shape, Tile, Writer, along, coordinate


def limit_of(dtype: str) -> int:
    return LIMITS.get(dtype) or FP8_LIMITS[dtype]


def any_tile(writer: Writer, least_rank: int = 1) -> Tile:
    fitting = [tile for tile in writer.tiles if len(tile.shape) >= least_rank][-6:]
    if fitting:
        return writer.pick(fitting)
    return load(writer, writer.shape(writer.pick([max(least_rank, 1), 2])))


def within(writer: Writer, tile: Tile, bound: int, dtype: str | None = None) -> Tile:
    """An expression for the tile in another type, folded into the bound if it could exceed that."""
    dtype = dtype or tile.dtype
    bound = min(bound, limit_of(dtype))
    if tile.bound <= bound:
        return tile if dtype == tile.dtype else replace(tile, text=f"{tile}.to(tl.{dtype})", dtype=dtype)
    wide = "int64" if tile.bound > LIMITS["int32"] else "int32"
    bound = min(bound, writer.pick([4, 6, 30]))
    return Tile(f"({tile}.to(tl.{wide}) % {bound + 1}).to(tl.{dtype})", tile.shape, dtype, bound)


def shaped(writer: Writer, shape: Shape) -> Tile:
    fitting = [tile for tile in writer.tiles if tile.shape == shape]
    return writer.pick(fitting) if fitting and writer.chance(0.8) else load(writer, shape)


def partner(writer: Writer, shape: Shape) -> Tile:
    """Something that broadcasts to the shape."""
    if not shape or writer.chance(0.15):
        return shaped(writer, ()) if writer.chance(0.5) else Tile(writer.pick(writer.counters), (), "int32", MOST_TRIPS)
    axis = writer.rng.randrange(len(shape))
    if writer.chance(0.15):
        return Tile(coordinate(shape, axis), shape, "int32", shape[axis])
    if writer.chance(0.3):
        row = shaped(writer, (shape[axis],))
        return replace(row, text=f"{row}{along(shape, axis)}")
    return shaped(writer, shape)


def mask(writer: Writer, shape: Shape) -> str:
    if writer.chance(0.2):
        return indices.mask(writer, shape)
    terms = []
    for axis in range(len(shape)):
        i = coordinate(shape, axis)
        counter = writer.pick(writer.counters)
        forms = [f"{i} < n", f"{i} < m", f"{i} + {counter} * 8 < n", f"{i} < m - {counter} * 16", f"{i} >= {counter}"]
        forms += [f"{i} % 3 != 1", f"n > {i} * 2", f"{i} <= {coordinate(shape, 0)}"]
        if writer.chance(0.7):
            terms.append(writer.pick(forms))
    if not terms or writer.chance(0.15):
        terms.append(f"{partner(writer, shape)} < 2.0")
    return writer.pick([" & ", " & ", " & ", " | "]).join(f"({term})" for term in terms)


def _offsets(writer: Writer, shape: Shape) -> str:
    """They stay inside an input array, whatever the mask."""
    terms = [writer.pick(["0", "0", "16", "3", "pid * 64", f"{writer.pick(writer.counters)} * stride"])]
    for axis, side in enumerate(shape):
        i = coordinate(shape, axis)
        if writer.chance(0.3):
            forms = [f"({side - 1} - {i})", f"({i} + pid) % (n + 1)", f"{i} // 2", f"{i}.to(tl.int64)", f"({i} ^ 1)"]
            forms += [f"(tl.load(in_int32 + {i}) + {INPUT_BOUND})", f"tl.minimum({i}, m)"]
            i = writer.pick(forms)
        if axis == len(shape) - 1:
            step = writer.pick([*"1111112", "stride"])
        else:
            step = writer.pick(["stride", "stride", "128", "1", "0", "33"])
        terms.append(f"{i} * {step}")
    return " + ".join(terms)


def block_start(writer: Writer) -> str:
    """Any start is valid, since what lies outside a descriptor's array is padding."""
    start = integers.scalar(writer, "int32")
    if writer.chance(0.7):
        start = integers.cast(indices.recentred(writer, start), "int32")
    return str(start)


def _by_descriptor(writer: Writer, shape: Shape, dtype: str, wrapping: bool) -> str:
    sizes = [writer.pick(["n", "m", str(side), str(side + 9)]) for side in shape]
    strides = [writer.pick(["stride", "144", "160"]) for _ in shape[1:]] + ["1"]
    starts = [writer.pick(["0", "0", "16", "-2", f"{writer.pick(writer.counters)} * 8"]) for _ in shape]
    if wrapping:
        starts[writer.rng.randrange(len(shape))] = block_start(writer)
    descriptor = f"tl.make_tensor_descriptor(in_{dtype}, [{', '.join(sizes)}], [{', '.join(strides)}], {list(shape)})"
    return f"{descriptor}.load([{', '.join(starts)}])"


def _by_wrapping_pointers(writer: Writer, shape: Shape, dtype: str) -> str:
    plain = [coordinate(shape, axis) for axis in range(len(shape))]
    if shape and writer.chance(0.4):
        offsets = " + ".join(f"{i} * stride" for i in plain[:-1]) + f" + {plain[-1]}"
        masks = [f"({indices.mask(writer, shape)})"]
    else:
        offsets, masks = indices.offsets(writer, shape, plain)
    other = writer.pick(["", "", ", other=-3"]) if masks else ""
    guard = f", {' & '.join(masks)}" if masks else ""
    return f"tl.load(in_{dtype} + {CENTRE} + {offsets.removeprefix(' + ')}{guard}{other})"


def load(writer: Writer, shape: Shape | None = None, wrapping: bool = False) -> Tile:
    shape = writer.shape() if shape is None else shape
    dtype = writer.pick(writer.dtypes)
    wrapping = wrapping or writer.chance(0.1)
    if shape and writer.chance(0.1 if wrapping else 0.25):
        text = _by_descriptor(writer, shape, dtype, wrapping)
    elif wrapping:
        text = _by_wrapping_pointers(writer, shape, dtype)
    elif writer.chance(0.5):
        other = writer.pick(["", ", other=0", ", other=-3"])
        text = f"tl.load(in_{dtype} + {_offsets(writer, shape)}, {mask(writer, shape)}{other})"
    else:
        text = f"tl.load(in_{dtype} + {_offsets(writer, shape)})"
    return writer.define(text, shape, dtype, INPUT_BOUND)
