"""Rewrites inline PTX as ordinary ops, so that the CPU and the interpreter can run it.

expansion       packs a tile's elements into registers, runs each statement, and unpacks the results
registers       what the names and literals in a statement mean
arithmetic      the instructions on numbers and on bits
conversions     `cvt`
"""

from tegula.backends.ptx.expansion import expand_inline_ptx

__all__ = ["expand_inline_ptx"]
