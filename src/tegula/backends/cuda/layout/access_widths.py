"""Which atomics have vector instructions."""

from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, F16, F32


def widest_access(access: Op, target: Target) -> int:
    """The most elements that one instruction of this kind of access takes."""
    element = access.operands[0].scalar
    if access.name not in ("atomic", "compare_exchange"):
        return 16 // element.size
    if access.attributes.get("kind") != "add":
        return 1
    if target.capability >= 90 and element in (F32, F16, BF16):
        return 16 // element.size
    return 2 if element == F16 else 1
