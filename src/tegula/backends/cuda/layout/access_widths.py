"""How many neighbours an access can take at once, and how many a thread should hold.

Tiles of different types share a layout. With 8 neighbours in a thread, bf16 moves 16 bytes at a time. But float32 then
takes two instructions that each use half of 8 cache lines, where 4 neighbours would use all of 4.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, F16, F32

_LINE = 128  # bytes, of which L1 serves one in a cycle
_INSTRUCTION = 6  # what an access costs beside its lines, in such cycles


class Vectors(NamedTuple):
    """An access along a contiguous axis."""

    width: int  # elements, at most
    size: int  # bytes in one

    def cost(self, run: int) -> float:
        """Of one element, where a thread holds that many neighbours."""
        lines = min(max(WARP * run * self.size // _LINE, 1), WARP)
        return (_INSTRUCTION + lines) / min(run, self.width)


def cheapest_run(longest: int, accesses: Sequence[Vectors]) -> int:
    """The neighbours in a thread that serve all these accesses best."""
    runs = [longest >> halvings for halvings in range(longest.bit_length())]
    return min(runs, key=lambda run: sum(access.cost(run) for access in accesses))


def widest_access(access: Op, target: Target) -> int:
    """The most elements that one instruction of this kind of access takes."""
    element = access.operands[0].scalar
    if access.name not in ("atomic", "compare_exchange"):
        return 16 // element.size
    if access.attributes.get("kind") != "add":
        return 1
    if target.has_vector_atomics and element in (F32, F16, BF16):
        return 16 // element.size
    return 2 if element == F16 else 1
