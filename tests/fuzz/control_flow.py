"""Blocks of statements, and the loops and branches that hold them."""

from functools import partial

from tests.fuzz import computations, indices, integers, loads, products, stores
from tests.fuzz.case import MOST_TRIPS, limits_of
from tests.fuzz.writer import Integer, Tile, Writer

_SIMPLE = [
    loads.load,
    *[computations.elementwise, computations.rearrange] * 3,
    *[computations.reduce, stores.atomic] * 2,
    computations.scan,
    computations.dot,
    computations.chained_dots,
    stores.through_memory,
]


def block(writer: Writer, count: int) -> None:
    """Statements, and then stores of some of what they made."""
    known = len(writer.tiles)
    compound = [loop, loop, branch, _stored_product] if writer.depth < 3 else []
    for _ in range(count):
        writer.pick(_SIMPLE + compound)(writer)
    made = writer.tiles[known:]
    for tile in made:
        is_last = writer.depth == 1 and tile is made[-1]
        if is_last or writer.chance(0.2):
            stores.store(writer, tile)


def _stored_product(writer: Writer) -> None:
    stores.store(writer, products.product(writer, partial(block, writer, 1)))


def _condition(writer: Writer) -> str:
    counter = writer.pick(writer.counters)
    match writer.pick(["counter", "counter", "tile", "wrapping"]):
        case "counter":
            return writer.pick([f"{counter} % 2 == 0", f"{counter} > 1", f"n > m + {counter}"])
        case "tile":
            return f"{loads.partner(writer, ())} > 0.0"
    return indices.condition(writer)


def _variables(writer: Writer) -> list[Tile]:
    """Fresh copies of some tiles, for a loop or a branch to change."""
    chosen = [loads.any_tile(writer, 0) for _ in range(writer.pick([1, 1, 2]))]
    bounds = [max(tile.bound, min(60, loads.limit_of(tile.dtype))) for tile in chosen]
    return [writer.define(tile, tile.shape, tile.dtype, bound) for tile, bound in zip(chosen, bounds, strict=True)]


def _update(writer: Writer, variables: list[Tile]) -> None:
    texts = []
    for tile in variables:
        if writer.chance(0.6):
            change = loads.within(writer, loads.partner(writer, tile.shape), 30, "int32")
            new = Tile(f"({loads.within(writer, tile, 2**20, 'int32')} + {change})", tile.shape, "int32", 2**21)
        else:
            new = writer.pick([each for each in writer.tiles if (each.shape, each.dtype) == (tile.shape, tile.dtype)])
        texts.append(str(loads.within(writer, new, tile.bound, tile.dtype)))
    writer.write(f"{', '.join(map(str, variables))} = {', '.join(texts)}")


def loop(writer: Writer) -> None:
    variables = _variables(writer)
    i = writer.name("i")
    counter = writer.pick(writer.counters)
    by_while = writer.chance(0.25)
    if by_while:
        writer.write(f"{i} = 0")
        header = f"while {i} < {counter}:"
    else:
        ranges = [f"range({counter})", "range(3)", f"range({counter}, {MOST_TRIPS}, 2)", f"range({counter}, 0, -1)"]
        ranges += [f"range({counter}, 2, {writer.argument(writer.pick([-2, -1, 1]), 'int32')})"]
        ranges += [f"tl.range({counter}, num_stages={writer.rng.randint(1, 4)})"] * 2
        header = f"for {i} in {writer.pick(ranges)}:"
    with writer.nested(header, i):
        if by_while:
            writer.write(f"{i} += 1")
        block(writer, writer.pick([1, 1, 2]))
        if writer.chance(0.25):
            with writer.nested(f"if {_condition(writer)}:"):
                _update(writer, variables)
                writer.write(writer.pick(["break", "continue"]))
        _update(writer, variables)
    stores.store(writer, variables[0])


def branch(writer: Writer) -> None:
    variables = _variables(writer)
    for header in [f"if {_condition(writer)}:", "else:"][: writer.rng.randint(1, 2)]:
        with writer.nested(header):
            block(writer, writer.rng.randint(0, 1))
            _update(writer, variables)
    stores.store(writer, variables[0])


def _extreme_range(writer: Writer) -> tuple[str, Integer]:
    """A range of a few trips that starts or ends anywhere in its type, and its first value."""
    dtype = writer.pick(["int32", "int32", "int32", "int64", "uint32", "uint64"])
    low, high = limits_of(dtype)
    size = writer.pick([1, 3, 16, 64, (high - low) // 5, (high - low) // 2])
    step = writer.pick([size, -size])
    distance = step * writer.rng.randint(-1, MOST_TRIPS - 1) + writer.pick([0, 1, -1])
    anchor = writer.pick([low, high, integers.any_number(writer, dtype)])
    ends = writer.pick([(anchor, anchor + distance), (anchor - distance, anchor)])
    start, stop = (writer.argument(min(max(end, low), high), dtype) for end in ends)
    stride = integers.given(writer, step, dtype if step > 0 else dtype.removeprefix("u"))
    return f"range({start}, {stop}, {stride})", start


def _loaded_range(writer: Writer) -> tuple[str, Integer]:
    start, stop, step = (f"tl.load(in_int32 + {writer.rng.randrange(64)} + pid)" for _ in range(3))
    return f"range({start}, {stop}, {writer.pick(['1', '-1', step])})", Integer(start, "int32", 0)


def wrapping_loop(writer: Writer) -> None:
    """Sums loads whose offsets and masks depend on the counter, and on an integer that the loop carries."""
    shape = writer.shape(writer.pick([1, 1, 2]))
    total = writer.define(f"tl.zeros({shape}, tl.float32)", shape, "float32", 2**10)
    carried = integers.named(writer, integers.scalar(writer, writer.pick(["int32", "int32", "int64", "uint32"]), 0))
    span, first = writer.pick([_extreme_range, _extreme_range, _loaded_range])(writer)
    i = writer.name("i")
    with writer.nested(f"for {i} in {span}:"):
        counter = Integer(i, first.dtype, first.sample)
        writer.integers += [counter, counter, carried]
        if writer.chance(0.15):
            with writer.nested(f"if {indices.condition(writer)}:"):
                writer.write(writer.pick(["break", "continue"]))
        writer.write(f"{total} += {loads.load(writer, shape, wrapping=True)}.to(tl.float32) + 5")
        step = integers.given(writer, integers.any_number(writer, carried.dtype), carried.dtype)
        writer.write(f"{carried} {writer.pick('++-*')}= {step}")
    writer.integers.append(carried)
    stores.store(writer, total)


def wrapping_branch(writer: Writer) -> None:
    """The condition bounds an integer that the arm uses."""
    value = integers.named(writer, integers.scalar(writer, integers.any_type(writer)))
    for header in [f"if {indices.comparison(writer, value)}:", "else:"][: writer.rng.randint(1, 2)]:
        with writer.nested(header):
            writer.integers += [value] * 3
            stores.store(writer, loads.load(writer, writer.shape(1), wrapping=True))
