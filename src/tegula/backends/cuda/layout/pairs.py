"""Which elementwise ops make two narrow floats with one instruction."""

from tegula.backends.cuda.layout.layouts import Layout
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, F16, F32, Element


def is_native_in_16_bits(op: Op, target: Target) -> bool:
    """Rounding once gives the same as going through float32, which has more than twice the bits."""
    element = op.result.element
    has_instruction = element == F16 or (element == BF16 and target.has_bf16_arithmetic)
    return op.name in ("add", "sub", "mul") and has_instruction


def narrows_pairs(result: Element, target: Target) -> bool:
    """Whether one instruction rounds two float32 to this type."""
    is_fp8 = result.is_float and result.bits == 8
    return result in (F16, BF16) or (is_fp8 and target.has_fp8_conversions)


def works_in_pairs(op: Op, layout: Layout, target: Target) -> bool:
    if layout.registers % 2:
        return False
    if op.name == "cast" and op.operands[0].element == F32 and op["rounding"] == "nearest":
        return narrows_pairs(op.result.element, target)
    return is_native_in_16_bits(op, target)
