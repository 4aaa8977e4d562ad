"""Loops of the kind that gets a ring and TMA: loads that advance along K and feed a dot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tests.fuzz import indices, integers, loads
from tests.fuzz.case import CENTRE, INPUT_BOUND, MOST_TRIPS
from tests.fuzz.computations import dot_types
from tests.fuzz.writer import Shape, Tile, Writer, coordinate


@dataclass(frozen=True)
class _Operand:
    load: str
    advance: str = ""


@dataclass(frozen=True)
class _Loop:
    counter: str
    dtype: str
    by_descriptors: float  # the chance, for each operand
    wrapping: float


def product(writer: Writer, more: Callable[[], None] | None = None) -> Tile:
    """`more` may add statements to the loop."""
    dtype, wide = dot_types(writer)
    if writer.aligned:
        m = writer.pick([64, 64, 128])
        n = writer.pick([32, 64, 128])
        k = writer.pick([32, 64])
        if dtype == "float64":
            dtype = wide = "float32"
    else:
        m, n = writer.pick([writer.shape(2), (64, 64), (64, 32), (128, 32)])
        k = writer.pick([16, 32, 64, writer.sides[1]])
    loop = _loop(writer, dtype)
    total = writer.define(f"tl.zeros({(m, n)}, tl.{wide})", (m, n), wide, INPUT_BOUND**2 * k * MOST_TRIPS)
    a = _operand(writer, loop, m, k, k_axis=1)
    if writer.chance(0.15):  # a factor that the loop does not change
        a = _Operand(
            str(writer.define(f"tl.load({_base(writer, loop)} + {_square((m, k))})", (m, k), dtype, INPUT_BOUND))
        )
    b = _operand(writer, loop, n, k, k_axis=0)
    with _trips(writer, loop):
        if writer.chance(0.3):
            writer.write(f"{total} += tl.dot({a.load}, {b.load}, out_dtype=tl.{wide})")
        else:
            writer.write(f"{total} = tl.dot({a.load}, {b.load}, {total}, out_dtype=tl.{wide})")
        _advance(writer, a, b)
        if more and writer.chance(0.25):
            more()
    return total


def chained_product(writer: Writer) -> Tile:
    """One dot's result is the next one's operand, as in attention."""
    m = writer.pick([64, 128, 128, writer.sides[1]])
    n = writer.pick([32, 64])
    k = writer.pick([32, 64])
    depth = writer.pick([16, 32, 64])
    loop = _loop(writer, "float16")
    score_bound = 2 * INPUT_BOUND**2 * depth
    queries = loads.within(writer, loads.load(writer, (m, depth)), INPUT_BOUND, "float16")
    total = writer.define(f"tl.zeros({(m, n)}, tl.float32)", (m, n), "float32", 2**22)
    keys = _operand(writer, loop, depth, k, k_axis=1)
    values = _operand(writer, loop, n, k, k_axis=0)
    with _trips(writer, loop):
        tile = writer.define(keys.load, (depth, k), "float16", INPUT_BOUND)
        scores = writer.define(f"tl.dot({queries}, {tile})", (m, k), "float32", score_bound)
        if writer.chance(0.4):
            writer.write(f"{scores} = tl.where({loads.mask(writer, (m, k))}, {scores}, 0)")
        if writer.chance(0.4):
            writer.write(f"{scores} -= tl.max({scores}, 1)[:, None]")
        is_shared = depth == n and writer.chance(0.6)  # as in a backward pass
        factors = f"{scores}.to(tl.float16), {f'{tile}.T' if is_shared else values.load}"
        sign = f"tl.where(tl.load(in_int32 + {loop.counter} + {coordinate((m, n), writer.pick([0, 1]))}) > 0, 1, -1)"
        sums = [f"tl.dot({factors}, {total})", f"tl.dot({factors}, {total} * {sign})"]
        writer.write(f"{total} = {writer.pick([*sums, f'{total} + tl.dot({factors}) * {sign}'])}")
        _advance(writer, keys, values)
    return total


def _square(shape: Shape) -> str:
    return f"{coordinate(shape, 0)} * 256 + {coordinate(shape, 1)}"


def _loop(writer: Writer, dtype: str) -> _Loop:
    return _Loop(writer.name("k"), dtype, writer.pick([0, 0, 0.5, 1]), writer.pick([0, 0.15, 0.15, 0.4]))


@contextmanager
def _trips(writer: Writer, loop: _Loop) -> Iterator[None]:
    """Mostly a plain `for`. Otherwise a `while`, or a `for` that skips trips or breaks off."""
    counts = [*writer.counters, "steps", "5", "5", "2", "tl.load(in_int32 + pid) + 2"]
    kind = writer.pick(["for"] * 7 + ["while", "if", "break"])
    if kind == "while":
        writer.write(f"{loop.counter} = 0")
        with writer.nested(f"while {loop.counter} < {writer.pick(counts)}:", loop.counter):
            yield
            writer.write(f"{loop.counter} += 1")
        return
    counts.append(f"0, steps, {writer.argument(writer.pick([1, 2]), 'int32')}")
    drawn = f"tl.load(in_int32 + pid + {loop.counter})"
    with writer.nested(f"for {loop.counter} in range({writer.pick(counts)}):", loop.counter):
        if kind == "break":
            with writer.nested(f"if {drawn} > 1:"):
                writer.write("break")
        with writer.nested(f"if {drawn} > -2:") if kind == "if" else nullcontext():
            yield


def _advance(writer: Writer, *operands: _Operand) -> None:
    for operand in operands:
        if operand.advance:
            writer.write(operand.advance)


def _operand(writer: Writer, loop: _Loop, outer: int, k: int, k_axis: int) -> _Operand:
    turned = writer.chance(0.4)
    k_axis = 1 - k_axis if turned else k_axis
    shape = (outer, k) if k_axis else (k, outer)
    make = _by_descriptor if writer.chance(loop.by_descriptors) else _by_pointers
    operand = make(writer, loop, shape, k_axis)
    suffix = writer.pick(["", "", "", "", "", ".abs()"]) + (".T" if turned else "")
    return _Operand(operand.load + suffix, operand.advance)


def _length(writer: Writer, k: int) -> str:
    return writer.pick(["n * 3", f"steps * {k}", f"{4 * k - 16}"])


def _size(writer: Writer) -> str:
    """One that may be huge or negative, but that the host knows. It is for an axis whose coordinates are small."""
    if writer.chance(0.7):
        return "m + 32"
    dtype = writer.pick(["int32", "int32", "int64"])
    return str(writer.argument(integers.any_number(writer, dtype), dtype))


def _base(writer: Writer, loop: _Loop) -> str:
    base = f"in_{loop.dtype} + {CENTRE}"
    if not writer.chance(loop.wrapping):
        return base
    if writer.chance(0.4):
        expert = writer.pick(["", f" + {INPUT_BOUND}"])
        return f"{base} + (tl.load(in_{writer.pick(['int32', 'int64'])} + pid){expert}) * stride * 32"
    row = indices.bounded(writer, integers.scalar(writer, integers.any_type(writer)))
    return f"{base} + {indices.scaled(writer, row, writer.pick([16, 64, 'stride']))}"


def _by_descriptor(writer: Writer, loop: _Loop, shape: Shape, k_axis: int) -> _Operand:
    k = shape[k_axis]
    if writer.chance(loop.wrapping):
        sizes = ["m + 32"] * 2
        starts = [loads.block_start(writer)] * 2
    else:
        sizes = [_size(writer)] * 2
        starts = [writer.pick(["0", "pid * 16"])] * 2
    sizes[k_axis] = _length(writer, k)
    starts[k_axis] = f"{loop.counter} * {k}"
    if writer.chance(loop.wrapping / 2):
        starts[k_axis] += f" + {loads.block_start(writer)}"
    stride = writer.pick(["stride", "256", "400"])
    name = writer.name("d")
    layout = f"[{', '.join(sizes)}], [{stride}, 1], {shape}"
    writer.write(f"{name} = tl.make_tensor_descriptor({_base(writer, loop)}, {layout})")
    return _Operand(f"{name}.load([{', '.join(starts)}])")


def _by_pointers(writer: Writer, loop: _Loop, shape: Shape, k_axis: int) -> _Operand:
    k = shape[k_axis]
    stride = writer.pick(["stride", "256", "400"])
    places = [coordinate(shape, 0), coordinate(shape, 1)]
    masks = _inner_masks(writer, loop, places[k_axis], k)
    places[1 - k_axis], outer_masks = _outer_index(writer, loop, shape, 1 - k_axis)
    masks += outer_masks
    name = writer.name("p")
    writer.write(f"{name} = {_base(writer, loop)} + {places[0]} * {stride} + {places[1]}")
    guard = f", {' & '.join(masks)}{writer.pick(['', '', '', '', ', other=1'])}" if masks else ""
    jump = f"(tl.load(in_int32 + {loop.counter}) & 1) * " if writer.chance(0.15) else ""
    return _Operand(f"tl.load({name}{guard})", f"{name} += {jump}{k} * {1 if k_axis else stride}")


def _inner_masks(writer: Writer, loop: _Loop, inner: str, k: int) -> list[str]:
    done = f"{loop.counter} * {k}"
    if not writer.chance(loop.wrapping):
        return [f"({inner} < {_length(writer, k)} - {done})"] if writer.chance(0.7) else []
    dtype = writer.pick(["int32", "int32", "int64"])
    start = integers.named(writer, integers.scalar(writer, dtype, writer.pick([0, 0, 1])))
    if writer.chance(0.4):
        return [f"({inner} < {start} - {done})"]
    end = integers.given(writer, writer.pick([start.sample + 3 * k - 16, integers.any_number(writer, dtype)]), dtype)
    return [f"({start} + {done} + {inner} < {end})"]


def _outer_index(writer: Writer, loop: _Loop, shape: Shape, axis: int) -> tuple[str, list[str]]:
    """The rows of A or the columns of B, and their masks."""
    if not writer.chance(loop.wrapping):
        index = f"(pid * 16 + {coordinate(shape, axis)})"
        return writer.pick([(index, []), (index, [f"({index} < {_size(writer)})"]), (f"({index} % (m + 32))", [])])
    index = integers.consecutive(writer, shape, axis, writer.pick(["int32", "int32", "int64"]))
    match writer.pick(["masked", "masked", "remainder", "only compared", "loaded"]):
        case "masked":
            index = indices.recentred(writer, index)
            return str(index), [indices.inside(writer, index)]
        case "remainder":
            return str(integers.apply(index, "%", integers.given(writer, writer.pick([48, 96]), index.dtype))), []
        case "only compared":
            return coordinate(shape, axis), [indices.comparison(writer, index)]
    return f"(tl.load(in_int32 + pid + {coordinate(shape, axis)}) * 16)", []
