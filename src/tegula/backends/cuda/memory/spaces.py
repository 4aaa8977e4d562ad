"""Gives each value its memory space. Only one that has storage is written down where it is defined.

at = start + tl.arange(0, 1024)         recomputed: each user works out its own elements
x = tl.load(source + at)                registers
tl.store(out + at, x * 2 + 1)           `x * 2` and the sum are fused into the store
"""

from enum import Enum, auto
from typing import TypeAlias

from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.pairs import works_in_pairs
from tegula.backends.cuda.scheduled import in_shared_memory
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS
from tegula.passes.analysis.recompute import REARRANGING, factored


class Space(Enum):
    REGISTERS = auto()
    SHARED = auto()
    RECOMPUTED = auto()  # a constant, a view, or a tile of indices
    FUSED = auto()  # a nameless step of an expression stays part of it, as it was in the user's source


Spaces: TypeAlias = dict[Value, Space]


def assign_spaces(kernel: Kernel, layouts: Layouts, target: Target) -> Spaces:
    users = users_of(kernel.body)
    unstored = factored(kernel)
    spaces: Spaces = {}
    for region in kernel.body.regions():
        spaces |= dict.fromkeys(region.arguments, Space.REGISTERS)
        neighbours = set(region.ops)
        for op in region.ops:
            for value in op.results:
                uses = users.get(value, [])
                if op.name == "constant" or value in unstored or (op.name in REARRANGING and value.shape):
                    spaces[value] = Space.RECOMPUTED
                elif in_shared_memory(value):
                    spaces[value] = Space.SHARED
                elif len(uses) == 1 and uses[0] in neighbours and _fuses(op, uses[0], layouts, target):
                    spaces[value] = Space.FUSED
                else:
                    spaces[value] = Space.REGISTERS
    return spaces


def _fuses(op: Op, user: Op | Region, layouts: Layouts, target: Target) -> bool:
    if not OPS[op.name].elementwise or op.result.name or not isinstance(user, Op):
        return False
    if not op.result.shape:
        is_scalar = not any(value.shape for value in user.operands)
        return is_scalar and (user.name in ("if", "load", "store") or OPS[user.name].elementwise)
    if user.name != "store" and not OPS[user.name].elementwise:
        return False
    wanted = layouts.get(user if user.name == "store" else user.result)
    layout = layouts[op.result]
    return wanted == layout and not works_in_pairs(op, layout, target)


def has_code(op: Op, spaces: Spaces) -> bool:
    """Whether anything is run at the op's own place."""
    if op.name == "assume":
        return False
    return not op.results or spaces[op.results[0]] in (Space.REGISTERS, Space.SHARED)


def adding_in_place(kernel: Kernel) -> set[Op]:
    """The `mma` ops that may overwrite their accumulator, since nothing reads it again, even in a later trip."""
    users = users_of(kernel.body)
    # The arguments of a `while` loop's test are still needed by its body.
    tests = {op.regions[0] for op in kernel.body.walk() if op.name == "while"}
    found: set[Op] = set()
    for region in kernel.body.regions():
        own = {value for op in region.ops for value in op.results}
        if region not in tests:
            own.update(region.arguments)
        for op in region.ops:
            if op.name == "mma" and op.operands[2] in own and users[op.operands[2]] == [op]:
                found.add(op)
    return found
