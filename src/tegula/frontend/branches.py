"""Joins the two arms of a run-time `if`, and says how `continue`, `break` and `return` become structured.

The IR has no jumps. A jump sets flags, which live in the scope beside the user's variables and are joined like them:

    continue    LEFT                     the rest of the loop's body is skipped
    break       LEFT, BROKE              and the loop ends
    return      LEFT, BROKE, RETURNED    and so does the function, with RESULT

A flag is a Python bool wherever that is known, so code without run-time jumps never sees one.
"""

from dataclasses import dataclass
from typing import Any

from tegula.frontend.structures import Mismatch, Unavailable, common_form, conform, leaves, placeholders, read, rebuild
from tegula.ir.nodes import Region, Value
from tegula.language.context import builder
from tegula.language.tensors import tensor

LEFT, BROKE, RETURNED = FLAGS = ("<left>", "<broke>", "<returned>")
RESULT = "<result>"
UNSET = "<unset>"  # the variables that hold a placeholder on a path that has jumped to the end of a loop's body
RUNNING: dict[str, Any] = {**dict.fromkeys(FLAGS, False), UNSET: frozenset()}
_SKIPPED = Unavailable("has no value after a `break` or `continue` that skips it", "Give it a value before the loop.")
_ABSENT = Unavailable("is assigned in only one arm of a run-time `if`", "Give it a value before the `if`.")


@dataclass
class Arm:
    region: Region
    scope: dict[str, Any]

    def needs(self, name: str) -> bool:
        """Whether any code can read the value that this arm leaves in the variable."""
        if name == RESULT:
            return self.scope.get(name, _ABSENT) is not _ABSENT
        if self.scope[RETURNED] is True:
            return False
        return self.scope[LEFT] is not True or not isinstance(self.scope.get(name, _ABSENT), Unavailable)


def end_iteration(scope: dict[str, Any]) -> None:
    """The paths that took a `continue` run again from here."""
    scope |= dict.fromkeys(scope[UNSET], _SKIPPED) | {LEFT: scope[BROKE], UNSET: frozenset()}


def _without_hints(value: Value) -> Value:
    return _without_hints(hint.operands[0]) if (hint := value.made_by("hint")) else value


def join(condition: tensor, arms: tuple[Arm, Arm]) -> dict[str, Any]:
    """Emits the `if`, and gives the scope after it. Only the scalars and tiles that differ become its results."""
    scope: dict[str, Any] = {}
    results: list[Value] = []
    flags: dict[tuple[int, int], Any] = {(id(True), id(False)): condition}  # equal flags stay one object

    def meet(name: str, values: list[Any], needed: list[bool]) -> Any:
        live = [value for value, need in zip(values, needed, strict=True) if need]
        if gone := [value for value in live if isinstance(value, Unavailable)]:
            return gone[0]
        try:
            model = common_form(live[0], live[-1])
        except Mismatch:
            reason = f"is {live[0]!r} on one path and {live[1]!r} on another"
            return Unavailable(reason, "Paths chosen at run time must agree on types and shapes.")
        yields = []
        for arm, value, need in zip(arms, values, needed, strict=True):
            with builder().inside(arm.region):
                yields.append(conform(value, model) if need else placeholders(model))
        merged = []
        for first, second, leaf in zip(*yields, leaves(model), strict=True):
            if first is second or _without_hints(first) is _without_hints(second):
                merged.append(first if first is second else _without_hints(first))
                continue
            arms[0].region.results.append(first)
            arms[1].region.results.append(second)
            results.append(Value(leaf.type, name.strip("<>")))
            merged.append(results[-1])
        return rebuild(model, iter(merged))

    unset = arms[0].scope[UNSET] | arms[1].scope[UNSET]
    for name in arms[0].scope | arms[1].scope:
        held = [arm.scope.get(name, _ABSENT) for arm in arms]
        if held[0] is held[1]:
            scope[name] = held[0]
        elif name in FLAGS:
            if (key := (id(held[0]), id(held[1]))) not in flags:
                flags[key] = meet(name, held, [True, True])
            scope[name] = flags[key]
        elif name != UNSET:
            needed = [arm.needs(name) for arm in arms]
            scope[name] = meet(name, [read(each) for each in held], needed) if any(needed) else _ABSENT
            if name != RESULT and any(not arm.needs(name) and arm.scope[RETURNED] is not True for arm in arms):
                unset |= {name}
    scope[UNSET] = unset
    if results or arms[0].region.ops or arms[1].region.ops:
        op = builder().emit("if", [condition.handle], [], [arm.region for arm in arms])
        op.results = results
        for result in results:
            result.op = op
    return scope
