"""A Triton function as a Tegula function, in one process with the real Triton. Neither it nor `sys.modules` changes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import tegula
import tegula.language as tl
from tegula.compat.names import contents

_DECLARED = ("constexpr", "i32", "i64", "fp32", "fp64")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


class Twins:
    """Maps whatever a Triton kernel can name to Tegula's counterpart."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id stays its own
        self._modules: dict[str, ModuleType] = {}
        for name, members in contents().items():
            module = self._modules[name] = ModuleType(name)
            vars(module).update(members)
            parent, _, child = name.rpartition(".")
            if parent:
                vars(self._modules[parent]).setdefault(child, module)

    def of(self, value: Any) -> Any:
        if id(value) not in self._known:
            twin = self._module(value) if isinstance(value, ModuleType) else self._make(value)
            self._known[id(value)] = value, twin
        return self._known[id(value)][1]

    def kernel(self, function: FunctionType, signature: Mapping[Any, str]) -> Any:
        """A kernel whose numbers have the types that Inductor declared."""
        twin = self._rebound(function)
        for name, kind in signature.items():
            if isinstance(name, str) and kind in _DECLARED:
                twin.__annotations__[name] = kind
        return tegula.jit(twin)

    def _module(self, module: ModuleType) -> ModuleType:
        if not module.__name__.endswith("triton_helpers"):
            return self._modules.get(module.__name__, module)
        lazy = ModuleType(module.__name__)
        vars(lazy)["__getattr__"] = lambda name: self.of(getattr(module, name))
        return lazy

    def _make(self, value: Any) -> Any:
        kinds = {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("triton.")}
        if "constexpr" in kinds:
            return tl.constexpr(self.of(value.value))
        if "dtype" in kinds:
            return next(each for each in vars(tl).values() if isinstance(each, tl.dtype) and each.name == value.name)
        function = value.fn if kinds & {"JITFunction", "ConstexprFunction"} else value
        if not inspect.isfunction(function):
            return value
        if str(function.__module__).startswith("triton."):
            return getattr(self._modules.get(function.__module__, tl), function.__name__)
        if "JITFunction" in kinds:
            return tegula.jit(self._rebound(function))
        if "ConstexprFunction" in kinds:
            return tl.constexpr_function(self._rebound(function))
        if hasattr(value, "__triton_builtin__") and value.__closure__:  # Inductor's wrapper, which wants `_semantic`
            twin = self._rebound(value.__closure__[0].cell_contents)
            vars(twin)["__triton_builtin__"] = True
            return twin
        return value

    def _rebound(self, function: FunctionType) -> FunctionType:
        """The same code, with the twins of its globals."""
        scope = {"__name__": function.__globals__.get("__name__")}
        for name in _names_in(function.__code__).intersection(function.__globals__):
            value = function.__globals__[name]
            if getattr(value, "fn", None) is not function:
                with suppress(AttributeError, StopIteration):  # it has no twin. Tegula names it if it is needed
                    scope[name] = self.of(value)
        defaults = tuple(map(self.of, function.__defaults__ or ())) or None
        twin = FunctionType(function.__code__, scope, function.__name__, defaults, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        annotations = function.__annotations__.items()
        twin.__annotations__ = {name: "constexpr" for name, kind in annotations if "constexpr" in str(kind)}
        return twin
