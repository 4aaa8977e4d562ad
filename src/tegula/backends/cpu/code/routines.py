"""Functions of the generated code, written as Python functions and defined in a module when it first uses them.

@routine("i64", result="i64")
def doubled(code: Function, number: Term) -> Term:
    return number + number

four = doubled(code, 2)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tegula.backends.cpu.code.functions import Function, Module
from tegula.backends.cpu.code.storage import StructPointer
from tegula.backends.cpu.code.terms import Operand, Term

Parameter: TypeAlias = str | type[StructPointer]
Argument: TypeAlias = "Operand | StructPointer"
Body: TypeAlias = Callable[..., Term | None]


@dataclass(frozen=True)
class Routine:
    body: Body
    parameters: tuple[Parameter, ...]
    result: str
    public: bool

    @property
    def name(self) -> str:
        return f"tegula_{self.body.__name__.lstrip('_')}"

    @property
    def kinds(self) -> list[str]:
        return [parameter if isinstance(parameter, str) else "ptr" for parameter in self.parameters]

    def define(self, module: Module) -> None:
        if self.name in module.functions:
            return
        code = Function(module, self.name, self.kinds, self.result, self.public)
        given = zip(self.parameters, code.parameters, strict=True)
        arguments = [term if isinstance(parameter, str) else parameter(term) for parameter, term in given]
        code.finish(self.body(code, *arguments))

    def address(self, code: Function) -> Term:
        self.define(code.module)
        return Term(code, "ptr", 1, f"@{self.name}")

    def __call__(self, code: Function, *arguments: Argument) -> Term:
        self.define(code.module)
        terms = [_as_term(code, argument, kind) for argument, kind in zip(arguments, self.kinds, strict=True)]
        return code.call(self.name, terms, self.result)


def routine(*parameters: Parameter, result: str = "void", public: bool = False) -> Callable[[Body], Routine]:
    return lambda body: Routine(body, parameters, result, public)


def _as_term(code: Function, argument: Argument, kind: str) -> Term:
    if isinstance(argument, StructPointer):
        return argument.pointer
    return argument if isinstance(argument, Term) else code.constant(argument, kind)
