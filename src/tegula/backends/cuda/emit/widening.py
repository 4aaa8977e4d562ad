"""Keeps NVRTC from widening a signed integer before it has wrapped.

To step an address or a loop's variable, NVRTC takes `(i64)(x + c)` for `(i64)x + c`, even where the sum is unsigned and
so may wrap. Releases 13.0 and 13.5 both do. So an integer that may have wrapped first passes through a permutation of
bytes that changes nothing. NVRTC does not look through that, and it costs one instruction.
"""

from tegula.ir.nodes import Op, Value
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.recompute import REARRANGING

_WRAPPING = ("add", "sub", "mul", "shl")
_SEEN_THROUGH = ("select", "min", "max", "or", "shr", "cast", "hint", "concat", "fetch", *REARRANGING)


def widens(op: Op, is_index: bool) -> bool:
    """Whether the op widens its last operand in a way that NVRTC may step. It never steps narrow data."""
    if op.name != "cast" or not op.result.element.is_integer:
        return op.name == "offset"
    bits = op.result.element.bits
    return bits > op.operands[0].element.bits and (is_index or bits == 64)


def for_widening(addresses: Addresses, value: Value, text: str) -> str:
    """`text` is an element of the value."""
    is_hidden = _is_narrow(value) and value.scalar.is_signed and _may_have_wrapped(addresses, value)
    return f"wrapped({text})" if is_hidden else text


def _is_narrow(value: Value) -> bool:
    return value.element.is_integer and 1 < value.element.bits < 64


def _may_have_wrapped(addresses: Addresses, value: Value) -> bool:
    """Anywhere in the arithmetic behind it that NVRTC can see."""
    pending = [value]
    seen = set()
    while pending:
        part = pending.pop()
        if part in seen or part.constant is not None or not _is_narrow(part):
            continue
        seen.add(part)
        if part in addresses.merges:
            pending += addresses.merges[part]
        elif addresses.is_arithmetic(part):
            if not addresses.is_exact(part):
                return True
            pending += [atom.value for atom in addresses.congruent(part).atoms() if atom.value]
        elif op := part.op:
            if op.name in _WRAPPING or (op.name == "cast" and _cuts(op)):
                return True
            pending += op.operands if op.name in _SEEN_THROUGH else ()
    return False


def _cuts(cast: Op) -> bool:
    source = cast.operands[0].element
    return source.is_integer and source.bits >= cast.result.element.bits
