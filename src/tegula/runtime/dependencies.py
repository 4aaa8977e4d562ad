"""Everything outside a kernel's arguments that its code depends on: as a digest, and as a quick test for changes.

For a kernel that calls `helper(x) * settings.SCALE`, the digest covers both sources and the number, and the test is

    lambda: o0.get(n0) is v0 and o1.get(n1) is v1 and getattr(o2, n2, None) is v2
"""

import ast
import copy
import dataclasses
import enum
import hashlib
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tegula import language
from tegula.errors import CompilationError
from tegula.language.source import SourceFunction

_DEEPEST = 50
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, types.EllipsisType)
_MEMBERS = (*_PLAIN, tuple, enum.Enum, types.FunctionType, SourceFunction, language.constexpr, language.dtype)
_PROCESS = os.urandom(8).hex()
_tokens: dict[Any, tuple[int, Any]] = {}


def _is_ours(value: Any) -> bool:
    """Whether the digest of Tegula's own source covers the module, class or function."""
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "tegula"


def _chains(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name that the code reads, with the attributes that it takes from it."""
    pending = [tree]
    while pending:
        node, attributes = pending.pop(), []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id, *reversed(attributes)
        else:
            pending += ast.iter_child_nodes(node)


class _Survey:
    def __init__(self) -> None:
        self.watched: dict[tuple[int, Any], tuple[str, Any, Any, Any]] = {}
        self.functions: dict[Any, int] = {}
        self.depth = 0

    def watch(self, test: str, owner: Any, name: Any, value: Any) -> None:
        self.watched[id(owner), name] = test, owner, name, value

    def describe(self, value: Any) -> str:
        """Text that two values share only if they compile alike."""
        self.depth += 1
        try:
            return self._describe(value) if self.depth < _DEEPEST else _token(value)
        finally:
            self.depth -= 1

    def _describe(self, value: Any) -> str:
        kind = type(value).__qualname__
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}={self.describe(value.value)}"
        if type(value) is int:
            return str(value) if value.bit_length() < 1000 else hex(value)  # Python refuses to spell the longest
        if isinstance(value, _PLAIN) or type(value).__module__ == "torch" and kind == "dtype":  # noqa: RUF021
            return f"{kind}:{value!r}"
        if isinstance(value, language.constexpr):
            return f"constexpr({self.describe(value.value)})"
        if isinstance(value, language.dtype):
            return f"{kind}:{value}"
        if isinstance(value, list | dict | set):
            self.watch("{owner} == {value}", value, None, copy.copy(value))
        if isinstance(value, tuple | list):
            return f"{kind}{getattr(value, '_fields', '')}[{', '.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return f"{kind}{sorted(map(self.describe, value))}"
        if isinstance(value, dict):
            return f"dict{self.describe(tuple(value.items()))}"
        if inspect.ismodule(value):
            return f"module:{value.__name__}"
        inner = getattr(value, "__wrapped__", value)
        if _is_ours(inner) and hasattr(inner, "__qualname__") and "<locals>" not in inner.__qualname__:
            return f"{inner.__module__}.{inner.__qualname__}"
        if isinstance(value, SourceFunction) or inspect.isfunction(value):
            return self.function(value)
        if inner is not value:
            return f"{kind}({self.describe(inner)})"
        if inspect.isbuiltin(value) or isinstance(value, np.ufunc) or getattr(value, "__module__", "") == "builtins":
            return f"{getattr(value, '__module__', '')}.{value.__name__}"
        if isinstance(value, type):
            members = [name for name, member in vars(value).items() if isinstance(member, _MEMBERS)]
            own = [name for name in members if not name.startswith("_")]
            return f"{value.__module__}.{value.__qualname__}{getattr(value, '_fields', '')}{self.record(value, own)}"
        if isinstance(value, types.SimpleNamespace):
            return self.record(value, sorted(vars(value)))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.record(value, [part.name for part in dataclasses.fields(value)])
        return _token(value)

    def record(self, value: Any, names: list[str]) -> str:
        parts = (f"{name}={self.describe(self.attribute(value, name))}" for name in names)
        return f"{type(value).__qualname__}({', '.join(parts)})"

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        if not (inspect.ismodule(owner) and _is_ours(owner)):
            self.watch("getattr({owner}, {name}, None) is {value}", owner, name, value)
        return value

    def function(self, value: Any) -> str:
        if value in self.functions:
            return f"function {self.functions[value]}"
        self.functions[value] = len(self.functions)
        source = value if isinstance(value, SourceFunction) else SourceFunction(value)
        fn, code = source.fn, source.fn.__code__
        try:
            text, body = source.src, source.tree.body
        except CompilationError:  # the front end reports this if the function is needed
            return _token(value)
        defaults = self.describe((fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items())))
        annotated = [(each.is_constexpr, str(each.element)) for each in source.parameters]
        parts = [f"{code.co_filename}:{code.co_firstlineno}", text, defaults, str(annotated)]
        for chain in sorted({chain for statement in body for chain in _chains(statement)}):
            if chain[0] not in source.signature.parameters and (meaning := self.meaning(source, chain)):
                parts.append(f"{'.'.join(chain)} = {meaning}")
        return "\n".join(parts)

    def meaning(self, source: SourceFunction, chain: tuple[str, ...]) -> str:
        name, fn, code = chain[0], source.fn, source.fn.__code__
        try:
            value = source.resolve(name)
        except KeyError:
            return ""
        if name in code.co_varnames + code.co_cellvars and not isinstance(value, language.constexpr):
            return ""  # a local that shares its name with one of the script's variables
        if name in code.co_freevars and fn.__closure__:
            self.attribute(fn.__closure__[code.co_freevars.index(name)], "cell_contents")
        elif name in fn.__globals__:
            self.watch("{owner}.get({name}) is {value}", fn.__globals__, name, value)
        else:
            return ""
        for attribute in chain[1:]:
            if isinstance(value, (*_PLAIN, tuple, list, dict, enum.Enum, language.constexpr, language.dtype)):
                break
            if inspect.ismethod(getattr(value, attribute, None)):
                break
            value = self.attribute(value, attribute)
        if inspect.isfunction(value) and not _is_ours(value) and value.__globals__ is not fn.__globals__:
            package = str(value.__module__).partition(".")[0]
            if source not in self.functions and package != str(fn.__module__).partition(".")[0]:
                return f"{value.__module__}.{value.__qualname__}"  # plain Python calls into another package
        return self.describe(value)


def _token(value: Any) -> str:
    """Stands for a value that has no description, in this process alone."""
    try:
        number, _ = _tokens.setdefault((type(value), value), (len(_tokens), value))
    except TypeError:
        number, _ = _tokens.setdefault(id(value), (len(_tokens), value))
    return f"{_PROCESS}:{number}"


@dataclasses.dataclass(frozen=True)
class Dependencies:
    digest: str
    unchanged: Callable[[], bool]


def dependencies_of(function: SourceFunction) -> Dependencies:
    """The function's dependencies as they are now."""
    known = vars(function).get("_dependencies")
    if known is None or not known.unchanged():
        survey = _Survey()
        digest = hashlib.sha256(survey.function(function).encode(errors="backslashreplace")).hexdigest()
        namespace: dict[str, Any] = {}
        tests = []
        for index, (test, *parts) in enumerate(survey.watched.values()):
            names = {"owner": f"o{index}", "name": f"n{index}", "value": f"v{index}"}
            namespace.update(zip(names.values(), parts, strict=True))
            tests.append(test.format_map(names))
        known = Dependencies(digest, eval(f"lambda: {' and '.join(tests) or True}", namespace))
        vars(function)["_dependencies"] = known
    return known


def describe_constant(value: Any) -> str:
    if isinstance(value, SourceFunction):
        return dependencies_of(value).digest
    if type(value) is tuple:
        return f"({', '.join(map(describe_constant, value))})"
    return _Survey().describe(value)
