"""Atomic accesses. Each gives the values that memory held before."""

from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import I1, Pointer, Scalar
from tegula.language.context import builder, choice, compilation, mistake
from tegula.language.dtypes import dtype
from tegula.language.library.exchanges import update_narrow
from tegula.language.math import where
from tegula.language.promotion import integer_type
from tegula.language.tensors import Structure, cast, common_shape, convert, is_pointer, spread, tensor


def pointee_of(pointer: Any) -> Scalar:
    if not is_pointer(pointer):
        advice = "Use its methods." if isinstance(pointer, Structure) else "Pass an array for this argument."
        raise mistake(f"a pointer is needed here, not {pointer!r}", advice)
    return pointer.handle.scalar


def _ordering(sem: str | None, scope: str | None) -> dict[str, str]:
    order = choice("sem", sem, ("acq_rel", "relaxed", "acquire", "release"))
    return {"order": order, "scope": choice("scope", scope, ("gpu", "cta", "sys"))}


def _float_extremum(kind: str, pointer: Value, mask: tensor, value: Value, ordering: dict[str, str]) -> tensor:
    """Floats without a sign bit order as signed integers do, and those with one as unsigned integers in reverse."""
    emit = builder()
    signed, unsigned = (integer_type(value.element.bits, each) for each in (True, False))
    negative = tensor(emit.bitcast(value, signed)) < 0
    opposite = "min" if kind == "max" else "max"
    old = []
    for element, name, lanes in ((signed, kind, ~negative), (unsigned, opposite, negative)):
        bits = emit.bitcast(value, element)
        operands = [emit.bitcast(pointer, Pointer(element)), (mask & lanes).handle, bits]
        old.append(tensor(emit.value("atomic", operands, bits.type, kind=name, **ordering)))
    return cast(where(negative, old[1], old[0]), dtype.of(value.element), bitcast=True)


def _spread_operands(pointer: Any, value: Any, mask: Any) -> tuple[Value, Value, Value]:
    """The pointers, the mask and the values, in one shape."""
    element = pointee_of(pointer)
    shape = common_shape(pointer, value, mask)
    lanes = convert(True if mask is None else mask, I1, shape)
    return spread(pointer.handle, shape), lanes, convert(value, element, shape)


def _on_bits(kind: str, pointer: Value, mask: Value, value: Value, ordering: dict[str, str]) -> tensor:
    """An atomic on elements of any type and width, which it takes as unsigned integers."""
    emit = builder()
    element = value.scalar
    unsigned = integer_type(8 * element.size, signed=False)
    bits = emit.cast(value, unsigned) if element == I1 else emit.bitcast(value, unsigned)
    pointer = emit.bitcast(pointer, Pointer(unsigned))
    if unsigned.bits >= 32:
        old = emit.value("atomic", [pointer, mask, bits], bits.type, kind="or" if kind == "stay" else kind, **ordering)
    else:
        operands = tensor(pointer), tensor(mask), tensor(bits)
        old = compilation().call(update_narrow, *operands, kind, ordering["order"], ordering["scope"]).handle
    return tensor(emit.cast(old, I1) if element == I1 else emit.bitcast(old, element))


def _atomic(name: str, kind: str, pointer: Any, val: Any, mask: Any, sem: str | None, scope: str | None) -> tensor:
    element = pointee_of(pointer)
    ordering = _ordering(sem, scope)
    if element.is_float and kind in ("and", "or", "xor"):
        raise mistake(f"{name} takes integers, not {dtype.of(element)}")
    if element.bits < (16 if element.is_float and kind != "exchange" else 32):
        advice = "Atomics take types of 32 and 64 bits, and add, max and min also fp16 and bf16."
        raise mistake(f"there is no {name} of {dtype.of(element)}", advice)
    pointers, lanes, value = _spread_operands(pointer, val, mask)
    if element.is_float and element.bits > 16 and kind in ("min", "max"):
        return _float_extremum(kind, pointers, tensor(lanes), value, ordering)
    return tensor(builder().value("atomic", [pointers, lanes, value], value.type, kind=kind, **ordering))


def atomic_add(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically adds `val` to memory where `mask` is true, and gives the old values."""
    return _atomic("atomic_add", "add", pointer, val, mask, sem, scope)


def atomic_max(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically raises memory to at least `val` where `mask` is true, and gives the old values."""
    return _atomic("atomic_max", "max", pointer, val, mask, sem, scope)


def atomic_min(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically lowers memory to at most `val` where `mask` is true, and gives the old values."""
    return _atomic("atomic_min", "min", pointer, val, mask, sem, scope)


def atomic_and(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically ands `val` into memory where `mask` is true, and gives the old values."""
    return _atomic("atomic_and", "and", pointer, val, mask, sem, scope)


def atomic_or(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically ors `val` into memory where `mask` is true, and gives the old values."""
    return _atomic("atomic_or", "or", pointer, val, mask, sem, scope)


def atomic_xor(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically xors `val` into memory where `mask` is true, and gives the old values."""
    return _atomic("atomic_xor", "xor", pointer, val, mask, sem, scope)


def atomic_xchg(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically replaces memory with `val` where `mask` is true, and gives the old values."""
    return _atomic("atomic_xchg", "exchange", pointer, val, mask, sem, scope)


def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> tensor:
    """Atomically replaces memory with `val` where it holds the bits of `cmp`, and gives the old values."""
    element = pointee_of(pointer)
    shape = common_shape(pointer, cmp, val)
    if element.bits < 16:
        raise mistake(f"there is no atomic_cas of {dtype.of(element)}", "It takes types of 16 bits or more.")
    operands = [spread(pointer.handle, shape), convert(cmp, element, shape), convert(val, element, shape)]
    return tensor(builder().value("compare_exchange", operands, operands[2].type, **_ordering(sem, scope)))


def atomic_load(pointer: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """Reads each element atomically, or 0 where `mask` is false. `sem` is "acquire" (the default) or "relaxed"."""
    ordering = _ordering(choice("sem", sem, ("acquire", "relaxed")), scope)
    pointers, lanes, zeros = _spread_operands(pointer, 0, mask)
    if ordering["order"] == "relaxed":
        return tensor(builder().load(pointers, lanes, zeros, volatile=True))
    return _on_bits("stay", pointers, lanes, zeros, ordering)


def atomic_store(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> None:
    """Writes each element atomically where `mask` is true. `sem` is "release" (the default) or "relaxed"."""
    ordering = _ordering(choice("sem", sem, ("release", "relaxed")), scope)
    _on_bits("exchange", *_spread_operands(pointer, val, mask), ordering)
