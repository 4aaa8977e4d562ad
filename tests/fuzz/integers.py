"""Integer expressions that wrap, narrow, widen and divide by negative numbers. None divides by zero.

Most are a scalar plus a coordinate, since that is the form about which the compiler believes the most.
"""

import operator

from tests.fuzz.case import EXTREMES_SIZE, INTEGERS, bits_of, extremes, limits_of, wrap
from tests.fuzz.writer import Integer, Shape, Writer, coordinate

_MULTIPLIERS = [1103515245, 1103515248, 2654435761, 0x9E3779B97F4A7C15, 0x9E3779B97F4A7C10, 65536, 2**30]


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": _quotient,
    "%": lambda a, b: a - _quotient(a, b) * b,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}


def apply(left: Integer, symbol: str, right: Integer) -> Integer:
    sample = wrap(_OPERATORS[symbol](left.sample, right.sample), left.dtype)
    return Integer(f"({left} {symbol} {right})", left.dtype, sample)


def cast(value: Integer, dtype: str) -> Integer:
    return value if value.dtype == dtype else Integer(f"{value}.to(tl.{dtype})", dtype, wrap(value.sample, dtype))


def literal(number: int, dtype: str) -> Integer:
    """It has its type only as the right operand of a value of that type."""
    return Integer(str(wrap(number, dtype)), dtype, wrap(number, dtype))


def given(writer: Writer, number: int, dtype: str) -> Integer:
    """A right operand that the compiler may or may not know."""
    return literal(number, dtype) if writer.chance(0.4) else writer.argument(wrap(number, dtype), dtype)


def named(writer: Writer, value: Integer) -> Integer:
    name = writer.name("h")
    writer.write(f"{name} = {value}")
    return Integer(name, value.dtype, value.sample)


def any_type(writer: Writer) -> str:
    return writer.pick([*["int32"] * 12, *["int64"] * 5, *INTEGERS])


def any_number(writer: Writer, dtype: str) -> int:
    bits = bits_of(dtype)
    nearby = writer.pick([0, 1, -1, -16, 16, -32, -48, writer.rng.randint(-70, 70)])
    edge = writer.pick([0, 0, 2**7, 2**15, 2**24, 2**31, 2**32, 2 ** (bits - 2), *[2 ** (bits - 1)] * 5])
    number = writer.pick([edge + nearby, edge + nearby, writer.pick(_MULTIPLIERS), writer.rng.getrandbits(bits)])
    if writer.aligned and writer.chance(0.7):
        number &= -16
    return wrap(number, dtype)


def divisor(writer: Writer, dtype: str) -> Integer:
    if writer.chance(0.1):
        return apply(loaded_scalar(writer, dtype), "|", literal(1, dtype))
    number = writer.pick([-1, -1, -2, -3, -16, -32, 1, 2, 7, 16, 32, any_number(writer, dtype) or 1])
    return given(writer, number, dtype)


def loaded_scalar(writer: Writer, dtype: str) -> Integer:
    index = writer.rng.randrange(EXTREMES_SIZE - writer.programs)
    sample = extremes(dtype)[index + writer.programs - 1]
    return Integer(f"tl.load(extreme_{dtype} + {index} + pid)", dtype, int(sample))


def _leaf(writer: Writer, dtype: str) -> Integer:
    match writer.pick(["in scope", "in scope", "in scope", "argument", "argument", "loaded", "loaded", "grid"]):
        case "in scope":
            return cast(writer.pick(writer.integers[-3:]), dtype)
        case "argument":
            return _assumed(writer, writer.argument(any_number(writer, dtype), dtype))
        case "loaded":
            return loaded_scalar(writer, dtype)
    return cast(Integer("tl.num_programs(0)", "int32", writer.programs), dtype)


def _assumed(writer: Writer, argument: Integer) -> Integer:
    """Sometimes tells the compiler something true about it."""
    if writer.chance(0.2):
        low, high = limits_of(argument.dtype)
        bound = writer.pick([0, argument.sample, argument.sample - 1, argument.sample + 1])
        bound = min(max(bound, low), high)
        predicate = ">" if argument.sample > bound else "<" if argument.sample < bound else writer.pick([">=", "<="])
        writer.write(f"tl.assume({argument} {predicate} {bound})")
    return argument


def _negative_in_disguise(writer: Writer, dtype: str) -> Integer:
    """It is made of sizes and positions, which makes it look positive."""
    count = cast(writer.pick([writer.integers[0], *writer.integers[-2:]]), dtype)
    most = limits_of(dtype)[1]
    large = wrap(writer.pick(_MULTIPLIERS), dtype) & most & writer.pick([-1, -16, -16])
    match writer.pick(["product", "product", "hash", "quotient", "quotient", "sum", "narrowed"]):
        case "product":
            return apply(count, "*", given(writer, large, dtype))
        case "hash":
            seeded = apply(count, "+", given(writer, 42, dtype))
            return apply(apply(seeded, "*", given(writer, large, dtype)), "+", literal(12345, dtype))
        case "quotient":
            return apply(count, "//", writer.argument(wrap(writer.pick([-1, -1, -2]), dtype), dtype))
        case "sum":
            return apply(apply(count, "*", literal(16, dtype)), "+", given(writer, most - 15, dtype))
    return cast(apply(cast(count, "int64"), "*", writer.argument(large & limits_of("int32")[1], "int32")), dtype)


def scalar(writer: Writer, dtype: str, steps: int | None = None) -> Integer:
    if steps is None and writer.chance(0.35):
        return _negative_in_disguise(writer, dtype)
    steps = writer.pick([0, 1, 1, 1, 2, 2, 3]) if steps is None else steps
    if not steps:
        return _leaf(writer, dtype)
    if writer.chance(0.15):
        return cast(scalar(writer, any_type(writer), steps - 1), dtype)
    return changed(writer, scalar(writer, dtype, steps - 1))


def changed(writer: Writer, value: Integer) -> Integer:
    """One more operation, with a scalar."""
    dtype = value.dtype
    symbol = writer.pick([*"++++---****&|^", "//", "//", "//", "%", "%", "<<", ">>", "unary", "choice"])
    if symbol in ("//", "%"):
        return apply(value, symbol, divisor(writer, dtype))
    if symbol in ("<<", ">>"):
        count = writer.pick([1, 4, bits_of(dtype) - 2, writer.rng.randrange(bits_of(dtype))])
        return apply(value, symbol, given(writer, count, dtype))
    if symbol == "unary":
        text, sample = writer.pick([("-", -value.sample), ("~", ~value.sample), ("tl.abs", abs(value.sample))])
        return Integer(f"({text}({value}))", dtype, wrap(sample, dtype))
    if symbol == "choice":
        return _choice(writer, value, _leaf(writer, dtype))
    other = _leaf(writer, dtype) if writer.chance(0.3) else given(writer, any_number(writer, dtype), dtype)
    return apply(value, symbol, other)


def _choice(writer: Writer, a: Integer, b: Integer) -> Integer:
    forms = [
        (f"tl.minimum({a}, {b})", min(a.sample, b.sample)),
        (f"tl.maximum({a}, {b})", max(a.sample, b.sample)),
        (f"tl.where(pid == {writer.programs - 1}, {a}, {b})", a.sample),
    ]
    text, sample = writer.pick(forms)
    return Integer(text, a.dtype, sample)


def consecutive(writer: Writer, shape: Shape, axis: int, dtype: str) -> Integer:
    """A scalar plus the coordinate, so no two elements along the axis are equal."""
    start = scalar(writer, dtype)
    if writer.chance(0.6 if writer.aligned else 0.3):
        start = apply(start, "*", literal(writer.pick([16, 16, 64, shape[axis]]), dtype))
    return apply(start, "+", cast(Integer(coordinate(shape, axis), "int32", 0), dtype))


def varying(writer: Writer, shape: Shape, axis: int) -> Integer:
    """An integer that changes along one axis."""
    dtype = any_type(writer)
    position = Integer(coordinate(shape, axis), "int32", 0)
    match writer.pick([*["consecutive"] * 6, "scaled", "scaled", "reversed", "narrowed", "loaded"]):
        case "consecutive":
            value = consecutive(writer, shape, axis, dtype)
        case "scaled":
            position = apply(Integer(f"pid * {shape[axis]}", "int32", 0), "+", position)
            value = apply(cast(position, dtype), "*", given(writer, any_number(writer, dtype), dtype))
            value = apply(value, "+", scalar(writer, dtype, 0))
        case "narrowed":
            start = apply(cast(writer.integers[0], "int64"), "*", cast(scalar(writer, "int32", 0), "int64"))
            value = cast(apply(start, "+", cast(position, "int64")), "int32")
        case "reversed":
            value = apply(scalar(writer, dtype), "-", cast(position, dtype))
        case _:
            index = writer.rng.randrange(EXTREMES_SIZE - shape[axis])
            value = Integer(f"tl.load(extreme_{dtype} + {index} + {position})", dtype, int(extremes(dtype)[index]))
    for _ in range(writer.pick([0, 0, 0, 1, 1, 2])):
        value = cast(value, any_type(writer)) if writer.chance(0.5) else changed(writer, value)
    return value
