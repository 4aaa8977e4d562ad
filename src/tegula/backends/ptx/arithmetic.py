"""PTX's instructions on numbers and on bits. Each removes the modifiers that it obeys. Any others are refused."""

from collections.abc import Callable
from functools import partial, reduce

from tegula.backends.ptx.registers import Untranslatable, merge, unsigned
from tegula.ir.builder import Builder
from tegula.ir.nodes import Value
from tegula.ir.types import F32, F64, I1, I32, SCALARS, U8, U32, U64

_LEAST_NORMAL = 2.0**-126
_FUNCTIONS = {
    "ex2": "precise_exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh",
    "sqrt": "sqrt_rn", "rsqrt": "precise_rsqrt",
}  # fmt: skip
_RELATIONS = {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge"}
_RELATIONS |= {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def take(modifiers: set[str], *names: str) -> str | None:
    """Removes one of the named modifiers, and gives it."""
    found = next((name for name in names if name in modifiers), None)
    modifiers.discard(found or "")
    return found


def flushed(emit: Builder, x: Value) -> Value:
    """What `.ftz` does: a subnormal number becomes a zero of its sign."""
    if not x.element.is_float:
        return x
    least = 2.0**-14 if x.element.name == "f16" else _LEAST_NORMAL
    return emit.select(emit.compare("lt", emit.math("abs", x), least), emit.binary("mul", x, 0.0), x)


def finished(emit: Builder, modifiers: set[str], x: Value) -> Value:
    """Applies `.sat` and `.relu` to a float."""
    if x.element.is_float and take(modifiers, "sat"):
        x = emit.binary("min", emit.binary("max", x, 0.0), 1.0)
    if x.element.is_float and take(modifiers, "relu"):
        x = emit.binary("max", x, 0.0, propagate_nan=True)
    return x


def _basic(name: str, emit: Builder, modifiers: set[str], a: Value, b: Value) -> Value:
    if name == "div" and a.element.is_float:
        take(modifiers, "rn", "approx", "full")
        return emit.math("div_rn", a, b)
    is_rounded = a.element.is_float and take(modifiers, "rn")  # and so may not be fused
    if not is_rounded or a.element.bits < 32:
        return emit.binary(name, a, b)
    if name == "mul":
        return emit.math("mul_rn", a, b)
    return emit.math("add_rn", a, _neg(emit, set(), b) if name == "sub" else b)


def _mul(emit: Builder, modifiers: set[str], a: Value, b: Value) -> Value:
    part = a.element.is_integer and take(modifiers, "lo", "hi", "wide")
    if part not in ("hi", "wide"):
        return _basic("mul", emit, modifiers, a, b)
    if a.element.bits == 64:
        return emit.math("mulhi", a, b)
    wide = SCALARS[f"{a.element.name[0]}{2 * a.element.bits}"]
    product = emit.binary("mul", emit.cast(a, wide), emit.cast(b, wide))
    return product if part == "wide" else emit.cast(emit.binary("shr", product, a.element.bits), a.scalar)


def _fma(emit: Builder, modifiers: set[str], a: Value, b: Value, c: Value) -> Value:
    if a.element.is_integer:
        return emit.binary("add", _mul(emit, modifiers, a, b), c)
    take(modifiers, "rn")
    exact = a.scalar if a.element.bits >= 32 else F64
    return emit.cast(emit.math("fma", *(emit.cast(each, exact) for each in (a, b, c))), a.scalar)


def _sign_of(emit: Builder, x: Value) -> Value:
    return emit.binary("and", emit.bitcast(x, unsigned(x.element.bits)), 1 << x.element.bits - 1)


def _flipped(emit: Builder, x: Value, sign: Value | int) -> Value:
    return emit.bitcast(emit.binary("xor", emit.bitcast(x, unsigned(x.element.bits)), sign), x.element)


def _neg(emit: Builder, modifiers: set[str], x: Value) -> Value:
    return _flipped(emit, x, 1 << x.element.bits - 1) if x.element.is_float else emit.binary("sub", emit.like(0, x), x)


def _extreme(name: str, emit: Builder, modifiers: set[str], a: Value, b: Value) -> Value:
    keeps_nan = bool(take(modifiers, "NaN"))
    if not (take(modifiers, "xorsign") and take(modifiers, "abs")):
        return emit.binary(name, a, b, propagate_nan=keeps_nan)
    magnitude = emit.binary(name, emit.math("abs", a), emit.math("abs", b), propagate_nan=keeps_nan)
    return _flipped(emit, magnitude, emit.binary("xor", _sign_of(emit, a), _sign_of(emit, b)))


def _function(name: str, emit: Builder, modifiers: set[str], x: Value) -> Value:
    take(modifiers, "approx", "rn")
    wide = emit.cast(x, F64 if x.element == F64 else F32)
    result = emit.math("div_rn", emit.like(1, wide), wide) if name == "rcp" else emit.math(_FUNCTIONS[name], wide)
    return emit.cast(result, x.scalar)


def _setp(emit: Builder, modifiers: set[str], a: Value, b: Value) -> Value:
    relation = take(modifiers, *_RELATIONS, *(f"{each}u" for each in _RELATIONS), "nan", "num")
    if relation is None:
        raise Untranslatable("it names no comparison")
    is_unordered = emit.binary("or", emit.compare("ne", a, a), emit.compare("ne", b, b))
    is_ordered = emit.binary("xor", is_unordered, 1)
    if relation in ("nan", "num"):
        return is_unordered if relation == "nan" else is_ordered
    holds = emit.compare(_RELATIONS[relation[:2]], a, b)
    return emit.binary("or", holds, is_unordered) if relation.endswith("u") else emit.binary("and", holds, is_ordered)


def _not(emit: Builder, modifiers: set[str], x: Value) -> Value:
    return emit.binary("xor", x, -1)


def _shift(name: str, emit: Builder, modifiers: set[str], x: Value, count: Value) -> Value:
    return emit.binary(name, x, emit.cast(emit.binary("min", count, x.element.bits), x.scalar))


def _funnel_shift(emit: Builder, modifiers: set[str], low: Value, high: Value, count: Value) -> Value:
    is_clamped = take(modifiers, "clamp", "wrap") == "clamp"
    count = emit.binary("min", count, 32) if is_clamped else emit.binary("and", count, 31)
    if take(modifiers, "l", "r") == "l":
        count = emit.binary("sub", emit.like(32, count), count)
    return emit.cast(emit.binary("shr", merge(emit, [low, high], 64), emit.cast(count, U64)), U32)


def _lop3(emit: Builder, modifiers: set[str], a: Value, b: Value, c: Value, table: Value) -> Value:
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    if table.constant is None:
        raise Untranslatable("its table must be a literal")
    result = emit.like(0, a)
    for row in range(8):
        inputs = [x if row & weight else _not(emit, set(), x) for x, weight in ((a, 4), (b, 2), (c, 1))]
        if int(table.constant) >> row & 1:
            result = emit.binary("or", result, reduce(partial(emit.binary, "and"), inputs))
    return result


def _prmt(emit: Builder, modifiers: set[str], a: Value, b: Value, selector: Value) -> Value:
    """Each of the selector's four low digits picks one of eight bytes, or with its top bit that byte's sign."""
    source = merge(emit, [a, b], 64)
    picked = []
    for place in range(4):
        digit = emit.binary("shr", selector, 4 * place)
        start = emit.cast(emit.binary("shl", emit.binary("and", digit, 7), 3), U64)
        byte = emit.cast(emit.binary("shr", source, start), SCALARS["i8"])
        takes_sign = emit.cast(emit.binary("and", digit, 8), I1)
        picked.append(emit.cast(emit.select(takes_sign, emit.binary("shr", byte, 7), byte), U8))
    return merge(emit, picked, 32)


def _bfe(emit: Builder, modifiers: set[str], x: Value, start: Value, length: Value) -> Value:
    bits = x.element.bits
    start, length = (emit.binary("min", emit.binary("and", each, 0xFF), bits) for each in (start, length))
    spare = emit.cast(emit.binary("sub", emit.like(bits, length), length), x.scalar)
    field = emit.binary("shr", emit.binary("shl", emit.binary("shr", x, emit.cast(start, x.scalar)), spare), spare)
    return emit.select(emit.compare("eq", length, 0), emit.like(0, x), field)


def _count(name: str, emit: Builder, modifiers: set[str], x: Value) -> Value:
    return emit.cast(emit.math(name, x), I32)


# Each instruction's function, and the types of its sources. "t" stands for the instruction's own type.
INSTRUCTIONS: dict[str, tuple[Callable[..., Value], str]] = {
    **{name: (partial(_basic, name), "t t") for name in ("add", "sub", "div", "rem", "and", "or", "xor")},
    **{name: (partial(_extreme, name), "t t") for name in ("min", "max")},
    **{name: (partial(_function, name), "t") for name in (*_FUNCTIONS, "rcp")},
    **{name: (partial(_shift, name), "t u32") for name in ("shl", "shr")},
    **{name: (partial(_count, name), "t") for name in ("popc", "clz")},
    "mov": (lambda emit, modifiers, x: x, "t"),
    "abs": (lambda emit, modifiers, x: emit.math("abs", x), "t"),
    "brev": (lambda emit, modifiers, x: emit.math("brev", x), "t"),
    "copysign": (lambda emit, modifiers, sign, x: emit.math("copysign", x, sign), "t t"),
    "selp": (lambda emit, modifiers, a, b, condition: emit.select(condition, a, b), "t t pred"),
    "mul": (_mul, "t t"),
    "mad": (_fma, "t t t"),
    "fma": (_fma, "t t t"),
    "neg": (_neg, "t"),
    "not": (_not, "t"),
    "setp": (_setp, "t t"),
    "shf": (_funnel_shift, "t t u32"),
    "lop3": (_lop3, "t t t t"),
    "prmt": (_prmt, "t t t"),
    "bfe": (_bfe, "t u32 u32"),
}
