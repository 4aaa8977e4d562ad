"""Finds the tiles that depend on coordinates and scalars alone. They need no storage: a user computes what it needs."""

from tegula.ir.nodes import Kernel, Value
from tegula.ir.ops import OPS

REARRANGING = ("broadcast", "reshape", "transpose", "slice")
# Past this many ops for each element, as in a random number, computing a tile once and keeping it is cheaper.
_MOST_OPS = 48


def recomputable(kernel: Kernel) -> set[Value]:
    work: dict[Value, frozenset[Value]] = {}
    for op in kernel.body.walk():
        arithmetic = OPS[op.name].elementwise
        if (arithmetic or op.name in ("constant", "arange", *REARRANGING)) and op.result.shape:
            tiles = [value for value in op.operands if value.shape]
            if all(value in work for value in tiles):
                steps = frozenset(op.results if arithmetic else ()).union(*(work[value] for value in tiles))
                if len(steps) <= _MOST_OPS and op.name != "math":
                    work[op.result] = steps
    return set(work)
