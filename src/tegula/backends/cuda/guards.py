"""Keeps a kernel's guards in its scheduled IR, whose choice of transfers is right only where they hold."""

import json
from typing import Any

from tegula.errors import CompilationError
from tegula.ir.nodes import Kernel, Op
from tegula.ir.recipes import Recipe, is_recipe


def write_guards(kernel: Kernel) -> None:
    for condition, meaning in (kernel.guards or {}).items():
        kernel.body.ops.append(Op("guard", [], [], {"condition": json.dumps(condition), "meaning": meaning}))


def read_guards(kernel: Kernel) -> None:
    """Takes the `guard` ops out again."""
    written = [op for op in kernel.body.ops if op.name == "guard"]
    kernel.body.ops = [op for op in kernel.body.ops if op.name != "guard"]
    guards = {_condition(op, kernel): op["meaning"] for op in written}
    kernel.guards = None if kernel.options.general and not guards else guards


def _condition(guard: Op, kernel: Kernel) -> Recipe:
    condition = _in_tuples(json.loads(guard["condition"]))
    if not is_recipe(condition, len(kernel.parameters)):
        raise CompilationError(guard.location.report(f"the guard {guard['condition'][:80]} is no recipe"))
    return condition


def _in_tuples(data: Any) -> Any:
    return tuple(map(_in_tuples, data)) if isinstance(data, list) else data
