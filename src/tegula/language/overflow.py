"""Under `debug=True`, asserts that integer arithmetic of under 64 bits stays within its type, as Triton does."""

from typing import Any

from tegula.ir.types import I64, Scalar
from tegula.language.context import builder, compilation
from tegula.language.tensors import operand, tensor


def check_overflow(name: str, left: Any, right: Any, result: Any) -> None:
    """`name` is the op that gave the result: add, sub or mul."""
    if not compilation().settings.checks_overflow or not isinstance(result, tensor):
        return
    element = result.element
    is_narrow = isinstance(element, Scalar) and element.is_integer and element.bits < 64
    if not is_narrow or not all(isinstance(each, tensor | int) for each in (left, right)):
        return
    emit = builder()
    first, second = (emit.cast(operand(each, element, result.shape), I64) for each in (left, right))
    is_exact = emit.compare("eq", emit.binary(name, first, second), emit.cast(result.handle, I64))
    message = f"{result.dtype} overflow. Convert to tl.int64, or let it wrap with tl.{name}(sanitize_overflow=False)"
    emit.emit("assert", [is_exact], message=message)
