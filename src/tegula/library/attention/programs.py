# mypy: ignore-errors
"""Which block of rows a program owns, on a grid of (blocks, heads, batches)."""

import tegula.language as tl
from tegula.runtime.jit import jit


@jit
def own_corner(BLOCK: tl.constexpr):
    """The batch, the head, and the first row and column."""
    return tl.program_id(2), tl.program_id(1), tl.program_id(0) * BLOCK, 0


@jit
def rows_at(corner, heads, rows_of_a_head, BLOCK: tl.constexpr):
    """A block's rows among those of all heads, and which of them there are."""
    batch, head, top, _ = corner
    indices = top + tl.arange(0, BLOCK)
    return (batch * heads + head) * rows_of_a_head + indices, indices < rows_of_a_head
