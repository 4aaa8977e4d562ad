"""Finds the tiles that depend on coordinates and scalars alone. They need no storage: a user computes what it needs.

`x + pid * 1024 + arange(1024)` is one. A load and a store can each work out their own addresses, in their own layouts.
"""

from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS

REARRANGING = ("broadcast", "reshape", "transpose", "slice")
_FREE = ("constant", "arange", *REARRANGING)
_ACCESSES = ("load", "store", "atomic", "copy")  # each takes a pointer and a mask first
# Past this many ops for each element, as in a random number, computing a tile once and keeping it is cheaper.
_MOST_OPS = 48


def recomputable(kernel: Kernel) -> set[Value]:
    return _unstored(kernel, set())


def factored(kernel: Kernel) -> set[Value]:
    """The recomputable tiles, and the indices, pointers and masks that are made from stored ones, their terms.

    Of `a + tokens[:, None] * stride + columns[None, :]` only the tokens are stored, with one element for each row.
    """
    return _unstored(kernel, _index_arithmetic(kernel, recomputable(kernel)))


def _unstored(kernel: Kernel, from_terms: set[Value]) -> set[Value]:
    """Those `from_terms` may be made from stored tiles."""
    work: dict[Value, frozenset[Value]] = {}  # the arithmetic behind each element
    with_terms: set[Value] = set()
    for op in kernel.body.walk():
        arithmetic = OPS[op.name].elementwise
        if not (arithmetic or op.name in _FREE) or not op.result.shape:
            continue
        tiles = [value for value in op.operands if value.shape]
        has_term = any(value in with_terms or value not in work for value in tiles)
        if op.name == "math" or (has_term and op.result not in from_terms):
            continue
        steps = frozenset(op.results if arithmetic else ()).union(*(work.get(value, ()) for value in tiles))
        if len(steps) <= _MOST_OPS:
            work[op.result] = steps
            with_terms.update(op.results if has_term else ())
    return set(work)


def _index_arithmetic(kernel: Kernel, free: set[Value]) -> set[Value]:
    """The index tiles that are spread from smaller ones, or are only on their way to that or to an access."""
    ops = [op for op in kernel.body.walk() if _works_on_indices(op)]
    users = users_of(kernel.body)
    found: set[Value] = set()

    def is_on_the_way(value: Value, user: Op | Region) -> bool:
        if not isinstance(user, Op):
            return False
        if user.name in _ACCESSES:
            return value not in user.operands[2:]
        return not found.isdisjoint(user.results)

    for op in ops:
        tiles = [value for value in op.operands if value.shape]
        if op.result not in free and (op.name == "broadcast" or all(each in found or each in free for each in tiles)):
            found.add(op.result)
    for op in reversed(ops):
        if all(is_on_the_way(op.result, user) for user in users.get(op.result, ())):
            found.add(op.result)
    return found


def _works_on_indices(op: Op) -> bool:
    if not (OPS[op.name].elementwise or op.name in REARRANGING) or not op.result.shape:
        return False
    return not any(value.element.is_float for value in (*op.operands, op.result))
