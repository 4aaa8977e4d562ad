"""Text that stands for a constant: in a launch key, in a saved kernel's signature, and in a tuning result.

Data is described by its contents, and alike in every process. An object that only its identity tells apart gets a
serial number. No description keeps its value alive.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import os
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from tegula import language
from tegula.errors import CompilationError
from tegula.frontend.purity import PLAIN, chains, is_ours, meaning
from tegula.language.source import SourceFunction, resolve

_DEEPEST = 50
_DATA = (*PLAIN, slice, np.generic, np.dtype)
_MEMBERS = (*_DATA, tuple, enum.Enum, types.FunctionType, SourceFunction, language.constexpr, language.dtype)
_PROCESS = os.urandom(8).hex()
_counter = itertools.count()
_serials: dict[int, int] = {}  # by id, while the object lives
_descriptions: weakref.WeakKeyDictionary[SourceFunction, str] = weakref.WeakKeyDictionary()


def describe_constant(value: Any, *, attributes: bool = False) -> str:
    """With `attributes`, any object is described by what it holds now, however much that is."""
    if type(value) is tuple:
        return f"({', '.join(describe_constant(item, attributes=attributes) for item in value)})"
    if isinstance(value, SourceFunction) and (known := _descriptions.get(value)):
        return known
    return _Describer(attributes).describe(value)


def forget_description(function: SourceFunction) -> None:
    _descriptions.pop(function, None)


def source_digest(function: SourceFunction) -> str:
    """Covers the function's text, and the helpers and constexprs that it names, directly or through helpers."""
    functions = [function]
    parts = [describe_constant(function)]
    for each in functions:
        for chain in chains(each.fn):
            value = meaning(each.fn, chain)
            if isinstance(value, SourceFunction | language.constexpr):
                parts.append(describe_constant(value))
            if isinstance(value, SourceFunction) and not value.library and value not in functions:
                functions.append(value)
    return hashlib.sha256(" ".join(parts).encode(errors="backslashreplace")).hexdigest()


def _serial(value: Any) -> str:
    """Stands for an object in this process alone."""
    if id(value) not in _serials:
        try:
            weakref.finalize(value, _serials.pop, id(value), None).atexit = False
        except TypeError:
            return f"{_PROCESS}@{id(value)}"
        _serials[id(value)] = next(_counter)
    return f"{_PROCESS}:{_serials[id(value)]}"


class _Describer:
    def __init__(self, attributes: bool, callers: tuple[SourceFunction, ...] = ()) -> None:
        self.attributes = attributes
        self.callers = callers  # the functions whose closures led here
        self.opened: set[int] = set()
        self.depth = 0

    def describe(self, value: Any) -> str:
        self.depth += 1
        description = self._describe(value) if self.depth < _DEEPEST else _serial(value)
        self.depth -= 1
        return description

    def _describe(self, value: Any) -> str:
        kind = type(value).__qualname__
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}={self.describe(value.value)}"
        if type(value) is int:
            return str(value) if value.bit_length() < 1000 else hex(value)  # Python refuses to spell the longest
        if isinstance(value, _DATA) or (type(value).__module__ == "torch" and kind == "dtype"):
            return f"{kind}:{value!r}"
        if isinstance(value, language.constexpr):
            return f"constexpr({self.describe(value.value)})"
        if isinstance(value, language.dtype):
            return f"{kind}:{value}"
        if isinstance(value, tuple | list):
            return f"{kind}{getattr(value, '_fields', '')}[{', '.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return f"{kind}{sorted(map(self.describe, value))}"
        if isinstance(value, dict):
            return f"dict{self.describe(tuple(value.items()))}"
        if inspect.ismodule(value):
            return f"module:{value.__name__}"
        if isinstance(value, functools.partial):
            return self._record(value, ("func", "args", "keywords"))
        if isinstance(value, types.SimpleNamespace):
            return self._record(value, sorted(vars(value)))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._record(value, [part.name for part in dataclasses.fields(value)])
        return self._definition(value) if hasattr(value, "__qualname__") else self._object(value)

    def _definition(self, value: Any) -> str:
        """A function or a class."""
        module = getattr(value, "__module__", "")
        if is_ours(value) and "<locals>" not in value.__qualname__ and not inspect.ismethod(value):
            return f"{module}.{value.__qualname__}"
        if isinstance(value, SourceFunction):
            return self._function(value)
        is_compiled = inspect.isbuiltin(value) and inspect.ismodule(value.__self__)
        if is_compiled or isinstance(value, np.ufunc) or module == "builtins":
            return f"{module}.{value.__name__}"
        if isinstance(value, type):
            members = [name for name, member in vars(value).items() if isinstance(member, _MEMBERS)]
            public = [name for name in members if not name.startswith("_")]
            return f"{module}.{value.__qualname__}{getattr(value, '_fields', '')}{self._record(value, public)}"
        if inspect.ismethod(value) or inspect.isbuiltin(value):  # each look-up makes a new one
            return f"{self.describe(value.__self__)}.{value.__name__}"
        return f"{value.__qualname__} {_serial(value)}"

    def _function(self, function: SourceFunction) -> str:
        """Its name, and a digest of its own text and its closure."""
        if function in self.callers:
            return function.__name__
        if function not in _descriptions or self.callers:
            inner = _Describer(attributes=False, callers=(*self.callers, function))
            try:
                closure = [resolve(function.fn, name) for name in function.fn.__code__.co_freevars]
                text = f"{function.src} {inner.describe(closure)}"
            except (CompilationError, KeyError):  # the front end reports this if the function is needed
                text = _serial(function)
            digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
            description = f"function {function.__name__} {digest[:32]}"
            if self.callers:
                return description
            _descriptions[function] = description
        return _descriptions[function]

    def _object(self, value: Any) -> str:
        kind = type(value)
        if kind.__module__.startswith("tegula.language") or (self.attributes and self._opens(value)):
            names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
            return self._record(value, [name for name in names if name != "__weakref__"])
        if kind.__eq__ is not object.__eq__ and kind.__repr__ is not object.__repr__ and not hasattr(value, "shape"):
            return f"{kind.__qualname__}:{value!r}"  # a value, such as a fraction or a path
        return f"{kind.__qualname__} {_serial(value)}"

    def _opens(self, value: Any) -> bool:
        """Whether the object has attributes that are not described yet."""
        is_new = id(value) not in self.opened
        self.opened.add(id(value))
        return is_new and bool(getattr(value, "__dict__", None) or getattr(type(value), "__slots__", None))

    def _record(self, value: Any, names: Iterable[str]) -> str:
        parts = (f"{name}={self.describe(getattr(value, name, None))}" for name in names)
        return f"{type(value).__qualname__}({', '.join(parts)})"
