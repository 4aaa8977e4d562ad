"""Declares the intrinsics that name a rounding. There are hundreds, so a kernel gets only those that it uses."""

import re

_MODES = {"rn": "RN", "rz": "RZ", "rd": "RM", "ru": "RP"}
_OPERATIONS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1, "rcp": 1}
_TYPES = {
    "float": ("float", "F32", "u32"),
    "double": ("double", "F64", "u64"),
    "int": ("int", "S32", "u32"),
    "uint": ("unsigned", "U32", "u32"),
    "ll": ("long long", "S64", "u64"),
    "ull": ("unsigned long long", "U64", "u64"),
}


def declare(source: str) -> str:
    names = sorted(set(re.findall(r"\b__(\w+)_(r[nzdu])\b", source)))
    return "\n".join(_declare(name, rounding) for name, rounding in names)


def _declare(name: str, rounding: str) -> str:
    mode = f"emu::{_MODES[rounding]}"
    source, _, target = name.partition("2")
    if source in _TYPES and target in _TYPES:
        arity = 1
        integral = " | emu::INTEGRAL" * (target not in ("float", "double"))
        call = (
            f"emu::convert({_bits('a', source)}, emu::{_TYPES[source][1]}, emu::{_TYPES[target][1]}, {mode}{integral})"
        )
    else:
        spelled = {"fma": "dfma", "fmaf": "ffma"}.get(name, name)
        operation = spelled[1:]
        if spelled[0] not in "fd" or operation not in _OPERATIONS:
            return ""
        source = target = "float" if spelled[0] == "f" else "double"
        arity = _OPERATIONS[operation]
        operands = list("abc"[:arity])
        if operation == "rcp":
            operation, operands = "div", ["1", "a"]
        arguments = ", ".join(_bits(operand, source) for operand in operands)
        call = f"emu::arithmetic(emu::{operation.upper()}, emu::{_TYPES[source][1]}, {mode}, {arguments})"
    result, _, storage = _TYPES[target]
    parameters = ", ".join(f"{_TYPES[source][0]} {operand}" for operand in "abc"[:arity])
    value = f"__builtin_bit_cast({result}, (emu::{storage}){call})"
    return f"inline {result} __{name}_{rounding}({parameters}) {{ return {value}; }}"


def _bits(operand: str, kind: str) -> str:
    spelling, _, storage = _TYPES[kind]
    return f"__builtin_bit_cast(emu::{storage}, ({spelling}){operand})"
