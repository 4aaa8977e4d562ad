"""Folds constants and identities, and gives shape changes one spelling. No float result changes, but a dot's sum.

The rules are local, and each sees operands that are simple already:

    x * 1                              x
    broadcast(a) + broadcast(b)        broadcast(a + b), for scalars a and b
    transpose(transpose(x))            x
"""

import operator
from collections.abc import Callable, Sequence

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.ir.ops import OPS, is_fp8, narrow_depth_within
from tegula.ir.recipes import truncated_quotient
from tegula.ir.types import F16, F32, F64, I1, Type
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import rewrite

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "offset": 0, "mul": 1, "div": 1}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")
_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_COMMUTATIVE, "sub", "eq", "ne", "lt", "le", "gt", "ge")},
    "min": min,
    "max": max,
    "div": truncated_quotient,
    "rem": lambda a, b: a - truncated_quotient(a, b) * b,
}


def simplify(kernel: Kernel) -> None:
    builder = Builder()
    known = {
        parameter: builder.like(facts.equals, parameter)
        for parameter, facts in zip(kernel.parameters, kernel.facts, strict=True)
        if facts.equals is not None
    }
    kernel.body.ops[:0] = builder.region.ops
    rewrite(kernel.body, _simpler, known)


def _simpler(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
    if op.name == "if" and (taken := op.operands[0].constant) is not None:
        arm = op.regions[0 if taken else 1]
        builder.region.ops += arm.ops
        return arm.results
    if op.name in REARRANGING:
        return _simpler_shape(builder, op)
    if op.name == "trips" and op.operands[0].constant is not None:
        return op.operands[0]
    if op.name == "arange" and op.result.shape == (1,):
        return builder.like(0, op.result)
    if not OPS[op.name].elementwise or op.name == "hint":
        return None
    if op.name in _COMMUTATIVE and op.operands[0].constant is not None:
        op.operands.reverse()
    return _folded(builder, op) or _identity(builder, op) or _on_scalars(builder, op)


def _simpler_shape(builder: Builder, op: Op) -> Value | None:
    source = op.operands[0]
    result = op.result
    if source.constant is not None:
        return builder.like(source.constant, result)
    if scalar := splat(builder, source):
        return builder.broadcast(scalar, result.shape)
    if inner := source.made_by(op.name):
        if op.name == "transpose":
            op.attributes["order"] = tuple(inner["order"][axis] for axis in op["order"])
        if op.name != "slice":
            source = op.operands[0] = inner.operands[0]
    order = op.attributes.get("order", ())
    unmoved = op.name != "slice" and list(order) == sorted(order)
    return source if unmoved and source.type == result.type else None


def splat(builder: Builder, value: Value) -> Value | None:
    """The scalar that fills a tile, if one is seen to."""
    if not value.shape:
        return value
    if value.constant is not None:
        return builder.constant(value.constant, value.scalar)
    spread = value.made_by("broadcast")
    return spread.operands[0] if spread and not spread.operands[0].shape else None


def _folded(builder: Builder, op: Op) -> Value | None:
    numbers = [value.constant for value in op.operands]
    source = op.operands[0].element
    result = op.result
    if None in numbers:
        return None
    first = numbers[0] or 0
    if op.name == "cast" and source.is_integer and (result.element.is_integer or abs(first) < 1 << 24):
        exact = result.element.is_integer or result.element in (F32, F64) or first in (0, 1)
        return builder.like(bool(first) if result.element == I1 else first, result) if exact else None
    if op.name == "cast" and source in (F32, F64) and result.element.is_float and repr(numbers[0]) in ("0.0", "1.0"):
        return builder.like(first, result)
    if op.name in ("shl", "shr") and 0 <= (count := int(numbers[1] or 0)) < source.bits:
        return builder.like(int(first) << count if op.name == "shl" else int(first) >> count, result)
    fold = _FOLDS.get(op.attributes.get("predicate", op.name))
    if fold and source.is_integer and (numbers[1] or op.name not in ("div", "rem")):
        return builder.like(fold(int(first), int(numbers[1] or 0)), result)
    return None


def _identity(builder: Builder, op: Op) -> Value | None:
    first = op.operands[0]
    last = op.operands[-1]
    if op.name == "select":
        if op.operands[1] is last or (last.element.is_integer and op.operands[1].constant == last.constant is not None):
            return last  # as for the unit stride that all of a tuple's descriptors share
        return None if first.constant is None else op.operands[1 if first.constant else 2]
    if op.name == "add" and first.element.is_integer and (whole := _undivided(first, last) or _undivided(last, first)):
        return whole
    if op.name in ("cast", "bitcast"):
        return first if first.type == op.result.type else None
    if not last.element.is_integer or (number := last.constant) is None:
        return None
    if _RIGHT_IDENTITY.get(op.name) == number or (op.name == "and" and number == last.scalar.wrap(-1)):
        return first
    return builder.like(0, first) if (op.name, number) in (("mul", 0), ("and", 0), ("rem", 1)) else None


def _undivided(multiple: Value, rest: Value) -> Value | None:
    """The x in `x // n * n + x % n`, which is how a program's number returns from two dimensions to one."""
    product = multiple.made_by("mul")
    remainder = rest.made_by("rem")
    if not (product and remainder):
        return None
    for quotient, factor in (product.operands, product.operands[::-1]):
        division = quotient.made_by("div")
        if division and division.operands == remainder.operands and factor is remainder.operands[1]:
            return remainder.operands[0]
    return None


def _on_scalars(builder: Builder, op: Op) -> Value | None:
    """Computes once what would be the same in every element."""
    if not op.result.shape:
        return None
    if not all(value.constant is not None or splat(builder, value) for value in op.operands):
        return None
    scalars = [splat(builder, value) or value for value in op.operands]
    once = builder.value(op.name, scalars, Type(op.result.element), **op.attributes)
    return builder.broadcast(once, op.result.shape)


def fuse_accumulation(kernel: Kernel) -> None:
    """Turns `total + dot(a, b)` into `dot(a, b, total)`, which lets tensor cores add in place.

    An fp8 product still starts from zero in the tensor cores, whose sums are too narrow to hold the total.
    """
    users = users_of(kernel.body)

    def fused(builder: Builder, op: Op) -> Value | None:
        if op.name != "add" or op.result.element == F16:
            return None
        for product, total in (op.operands[::-1], op.operands):
            dot = product.made_by("dot")
            if dot and dot.operands[2].constant == 0 and users.get(product) == [op] and dot in builder.region.ops:
                a, b, _ = dot.operands
                builder.location = dot.location
                narrow_depth = dot["narrow_depth"] or (narrow_depth_within(a.shape[-1]) if is_fp8(a) else None)
                return builder.dot(a, b, total, dot["precision"], narrow_depth)
        return None

    rewrite(kernel.body, fused)
