"""Writes LLVM IR as text, from Python expressions and structured control flow.

A term is a scalar or a vector, and an operation on both repeats the scalar. So one piece of Python serves scalar code
and vector code, and what is the same in every lane stays scalar:

    with code.loop(0, count, 16) as index:
        code.store(code.load(source.at(index, "float"), "float", 16) * 2.0 + bias, result.at(index, "float"))
"""

from tegula.backends.cpu.code.functions import Function, Module
from tegula.backends.cpu.code.routines import routine
from tegula.backends.cpu.code.storage import Field, Global, MemoryCell, StructPointer
from tegula.backends.cpu.code.terms import BITS, Operand, Term, Variable, joined, type_text

__all__ = [
    "BITS",
    "Field",
    "Function",
    "Global",
    "MemoryCell",
    "Module",
    "Operand",
    "StructPointer",
    "Term",
    "Variable",
    "joined",
    "routine",
    "type_text",
]
