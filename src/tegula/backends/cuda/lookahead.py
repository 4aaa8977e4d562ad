"""Finds the loads in a loop that can start some iterations early, and what their addresses need."""

from dataclasses import replace

from tegula.backends.cuda.notes import Notes
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS, effects_of
from tegula.passes.aliasing import Aliasing, is_access, writes
from tegula.passes.recompute import REARRANGING

_DOTS = ("dot", "product")
_CARRYING = (*REARRANGING, "concat", "stage")


def depth_of(loop: Op, kernel: Kernel) -> int:
    return kernel.options.num_stages if loop["num_stages"] is None else loop["num_stages"]


def shallower(kernel: Kernel) -> Kernel | None:
    """A copy whose deepest rings have one stage less, unless it has none."""
    kernel = kernel.copy()
    loops = list(early_loads(kernel, Notes()))
    deepest = max((depth_of(loop, kernel) for loop in loops), default=0)
    for loop in loops:
        if depth_of(loop, kernel) == deepest and loop["num_stages"]:
            loop.attributes["num_stages"] = deepest - 1
    if kernel.options.num_stages == deepest > 0:
        kernel.options = replace(kernel.options, num_stages=deepest - 1)
    return kernel if loops else None


def acquires_or_releases(op: Op) -> bool:
    return op.name in ("atomic", "compare_exchange") and op["order"] != "relaxed"


def orders_memory(op: Op) -> bool:
    """Whether what follows the op may depend on other programs' or threads' accesses, or the other way round."""
    unpredictable = op.attributes.get("volatile", False) or op.attributes.get("pure") is False
    return unpredictable or op.name == "barrier" or acquires_or_releases(op)


def behind(values: list[Value], within: list[Op]) -> list[Op]:
    """The ops of a list that the values are computed from, in order."""
    needed, found = set(values), []
    for op in reversed(within):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.reads())
    return found[::-1]


def feeding_dots(loop: Op) -> set[Value]:
    """The tiles that reach one of the loop's dots as a factor, directly or through arithmetic."""
    tiles: set[Value] = set()
    for op in reversed(list(loop.walk())):
        if op.name in _DOTS:
            tiles.update(op.operands[:2])
        elif (OPS[op.name].elementwise or op.name in _CARRYING) and op.result in tiles:
            tiles.update(op.operands)
    return tiles


def early_loads(kernel: Kernel, notes: Notes) -> dict[Op, list[Op]]:
    """For each innermost loop, the loads that a ring could serve: those for dots, or all if it asks for stages."""
    aliasing = Aliasing(kernel)
    found: dict[Op, list[Op]] = {}
    for loop in kernel.body.walk():
        if loop.name != "for" or depth_of(loop, kernel) < 2:
            continue
        body, wanted = loop.regions[0], feeding_dots(loop)
        if any(op.name in ("for", "while") for op in body.walk()):
            continue
        loads = [op for op in body.ops if op.name in ("load", "block_load", "window_load") and op.result.shape]
        addressing = behind([value for op in loads for value in op.operands], body.ops)
        for load in loads:
            if load not in addressing and (load.result in wanted or loop["num_stages"]):
                if reason := _obstacle(load, loop, aliasing):
                    notes.add(load, f"load: not started early, because {reason}")
                else:
                    found.setdefault(loop, []).append(load)
    return found


def _obstacle(load: Op, loop: Op, aliasing: Aliasing) -> str:
    body = loop.regions[0]
    needed = [inner for op in (*behind(load.operands, body.ops), load) for inner in op.walk()]
    if not set(body.arguments[1:]).isdisjoint(value for op in needed for value in op.reads()):
        return "its address depends on a value that the loop carries"
    if any(effects_of(op) - {"read"} or op.name in _DOTS for op in needed):
        return "its address depends on a dot, an atomic or a volatile load"
    for op in body.walk():
        if orders_memory(op):
            return f"the {op.name} at {op.location} orders it"
        if writes(op) and any(
            is_access(read) and aliasing.may_alias(op.operands[0], read.operands[0]) for read in needed
        ):
            return f"the store at {op.location} may write what it reads"
    return ""
