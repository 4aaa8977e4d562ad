"""Tests a kernel's guards in its own code, which costs a launch less than the host's doing it would."""

from tegula.backends.cpu import abi
from tegula.backends.cpu.code import Function, Term
from tegula.backends.cpu.elements.arithmetic import integer_arithmetic
from tegula.ir.nodes import Kernel
from tegula.ir.recipes import Recipe


def write_guards(code: Function, kernel: Kernel) -> None:
    """The body of a function that takes the launch's block, and says whether all the guards hold."""
    (block,) = code.parameters
    known: dict[Recipe, Term] = {}

    def evaluated(recipe: Recipe) -> Term:
        if isinstance(recipe, int):
            return code.constant(recipe)
        if recipe not in known:
            known[recipe] = computed(*recipe)
        return known[recipe]

    def computed(name: str, *parts: Recipe) -> Term:
        match name, parts:
            case "grid", [int(axis)]:
                return code.load(block.at(axis, "i32"), "i32").resize("i64")
            case "argument", [int(index)]:
                return code.load(block.at(abi.ARGUMENTS + 8 * index), "i64")
        left, right = map(evaluated, parts)
        return left <= right if name == "le" else integer_arithmetic(name, left, right, signed=True)

    admitted = code.constant(1, "i1")
    for condition in kernel.guards or ():
        admitted &= evaluated(condition)
    code.finish(admitted)
