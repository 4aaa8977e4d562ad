"""Prints a function's statements as CUDA C++, after just those definitions that they use. It decides nothing."""

import re

from tegula.backends.cuda.statements import Barrier, CppFunction, Scope, Statement

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile("//.*")


def print_function(function: CppFunction) -> str:
    lines = _lines([Scope(function.header, function.body)], function.barrier)
    code = "\n".join(lines)
    definitions = "\n".join(_used_by(code, function.definitions))
    return f"{definitions}\n\n{code}\n"


def _lines(statements: list[Statement], barrier: str) -> list[str]:
    lines: list[str] = []
    for statement in statements:
        if isinstance(statement, str):
            lines.append(statement)
        elif isinstance(statement, Barrier):
            lines.append(barrier)
        elif isinstance(statement, Scope):
            _append_scope(lines, statement, _lines(statement.body, barrier))
    return lines


def _append_scope(lines: list[str], scope: Scope, body: list[str]) -> None:
    header = scope.header
    if not header:
        lines += body
        return
    if header.startswith("EACH") and len(body) == 1:
        lines.append(f"{header} {body[0]}")
        return
    if header == "else" and lines[-1] == "}":
        header = f"{lines.pop()} else"
    lines.append(f"{header} {{")
    lines += [line if line.startswith("#") else f"  {line}" for line in body]
    lines.append(scope.closer)


def _used_by(code: str, definitions: dict[str, str]) -> list[str]:
    """Directly or through each other, in their own order."""
    used: set[str] = set()
    pending = set(_WORD.findall(code))
    while found := (pending & definitions.keys()) - used:
        used |= found
        pending = {word for name in found for word in _WORD.findall(_COMMENT.sub("", definitions[name]))}
    return [text for name, text in definitions.items() if name in used]
