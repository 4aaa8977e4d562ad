"""A thread's scratch memory, in which stored tiles lie densely. No tile larger than a vector is ever on the stack."""

import math
from dataclasses import dataclass

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.ir.nodes import Value
from tegula.ir.types import Type

# A vector that holds a row's last elements may reach this far past either end of its buffer.
MARGIN = 2048


@dataclass(eq=False)
class ScratchArray:
    offset: int
    size: int
    holder: Value | None = None
    reserved: bool = False  # for a result of the loop or branch around it, even while nothing holds it
    local: Term | None = None  # in place of the offset: a slot on the stack, which LLVM keeps in a register


def size_of(type: Type) -> int:
    return math.prod(type.shape) * type.element.size


class Arena:
    """First fit, so that a program keeps coming back to the same few cache lines."""

    def __init__(self) -> None:
        self._taken: list[ScratchArray] = []
        self.extent = 0

    def take(self, size: int) -> ScratchArray:
        size += -size % CACHE_LINE
        offset = MARGIN
        for taken in sorted(self._taken, key=lambda buffer: buffer.offset):
            if taken.offset - offset >= size:
                break
            offset = taken.offset + taken.size
        self._taken.append(ScratchArray(offset, size))
        self.extent = max(self.extent, offset + size + MARGIN)
        return self._taken[-1]

    def give_back(self, buffer: ScratchArray) -> None:
        if not buffer.local:
            self._taken.remove(buffer)
