"""Integer expressions over a kernel's arguments, which the host evaluates before a launch.

A recipe is plain data, so it can be stored, and turned into Python for the JIT or into C for an export:

    ("mul", ("argument", 4), 2)        twice the fifth argument; a pointer counts as its address

Arithmetic is 64-bit and signed. Division truncates, and gives 0 for a divisor of 0. Comparisons give 0 or 1.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Recipe: TypeAlias = int | tuple[Any, ...]

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLED = ("div", "rem", "min", "max")
OPERATIONS = frozenset({*_INFIX, *_CALLED, "select"})
DEEPEST = 90  # operations within each other. Python's parser takes 200 parentheses


def truncated_quotient(a: int, b: int) -> int:
    if b == 0:
        return 0
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "recipe_div": truncated_quotient,
    "recipe_rem": lambda a, b: a - truncated_quotient(a, b) * b,
    "recipe_min": min,
    "recipe_max": max,
}


def spell(recipe: Recipe, arguments: Sequence[str], grid: Sequence[str], *, c: bool = False) -> str:
    """The recipe as Python or C source, given the source of each argument and grid side. It may call FUNCTIONS."""
    if isinstance(recipe, int):
        return f"{int(recipe)}LL" if c else str(int(recipe))
    head, *rest = recipe
    if head in ("argument", "grid"):
        return (arguments if head == "argument" else grid)[rest[0]]
    parts = [spell(part, arguments, grid, c=c) for part in rest]
    if head == "select":
        condition, chosen, other = parts
        return f"({condition} ? {chosen} : {other})" if c else f"({chosen} if {condition} else {other})"
    left, right = parts
    return f"recipe_{head}({left}, {right})" if head in _CALLED else f"({left} {_INFIX[head]} {right})"


def inputs(recipe: Recipe) -> set[tuple[str, int]]:
    """The ("argument", index) and ("grid", axis) leaves that the recipe reads."""
    if isinstance(recipe, int):
        return set()
    if recipe[0] in ("argument", "grid"):
        return {(recipe[0], recipe[1])}
    return set().union(*map(inputs, recipe[1:]))


def bits_read(recipes: Iterable[Recipe]) -> dict[tuple[str, int], int]:
    """For each leaf that they read, a mask of the bits that can change their values."""
    masks: dict[tuple[str, int], int] = defaultdict(int)

    def visit(recipe: Recipe, mask: int) -> None:
        if isinstance(recipe, int):
            return
        head, *parts = recipe
        if head in ("argument", "grid"):
            masks[head, parts[0]] |= mask
            return
        is_masked = head == "and" and isinstance(parts[1], int)
        for part in parts:
            visit(part, parts[1] if is_masked else -1)

    for recipe in recipes:
        visit(recipe, -1)
    return dict(masks)


def _operation(head: str) -> Callable[..., int]:
    if head in _CALLED:
        return FUNCTIONS[f"recipe_{head}"]
    if head == "select":
        return lambda condition, chosen, other: chosen if condition else other
    return getattr(operator, f"__{head}__")


def evaluate(recipe: Recipe, arguments: Sequence[Any], grid: Sequence[int]) -> int:
    if isinstance(recipe, int):
        return recipe
    head, *rest = recipe
    if head in ("argument", "grid"):
        return int((arguments if head == "argument" else grid)[rest[0]])
    return int(_operation(head)(*(evaluate(part, arguments, grid) for part in rest)))


def is_recipe(data: Any, arguments: int, depth: int = 0) -> bool:
    """Whether data from a file is a recipe over that many arguments."""
    if not isinstance(data, tuple) or not data or not isinstance(data[0], str) or depth > DEEPEST:
        return isinstance(data, int)
    head, *rest = data
    if head in ("argument", "grid"):
        return len(rest) == 1 and type(rest[0]) is int and 0 <= rest[0] < (3 if head == "grid" else arguments)
    fits = head in OPERATIONS and len(rest) == (3 if head == "select" else 2)
    return fits and all(is_recipe(part, arguments, depth + 1) for part in rest)
