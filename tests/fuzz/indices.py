"""Masks and offsets made of integers that wrap. Each offset comes back into its array by `%`, `&`, a cast or a mask."""

from collections.abc import Sequence

from tests.fuzz.case import bits_of, limits_of
from tests.fuzz.integers import any_number, any_type, apply, cast, given, literal, loaded_scalar, named, scalar, varying
from tests.fuzz.writer import Integer, Shape, Writer

REACH = 256  # no bounded index is further from zero
_OTHERS = ("near", "near", "zero", "zero", "any", "scalar")  # what a value is compared with


def comparison(writer: Writer, value: Integer, others: Sequence[str] = _OTHERS) -> str:
    match writer.pick(others):
        case "near":
            other = given(writer, value.sample + writer.pick([0, 1, 5, 16, 32, -3, -16]), value.dtype)
        case "zero":
            other = literal(0, value.dtype)
        case "any":
            other = given(writer, any_number(writer, value.dtype), value.dtype)
        case _:
            other = scalar(writer, value.dtype)
    sides = writer.pick([(value, other), (value, other), (other, value)])
    return f"({sides[0]} {writer.pick(['<', '<', '<', '>=', '>=', '>', '<=', '==', '!='])} {sides[1]})"


def condition(writer: Writer) -> str:
    if writer.chance(0.25):  # nothing wraps here, unless the compiler subtracts the two
        return comparison(writer, loaded_scalar(writer, writer.pick(["int64", "int64", "int32"])), ["any", "scalar"])
    return comparison(writer, scalar(writer, any_type(writer)))


def mask(writer: Writer, shape: Shape) -> str:
    terms = []
    for _ in range(writer.pick([1, 1, 1, 2])):
        if shape and writer.chance(0.7):
            terms.append(comparison(writer, varying(writer, shape, writer.rng.randrange(len(shape)))))
        else:
            terms.append(condition(writer))
    return writer.pick([" & ", " & ", " | ", " & ~"]).join(terms)


def bounded(writer: Writer, value: Integer) -> Integer:
    dtype = value.dtype
    size = writer.pick([16, 32, 32, 64, 48] if writer.aligned else [16, 32, 64, 10, 48, 127])
    if limits_of(dtype)[0] < 0 and writer.chance(0.2):
        size = -size
    match writer.pick(["%", "%", "%", "%", "floored", "undivided", "&", "narrowed", "clamped", "high bits"]):
        case "%":
            return apply(value, "%", given(writer, size, dtype))
        case "floored":
            modulus = given(writer, size, dtype)
            return apply(apply(apply(value, "%", modulus), "+", modulus), "%", modulus)
        case "undivided":
            value = named(writer, value)
            modulus = given(writer, size, dtype)
            return apply(value, "-", apply(apply(value, "//", modulus), "*", modulus))
        case "&":
            return apply(value, "&", given(writer, writer.pick([15, 31, 63, 127, 112]), dtype))
        case "narrowed":
            return cast(value, writer.pick(["int8", "uint8"]))
        case "clamped":
            text = f"tl.minimum(tl.maximum({value}, 0), 100).to(tl.{dtype})"
            return Integer(text, dtype, min(max(value.sample, 0), 100))
    return apply(value, ">>", literal(bits_of(dtype) - 7, dtype))


def recentred(writer: Writer, value: Integer) -> Integer:
    """The value less a number that puts its sample near zero. It needs a mask."""
    if bits_of(value.dtype) < 64 and writer.chance(0.4):
        value = cast(value, writer.pick(["int32", "int64"]))
    wanted = writer.pick([0, 0, 16, -16, -3, 5])
    return named(writer, apply(value, "+", given(writer, wanted - value.sample, value.dtype)))


def inside(writer: Writer, value: Integer) -> str:
    """True where the value is from 0 up to a size within reach."""
    size = given(writer, writer.pick([16, 48, 64, 100, 112]), value.dtype)
    return f"({value} >= 0) & ({value} < {size})"


def scaled(writer: Writer, index: Integer, factor: object) -> str:
    """A bounded index times a small factor, in a type that holds the product."""
    if bits_of(index.dtype) < 32 or limits_of(index.dtype)[0] == 0:
        index = cast(index, writer.pick(["int32", "int64"]))
    return f"{index} * {factor}"


def offsets(writer: Writer, shape: Shape, plain: list[str]) -> tuple[str, list[str]]:
    """Offsets from an input's centre, and the masks that they need. `plain` has a coordinate for each axis."""
    terms = []
    masks = []
    hard_axis = writer.pick([*range(-1, len(shape)), len(shape) - 1])
    if hard_axis < 0 or writer.chance(0.15):
        row = bounded(writer, scalar(writer, any_type(writer)))
        terms.append(scaled(writer, row, writer.pick([1, 16, 64, "stride"])))
    for axis in range(len(shape)):
        factor = 1 if axis == len(shape) - 1 else writer.pick(["stride", 128])
        if axis != hard_axis:
            terms.append(f"{plain[axis]} * {factor}")
            continue
        index = varying(writer, shape, axis)
        if writer.chance(0.3):
            index = recentred(writer, index)
            masks.append(inside(writer, index))
        else:
            index = bounded(writer, index)
        terms.append(str(index) if factor == 1 else scaled(writer, index, factor))
    return " + ".join(terms), masks
