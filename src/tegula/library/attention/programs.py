# mypy: ignore-errors
"""Which block of rows a program owns, on a grid of (blocks, heads, batches).

Under a causal mask the blocks differ in their work. A GPU starts programs in order, and if a long one starts late, all
other processors wait for it at the end. So several heads may go along the first axis together, longest blocks first:

    block 3 of heads 0 and 1, block 2 of heads 0 and 1, ..., then the same for heads 2 and 3
"""

from typing import NamedTuple

import tegula.language as tl
from tegula.runtime.jit import jit


class Order(NamedTuple):
    together: int = 1  # heads
    from_end: bool = False

    def grid(self, blocks: int, heads: int, batches: int) -> tuple[int, int, int]:
        return blocks * self.together, heads // self.together, batches

    @property
    def keywords(self) -> dict[str, int]:
        return {"TOGETHER": self.together, "FROM_END": self.from_end}


@jit
def own_corner(BLOCK: tl.constexpr, TOGETHER: tl.constexpr = 1, FROM_END: tl.constexpr = False):
    """The batch, the head, and the first row and column."""
    number = tl.program_id(0)
    if FROM_END:
        number = tl.maximum(tl.num_programs(0) - 1 - number, 0)  # `maximum` shows the compiler that TMA can serve
    head = tl.program_id(1) * TOGETHER + number % TOGETHER
    return tl.program_id(2), head, number // TOGETHER * BLOCK, 0


@jit
def rows_at(corner, heads, rows_of_a_head, BLOCK: tl.constexpr):
    """A block's rows among those of all heads, and which of them there are."""
    batch, head, top, _ = corner
    indices = top + tl.arange(0, BLOCK)
    return (batch * heads + head) * rows_of_a_head + indices, indices < rows_of_a_head
