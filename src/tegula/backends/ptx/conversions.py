"""PTX's `cvt`, for one number."""

from tegula.backends.ptx.arithmetic import take
from tegula.backends.ptx.registers import TYPES
from tegula.ir.builder import Builder
from tegula.ir.nodes import Value
from tegula.ir.types import F32, U32

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LARGEST = {"f16": 65504.0, "bf16": (2 - 2.0**-7) * 2.0**127}
_DROPPED = 13  # the bits of a float32 that tf32 lacks


def convert(emit: Builder, modifiers: set[str], x: Value, type: str) -> Value:
    element = TYPES[type]
    if x.element.is_integer:
        if element.is_float:
            take(modifiers, "rn")
        elif take(modifiers, "sat"):
            low, high = element.limits
            x = emit.binary("max", x, max(low, x.scalar.limits[0]))
            x = emit.binary("min", x, min(high, x.scalar.limits[1]))
        return emit.cast(x, element)
    x = emit.cast(x, F32) if x.element.bits < 32 else x
    if rounding := take(modifiers, *_TO_WHOLE):
        x = emit.math(_TO_WHOLE[rounding], x)
    if element.is_integer:
        take(modifiers, "sat")  # it always does
        return emit.cast(x, element)
    if type == "tf32":
        return _to_tf32(emit, modifiers, x)
    if take(modifiers, "satfinite") and element.name in _LARGEST:  # a cast to 8 bits always does
        largest = _LARGEST[element.name]
        x = emit.binary("max", emit.binary("min", x, largest, propagate_nan=True), -largest, propagate_nan=True)
    return emit.cast(x, element, "zero" if take(modifiers, "rn", "rz") == "rz" else "nearest")


def _to_tf32(emit: Builder, modifiers: set[str], x: Value) -> Value:
    bits = rounded = emit.bitcast(x, U32)
    half = 1 << _DROPPED - 1
    match take(modifiers, "rna", "rn", "rz"):
        case "rna":
            rounded = emit.binary("add", bits, half)
        case "rn":
            is_odd = emit.binary("and", emit.binary("shr", bits, _DROPPED), 1)
            rounded = emit.binary("add", emit.binary("add", bits, half - 1), is_odd)
    cut = emit.bitcast(emit.binary("and", rounded, -1 << _DROPPED), F32)
    return emit.select(emit.compare("eq", x, x), cut, x)
