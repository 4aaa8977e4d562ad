"""Atomic accesses. Each gives the values that memory held before."""

from collections.abc import Callable
from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import I1, Pointer, Scalar
from tegula.language.context import builder, choice, mistake
from tegula.language.dtypes import dtype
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
    negative, old = tensor(emit.bitcast(value, signed)) < 0, []
    for element, name, lanes in ((signed, kind, ~negative), (unsigned, "min" if kind == "max" else "max", negative)):
        bits = emit.bitcast(value, element)
        operands = [emit.bitcast(pointer, Pointer(element)), (mask & lanes).handle, bits]
        old.append(tensor(emit.value("atomic", operands, bits.type, kind=name, **ordering)))
    return cast(where(negative, old[1], old[0]), dtype.of(value.element), bitcast=True)


def _atomic(name: str, kind: str) -> Callable[..., tensor]:
    def atomic(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
        element, ordering = pointee_of(pointer), _ordering(sem, scope)
        if element.is_float and kind in ("and", "or", "xor"):
            raise mistake(f"{name} takes integers, not {dtype.of(element)}")
        if element.bits < (16 if element.is_float and kind == "add" else 32):
            advice = "Atomics take types of 32 and 64 bits, and atomic_add also fp16 and bf16."
            raise mistake(f"there is no {name} of {dtype.of(element)}", advice)
        shape = pointer.shape
        lanes, value = convert(True if mask is None else mask, I1, shape), convert(val, element, shape)
        if element.is_float and kind in ("min", "max"):
            return _float_extremum(kind, pointer.handle, tensor(lanes), value, ordering)
        return tensor(builder().value("atomic", [pointer.handle, lanes, value], value.type, kind=kind, **ordering))

    atomic.__name__ = atomic.__qualname__ = name
    return atomic


atomic_add, atomic_min, atomic_max = (_atomic(f"atomic_{kind}", kind) for kind in ("add", "min", "max"))
atomic_and, atomic_or, atomic_xor = (_atomic(f"atomic_{kind}", kind) for kind in ("and", "or", "xor"))
atomic_xchg = _atomic("atomic_xchg", "exchange")


def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> tensor:
    element, shape = pointee_of(pointer), common_shape(pointer, cmp, val)
    if element.bits < 16:
        raise mistake(f"there is no atomic_cas of {dtype.of(element)}", "It takes types of 16 bits or more.")
    operands = [spread(pointer.handle, shape), convert(cmp, element, shape), convert(val, element, shape)]
    return tensor(builder().value("compare_exchange", operands, operands[2].type, **_ordering(sem, scope)))
