"""Which arguments a pointer may come from. Aliasing is decided by argument, and launches keep that true."""

from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS
from tegula.ir.types import Pointer
from tegula.passes.analysis.flow import merges

ANYWHERE = -1  # the origin of an address that was loaded, or made of plain numbers


def is_access(op: Op) -> bool:
    """Whether the op touches global memory, through its first operand."""
    return bool(OPS[op.name].effects & {"read", "write"}) and _starts_with_pointer(op)


def _starts_with_pointer(op: Op) -> bool:
    return bool(op.operands) and isinstance(op.operands[0].element, Pointer)


def writes(op: Op) -> bool:
    return is_access(op) and "write" in OPS[op.name].effects


class Aliasing:
    def __init__(self, kernel: Kernel) -> None:
        self._merges = merges(kernel.body)
        self._indices = {value: index for index, value in enumerate(kernel.parameters)}
        self._groups = [facts.group for facts in kernel.facts]
        self._origins: dict[Value, frozenset[int]] = {}

    def origins(self, pointer: Value) -> frozenset[int]:
        """The indices of the parameters that the pointer may be derived from, and perhaps ANYWHERE."""
        if pointer not in self._origins:
            found = set()
            seen = set()
            pending = [pointer]
            while pending:
                if (value := pending.pop()) in seen:
                    continue
                seen.add(value)
                is_pointer = isinstance(value.element, Pointer)
                if value in self._merges:
                    pending += self._merges[value]
                elif value.op is None or is_access(value.op):
                    found |= {self._indices.get(value, ANYWHERE)} if is_pointer else set()
                elif is_pointer and (kept := [each for each in value.op.operands if isinstance(each.element, Pointer)]):
                    pending += kept
                else:
                    # A pointer made from an integer may lead anywhere, which includes the pointers that went into it.
                    found.add(ANYWHERE)
                    pending += value.op.operands
            self._origins[pointer] = frozenset(found)
        return self._origins[pointer]

    def may_alias(self, a: Value, b: Value) -> bool:
        """Whether a write through one of the pointers may touch what is reached through the other."""
        first = self.origins(a)
        second = self.origins(b)
        if ANYWHERE in first | second:
            return True
        return not {self._groups[index] for index in first}.isdisjoint(self._groups[index] for index in second)


def written_parameters(kernel: Kernel) -> set[int]:
    aliasing = Aliasing(kernel)
    written = {index for op in kernel.body.walk() if writes(op) for index in aliasing.origins(op.operands[0])}
    return written - {ANYWHERE}
