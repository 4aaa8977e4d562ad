"""A dot: its operands are brought to where a micro-kernel wants them, and the micro-kernel is called.

lowering        the loops around a micro-kernel, whose `selection` comes first
instructions    the ways in which a processor multiplies and adds
operands        a factor's place in memory, and `packing` it into panels or rows, or finding it by `tables`
extents         how much of a tile at an edge needs computing
epilogues       the arithmetic and the store after a dot, which a micro-kernel does through `outlets`
products        what the micro-kernels share, with `prefetching` of what `lookahead` foresees
blocked         the micro-kernel for vector registers, which hold a block of `sums`
folded          the same for a few columns, with neighbours of A side by side in the lanes
amx             the micro-kernel for tile registers
subnormals      what the bfloat16 instructions leave out
thin            micro-kernels for a few rows, which read B once, where it lies
"""

from tegula.backends.cpu.dot.epilogues import Epilogue, with_epilogues
from tegula.backends.cpu.dot.extents import Extents
from tegula.backends.cpu.dot.lookahead import Trip
from tegula.backends.cpu.dot.lowering import dot

__all__ = ["Epilogue", "Extents", "Trip", "dot", "with_epilogues"]
