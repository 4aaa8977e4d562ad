"""Which values and which Python functions cannot change between launches, so that nothing need watch them."""

import builtins
import dis
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tegula.language.constants import constexpr
from tegula.language.files import nested_code
from tegula.language.source import SourceFunction, resolve
from tegula.language.tensors import tensor

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, EllipsisType})
_PURE_MODULES = frozenset({"math", "operator", "_operator", "_functools", "tegula", "triton"})
_LANGUAGE = ("tegula.language", "tegula.frontend", "triton.language")
_IMPURE_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "input", "open", "vars"})
_SIDE_EFFECTS = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF"})

Chain = tuple[str, ...]  # a name, and the attributes that are taken from it


def is_ours(value: Any) -> bool:
    """Whether the function or class is part of Tegula."""
    return str(getattr(value, "__module__", "")).partition(".")[0] == "tegula"


def is_fixed(value: Any) -> bool:
    """Whether all that can be read from the value is the same for as long as it lives."""
    kind = type(value)
    if kind is tensor or kind in PLAIN:
        return True
    if isinstance(value, tuple):
        return (kind is tuple or is_ours(kind)) and all(map(is_fixed, value))
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES or value.__name__.startswith(_LANGUAGE)
    if isinstance(value, SourceFunction):  # a closure may hold a user's function
        return is_ours(value) and "<locals>" not in value.fn.__qualname__
    if isinstance(value, (FunctionType, type)):
        return is_ours(value) or value is vars(builtins).get(value.__name__)
    if kind is BuiltinFunctionType:
        if value.__self__ is builtins:
            return value.__name__ not in _IMPURE_BUILTINS
        return value.__self__ is not None and is_fixed(value.__self__)
    if kind is MethodType:
        return is_fixed(value.__func__) and is_fixed(value.__self__)
    if kind is partial:
        return is_fixed((value.func, *value.args, *value.keywords.values()))
    if kind is slice:
        return is_fixed((value.start, value.stop, value.step))
    if isinstance(value, (np.number, np.bool, np.dtype)):
        return True
    return kind.__module__.startswith(_LANGUAGE) and not isinstance(value, constexpr)


def chains(function: Callable[..., Any]) -> Iterator[Chain]:
    """The globals and closure variables that the function reads, with the attributes that it takes from modules."""
    for code in nested_code(function.__code__):
        chain: list[str] = []
        for instruction in dis.get_instructions(code):
            action = instruction.opname
            name = instruction.argval
            if action == "EXTENDED_ARG":
                continue
            if chain and action in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(meaning(function, chain), ModuleType):
                chain.append(name)
                continue
            if chain:
                yield tuple(chain)
            is_outer = action == "LOAD_GLOBAL" or (action == "LOAD_DEREF" and name in function.__code__.co_freevars)
            chain = [name] if is_outer else []


def meaning(function: Callable[..., Any], chain: Chain | list[str]) -> Any:
    """What the chain leads to now, or None."""
    try:
        return reduce(getattr, chain[1:], resolve(function, chain[0]))
    except (AttributeError, KeyError):
        return None


def has_side_effects(function: FunctionType) -> bool:
    """Whether it rebinds a name outside itself, or imports."""
    outer = function.__code__.co_freevars
    return any(
        instruction.opname in _SIDE_EFFECTS and (instruction.opname != "STORE_DEREF" or instruction.argval in outer)
        for code in nested_code(function.__code__)
        for instruction in dis.get_instructions(code)
    )


def is_pure(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Whether a Python function's result follows from its arguments and from what its `chains` are bound to."""
    if not isinstance(function, FunctionType):
        return False
    if function in callers:
        return True
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not is_fixed(defaults) or has_side_effects(function):
        return False
    for chain in chains(function):
        value = meaning(function, chain)
        value = value.value if isinstance(value, constexpr) else value
        if not is_fixed(value) and not is_pure(value, (*callers, function)):
            return False
    return True
