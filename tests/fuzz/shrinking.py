"""Makes a failing kernel smaller, by deleting statements and putting operands in the place of expressions.

A smaller kernel may break the generator's rules, for instance by rounding a sum, so read it before believing it.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace

from tests.fuzz.case import Case


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    for edits in _deletions, _simplifications, _deletions:
        tried = 0
        while tried < len(sources := list(edits(case.source))):
            smaller = replace(case, source=sources[tried])
            if still_fails(smaller):
                case = smaller
            else:
                tried += 1
    return case


def _nodes(source: str) -> Iterator[ast.AST]:
    """Those of the kernel's body, outermost first in each statement."""
    for statement in ast.parse(source).body[-1].body:
        yield from ast.walk(statement)


def _deletions(source: str) -> Iterator[str]:
    lines = source.splitlines(keepends=True)
    statements = [node for node in _nodes(source) if isinstance(node, ast.stmt)]
    for node in sorted(statements, key=lambda node: -node.lineno):
        yield "".join(lines[: node.lineno - 1] + lines[node.end_lineno :])


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.UnaryOp(operand=operand):
            return [operand]
        case ast.Call(func=ast.Attribute(attr="to" | "abs", value=value)):
            return [value]
        case ast.Call(func=ast.Attribute(attr="minimum" | "maximum" | "where")):
            return node.args[-2:]
    return []


def _simplifications(source: str) -> Iterator[str]:
    for node in _nodes(source):
        for operand in _operands(node):
            lines = source.splitlines(keepends=True)
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = f"{line[: node.col_offset]}({ast.unparse(operand)}){line[node.end_col_offset :]}"
            yield ast.unparse(ast.parse("".join(lines))) + "\n"
