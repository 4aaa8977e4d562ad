"""The walk that local rewrites share: offer each op to a rule, and put what the rule builds in its place."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tegula.ir.builder import Builder
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import effects_of

# A rule returns the values that replace the op's results, or None to keep the op after whatever it has built.
Rule: TypeAlias = Callable[[Builder, Op], Value | Sequence[Value] | None]


def rewrite(region: Region, rule: Rule, replacements: dict[Value, Value] | None = None) -> None:
    """Goes in program order, inner regions before their op. The rule sees operands that are already replaced."""
    replacements = {} if replacements is None else replacements
    ops = region.ops
    region.ops = []
    builder = Builder(region)
    for op in ops:
        op.operands = [replacements.get(value, value) for value in op.operands]
        for inner in op.regions:
            rewrite(inner, rule, replacements)
        builder.location = op.location
        made = rule(builder, op)
        if made is None:
            region.ops.append(op)
            continue
        for old, new in zip(op.results, [made] if isinstance(made, Value) else made, strict=True):
            new.name = new.name or old.name
            replacements[old] = new
    region.results = [replacements.get(value, value) for value in region.results]


def defined_in(op: Op) -> set[Value]:
    """The values that are made inside the op's regions."""
    inside: set[Value] = set()
    for outer in op.regions:
        for region in outer.regions():
            inside.update(region.arguments, *(inner.results for inner in region.ops))
    return inside


def is_pure(op: Op) -> bool:
    """Whether its results depend on its operands alone, so that it may be moved or merged."""
    return not op.regions and not effects_of(op)
